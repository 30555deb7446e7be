"""σ₀, the standard deviation of each weight under π_0. No example has a say in it."""

import math

import jax
import numpy as np

from rpb_jax.backend.trees import PyTree
from rpb_jax.networks.freshness import look_fresh
from rpb_jax.networks.network import Network

_PRETRAINED_SCALE = 0.2
_SPREAD_OF_CONSTANTS = 0.1


def prior_std(network: Network, scale: float) -> PyTree:
    """σ₀ for each random parameter, shaped like `network.mean`.

    Args:
      network: Its starting values decide.
      scale: σ₀ as a multiple of the spread of an array's starting values. Deep models and
        pretrained ones get a part of it.
    """
    layers = sum(leaf.ndim > 1 for leaf in jax.tree.leaves(network.mean))
    # Noise adds up over the layers, and must not drown what pretrained weights know.
    scale *= math.sqrt(2 / max(layers, 2))
    if network.brings_weights and not look_fresh(network.mean):
        scale *= _PRETRAINED_SCALE
    return jax.tree.map(
        lambda leaf: np.full(leaf.shape, scale * _spread(leaf), np.float32), network.mean
    )


def _spread(leaf: np.ndarray) -> float:
    # Rounded, so that the last digits of a sum cannot change it.
    return float(f"{np.std(leaf, dtype=np.float64):.3g}") or _SPREAD_OF_CONSTANTS
