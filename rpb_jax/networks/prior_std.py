"""σ₀, the standard deviation of each weight under π_0. No input has a say in it.

It depends on two guesses: what each parameter does, read from the model's traced program, and
whether its starting values were trained. A wrong guess costs tightness and never validity, and
neither replaces the declaration `never_saw_data`.
"""

import collections
import dataclasses
import enum
import math
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.base.trees import PyTree, by_path
from rpb_jax.networks.network import Network
from rpb_jax.sampling import program as programs

_PRETRAINED_SCALE = 0.2
_SPREAD_OF_CONSTANTS = 0.1
# An array with less spread than this, such as a bias drawn at 1e-6, counts as constant.
_NEGLIGIBLE = 1e-4
# These operations hand a parameter on to where it is used.
_PASSING = ("reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type", "tile")
# In standard deviations of a test's statistic under independent draws.
_SIGNIFICANT = 6
_LARGEST_SIDE = 256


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


def prior_std(network: Network, scale: float) -> PyTree:
    """σ₀ for each random parameter, shaped like `network.mean`.

    Args:
      network: Its starting values and its program decide.
      scale: σ₀ as a multiple of the spread of an array's starting values, in a model of two
        layers. Deeper models and pretrained ones get a part of it.
    """
    if (units := network.units) is not None:
        standard = dataclasses.replace(network, mean=units.standard(network.mean), units=None)
        return units.widened(prior_std(standard, scale))
    leaves, structure = jax.tree.flatten(network.mean)
    pretrained = _is_pretrained(network)
    if network.is_built_in or pretrained:
        # Noise adds up over the layers, and must not drown what pretrained weights know.
        scale *= math.sqrt(2 / max(sum(leaf.ndim > 1 for leaf in leaves), 2))
        scale *= _PRETRAINED_SCALE if pretrained else 1
        sizes = [_spread(leaf) or _SPREAD_OF_CONSTANTS for leaf in leaves]
    else:
        found = roles(network)
        depth = max(_layers(found) / 2, 1)
        sizes = [_size(leaf, role, depth) for leaf, role in zip(leaves, found, strict=True)]
    stds = [
        np.full(leaf.shape, scale * size, np.float32)
        for leaf, size in zip(leaves, sizes, strict=True)
    ]
    return jax.tree.unflatten(structure, stds)


def fresh_layers(network: Network) -> int:
    """How many dense layers and convolutions are trained from a random start."""
    return 0 if _is_pretrained(network) else _layers(roles(network))


def _is_pretrained(network: Network) -> bool:
    return network.brings_weights and not look_fresh(network.mean)


def _layers(found: list[Role]) -> int:
    return sum(role.kind in (Kind.WEIGHTS, Kind.LAST_WEIGHTS) for role in found)


def _size(leaf: np.ndarray, role: Role, depth: float) -> float:
    """How far a fresh array should be free to move. `depth` is 1 for up to two layers.

    A deep model learns only while the signal outweighs the noise of its hidden layers, so those
    get little. Its last layer gets more: that noise is what smooths the loss in training.
    """
    hidden, spread = max(depth**-1.5, 0.3 / depth), _spread(leaf)
    # What keeps a layer's outputs near the size of its inputs, however small it starts.
    of_a_layer = max(spread, 0.5 / math.sqrt(role.fan_in))
    match role.kind:
        case Kind.WEIGHTS:
            return hidden * of_a_layer
        case Kind.LAST_WEIGHTS:
            return min(depth, 2.5) * of_a_layer
        case Kind.TABLE:
            return spread or _SPREAD_OF_CONSTANTS
        case Kind.POSITIONS:
            # They usually start near 0, and must grow to the size of what they are added to.
            return max(hidden * spread, 0.25)
        case Kind.GAIN if np.abs(leaf).max() < 0.01:
            return hidden  # It starts by switching a residual branch off.
    return hidden * (spread or _SPREAD_OF_CONSTANTS)


def _spread(leaf: np.ndarray) -> float:
    # Rounded, so that the last digits of a sum cannot change it.
    spread = float(f"{np.std(leaf, dtype=np.float64):.3g}")
    return spread if spread >= _NEGLIGIBLE else 0.0


def roles(network: Network) -> list[Role]:
    """The role of each random leaf, in the order of `jax.tree.leaves(network.mean)`."""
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


def look_fresh(params: PyTree) -> bool:
    """Whether every layer looks as Flax's, Haiku's or Equinox's initialisers leave it."""
    layers = collections.defaultdict(list)
    for path, leaf in by_path(params).items():
        if np.size(leaf) > 1 and np.ptp(leaf) > 0:
            layers[path.rpartition("/")[0]].append(np.squeeze(np.asarray(leaf, np.float64)))
    return all(map(_layer_looks_fresh, layers.values()))


def _layer_looks_fresh(arrays: list[np.ndarray]) -> bool:
    """`arrays` are those of one layer that are not constant."""
    if not all(map(_looks_independent, arrays)):
        return False
    if len(arrays) == 1 or all(array.ndim > 1 for array in arrays):
        return True
    # Biases start constant, unless the whole layer is uniform. Training blurs its sharp edge.
    return all(map(_looks_uniform, arrays))


def _looks_independent(array: np.ndarray) -> bool:
    """Whether the entries could be independent draws around zero, at an initialiser's scale."""
    if np.mean(array == 0) > 0.1 or abs(array.sum()) > _SIGNIFICANT * np.linalg.norm(array):
        return False
    # Embeddings have the widest of the usual distributions, the standard normal.
    if _root_mean_square(array) > 1.1 + 2 / math.sqrt(array.size):
        return False
    if array.ndim == 1:
        return True
    # Libraries differ in whether a layer's outputs are the first axis or the last.
    views = array.reshape(len(array), -1), array.reshape(-1, array.shape[-1])
    return not any(map(_is_correlated, views))


def _is_correlated(matrix: np.ndarray) -> bool:
    """Whether its columns overlap more than they would with random signs."""
    matrix = (matrix if len(matrix) >= matrix.shape[1] else matrix.T)[:, :_LARGEST_SIDE]
    pairs = np.triu_indices(matrix.shape[1], 1)
    overlaps = (matrix.T @ matrix)[pairs] ** 2
    expected = (matrix.T**2 @ matrix**2)[pairs]
    return overlaps.sum() - expected.sum() > _SIGNIFICANT * math.sqrt(2) * np.linalg.norm(expected)


def _looks_uniform(array: np.ndarray) -> bool:
    edge = math.sqrt(3) * _root_mean_square(array)
    return np.abs(array).max() <= edge * (1 + 2.5 / math.sqrt(array.size))


def _root_mean_square(array: np.ndarray) -> float:
    return math.sqrt(np.mean(array**2))
