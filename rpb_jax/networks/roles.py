"""What each parameter does in a model, read from its traced program and not from its name alone."""

import enum
import math
from typing import NamedTuple

import jax

from rpb_jax.networks.network import Network
from rpb_jax.sampling import fast_or_plain
from rpb_jax.sampling import program as programs
from rpb_jax.trees import by_path

# These hand a parameter on to where it is used.
_PASSING = ("reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type", "tile")


class Kind(enum.Enum):
    """The jobs that a parameter can have."""

    WEIGHTS = "of a dense layer or a convolution"
    LAST_WEIGHTS = "of the layer that gives the outputs"
    TABLE = "rows that are looked up, as for words"
    POSITIONS = "added to the inputs or put before them, as in a transformer"
    GAIN = "multiplies activations, as in a normalization"
    BIAS = "any other vector"


class Role(NamedTuple):
    """`fan_in` is the number of inputs that each output of a layer sums; 1 if it is no layer."""

    kind: Kind
    fan_in: int = 1


def roles(network: Network) -> list[Role]:
    """The role of each random leaf, in the order of `jax.tree.leaves(network.mean)`."""
    leaves = by_path(network.mean)
    return fast_or_plain(
        lambda: _by_use(network), lambda: [_by_shape(path, leaves[path].shape) for path in leaves]
    )


def _by_use(network: Network) -> list[Role]:
    program = programs.trace(network.apply_parts, network.mean, network.frozen, network.example)
    leaves = by_path(network.mean)
    leaf_of = dict(zip(program.inputs, leaves, strict=False))
    found: dict[str, Role] = {}
    for operation in program.operations:
        for side, variable in enumerate(operation.invars):
            if programs.is_literal(variable) or (path := leaf_of.get(variable)) is None:
                continue
            if operation.primitive.name in _PASSING:
                leaf_of[operation.outvars[0]] = path
            elif path not in found:
                found[path] = _role(path, leaves[path].shape, operation, side)

    layers = [path for path, role in found.items() if role.kind is Kind.WEIGHTS]
    if layers:
        outputs = jax.eval_shape(network.apply_parts, network.mean, network.frozen, network.example)
        if leaves[last := layers[-1]].size <= found[last].fan_in * outputs.size:
            found[last] = found[last]._replace(kind=Kind.LAST_WEIGHTS)
    return [found.get(path, Role(Kind.BIAS)) for path in leaves]


def _role(path: str, shape: tuple[int, ...], first_use: programs.Operation, side: int) -> Role:
    name, used_as = first_use.primitive.name, first_use.invars[side].aval.shape
    if name == "dot_general":
        summed = first_use.params["dimension_numbers"][0][side]
        return Role(Kind.WEIGHTS, math.prod(used_as[axis] for axis in summed))
    if name == "conv_general_dilated" and side == 1:
        channels = used_as[first_use.params["dimension_numbers"].rhs_spec[0]]
        return Role(Kind.WEIGHTS, math.prod(used_as) // channels)
    if name == "gather":
        return Role(Kind.TABLE)
    if name == "mul":
        return Role(Kind.GAIN)
    guess = _by_shape(path, shape)
    # Recurrent cells join their gates' kernels, and low-rank adapters add to one.
    is_added = name in ("add", "concatenate") and "kernel" not in path
    return Role(Kind.POSITIONS) if is_added and guess.kind is Kind.WEIGHTS else guess


def _by_shape(path: str, shape: tuple[int, ...]) -> Role:
    """A guess, also for a parameter that disappears into a loop or a custom rule."""
    # Attention has a bias for each head, and convolutions in Equinox one of shape (n, 1, 1).
    if len(shape) < 2 or "bias" in path.rpartition("/")[2]:
        return Role(Kind.BIAS)
    if shape[0] == 1 and "kernel" not in path:
        return Role(Kind.POSITIONS)
    # Flax puts a kernel's outputs last.
    return Role(Kind.WEIGHTS, math.prod(shape[:-1]))
