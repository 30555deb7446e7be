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
    """A random leaf's only way into the program: some rearrangements, then a matrix product.

    Attributes:
      leaf: Its index among the random leaves.
      rearrangements: The indices of the operations between it and the product.
      side: 0 if it is the product's left operand, 1 if it is the right one.
    """

    leaf: int
    rearrangements: tuple[int, ...]
    side: int


class _Use(NamedTuple):
    """A place where a variable is read: an operation's index, and which of its operands it is."""

    operation: int
    side: int


def find_exact_products(program: Program, leaves: Sequence[Variable]) -> dict[int, ExactProduct]:
    """The matrix products that may be sampled exactly, by their index in the program."""
    uses = _find_uses(program)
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
    """Whether each of the program's outputs is one result of that operation, plus a bias at most.

    `index` is the operation's place in the program, and `example` are the input's variables.
    """
    uses = _find_uses(program)
    biases = _find_biases(program, example)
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
        if count_entries(operation.outvars[0]) != count_entries(variable):
            return False
        (variable,) = operation.outvars
    return True


def count_entries(variable: Variable) -> int:
    """The number of entries of a variable."""
    return math.prod(getattr(variable.aval, "shape", ()))


def _find_biases(program: Program, example: Sequence[Variable]) -> set[Variable]:
    """The program's inputs other than the example, and what reshapes or broadcasts one of them."""
    biases = set(program.inputs) - set(example)
    for operation in program.operations:
        if operation.primitive.name not in ("reshape", "broadcast_in_dim"):
            continue
        source = operation.invars[0]
        if not is_literal(source) and source in biases:
            biases.update(operation.outvars)
    return biases


def _find_uses(program: Program) -> dict[Variable, list[_Use]]:
    """All places where each variable is read."""
    uses = collections.defaultdict(list)
    for index, operation in enumerate(program.operations):
        for side, variable in enumerate(operation.invars):
            if not is_literal(variable):
                uses[variable].append(_Use(index, side))
    return uses


def _meets_one_vector(operation: Operation, side: int) -> bool:
    """Whether this is a float32 product in which each entry of operand `side` meets one number."""
    if operation.primitive.name != "dot_general":
        return False
    arrays = [variable.aval for variable in (*operation.invars, *operation.outvars)]
    if any(array.dtype != np.float32 for array in arrays):
        return False
    other = 1 - side
    contracted, batched = operation.params["dimension_numbers"]
    paired = {*contracted[other], *batched[other]}
    # Along any further axis of the other operand, each weight would meet several inputs.
    return all(size == 1 for axis, size in enumerate(arrays[other].shape) if axis not in paired)
