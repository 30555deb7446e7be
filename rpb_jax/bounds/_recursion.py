"""The Recursive PAC-Bayes bound, from the counts of each stage."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    compiled,
    is_probability,
    nan_unless,
    require_last_axis,
)
from rpb_jax.bounds._kl_bounds import split_kl_kernel
from rpb_jax.bounds._rounding import clip_to_unit, round_up, spacing


class Unrolled(NamedTuple):
    """For each stage: B_t, the lowest bound, E_t, and the reference's bound that B_t builds on."""

    bound: jax.Array
    tightest: jax.Array
    excess_bound: jax.Array
    reference_bound: jax.Array


def tail_frequencies(counts: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The three events' frequencies on the last axis, rounded up, and the number m of draws.

    They are NaN unless the counts can come from n examples with the same number of draws each.
    """
    require_last_axis("counts", counts, 4)
    neither, posterior_only, _, both = jnp.unstack(counts, axis=-1)
    m = counts.sum(-1)
    hits = jnp.stack([neither + posterior_only + both, posterior_only + both, posterior_only], -1)
    valid = jnp.all((counts >= 0) & (counts == jnp.floor(counts)), -1)
    # Counts beyond the floats' whole numbers were rounded, so their sum may be slightly off.
    rounding = jnp.where(m * spacing(m) < 2, 0, 4 * spacing(m) * m)
    # Any other total has lost rows, as when a sum of batches hides the −1 of an invalid loss.
    valid &= jnp.abs(m - n * jnp.round(m / n)) <= rounding
    return nan_unless(valid[..., None], clip_to_unit(round_up(hits / m[..., None]))), m


@compiled
def excess_bound(tail_bounds: Numbers, *, gamma: Numbers) -> jax.Array:
    """E = −γ + γ·U₁ + (1−γ)·U₂ + γ·U₃, a bound on L(posterior) − γ·L(reference), possibly below 0.

    The last axis holds upper bounds on the probabilities of three events: U₁, anything but "only
    the reference errs"; U₂, the posterior errs; U₃, only the posterior errs. The events do not
    depend on γ, so the bound holds for all γ in [0, 1] at once.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 5.

    >>> print(f"{excess_bound([0.95, 0.12, 0.05], gamma=0.5):.4f}")
    0.0600
    """
    tail_bounds, gamma = as_floats(tail_bounds, gamma)
    require_last_axis("tail_bounds", tail_bounds, 3)
    first, second, third = jnp.unstack(tail_bounds, axis=-1)
    excess = gamma * (first + third - 1) + (1 - gamma) * second
    excess = round_up(excess, gamma * (first + third + 1) + second)
    return nan_unless(is_probability(first, second, third, gamma), jnp.minimum(excess, 1))


@compiled
def recursion_step(excess: Numbers, previous: Numbers, *, gamma: Numbers) -> jax.Array:
    """B_t = E_t + γ·B_{t−1}, clipped to [0, 1].

    `excess` ≥ −γ bounds L(posterior) − γ·L(reference) for this γ in [0, 1], and `previous` ≥ 0
    bounds L(reference). The result holds wherever both do.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 5.

    >>> print(f"{recursion_step(0.06, 0.3, gamma=0.5):.4f}")
    0.2100
    """
    excess, previous, gamma = as_floats(excess, previous, gamma)
    carried = gamma * clip_to_unit(previous)
    bound = clip_to_unit(round_up(excess + carried, jnp.abs(excess) + carried))
    return nan_unless(is_probability(gamma) & (previous >= 0) & (excess >= -gamma), bound)


@compiled
def tightest_step(tail_bounds: Numbers, previous: Numbers) -> jax.Array:
    """The step at its best γ: min(U₂, U₁ + U₃ − 1 + B_{t−1}), clipped to [0, 1].

    The arguments are those of `excess_bound` and `recursion_step`. The step holds for all γ at
    once and is linear in γ, so choosing the better end after seeing the data costs nothing. This
    goes beyond Wu et al., who fix γ beforehand.

    >>> print(f"{tightest_step([0.95, 0.12, 0.05], 0.3):.4f}")
    0.1200
    """
    tail_bounds, previous = as_floats(tail_bounds, previous)
    require_last_axis("tail_bounds", tail_bounds, 3)
    first, second, third = jnp.unstack(tail_bounds, axis=-1)
    total = first + third + clip_to_unit(previous)
    bound = clip_to_unit(jnp.minimum(second, round_up(total - 1, total + 1)))
    return nan_unless(is_probability(first, second, third) & (previous >= 0), bound)


def events_per_stage(stages: int, like: jax.Array) -> jax.Array:
    """Into how many parts each stage's events divide δ: T at the first stage, 3T afterwards."""
    return jnp.asarray([stages] + [3 * stages] * (stages - 1), like.dtype)


def unroll(
    tail_bounds: jax.Array,
    gamma: jax.Array,
    *,
    follows: jax.Array | bool = True,
    known_reference: jax.Array | float = 1.0,
    known_excess: jax.Array | float = 1.0,
    known_bound: jax.Array | float = 1.0,
    known_tightest: jax.Array | float = 1.0,
) -> Unrolled:
    """The recursion of every run, stream and toolbox function.

    Args:
      tail_bounds: Shape (..., T, 3), as for `excess_bound`. An event without a share has 1.
      gamma: Broadcasts to (..., T), as do all that follow.
      follows: Whether the stage's reference is the stage before it.
      known_reference: A bound on the reference's error that another inequality paid for.
      known_excess: Likewise on the excess loss at this γ.
      known_bound: Likewise on the stage's error, to replace B_t where it is lower.
      known_tightest: Likewise, but it lowers only `tightest`.
    """
    excess = jnp.minimum(excess_bound(tail_bounds, gamma=gamma), known_excess)
    columns = excess, gamma, follows, known_reference, known_bound, known_tightest
    arrays = (jnp.broadcast_to(jnp.asarray(x, excess.dtype), excess.shape) for x in columns)
    stages = [jnp.moveaxis(array, -1, 0) for array in arrays]
    tails = jnp.moveaxis(jnp.broadcast_to(tail_bounds, (*excess.shape, 3)), -2, 0)

    def step(previous: jax.Array, stage: tuple[jax.Array, ...]) -> tuple[jax.Array, Unrolled]:
        # `previous` and `carried` stack the value for B_t and the one for `tightest`.
        tails, excess, gamma, follows, reference, bound, tightest = stage
        carried = jnp.minimum(jnp.where(follows > 0, previous, 1), reference)
        stepped = jnp.minimum(recursion_step(excess, carried, gamma=gamma), bound)
        tightest = jnp.minimum(jnp.minimum(stepped[1], tightest), tightest_step(tails, carried[1]))
        return jnp.stack([stepped[0], tightest]), Unrolled(stepped[0], tightest, excess, carried[0])

    start = jnp.ones((2, *excess.shape[:-1]), excess.dtype)
    results = jax.lax.scan(step, start, (tails, *stages))[1]
    return Unrolled(*(jnp.moveaxis(result, 0, -1) for result in results))


def first_without_reference(gamma: jax.Array, stages: int) -> jax.Array:
    """γ with 0 for the first stage. Its given γ is unused, but nonsense is still refused."""
    return jnp.where((jnp.arange(stages) == 0) & is_probability(gamma), 0, gamma)


@compiled
def theorem_5(*arguments: Numbers) -> Unrolled:
    """`recursive_bound` and `tightest_bound` at once, from the arguments of the first in order."""
    counts, kl, n, gamma, delta, delta_mc = as_floats(*arguments)
    if counts.ndim < 2 or counts.shape[-2] == 0:
        raise ValueError(f"counts needs shape (..., T, 4) with T ≥ 1, not {counts.shape}.")
    stages = counts.shape[-2]
    for name, value in {"kl": kl, "n": n, "gamma": gamma}.items():
        # One stage would otherwise broadcast to several, with δ divided for one.
        if value.shape[-1:] not in ((), (1,)):
            require_last_axis(name, value, stages)
    frequencies, m = tail_frequencies(counts, n)
    tail_bounds = split_kl_kernel(
        frequencies,
        kl[..., None],
        n[..., None],
        m[..., None],
        delta[..., None, None],
        delta_mc[..., None, None],
        events_per_stage(stages, counts)[:, None],
    )
    return unroll(tail_bounds, first_without_reference(gamma, stages))


@compiled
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
    return theorem_5(counts, kl, n, gamma, delta, delta_mc).bound


@compiled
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
    return theorem_5(counts, kl, n, 0.0, delta, delta_mc).tightest
