"""Binomial probabilities, the bound that inverts their tail, and the examples that it needs."""

import math
import numbers
from bisect import bisect_left
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from rpb_jax.base.compiling import host_device
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    Side,
    as_floats,
    broadcast_together,
    compiled,
    nan_unless,
    on_side,
    tails,
)
from rpb_jax.bounds._complexity import complexity, sampling_radius
from rpb_jax.bounds._elementary import divide, log
from rpb_jax.bounds._inverse import bisect, divergence
from rpb_jax.bounds._kl_bounds import kl_bound
from rpb_jax.bounds._rounding import clip_to_unit, round_down, round_up, slack, spacing

# From 16 on, five terms of Stirling's series are exact to float64.
_SMALL_REMAINDERS = [
    math.log(math.factorial(x) / (math.sqrt(2 * math.pi * x) * (x / math.e) ** x))
    for x in range(1, 16)
]
_MOST_EXAMPLES = 10**10


def _stirling_remainder(x: jax.Array) -> jax.Array:
    """ln x! − ln(√(2πx)·(x/e)^x) for whole x ≥ 1."""
    r = 1 / (x * x)
    series = divide(1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188))), x)
    table = jnp.asarray(_SMALL_REMAINDERS, x.dtype)
    return jnp.where(x < 16, table[jnp.clip(x, 1, 15).astype(jnp.int32) - 1], series)


def log_peak(k: jax.Array, n: jax.Array) -> jax.Array:
    """ln Binomial(k; n, k/n), rounded up. Less n·kl(k/n‖p), it is ln Binomial(k; n, p)."""
    hits, misses = jnp.maximum(k, 1), jnp.maximum(n - k, 1)
    remainders = _stirling_remainder(n) - _stirling_remainder(hits) - _stirling_remainder(misses)
    value = remainders - log(2 * math.pi * hits * divide(misses, n)) / 2
    return jnp.where((k > 0) & (k < n), round_up(value, 1 - value), 0)


def _tail_over_last_term(k: jax.Array, n: jax.Array, p: jax.Array) -> jax.Array:
    """At least P(X ≤ k)/P(X = k) for X ~ Binomial(n, p), where p > k/n."""
    odds = divide(1 - p, p)

    def ratio(j: jax.Array) -> jax.Array:
        return divide(jnp.maximum(j, 0), n - j + 1) * odds

    def is_open(state: tuple[jax.Array, ...]) -> jax.Array:
        j, term, total = state
        return (term > spacing(p) * total) & (ratio(j) < 1)

    def add_term(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        j, term, total = state
        following = term * ratio(j)
        moved = j - 1, following, total + following
        return tuple(jnp.where(is_open(state), *pair) for pair in zip(moved, state, strict=True))

    start: tuple[jax.Array, ...] = k, jnp.ones_like(p), jnp.ones_like(p)
    j, term, total = jax.lax.while_loop(lambda state: jnp.any(is_open(state)), add_term, start)
    # The ratios fall, so a geometric series covers the rest. Each term added a few roundings.
    last = round_up(ratio(j))
    rest = jnp.where(last < 1, divide(term * last, 1 - last), jnp.inf)
    return (total + rest) * (1 + 5 * spacing(p) * (k - j))


def _rate(k: jax.Array, n: jax.Array) -> jax.Array:
    return jnp.minimum(divide(k, n) * (1 + 2 * spacing(k)), 1)


@jax.custom_jvp
def _invert_tail(k: jax.Array, n: jax.Array, delta: jax.Array, ceiling: jax.Array) -> jax.Array:
    """Bisects between the observed rate and `ceiling`, which is known to be a valid bound."""
    rate = _rate(k, n)
    peak, surprise = log_peak(k, n), complexity(0.0, delta)

    def is_beyond(p: jax.Array) -> jax.Array:
        log_terms = log(_tail_over_last_term(k, n, p))
        gain = round_down(n * divergence(rate, p)) - round_up(log_terms, log_terms + 1) - peak
        return gain > surprise

    # Where floats cannot count to n, the bracket starts closed at the ceiling.
    inner = jnp.where(n * spacing(n) <= 1, rate, ceiling)
    return bisect(is_beyond, inner, ceiling, tolerance=slack(k) * ceiling)


@_invert_tail.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError("binomial_tail_bound takes whole counts and has no gradient; use kl_bound.")


def upper_tail(errors: jax.Array, n: jax.Array, delta: jax.Array) -> jax.Array:
    """`binomial_tail_bound` for checked float64 arguments, in a program of half the size."""
    rate, radius = _rate(errors, n), sampling_radius(n, delta)
    # The quadratic relaxation of the kl bound, which spares compiling the kl inverse.
    ceiling = round_up(rate + jnp.sqrt(2 * rate * radius) + 2 * radius)
    return _invert_tail(errors, n, delta, jnp.minimum(ceiling, 1))


@compiled
def binomial_tail_bound(
    errors: Numbers, *, n: Numbers, delta: Numbers, side: Side = "upper"
) -> jax.Array:
    """The Clopper–Pearson bound: the largest p with P(Binomial(n, p) ≤ errors) ≥ δ.

    It holds with probability 1 − δ for one 0-1 outcome on each of n i.i.d. examples, with n fixed
    beforehand, and is never above `kl_bound`. `errors` and `n` are whole numbers. The result is
    never below the exact value, nor below errors/n (which matters only for δ > ½). In float32 it
    is `kl_bound` for n > 2²³. Differentiating it raises an error. `side="lower"` gives the least p
    with P(Binomial(n, p) ≥ errors) ≥ δ, and `side="both"` stacks lower and upper, each with δ/2.

    Source: Clopper and Pearson (1934).

    >>> print(f"{binomial_tail_bound(100, n=1000, delta=0.05):.4f}")
    0.1170
    """
    k, n, delta = broadcast_together(*as_floats(errors, n, delta))
    valid = (k >= 0) & (k <= n) & (k == jnp.floor(k)) & (n == jnp.floor(n))
    k, share = nan_unless(valid, k), nan_unless(delta <= 1, delta / tails(side))

    def bound(upper: bool) -> jax.Array:
        hits = k if upper else n - k
        tail = _invert_tail(hits, n, share, kl_bound(_rate(hits, n), n=n, delta=share))
        # 1 − x is exact for x ≥ ½, and elsewhere the margin covers its rounding.
        return tail if upper else clip_to_unit(round_down(1 - tail))

    return on_side(side, bound)


def examples_needed(target: float, *, error: float = 0.0, delta: float) -> int:
    """How many examples `binomial_tail_bound` needs to reach `target`, to within a few.

    A classifier whose true error is `error` shows more than that in about half of all samples, so
    plan with a pessimistic one. This function takes plain numbers and does not work under `jit`.

    Args:
      target: The bound to reach.
      error: The error that the examples will show. Their count of errors is rounded up.
      delta: The probability with which the bound may fail.

    >>> examples_needed(0.01, delta=0.05), examples_needed(0.05, error=0.03, delta=0.05)
    (299, 361)
    """
    given = target, error, delta
    if not all(isinstance(x, numbers.Real) for x in given) or not (
        0 <= error < target < 1 and 0 < delta < 1
    ):
        raise RpbError(f"numbers with 0 <= error < target < 1 and 0 < delta < 1 are due: {given}")
    rate = Fraction(str(error))

    def suffices(errors: int, n: int) -> bool:
        if n > _MOST_EXAMPLES:
            raise RpbError(
                f"a target of {target} at an error of {error} needs billions of examples"
            )
        with jax.enable_x64(True), jax.default_device(host_device()):
            return bool(binomial_tail_bound(errors, n=n, delta=float(delta)) <= target)

    # The bound jumps up with each further error, so first find the errors and then the size.
    errors = _least(lambda k: suffices(k, math.floor(k / rate))) if rate else 0
    return _least(lambda n: suffices(errors, n))


def _least(holds: Callable[[int], bool]) -> int:
    """The least positive number at which a condition holds that stays true from there on."""
    limit = 1
    while not holds(limit):
        limit *= 2
    return bisect_left(range(limit), True, lo=limit // 2 + 1, key=holds) if limit > 1 else 1
