"""The steps of the Recursive PAC-Bayes bound, and the recursion over them."""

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
from rpb_jax.bounds._rounding import clip_to_unit, round_up


class StageBounds(NamedTuple):
    """The bounds of all stages, on the last axis. They hold together.

    Attributes:
      bound: B_t = E_t + γ·B_{t−1}, above the stage's true error.
      tightest: The lowest bound on that error which the same evidence gives.
      excess_bound: E_t, above L(posterior) − γ·L(reference). It may be negative.
      reference_bound: The bound on the reference's error that B_t builds on.
    """

    bound: jax.Array
    tightest: jax.Array
    excess_bound: jax.Array
    reference_bound: jax.Array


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
    known_loss: jax.Array | float = 1.0,
    known_bound: jax.Array | float = 1.0,
    known_tightest: jax.Array | float = 1.0,
) -> StageBounds:
    """The recursion of every run, stream and toolbox function.

    Args:
      tail_bounds: Shape (..., T, 3), as for `excess_bound`. An event without a share has 1.
      gamma: Broadcasts to (..., T), as do all that follow.
      follows: Whether the stage's reference is the stage before it.
      known_reference: A bound on the reference's error that another inequality paid for.
      known_excess: Likewise on the excess loss at this γ.
      known_loss: Likewise on the stage's error. It lowers `tightest`, and at γ = 0, where the
        excess is that error, E_t and B_t too.
      known_bound: A B_t that holds already, as in a stream, and is kept where it is lower.
      known_tightest: Likewise for `tightest`.
    """
    plain = jnp.where(gamma == 0, known_loss, jnp.ones_like(gamma))
    excess = jnp.minimum(excess_bound(tail_bounds, gamma=gamma), jnp.minimum(known_excess, plain))
    known_bound = jnp.minimum(known_bound, plain)
    known_tightest = jnp.minimum(known_tightest, jnp.asarray(known_loss, excess.dtype))
    columns = excess, gamma, follows, known_reference, known_bound, known_tightest
    arrays = (jnp.broadcast_to(jnp.asarray(x, excess.dtype), excess.shape) for x in columns)
    stages = [jnp.moveaxis(array, -1, 0) for array in arrays]
    tails = jnp.moveaxis(jnp.broadcast_to(tail_bounds, (*excess.shape, 3)), -2, 0)

    def step(previous: jax.Array, stage: tuple[jax.Array, ...]) -> tuple[jax.Array, StageBounds]:
        # `previous` and `carried` stack the value for B_t and the one for `tightest`.
        tails, excess, gamma, follows, reference, bound, tightest = stage
        carried = jnp.minimum(jnp.where(follows > 0, previous, 1), reference)
        stepped = jnp.minimum(recursion_step(excess, carried, gamma=gamma), bound)
        tightest = jnp.minimum(jnp.minimum(stepped[1], tightest), tightest_step(tails, carried[1]))
        result = StageBounds(stepped[0], tightest, excess, carried[0])
        return jnp.stack([result.bound, result.tightest]), result

    # Made from the arguments, so that it varies over the same devices inside `shard_map`.
    start = jnp.stack([jnp.ones_like(excess[..., 0])] * 2)
    results = jax.lax.scan(step, start, (tails, *stages))[1]
    return StageBounds(*(jnp.moveaxis(result, 0, -1) for result in results))


def first_without_reference(gamma: jax.Array, stages: int) -> jax.Array:
    """γ with 0 for the first stage. Its given γ is unused, but nonsense is still refused."""
    return jnp.where((jnp.arange(stages) == 0) & is_probability(gamma), 0, gamma)
