"""The kl divergence between two coins, to a small relative error however close they are."""

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import Numbers, as_floats, compiled, is_probability, nan_unless
from rpb_jax.bounds._rounding import negligible


def deviance(a: jax.Array, b: jax.Array, gap: jax.Array) -> jax.Array:
    """gap − a·ln(b/a) ≥ 0, where gap = b − a is given apart so that it keeps its digits."""
    # ln(b/a) = 2·atanh(s). Near a = b the series' first term is cancelled on paper, not in floats.
    s = gap / jnp.where(a + b > 0, a + b, 1)
    square = s * s
    series = jnp.zeros_like(s)
    for power in range(33 if s.dtype == jnp.float64 else 15, 1, -2):
        series = (series + 1 / power) * square
    near = s * (gap - 2 * a * series)
    # At a = 0 the logarithm is taken of 1/1, which keeps NaN out of values and gradients.
    far = gap - a * jnp.log(jnp.where(a > 0, b, 1) / jnp.where(a > 0, a, 1))
    return jnp.where(square < 1 / 9, near, far)


@jax.custom_jvp
def divergence(p: jax.Array, q: jax.Array) -> jax.Array:
    """kl(p‖q), unchecked, as a sum of two terms that are never negative."""
    return deviance(p, q, q - p) + deviance(1 - p, 1 - q, p - q)


@divergence.defjvp
def _divergence_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    p, q = primals
    p_on, p_off, q_on, q_off = (jnp.maximum(x, negligible(p)) for x in (p, 1 - p, q, 1 - q))
    by_p = jnp.log(p_on / q_on) - jnp.log(p_off / q_off)
    by_q = (q - p) / (q_on * q_off)
    return divergence(p, q), by_p * tangents[0] + by_q * tangents[1]


@compiled
def bernoulli_kl(p: Numbers, q: Numbers) -> jax.Array:
    """kl(p‖q) = p·ln(p/q) + (1−p)·ln((1−p)/(1−q)), with 0·ln 0 = 0.

    p and q lie in [0, 1]. This is a value and not a bound: it is rounded to nearest. Gradients
    that are infinite, at 0 and 1, are clamped.

    >>> print(f"{bernoulli_kl(0.1, 0.2):.4f}")
    0.0367
    """
    p, q = jnp.broadcast_arrays(*as_floats(p, q))
    return nan_unless(is_probability(p, q), divergence(p, q))
