"""From the losses of drawn classifiers to counts, and from counts to frequencies.

A pair of draws, one from the posterior and one from the reference, has one of four *outcomes* on an
example: neither errs, only the posterior, only the reference, or both. Counts keep this order.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base.arrays import can_broadcast_to
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    allow_promotion,
    as_floats,
    check_transferable,
    has_no_fraction,
    is_probability,
    jit_with_floats,
    nan_unless,
    require_last_axis,
)
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._rounding import clip_to_unit, get_float_spacing

OUTCOMES_OF_A_PAIR = 4

# Sums of 32-bit integers wrap around, so no single number stays negative in all of them. Of a
# number and its negative, one does. These two are 2³²/p and 2³²/p² for the plastic number p, whose
# multiples are never both near a multiple of 2³²: k marks sum to an entry below −1.7·10⁹/√k.
_INVALID_COUNTS = np.array([-1052792407, 1052792407, -1847521882, 1847521882], np.int32)


@allow_promotion()
def mark_invalid(counts: ArrayLike, valid: ArrayLike) -> jax.Array:
    """The counts where `valid`, and elsewhere a mark that every bound turns into NaN.

    Integers have no NaN. The mark has huge entries of both signs instead, so that a sum of counts
    that includes it keeps a negative entry, even if the sum overflows. To hide k marks, the valid
    counts would have to exceed 1.7·10⁹/√k. Test for a mark with `(counts < 0).any(-1)`.

    Args:
      counts: Integers, with the outcomes on the last axis.
      valid: Truth values that broadcast to the other axes.

    >>> total = mark_invalid(jnp.array([9, 1, 0, 0]), False) + jnp.array([900, 50, 25, 25])
    >>> print((total < 0).any())
    True
    """
    check_transferable("counts", counts)
    counts = jnp.asarray(counts)
    mark = np.resize(_INVALID_COUNTS, counts.shape[-1])
    return jnp.where(jnp.expand_dims(valid, -1), counts, mark)


def require_broadcast_to(name: str, value: jax.Array, losses: jax.Array) -> None:
    """Raises if broadcasting with `value` would repeat the losses, and so count a draw twice."""
    if not can_broadcast_to(value.shape, losses.shape):
        raise RpbError(
            f"{name} has shape {value.shape}, which does not broadcast to the shape of the "
            f"posterior's draws, {losses.shape}."
        )


@jit_with_floats
def excess_counts(
    posterior_errs: Numbers, reference_errs: Numbers, mask: Numbers | None = None
) -> jax.Array:
    """Counts the examples on which neither errs, only the posterior, only the reference, and both.

    These counts are all that the paper's Theorem 5 needs to know of the examples, for any γ. A
    value other than 0 or 1 gives the mark of `mark_invalid`: pass losses in between through
    `loss_coins` first.

    Args:
      posterior_errs: Shape (..., n). Whether a fresh draw from the posterior errs on each example.
      reference_errs: The same for an independent draw from the reference; False if there is none.
        It broadcasts to the posterior's shape.
      mask: Shape (..., n). False marks padding, which is left out whatever it holds.

    Returns:
      Integers of shape (..., 4). Leading axes, such as draws or stages, are counted apart. Add up
      the counts of draws, batches or devices before bounding.

    >>> excess_counts([0, 0, 1, 1, 0], [0, 0, 0, 1, 1]).tolist()
    [2, 1, 1, 1]
    """
    posterior, reference, mask = as_floats(
        posterior_errs, reference_errs, True if mask is None else mask
    )
    if posterior.ndim == 0:
        raise RpbError("excess_counts needs the examples on a last axis, not one number.")
    require_broadcast_to("reference_errs", reference, posterior)
    # Several masks for the same draws, such as one for each stage, give separate counts.
    is_stack_of_masks = mask.shape[-posterior.ndim :] == posterior.shape
    if not is_stack_of_masks:
        require_broadcast_to("mask", mask, posterior)

    is_kept = mask != 0
    outcome = (posterior == 1) + 2 * (reference == 1)
    # Shape (..., outcomes, n).
    has_outcome = outcome[..., None, :] == jnp.arange(OUTCOMES_OF_A_PAIR)[:, None]
    counts = jnp.sum(has_outcome & jnp.atleast_1d(is_kept)[..., None, :], -1)
    is_binary = _is_zero_or_one(posterior) & _is_zero_or_one(reference)
    return mark_invalid(counts, jnp.all(is_binary | ~is_kept, -1))


def _is_zero_or_one(values: jax.Array) -> jax.Array:
    return (values == 0) | (values == 1)


def loss_coins(
    key: jax.Array, posterior_losses: Numbers, reference_losses: Numbers
) -> tuple[jax.Array, jax.Array]:
    """Turns losses in [0, 1] into errors of 0 or 1 with the same means, for `excess_counts`.

    Each pair of losses gets one fresh uniform u, and a loss counts as an error if it is above u.
    Fixed thresholds would round losses down, and the bound would be false. A loss outside [0, 1]
    gives NaN. Coins add variance: `value_counts` with `betting_bound` is tighter.

    Args:
      key: A JAX key that was used for nothing else.
      posterior_losses: Any shape.
      reference_losses: A shape that broadcasts to it; 0 if there is no reference.

    Returns:
      The posterior's errors and the reference's, as floats in the shape of the posterior's losses.

    >>> errs, _ = loss_coins(jax.random.key(0), jnp.full(100_000, 0.3), 0.0)
    >>> print(f"{errs.mean():.2f}")
    0.30
    """
    posterior, reference = as_floats(posterior_losses, reference_losses)
    require_broadcast_to("reference_losses", reference, posterior)
    uniform = jax.random.uniform(key, posterior.shape, posterior.dtype)
    return _toss_coins(uniform, posterior), _toss_coins(uniform, reference)


@jit_with_floats
def _toss_coins(uniform: jax.Array, loss: jax.Array) -> jax.Array:
    """1 where the loss is above its uniform number, else 0; NaN for a loss outside [0, 1]."""
    # Not `nan_unless`: XLA turns a product with a truth value into a choice, which drops NaN.
    return jnp.where(is_probability(loss), (uniform < loss).astype(loss.dtype), jnp.nan)


def count_draws(counts: jax.Array, n: jax.Array) -> jax.Array:
    """How many draws each of the n examples has in the counts on the last axis.

    It is NaN unless the counts are whole, not negative, and sum to a positive multiple of n.
    """
    total = counts.sum(-1)
    draws = jnp.round(divide(total, n))
    valid = jnp.all((counts >= 0) & has_no_fraction(counts), -1)
    # Counts beyond the floats' whole numbers were rounded, so their sum may be slightly off.
    spacing = get_float_spacing(total)
    is_exact = total * spacing < 2
    tolerance = jnp.where(is_exact, 0, 4 * spacing * total)
    valid &= (draws >= 1) & (jnp.abs(total - n * draws) <= tolerance)
    return nan_unless(valid, draws)


def compute_event_frequencies(counts: jax.Array) -> jax.Array:
    """From the four counts, the frequencies of the three events of `excess_bound`, rounded up.

    These are the three empirical means in the paper's Theorem 5. Both are on the last axis.
    """
    require_last_axis("counts", counts, OUTCOMES_OF_A_PAIR)
    neither, posterior_only, _, both = jnp.unstack(counts, axis=-1)
    hits = jnp.stack([neither + posterior_only + both, posterior_only + both, posterior_only], -1)
    frequencies = divide(hits, counts.sum(-1, keepdims=True))
    return clip_to_unit(frequencies * (1 + 8 * get_float_spacing(counts)))


def list_excess_values(gamma: jax.Array) -> jax.Array:
    """The excess loss ℓ − γℓ′ of each of the four outcomes, on a new last axis."""
    return jnp.stack([jnp.zeros_like(gamma), jnp.ones_like(gamma), -gamma, 1 - gamma], -1)
