"""Training a stage: a state, a step, and a loop over it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError
from rpb_jax.core import objectives, rows
from rpb_jax.core.objectives import Batch, Goal, Info
from rpb_jax.posteriors.protocol import Parameterization, Posterior, Variables
from rpb_jax.randomness import keys, noise
from rpb_jax.sampling import Apply

# Called as `objective(key, apply, posterior, prior, batch, goal, kl=kl)`.
Objective = Callable[..., tuple[jax.Array, Info]]


class State(NamedTuple):
    """The state of a stage between steps."""

    variables: Variables
    optimizer: optax.OptState
    steps_done: jax.Array
    goal: Goal


def init(
    prior: Posterior,
    goal: Goal,
    *,
    optimizer: optax.GradientTransformation,
    parameterization: str | Parameterization = "relative",
) -> State:
    """Starts a stage at its prior, with a fresh optimizer.

    Args:
      prior: π_{t−1}, of any family that can be trained.
      goal: The stage's numbers.
      optimizer: An optax optimizer that needs only gradients and the objective's value.
      parameterization: The variables that it moves. For a Gaussian, "relative" counts in units of
        the prior's σ, so that one learning rate suits every σ₀; "softplus" is the paper's.
    """
    variables = _named(parameterization, prior).start(prior)
    goal = jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), goal)
    jax.eval_shape(functools.partial(first_update, optimizer), variables)
    return State(variables, optimizer.init(variables), jnp.zeros((), jnp.int32), goal)


def first_update(optimizer: optax.GradientTransformation, variables: Variables) -> Any:
    """The optimizer's update for a made-up gradient. Refuses one that needs more than that."""
    try:
        update = optax.with_extra_args_support(optimizer).update
        return update(variables, optimizer.init(variables), variables, value=jnp.ones(()))
    except (AttributeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise RpbError(
            "the optimizer cannot be used: it gets gradients, `value` and parameters like "
            "{'mean': ..., 'std': ...} alone, which is too little for L-BFGS, lookahead or SAM "
            f"({cause})"
        ) from error


def step(
    key: jax.Array,
    apply: Apply,
    state: State,
    prior: Posterior,
    batch: Batch,
    *,
    optimizer: optax.GradientTransformation,
    parameterization: str | Parameterization = "relative",
    objective: Objective = objectives.objective,
) -> tuple[State, Info]:
    """One update from one batch. The keywords are those of `init` and `train_stage`."""
    free = _named(parameterization, prior)

    def value(variables: Variables) -> tuple[jax.Array, Info]:
        posterior = free.posterior(variables, prior)
        kl = free.kl(variables, posterior, prior)
        return objective(key, apply, posterior, prior, batch, state.goal, kl=kl)

    gradient, info = jax.grad(value, has_aux=True)(state.variables)
    updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
        gradient, state.optimizer, state.variables, value=info.objective
    )
    variables = optax.apply_updates(state.variables, updates)
    return State(variables, optimizer_state, state.steps_done + 1, state.goal), info


def posterior_of(
    state: State, prior: Posterior, *, parameterization: str | Parameterization = "relative"
) -> Posterior:
    """The distribution that the state stands for: the next stage's prior."""
    return _named(parameterization, prior).posterior(state.variables, prior)


def take_steps(
    key: jax.Array,
    take_step: Callable[[jax.Array, State, Batch], tuple[State, Info]],
    state: State,
    batch_at: Callable[[jax.Array], Batch],
    most: int,
    count: ArrayLike | None = None,
) -> tuple[State, Info]:
    """The one training loop: a step on `batch_at(i)` for each i below `count`, or below `most`.

    A step's noise depends on its number in the stage, so it does not matter into how many calls a
    stage is cut. The diagnostics have shape (most,).
    """

    def turn(index: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, infos = carry
        own_key = noise.training_fold_in(key, state.steps_done)
        state, info = take_step(own_key, state, batch_at(index))
        return state, infos.at[index].set(jnp.array(info, jnp.float32))

    infos = jnp.zeros((most, len(Info._fields)), jnp.float32)
    state, infos = compiling.repeat(turn, (state, infos), most, count)
    return state, Info(*infos.T)


def train_stage(
    key: jax.Array,
    apply: Apply,
    prior: Posterior,
    x: ArrayLike,
    y: ArrayLike,
    *,
    start: ArrayLike,
    stop: ArrayLike,
    optimizer: optax.GradientTransformation,
    steps: int,
    batch_size: int = 256,
    n_eval: ArrayLike | None = None,
    gamma: ArrayLike = 0.0,
    delta: ArrayLike = 0.025,
    kl_weight: ArrayLike = 1.0,
    parameterization: str | Parameterization = "relative",
    objective: Objective = objectives.objective,
) -> tuple[Posterior, Info]:
    """Trains π_t from π_{t−1} on the rows `start:stop`, for a bound on the rows `start:n`.

    **The rows must be shuffled**, in an order that is random given the data; `recursion` does that
    itself. No other row is read, so later ones may hold anything, even NaN. All but `steps` and
    `batch_size` may be traced. Traced row numbers that are out of order give a posterior of NaN.

    Args:
      key: A JAX key. Every function and stage derives its own, so one key may be passed to all.
      apply: `apply(params, x)`, the model's outputs of shape (rows, classes). It is called on one
        row at a time, under `vmap`.
      prior: π_{t−1}, which must not depend on the rows from `start` on.
      x: All n inputs, of shape (n, ...).
      y: Their labels, of shape (n,) for classes. Other labels need a surrogate in `objective`.
      start: The first row of the stage's chunk S_t.
      stop: The first row after it.
      optimizer: An optax optimizer, as for `init`.
      steps: The number of its steps.
      batch_size: The rows of each. Batches go round and round the chunk.
      n_eval: n_t, the number of rows that will evaluate the stage. By default it is `n - start`;
        give it if `x` and `y` hold only a part of the sample.
      gamma: Trains on the excess over γ times the prior's loss. 0 trains on the plain loss.
      delta: The δ in the objective's confidence term.
      kl_weight: A factor on the KL in the objective.
      parameterization: See `init`.
      objective: `core.objective`, or a `functools.partial` of it with another surrogate or bound.

    Returns:
      π_t, a PyTree like the prior, and the diagnostics of each step, of shape (steps,).
    """
    x, y = rows.checked(x, y)
    rows.check_sizes(steps=steps, batch_size=batch_size)
    is_chunk = rows.in_order(len(y), start=start, stop=stop)
    first, size = jnp.asarray(start, np.int32), jnp.asarray(stop - start, np.int32)  # type: ignore[operator]
    # A γ that is known to be 0 needs no draws from the reference.
    is_plain = not isinstance(gamma, jax.core.Tracer) and gamma == 0
    reference = jnp.zeros(batch_size, jnp.float32) if is_plain else None

    def batch_at(index: jax.Array) -> Batch:
        at = first + (index * batch_size + jnp.arange(batch_size, dtype=np.int32)) % size
        return Batch(x[at], y[at], reference=reference)

    settings: dict[str, Any] = {"optimizer": optimizer, "parameterization": parameterization}

    def take_step(key: jax.Array, state: State, batch: Batch) -> tuple[State, Info]:
        return step(key, apply, state, prior, batch, objective=objective, **settings)

    if n_eval is None:
        n_eval = len(y) - first
    state, info = take_steps(
        keys.labelled(key, keys.Label.TRAIN, first),
        take_step,
        init(prior, Goal(n_eval, steps, gamma, kl_weight, delta), **settings),  # type: ignore[arg-type]
        batch_at,
        steps,
    )
    variables = jax.tree.map(lambda leaf: jnp.where(is_chunk, leaf, jnp.nan), state.variables)
    state = state._replace(variables=variables)
    return posterior_of(state, prior, parameterization=parameterization), info


def _named(parameterization: str | Parameterization, prior: Any) -> Parameterization:
    if isinstance(parameterization, str):
        return prior.parameterization(parameterization)
    return parameterization
