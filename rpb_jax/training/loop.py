"""Drives the core's loop through a stage in pieces, for checkpoints, progress and large data."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.backend import fixed_layers
from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.processes import identical_programs
from rpb_jax.backend.scoring import Scorer, bytes_per_example
from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import per_structure
from rpb_jax.core import Batch, Goal, Info, State, surrogates
from rpb_jax.core.training import take_steps
from rpb_jax.networks.pinning import pin
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.randomness import keys
from rpb_jax.sampling import Outputs
from rpb_jax.training import batch_statistics
from rpb_jax.training.learner import StageLog
from rpb_jax.training.step import RecipeStep

# A stage's diagnostics are averaged over this many equal stretches of it.
WINDOWS = 40
# The most steps of a call. An accelerator always takes as many, so a large network gets fewer.
_STEPS_ON_CPU, _SMALL_STEPS_ON_ACCELERATORS, _LARGE_STEPS_ON_ACCELERATORS = 256, 128, 32
_SECONDS_PER_CALL = 5.0
_FIRST_PACE, _PACE_OF_SEVERAL_PROCESSES = 4, 32
_PIECE_BYTES = 32 * 2**20
# Below these bytes of weights, and of one example's activations, a better compiled step would not
# win back the time that compiling it takes.
_SMALL_WEIGHTS, _SMALL_ACTIVATIONS = 2**20, 2**16
# A vmapped call of this size has long filled any accelerator.
_MOST_BYTES_SIDE_BY_SIDE = 2**31
# The reference is fixed, so its losses are drawn ahead; the passes take turns with them.
_REFERENCE_DRAWS = 4
NAN_ADVICE = (
    "A model that gives NaN from the start may have inputs that it cannot take, as an embedding "
    "cannot take a token past its vocabulary."
)


class DivergedError(RpbError):
    """Training left the range of finite numbers."""

    def __init__(self, where: str) -> None:
        super().__init__(f"training diverged {where}: lower the learning rate. {NAN_ADVICE}")


class Checkpoint(NamedTuple):
    """All that a stage needs to go on. `sums` has a row for each window: `Info`, then steps."""

    state: State
    sums: np.ndarray


def run_steps(
    state: State,
    key_words: jax.Array,
    step: RecipeStep,
    prior: Posterior,
    pool: tuple[jax.Array, jax.Array],
    schedule: tuple[jax.Array, jax.Array, jax.Array],
    steps: jax.Array,
) -> tuple[State, Info]:
    """Takes the first `steps` batches of the schedule: their rows, weights and reference losses."""

    def batch_at(index: jax.Array) -> Batch:
        rows, weight, reference = (array[index] for array in schedule)
        return Batch(pool[0][rows], pool[1][rows], weight, reference)

    results = take_steps(
        keys.key_of(key_words),
        lambda key, state, batch: step.step(key, state, prior, batch),
        state,
        batch_at,
        len(schedule[0]),
        steps,
    )
    return step.devices.everywhere(results)


class Batches:
    """Which examples each step sees: whole passes over `positions`, each in a new order.

    A batch has `width` slots, and those that it does not fill are padding of weight 0. It is a
    function of the key and the step's number alone.
    """

    def __init__(self, key: jax.Array, positions: Any, batch_size: int, width: int) -> None:
        self._entropy = np.asarray(jax.random.key_data(key)).tolist()
        self._positions, self._batch_size, self._width = np.asarray(positions), batch_size, width
        self.per_epoch = -(-len(positions) // batch_size)
        self._order = functools.lru_cache(maxsize=1)(self._shuffled)

    def at(self, steps: range, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions and weights of `steps`, in arrays of shape (length, width)."""
        # Padding points at the stage's own data, so that no later example is even read.
        positions = np.full((length, self._width), self._positions[0], np.int32)
        weights = np.zeros((length, self._width), np.float32)
        for row, step in enumerate(steps):
            epoch, index = divmod(step, self.per_epoch)
            batch = self._order(epoch)[index * self._batch_size : (index + 1) * self._batch_size]
            positions[row, : len(batch)] = batch
            weights[row, : len(batch)] = 1
        return positions, weights

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([*self._entropy, epoch]).permutation(self._positions)


class Descent:
    """A stage's training under way: its state on the devices, and the arguments of its next call.

    Args:
      key: The stage's key.
      step: The step.
      prior: Where training starts, and what the KL is measured from.
      examples: The data.
      positions: Those to train on; no others are read. With a reference it is a range.
      goal: The stage's numbers.
      reference: What the excess loss compares with, if `goal.gamma` is not 0.
      log: Takes progress and checkpoints, and may have one to go on from.
    """

    @identical_programs()
    def __init__(
        self,
        key: jax.Array,
        step: RecipeStep,
        prior: Posterior,
        examples: DeviceExamples,
        positions: Any,
        goal: Goal,
        reference: Posterior | None = None,
        log: StageLog | None = None,
    ) -> None:
        devices, batch_size = step.devices, step.recipe.batch_size
        order_key, noise_key, reference_key = (
            keys.fold_in(keys.threefry_key(key), i) for i in range(3)
        )
        self.total = int(np.asarray(goal.steps))
        self._positions = positions
        self._log = log or StageLog()
        self._batches = Batches(order_key, positions, batch_size, devices.round_up(batch_size))
        self._references = None
        if reference is not None:
            draws = range(min(_REFERENCE_DRAWS, -(-self.total // self._batches.per_epoch)))
            self._references = Scorer(step.network, devices).scores_of_draws(
                reference_key, reference, examples, positions, _SurrogateLoss(step.surrogate), draws
            )
        step, self._examples = _without_fixed_layers(step, examples)

        weights = sum(leaf.nbytes for leaf in jax.tree.leaves(step.network.mean))
        activations = bytes_per_example(step.on_batches, devices.platform, True)
        self.is_small = weights < _SMALL_WEIGHTS and activations < _SMALL_ACTIVATIONS
        self.activation_bytes = batch_size * activations
        self.length = _STEPS_ON_CPU
        if devices.platform != "cpu":
            is_small = self.is_small
            self.length = _SMALL_STEPS_ON_ACCELERATORS if is_small else _LARGE_STEPS_ON_ACCELERATORS
        if not self._examples.resident:
            fitting = _PIECE_BYTES // (self._examples.row_bytes * batch_size)
            self.length = min(self.length, max(1, fitting))

        self.step = devices.replicate(step)
        self._key_words, self._prior = devices.replicate((jax.random.key_data(noise_key), prior))
        start = jax.device_get(_init(self.step, self._prior, goal))
        sums = np.zeros((WINDOWS, len(Info._fields) + 1), np.float32)
        state, sums = self._log.restore(Checkpoint(start, sums))
        self.done, self._sums = int(state.steps_done), np.array(sums)
        self.state = devices.replicate(state)

    def inputs(self, steps: range) -> tuple:
        """The arguments of `run_steps` between the state and the number of steps."""
        at, weights = self._batches.at(steps, self.length)
        references = np.zeros_like(weights)
        if self._references is not None:
            epochs = (steps.start + np.arange(self.length)) // self._batches.per_epoch
            turns = epochs[:, None] % len(self._references)
            references = self._references[turns, at - self._positions.start]
        pool, rows = self._examples.pool(at)
        return self._key_words, self.step, self._prior, pool, (rows, weights, references)

    def record(self, steps: range, state: State, info: Info) -> None:
        """Takes the results of a call, offers a checkpoint and reports."""
        self.state, self.done = state, steps.stop
        rows = np.stack([*jax.device_get(info), np.ones(self.length, np.float32)], 1)[: len(steps)]
        if not np.isfinite(rows).all():
            raise DivergedError(f"within {steps.stop} steps")
        np.add.at(self._sums, np.array(steps) * WINDOWS // self.total, rows)
        self._log.checkpoint(Checkpoint(state, self._sums))
        self._log.report(self.done / self.total, self._curves())

    def posterior(self) -> Posterior:
        """The result, on the host."""
        posterior = jax.device_get(_posterior(self.step, self.state, self._prior))
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(posterior)):
            raise DivergedError("in its last steps")
        self._log.report(1.0, self._curves())
        if not self.step.normalizes_batches:
            return posterior
        network, examples = self.step.network, self._examples
        mean = batch_statistics.absorbed(network, posterior.mean, examples, self._positions)
        return Gaussian.around(mean, 0)

    def _curves(self) -> list[dict[str, float]]:
        """The mean diagnostics of each window, with the step at which it ends."""
        sums = self._sums[self._sums[:, -1] > 0].astype(np.float64)
        ends, means = np.cumsum(sums[:, -1]), sums[:, :-1] / sums[:, -1:]
        return [
            {"step": int(end), **dict(zip(Info._fields, row, strict=True))}
            for end, row in zip(ends, means.tolist(), strict=True)
        ]


@identical_programs()
def finish(descents: Sequence[Descent]) -> list[Posterior]:
    """Their posteriors. Those with the same program take their steps together, under `vmap`.

    Raises:
      DivergedError: One of them left the range of finite numbers.
    """
    for group in _alike(list(descents)):
        _take_steps(group)
    return [descent.posterior() for descent in descents]


def finish_each(descents: Iterator[Descent]) -> Iterator[Posterior]:
    """`finish` for descents of one network that keep no log, without `vmap`, in their order.

    The steps of a small network keep one core busy, so there each descent gets a thread.
    """
    first = next(descents)
    groups = ([descent] for descent in itertools.chain([first], descents))
    on_one_cpu = first.step.devices.platform == "cpu" and jax.device_count() == 1
    # A user's own model may not bear a second thread.
    if not (on_one_cpu and first.is_small and first.step.network.is_built_in):
        yield from itertools.chain.from_iterable(map(finish, groups))
        return
    first.inputs(range(0))  # Encodes the examples, which the threads share.
    with futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        yield from itertools.chain.from_iterable(threads.map(finish, groups))


def _take_steps(stages: list[Descent]) -> None:
    """Takes the remaining steps of stages that are alike."""
    first = stages[0]

    def prepared(start: int, pace: int) -> tuple[range, list[tuple]]:
        steps = range(start, min(start + pace, start + first.length, first.total))
        return steps, [stage.inputs(steps) for stage in stages if steps]

    pace = _next_pace(first, _FIRST_PACE, _SECONDS_PER_CALL)
    steps, inputs = prepared(first.done, pace)
    while steps:
        started, taken, count = time.monotonic(), steps, np.int32(len(steps))
        calls = [(stage.state, *own) for stage, own in zip(stages, inputs, strict=True)]
        if len(calls) == 1:
            results = [(_small_steps if first.is_small else _large_steps)(*calls[0], count)]
        else:
            leaves = list(map(jax.tree.leaves, calls))
            results = _vmapped(jax.tree.structure(calls[0]), leaves, count)
        # The host prepares the next call while the devices work.
        steps, inputs = prepared(taken.stop, pace)
        # After SIGTERM a checkpoint raises, and the others must still be made.
        with contextlib.ExitStack() as each:
            for stage, result in zip(stages, results, strict=True):
                each.callback(stage.record, taken, *result)
        pace = _next_pace(first, len(taken), time.monotonic() - started)


def _next_pace(stage: Descent, steps: int, seconds: float) -> int:
    """Short calls keep progress and checkpoints timely."""
    if stage.step.devices.platform != "cpu":
        return stage.length  # Fewer steps would take as long: see `compiling.repeat`.
    if jax.process_count() > 1:
        return _PACE_OF_SEVERAL_PROCESSES  # All make the same calls, whatever their clocks say.
    return max(1, int(steps * _SECONDS_PER_CALL / max(seconds, 1e-6)))


def _alike(stages: list[Descent]) -> Iterator[list[Descent]]:
    """Groups of stages that have the same program and the same steps left."""
    if len(stages) == 1:
        yield stages
        return
    groups, sizes = collections.defaultdict(list), {}
    for stage in stages:
        arguments = stage.state, *stage.inputs(range(0)), np.int32(0)
        groups[_program(arguments), stage.done, stage.total].append(stage)
        sizes[stage] = stage.activation_bytes + sum(a.nbytes for a in jax.tree.leaves(arguments))
    for group in groups.values():
        most = max(1, _MOST_BYTES_SIDE_BY_SIDE // sizes[group[0]])
        yield from (group[start : start + most] for start in range(0, len(group), most))


@per_structure
def _program(arguments: tuple) -> str:
    """Each run builds a user's model anew, so only the traced programs can be compared."""
    return pin(run_steps, *arguments).digest


@compiling.jit(compiling.Runs.OFTEN, static_argnums=0)
def _vmapped(structure: Any, leaves: list[list[jax.Array]], steps: jax.Array) -> list[tuple]:
    stacked = jax.tree.unflatten(structure, map(jnp.stack, zip(*leaves, strict=True)))
    results, shape = jax.tree.flatten(jax.vmap(functools.partial(run_steps, steps=steps))(*stacked))
    return [jax.tree.unflatten(shape, own) for own in zip(*map(jnp.unstack, results), strict=True)]


_small_steps = compiling.jit(compiling.Runs.OFTEN, donate_argnums=0)(run_steps)
_large_steps = compiling.jit(compiling.Runs.LONG, donate_argnums=0)(run_steps)
_init = compiling.jit(compiling.Runs.ONCE)(RecipeStep.init)
_posterior = compiling.jit(compiling.Runs.ONCE)(RecipeStep.posterior)


def _without_fixed_layers(
    step: RecipeStep, examples: DeviceExamples
) -> tuple[RecipeStep, DeviceExamples]:
    """A step that starts from features, and those features, where that is the same training."""
    if step.needs_inputs:
        return step, examples
    network, features = fixed_layers.skip(step.network, examples)
    if features is examples:
        return step, examples
    return dataclasses.replace(step, features=network.example.size), features


@dataclasses.dataclass(frozen=True)
class _SurrogateLoss:
    """Equal for equal arguments, so that `jit` compiles it once."""

    surrogate: str | Callable

    def __call__(self, outputs: jax.Array, label: jax.Array) -> jax.Array:
        return surrogates.named(self.surrogate).loss(Outputs(outputs), label)
