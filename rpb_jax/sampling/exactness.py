"""Finds the weights whose effect can be sampled exactly without drawing them.

If every entry of a Gaussian array enters the program once, multiplied by one number and summed
into one output, then those outputs are independent Gaussians given the inputs. The proof reads
the traced program; whatever it does not recognise is drawn weight by weight.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.sampling.program import Operation, Program, Variable, is_literal

# These move entries about, and neither copy nor mix them.
_REARRANGEMENTS = ("reshape", "transpose", "squeeze")


class ExactProduct(NamedTuple):
    """The one way by which a leaf enters the program.

    Attributes:
      leaf: Its index among the random leaves.
      rearrangements: The indices of the operations between it and the product.
      side: Which operand of the product it is.
    """

    leaf: int
    rearrangements: tuple[int, ...]
    side: int


def exact_products(program: Program, leaves: Sequence[Variable]) -> dict[int, ExactProduct]:
    """The matrix products that may be sampled exactly, by their index in the program."""
    uses = _uses(program)
    products: dict[int, ExactProduct] = {}
    for leaf, variable in enumerate(leaves):
        rearrangements: list[int] = []
        while len(uses[variable]) == 1 and variable is not program.output:
            ((index, side),) = uses[variable]
            operation = program.operations[index]
            if operation.primitive.name not in _REARRANGEMENTS:
                # Of two random operands, only one can be left undrawn.
                if _meets_one_vector(operation, side) and index not in products:
                    products[index] = ExactProduct(leaf, tuple(rearrangements), side)
                break
            rearrangements.append(index)
            (variable,) = operation.outvars
    return products


def gives_outputs(program: Program, index: int, example: Sequence[Variable]) -> bool:
    """Whether the program's outputs are that operation's results plus a bias, one for one."""
    uses = _uses(program)
    biases = set(program.inputs) - set(example)
    for operation in program.operations:
        spreads = operation.primitive.name in ("reshape", "broadcast_in_dim")
        if spreads and not is_literal(operation.invars[0]) and operation.invars[0] in biases:
            biases.update(operation.outvars)
    (variable,) = program.operations[index].outvars
    while variable is not program.output:
        if len(uses[variable]) != 1:
            return False
        ((index, side),) = uses[variable]
        operation = program.operations[index]
        if operation.primitive.name == "add":
            other = operation.invars[1 - side]
            if is_literal(other) or other not in biases:
                return False
        elif operation.primitive.name not in ("reshape", "squeeze"):
            return False
        if size_of(operation.outvars[0]) != size_of(variable):
            return False
        (variable,) = operation.outvars
    return True


def size_of(variable: Variable) -> int:
    """The number of entries of a variable."""
    return math.prod(getattr(variable.aval, "shape", ()))


def _uses(program: Program) -> dict[Variable, list[tuple[int, int]]]:
    uses = collections.defaultdict(list)
    for index, operation in enumerate(program.operations):
        for side, variable in enumerate(operation.invars):
            if not is_literal(variable):
                uses[variable].append((index, side))
    return uses


def _meets_one_vector(operation: Operation, side: int) -> bool:
    if operation.primitive.name != "dot_general":
        return False
    arrays: list = [variable.aval for variable in (*operation.invars, *operation.outvars)]
    if any(array.dtype != np.float32 for array in arrays):
        return False
    contracted, batched = operation.params["dimension_numbers"]
    paired = {*contracted[1 - side], *batched[1 - side]}
    # Along any other axis of the second operand, each weight would meet several inputs.
    return all(size == 1 for axis, size in enumerate(arrays[1 - side].shape) if axis not in paired)
