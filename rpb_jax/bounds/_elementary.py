"""Division, logarithms and exponentials that are accurate to a few roundings on every device.

In float32, a TPU's own logarithm errs by up to 4,030 units in the last place, its expm1 by 1,772
and its division by 198, far beyond the margins of `_rounding`. These are made from sums, products
and bits, which every device rounds alike. Float64 uses XLA's functions.

Whatever a bound's validity rests on uses them. A guess, a bet or a slope need not, and neither does
a division by a constant, which XLA turns into a product.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_SMALLEST_NORMAL = np.finfo(np.float32).tiny
_BITS_OF_ROOT_HALF = int(np.float32(0.5**0.5).view(np.int32))
# ln 2 in two parts. The first is so short that its product with any exponent is exact.
_LN2_HEAD = 355 / 512
_LN2_TAIL = math.log(2) - _LN2_HEAD
# The coefficients of (x − ln(1 + x))/x² for 1 + x in [√½, √2], the lowest power first.
_LOG_FIT = np.polynomial.Chebyshev.interpolate(
    lambda x: (x - np.log1p(x)) / x**2, 9, [0.5**0.5 - 1, 2**0.5 - 1]
)
_LOG_SERIES = np.asarray(_LOG_FIT.convert(kind=np.polynomial.Polynomial).coef, float).tolist()
# Taylor's coefficients of (x + ln(1 − x))/−x², which are exact to float64 for |x| < ¼.
_FLOAT64_LOG_SERIES = [1 / power for power in range(2, 26)]
# Taylor's coefficients of (eˣ − 1)/x, for |x| ≤ ln √2.
_EXP_SERIES = [1 / math.factorial(power) for power in range(1, 8)]


class _LogParts(NamedTuple):
    """The logarithm of x = (1 + r)·2^k in parts: ln x = remainder − shortfall + log_of_power.

    Attributes:
      remainder: r, with 1 + r in [√½, √2).
      shortfall: r − ln(1 + r), which is never negative.
      log_of_power: k·ln 2.
    """

    remainder: jax.Array
    shortfall: jax.Array
    log_of_power: jax.Array


def divide(numerator: jax.Array | float, denominator: jax.Array | float) -> jax.Array:
    """The quotient, which in float32 is corrected by one step of Newton's method."""
    quotient = jnp.divide(numerator, denominator)
    if quotient.dtype == jnp.float64:
        return quotient
    residual = numerator - quotient * denominator
    return _correct_value(quotient, quotient + residual / denominator)


def log(x: jax.Array) -> jax.Array:
    """ln x."""
    rough = jnp.log(x)
    if x.dtype == jnp.float64:
        return rough
    return _correct_value(rough, _compute_float32_log(x, x - 1))


def log1p(x: jax.Array) -> jax.Array:
    """ln(1 + x), which keeps its digits near x = 0."""
    rough = jnp.log1p(x)
    if x.dtype == jnp.float64:
        return rough
    return _correct_value(rough, _compute_float32_log(1 + x, x))


def compute_log_shortfall(x: jax.Array, x_minus_one: jax.Array) -> jax.Array:
    """x − 1 − ln x, which is never negative and does not cancel near x = 1.

    The caller gives x − 1 apart, since it may know more of its digits than x holds. The result is
    infinite at x = 0, and NaN below.
    """
    if x.dtype == jnp.float64:
        series = _evaluate_series(_FLOAT64_LOG_SERIES, -x_minus_one)
        is_near_one = jnp.abs(x_minus_one) < 1 / 4
        return jnp.where(is_near_one, -x_minus_one * series, x_minus_one - jnp.log(x))
    # Training computes this for every weight at every step, so XLA's logarithm is left out.
    parts = _split_log(x, x_minus_one)
    is_near_one = parts.log_of_power == 0
    far_from_one = x_minus_one - parts.remainder - parts.log_of_power + parts.shortfall
    value = jnp.where(is_near_one, parts.shortfall, far_from_one)
    is_normal = x >= _SMALLEST_NORMAL
    below_normal = jnp.where(x >= 0, x + jnp.inf, jnp.nan)
    return jnp.where(is_normal, value, below_normal)


def exp(x: jax.Array) -> jax.Array:
    """eˣ."""
    rough = jnp.exp(x)
    if x.dtype == jnp.float64:
        return rough
    accurate, _ = _compute_float32_exp_and_expm1(x)
    return _correct_value(rough, accurate)


def expm1(x: jax.Array) -> jax.Array:
    """eˣ − 1, which keeps its digits near x = 0."""
    rough = jnp.expm1(x)
    if x.dtype == jnp.float64:
        return rough
    _, accurate = _compute_float32_exp_and_expm1(x)
    return _correct_value(rough, accurate)


def logsumexp(x: jax.Array) -> jax.Array:
    """ln Σ eˣ over the last axis. The largest x is taken out first, so that nothing overflows."""
    largest = jax.lax.stop_gradient(x.max(-1))
    largest = jnp.where(jnp.isfinite(largest), largest, 0)
    return largest + log(exp(x - largest[..., None]).sum(-1))


def _correct_value(rough: jax.Array, accurate: jax.Array) -> jax.Array:
    """The accurate value, with the derivatives, infinities and NaN of XLA's rough one."""
    # The two are so close that their difference is exact.
    error = jax.lax.stop_gradient(accurate - rough)
    return rough + jnp.where(jnp.isfinite(error), error, 0)


def _evaluate_series(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """x·(c₀ + c₁x + c₂x² + …), by Horner's rule."""
    total = coefficients[-1] * x
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * x
    return total


def _build_power_of_two(exponent: jax.Array) -> jax.Array:
    """2^exponent in float32, made from its bits. It is 0 at −127, and infinite at 128."""
    bits = (exponent.astype(jnp.int32) + _EXPONENT_BIAS) << _MANTISSA_BITS
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _split_log(x: jax.Array, x_minus_one: jax.Array) -> _LogParts:
    """The parts of ln x, for a positive normal float32 x.

    Near x = 1, where no power of two is split off, the remainder is `x_minus_one` itself, and so
    keeps all the digits that the caller knows.
    """
    bits = jax.lax.bitcast_convert_type(x, jnp.int32)
    exponent = (bits - _BITS_OF_ROOT_HALF) >> _MANTISSA_BITS
    # Scaled in two steps, since 2⁻¹²⁷ and 2⁻¹²⁸ are no normal numbers.
    half_scaled = x * _build_power_of_two(-(exponent >> 1))
    remainder = half_scaled * _build_power_of_two((exponent >> 1) - exponent) - 1
    remainder = jnp.where(exponent == 0, x_minus_one, remainder)
    shortfall = remainder * _evaluate_series(_LOG_SERIES, remainder)
    return _LogParts(remainder, shortfall, exponent.astype(x.dtype) * math.log(2))


@jax.jit
def _compute_float32_log(x: jax.Array, x_minus_one: jax.Array) -> jax.Array:
    """ln x where x is a positive normal number, and NaN elsewhere."""
    parts = _split_log(x, x_minus_one)
    is_normal = x >= _SMALLEST_NORMAL
    return jnp.where(is_normal, parts.remainder - parts.shortfall + parts.log_of_power, jnp.nan)


@jax.jit
def _compute_float32_exp_and_expm1(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """eˣ and eˣ − 1. The first is 0 below x = −87.7, and infinite above 88.4."""
    x = jnp.clip(x, -_EXPONENT_BIAS * math.log(2), (_EXPONENT_BIAS + 1) * math.log(2))
    # eˣ = 2^exponent·e^remainder.
    exponent = jnp.round(x * (1 / math.log(2)))
    remainder = x - exponent * _LN2_HEAD - exponent * _LN2_TAIL
    expm1_of_remainder = _evaluate_series(_EXP_SERIES, remainder)
    value = _build_power_of_two(exponent) * (1 + expm1_of_remainder)
    return value, jnp.where(exponent == 0, expm1_of_remainder, value - 1)
