"""From the losses of drawn classifiers to counts, and from counts to frequencies."""

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    check_transferable,
    compiled,
    is_probability,
    nan_unless,
    require_last_axis,
    standard_promotion,
)
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._rounding import clip_to_unit, spacing

# Sums of 32-bit integers wrap around, so no single number stays negative in all of them. Of a
# number and its negative, one does. These two are 2³²/p and 2³²/p² for the plastic number p, whose
# multiples are never both near a multiple of 2³²: k marks sum to an entry below −1.7·10⁹/√k.
_MARK = np.array([-1052792407, 1052792407, -1847521882, 1847521882], np.int32)


@standard_promotion()
def mark_invalid(counts: jax.typing.ArrayLike, valid: jax.typing.ArrayLike) -> jax.Array:
    """The counts where `valid`, and elsewhere a mark that every bound turns into NaN.

    Integers have no NaN. The mark has huge entries of both signs instead, so that a sum of counts
    that includes it keeps a negative entry, even if the sum overflows. Test for it with
    `(counts < 0).any(-1)`.

    Args:
      counts: Integers, with the outcomes on the last axis.
      valid: Broadcasts to the other axes.

    >>> total = mark_invalid(jnp.array([9, 1, 0, 0]), False) + jnp.array([900, 50, 25, 25])
    >>> print((total < 0).any())
    True
    """
    check_transferable("counts", counts)
    counts = jnp.asarray(counts)
    return jnp.where(jnp.expand_dims(valid, -1), counts, np.resize(_MARK, counts.shape[-1]))


def require_broadcast_to(name: str, value: jax.Array, losses: jax.Array) -> None:
    """Raises if broadcasting with `value` would repeat the losses, and so count a draw twice."""
    sizes = zip(reversed(value.shape), reversed(losses.shape), strict=False)
    if value.ndim > losses.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise RpbError(
            f"{name} has shape {value.shape}, which does not broadcast to the shape of the "
            f"posterior's draws, {losses.shape}."
        )


@compiled
def excess_counts(
    posterior_errs: Numbers, reference_errs: Numbers, mask: Numbers | None = None
) -> jax.Array:
    """Counts the examples on which neither errs, only the posterior, only the reference, and both.

    The count is vmapped over all leading axes, such as draws or stages, and has shape (..., 4). Sum
    it over the draws before bounding. A value other than 0 or 1 gives the mark of `mark_invalid`:
    pass losses in between through `loss_coins` first.

    Args:
      posterior_errs: Shape (..., n). Whether a fresh draw from the posterior errs on each example.
      reference_errs: The same for an independent draw from the reference; False if there is none.
        It broadcasts to the posterior's shape.
      mask: Shape (..., n). False marks padding, which is left out whatever it holds.

    >>> excess_counts([0, 0, 1, 1, 0], [0, 0, 0, 1, 1]).tolist()
    [2, 1, 1, 1]
    """
    posterior, reference, kept = as_floats(
        posterior_errs, reference_errs, True if mask is None else mask
    )
    if posterior.ndim == 0:
        raise RpbError("excess_counts needs the examples on a last axis, not one number.")
    require_broadcast_to("reference_errs", reference, posterior)
    # Several masks for the same draws, such as one for each stage, give separate counts.
    if kept.shape[-posterior.ndim :] != posterior.shape:
        require_broadcast_to("mask", kept, posterior)

    is_kept = kept != 0
    outcome = (posterior == 1) + 2 * (reference == 1)
    counts = jnp.sum((outcome[..., None, :] == jnp.arange(4)[:, None]) & _as_row(is_kept), -1)
    is_binary = _is_zero_or_one(posterior) & _is_zero_or_one(reference)
    return mark_invalid(counts, jnp.all(is_binary | ~is_kept, -1))


def _as_row(values: jax.Array) -> jax.Array:
    return jnp.atleast_1d(values)[..., None, :]


def _is_zero_or_one(values: jax.Array) -> jax.Array:
    return (values == 0) | (values == 1)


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
      reference_losses: A shape that broadcasts to it; 0 if there is no reference.

    >>> errs, _ = loss_coins(jax.random.key(0), jnp.full(100_000, 0.3), 0.0)
    >>> print(f"{errs.mean():.2f}")
    0.30
    """
    own, other = as_floats(posterior_losses, reference_losses)
    require_broadcast_to("reference_losses", other, own)
    uniform = jax.random.uniform(key, own.shape, own.dtype)
    return _toss(uniform, own), _toss(uniform, other)


@compiled
def _toss(uniform: jax.Array, loss: jax.Array) -> jax.Array:
    # Not `nan_unless`: XLA turns a product with a truth value into a choice, which drops NaN.
    return jnp.where(is_probability(loss), (uniform < loss).astype(loss.dtype), jnp.nan)


def count_draws(counts: jax.Array, n: jax.Array) -> jax.Array:
    """How many draws each of the n examples has in the counts; NaN if no whole number fits."""
    total = counts.sum(-1)
    draws = jnp.round(divide(total, n))
    valid = jnp.all((counts >= 0) & (counts == jnp.floor(counts)), -1)
    # Counts beyond the floats' whole numbers were rounded, so their sum may be slightly off.
    rounding = jnp.where(total * spacing(total) < 2, 0, 4 * spacing(total) * total)
    valid &= (draws >= 1) & (jnp.abs(total - n * draws) <= rounding)
    return nan_unless(valid, draws)


def event_frequencies(counts: jax.Array) -> jax.Array:
    """The frequencies of the three events of `excess_bound` on the last axis, rounded up."""
    require_last_axis("counts", counts, 4)
    neither, posterior_only, _, both = jnp.unstack(counts, axis=-1)
    hits = jnp.stack([neither + posterior_only + both, posterior_only + both, posterior_only], -1)
    return clip_to_unit(divide(hits, counts.sum(-1, keepdims=True)) * (1 + 8 * spacing(counts)))


def excess_values(gamma: jax.Array) -> jax.Array:
    """The excess loss ℓ − γℓ′ of the four outcomes, on a new last axis."""
    return jnp.stack([jnp.zeros_like(gamma), jnp.ones_like(gamma), -gamma, 1 - gamma], -1)
