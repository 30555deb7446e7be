"""From the counts of all stages to their bounds: the shares, an inequality, and the recursion."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    check_real,
    is_probability,
    jit_with_floats,
    nan_unless,
    require_last_axis,
)
from rpb_jax.bounds._counts import OUTCOMES_OF_A_PAIR, count_draws
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._excess import (
    Inequality,
    are_value_counts,
    bernstein_excess_bound,
    betting_excess_bound,
    bound_all_events,
)
from rpb_jax.bounds._recursion import EXCESS_EVENTS, StageBounds, unroll_recursion, zero_first_gamma
from rpb_jax.bounds._rounding import sum_accurately


class _CountedStages(NamedTuple):
    """The evidence of all stages and what each may spend, in the common shape (..., T).

    The fields are the arguments of an `Inequality`.

    Attributes:
      counts: Shape (..., T, 4), or (..., T, 2, V) for the values of the loss and of the excess.
      gamma: γ, which is 0 for the first stage.
      kl: The KL to the stage's prior, or a single network's log-ratio.
      n: The number of examples that evaluate the stage.
      delta: The stage's share of δ.
      delta_mc: Its share of δ′. None for single networks.
    """

    counts: jax.Array
    gamma: jax.Array
    kl: jax.Array
    n: jax.Array
    delta: jax.Array
    delta_mc: jax.Array | None

    @property
    def is_first(self) -> jax.Array:
        """Shape (T,). True for the first stage alone."""
        return jnp.arange(self.gamma.shape[-1]) == 0

    @property
    def rows_of_counts(self) -> jax.Array:
        """The counts in the shape (..., T, rows, outcomes): two rows of values, or one of four."""
        return self.counts if are_value_counts(self.counts) else self.counts[..., None, :]


class _Proven(NamedTuple):
    """What an inequality proves about each stage. A bound of 1 says nothing.

    Attributes:
      tail_bounds: U₁, U₂ and U₃, which hold for every γ. Only they let γ be chosen afterwards.
      excess: A bound on the excess loss at the stage's γ.
      loss: A bound on the posterior's own loss.
    """

    tail_bounds: jax.Array | float = 1.0
    excess: jax.Array | float = 1.0
    loss: jax.Array | float = 1.0


def _prove_by_split_kl(stages: _CountedStages) -> _Proven:
    """Bounds the three events of each stage, which share its δ and δ′ as in Theorem 5."""
    # The first stage has no reference, so only the posterior's error has weight in its bounds.
    events = jnp.where(stages.is_first, 1, EXCESS_EVENTS)
    share_mc = None if stages.delta_mc is None else divide(stages.delta_mc, events)
    share = divide(stages.delta, events)
    tail_bounds = bound_all_events(stages.counts, stages.kl, stages.n, share, share_mc)
    return _Proven(tail_bounds=tail_bounds)


def _prove_by_bernstein(stages: _CountedStages) -> _Proven:
    """Bounds each excess loss by unexpected Bernstein.

    The first stage has no reference, so its excess loss is its error. That gets the kl bound.
    """
    events = bound_all_events(stages.counts, stages.kl, stages.n, stages.delta, stages.delta_mc)
    error_bound = events[..., 1]
    excess = bernstein_excess_bound(**stages._asdict())
    return _Proven(excess=jnp.where(stages.is_first, error_bound, excess))


def _prove_by_betting(stages: _CountedStages) -> _Proven:
    """Bounds each stage's loss and its excess loss by betting, with half of its share each.

    At γ = 0 or 1 only one of them has weight in B_t, and that one gets all.
    """
    is_at_an_end = (stages.gamma == 0) | (stages.gamma == 1)
    part_for_excess = jnp.where(is_at_an_end, jnp.round(stages.gamma), 0.5)
    # On a new last axis: first the loss, which is the excess at γ = 0, and then the excess.
    parts = jnp.stack([1 - part_for_excess, part_for_excess], -1)
    both = betting_excess_bound(
        stages.rows_of_counts,
        gamma=jnp.stack([jnp.zeros_like(stages.gamma), stages.gamma], -1),
        kl=stages.kl[..., None],
        n=stages.n[..., None],
        delta=stages.delta[..., None] * parts,
        delta_mc=None if stages.delta_mc is None else stages.delta_mc[..., None] * parts,
    )
    return _Proven(loss=both[..., 0], excess=both[..., 1])


def _prove_by_function(inequality: Inequality, stages: _CountedStages) -> _Proven:
    """Bounds each excess loss by the user's own inequality, which sees one stage at a time."""

    def bound_stage(stage: _CountedStages) -> jax.Array:
        """Calls the user's inequality on one stage, and checks that it gives one real number."""
        bound = inequality(
            stage.counts,
            gamma=stage.gamma,
            kl=stage.kl,
            n=stage.n,
            delta=stage.delta,
            delta_mc=stage.delta_mc,
        )
        check_real(bound)
        if jnp.shape(bound) != ():
            raise RpbError(f"inequality must return one number, not shape {jnp.shape(bound)}.")
        return jnp.asarray(bound, stage.gamma.dtype)

    bound_all: Callable[[_CountedStages], jax.Array] = bound_stage
    for _ in range(stages.gamma.ndim):
        bound_all = jax.vmap(bound_all)
    return _Proven(excess=bound_all(stages))


_BUILT_IN_INEQUALITIES = {
    "split_kl": _prove_by_split_kl,
    "bernstein": _prove_by_bernstein,
    "betting": _prove_by_betting,
}
INEQUALITIES = tuple(_BUILT_IN_INEQUALITIES)


def stage_bounds(
    counts: Numbers,
    *,
    kl: Numbers,
    n: Numbers,
    gamma: Numbers,
    delta: Numbers,
    delta_mc: Numbers,
    shares: Numbers | None = None,
    inequality: str | Inequality = "split_kl",
    single: bool = False,
    draws: Numbers | None = None,
) -> StageBounds:
    """B_t, the tightest bound and E_t of all stages, which hold with probability 1 − δ − δ′.

    By default this is `recursive_bound` and `tightest_bound` at once. Everything but `counts` and
    `kl` must be fixed before the examples are seen.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 5 with its equation (3). The shares, the
    other inequalities and single networks go beyond it.

    Args:
      counts: Shape (..., T, 4), as for `recursive_bound`. Betting also takes shape (..., T, 2, V):
        the `value_counts` of the loss, and of the excess at the stage's γ.
      kl: KL(π_t‖π_{t−1}), or the log-ratio of a `single` network. It broadcasts to (..., T).
      n: The number of examples that evaluate each stage, likewise.
      gamma: γ in [0, 1], likewise. That of the first stage is not used.
      delta: δ, of shape (...).
      delta_mc: δ′, of shape (...).
      shares: The stages' weights in δ and δ′; equal by default. A stage of weight 0 has the bound
        1, and its counts are not read.
      inequality: What bounds each stage's excess loss. "split_kl" is the paper's, and the only one
        whose `tightest` chooses γ afterwards. "bernstein" is unexpected Bernstein, with kl for the
        first stage. "betting" bets on the loss and on the excess, with half of a stage's share
        each. Or pass a function of your own; see `Inequality`.
      single: Whether each stage certifies one network, drawn once from its posterior. The counts
        then compare it with the network drawn in the stage before, and δ′ is added to δ.
      draws: The draws for each example. If given, counts with another total give NaN, which
        catches a batch that was left out.

    >>> result = stage_bounds(
    ...     [[40357, 19643, 0, 0], [17500, 2679, 6546, 3275]],
    ...     kl=[2309.36, 649.168], n=[60_000, 30_000], gamma=0.5, delta=0.025, delta_mc=0.01,
    ...     shares=[1, 3], inequality="bernstein",
    ... )
    >>> print(f"{result.bound[-1]:.4f} {result.excess_bound[-1]:.4f}")
    0.3842 0.1485
    """
    if callable(inequality):
        # Compiled anew at each call, since the function may read variables that have changed.
        compute = jit_with_floats(functools.partial(_compute_stage_bounds, inequality=inequality))
    elif inequality in INEQUALITIES:
        compute = functools.partial(_compute_built_in_stage_bounds, inequality=inequality)
    else:
        names = ", ".join(INEQUALITIES)
        raise RpbError(f"inequality must be a function or one of {names}, not {inequality!r}.")
    if shares is None:
        shares = 1.0
    return compute(counts, kl, n, gamma, shares, delta, delta_mc, draws, single=single)


def _compute_stage_bounds(
    counts: Numbers,
    kl: Numbers,
    n: Numbers,
    gamma: Numbers,
    shares: Numbers,
    delta: Numbers,
    delta_mc: Numbers,
    draws: Numbers | None,
    *,
    inequality: str | Inequality,
    single: bool,
) -> StageBounds:
    """`stage_bounds` under `jit`: divides δ and δ′, applies the inequality, and then recurses."""
    counts, kl, n, gamma, shares = as_floats(counts, kl, n, gamma, shares)
    delta, delta_mc = as_floats(delta, delta_mc)
    stage_shape = _read_stage_shape(counts, may_be_values=inequality == "betting")
    _check_one_for_each_stage(stage_shape, kl=kl, n=n, gamma=gamma, shares=shares)
    outcome_shape = counts.shape[len(stage_shape) :]
    gamma = zero_first_gamma(gamma, stage_shape[-1])
    parts = _normalize_shares(shares, stage_shape[-1])
    parts = nan_unless(is_probability(delta, delta_mc)[..., None], parts)
    shape = jnp.broadcast_shapes(stage_shape, kl.shape, n.shape, gamma.shape, parts.shape)

    # A stage without a share may hold anything. It gets one made-up example and a made-up share,
    # which keep NaN out of gradients. What is proven from those is thrown away below.
    is_skipped = jnp.broadcast_to(parts == 0, shape)
    one_example = jnp.zeros(outcome_shape, counts.dtype).at[..., 0].set(1)
    parts = jnp.where(is_skipped, 0.5, parts)
    are_counts_skipped = is_skipped.reshape(shape + (1,) * one_example.ndim)
    delta_for_examples = delta + delta_mc if single else delta
    stages = _CountedStages(
        counts=jnp.where(are_counts_skipped, one_example, counts),
        gamma=jnp.broadcast_to(gamma, shape),
        kl=jnp.where(is_skipped, 0, kl),
        n=jnp.where(is_skipped, 1, n),
        delta=parts * delta_for_examples[..., None],
        delta_mc=None if single else parts * delta_mc[..., None],
    )
    if isinstance(inequality, str):
        proven = _BUILT_IN_INEQUALITIES[inequality](stages)
    else:
        proven = _prove_by_function(inequality, stages)

    valid = _has_all_draws(stages, 1 if single else draws) & ~jnp.isnan(parts + stages.kl)
    no_bound = jnp.ones(shape, counts.dtype)
    no_tail_bounds = jnp.ones(EXCESS_EVENTS, counts.dtype)
    tail_bounds = jnp.where(is_skipped[..., None], no_tail_bounds, proven.tail_bounds)
    return unroll_recursion(
        nan_unless((valid | is_skipped)[..., None], tail_bounds),
        gamma,
        known_excess=jnp.where(is_skipped, no_bound, proven.excess),
        known_loss=jnp.where(is_skipped, no_bound, proven.loss),
    )


_compute_built_in_stage_bounds = jit_with_floats(_compute_stage_bounds)


def _read_stage_shape(counts: jax.Array, *, may_be_values: bool) -> tuple[int, ...]:
    """The shape (..., T) of the stages that the counts are about. It refuses a wrong shape."""
    if may_be_values and are_value_counts(counts):
        if counts.ndim < 3 or counts.shape[-3] == 0 or counts.shape[-2] != 2:
            raise RpbError(f"counts of values needs shape (..., T, 2, V), not {counts.shape}.")
        return counts.shape[:-2]
    if counts.ndim < 2 or counts.shape[-2] == 0 or counts.shape[-1] != OUTCOMES_OF_A_PAIR:
        raise RpbError(f"counts needs shape (..., T, 4) with T ≥ 1, not {counts.shape}.")
    return counts.shape[:-1]


def _check_one_for_each_stage(stage_shape: tuple[int, ...], **values: jax.Array) -> None:
    """Refuses arguments that would broadcast, but not as one value for all stages or for each."""
    stages = stage_shape[-1]
    for name, value in values.items():
        # One stage would otherwise broadcast to several, with δ divided for one.
        is_same_for_all = value.shape[-1:] in ((), (1,))
        if not is_same_for_all:
            require_last_axis(name, value, stages)
        # A column would give each stage's KL to all stages in turn. A column of γ is a grid.
        is_column = stages > 1 and len(stage_shape) == 1 and value.shape == (stages, 1)
        if is_column and name != "gamma":
            raise RpbError(f"{name} needs shape ({stages},), not a column of shape {value.shape}.")


def _normalize_shares(shares: jax.Array, stages: int) -> jax.Array:
    """Each stage's part of δ and δ′. The margin of `compute_complexity` covers its rounding."""
    shares = jnp.broadcast_to(shares, (*shares.shape[:-1], stages))
    total = sum_accurately(shares)[..., None]
    valid = jnp.all(shares >= 0, -1, keepdims=True) & jnp.isfinite(total)
    return nan_unless(valid, divide(shares, total))


def _has_all_draws(stages: _CountedStages, draws: Numbers | None) -> jax.Array:
    """Whether each stage's counts come from its n examples, with equally many draws for each.

    That number must be `draws`, if it is given, and the same for the loss and for the excess.
    """
    found = count_draws(stages.rows_of_counts, stages.n[..., None])
    expected = found[..., :1] if draws is None else jnp.asarray(draws)[..., None]
    return jnp.all(found == expected, -1)


def recursive_bound(
    counts: Numbers, *, kl: Numbers, n: Numbers, gamma: Numbers, delta: Numbers, delta_mc: Numbers
) -> jax.Array:
    """The bounds B_1 … B_T on the last axis, which hold together with probability 1 − δ − δ′.

    B_t is above the true error of the posterior π_t. B_1 is `sampled_pac_bayes_kl_bound` with δ/T
    and δ′/T. Later stages apply that bound to three events with δ/(3T) and δ′/(3T), then
    `excess_bound` and `recursion_step`.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 5 with its equation (3), and section
    5.1.3 for the sampling. The bounds hold however π_t was trained; the paper uses equation (4).

    Args:
      counts: Shape (..., T, 4), as from `excess_counts`. For each stage it counts the pairs of
        draws, one from π_t and one from π_{t−1}, in which: neither errs, only the posterior errs,
        only the reference errs, both err. Every example that evaluates the stage has the same
        number of fresh pairs. Counts whose sum is no multiple of their stage's n give NaN.
      kl: KL(π_t‖π_{t−1}). It broadcasts to (..., T).
      n: The number of examples that evaluate each stage, likewise. π_{t−1} must be independent of
        those of stage t.
      gamma: γ in [0, 1], likewise, fixed without those examples. The first stage's is not used.
      delta: δ, the probability of failure through the examples. It broadcasts to (...).
      delta_mc: δ′, the probability of failure through the draws, likewise.

    >>> first, second = recursive_bound(
    ...     [[40357, 19643, 0, 0], [17500, 2679, 6546, 3275]],
    ...     kl=[2309.36, 649.168], n=[60_000, 30_000], gamma=0.5, delta=0.025, delta_mc=0.01,
    ... )
    >>> print(f"{first:.4f} {second:.4f}")
    0.4708 0.4027
    """
    return stage_bounds(counts, kl=kl, n=n, gamma=gamma, delta=delta, delta_mc=delta_mc).bound


def tightest_bound(
    counts: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers, delta_mc: Numbers
) -> jax.Array:
    """`recursive_bound` with the best γ at every stage, which costs nothing; see `tightest_step`.

    The arguments and the shapes are those of `recursive_bound`. The two hold together.

    >>> first, second = tightest_bound(
    ...     [[40357, 19643, 0, 0], [17500, 2679, 6546, 3275]],
    ...     kl=[2309.36, 649.168], n=[60_000, 30_000], delta=0.025, delta_mc=0.01,
    ... )
    >>> print(f"{first:.4f} {second:.4f}")
    0.4708 0.2996
    """
    return stage_bounds(counts, kl=kl, n=n, gamma=0.0, delta=delta, delta_mc=delta_mc).tightest
