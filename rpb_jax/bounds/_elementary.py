"""Division, logarithms and exponentials that are accurate to a few roundings on every device.

In float32, a TPU's own logarithm errs by up to 4,030 units in the last place, its expm1 by 1,772
and its division by 198, far beyond the margins of `_rounding`. These are made from sums, products
and bits, which every device rounds alike. Float64 uses XLA's functions.

Whatever a bound's validity rests on uses them. A guess, a bet or a slope need not, and neither does
a division by a constant, which XLA turns into a product.
"""

import math
from collections.abc import Sequence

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
# The coefficients of (x − ln(1 + x))/x² for 1 + x in [√½, √2], and of (eˣ − 1)/x for |x| ≤ ln √2.
_LOG_FIT = np.polynomial.Chebyshev.interpolate(
    lambda x: (x - np.log1p(x)) / x**2, 9, [0.5**0.5 - 1, 2**0.5 - 1]
)
_LOG_SERIES = np.asarray(_LOG_FIT.convert(kind=np.polynomial.Polynomial).coef, float).tolist()
_EXP_SERIES = [1 / math.factorial(power) for power in range(1, 8)]


def divide(numerator: jax.Array | float, denominator: jax.Array | float) -> jax.Array:
    """The quotient, corrected by one step of Newton's method."""
    quotient = jnp.divide(numerator, denominator)
    if quotient.dtype == jnp.float64:
        return quotient
    return _correct(quotient, quotient + (numerator - quotient * denominator) / denominator)


def log(x: jax.Array) -> jax.Array:
    """ln x."""
    return jnp.log(x) if x.dtype == jnp.float64 else _correct(jnp.log(x), _log(x, x - 1))


def log1p(x: jax.Array) -> jax.Array:
    """ln(1 + x), which keeps its digits near x = 0."""
    return jnp.log1p(x) if x.dtype == jnp.float64 else _correct(jnp.log1p(x), _log(1 + x, x))


def log_shortfall(x: jax.Array, less_one: jax.Array) -> jax.Array:
    """x − 1 − ln x ≥ 0, where x − 1 is given apart so that it keeps its digits."""
    if x.dtype == jnp.float64:
        series = _evaluate_series([1 / power for power in range(2, 26)], -less_one)
        return jnp.where(jnp.abs(less_one) < 1 / 4, -less_one * series, less_one - jnp.log(x))
    # Training computes this for every weight at every step, so XLA's logarithm is left out.
    reduced, shortfall, rest = _split_log(x, less_one)
    value = jnp.where(rest == 0, shortfall, less_one - reduced - rest + shortfall)
    return jnp.where(x >= _SMALLEST_NORMAL, value, jnp.where(x >= 0, x + jnp.inf, jnp.nan))


def exp(x: jax.Array) -> jax.Array:
    """eˣ."""
    return jnp.exp(x) if x.dtype == jnp.float64 else _correct(jnp.exp(x), _exp_and_expm1(x)[0])


def expm1(x: jax.Array) -> jax.Array:
    """eˣ − 1, which keeps its digits near x = 0."""
    return jnp.expm1(x) if x.dtype == jnp.float64 else _correct(jnp.expm1(x), _exp_and_expm1(x)[1])


def logsumexp(x: jax.Array) -> jax.Array:
    """ln Σ eˣ over the last axis."""
    top = jax.lax.stop_gradient(x.max(-1))
    top = jnp.where(jnp.isfinite(top), top, 0)
    return top + log(exp(x - top[..., None]).sum(-1))


def _correct(rough: jax.Array, accurate: jax.Array) -> jax.Array:
    """The accurate value, with the derivatives, infinities and NaN of XLA's rough one."""
    # The two are so close that their difference is exact.
    error = jax.lax.stop_gradient(accurate - rough)
    return rough + jnp.where(jnp.isfinite(error), error, 0)


def _evaluate_series(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """x·(c₀ + c₁x + c₂x² + …)."""
    total = coefficients[-1] * x
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * x
    return total


def _power_of_two(exponent: jax.Array) -> jax.Array:
    """2^exponent in float32. It is 0 at −127, and infinite at 128."""
    bits = (exponent.astype(jnp.int32) + _EXPONENT_BIAS) << _MANTISSA_BITS
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _split_log(x: jax.Array, less_one: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For a normal float32 x = (1 + r)·2^k with 1 + r in [√½, √2): r, r − ln(1 + r), and k·ln 2.

    At k = 0, r is `less_one`, which is x − 1 with all its digits.
    """
    bits = jax.lax.bitcast_convert_type(x, jnp.int32)
    exponent = (bits - _BITS_OF_ROOT_HALF) >> _MANTISSA_BITS
    # Scaled in two steps, since 2⁻¹²⁷ and 2⁻¹²⁸ are no normal numbers.
    reduced = x * _power_of_two(-(exponent >> 1)) * _power_of_two((exponent >> 1) - exponent) - 1
    reduced = jnp.where(exponent == 0, less_one, reduced)
    shortfall = reduced * _evaluate_series(_LOG_SERIES, reduced)
    return reduced, shortfall, exponent.astype(x.dtype) * math.log(2)


@jax.jit
def _log(x: jax.Array, less_one: jax.Array) -> jax.Array:
    """ln x in float32 where x is a positive normal number, and NaN elsewhere."""
    reduced, shortfall, rest = _split_log(x, less_one)
    return jnp.where(x >= _SMALLEST_NORMAL, reduced - shortfall + rest, jnp.nan)


@jax.jit
def _exp_and_expm1(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """eˣ and eˣ − 1 in float32. The first is 0 below x = −87.7, and infinite above 88.4."""
    # eˣ = 2^exponent·e^reduced.
    x = jnp.clip(x, -_EXPONENT_BIAS * math.log(2), (_EXPONENT_BIAS + 1) * math.log(2))
    exponent = jnp.round(x * (1 / math.log(2)))
    reduced = x - exponent * _LN2_HEAD - exponent * _LN2_TAIL
    rise = _evaluate_series(_EXP_SERIES, reduced)
    value = _power_of_two(exponent) * (1 + rise)
    return value, jnp.where(exponent == 0, rise, value - 1)
