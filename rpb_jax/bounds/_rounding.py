"""Outward rounding. XLA has no rounding modes, so results move by a margin that covers errors."""

import jax
import jax.numpy as jnp

# The error allowed for one short formula, in units in the last place. In float64, XLA's log1p alone
# can be over 100 units off. In float32 the bounds use the functions of `_elementary` instead.
_FLOAT64_MARGIN_UNITS = 1024
_FLOAT32_MARGIN_UNITS = 32
# `sum_accurately` adds this many terms at a time.
_TERMS_AT_ONCE = 4
# An axis of symbolic length gets this many levels of sums, enough for 2³² terms.
_MOST_SUM_LEVELS = 15


def get_float_spacing(like: jax.Array) -> float:
    """The distance from 1 to the next float of this array's type."""
    return float(jnp.finfo(like.dtype).eps)


def get_relative_margin(like: jax.Array) -> float:
    """The relative error allowed for one short formula, the rounding of its inputs included.

    It depends on the array's type alone: 2.3e-13 in float64, and 3.8e-6 in float32.
    """
    units = _FLOAT64_MARGIN_UNITS if like.dtype == jnp.float64 else _FLOAT32_MARGIN_UNITS
    return get_float_spacing(like) * units


def get_absolute_margin(like: jax.Array) -> float:
    """A tiny number for this array's type, yet far above the subnormals that XLA flushes to 0."""
    return float(jnp.finfo(like.dtype).tiny) ** 0.5


def _compute_rounding_margin(x: jax.Array, scale: jax.Array | None) -> jax.Array:
    """How far x may be from its exact value. It is finite, and has no gradient."""
    size = jnp.abs(jax.lax.stop_gradient(x if scale is None else scale))
    finite_size = jnp.minimum(size, jnp.finfo(x.dtype).max)
    return get_relative_margin(x) * finite_size + get_absolute_margin(x)


def round_up(x: jax.Array, scale: jax.Array | None = None) -> jax.Array:
    """A number that is at least the exact value of the short formula which gave x.

    Args:
      x: The formula's result in floats.
      scale: Where its terms may cancel, the sum of their sizes. The margin is a part of this, or
        by default of |x|.
    """
    return x + _compute_rounding_margin(x, scale)


def round_down(x: jax.Array, scale: jax.Array | None = None) -> jax.Array:
    """A number that is at most the exact value of the short formula which gave x.

    `scale` is as for `round_up`: where the formula's terms may cancel, the sum of their sizes.
    """
    return x - _compute_rounding_margin(x, scale)


def clip_to_unit(x: jax.Array) -> jax.Array:
    """Clips to [0, 1]. It keeps NaN and, unlike `jnp.clip`, the whole gradient at 0 and 1."""
    return jnp.where(x > 1, 1, jnp.where(x < 0, 0, x))


def sum_accurately(x: jax.Array) -> jax.Array:
    """Sums the last axis, with an error that the relative margin covers however long the axis is.

    XLA may add in any order, and the error of a plain sum can grow with its length. Here each level
    adds only four terms at a time, so the error grows with the logarithm of the length.
    """
    length = x.shape[-1]
    is_symbolic = jax.export.is_symbolic_dim(length)
    for level in range(1, _MOST_SUM_LEVELS + 1):
        if not is_symbolic and x.shape[-1] <= _TERMS_AT_ONCE:
            break
        partial_sums = (length - 1) // _TERMS_AT_ONCE**level + 1
        padding = _TERMS_AT_ONCE * partial_sums - x.shape[-1]
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])
        x = padded.reshape(*x.shape[:-1], _TERMS_AT_ONCE, partial_sums).sum(-2)
    return x.sum(-1)
