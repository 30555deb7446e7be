"""Softplus in one pass over the weights. With XLA's own, the paper's run takes a tenth longer."""

import math

import jax
import jax.numpy as jnp

from rpb_jax.randomness.noise import evaluate_polynomial

# A rational fit of ln(1 + x)/x on [0, 1], with a relative error of about 1e-9.
_LOG1P_NUMERATOR = (0.00342781197, 0.23854507, 1.06692508, 1.0)
_LOG1P_DENOMINATOR = (0.0754337863, 0.688676871, 1.56692498, 1.0)
# Taylor's coefficients of eˣ, the highest power first.
_EXP_POLYNOMIAL = [1 / math.factorial(power) for power in range(6, -1, -1)]
# The start of ln 2. It is so short that its product with any exponent of a float32 is exact.
_SHORT_LN2 = 0.693359375
# At this x, eˣ is below the normal float32 numbers, and comes out as 0.
_UNDERFLOW_OF_EXP = -88


@jax.custom_jvp
def softplus(rho: jax.Array) -> jax.Array:
    """ln(1 + e^ρ), without overflow or underflow."""
    if rho.dtype != jnp.float32:
        return jax.nn.softplus(rho)
    # It is max(ρ, 0) + ln(1 + x) for x = e^−|ρ|, here over the fit's denominator.
    x = _exponentiate_negative(-jnp.abs(rho))
    denominator = evaluate_polynomial(_LOG1P_DENOMINATOR, x)
    numerator = jnp.maximum(rho, 0) * denominator + x * evaluate_polynomial(_LOG1P_NUMERATOR, x)
    return numerator / denominator


def _exponentiate_negative(x: jax.Array) -> jax.Array:
    """eˣ for float32 x ≤ 0, in operations that XLA fuses. It would store those of its own `exp`."""
    x = jnp.maximum(x, _UNDERFLOW_OF_EXP)
    # eˣ = 2^exponent·e^remainder.
    exponent = jnp.floor(x * math.log2(math.e) + 0.5)
    remainder = x - exponent * _SHORT_LN2 - exponent * (math.log(2) - _SHORT_LN2)
    # A float32 holds its exponent plus 127, above its 23 bits of mantissa.
    bits = (exponent.astype(jnp.int32) + 127) << 23
    power_of_two = jax.lax.bitcast_convert_type(bits, jnp.float32)
    return power_of_two * evaluate_polynomial(_EXP_POLYNOMIAL, remainder)


@softplus.defjvp
def _differentiate_softplus(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Softplus and its tangent. The slope e^ρ/(1 + e^ρ) comes from the value that is at hand."""
    (rho,) = primals
    (rho_tangent,) = tangents
    value = softplus(rho)
    return value, jnp.exp(rho - value) * rho_tangent
