"""A Gaussian's KL and log-ratio for a certificate: in float64 on the host, and rounded up.

The functions take the random leaves by path. Those for `jit` and `grad` are in `rpb_jax.bounds`.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rpb_jax.base.arrays import Array

# A relative margin: far above float64's rounding in the terms and their sum, far below anything
# that matters.
_HOST_ROUNDING_MARGIN = 1e-11
# Below this relative change c of σ, c − ln(1 + c) cancels, and a series takes its place.
_SERIES_RANGE_OF_CHANGE = 0.01
# The coefficients of (c − ln(1 + c))/c² in powers of −c, the highest first.
_SHORTFALL_POLYNOMIAL = [1 / power for power in range(8, 1, -1)]


class HostMoments(NamedTuple):
    """The posterior's and the prior's means and deviations for one leaf, in float64."""

    mean: np.ndarray
    std: np.ndarray
    prior_mean: np.ndarray
    prior_std: np.ndarray


def is_fixed_in_both(mean: Array, std: Array, prior_mean: Array, prior_std: Array) -> Array:
    """For each weight, whether posterior and prior fix it at one value, so that it costs no KL."""
    return (std == 0) & (prior_std == 0) & (mean == prior_mean)


def sum_kl_on_host(leaves: Mapping[str, HostMoments]) -> float:
    """KL(posterior‖prior), summed over all weights of these leaves and rounded up."""
    sums = [_sum_leaf_kl_on_host(leaf) for leaf in leaves.values()]
    return math.fsum(sums) * (1 + _HOST_ROUNDING_MARGIN)


def draw_with_log_ratio(
    generator: np.random.PCG64, leaves: Mapping[str, HostMoments]
) -> tuple[dict[str, np.ndarray], float]:
    """One draw from the posterior, by path and in float32, and ln(d posterior/d prior) at it.

    The log-ratio is that of the draw before it is rounded to float32, and is rounded up. The leaves
    are drawn in the order of their paths, so that the structure of the model plays no part.
    """
    drawn = {}
    log_ratio = 0.0
    size_of_terms = 0.0
    for path in sorted(leaves):
        mean, std, prior_mean, prior_std = leaves[path]
        z = _draw_float64_normal(generator, mean.shape)
        with np.errstate(all="ignore"):
            drawn[path] = np.asarray(mean + std * z, np.float32)
            z_under_prior = (mean - prior_mean + std * z) / prior_std
            terms = np.stack([np.log(prior_std / std), -(z**2) / 2, z_under_prior**2 / 2])
        terms = _settle_weights_without_spread(terms, leaves[path])
        log_ratio += float(terms.sum(0).sum())
        size_of_terms += float(np.abs(terms).sum())
    return drawn, log_ratio + _HOST_ROUNDING_MARGIN * size_of_terms


def _draw_float64_normal(generator: np.random.PCG64, shape: tuple[int, ...]) -> np.ndarray:
    """Standard normal noise, by Box and Muller's method.

    It reads the generator's raw words, which NumPy keeps the same in every version.
    """
    highest_52_bits = generator.random_raw((2, *shape)) >> 12
    for_radius, for_angle = (highest_52_bits + 0.5) * 2.0**-52
    return np.sqrt(-2 * np.log(for_radius)) * np.cos(2 * np.pi * for_angle)


def _sum_leaf_kl_on_host(leaf: HostMoments) -> float:
    """The KL of one leaf: Σ c − ln(1 + c) + (c² + s²)/2, in which no part is negative.

    c is the change of σ, and s the shift of the mean, both in units of the prior's σ.
    """
    with np.errstate(all="ignore"):
        change = (leaf.std - leaf.prior_std) / leaf.prior_std
        shift = (leaf.mean - leaf.prior_mean) / leaf.prior_std
        by_series = change**2 * np.polyval(_SHORTFALL_POLYNOMIAL, -change)
        by_logarithm = change - np.log(leaf.std / leaf.prior_std)
        shortfall = np.where(np.abs(change) < _SERIES_RANGE_OF_CHANGE, by_series, by_logarithm)
        terms = shortfall + (change**2 + shift**2) / 2
    return float(np.sum(_settle_weights_without_spread(terms, leaf)))


def _settle_weights_without_spread(terms: np.ndarray, leaf: HostMoments) -> np.ndarray:
    """Replaces the terms of weights whose σ under the prior is not positive.

    A weight that both distributions fix at one value gets 0. Any other such weight gets NaN.
    """
    terms = np.where(leaf.prior_std > 0, terms, np.nan)
    return np.where(is_fixed_in_both(*leaf), 0, terms)
