"""A factorized Gaussian over any PyTree of parameters."""

import math
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.backend.trees import PyTree, by_path
from rpb_jax.errors import RpbError

# Far above float64's rounding in the terms and their sum, far below anything that matters.
_KL_MARGIN = 1 + 1e-11


class Gaussian(NamedTuple):
    """Independent normal weights. `mean` and `std` are shaped like the model's parameters.

    A single network is the Gaussian whose `std` is zero.
    """

    mean: PyTree
    std: PyTree

    @classmethod
    def around(cls, mean: PyTree, std: float) -> "Gaussian":
        """The same standard deviation for every weight."""
        return cls(mean, jax.tree.map(lambda leaf: np.full(leaf.shape, std, np.float32), mean))


def kl_divergence(posterior: Gaussian, prior: Gaussian) -> float:
    """KL(posterior‖prior), summed over all weights in float64 on the host and rounded up.

    It is NaN if a parameter is NaN or a scale is negative, and never negative.

    >>> prior = Gaussian.around({"w": np.zeros(100)}, 0.5)
    >>> round(kl_divergence(Gaussian.around({"w": np.full(100, 0.5)}, 0.5), prior), 6)
    50.0
    """
    trees = (*posterior, *prior)
    shapes = [{path: np.shape(leaf) for path, leaf in by_path(tree).items()} for tree in trees]
    if any(shape != shapes[0] for shape in shapes):
        raise RpbError("the posterior and the prior are not over the same parameters")
    leaves = [by_path(tree) for tree in trees]
    sums = [
        _leaf_kl(*(np.asarray(tree[path], np.float64) for tree in leaves)) for path in shapes[0]
    ]
    return math.fsum(sums) * _KL_MARGIN


def _leaf_kl(
    mean: np.ndarray, std: np.ndarray, prior_mean: np.ndarray, prior_std: np.ndarray
) -> float:
    with np.errstate(all="ignore"):
        change = (std - prior_std) / prior_std
        # change - ln(1 + change) cancels near 0; its series does not.
        series = change**2 * np.polyval([1 / power for power in range(8, 1, -1)], -change)
        spread = np.where(np.abs(change) < 0.01, series, change - np.log(std / prior_std))
        terms = spread + (change**2 + ((mean - prior_mean) / prior_std) ** 2) / 2
        return float(np.sum(np.where(prior_std > 0, terms, np.nan)))
