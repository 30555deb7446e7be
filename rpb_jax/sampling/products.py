"""The product of one vector with Gaussian weights, sampled without drawing the weights.

Its variance is a sum of squares, and float32 squares underflow below 1e-19 and overflow above
1e19. So the inputs and the standard deviations are first brought near 1 by powers of two, which
changes no bit of a result in the ordinary range.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A term of the scaled variance that underflows is below 2^-122. Above this much for each term,
# all that was lost is less than float32's rounding.
_LEAST_VARIANCE_PER_TERM = np.float32(2.0**-98)
# Below this, a standard deviation times ordinary noise would be flushed to zero.
_LEAST_STD = np.float32(2.0**-110)

# The layout of a float32: a sign bit, an exponent of 8 bits with a bias, and a fraction.
_WITHOUT_SIGN = 0x7FFFFFFF
_FRACTION_BITS = 23
_FLOAT32_EXPONENT_BIAS = 127


class Moments(NamedTuple):
    """A product is distributed as `unit * (mean + std * z)`, for standard normal z.

    Attributes:
      mean: Its mean, in units of `unit`.
      std: Its standard deviation, in the same units.
      unit: A power of two near the largest input.
      trusted: False if float32 could not hold a standard deviation even so. That takes weights
        whose standard deviations are below 1e-33, or differ by about 1e13 within one array.
    """

    mean: jax.Array
    std: jax.Array
    unit: jax.Array | float = 1.0
    trusted: jax.Array | bool = True

    def sample(self, standard: jax.Array) -> jax.Array:
        """The product, for standard normal noise of its shape."""
        return (self.mean + self.std * standard) * self.unit


def compute_moments(
    inputs: jax.Array, mean: jax.Array, std: jax.Array, side: int, axes: lax.DotDimensionNumbers
) -> Moments:
    """The distribution of a `lax.dot_general` in which every Gaussian weight meets one input.

    Args:
      inputs: The operand that is given.
      mean: The means of the other operand.
      std: Its standard deviations.
      side: 0 if the weights are the left operand, 1 if they are the right one.
      axes: The product's `dimension_numbers`.
    """
    multiply = functools.partial(_multiply_by_weights, side, axes)
    contracted, batched = (pair[1 - side] for pair in axes)  # The inputs' axes.
    largest_input = _find_largest_bits(inputs, contracted)
    largest_std = _find_largest_bits(std, range(std.ndim))
    unit, per_unit = _find_power_of_two(largest_input)
    std_unit, per_std_unit = (power.reshape(()) for power in _find_power_of_two(largest_std))
    inputs = inputs * per_unit
    variance = multiply(inputs**2, (std * per_std_unit) ** 2)

    def align_with_result(array: jax.Array) -> jax.Array:
        """Reshapes one number for each vector of inputs, to broadcast against the result.

        The result starts with the batched axes, and the array has no other axis longer than 1.
        """
        array = jnp.moveaxis(array, batched, range(len(batched)))
        further_axes = (1,) * (variance.ndim - len(batched))
        return array.reshape(*array.shape[: len(batched)], *further_axes)

    spread = _take_safe_root(variance) * std_unit
    terms = inputs.size // max(largest_input.size, 1)
    is_resolved = (variance >= terms * _LEAST_VARIANCE_PER_TERM) & (spread >= _LEAST_STD)
    # The mean's product flushes subnormal inputs too, as the model's own would.
    has_no_input = align_with_result(largest_input) < _view_as_bits(np.finfo(np.float32).tiny)
    trusted = jnp.all(is_resolved | has_no_input | (largest_std.reshape(()) == 0))
    return Moments(multiply(inputs, mean), spread, align_with_result(unit), trusted)


def compute_unscaled_moments(
    inputs: jax.Array, mean: jax.Array, std: jax.Array, side: int, axes: lax.DotDimensionNumbers
) -> Moments:
    """`compute_moments` without the care for float32's range, which a gradient can do without."""
    variance = _multiply_by_weights(side, axes, inputs**2, std**2)
    return Moments(_multiply_by_weights(side, axes, inputs, mean), _take_safe_root(variance))


def can_be_drawn(std: jax.Array) -> jax.Array:
    """False if even the largest standard deviation is so small that float32 would lose its noise.

    If all are 0, there is no noise to lose. Bits are compared, since XLA takes subnormals for 0.
    """
    largest = _find_largest_bits(std, range(std.ndim)).reshape(())
    return (largest == 0) | (largest >= _view_as_bits(_LEAST_STD))


def _multiply_by_weights(
    side: int, axes: lax.DotDimensionNumbers, inputs: jax.Array, weights: jax.Array
) -> jax.Array:
    """The product of the two, with the weights on the left if `side` is 0, else on the right."""
    # Not in the model's own precision: a rounded variance would be another distribution.
    if side == 0:
        return lax.dot_general(weights, inputs, axes)
    return lax.dot_general(inputs, weights, axes)


def _view_as_bits(number: np.floating) -> np.ndarray:
    """A float32's bits as an integer. For positive numbers these have the same order."""
    return np.asarray(number, np.float32).view(np.int32)


def _find_largest_bits(array: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The bits of the largest magnitude. As integers, subnormal numbers are not taken for 0."""
    words = lax.bitcast_convert_type(lax.stop_gradient(array).astype(np.float32), np.int32)
    return jnp.max(words & _WITHOUT_SIGN, tuple(axes), keepdims=True, initial=0)


def _find_power_of_two(bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The power of two at or below the float32 with these bits, and its inverse. For 0 both are 1.

    The exponent is limited so that both are normal numbers.
    """
    is_zero = bits == 0
    limited = jnp.clip(bits >> _FRACTION_BITS, 1, 2 * _FLOAT32_EXPONENT_BIAS - 1)
    exponent = jnp.where(is_zero, _FLOAT32_EXPONENT_BIAS, limited)
    inverse_exponent = 2 * _FLOAT32_EXPONENT_BIAS - exponent
    power = lax.bitcast_convert_type(exponent << _FRACTION_BITS, np.float32)
    inverse = lax.bitcast_convert_type(inverse_exponent << _FRACTION_BITS, np.float32)
    return power, inverse


def _take_safe_root(variance: jax.Array) -> jax.Array:
    """A square root whose gradient at 0 (an input of all zeros) is 0, not NaN."""
    zero = variance == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, variance)))
