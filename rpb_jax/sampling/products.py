"""The product of one vector with Gaussian weights, sampled without drawing the weights.

Its variance is a sum of squares, and float32 squares underflow below 1e-19 and overflow above
1e19. So the inputs and the standard deviations are first brought near 1 by powers of two, which
changes no bit of a result in the ordinary range.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A term of the scaled variance that underflows is below 2^-122. Above this much for each term,
# all that was lost is less than float32's rounding.
_LEAST_VARIANCE_PER_TERM = np.float32(2.0**-98)
# Below this, a standard deviation times ordinary noise would be flushed to zero.
_LEAST_STD = np.float32(2.0**-110)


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


def moments(inputs: jax.Array, mean: jax.Array, std: jax.Array, side: int, axes: Any) -> Moments:
    """The distribution of a `lax.dot_general` in which every weight meets one input.

    Args:
      inputs: The operand that is given.
      mean: The means of the other operand.
      std: Its standard deviations.
      side: 0 if the weights are the left operand, 1 if they are the right one.
      axes: The product's `dimension_numbers`.
    """
    multiply = functools.partial(_multiply, side, axes)
    contracted, batched = (pair[1 - side] for pair in axes)
    largest_input, largest_std = _largest(inputs, contracted), _largest(std, range(std.ndim))
    unit, per_unit = _power_of_two(largest_input)
    std_unit, per_std_unit = (power.reshape(()) for power in _power_of_two(largest_std))
    inputs = inputs * per_unit
    variance = multiply(inputs**2, (std * per_std_unit) ** 2)

    def per_output(array: jax.Array) -> jax.Array:
        """The result starts with the batched axes, and the inputs have no other long axis left."""
        array = jnp.moveaxis(array, batched, range(len(batched)))
        return array.reshape(*array.shape[: len(batched)], *[1] * (variance.ndim - len(batched)))

    spread = _safe_sqrt(variance) * std_unit
    terms = inputs.size // max(largest_input.size, 1)
    resolved = (variance >= terms * _LEAST_VARIANCE_PER_TERM) & (spread >= _LEAST_STD)
    # The mean's product flushes subnormal inputs too, as the model's own would.
    no_input = per_output(largest_input) < _bits(np.finfo(np.float32).tiny)
    trusted = jnp.all(resolved | no_input | (largest_std.reshape(()) == 0))
    return Moments(multiply(inputs, mean), spread, per_output(unit), trusted)


def plain_moments(
    inputs: jax.Array, mean: jax.Array, std: jax.Array, side: int, axes: Any
) -> Moments:
    """`moments` without the care for float32's range, which a gradient can do without."""
    variance = _multiply(side, axes, inputs**2, std**2)
    return Moments(_multiply(side, axes, inputs, mean), _safe_sqrt(variance))


def can_be_drawn(std: jax.Array) -> jax.Array:
    """False if these standard deviations are so small that float32 would lose their noise."""
    largest = _largest(std, range(std.ndim)).reshape(())
    return (largest == 0) | (largest >= _bits(_LEAST_STD))


def _multiply(side: int, axes: Any, inputs: jax.Array, weights: jax.Array) -> jax.Array:
    # Not in the model's own precision: a rounded variance would be another distribution.
    return lax.dot_general(*((inputs, weights) if side else (weights, inputs)), axes)


def _bits(number: np.floating) -> np.ndarray:
    return np.asarray(number, np.float32).view(np.int32)


def _largest(array: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The bits of the largest magnitude. As integers, subnormal numbers are not taken for 0."""
    words = lax.bitcast_convert_type(lax.stop_gradient(array).astype(np.float32), np.int32)
    return jnp.max(words & 0x7FFFFFFF, tuple(axes), keepdims=True, initial=0)


def _power_of_two(bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The power of two at or below a magnitude, and its inverse. Both are normal numbers."""
    exponent = jnp.where(bits == 0, 127, jnp.clip(bits >> 23, 1, 253))
    power, inverse = (
        lax.bitcast_convert_type(e << 23, np.float32) for e in (exponent, 254 - exponent)
    )
    return power, inverse


def _safe_sqrt(variance: jax.Array) -> jax.Array:
    """A square root whose gradient at 0 (an input of all zeros) is 0, not NaN."""
    zero = variance == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, variance)))
