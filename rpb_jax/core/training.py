"""Training a stage: a state, a step, and a loop over it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from rpb_jax.base import compiling
from rpb_jax.base.arrays import is_traced, read_number
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.core import inputs, objectives, sharding
from rpb_jax.core.objectives import Batch, Goal, Info
from rpb_jax.core.sharding import AxisName, Shards
from rpb_jax.posteriors.protocol import Parameterization, Posterior, Variables
from rpb_jax.randomness import keys, noise
from rpb_jax.sampling import Apply

# Called as `objective(key, apply, posterior, prior, batch, goal, kl=kl)`.
Objective = Callable[..., tuple[jax.Array, Info]]


class State(NamedTuple):
    """The state of a stage between steps.

    Attributes:
      variables: What the optimizer moves. `posterior_of` turns them into a distribution.
      optimizer: The optimizer's state.
      steps_done: How many steps the stage has taken.
      goal: The stage's numbers.
    """

    variables: Variables
    optimizer: optax.OptState
    steps_done: jax.Array
    goal: Goal


class StageProgram(NamedTuple):
    """The arguments of `train_stage` that shape its program, and so cannot be traced."""

    optimizer: optax.GradientTransformation
    steps: int
    batch_size: int
    parameterization: str | Parameterization
    objective: Objective


def read_stage_program(program: StageProgram) -> StageProgram:
    """Refuses sizes and an objective that cannot be used. `init` tries the optimizer."""
    if not callable(program.objective):
        raise RpbError(
            "objective must be a function, such as functools.partial(core.objective, "
            f'bound="mcallester"), not {program.objective!r:.80}'
        )
    return program._replace(
        steps=inputs.read_size("steps", program.steps),
        batch_size=inputs.read_size("batch_size", program.batch_size),
    )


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
    prior = inputs.read_prior(prior)
    variables = _get_parameterization(parameterization, prior).start(prior)
    goal = jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), objectives.read_goal(goal))
    jax.eval_shape(functools.partial(try_optimizer, optimizer), variables)
    return State(variables, optimizer.init(variables), jnp.zeros((), jnp.int32), goal)


def try_optimizer(
    optimizer: optax.GradientTransformation, variables: Variables
) -> tuple[Variables, optax.OptState]:
    """The optimizer's update for a made-up gradient. Refuses one that needs more than that."""
    try:
        return _call_optimizer(
            optimizer, variables, optimizer.init(variables), variables, jnp.ones(())
        )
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
    axis_name: AxisName = None,
) -> tuple[State, Info]:
    """One update from one batch, which may be sharded. The keywords are those of `train_stage`.

    It descends on equation (4) of Wu et al., Recursive PAC-Bayes (2024), and returns the new state
    with the step's diagnostics.
    """

    def run(shards: Shards, shared: tuple, batch: Batch) -> tuple[State, Info]:
        """Takes the step on one shard, after gathering the whole batch on it."""
        key, state, prior = shared
        return update_on_shard(
            key,
            objectives.divide_among(shards, apply),
            state,
            prior,
            shards.gather(batch),
            optimizer=optimizer,
            parameterization=parameterization,
            objective=objective,
            shards=shards,
        )

    shared = keys.convert_to_threefry_key(key), state, inputs.read_posterior("prior", prior)
    batch = objectives.read_batch(batch)
    return sharding.run_on_shards(compiling.Runs.LONG, run, shared, batch, axis_name)


def update_on_shard(
    key: jax.Array,
    apply: Apply,
    state: State,
    prior: Posterior,
    batch: Batch,
    *,
    optimizer: optax.GradientTransformation,
    parameterization: str | Parameterization,
    objective: Objective,
    shards: Shards,
) -> tuple[State, Info]:
    """`step`, where every shard has the whole batch and computes the same objective.

    Each has its own copy of the variables, and its gradient is that of all shards' objectives for
    this copy. So the mean of the gradients is the true one, whether or not the objective divides
    its work by `shards.map_rows`.
    """
    mapping = _get_parameterization(parameterization, prior)

    def evaluate(variables: Variables) -> tuple[jax.Array, Info]:
        posterior = mapping.posterior(variables, prior)
        kl = mapping.kl(variables, posterior, prior)
        return objective(key, apply, posterior, prior, batch, state.goal, kl=kl)

    own_copy = sharding.vary(state.variables, set(shards.axes))
    gradient, info = shards.average(jax.grad(evaluate, has_aux=True)(own_copy))
    updates, optimizer_state = _call_optimizer(
        optimizer, gradient, state.optimizer, state.variables, info.objective
    )
    variables = optax.apply_updates(state.variables, updates)
    return State(variables, optimizer_state, state.steps_done + 1, state.goal), info


def posterior_of(
    state: State, prior: Posterior, *, parameterization: str | Parameterization = "relative"
) -> Posterior:
    """The distribution that the state stands for: the next stage's prior."""
    prior = inputs.read_posterior("prior", prior)
    return _get_parameterization(parameterization, prior).posterior(state.variables, prior)


def take_steps(
    key: jax.Array,
    take_step: Callable[[jax.Array, State, Batch], tuple[State, Info]],
    state: State,
    get_batch: Callable[[jax.Array], Batch],
    most: int,
    count: ArrayLike | None = None,
) -> tuple[State, Info]:
    """The one training loop: a step on `get_batch(i)` for each i below `count`, or below `most`.

    A step's noise depends on its number in the stage, so it does not matter into how many calls a
    stage is cut. The diagnostics have shape (most,).
    """

    def turn(index: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        """Takes one step, and writes its diagnostics into row `index`."""
        state, infos = carry
        own_key = noise.fold_in_for_training(key, state.steps_done)
        state, info = take_step(own_key, state, get_batch(index))
        row = jnp.stack([jnp.asarray(number, jnp.float32) for number in info])
        return sharding.vary_alike((state, infos.at[index].set(row)))

    infos = jnp.zeros((most, len(Info._fields)), jnp.float32)
    state, infos = compiling.repeat(turn, sharding.vary_alike((state, infos)), most, count)
    return state, Info(*infos.T)


def train_stage(
    key: jax.Array,
    apply: Apply,
    prior: Posterior,
    x: PyTree,
    y: PyTree,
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
    axis_name: AxisName = None,
) -> tuple[Posterior, Info]:
    """Trains π_t from π_{t−1} on the rows `start:stop`, for a bound on the rows `start:n`.

    **The rows must be shuffled**, as by `shuffle`; `recursion` does that itself. No other row is
    read, so later ones may hold anything, even NaN. All numbers but `steps` and `batch_size` may be
    traced. Traced row numbers that are out of order give a posterior of NaN.

    Source: Wu et al., Recursive PAC-Bayes (2024), equation (4).

    Args:
      key: A JAX key. Every function and stage derives its own, so one key may be passed to all.
      apply: `apply(params, x)`, the model's outputs of shape (rows, ...). It is called on one row
        at a time, under `vmap`.
      prior: π_{t−1}, which must not depend on the rows from `start` on.
      x: All n inputs: an array of shape (n, ...), or a PyTree of such arrays. They may be sharded
        on any mesh, whose devices then share each batch. Only the rounding depends on that.
      y: Their labels, likewise. Labels that are no classes need a surrogate in `objective`.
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
        Your own is called as `objective(key, apply, posterior, prior, batch, goal, kl=kl)`, and
        returns a value and an `Info`.
      axis_name: Inside `shard_map`, the axes along which the rows are divided. With it, the row
        numbers are positions in the whole, and all shards train one posterior together. Without
        it, each shard trains its own.

    Returns:
      π_t, a PyTree like the prior, and the diagnostics of each step, of shape (steps,).
    """
    rows = inputs.read_inputs_and_labels(x, y)
    n = Shards.from_axis_name(axis_name).count * sharding.count_rows(rows)
    program = read_stage_program(
        StageProgram(optimizer, steps, batch_size, parameterization, objective)
    )
    chunk = inputs.read_row_numbers(
        n, start=read_number("start", start), stop=read_number("stop", stop)
    )
    if n_eval is None:
        n_eval = n - chunk[0]
    goal = objectives.read_goal(Goal(n_eval, steps, gamma, kl_weight, delta))
    # A γ that is known to be 0 needs no draws from the reference.
    is_plain = not is_traced(goal.gamma) and bool(np.asarray(goal.gamma) == 0)

    def run(shards: Shards, shared: tuple, rows: PyTree) -> tuple[Posterior, Info]:
        key, prior, chunk, goal = shared
        return train_on_shard(
            shards, key, apply, program, prior, rows, chunk, goal, is_plain=is_plain
        )

    shared = keys.convert_to_threefry_key(key), inputs.read_prior(prior), chunk, goal
    return sharding.run_on_shards(compiling.Runs.LONG, run, shared, rows, axis_name)


def train_on_shard(
    shards: Shards,
    key: jax.Array,
    apply: Apply,
    program: StageProgram,
    prior: Posterior,
    rows: tuple[PyTree, PyTree],
    chunk: jax.Array,
    goal: Goal,
    *,
    is_plain: bool,
) -> tuple[Posterior, Info]:
    """`train_stage` on one shard, for arguments that have been read. `chunk` is start and stop."""
    optimizer, steps, batch_size, parameterization, objective = program
    start, stop = chunk
    reference = jnp.zeros(batch_size, jnp.float32) if is_plain else None

    def get_batch(index: jax.Array) -> Batch:
        numbers = index * batch_size + jnp.arange(batch_size, dtype=np.int32)
        x, y = shards.fetch(rows, start + numbers % (stop - start))
        return Batch(x, y, reference=reference)

    def take_step(key: jax.Array, state: State, batch: Batch) -> tuple[State, Info]:
        """One update of the state, with this stage's model, prior and optimizer."""
        return update_on_shard(
            key,
            objectives.divide_among(shards, apply),
            state,
            prior,
            batch,
            optimizer=optimizer,
            parameterization=parameterization,
            objective=objective,
            shards=shards,
        )

    first = init(prior, goal, optimizer=optimizer, parameterization=parameterization)
    stage_key = keys.derive_labelled_keys(key, keys.KeyLabel.TRAIN, start)
    state, info = take_steps(stage_key, take_step, first, get_batch, steps)
    is_chunk = inputs.are_in_order(chunk, shards.count * sharding.count_rows(rows))
    variables = jax.tree.map(lambda leaf: jnp.where(is_chunk, leaf, jnp.nan), state.variables)
    return _get_parameterization(parameterization, prior).posterior(variables, prior), info


def _call_optimizer(
    optimizer: optax.GradientTransformation,
    gradient: Variables,
    state: optax.OptState,
    variables: Variables,
    value: jax.Array,
) -> tuple[Variables, optax.OptState]:
    """The optimizer's updates and its next state. It also gets the objective's value."""
    # Optax mixes its count of steps with floats, which strict promotion forbids.
    with jax.numpy_dtype_promotion("standard"):
        optimizer = optax.with_extra_args_support(optimizer)
        return optimizer.update(gradient, state, variables, value=value)


def _get_parameterization(
    parameterization: str | Parameterization, prior: Posterior
) -> Parameterization:
    """The parameterization itself, or the one that the prior's family knows by this name."""
    if isinstance(parameterization, Parameterization):
        return parameterization
    if not hasattr(prior, "parameterization"):
        raise RpbError(f"a {type(prior).__name__} has no parameterization(name) to be trained by")
    return prior.parameterization(parameterization)
