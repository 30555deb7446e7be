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
    compiled,
    is_probability,
    nan_unless,
    require_last_axis,
)
from rpb_jax.bounds._counts import count_draws
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._excess import (
    Inequality,
    bernstein_excess_bound,
    betting_excess_bound,
    has_values,
    tail_bounds,
)
from rpb_jax.bounds._recursion import StageBounds, first_without_reference, unroll
from rpb_jax.bounds._rounding import blocked_sum


class _Stages(NamedTuple):
    """The evidence of all stages and what each may spend, in the common shape (..., T)."""

    counts: jax.Array
    gamma: jax.Array
    kl: jax.Array
    n: jax.Array
    delta: jax.Array
    delta_mc: jax.Array | None

    @property
    def is_first(self) -> jax.Array:
        return jnp.arange(self.gamma.shape[-1]) == 0

    def split_budget(self, parts: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """δ and δ′ for each of so many parts."""
        delta_mc = None if self.delta_mc is None else divide(self.delta_mc, parts)
        return divide(self.delta, parts), delta_mc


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


def _prove_by_split_kl(stages: _Stages) -> _Proven:
    # The first stage has no reference, so only the posterior's error has weight in its bounds.
    events = jnp.where(stages.is_first, 1, 3)
    return _Proven(tail_bounds(stages.counts, stages.kl, stages.n, *stages.split_budget(events)))


def _prove_by_bernstein(stages: _Stages) -> _Proven:
    """The first stage has no excess loss, and gets the kl bound on its error."""
    plain = tail_bounds(stages.counts, stages.kl, stages.n, stages.delta, stages.delta_mc)[..., 1]
    excess = bernstein_excess_bound(**stages._asdict())
    return _Proven(excess=jnp.where(stages.is_first, plain, excess))


def _prove_by_betting(stages: _Stages) -> _Proven:
    """The loss and the excess get half of a stage's share each.

    At γ = 0 or 1 only one of them has weight in B_t, and that one gets all.
    """
    is_at_an_end = (stages.gamma == 0) | (stages.gamma == 1)
    for_excess = jnp.where(is_at_an_end, jnp.round(stages.gamma), 0.5)
    parts = jnp.stack([1 - for_excess, for_excess], -1)
    both = betting_excess_bound(
        stages.counts if has_values(stages.counts) else stages.counts[..., None, :],
        gamma=jnp.stack([jnp.zeros_like(stages.gamma), stages.gamma], -1),
        kl=stages.kl[..., None],
        n=stages.n[..., None],
        delta=stages.delta[..., None] * parts,
        delta_mc=None if stages.delta_mc is None else stages.delta_mc[..., None] * parts,
    )
    return _Proven(loss=both[..., 0], excess=both[..., 1])


def _prove_by_function(inequality: Inequality, stages: _Stages) -> _Proven:
    def bound_stage(stage: _Stages) -> jax.Array:
        settings = stage._asdict()
        bound = inequality(settings.pop("counts"), **settings)
        check_real(bound)
        if jnp.shape(bound) != ():
            raise RpbError(f"inequality must return one number, not shape {jnp.shape(bound)}.")
        return jnp.asarray(bound, stage.gamma.dtype)

    bound_all: Callable[[_Stages], jax.Array] = bound_stage
    for _ in stages.gamma.shape:
        bound_all = jax.vmap(bound_all)
    return _Proven(excess=bound_all(stages))


_BUILT_IN = {
    "split_kl": _prove_by_split_kl,
    "bernstein": _prove_by_bernstein,
    "betting": _prove_by_betting,
}
INEQUALITIES = tuple(_BUILT_IN)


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
      inequality: "split_kl", "bernstein", "betting", or a function with the signature of
        `split_kl_excess_bound`. A function is called for each stage with that stage's shares, and
        with γ = 0 for the first. Only "split_kl" chooses γ afterwards, in `tightest`.
      single: Whether each stage certifies one network, drawn once from its posterior. The counts
        then compare it with the network drawn in the stage before, and δ′ is added to δ.
      draws: The draws for each example. If given, counts with another total give NaN.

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
        run = compiled(functools.partial(_bound_stages, inequality=inequality))
    elif inequality in INEQUALITIES:
        run = functools.partial(_bound_stages_by_name, inequality=inequality)
    else:
        names = ", ".join(INEQUALITIES)
        raise RpbError(f"inequality must be a function or one of {names}, not {inequality!r}.")
    shares = 1.0 if shares is None else shares
    return run(counts, kl, n, gamma, shares, delta, delta_mc, draws, single=single)


def _bound_stages(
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
    counts, kl, n, gamma, shares = as_floats(counts, kl, n, gamma, shares)
    delta, delta_mc = as_floats(delta, delta_mc)
    stage_shape = _check_counts(counts, takes_values=inequality == "betting")
    _check_per_stage(stage_shape, kl=kl, n=n, gamma=gamma, shares=shares)
    outcome_shape = counts.shape[len(stage_shape) :]
    gamma = first_without_reference(gamma, stage_shape[-1])
    parts = _normalize_shares(shares, stage_shape[-1])
    parts = nan_unless(is_probability(delta, delta_mc)[..., None], parts)
    shape = jnp.broadcast_shapes(stage_shape, kl.shape, n.shape, gamma.shape, parts.shape)

    # A stage without a share may hold anything. One made-up example keeps NaN out of gradients.
    is_skipped = jnp.broadcast_to(parts == 0, shape)
    one_example = jnp.zeros(outcome_shape, counts.dtype).at[..., 0].set(1)
    parts = jnp.where(is_skipped, 0.5, parts)
    stages = _Stages(
        counts=jnp.where(is_skipped.reshape(*shape, *(1,) * one_example.ndim), one_example, counts),
        gamma=jnp.broadcast_to(gamma, shape),
        kl=jnp.where(is_skipped, 0, kl),
        n=jnp.where(is_skipped, 1, n),
        delta=parts * (delta + delta_mc if single else delta)[..., None],
        delta_mc=None if single else parts * delta_mc[..., None],
    )
    if isinstance(inequality, str):
        proven = _BUILT_IN[inequality](stages)
    else:
        proven = _prove_by_function(inequality, stages)

    valid = _has_all_draws(stages, 1 if single else draws) & ~jnp.isnan(parts + stages.kl)
    one = jnp.ones(shape, counts.dtype)
    tails = jnp.where(is_skipped[..., None], jnp.ones(3, counts.dtype), proven.tail_bounds)
    return unroll(
        nan_unless((valid | is_skipped)[..., None], tails),
        gamma,
        known_excess=jnp.where(is_skipped, one, proven.excess),
        known_loss=jnp.where(is_skipped, one, proven.loss),
    )


_bound_stages_by_name = compiled(_bound_stages)


def _check_counts(counts: jax.Array, *, takes_values: bool) -> tuple[int, ...]:
    """The shape (..., T) of the stages that the counts are about."""
    if takes_values and has_values(counts):
        if counts.ndim < 3 or counts.shape[-3] == 0 or counts.shape[-2] != 2:
            raise RpbError(f"counts of values needs shape (..., T, 2, V), not {counts.shape}.")
        return counts.shape[:-2]
    if counts.ndim < 2 or counts.shape[-2] == 0 or counts.shape[-1] != 4:
        raise RpbError(f"counts needs shape (..., T, 4) with T ≥ 1, not {counts.shape}.")
    return counts.shape[:-1]


def _check_per_stage(stage_shape: tuple[int, ...], **values: jax.Array) -> None:
    stages = stage_shape[-1]
    for name, value in values.items():
        # One stage would otherwise broadcast to several, with δ divided for one.
        if value.shape[-1:] not in ((), (1,)):
            require_last_axis(name, value, stages)
        # A column would give each stage's KL to all stages in turn. A column of γ is a grid.
        is_column = stages > 1 and len(stage_shape) == 1 and value.shape == (stages, 1)
        if is_column and name != "gamma":
            raise RpbError(f"{name} needs shape ({stages},), not a column of shape {value.shape}.")


def _normalize_shares(shares: jax.Array, stages: int) -> jax.Array:
    """Each stage's part of δ and δ′. The margin of `complexity` covers its rounding."""
    shares = jnp.broadcast_to(shares, (*shares.shape[:-1], stages))
    total = blocked_sum(shares)[..., None]
    valid = jnp.all(shares >= 0, -1, keepdims=True) & jnp.isfinite(total)
    return nan_unless(valid, divide(shares, total))


def _has_all_draws(stages: _Stages, draws: Numbers | None) -> jax.Array:
    """Whether each stage's counts come from its n examples, with equally many draws for each."""
    rows = stages.counts if has_values(stages.counts) else stages.counts[..., None, :]
    found = count_draws(rows, stages.n[..., None])
    expected = found[..., :1] if draws is None else jnp.asarray(draws)[..., None]
    return jnp.all(found == expected, -1)


def recursive_bound(
    counts: Numbers, *, kl: Numbers, n: Numbers, gamma: Numbers, delta: Numbers, delta_mc: Numbers
) -> jax.Array:
    """The bounds B_1 … B_T on the last axis, which hold together with probability 1 − δ − δ′.

    `counts` has shape (..., T, 4). For each stage it counts the pairs of draws, one from π_t and
    one from π_{t−1} and the same number of fresh pairs for each evaluation example, in which:
    neither errs, only the posterior errs, only the reference errs, both err. `kl` (from π_t to
    π_{t−1}), `n` (examples evaluated) and `gamma` broadcast to (..., T); δ and δ′ to (...).
    π_{t−1} must be independent of the examples that evaluate stage t. Counts whose sum is no
    multiple of their stage's n give NaN.

    B_1 is `sampled_pac_bayes_kl_bound` with δ/T and δ′/T. Later stages apply that bound to three
    events with δ/(3T) and δ′/(3T), then `excess_bound` and `recursion_step`.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 5.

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
