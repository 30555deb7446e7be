"""Real-valued losses for the betting bound: clipped, rounded up to a fixed grid, and counted."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.bounds._arguments import Numbers, as_floats, compiled, is_probability, is_size
from rpb_jax.bounds._betting import LARGEST_STAKE, LARGEST_STAKE_PER_DRAW, betting_bound
from rpb_jax.bounds._recursion import Unrolled, first_without_reference, unroll
from rpb_jax.bounds._rounding import round_down, round_up, spacing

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


def clipped_loss(losses: Numbers, limit: float) -> jax.Array:
    """min(loss/limit, 1), rounded up. NaN counts as the limit, and a negative loss stays negative.

    A bound on its mean, times the limit, bounds the mean of the clipped loss. The limit may not be
    taken from the examples: their largest loss says nothing about the next one's.

    >>> print(clipped_loss([5.0, 80.0, jnp.nan], 20).round(3))
    [0.25 1.   1.  ]
    """
    (values,) = as_floats(losses)
    return jnp.fmin(values * ((1 + 4 * spacing(values)) / limit), 1)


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
    counts bounds the true mean. For a lower bound, count 1 − ℓ. A loss outside [0, 1] gives counts
    of −1, which the bound turns into NaN.

    Args:
      losses: Any shape. All are counted together.
      reference_losses: Those of a reference, in a shape that broadcasts with them.
      gamma: Their weight, in [0, 1].
      mask: False marks padding, which is left out whatever it holds.

    >>> counts = value_counts(jnp.full(600, 0.3))
    >>> given = {"kl": 0.0, "n": 600, "delta": 0.035, "bets": bets_for_values(600)}
    >>> bound = betting_bound(counts, value_grid(), **given)
    >>> print(f"{bound:.3f}")
    0.305
    """
    arrays = as_floats(losses, reference_losses, gamma, 1.0 if mask is None else mask)
    own, other, weight, kept = (array.ravel() for array in jnp.broadcast_arrays(*arrays))
    less = weight * other
    value = jnp.where(less > 0, jnp.minimum(round_up(own - less, own + less), 1), own)
    is_valid, is_kept = is_probability(own, other, weight), kept != 0
    places = jnp.where(is_valid, jnp.ceil(value * STEPS), 0).astype(np.int32) + STEPS
    counts = jnp.zeros(len(value_grid()), np.int32).at[places].add(is_kept.astype(np.int32))
    return jnp.where(jnp.all(is_valid | ~is_kept), counts, -1)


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


@compiled
def betting_recursion(*arguments: Numbers) -> Unrolled:
    """`theorem_5` by betting: from its arguments, but counts of shape (T, 2, values), and draws.

    Each stage has an equal share, of which the loss and the excess get half each. At γ = 0 or 1
    only one of them has weight in B_t, and that one gets all.
    """
    counts, kl, n, gamma, delta, delta_mc, draws = as_floats(*arguments)
    gamma = first_without_reference(gamma, len(counts))
    for_excess = jnp.where(gamma == 0, 0, jnp.where(gamma == 1, 1, 0.5)).astype(n.dtype)
    shares = round_down((delta + delta_mc) / len(counts)) * jnp.stack([1 - for_excess, for_excess])
    given = {"kl": kl, "n": n, "delta": shares, "draws": draws, "bets": bets_for_values(n, draws)}
    plain, excess = betting_bound(counts.swapaxes(0, 1), value_grid().astype(n.dtype), **given)
    known = {"known_excess": jnp.where(gamma == 0, plain, excess), "known_tightest": plain}
    return unroll(jnp.ones((len(counts), 3), n.dtype), gamma, **known)


def stakes_for_values(n: Array, largest: Array) -> Array:
    """Stakes −ln(1 − λ) in equal ratios, from what the largest variance wants up to `largest`."""
    least = 3 / (n + (6 / largest) ** 2) ** 0.5
    exponents = np.linspace(0, 1, _BETS, dtype=n.dtype)
    return least[..., None] * (largest / least)[..., None] ** exponents
