"""The betting bound: one inequality for the sampling of examples and of classifiers."""

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    compiled,
    is_size,
    nan_unless,
    require_last_axis,
    size_as_float,
    standard_promotion,
)
from rpb_jax.bounds._complexity import complexity
from rpb_jax.bounds._elementary import divide, log, log1p, logsumexp
from rpb_jax.bounds._inverse import bisect, refuse_derivative
from rpb_jax.bounds._rounding import blocked_sum, round_down, round_up, slack, spacing

# A bet λ is placed by its stake C = −ln(1 − λ). The best C·√n is √(2(KL + ln(1/δ))/variance): from
# 5 to 50 when the KL is small. Beyond that the KL is large, and a light weight costs little.
WIDE_STAKES = 3 * 2 ** (np.arange(-1, 15) / 2)
_SHAPE = np.array([1, 3, 12, 24, 24, 24, 24, 24, 24, 20, 12, 6, 3, 2, 1, 1])
WIDE_WEIGHTS = _SHAPE / _SHAPE.sum()
# At this stake λ is 0.9975: a larger one could gain a quarter of a percent at most.
LARGEST_STAKE = 6.0
# With k draws a stake must stay below k, and close to k an error costs more than any bet gains.
LARGEST_STAKE_PER_DRAW = 0.8


def _wide_bets(n: jax.Array, draws: jax.Array | None) -> jax.Array:
    stakes = jnp.asarray(WIDE_STAKES, n.dtype) / jnp.sqrt(n)[..., None]
    if draws is not None:
        stakes = jnp.minimum(stakes, LARGEST_STAKE_PER_DRAW * draws[..., None])
    return -jnp.expm1(-jnp.minimum(stakes, LARGEST_STAKE))


def _minus_log_complement(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """−ln(1 − x) rounded up, and whether it exists. Where it does not, the first is finite."""
    x = round_up(x)
    return round_up(-log1p(-jnp.where(x < 1, x, 0))), x < 1


def _costs(
    counts: jax.Array, values: jax.Array, bets: jax.Array, draws: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Each bet's Σ s(f), rounded up, and whether the bet could bear a loss of 1."""

    def cost_of(staked: jax.Array) -> tuple[jax.Array, jax.Array]:
        cost, exists = _minus_log_complement(staked)
        if draws is None:
            return cost, exists
        cost, exists_too = _minus_log_complement(divide(cost, draws[..., None, None]))
        return cost, exists & exists_too

    # The loss of 1 is appended whatever was observed, so that the data decide no bet's fate.
    with_one = jnp.concatenate([values, jnp.ones_like(values[..., :1])], -1)
    each, exists = cost_of(bets[..., None] * with_one[..., None, :])
    terms = counts[..., None, :] * each[..., :-1]
    return round_up(blocked_sum(terms), blocked_sum(jnp.abs(terms))), exists[..., -1]


def _log_wealth(mean: jax.Array, n: jax.Array, bets: jax.Array, debts: jax.Array) -> jax.Array:
    """ln Σ_j exp(−n·ln(1 − λ_j·mean) − debt_j), rounded down. It rises with the mean."""
    gains = -n[..., None] * log1p(-round_down(bets * mean[..., None]))
    logs = round_down(gains - debts, jnp.abs(gains) + jnp.abs(debts) + 1)
    return logsumexp(logs)


@jax.custom_jvp
def _break_even(lowest: jax.Array, n: jax.Array, bets: jax.Array, debts: jax.Array) -> jax.Array:
    """The least mean in [lowest, 1] at which the wealth is known to pass 1; else 1."""
    lowest, n, bets, debts = map(refuse_derivative, (lowest, n, bets, debts))
    return bisect(
        lambda mean: _log_wealth(mean, n, bets, debts) > 0,
        inner=lowest,
        outer=jnp.ones_like(lowest),
        tolerance=spacing(n) / n,
        first_probes=(lowest + spacing(n) * (jnp.abs(lowest) + 0.5 / n),),
    )


@_break_even.defjvp
@standard_promotion()
def _break_even_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    lowest, *others = primals
    mean = _break_even(*primals)
    shift = jax.jvp(lambda *xs: _log_wealth(mean, *xs), others, list(tangents[1:]))[1]
    slope = jax.jvp(lambda x: _log_wealth(x, *others), [mean], [jnp.ones_like(mean)])[1]
    at_lowest = _log_wealth(lowest, *others) > 0
    by_shift = jnp.where(at_lowest | (mean >= 1), 0, -1 / slope)
    return mean, by_shift * shift + at_lowest * tangents[0]


@compiled
def betting_bound(
    counts: Numbers,
    values: Numbers,
    *,
    kl: Numbers,
    n: Numbers,
    delta: Numbers,
    draws: Numbers | None = None,
    bets: Numbers | None = None,
    weights: Numbers | None = None,
) -> jax.Array:
    """An upper bound on the true mean of a loss f ≤ 1, which holds with probability 1 − δ.

    It is the μ at which Σ_j w_j·(1 − λ_j·μ)⁻ⁿ·exp(−Σ s_j(f) − KL) reaches 1/δ, kept between the
    least value and 1. Here g = −ln(1 − λf), and s = −ln(1 − g/k) with k draws or s = g without.
    It pays neither ln(2√n) nor a separate δ′, and for fixed bets it holds for all n at once.

    Args:
      counts: Shape (..., V). How often each value occurred. They sum to n·draws, or to n.
      values: Shape (..., V). The values of f, all at most 1. They may be negative.
      kl: Shape (...). KL(ρ‖π) for a prior that never saw the examples. For one network drawn from
        ρ, its log-ratio ln(dρ/dπ), which may be negative.
      n: Shape (...). The number of examples.
      delta: Shape (...). The probability of failure.
      draws: Shape (...). The fresh classifiers drawn for each example; ten or more work best. None
        for one fixed network, or for counts that are exact averages over ρ.
      bets: Shape (..., J). The λ_j in (0, 1), chosen without these examples. One with
        −ln(1 − λ) ≥ draws is dropped, with its weight. By default a wide grid made from n.
      weights: Shape (..., J). The w_j ≥ 0, which sum to at most 1. Equal by default.

    >>> print(f"{betting_bound([17904, 96], [0, 1], kl=0.0, n=18_000, delta=0.035):.4f}")
    0.0071
    """
    counts, values, kl, n, delta = as_floats(counts, values, kl, n, delta)
    k = None if draws is None else jnp.asarray(draws, n.dtype)
    if values.ndim == 0 or values.shape[-1] == 0:
        raise RpbError(f"values needs a last axis that is not empty, not shape {values.shape}.")
    require_last_axis("counts", counts, values.shape[-1])
    if bets is None:
        if weights is not None:
            raise RpbError("weights belong to bets: give both, or neither.")
        bets, weights = _wide_bets(n, k), WIDE_WEIGHTS
    bets = jnp.atleast_1d(jnp.asarray(bets, n.dtype))
    if weights is None:
        weights = divide(jnp.ones_like(bets), size_as_float(bets, axis=-1))
    weights = jnp.atleast_1d(jnp.asarray(weights, n.dtype))
    require_last_axis("weights", weights, bets.shape[-1])

    outcomes, total_weight = n if k is None else n * k, blocked_sum(weights)
    surprise = complexity(0.0, delta)
    valid = is_size(n) & (surprise >= 0)
    valid &= (kl > -jnp.inf) if k is None else (kl >= 0) & is_size(k) & (k == jnp.floor(k))
    # Fewer outcomes than n·k would pass for examples without a loss.
    valid &= jnp.abs(blocked_sum(counts) - outcomes) <= slack(n) * outcomes
    valid &= jnp.all((counts >= 0) & (values <= 1) & jnp.isfinite(values), -1)
    valid &= jnp.all((bets > 0) & (bets < 1) & (weights >= 0), -1) & (total_weight <= 1 + slack(n))

    costs, bearable = _costs(counts, values, bets, k)
    placed = bearable & (weights > 0)
    parts = divide(jnp.where(placed, weights, 1), jnp.maximum(total_weight, 1)[..., None])
    fixed = surprise[..., None] - log(parts)
    ratio = kl[..., None]
    debts = round_up(fixed + ratio + costs, fixed + jnp.abs(ratio) + jnp.abs(costs))
    # No wealth ever pays this debt. Unlike infinity, it keeps gradients finite.
    unpayable = float(jnp.finfo(n.dtype).max) ** 0.75
    debts = jnp.where(placed & (debts < unpayable), debts, unpayable)
    # Like `valid`, it varies over every axis and device that any argument does.
    lowest = jnp.zeros_like(valid, n.dtype) + values.min(-1)
    bound = _break_even(lowest, n, bets, debts)
    # The sum carries NaN into every gradient.
    return bound + jnp.where(valid, 0, nan_unless(valid, kl + n + delta + counts.sum(-1)))
