"""Guesses what each of a model's parameters does, from its first use in the traced program."""

import enum
import math
from typing import NamedTuple

import jax

from rpb_jax.base.trees import flatten_by_path
from rpb_jax.networks.network import Network
from rpb_jax.sampling import program as programs

# These operations only hand a parameter on to where it is used.
_PASSING_OPERATIONS = (
    "reshape",
    "transpose",
    "squeeze",
    "broadcast_in_dim",
    "convert_element_type",
    "tile",
)


class ParameterKind(enum.Enum):
    """The jobs that a parameter can have."""

    WEIGHTS = "of a dense layer or a convolution"
    LAST_WEIGHTS = "of the layer that gives the outputs"
    TABLE = "rows that are looked up, as for words"
    POSITIONS = "added to the inputs or put before them, as in a transformer"
    GAIN = "multiplies activations, as in a normalization"
    BIAS = "any other vector"


class ParameterRole(NamedTuple):
    """What one array of parameters does.

    Attributes:
      kind: Its job.
      fan_in: The number of inputs that each output of its layer sums; 1 if it is no layer.
    """

    kind: ParameterKind
    fan_in: int = 1


def guess_parameter_roles(network: Network) -> list[ParameterRole]:
    """The role of each random leaf, in the order of `jax.tree.leaves(network.mean)`.

    The last weights that the program uses count as the last layer, unless they have more outputs
    than the network. A leaf that is never used counts as a bias.
    """
    leaves = flatten_by_path(network.mean)
    roles = _read_roles_from_first_uses(network)
    layers = [path for path, role in roles.items() if role.kind is ParameterKind.WEIGHTS]
    if layers:
        last = layers[-1]
        outputs = jax.eval_shape(network.apply_parts, network.mean, network.frozen, network.example)
        if leaves[last].size <= roles[last].fan_in * outputs.size:
            roles[last] = roles[last]._replace(kind=ParameterKind.LAST_WEIGHTS)
    return [roles.get(path, ParameterRole(ParameterKind.BIAS)) for path in leaves]


def _read_roles_from_first_uses(network: Network) -> dict[str, ParameterRole]:
    """By path, the role of each random leaf that the program uses, in the order of first use."""
    program = programs.trace(network.apply_parts, network.mean, network.frozen, network.example)
    leaves = flatten_by_path(network.mean)
    # The random leaves are the program's first inputs.
    path_of_variable = dict(zip(program.inputs, leaves, strict=False))
    roles: dict[str, ParameterRole] = {}
    for operation in program.operations:
        for operand, variable in enumerate(operation.invars):
            if programs.is_literal(variable) or variable not in path_of_variable:
                continue
            path = path_of_variable[variable]
            if operation.primitive.name in _PASSING_OPERATIONS:
                path_of_variable[operation.outvars[0]] = path
            elif path not in roles:
                roles[path] = _guess_role_from_use(path, leaves[path].shape, operation, operand)
    return roles


def _guess_role_from_use(
    path: str, shape: tuple[int, ...], operation: programs.Operation, operand: int
) -> ParameterRole:
    """The role of a parameter, from the first operation that computes with it.

    Args:
      path: The parameter's path.
      shape: Its own shape, before the program reshapes it.
      operation: That operation.
      operand: Which of the operation's inputs the parameter is, counted from 0.
    """
    name = operation.primitive.name
    shape_in_use = operation.invars[operand].aval.shape
    if name == "dot_general":
        summed_axes, _ = operation.params["dimension_numbers"]
        fan_in = math.prod(shape_in_use[axis] for axis in summed_axes[operand])
        return ParameterRole(ParameterKind.WEIGHTS, fan_in)
    is_convolution_kernel = name == "conv_general_dilated" and operand == 1
    if is_convolution_kernel:
        output_channels = shape_in_use[operation.params["dimension_numbers"].rhs_spec[0]]
        return ParameterRole(ParameterKind.WEIGHTS, math.prod(shape_in_use) // output_channels)
    if name == "gather":
        return ParameterRole(ParameterKind.TABLE)
    if name == "mul":
        return ParameterRole(ParameterKind.GAIN)
    guess = _guess_role_from_shape(path, shape)
    # A matrix that is added or joined holds positions, unless it is called a kernel: recurrent
    # cells join their gates' kernels, and low-rank adapters add to one.
    is_added = name in ("add", "concatenate") and "kernel" not in path
    if is_added and guess.kind is ParameterKind.WEIGHTS:
        return ParameterRole(ParameterKind.POSITIONS)
    return guess


def _guess_role_from_shape(path: str, shape: tuple[int, ...]) -> ParameterRole:
    """A role from the name and shape alone, as for a parameter that disappears into a loop."""
    # Attention has a bias for each head, and convolutions in Equinox one of shape (n, 1, 1).
    is_called_bias = "bias" in path.rpartition("/")[2]
    if len(shape) < 2 or is_called_bias:
        return ParameterRole(ParameterKind.BIAS)
    if shape[0] == 1 and "kernel" not in path:
        return ParameterRole(ParameterKind.POSITIONS)
    # Flax puts a kernel's outputs last.
    return ParameterRole(ParameterKind.WEIGHTS, fan_in=math.prod(shape[:-1]))
