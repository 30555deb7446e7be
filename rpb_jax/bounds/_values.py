"""Real-valued losses for the betting bound: clipped, rounded up to a fixed grid, and counted."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.bounds._arguments import (
    Numbers,
    allow_promotion,
    as_floats,
    check_real,
    is_probability,
    is_size,
    jit_with_floats,
    nan_unless,
)
from rpb_jax.bounds._betting import LARGEST_STAKE, LARGEST_STAKE_PER_DRAW
from rpb_jax.bounds._counts import mark_invalid, require_broadcast_to
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._rounding import get_float_spacing, round_up

_Stakes = TypeVar("_Stakes", np.ndarray, jax.Array)

# The steps of the grid from 0 to 1. Stored evidence counts its values, so this can never change.
VALUE_GRID_STEPS = 2**12
_NUMBER_OF_VALUE_BETS = 18


def value_grid() -> np.ndarray:
    """The values that `value_counts` counts: the multiples of 2⁻¹² from −1 to 1.

    >>> print(len(value_grid()), value_grid()[-1])
    8193 1.0
    """
    return np.arange(-VALUE_GRID_STEPS, VALUE_GRID_STEPS + 1, dtype=np.float32) / VALUE_GRID_STEPS


@allow_promotion()
def clipped_loss(losses: Numbers, limit: float) -> jax.Array:
    """min(loss/limit, 1), rounded up, which brings a loss in other units into [0, 1].

    A bound on its mean, times the limit, bounds the mean of the clipped loss.

    Args:
      losses: Any shape. NaN counts as the limit, and a negative loss stays negative.
      limit: Positive and finite. It may not be taken from the examples: their largest loss says
        nothing about the next one's.

    >>> print(clipped_loss([5.0, 80.0, jnp.nan], 20).round(3))
    [0.25 1.   1.  ]
    """
    (values,) = as_floats(losses)
    check_real(limit)
    just_above_one = 1 + 4 * get_float_spacing(values)
    # A plain number is divided in float64. Stored runs were counted so, and must count the same.
    is_array = isinstance(limit, jax.Array)
    factor = divide(just_above_one, limit) if is_array else just_above_one / limit
    return _scale_and_clip(values, jnp.asarray(factor, values.dtype))


@jit_with_floats
def _scale_and_clip(losses: jax.Array, factor: jax.Array) -> jax.Array:
    """min(loss·factor, 1), and 1 for a NaN loss. It is NaN unless the factor is positive."""
    return nan_unless((factor > 0) & jnp.isfinite(factor), jnp.fmin(losses * factor, 1))


@jit_with_floats
def value_counts(
    losses: Numbers,
    reference_losses: Numbers = 0.0,
    *,
    gamma: Numbers = 0.0,
    mask: Numbers | None = None,
) -> jax.Array:
    """How often the excess loss ℓ − γℓ′, rounded up, has each value of `value_grid`.

    The rounded loss is a fixed loss that is never below the true one, so `betting_bound` on these
    counts bounds the true mean. For a lower bound, count 1 − ℓ. A loss outside [0, 1] gives the
    mark of `mark_invalid`, which the bound turns into NaN.

    Args:
      losses: ℓ, in any shape. All are counted together.
      reference_losses: ℓ′, those of a reference, in a shape that broadcasts to theirs.
      gamma: γ in [0, 1]. At the default of 0, the losses themselves are counted.
      mask: False marks padding, which is left out whatever it holds.

    >>> from rpb_jax.bounds import betting_bound
    >>> counts = value_counts(jnp.full(600, 0.3))
    >>> given = {"kl": 0.0, "n": 600, "delta": 0.035, "bets": bets_for_values(600)}
    >>> bound = betting_bound(counts, value_grid(), **given)
    >>> print(f"{bound:.3f}")
    0.305
    """
    losses, reference_losses, gamma, mask = as_floats(
        losses, reference_losses, gamma, 1.0 if mask is None else mask
    )
    require_broadcast_to("reference_losses", reference_losses, losses)
    require_broadcast_to("gamma", gamma, losses)
    require_broadcast_to("mask", mask, losses)
    losses, reference_losses, gamma, mask = map(
        jnp.ravel, jnp.broadcast_arrays(losses, reference_losses, gamma, mask)
    )
    subtracted = gamma * reference_losses
    difference = jnp.minimum(round_up(losses - subtracted, scale=losses + subtracted), 1)
    # Where nothing is subtracted the loss is exact, and a margin would lift it by a whole step.
    excess = jnp.where(subtracted > 0, difference, losses)
    is_valid = is_probability(losses, reference_losses, gamma)
    is_kept = mask != 0
    grid_indices = (
        jnp.where(is_valid, jnp.ceil(excess * VALUE_GRID_STEPS), 0).astype(np.int32)
        + VALUE_GRID_STEPS
    )
    counts = jnp.zeros(len(value_grid()), np.int32).at[grid_indices].add(is_kept.astype(np.int32))
    return mark_invalid(counts, jnp.all(is_valid | ~is_kept))


@jit_with_floats
def bets_for_values(n: Numbers, draws: Numbers | None = None) -> jax.Array:
    """Bets of equal weight for `betting_bound` that suit any variance, on a new last axis.

    The default bets suit a 0-1 loss. A real-valued one may vary far less, and then wants bets near
    1 however many examples there are.

    Args:
      n: The number of examples.
      draws: As for `betting_bound`. Few draws allow only smaller bets.

    >>> print(bets_for_values(10_000)[::17].round(3))
    [0.03  0.998]
    """
    (n,) = as_floats(n)
    limit = jnp.inf if draws is None else LARGEST_STAKE_PER_DRAW * jnp.asarray(draws, n.dtype)
    largest = jnp.minimum(LARGEST_STAKE, jnp.asarray(limit, n.dtype))
    stakes = compute_stakes_for_values(jnp.where(is_size(n), n, jnp.nan), largest)
    return -jnp.expm1(-stakes)


def compute_stakes_for_values(n: _Stakes, largest: _Stakes) -> _Stakes:
    """The stakes −ln(1 − λ) of `bets_for_values`, on a new last axis, in NumPy or in JAX.

    They rise in equal ratios up to `largest`. The least is about 3/√n, which suits the largest
    variance, but at most half of `largest`.
    """
    least = 3 / (n + (6 / largest) ** 2) ** 0.5
    exponents = np.linspace(0, 1, _NUMBER_OF_VALUE_BETS, dtype=n.dtype)
    return least[..., None] * (largest / least)[..., None] ** exponents
