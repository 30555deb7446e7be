"""The betting bound: one inequality for the sampling of examples and of classifiers.

To test whether the true mean of a loss f is as high as μ, bet a fraction λ of a wealth of 1 on each
example. That multiplies the wealth by (1 − λf)/(1 − λμ). If the mean is μ or more, the wealth
reaches 1/δ with probability δ at most. So the least μ at which it does is an upper bound.

In logarithms a bet *gains* −n·ln(1 − λμ), which rises with μ. It has a *debt*, which does not: the
cost of the losses, the KL, ln(1/δ), and ln(1/w) for its weight w among the bets.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    allow_promotion,
    as_floats,
    count_along,
    has_no_fraction,
    is_size,
    jit_with_floats,
    nan_unless,
    require_last_axis,
)
from rpb_jax.bounds._bisection import bisect_outwards, refuse_derivative
from rpb_jax.bounds._complexity import compute_complexity
from rpb_jax.bounds._elementary import divide, log, log1p, logsumexp
from rpb_jax.bounds._rounding import (
    get_float_spacing,
    get_relative_margin,
    round_down,
    round_up,
    sum_accurately,
)

# A bet λ is placed by its stake C = −ln(1 − λ). The best C·√n is √(2(KL + ln(1/δ))/variance): from
# 5 to 50 when the KL is small. Beyond that the KL is large, and a light weight costs little.
# These are the values of C·√n in the default grid, and their weights.
WIDE_STAKES = 3 * 2 ** (np.arange(-1, 15) / 2)
_WIDE_PROPORTIONS = np.array([1, 3, 12, 24, 24, 24, 24, 24, 24, 20, 12, 6, 3, 2, 1, 1])
WIDE_WEIGHTS = _WIDE_PROPORTIONS / _WIDE_PROPORTIONS.sum()
# At this stake λ is 0.9975: a larger one could gain a quarter of a percent at most.
LARGEST_STAKE = 6.0
# With k draws a stake must stay below k, and close to k an error costs more than any bet gains.
LARGEST_STAKE_PER_DRAW = 0.8


class _Cost(NamedTuple):
    """What losses take from the logarithm of the wealth.

    Attributes:
      amount: The cost, rounded up. Where it is not finite, this is a harmless stand-in.
      is_finite: False where a loss would take all of the wealth.
    """

    amount: jax.Array
    is_finite: jax.Array


def read_bets(
    bets: Numbers, weights: Numbers | None, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """The bets and their weights, equal by default, as arrays with one common last axis."""
    bets = jnp.atleast_1d(jnp.asarray(bets, dtype))
    if weights is None:
        weights = divide(jnp.ones_like(bets), count_along(bets, axis=-1))
    weights = jnp.atleast_1d(jnp.asarray(weights, dtype))
    require_last_axis("weights", weights, bets.shape[-1])
    return bets, weights


def check_weights_have_bets(bets: Numbers | None, weights: Numbers | None) -> None:
    """Refuses weights without bets, which would be taken for those of the default bets."""
    if bets is None and weights is not None:
        raise RpbError("weights belong to bets: give both, or neither.")


def _make_wide_bets(n: jax.Array, draws: jax.Array | None) -> jax.Array:
    """The default bets for n examples, on a new last axis. Their weights are `WIDE_WEIGHTS`."""
    stakes = jnp.asarray(WIDE_STAKES, n.dtype) / jnp.sqrt(n)[..., None]
    if draws is not None:
        stakes = jnp.minimum(stakes, LARGEST_STAKE_PER_DRAW * draws[..., None])
    return -jnp.expm1(-jnp.minimum(stakes, LARGEST_STAKE))


def _compute_cost_of_losing(fraction: jax.Array) -> _Cost:
    """−ln(1 − fraction): the cost of losing this fraction of the wealth."""
    fraction = round_up(fraction)
    amount = round_up(-log1p(-jnp.where(fraction < 1, fraction, 0)))
    return _Cost(amount, is_finite=fraction < 1)


def _sum_costs(
    counts: jax.Array, values: jax.Array, bets: jax.Array, draws: jax.Array | None
) -> _Cost:
    """For each bet, the cost of all counted losses: the Σ s(f) of `betting_bound`.

    A cost counts as finite only if a loss of 1 would have a finite one, whether or not such a loss
    occurred. Otherwise the data would decide which bets are placed, and the bound would be false.
    """
    values_and_one = jnp.concatenate([values, jnp.ones_like(values[..., :1])], -1)
    # Both arrays have the shape (..., bets, values).
    cost, is_finite = _compute_cost_of_losing(bets[..., None] * values_and_one[..., None, :])
    if draws is not None:
        cost, stays_finite = _compute_cost_of_losing(divide(cost, draws[..., None, None]))
        is_finite &= stays_finite
    terms = counts[..., None, :] * cost[..., :-1]
    total = round_up(sum_accurately(terms), scale=sum_accurately(jnp.abs(terms)))
    return _Cost(total, is_finite[..., -1])


def _compute_debts(
    costs: _Cost,
    weights: jax.Array,
    total_weight: jax.Array,
    kl: jax.Array,
    log_inverse_delta: jax.Array,
) -> jax.Array:
    """For each bet, ln(1/δ) + ln(1/weight) + KL + cost, rounded up.

    A bet without weight, or with an infinite cost, gets a debt that no gain can pay.
    """
    is_placed = costs.is_finite & (weights > 0)
    # The weights may sum to a rounding more than 1.
    shares = divide(jnp.where(is_placed, weights, 1), jnp.maximum(total_weight, 1)[..., None])
    for_confidence = log_inverse_delta[..., None] - log(shares)
    kl = kl[..., None]
    debts = round_up(
        for_confidence + kl + costs.amount,
        scale=for_confidence + jnp.abs(kl) + jnp.abs(costs.amount),
    )
    # Unlike infinity, this keeps gradients finite.
    unpayable = float(jnp.finfo(debts.dtype).max) ** 0.75
    return jnp.where(is_placed & (debts < unpayable), debts, unpayable)


def _compute_log_wealth(
    mean: jax.Array, n: jax.Array, bets: jax.Array, debts: jax.Array
) -> jax.Array:
    """ln Σ_j exp(−n·ln(1 − λ_j·mean) − debt_j), rounded down.

    It rises with the mean. Where it is positive, the true mean is taken to be lower.
    """
    gains = -n[..., None] * log1p(-round_down(bets * mean[..., None]))
    log_wealths = round_down(gains - debts, scale=jnp.abs(gains) + jnp.abs(debts) + 1)
    return logsumexp(log_wealths)


@jax.custom_jvp
def _find_break_even(
    lowest: jax.Array, n: jax.Array, bets: jax.Array, debts: jax.Array
) -> jax.Array:
    """The least mean in [lowest, 1] at which the gains are known to exceed the debts; else 1.

    A bet λ gains −n·ln(1 − λ·mean). Its debt, from `_compute_debts`, is what it must gain for that
    mean to be ruled out.
    """
    lowest, n, bets, debts = map(refuse_derivative, (lowest, n, bets, debts))
    spacing = get_float_spacing(n)
    return bisect_outwards(
        lambda mean: _compute_log_wealth(mean, n, bets, debts) > 0,
        inner=lowest,
        outer=jnp.ones_like(lowest),
        tolerance=spacing / n,
        # Just above `lowest`, which ends the search at once if the root is below it.
        first_probes=(lowest + spacing * (jnp.abs(lowest) + 0.5 / n),),
    )


@_find_break_even.defjvp
@allow_promotion()
def _differentiate_break_even(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """The break-even mean and its tangent, by differentiating both sides of log-wealth = 0.

    Where the search ends at `lowest`, the mean moves with that. Where it ends at 1, it stays.
    """
    lowest, *others = primals
    lowest_tangent, *other_tangents = tangents
    mean = _find_break_even(*primals)
    _, wealth_tangent = jax.jvp(
        lambda *moved: _compute_log_wealth(mean, *moved), others, other_tangents
    )
    _, slope_in_mean = jax.jvp(
        lambda moved: _compute_log_wealth(moved, *others), [mean], [jnp.ones_like(mean)]
    )
    is_at_lowest = _compute_log_wealth(lowest, *others) > 0
    mean_per_wealth = jnp.where(is_at_lowest | (mean >= 1), 0, -1 / slope_in_mean)
    return mean, mean_per_wealth * wealth_tangent + is_at_lowest * lowest_tangent


@jit_with_floats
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
    least value and 1. The inner sum is over all counted losses. With g = −ln(1 − λf), s is
    −ln(1 − g/k) for k draws, and g without draws.

    Unlike `sampled_pac_bayes_kl_bound` it pays neither ln(2√n) nor a separate δ′, so it is tighter
    where the KL is small. For fixed bets it holds for all n at once.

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
      weights: Shape (..., J). The w_j ≥ 0, which sum to at most 1. Equal for bets of your own.

    >>> print(f"{betting_bound([17904, 96], [0, 1], kl=0.0, n=18_000, delta=0.035):.4f}")
    0.0071
    """
    counts, values, kl, n, delta = as_floats(counts, values, kl, n, delta)
    k = None if draws is None else jnp.asarray(draws, n.dtype)
    if values.ndim == 0 or values.shape[-1] == 0:
        raise RpbError(f"values needs a last axis that is not empty, not shape {values.shape}.")
    require_last_axis("counts", counts, values.shape[-1])
    check_weights_have_bets(bets, weights)
    if bets is None:
        bets = _make_wide_bets(n, k)
        weights = WIDE_WEIGHTS
    bets, weights = read_bets(bets, weights, n.dtype)

    outcomes = n if k is None else n * k
    total_weight = sum_accurately(weights)
    log_inverse_delta = compute_complexity(kl=0.0, delta=delta)
    margin = get_relative_margin(n)
    valid = is_size(n) & (log_inverse_delta >= 0)
    if k is None:
        valid &= kl > -jnp.inf
    else:
        valid &= (kl >= 0) & is_size(k) & has_no_fraction(k)
    # Fewer outcomes than n·k would pass for examples without a loss.
    valid &= jnp.abs(sum_accurately(counts) - outcomes) <= margin * outcomes
    valid &= jnp.all((counts >= 0) & (values <= 1) & jnp.isfinite(values), -1)
    valid &= jnp.all((bets > 0) & (bets < 1) & (weights >= 0), -1) & (total_weight <= 1 + margin)

    costs = _sum_costs(counts, values, bets, k)
    debts = _compute_debts(costs, weights, total_weight, kl, log_inverse_delta)
    # Made from `valid`, so that it varies over every axis and device that any argument does.
    lowest = jnp.zeros_like(valid, n.dtype) + values.min(-1)
    bound = _find_break_even(lowest, n, bets, debts)
    # Adding the arguments carries NaN into every gradient.
    return bound + jnp.where(valid, 0, nan_unless(valid, kl + n + delta + counts.sum(-1)))
