"""The Recursive PAC-Bayes bound, from the counts of each stage."""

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
from rpb_jax.bounds._kl_bounds import sampled_bound
from rpb_jax.bounds._rounding import clip_to_unit, round_up


def tail_frequencies(counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The three events' frequencies on the last axis, rounded up, and the number m of draws."""
    require_last_axis("counts", counts, 4)
    neither, posterior_only, _, both = jnp.unstack(counts, axis=-1)
    m = counts.sum(-1)
    hits = jnp.stack([neither + posterior_only + both, posterior_only + both, posterior_only], -1)
    valid = jnp.all((counts >= 0) & (counts == jnp.floor(counts)), -1, keepdims=True)
    return nan_unless(valid, clip_to_unit(round_up(hits / m[..., None]))), m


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


def unroll(tail_bounds: jax.Array, gamma: jax.Array) -> jax.Array:
    """B_1 … B_T from tail bounds of shape (..., T, 3) and γ that broadcasts to (..., T)."""
    # The first stage is a step with γ = 0. Its given γ is unused, but nonsense is still refused.
    is_first = jnp.arange(tail_bounds.shape[-2]) == 0
    gamma = jnp.where(is_first & is_probability(gamma), 0, gamma)
    excess, gamma = jnp.broadcast_arrays(excess_bound(tail_bounds, gamma=gamma), gamma)

    def step(previous: jax.Array, stage: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        bound = recursion_step(stage[0], previous, gamma=stage[1])
        return bound, bound

    stages = jnp.moveaxis(excess, -1, 0), jnp.moveaxis(gamma, -1, 0)
    return jnp.moveaxis(jax.lax.scan(step, jnp.ones_like(excess[..., 0]), stages)[1], 0, -1)


@compiled
def recursive_bound(
    counts: Numbers, *, kl: Numbers, n: Numbers, gamma: Numbers, delta: Numbers, delta_mc: Numbers
) -> jax.Array:
    """The bounds B_1 … B_T on the last axis, which hold together with probability 1 − δ − δ′.

    `counts` has shape (..., T, 4). For each stage it counts the pairs of draws, one from π_t and
    one from π_{t−1} and the same number of fresh pairs for each evaluation example, in which:
    neither errs, only the posterior errs, only the reference errs, both err. `kl` (from π_t to
    π_{t−1}), `n` (examples evaluated) and `gamma` broadcast to (..., T); δ and δ′ to (...).
    π_{t−1} must be independent of the examples that evaluate stage t.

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
    counts, kl, n, gamma, delta, delta_mc = as_floats(counts, kl, n, gamma, delta, delta_mc)
    if counts.ndim < 2 or counts.shape[-2] == 0:
        raise ValueError(f"counts needs shape (..., T, 4) with T ≥ 1, not {counts.shape}.")
    stages = counts.shape[-2]
    for name, value in {"kl": kl, "n": n, "gamma": gamma}.items():
        # One stage would otherwise broadcast to several, with δ divided for one.
        if value.shape[-1:] not in ((), (1,)):
            require_last_axis(name, value, stages)
    frequencies, m = tail_frequencies(counts)
    tail_bounds = sampled_bound(
        frequencies,
        kl[..., None],
        n[..., None],
        m[..., None],
        delta[..., None, None],
        delta_mc[..., None, None],
        events_per_stage(stages, counts)[:, None],
    )
    return unroll(tail_bounds, gamma)
