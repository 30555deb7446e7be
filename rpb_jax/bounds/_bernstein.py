"""PAC-Bayes bounds of Bernstein's kind, which gain from a small variance."""

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    is_probability,
    is_size,
    jit_with_floats,
    nan_unless,
)
from rpb_jax.bounds._complexity import compute_complexity, divide_by_examples
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._rounding import round_up

# The grids depend on nothing, not even n. Within their range halving steps lose about 6% of a
# bound's width at most, and twelve of them reach the best η for tens of millions of examples.
_HALVING_GRID = 0.5 ** np.arange(12)
# For each inequality, the values of η and the factor that each puts on the second moment.
_UNEXPECTED_ETAS = 0.75 * _HALVING_GRID
_UNEXPECTED_FACTORS = -np.log1p(-_UNEXPECTED_ETAS) / _UNEXPECTED_ETAS - 1
_EMPIRICAL_ETAS = 2 * _HALVING_GRID
_EMPIRICAL_FACTORS = np.expm1(_EMPIRICAL_ETAS) / _EMPIRICAL_ETAS - 1
# That of a loss in [0, 1].
_LARGEST_VARIANCE = 0.25


def _minimize_width(
    etas: np.ndarray, factors: np.ndarray, moment: jax.Array, radius: jax.Array
) -> jax.Array:
    """The least factor·moment + radius/η over a grid of η with a factor for each, rounded up."""
    eta = jnp.asarray(etas, moment.dtype)
    factor = jnp.asarray(factors, moment.dtype)
    widths = factor * moment[..., None] + divide(radius[..., None], eta)
    width = widths.min(-1)
    # The factors lose digits to cancellation, but never more than a rounding of the moment.
    return round_up(width, scale=width + moment)


def compute_bernstein_width(
    moment: jax.Array, kl: jax.Array, n: jax.Array, delta: jax.Array
) -> jax.Array:
    """What `unexpected_bernstein_bound` adds to the mean of a loss that is at most 1.

    `moment` is the mean of the squared losses.
    """
    radius = divide_by_examples(compute_complexity(kl, delta, len(_UNEXPECTED_ETAS)), n)
    return _minimize_width(_UNEXPECTED_ETAS, _UNEXPECTED_FACTORS, moment, radius)


@jit_with_floats
def unexpected_bernstein_bound(
    empirical_risk: Numbers,
    second_moment: Numbers,
    *,
    kl: Numbers,
    n: Numbers,
    delta: Numbers,
    max_loss: Numbers = 1.0,
) -> jax.Array:
    """L ≤ L̂ + min_η [(−ηb − ln(1 − ηb))/(ηb²)·V̂ + (KL + ln(12/δ))/(ηn)], not clipped.

    It holds for all posteriors with probability 1 − δ, and suits losses near 0 with both signs.
    The grid is ηb = ¾·2⁻ʲ for j = 0 … 11.

    Source: Mhammedi, Grünwald and Guedj (2019).

    Args:
      empirical_risk: L̂, the exact average over the posterior. A sampled one is invalid.
      second_moment: V̂, the exact average of the squared losses of single classifiers. It is not
        the variance.
      kl: KL(ρ‖π), for a prior that is independent of the examples.
      n: The number of examples.
      delta: The probability of failure.
      max_loss: b > 0, which no loss exceeds. Losses may be negative without limit. It is
        independent of the examples.

    >>> print(f"{unexpected_bernstein_bound(0.01, 0.05, kl=5.0, n=10_000, delta=0.05):.4f}")
    0.0210
    """
    risk, moment, kl, n, delta, b = as_floats(empirical_risk, second_moment, kl, n, delta, max_loss)
    scaled_moment = divide(divide(moment, b), b)
    width = b * compute_bernstein_width(scaled_moment, kl, n, delta)
    valid = (b > 0) & jnp.isfinite(b) & (risk <= b) & jnp.isfinite(risk) & (moment >= 0)
    # No sample has V̂ < L̂²: such a V̂ is a variance, passed by mistake. 1% is left for rounding.
    valid &= moment >= 0.99 * risk * risk
    return nan_unless(valid, round_up(risk + width, scale=jnp.abs(risk) + width))


@jit_with_floats
def empirical_bernstein_bound(
    empirical_risk: Numbers, variance: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers
) -> jax.Array:
    """L ≤ L̂ + min_η [(e^η − 1 − η)/η·V̄ + C/(ηn)], with C = KL + ln(24/δ), not clipped.

    It holds for all posteriors with probability 1 − δ, for losses in [0, 1].
    V̄ = min(¼, min_μ (V̂ + C/((n−1)μ))/(1 − μ/2)) bounds the true variance. The grids are μ = 2⁻ʲ
    and η = 2·2⁻ʲ for j = 0 … 11.

    Source: Tolstikhin and Seldin (2013).

    Args:
      empirical_risk: L̂, the exact average over the posterior. A sampled one is invalid.
      variance: V̂, the exact average over the posterior of each classifier's unbiased sample
        variance.
      kl: KL(ρ‖π), for a prior that is independent of the examples.
      n: The number of examples, at least 2.
      delta: The probability of failure.

    >>> print(f"{empirical_bernstein_bound(0.3, 0.01, kl=5.0, n=10_000, delta=0.05):.4f}")
    0.3067
    """
    risk, variance, kl, n, delta = as_floats(empirical_risk, variance, kl, n, delta)
    # Every μ and every η is an inequality of its own.
    complexity = compute_complexity(kl, delta, 2 * len(_HALVING_GRID))

    mu = jnp.asarray(_HALVING_GRID, risk.dtype)
    raised_variances = variance[..., None] + divide(divide(complexity, n - 1)[..., None], mu)
    variance_bounds = divide(raised_variances, 1 - mu / 2)
    variance_bound = jnp.minimum(round_up(variance_bounds.min(-1)), _LARGEST_VARIANCE)

    radius = divide(complexity, n)
    width = _minimize_width(_EMPIRICAL_ETAS, _EMPIRICAL_FACTORS, variance_bound, radius)
    valid = is_probability(risk, variance) & is_size(n - 1)
    return nan_unless(valid, round_up(risk + width))
