"""Binomial probabilities, the bound that inverts their tail, and the examples that it needs.

Throughout, X is Binomial(n, p), and k is the number of errors that was observed.
"""

import math
import numbers
from bisect import bisect_left
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from rpb_jax.base.compiling import get_host_device
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    broadcast_together,
    has_no_fraction,
    jit_with_floats,
    nan_unless,
)
from rpb_jax.bounds._bisection import bisect_outwards
from rpb_jax.bounds._complexity import compute_complexity, compute_sampling_radius
from rpb_jax.bounds._divergence import compute_coin_kl
from rpb_jax.bounds._elementary import divide, log
from rpb_jax.bounds._kl_bounds import kl_bound
from rpb_jax.bounds._rounding import (
    clip_to_unit,
    get_float_spacing,
    get_relative_margin,
    round_down,
    round_up,
)
from rpb_jax.bounds._sides import Side, bound_sides, count_sides

# From here on, five terms of Stirling's series are exact to float64. Below, a table serves.
_STIRLING_SERIES_START = 16
_STIRLING_REMAINDERS = [
    math.log(math.factorial(x) / (math.sqrt(2 * math.pi * x) * (x / math.e) ** x))
    for x in range(1, _STIRLING_SERIES_START)
]
# `examples_needed` gives up beyond this.
_MOST_EXAMPLES_NEEDED = 10**10


class _TailSum(NamedTuple):
    """A partial sum of P(X = j)/P(X = k), from j = k downwards.

    Attributes:
      j: The last j that was added.
      term: Its term.
      total: The sum so far.
    """

    j: jax.Array
    term: jax.Array
    total: jax.Array


def _compute_stirling_remainder(x: jax.Array) -> jax.Array:
    """ln x! − ln(√(2πx)·(x/e)^x), the error of Stirling's formula, for whole x ≥ 1."""
    r = 1 / (x * x)
    series = divide(1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188))), x)
    table = jnp.asarray(_STIRLING_REMAINDERS, x.dtype)
    is_in_table = x < _STIRLING_SERIES_START
    place = jnp.clip(x, 1, len(_STIRLING_REMAINDERS)).astype(jnp.int32) - 1
    return jnp.where(is_in_table, table[place], series)


def compute_binomial_log_peak(k: jax.Array, n: jax.Array) -> jax.Array:
    """ln P(X = k) at the p that makes it largest, p = k/n, rounded up.

    For any other p, ln P(X = k) is this minus n·kl(k/n‖p).
    """
    hits = jnp.maximum(k, 1)
    misses = jnp.maximum(n - k, 1)
    remainders = (
        _compute_stirling_remainder(n)
        - _compute_stirling_remainder(hits)
        - _compute_stirling_remainder(misses)
    )
    log_peak = remainders - log(2 * math.pi * hits * divide(misses, n)) / 2
    # At k = 0 and k = n the probability is 1.
    return jnp.where((k > 0) & (k < n), round_up(log_peak, scale=1 - log_peak), 0)


def _bound_tail_ratio(k: jax.Array, n: jax.Array, p: jax.Array) -> jax.Array:
    """At least P(X ≤ k)/P(X = k), for p > k/n. It adds terms until they no longer matter."""
    spacing = get_float_spacing(p)
    odds_against = divide(1 - p, p)

    def compute_next_ratio(j: jax.Array) -> jax.Array:
        """P(X = j − 1)/P(X = j)."""
        return divide(jnp.maximum(j, 0), n - j + 1) * odds_against

    def is_unfinished(tail: _TailSum) -> jax.Array:
        return (tail.term > spacing * tail.total) & (compute_next_ratio(tail.j) < 1)

    def add_term(tail: _TailSum) -> _TailSum:
        term = tail.term * compute_next_ratio(tail.j)
        longer = _TailSum(tail.j - 1, term, tail.total + term)
        # Finished sums stay put, so that a result does not depend on the rest of its batch.
        return jax.tree.map(lambda new, old: jnp.where(is_unfinished(tail), new, old), longer, tail)

    start = _TailSum(j=k, term=jnp.ones_like(p), total=jnp.ones_like(p))
    tail = jax.lax.while_loop(lambda tail: jnp.any(is_unfinished(tail)), add_term, start)
    # The ratios fall, so a geometric series covers the rest.
    ratio = round_up(compute_next_ratio(tail.j))
    rest = jnp.where(ratio < 1, divide(tail.term * ratio, 1 - ratio), jnp.inf)
    # Each term added a few roundings.
    return (tail.total + rest) * (1 + 5 * spacing * (k - tail.j))


def _compute_observed_rate(k: jax.Array, n: jax.Array) -> jax.Array:
    """k/n, rounded up."""
    return jnp.minimum(divide(k, n) * (1 + 2 * get_float_spacing(k)), 1)


@jax.custom_jvp
def _invert_binomial_tail(
    k: jax.Array, n: jax.Array, delta: jax.Array, ceiling: jax.Array
) -> jax.Array:
    """The least p that is known to have P(X ≤ k) < δ, between k/n and `ceiling`.

    X is Binomial(n, p). The ceiling must be a valid bound already, since it is the result if no
    such p is found.
    """
    rate = _compute_observed_rate(k, n)
    log_peak = compute_binomial_log_peak(k, n)
    log_inverse_delta = compute_complexity(kl=0.0, delta=delta)

    def is_beyond(p: jax.Array) -> jax.Array:
        """Whether P(X ≤ k) is certainly below δ at this p, whatever the rounding."""
        log_ratio = log(_bound_tail_ratio(k, n, p))
        drop_from_peak = round_down(n * compute_coin_kl(rate, p))
        log_inverse_tail = drop_from_peak - round_up(log_ratio, scale=log_ratio + 1) - log_peak
        return log_inverse_tail > log_inverse_delta

    # Where floats cannot count to n, the bracket starts closed at the ceiling.
    can_count = n * get_float_spacing(n) <= 1
    inner = jnp.where(can_count, rate, ceiling)
    return bisect_outwards(is_beyond, inner, ceiling, tolerance=get_relative_margin(k) * ceiling)


@_invert_binomial_tail.defjvp
def _refuse_tail_gradient(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> NoReturn:
    raise TypeError("binomial_tail_bound takes whole counts and has no gradient; use kl_bound.")


def bound_checked_binomial_tail(errors: jax.Array, n: jax.Array, delta: jax.Array) -> jax.Array:
    """The upper `binomial_tail_bound`, for float64 arguments that the caller has checked.

    Its program is half the size, and so compiles sooner.
    """
    rate = _compute_observed_rate(errors, n)
    radius = compute_sampling_radius(n, delta)
    # The quadratic relaxation of the kl bound, which spares compiling the kl inverse.
    ceiling = round_up(rate + jnp.sqrt(2 * rate * radius) + 2 * radius)
    return _invert_binomial_tail(errors, n, delta, jnp.minimum(ceiling, 1))


@jit_with_floats
def binomial_tail_bound(
    errors: Numbers, *, n: Numbers, delta: Numbers, side: Side = "upper"
) -> jax.Array:
    """The Clopper–Pearson bound: the largest p with P(Binomial(n, p) ≤ errors) ≥ δ.

    It bounds the error of a classifier that never saw the examples, with probability 1 − δ, and is
    never above `kl_bound`. The result is never below the exact value, nor below errors/n (which
    matters only for δ > ½). In float32 it is `kl_bound` for n > 2²³. Differentiating it raises an
    error.

    Source: Clopper and Pearson (1934).

    Args:
      errors: A whole number from 0 to n. Each example has one outcome, 0 or 1.
      n: The whole number of i.i.d. examples, fixed beforehand.
      delta: The probability of failure.
      side: "lower" gives the least p with P(Binomial(n, p) ≥ errors) ≥ δ. "both" stacks the lower
        and the upper bound, each with δ/2.

    >>> print(f"{binomial_tail_bound(100, n=1000, delta=0.05):.4f}")
    0.1170
    """
    k, n, delta = broadcast_together(*as_floats(errors, n, delta))
    valid = (k >= 0) & (k <= n) & has_no_fraction(k) & has_no_fraction(n)
    k = nan_unless(valid, k)
    share = nan_unless(delta <= 1, delta / count_sides(side))

    def bound_one_side(upper: bool) -> jax.Array:
        """The upper bound, or the lower one as 1 minus the upper bound on right answers."""
        # A lower bound on the errors is 1 minus an upper bound on the other outcomes.
        hits = k if upper else n - k
        ceiling = kl_bound(_compute_observed_rate(hits, n), n=n, delta=share)
        bound = _invert_binomial_tail(hits, n, share, ceiling)
        # 1 − x is exact for x ≥ ½, and elsewhere the margin covers its rounding.
        return bound if upper else clip_to_unit(round_down(1 - bound))

    return bound_sides(side, bound_one_side)


def examples_needed(target: float, *, error: float = 0.0, delta: float) -> int:
    """How many examples `binomial_tail_bound` needs to reach `target`, to within a few.

    A classifier whose true error is `error` shows more than that in about half of all samples, so
    plan with a pessimistic one. This function takes plain numbers and does not work under `jit`.

    Args:
      target: The bound to reach, above `error` and below 1.
      error: The error that the examples will show. Their count of errors is rounded up.
      delta: The probability with which the bound may fail.

    Raises:
      RpbError: If an argument is outside its range, or billions of examples would be needed.

    >>> examples_needed(0.01, delta=0.05), examples_needed(0.05, error=0.03, delta=0.05)
    (299, 361)
    """
    given = (target, error, delta)
    are_numbers = all(isinstance(value, numbers.Real) for value in given)
    are_in_range = are_numbers and 0 <= error < target < 1 and 0 < delta < 1
    if not are_in_range:
        raise RpbError(f"numbers with 0 <= error < target < 1 and 0 < delta < 1 are due: {given}")
    # By way of its decimal text, so that 0.03 is exactly 3 in 100.
    rate = Fraction(str(error))

    def reaches_target(errors: int, n: int) -> bool:
        """Whether this many errors among n examples give a bound of at most the target."""
        if n > _MOST_EXAMPLES_NEEDED:
            raise RpbError(
                f"a target of {target} at an error of {error} needs billions of examples"
            )
        with jax.enable_x64(True), jax.default_device(get_host_device()):
            return bool(binomial_tail_bound(errors, n=n, delta=float(delta)) <= target)

    # The bound jumps up with each further error, so first find the errors and then the size.
    errors = 0
    if rate > 0:
        errors = _find_least_number(lambda k: reaches_target(k, math.floor(k / rate)))
    return _find_least_number(lambda n: reaches_target(errors, n))


def _find_least_number(holds: Callable[[int], bool]) -> int:
    """The least positive whole number at which a condition holds that stays true from there on."""
    limit = 1
    while not holds(limit):
        limit *= 2
    if limit == 1:
        return 1
    # It fails at half the limit, and holds at the limit.
    return bisect_left(range(limit), True, lo=limit // 2 + 1, key=holds)
