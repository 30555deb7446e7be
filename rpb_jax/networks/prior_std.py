"""σ₀, the standard deviation of each weight under π_0. No example has a say in it."""

import math

import jax
import numpy as np

from rpb_jax.networks.freshness import look_fresh
from rpb_jax.networks.network import Network
from rpb_jax.networks.roles import Kind, Role, roles
from rpb_jax.trees import PyTree

_PRETRAINED_SCALE = 0.2
_SPREAD_OF_CONSTANTS = 0.1
# An array with less spread than this, such as a bias drawn at 1e-6, counts as constant.
_NEGLIGIBLE = 1e-4


def prior_std(network: Network, scale: float) -> PyTree:
    """σ₀ for each random parameter, shaped like `network.mean`.

    Args:
      network: Its starting values and its program decide.
      scale: σ₀ as a multiple of the spread of an array's starting values, in a model of two
        layers. Deeper models and pretrained ones get a part of it.
    """
    leaves, structure = jax.tree.flatten(network.mean)
    pretrained = _is_pretrained(network)
    if network.is_stock or pretrained:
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
