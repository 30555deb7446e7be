"""The kl divergence between two coins, in a form that does not cancel where they are close."""

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import (
    Numbers,
    allow_promotion,
    as_floats,
    is_probability,
    jit_with_floats,
    nan_unless,
)
from rpb_jax.bounds._elementary import divide, log
from rpb_jax.bounds._rounding import get_absolute_margin

# The series of atanh(s) serves where s² is below this. It then needs these powers of s.
_ATANH_SERIES_RANGE = 1 / 9
_LAST_FLOAT64_POWER = 33
_LAST_FLOAT32_POWER = 15


def compute_kl_term(a: jax.Array, b: jax.Array, difference: jax.Array) -> jax.Array:
    """(b − a) − a·ln(b/a): one outcome's part of a KL, in a form that is never negative.

    a and b are the outcome's probabilities under two distributions. Over all outcomes the b − a sum
    to 0, so these terms sum to the KL. The caller gives `difference` = b − a apart, since it may
    know more of its digits than a and b hold.
    """
    # ln(b/a) = 2·atanh(s). Near a = b the series' first term is cancelled on paper, not in floats.
    s = divide(difference, jnp.where(a + b > 0, a + b, 1))
    square = s * s
    last_power = _LAST_FLOAT64_POWER if s.dtype == jnp.float64 else _LAST_FLOAT32_POWER
    series = jnp.zeros_like(s)
    for power in range(last_power, 1, -2):
        series = (series + 1 / power) * square
    by_series = s * (difference - 2 * a * series)
    # At a = 0 the logarithm is taken of 1/1, which keeps NaN out of values and gradients.
    ratio = divide(jnp.where(a > 0, b, 1), jnp.where(a > 0, a, 1))
    by_logarithm = difference - a * log(ratio)
    return jnp.where(square < _ATANH_SERIES_RANGE, by_series, by_logarithm)


@jax.custom_jvp
def compute_coin_kl(p: jax.Array, q: jax.Array) -> jax.Array:
    """kl(p‖q), as `bernoulli_kl` but without its checks."""
    return compute_kl_term(p, q, q - p) + compute_kl_term(1 - p, 1 - q, p - q)


@compute_coin_kl.defjvp
@allow_promotion()
def _differentiate_coin_kl(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """kl(p‖q) and its tangent. The slopes, which are infinite at 0 and 1, are clamped there."""
    p, q = primals
    p_tangent, q_tangent = tangents
    floor = get_absolute_margin(p)
    p_heads = jnp.maximum(p, floor)
    p_tails = jnp.maximum(1 - p, floor)
    q_heads = jnp.maximum(q, floor)
    q_tails = jnp.maximum(1 - q, floor)
    slope_in_p = jnp.log(p_heads / q_heads) - jnp.log(p_tails / q_tails)
    slope_in_q = (q - p) / (q_heads * q_tails)
    return compute_coin_kl(p, q), slope_in_p * p_tangent + slope_in_q * q_tangent


@jit_with_floats
def bernoulli_kl(p: Numbers, q: Numbers) -> jax.Array:
    """kl(p‖q) = p·ln(p/q) + (1−p)·ln((1−p)/(1−q)), with 0·ln 0 = 0.

    This is a value and not a bound: it is rounded to nearest. Gradients that are infinite, at 0
    and 1, are clamped.

    Args:
      p: The bias of one coin, in [0, 1]. In the bounds it is the observed frequency.
      q: The bias of the other, in [0, 1]. In the bounds it is the true probability.

    >>> print(f"{bernoulli_kl(0.1, 0.2):.4f}")
    0.0367
    """
    p, q = jnp.broadcast_arrays(*as_floats(p, q))
    return nan_unless(is_probability(p, q), compute_coin_kl(p, q))
