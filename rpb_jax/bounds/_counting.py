"""From the losses of drawn classifiers to the counts that the bounds take."""

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import Numbers, as_floats, is_probability, nan_unless


def _count_one_draw(posterior: jax.Array, reference: jax.Array, mask: jax.Array) -> jax.Array:
    outcome = (posterior == 1) + 2 * (reference == 1)
    counts = jnp.sum((outcome == jnp.arange(4)[:, None]) & mask, -1)
    is_binary = ((posterior == 0) | (posterior == 1)) & ((reference == 0) | (reference == 1))
    return jnp.where(jnp.all(is_binary | ~mask), counts, -1)


@jax.jit
def _count(posterior: jax.Array, reference: jax.Array, mask: jax.Array) -> jax.Array:
    arrays = jnp.broadcast_arrays(posterior, reference, mask.astype(bool))
    if arrays[0].ndim == 0:
        raise ValueError("excess_counts needs the examples on a last axis, not one number.")
    return jnp.vectorize(_count_one_draw, signature="(n),(n),(n)->(4)")(*arrays)


def excess_counts(
    posterior_errs: Numbers, reference_errs: Numbers, mask: Numbers | None = None
) -> jax.Array:
    """Counts the examples on which neither errs, only the posterior, only the reference, and both.

    The count is vmapped over all leading axes, such as draws or stages, and has shape (..., 4). Sum
    it over the draws before bounding. A value other than 0 or 1 gives counts of −1, which every
    bound turns into NaN: pass losses in between through `loss_coins` first.

    Args:
      posterior_errs: Shape (..., n). Whether a fresh draw from the posterior errs on each example.
      reference_errs: The same for an independent draw from the reference; False if there is none.
      mask: Shape (..., n). False marks padding, which is left out whatever it holds.

    >>> excess_counts([0, 0, 1, 1, 0], [0, 0, 0, 1, 1]).tolist()
    [2, 1, 1, 1]
    """
    arrays = posterior_errs, reference_errs, True if mask is None else mask
    return _count(*(jnp.asarray(x) if isinstance(x, list | tuple) else x for x in arrays))


def loss_coins(
    key: jax.Array, posterior_losses: Numbers, reference_losses: Numbers
) -> tuple[jax.Array, jax.Array]:
    """Turns losses in [0, 1] into errors of 0 or 1 with the same means, for `excess_counts`.

    Each pair of losses gets one fresh uniform u, and a loss counts as an error if it is above u.
    Fixed thresholds would round losses down, and the bound would be false. A loss outside [0, 1]
    gives NaN.

    Args:
      key: A JAX key that was used for nothing else.
      posterior_losses: Any shape.
      reference_losses: A shape that broadcasts with it; 0 if there is no reference.

    >>> errs, _ = loss_coins(jax.random.key(0), jnp.full(100_000, 0.3), 0.0)
    >>> print(f"{errs.mean():.2f}")
    0.30
    """
    own, other = jnp.broadcast_arrays(*as_floats(posterior_losses, reference_losses))
    u = jax.random.uniform(key, own.shape, own.dtype)

    def coin(loss: jax.Array) -> jax.Array:
        return nan_unless(is_probability(loss), (u < loss).astype(loss.dtype))

    return coin(own), coin(other)
