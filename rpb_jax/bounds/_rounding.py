"""Outward rounding. XLA has no rounding modes, so results move by a margin that covers errors."""

import jax
import jax.numpy as jnp

# An axis of symbolic length gets this many levels of sums, enough for 2³² terms.
_MOST_LEVELS = 15


def spacing(x: jax.Array) -> float:
    """The distance from 1 to the next float of x's type."""
    return float(jnp.finfo(x.dtype).eps)


def slack(x: jax.Array) -> float:
    """The relative error allowed for one short formula, the rounding of its inputs included.

    It is 2.3e-13 in float64, where XLA's log1p alone can be over 100 units in the last place off,
    and 3.8e-6 in float32.
    """
    return spacing(x) * (1024 if x.dtype == jnp.float64 else 32)


def negligible(x: jax.Array) -> float:
    """An absolute margin, far above the subnormal numbers that XLA flushes to zero."""
    return float(jnp.finfo(x.dtype).tiny) ** 0.5


def _margin(x: jax.Array, scale: jax.Array | None) -> jax.Array:
    size = jnp.abs(jax.lax.stop_gradient(x if scale is None else scale))
    return slack(x) * jnp.minimum(size, jnp.finfo(x.dtype).max) + negligible(x)


def round_up(x: jax.Array, scale: jax.Array | None = None) -> jax.Array:
    """At least the exact value of x. Where terms may cancel, `scale` is the sum of their sizes."""
    return x + _margin(x, scale)


def round_down(x: jax.Array, scale: jax.Array | None = None) -> jax.Array:
    """At most the exact value of x; see `round_up`."""
    return x - _margin(x, scale)


def clip_to_unit(x: jax.Array) -> jax.Array:
    """Clips to [0, 1]. It keeps NaN and, unlike `jnp.clip`, the whole gradient at 0 and 1."""
    return jnp.where(x > 1, 1, jnp.where(x < 0, 0, x))


def blocked_sum(x: jax.Array) -> jax.Array:
    """Sums the last axis, four at a time: the error is within `slack` whatever XLA's order."""
    length = x.shape[-1]
    is_symbolic = jax.export.is_symbolic_dim(length)
    for level in range(1, _MOST_LEVELS + 1):
        if not is_symbolic and x.shape[-1] <= 4:
            break
        columns = (length - 1) // 4**level + 1
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 4 * columns - x.shape[-1])])
        x = padded.reshape(*x.shape[:-1], 4, columns).sum(-2)
    return x.sum(-1)
