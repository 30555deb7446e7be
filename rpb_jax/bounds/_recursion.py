"""The steps of the Recursive PAC-Bayes bound, and the recursion over them: equation (3)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    is_probability,
    jit_with_floats,
    nan_unless,
    require_last_axis,
)
from rpb_jax.bounds._rounding import clip_to_unit, round_up

# The excess loss has four values, and so three events; see `excess_bound`.
EXCESS_EVENTS = 3


class StageBounds(NamedTuple):
    """The bounds of all stages, on the last axis. They hold together.

    Attributes:
      bound: B_t = E_t + γ·B_{t−1} of the paper's equation (3), above the stage's true error.
      tightest: The lowest bound on that error which the same evidence gives.
      excess_bound: E_t, above L(posterior) − γ·L(reference). It may be negative.
      reference_bound: The bound on the reference's error that B_t builds on.
    """

    bound: jax.Array
    tightest: jax.Array
    excess_bound: jax.Array
    reference_bound: jax.Array


class _StageInputs(NamedTuple):
    """What one step of the recursion reads: a stage's E_t, and its part of each argument.

    `follows` is a float here, 1 or 0.
    """

    tail_bounds: jax.Array
    excess: jax.Array
    gamma: jax.Array
    follows: jax.Array
    known_reference: jax.Array
    known_bound: jax.Array
    known_tightest: jax.Array


@jit_with_floats
def excess_bound(tail_bounds: Numbers, *, gamma: Numbers) -> jax.Array:
    """E = −γ + γ·U₁ + (1−γ)·U₂ + γ·U₃, a bound on L(posterior) − γ·L(reference), possibly below 0.

    The three events do not depend on γ, so the bound holds for all γ at once.

    Source: Wu et al., Recursive PAC-Bayes (2024). It is the E_t of Theorem 5, which bounds the
    first term of equation (2). But for the constant −γ it is also the form of the training
    objective, equation (4).

    Args:
      tail_bounds: Shape (..., 3). Upper bounds on the probabilities of three events: U₁, anything
        but "only the reference errs"; U₂, the posterior errs; U₃, only the posterior errs.
      gamma: γ in [0, 1].

    >>> print(f"{excess_bound([0.95, 0.12, 0.05], gamma=0.5):.4f}")
    0.0600
    """
    tail_bounds, gamma = as_floats(tail_bounds, gamma)
    require_last_axis("tail_bounds", tail_bounds, EXCESS_EVENTS)
    u1, u2, u3 = jnp.unstack(tail_bounds, axis=-1)
    excess = gamma * (u1 + u3 - 1) + (1 - gamma) * u2
    excess = round_up(excess, scale=gamma * (u1 + u3 + 1) + u2)
    return nan_unless(is_probability(u1, u2, u3, gamma), jnp.minimum(excess, 1))


@jit_with_floats
def recursion_step(excess: Numbers, previous: Numbers, *, gamma: Numbers) -> jax.Array:
    """B_t = E_t + γ·B_{t−1}, clipped to [0, 1]. It holds wherever both given bounds do.

    Source: Wu et al., Recursive PAC-Bayes (2024), equation (3) in Theorem 5.

    Args:
      excess: E_t ≥ −γ, a bound on L(posterior) − γ·L(reference) for this γ.
      previous: B_{t−1} ≥ 0, a bound on L(reference).
      gamma: γ in [0, 1].

    >>> print(f"{recursion_step(0.06, 0.3, gamma=0.5):.4f}")
    0.2100
    """
    excess, previous, gamma = as_floats(excess, previous, gamma)
    carried = gamma * clip_to_unit(previous)
    bound = clip_to_unit(round_up(excess + carried, scale=jnp.abs(excess) + carried))
    valid = is_probability(gamma) & (previous >= 0) & (excess >= -gamma)
    return nan_unless(valid, bound)


@jit_with_floats
def tightest_step(tail_bounds: Numbers, previous: Numbers) -> jax.Array:
    """The paper's equation (3) at its best γ: min(U₂, U₁ + U₃ − 1 + B_{t−1}), clipped to [0, 1].

    The step holds for all γ at once and is linear in γ, so choosing the better of γ = 0 and γ = 1
    after seeing the data costs nothing. This goes beyond the paper, which fixes γ beforehand.

    Args:
      tail_bounds: Shape (..., 3). U₁, U₂ and U₃, as for `excess_bound`.
      previous: B_{t−1} ≥ 0, a bound on L(reference).

    >>> print(f"{tightest_step([0.95, 0.12, 0.05], 0.3):.4f}")
    0.1200
    """
    tail_bounds, previous = as_floats(tail_bounds, previous)
    require_last_axis("tail_bounds", tail_bounds, EXCESS_EVENTS)
    u1, u2, u3 = jnp.unstack(tail_bounds, axis=-1)
    total = u1 + u3 + clip_to_unit(previous)
    at_gamma_one = round_up(total - 1, scale=total + 1)
    bound = clip_to_unit(jnp.minimum(u2, at_gamma_one))
    return nan_unless(is_probability(u1, u2, u3) & (previous >= 0), bound)


def count_parts_of_delta(stages: int, like: jax.Array) -> jax.Array:
    """For each of T stages, what Theorem 5 divides δ by for one event: T at first, then 3T.

    The result has the type of `like`.
    """
    later_stages = [EXCESS_EVENTS * stages] * (stages - 1)
    return jnp.asarray([stages, *later_stages], like.dtype)


def unroll_recursion(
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
    """Applies equation (3) stage by stage. Every run, stream and toolbox function comes here.

    The `known_` arguments are bounds that other inequalities have paid for. Each is used where it
    is lower than what the tail bounds give, so the default of 1 changes nothing.

    Args:
      tail_bounds: Shape (..., T, 3), as for `excess_bound`. An event without a share has 1.
      gamma: Broadcasts to (..., T), as do all that follow.
      follows: Whether the stage's reference is the stage before it, whose bounds then carry over.
      known_reference: A bound on the reference's error.
      known_excess: A bound on the excess loss at this γ.
      known_loss: A bound on the stage's error. It lowers `tightest`, and at γ = 0, where the
        excess is that error, E_t and B_t too.
      known_bound: A B_t that holds already, as in a stream.
      known_tightest: Likewise for `tightest`.
    """
    loss_if_gamma_is_zero = jnp.where(gamma == 0, known_loss, jnp.ones_like(gamma))
    excess = excess_bound(tail_bounds, gamma=gamma)
    excess = jnp.minimum(excess, jnp.minimum(known_excess, loss_if_gamma_is_zero))
    known_bound = jnp.minimum(known_bound, loss_if_gamma_is_zero)
    known_tightest = jnp.minimum(known_tightest, jnp.asarray(known_loss, excess.dtype))

    def put_stages_first(value: jax.Array | float) -> jax.Array:
        for_all_stages = jnp.broadcast_to(jnp.asarray(value, excess.dtype), excess.shape)
        return jnp.moveaxis(for_all_stages, -1, 0)

    tail_bounds = jnp.broadcast_to(tail_bounds, (*excess.shape, EXCESS_EVENTS))
    stages = _StageInputs(
        tail_bounds=jnp.moveaxis(tail_bounds, -2, 0),
        excess=put_stages_first(excess),
        gamma=put_stages_first(gamma),
        follows=put_stages_first(follows),
        known_reference=put_stages_first(known_reference),
        known_bound=put_stages_first(known_bound),
        known_tightest=put_stages_first(known_tightest),
    )
    # Made from the arguments, so that it varies over the same devices inside `shard_map`.
    no_bound = jnp.ones_like(excess[..., 0])
    _, results = jax.lax.scan(_bound_next_stage, jnp.stack([no_bound, no_bound]), stages)
    return StageBounds(*(jnp.moveaxis(result, 0, -1) for result in results))


def _bound_next_stage(previous: jax.Array, stage: _StageInputs) -> tuple[jax.Array, StageBounds]:
    """One step of the recursion, for `jax.lax.scan`.

    Two recursions run side by side, stacked on the first axis: row 0 builds on the bounds B_t, and
    row 1 on the tightest bounds. `previous` has both for the stage before, and the first result has
    both for this stage. The second result is all of this stage's bounds.
    """
    carried_over = jnp.where(stage.follows > 0, previous, 1)
    references = jnp.minimum(carried_over, stage.known_reference)
    at_given_gamma = recursion_step(stage.excess, references, gamma=stage.gamma)
    at_given_gamma = jnp.minimum(at_given_gamma, stage.known_bound)
    tightest = jnp.minimum(at_given_gamma[1], stage.known_tightest)
    tightest = jnp.minimum(tightest, tightest_step(stage.tail_bounds, references[1]))
    result = StageBounds(
        bound=at_given_gamma[0],
        tightest=tightest,
        excess_bound=stage.excess,
        reference_bound=references[0],
    )
    return jnp.stack([result.bound, result.tightest]), result


def zero_first_gamma(gamma: jax.Array, stages: int) -> jax.Array:
    """γ for each stage, with 0 for the first, which has no reference.

    A first γ outside [0, 1] is kept, so that it still gives NaN.
    """
    is_first = jnp.arange(stages) == 0
    return jnp.where(is_first & is_probability(gamma), 0, gamma)
