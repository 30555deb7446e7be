"""Real-valued losses for the betting bound: clipped, rounded up to a fixed grid, and counted."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    check_real,
    compiled,
    is_probability,
    is_size,
    nan_unless,
    standard_promotion,
)
from rpb_jax.bounds._betting import LARGEST_STAKE, LARGEST_STAKE_PER_DRAW
from rpb_jax.bounds._counts import mark_invalid, require_broadcast_to
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._rounding import round_up, spacing

Array = TypeVar("Array", np.ndarray, jax.Array)

# Stored evidence counts multiples of 1/STEPS, so this number can never change.
STEPS = 2**12
_BETS = 18


def value_grid() -> np.ndarray:
    """The values that `value_counts` counts: the multiples of 2⁻¹² from −1 to 1.

    >>> print(len(value_grid()), value_grid()[-1])
    8193 1.0
    """
    return np.arange(-STEPS, STEPS + 1, dtype=np.float32) / STEPS


@standard_promotion()
def clipped_loss(losses: Numbers, limit: float) -> jax.Array:
    """min(loss/limit, 1), rounded up. NaN counts as the limit, and a negative loss stays negative.

    A bound on its mean, times the limit, bounds the mean of the clipped loss. The limit may not be
    taken from the examples: their largest loss says nothing about the next one's.

    >>> print(clipped_loss([5.0, 80.0, jnp.nan], 20).round(3))
    [0.25 1.   1.  ]
    """
    (values,) = as_floats(losses)
    check_real(limit)
    above_one = 1 + 4 * spacing(values)
    # A plain number is divided in float64. Stored runs were counted so, and must count the same.
    is_array = isinstance(limit, jax.Array)
    factor = divide(above_one, limit) if is_array else above_one / limit
    return _scale_and_clip(values, jnp.asarray(factor, values.dtype))


@compiled
def _scale_and_clip(losses: jax.Array, factor: jax.Array) -> jax.Array:
    return nan_unless((factor > 0) & jnp.isfinite(factor), jnp.fmin(losses * factor, 1))


@compiled
def value_counts(
    losses: Numbers,
    reference_losses: Numbers = 0.0,
    *,
    gamma: Numbers = 0.0,
    mask: Numbers | None = None,
) -> jax.Array:
    """How often ℓ − γℓ′, rounded up, has each value of `value_grid`.

    The rounded loss is a fixed loss that is never below the true one, so `betting_bound` on these
    counts bounds the true mean. For a lower bound, count 1 − ℓ. A loss outside [0, 1] gives the
    mark of `mark_invalid`, which the bound turns into NaN.

    Args:
      losses: Any shape. All are counted together.
      reference_losses: Those of a reference, in a shape that broadcasts to theirs.
      gamma: Their weight, in [0, 1].
      mask: False marks padding, which is left out whatever it holds.

    >>> from rpb_jax.bounds import betting_bound
    >>> counts = value_counts(jnp.full(600, 0.3))
    >>> given = {"kl": 0.0, "n": 600, "delta": 0.035, "bets": bets_for_values(600)}
    >>> bound = betting_bound(counts, value_grid(), **given)
    >>> print(f"{bound:.3f}")
    0.305
    """
    arrays = as_floats(losses, reference_losses, gamma, 1.0 if mask is None else mask)
    for name, array in zip(("reference_losses", "gamma", "mask"), arrays[1:], strict=True):
        require_broadcast_to(name, array, arrays[0])
    own, other, weight, kept = (array.ravel() for array in jnp.broadcast_arrays(*arrays))
    less = weight * other
    value = jnp.where(less > 0, jnp.minimum(round_up(own - less, own + less), 1), own)
    is_valid = is_probability(own, other, weight)
    is_kept = kept != 0
    places = jnp.where(is_valid, jnp.ceil(value * STEPS), 0).astype(np.int32) + STEPS
    counts = jnp.zeros(len(value_grid()), np.int32).at[places].add(is_kept.astype(np.int32))
    return mark_invalid(counts, jnp.all(is_valid | ~is_kept))


@compiled
def bets_for_values(n: Numbers, draws: Numbers | None = None) -> jax.Array:
    """Bets of equal weight for `betting_bound` that suit any variance, on a new last axis.

    The default bets suit a 0-1 loss. A real-valued one may vary far less, and then wants bets near
    1 however many examples there are.

    >>> print(bets_for_values(10_000)[::17].round(3))
    [0.03  0.998]
    """
    (size,) = as_floats(n)
    limit = jnp.inf if draws is None else LARGEST_STAKE_PER_DRAW * jnp.asarray(draws, size.dtype)
    largest = jnp.minimum(LARGEST_STAKE, jnp.asarray(limit, size.dtype))
    stakes = stakes_for_values(jnp.where(is_size(size), size, jnp.nan), largest)
    return -jnp.expm1(-stakes)


def stakes_for_values(n: Array, largest: Array) -> Array:
    """Stakes −ln(1 − λ) in equal ratios, from what the largest variance wants up to `largest`."""
    least = 3 / (n + (6 / largest) ** 2) ** 0.5
    exponents = np.linspace(0, 1, _BETS, dtype=n.dtype)
    return least[..., None] * (largest / least)[..., None] ** exponents
