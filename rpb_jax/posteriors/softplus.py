"""Softplus in one pass over the weights. With XLA's own, the paper's run takes a tenth longer."""

import math

import jax
import jax.numpy as jnp

from rpb_jax.randomness.noise import horner

# A rational fit of ln(1 + e)/e on [0, 1], with a relative error of about 1e-9.
_LOG1P_NUMERATOR = (0.00342781197, 0.23854507, 1.06692508, 1.0)
_LOG1P_DENOMINATOR = (0.0754337863, 0.688676871, 1.56692498, 1.0)


@jax.custom_jvp
def softplus(rho: jax.Array) -> jax.Array:
    """ln(1 + e^ρ), without overflow or underflow."""
    if rho.dtype != jnp.float32:
        return jax.nn.softplus(rho)
    e = _exp_of_negative(-jnp.abs(rho))
    below = horner(_LOG1P_DENOMINATOR, e)
    return (jnp.maximum(rho, 0) * below + e * horner(_LOG1P_NUMERATOR, e)) / below


def _exp_of_negative(x: jax.Array) -> jax.Array:
    """e^x. XLA would store the results of its own `exp` before it went on with them."""
    twos = jnp.floor(jnp.maximum(x, -88) * math.log2(math.e) + 0.5)
    # ln 2 in two parts, of which the first has an exact product.
    rest = jnp.maximum(x, -88) - twos * 0.693359375 - twos * (math.log(2) - 0.693359375)
    power = jax.lax.bitcast_convert_type((twos.astype(jnp.int32) + 127) << 23, jnp.float32)
    return power * horner([1 / math.factorial(k) for k in range(6, -1, -1)], rest)


@softplus.defjvp
def _softplus_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    std = softplus(*primals)
    # The slope e^ρ/(1 + e^ρ), from the value that is at hand.
    return std, jnp.exp(primals[0] - std) * tangents[0]
