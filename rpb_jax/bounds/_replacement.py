"""The bound on replacing one model by another, from labels only where the two disagree."""

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    compiled,
    nan_unless,
    require_last_axis,
    size_as_float,
)
from rpb_jax.bounds._betting import betting_bound
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._values import STEPS, value_grid

# The best bet for j labels is near √(2·ln(1/δ)/j), whatever the rate of disagreement. Most of the
# weight is for 30 to 3,000 labels. The ends serve a large pool, and one without a disagreement.
BETS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.55, 0.75, 0.95)
WEIGHTS = tuple(part / 128 for part in (2, 2, 4, 6, 9, 12, 14, 16, 16, 15, 13, 9, 6, 4))

# Beyond so many disagreements, the pool is cut only at steps of this ratio, which saves time.
_ALL_CUTS = 4096
_CUT_RATIO = 1.005
_NEWTON_STEPS = 8


@compiled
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

    >>> positions, excess = jnp.arange(20, 10_000, 33), jnp.resize(jnp.array([1, -1]), 303)
    >>> labelled = jnp.arange(303) < 100
    >>> bound = replacement_bound(positions, excess, labelled=labelled, n=10_000, delta=0.035)
    >>> print(f"{bound:.3f}")
    0.009
    """
    if bets is None:
        if weights is not None:
            raise RpbError("weights belong to bets: give both, or neither.")
        bets = BETS
        weights = WEIGHTS
    positions, excess, labelled, n, delta = as_floats(positions, excess, labelled, n, delta)
    if positions.ndim == 0:
        raise RpbError("positions needs a last axis, with an entry for each disagreement.")
    require_last_axis("excess", excess, positions.shape[-1])
    require_last_axis("labelled", labelled, positions.shape[-1])
    bets = jnp.atleast_1d(jnp.asarray(bets, n.dtype))
    if weights is None:
        weights = divide(jnp.ones_like(bets), size_as_float(bets, axis=-1))
    weights = jnp.atleast_1d(jnp.asarray(weights, n.dtype))
    require_last_axis("weights", weights, bets.shape[-1])
    for_each_pool = jnp.vectorize(_bound_one_pool, signature="(d),(d),(d),(),(),(j),(j)->()")
    return for_each_pool(positions, excess, labelled, n, delta, bets, weights)


def _bound_one_pool(
    positions: jax.Array,
    excess: jax.Array,
    labelled: jax.Array,
    n: jax.Array,
    delta: jax.Array,
    bets: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    is_padding = positions >= n
    values = jnp.where(labelled == 0, 1, excess)
    values = jnp.where(is_padding, 0, values)
    is_valid = jnp.all(jnp.abs(values) <= 1) & jnp.all((labelled == 0) | (labelled == 1))
    is_valid &= jnp.all((positions >= 0) & (positions == jnp.floor(positions)))
    is_valid &= jnp.all((positions[1:] > positions[:-1]) | is_padding[1:])
    distinct, places = _list_values(jnp.ceil(jnp.where(is_valid, values, 0) * STEPS))

    # The search only picks where to cut the pool. Every cut is valid, so it may round as it likes.
    searched = jax.lax.stop_gradient((positions, distinct, places, n, delta, bets, weights))
    size = _find_best_cut(*searched)
    is_inside = (positions < size).astype(np.int32)
    counts = jnp.zeros(len(distinct), np.int32).at[places].add(is_inside).astype(n.dtype)
    agreements = size - is_inside.sum().astype(n.dtype)
    # The −1 never occurs here, but tells the betting bound how low a mean can be.
    counts = jnp.append(counts, jnp.stack([agreements, jnp.zeros_like(agreements)]))
    values = jnp.append(distinct, jnp.array([0, -1], n.dtype))
    bound = betting_bound(counts, values, kl=0.0, n=size, delta=delta, bets=bets, weights=weights)
    return nan_unless(is_valid & (n == jnp.floor(n)) & jnp.isfinite(n), bound)


def _list_values(steps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Values, and each disagreement's place among them: their own, or a shorter grid."""
    grid = value_grid()
    if len(steps) < len(grid):
        return steps / STEPS, jnp.arange(len(steps))
    return jnp.asarray(grid, steps.dtype), steps.astype(np.int32) + STEPS


def _find_best_cut(
    positions: jax.Array,
    values: jax.Array,
    places: jax.Array,
    n: jax.Array,
    delta: jax.Array,
    bets: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """The number of first examples whose bound is the lowest. `places` index `values`."""
    taken = list_cuts(len(positions))

    def cost_of(bet: jax.Array) -> jax.Array:
        each = -jnp.log1p(-bet * values)
        return jnp.pad(jnp.cumsum(each[places]), (1, 0))[taken]

    costs = jax.lax.map(cost_of, bets).T
    # The same disagreements lie in the shortest and in the longest stretch that holds just them.
    shortest = jnp.pad(positions + 1, (1, 0))[taken]
    longest = jnp.append(positions, n)[taken]
    sizes = jnp.minimum(jnp.concatenate([shortest, longest]), n)[:, None]
    debts = jnp.concatenate([costs, costs]) - jnp.log(weights * delta)

    def log_wealth(mean: jax.Array) -> jax.Array:
        gains = -sizes * jnp.log1p(-bets * mean)
        return jnp.where(sizes[:, 0] > 0, jax.nn.logsumexp(gains - debts, axis=1), -jnp.inf)

    def step(_: int, mean: jax.Array) -> jax.Array:
        height, slope = jax.jvp(lambda x: log_wealth(x).max(), [mean], [jnp.ones_like(mean)])
        return jnp.clip(mean - height / slope, -1, 1)

    # The best single bet starts above the bound. The largest log-wealth is convex in the mean, so
    # from there Newton's method falls to where it is 0.
    single_bets = jnp.where(sizes > 0, -jnp.expm1(-debts / sizes) / bets, 1)
    mean = jax.lax.fori_loop(0, _NEWTON_STEPS, step, jnp.clip(single_bets.min(), -1, 1))
    return sizes[jnp.argmax(log_wealth(mean)), 0]


def list_cuts(disagreements: int) -> np.ndarray:
    """The numbers of disagreements after which the pool may be cut."""
    cuts = list(range(min(disagreements, _ALL_CUTS) + 1))
    while cuts[-1] < disagreements:
        cuts.append(min(int(cuts[-1] * _CUT_RATIO), disagreements))
    return np.array(cuts, np.int32)
