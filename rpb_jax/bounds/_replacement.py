"""The bound on replacing one model by another, from labels only where the two disagree.

The betting bound holds for all sample sizes at once. So the pool of examples may be *cut* after any
number of them, and the cut with the lowest bound may be chosen afterwards.
"""

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    has_no_fraction,
    jit_with_floats,
    nan_unless,
    require_last_axis,
)
from rpb_jax.bounds._betting import betting_bound, check_weights_have_bets, read_bets
from rpb_jax.bounds._values import VALUE_GRID_STEPS, value_grid

# The best bet for j labels is near √(2·ln(1/δ)/j), whatever the rate of disagreement. Most of the
# weight is for 30 to 3,000 labels. The ends serve a large pool, and one without a disagreement.
REPLACEMENT_BETS = (
    0.005,
    0.01,
    0.02,
    0.035,
    0.05,
    0.07,
    0.1,
    0.14,
    0.2,
    0.28,
    0.4,
    0.55,
    0.75,
    0.95,
)
REPLACEMENT_WEIGHTS = tuple(part / 128 for part in (2, 2, 4, 6, 9, 12, 14, 16, 16, 15, 13, 9, 6, 4))

# Beyond this many disagreements, the pool is cut only at steps of this ratio, which saves time.
_MOST_CONSECUTIVE_CUTS = 4096
_CUT_RATIO = 1.005
_NEWTON_STEPS_FOR_CUT = 8


@jit_with_floats
def replacement_bound(
    positions: Numbers,
    excess: Numbers,
    *,
    labelled: Numbers,
    n: Numbers,
    delta: Numbers,
    bets: Numbers | None = None,
    weights: Numbers | None = None,
) -> jax.Array:
    """An upper bound on a new model's true loss less an old one's, with probability 1 − δ.

    The pool has n independent examples that neither model has seen, in a uniformly random order.
    The excess f, the new loss less the old, is 0 where the two answer alike, and a disagreement
    without a label counts as 1. The bound is the least `betting_bound` on f over the first m
    examples, for m = n and for each m that ends just before or just after a disagreement. Of more
    than 4,096 disagreements, only some of the later ones are tried.

    It holds for every choice of labelled rows at once: one may look after each label, stop at
    will, and skip rows for any reason. For a lower bound, negate `excess` and the result.

    Args:
      positions: Shape (..., D). Where the models disagree, counted from 0 and rising. Positions
        of n or more at the end are padding.
      excess: Shape (..., D). The f in [−1, 1] at each. It is rounded up to a multiple of 2⁻¹².
      labelled: Shape (..., D). False where the label is missing, whatever `excess` holds there.
      n: Shape (...). The size of the pool, agreements included.
      delta: Shape (...). The probability of failure.
      bets: Shape (..., J). The λ_j in (0, 1), chosen without the pool. By default a grid that
        suits the 0-1 loss.
      weights: Shape (..., J). The w_j ≥ 0, which sum to at most 1. Equal for bets of your own.

    >>> positions = jnp.arange(20, 10_000, 33)
    >>> excess = jnp.resize(jnp.array([1, -1]), 303)
    >>> labelled = jnp.arange(303) < 100
    >>> bound = replacement_bound(positions, excess, labelled=labelled, n=10_000, delta=0.035)
    >>> print(f"{bound:.3f}")
    0.009
    """
    check_weights_have_bets(bets, weights)
    if bets is None:
        bets = REPLACEMENT_BETS
        weights = REPLACEMENT_WEIGHTS
    positions, excess, labelled, n, delta = as_floats(positions, excess, labelled, n, delta)
    if positions.ndim == 0:
        raise RpbError("positions needs a last axis, with an entry for each disagreement.")
    require_last_axis("excess", excess, positions.shape[-1])
    require_last_axis("labelled", labelled, positions.shape[-1])
    bets, weights = read_bets(bets, weights, n.dtype)
    bound_each_pool = jnp.vectorize(_bound_one_pool, signature="(d),(d),(d),(),(),(j),(j)->()")
    return bound_each_pool(positions, excess, labelled, n, delta, bets, weights)


def _bound_one_pool(
    positions: jax.Array,
    excess: jax.Array,
    labelled: jax.Array,
    n: jax.Array,
    delta: jax.Array,
    bets: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """`replacement_bound` without leading axes: the betting bound of the examples before a cut."""
    is_padding = positions >= n
    excess = jnp.where(labelled == 0, 1, excess)
    excess = jnp.where(is_padding, 0, excess)
    valid = jnp.all(jnp.abs(excess) <= 1) & jnp.all((labelled == 0) | (labelled == 1))
    valid &= jnp.all((positions >= 0) & has_no_fraction(positions))
    valid &= jnp.all((positions[1:] > positions[:-1]) | is_padding[1:])
    values, value_indices = _tabulate_excess(jnp.where(valid, excess, 0))

    # The search only picks where to cut the pool. Every cut is valid, so it may round as it likes.
    search = jax.lax.stop_gradient((positions, values, value_indices, n, delta, bets, weights))
    size = _find_best_cut(*search)

    is_before_cut = (positions < size).astype(np.int32)
    counts = jnp.zeros(len(values), np.int32).at[value_indices].add(is_before_cut).astype(n.dtype)
    agreements = size - is_before_cut.sum().astype(n.dtype)
    # Agreements have the value 0. The −1 gets no count, but tells the betting bound how low a mean
    # can be.
    counts = jnp.append(counts, jnp.stack([agreements, jnp.zeros_like(agreements)]))
    values = jnp.append(values, jnp.array([0, -1], n.dtype))
    bound = betting_bound(counts, values, kl=0.0, n=size, delta=delta, bets=bets, weights=weights)
    return nan_unless(valid & has_no_fraction(n) & jnp.isfinite(n), bound)


def _tabulate_excess(excess: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rounds each excess up to `value_grid`, and gives a table of values and the indices into it.

    The table is whichever is shorter: the rounded values themselves, or the whole grid.
    """
    steps = jnp.ceil(excess * VALUE_GRID_STEPS)
    grid = value_grid()
    if len(steps) < len(grid):
        return steps / VALUE_GRID_STEPS, jnp.arange(len(steps))
    return jnp.asarray(grid, steps.dtype), steps.astype(np.int32) + VALUE_GRID_STEPS


def _find_best_cut(
    positions: jax.Array,
    values: jax.Array,
    value_indices: jax.Array,
    n: jax.Array,
    delta: jax.Array,
    bets: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """How many of the pool's first examples give the lowest betting bound, in plain floats.

    The disagreement at `positions[i]` has the excess `values[value_indices[i]]`. The lowest bound
    is the mean at which the largest log-wealth of all cuts is 0. This finds that mean, and then the
    cut whose log-wealth is largest there.
    """
    disagreements_before_cut = list_cuts(len(positions))

    def sum_costs_before_cuts(bet: jax.Array) -> jax.Array:
        cost_of_value = -jnp.log1p(-bet * values)
        running_costs = jnp.pad(jnp.cumsum(cost_of_value[value_indices]), (1, 0))
        return running_costs[disagreements_before_cut]

    # Shape (cuts, bets).
    costs = jax.lax.map(sum_costs_before_cuts, bets).T
    # Each number of disagreements is tried with two sizes: ending just after the last of them, and
    # just before the next one.
    shortest = jnp.pad(positions + 1, (1, 0))[disagreements_before_cut]
    longest = jnp.append(positions, n)[disagreements_before_cut]
    sizes = jnp.minimum(jnp.concatenate([shortest, longest]), n)[:, None]
    debts = jnp.concatenate([costs, costs]) - jnp.log(weights * delta)

    def compute_log_wealths(mean: jax.Array) -> jax.Array:
        gains = -sizes * jnp.log1p(-bets * mean)
        has_examples = sizes[:, 0] > 0
        return jnp.where(has_examples, jax.nn.logsumexp(gains - debts, axis=1), -jnp.inf)

    def take_newton_step(_: int, mean: jax.Array) -> jax.Array:
        largest, slope = jax.jvp(
            lambda moved: compute_log_wealths(moved).max(), [mean], [jnp.ones_like(mean)]
        )
        return jnp.clip(mean - largest / slope, -1, 1)

    # The best single bet starts above the bound. The largest log-wealth is convex in the mean, so
    # from there Newton's method falls to where it is 0.
    bounds_of_single_bets = jnp.where(sizes > 0, -jnp.expm1(-debts / sizes) / bets, 1)
    start = jnp.clip(bounds_of_single_bets.min(), -1, 1)
    mean = jax.lax.fori_loop(0, _NEWTON_STEPS_FOR_CUT, take_newton_step, start)
    return sizes[jnp.argmax(compute_log_wealths(mean)), 0]


def list_cuts(disagreements: int) -> np.ndarray:
    """The numbers of disagreements after which the pool may be cut, rising from 0 to all of them.

    Every number is listed up to a limit. Beyond it they grow by a small ratio.
    """
    cuts = list(range(min(disagreements, _MOST_CONSECUTIVE_CUTS) + 1))
    while cuts[-1] < disagreements:
        cuts.append(min(int(cuts[-1] * _CUT_RATIO), disagreements))
    return np.array(cuts, np.int32)
