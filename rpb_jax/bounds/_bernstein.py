"""PAC-Bayes bounds of Bernstein's kind, which gain from a small variance."""

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    compiled,
    is_probability,
    is_size,
    nan_unless,
)
from rpb_jax.bounds._complexity import complexity, per_example
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._rounding import round_up

# The grids depend on nothing, not even n. Within their range halving steps lose about 6% of a
# bound's width at most, and twelve of them reach the best η for tens of millions of examples.
_HALVINGS = 0.5 ** np.arange(12)
_UNEXPECTED_GRID = 0.75 * _HALVINGS
_UNEXPECTED_WEIGHTS = -np.log1p(-_UNEXPECTED_GRID) / _UNEXPECTED_GRID - 1
_VARIANCE_GRID = _HALVINGS
_EMPIRICAL_GRID = 2 * _HALVINGS
_EMPIRICAL_WEIGHTS = np.expm1(_EMPIRICAL_GRID) / _EMPIRICAL_GRID - 1


def _best_width(
    grid: np.ndarray, weights: np.ndarray, moment: jax.Array, radius: jax.Array
) -> jax.Array:
    """The minimum over the grid of weight(η)·moment + radius/η, rounded up."""
    eta, weight = (jnp.asarray(values, moment.dtype) for values in (grid, weights))
    widths = weight * moment[..., None] + divide(radius[..., None], eta)
    # The weights lose digits to cancellation, but never more than a rounding of the moment.
    width = widths.min(-1)
    return round_up(width, width + moment)


def unexpected_bernstein_width(
    moment: jax.Array, kl: jax.Array, n: jax.Array, delta: jax.Array
) -> jax.Array:
    """What `unexpected_bernstein_bound` adds to the mean of a loss that is at most 1."""
    radius = per_example(complexity(kl, delta, len(_UNEXPECTED_GRID)), n)
    return _best_width(_UNEXPECTED_GRID, _UNEXPECTED_WEIGHTS, moment, radius)


@compiled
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

    It holds for all posteriors with probability 1 − δ, for losses at most b = `max_loss` > 0,
    however negative. V̂ = `second_moment` averages the squared losses of single classifiers, and
    both L̂ and V̂ are exact averages over the posterior. The prior and b are independent of the
    examples. The grid is ηb = ¾·2⁻ʲ for j = 0 … 11.

    Source: Mhammedi, Grünwald and Guedj (2019).

    >>> print(f"{unexpected_bernstein_bound(0.01, 0.05, kl=5.0, n=10_000, delta=0.05):.4f}")
    0.0210
    """
    risk, moment, kl, n, delta, b = as_floats(empirical_risk, second_moment, kl, n, delta, max_loss)
    width = b * unexpected_bernstein_width(divide(divide(moment, b), b), kl, n, delta)
    valid = (b > 0) & jnp.isfinite(b) & (risk <= b) & jnp.isfinite(risk) & (moment >= 0)
    # No sample has V̂ < L̂²: such a V̂ is a variance, passed by mistake. 1% is left for rounding.
    valid &= moment >= 0.99 * risk * risk
    return nan_unless(valid, round_up(risk + width, jnp.abs(risk) + width))


@compiled
def empirical_bernstein_bound(
    empirical_risk: Numbers, variance: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers
) -> jax.Array:
    """L ≤ L̂ + min_η [(e^η − 1 − η)/η·V̄ + C/(ηn)], with C = KL + ln(24/δ), not clipped.

    V̄ = min(¼, min_μ (V̂ + C/((n−1)μ))/(1 − μ/2)) bounds the true variance. It holds for all
    posteriors with probability 1 − δ, for losses in [0, 1], n ≥ 2 and a prior independent of the
    examples. V̂ = `variance` is the exact posterior average of each classifier's unbiased sample
    variance. The grids are μ = 2⁻ʲ and η = 2·2⁻ʲ for j = 0 … 11.

    Source: Tolstikhin and Seldin (2013).

    >>> print(f"{empirical_bernstein_bound(0.3, 0.01, kl=5.0, n=10_000, delta=0.05):.4f}")
    0.3067
    """
    risk, variance, kl, n, delta = as_floats(empirical_risk, variance, kl, n, delta)
    total = complexity(kl, delta, 2 * len(_HALVINGS))
    mu = jnp.asarray(_VARIANCE_GRID, risk.dtype)
    raised = variance[..., None] + divide(divide(total, n - 1)[..., None], mu)
    variances = divide(raised, 1 - mu / 2)
    true_variance = jnp.minimum(round_up(variances.min(-1)), 0.25)
    width = _best_width(_EMPIRICAL_GRID, _EMPIRICAL_WEIGHTS, true_variance, divide(total, n))
    valid = is_probability(risk, variance) & is_size(n - 1)
    return nan_unless(valid, round_up(risk + width))
