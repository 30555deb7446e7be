"""One stage's gradient descent under way: its state, its next batches and its checkpoints.

`loop.py` takes the steps, in calls of a compiled program that each take many.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.backend import fixed_layers
from rpb_jax.backend.device_examples import DeviceExamples, InputsAndLabels
from rpb_jax.backend.processes import keep_programs_identical
from rpb_jax.backend.scoring import Scorer, look_up_bytes_per_example
from rpb_jax.base import compiling
from rpb_jax.core import Goal, Info, State, surrogates
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.randomness import keys
from rpb_jax.sampling import Outputs
from rpb_jax.training import batch_statistics
from rpb_jax.training.batch_order import BatchOrder, Positions
from rpb_jax.training.divergence import DivergedError
from rpb_jax.training.learner import StageLog
from rpb_jax.training.step import RecipeStep

# A stage's diagnostics are averaged over this many equal stretches of it.
_WINDOWS = 40
# The most steps of a call. An accelerator always takes as many, so a large network gets fewer.
_STEPS_ON_CPU = 256
_SMALL_STEPS_ON_ACCELERATORS = 128
_LARGE_STEPS_ON_ACCELERATORS = 32
# The most data that a call is sent, where the devices cannot hold all examples.
_BYTES_PER_CALL = 32 * 2**20
# Below these bytes of weights, and of one example's activations, a better compiled step would not
# win back the time that compiling it takes.
_SMALL_WEIGHT_BYTES = 2**20
_SMALL_ACTIVATION_BYTES = 2**16
# The reference is fixed, so its losses are drawn ahead. The passes take turns with these draws.
_REFERENCE_DRAWS = 4

_make_first_state = compiling.jit(compiling.Runs.ONCE)(RecipeStep.init)
_make_posterior = compiling.jit(compiling.Runs.ONCE)(RecipeStep.posterior)


class Checkpoint(NamedTuple):
    """All that a stage needs to go on. Its arrays are stored by position, so their order stays.

    Attributes:
      state: The variables, the optimizer's state and the number of steps taken.
      window_sums: A row for each of the equal stretches of the stage: the sum of each field of
        `Info` over the steps taken in it, and then the number of those steps.
    """

    state: State
    window_sums: np.ndarray


class BatchSchedule(NamedTuple):
    """The batches of one call. Each array has shape (steps, slots of a batch).

    Attributes:
      rows: Where each example is in the call's pool.
      weights: 1 for an example, and 0 for padding.
      reference_losses: The reference's surrogate loss on each example; 0 without a reference.
    """

    rows: np.ndarray | jax.Array
    weights: np.ndarray | jax.Array
    reference_losses: np.ndarray | jax.Array


class CallInputs(NamedTuple):
    """The arguments of `loop.run_steps` between the state and the number of steps, in order."""

    key_words: jax.Array
    step: RecipeStep
    prior: Posterior
    pool: InputsAndLabels
    schedule: BatchSchedule


class Descent:
    """A stage's training under way: its state on the devices, and the arguments of its next call.

    Args:
      key: The stage's key.
      step: What one step does.
      prior: Where training starts, and what the KL is measured from.
      examples: The data.
      positions: Those to train on; no others are read. With a reference it must be a range.
      goal: The stage's number of steps, and the numbers in its objective.
      reference: What the excess loss compares with, if `goal.gamma` is not 0.
      log: Takes progress and checkpoints, and may have a checkpoint to go on from.

    Attributes:
      step: The step, on the devices, and without fixed leading layers where it can skip them.
      state: The state after `steps_done` steps, on the devices.
      steps_done: The steps taken so far, with those of a checkpoint.
      total_steps: The steps of the whole stage.
      most_steps_per_call: The length of each call's schedule.
      is_small: Whether the network is too small to be worth the compiler's best effort.
      activation_bytes: About the memory that the activations of one batch take.
    """

    @keep_programs_identical()
    def __init__(
        self,
        key: jax.Array,
        step: RecipeStep,
        prior: Posterior,
        examples: DeviceExamples,
        positions: Positions,
        goal: Goal,
        reference: Posterior | None = None,
        log: StageLog | None = None,
    ) -> None:
        devices = step.devices
        batch_size = step.recipe.batch_size
        key = keys.convert_to_threefry_key(key)
        order_key = keys.fold_in_eagerly(key, 0)
        noise_key = keys.fold_in_eagerly(key, 1)
        reference_key = keys.fold_in_eagerly(key, 2)

        self.total_steps = int(np.asarray(goal.steps))
        self._positions = positions
        self._log = log or StageLog()
        self._order = BatchOrder(order_key, positions, batch_size, devices.round_up(batch_size))
        self._reference_losses = None
        if reference is not None:
            self._reference_losses = self._draw_reference_losses(
                reference_key, step, reference, examples
            )
        step, self._examples = _start_from_features(step, examples)

        weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(step.network.mean))
        example_bytes = look_up_bytes_per_example(step.model_on_batches, devices.platform, True)
        self.is_small = (
            weight_bytes < _SMALL_WEIGHT_BYTES and example_bytes < _SMALL_ACTIVATION_BYTES
        )
        self.activation_bytes = batch_size * example_bytes
        self.most_steps_per_call = _limit_steps_per_call(step, self._examples, self.is_small)

        self.step = devices.replicate(step)
        self._key_words, self._prior = devices.replicate((jax.random.key_data(noise_key), prior))
        start = Checkpoint(
            state=jax.device_get(_make_first_state(self.step, self._prior, goal)),
            window_sums=np.zeros((_WINDOWS, len(Info._fields) + 1), np.float32),
        )
        state, window_sums = self._log.restore(start)
        self.steps_done = int(state.steps_done)
        self._window_sums = np.array(window_sums)
        self.state = devices.replicate(state)

    def prepare_call(self, steps: range) -> CallInputs:
        """What `loop.run_steps` needs to take these steps: at most `most_steps_per_call`."""
        positions, weights = self._order.list_batches(steps, self.most_steps_per_call)
        reference_losses = self._look_up_reference_losses(steps.start, positions)
        pool, rows = self._examples.pool(positions)
        schedule = BatchSchedule(rows, weights, reference_losses)
        return CallInputs(self._key_words, self.step, self._prior, pool, schedule)

    def record_call(self, steps: range, state: State, info: Info) -> None:
        """Takes the results of these steps, offers the log a checkpoint, and reports progress.

        Raises:
          DivergedError: A diagnostic of some step is not finite.
        """
        self.state = state
        self.steps_done = steps.stop
        step_counts = np.ones(self.most_steps_per_call, np.float32)
        diagnostics = np.stack([*jax.device_get(info), step_counts], axis=1)[: len(steps)]
        if not np.isfinite(diagnostics).all():
            raise DivergedError(f"within {steps.stop} steps")
        windows = np.array(steps) * _WINDOWS // self.total_steps
        np.add.at(self._window_sums, windows, diagnostics)
        self._log.checkpoint(Checkpoint(state, self._window_sums))
        self._log.report(self.steps_done / self.total_steps, self._average_windows())

    def fetch_posterior(self) -> Posterior:
        """The result of the finished stage, on the host.

        Raises:
          DivergedError: Some of its numbers are not finite.
        """
        posterior = jax.device_get(_make_posterior(self.step, self.state, self._prior))
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(posterior)):
            raise DivergedError("in its last steps")
        self._log.report(1.0, self._average_windows())
        if not self.step.normalizes_batches:
            return posterior
        mean = batch_statistics.adapt_to_frozen_statistics(
            self.step.network, posterior.mean, self._examples, self._positions
        )
        return Gaussian.around(mean, 0)

    def _draw_reference_losses(
        self, key: jax.Array, step: RecipeStep, reference: Posterior, examples: DeviceExamples
    ) -> np.ndarray:
        """The surrogate losses of classifiers drawn from the reference, as (draws, positions)."""
        assert isinstance(self._positions, range)
        epochs = math.ceil(self.total_steps / self._order.steps_per_epoch)
        draws = range(min(_REFERENCE_DRAWS, epochs))
        scorer = Scorer(step.network, step.devices)
        loss = _SurrogateLoss(step.surrogate)
        return scorer.score_draws(key, reference, examples, self._positions, loss, draws)

    def _look_up_reference_losses(self, first_step: int, positions: np.ndarray) -> np.ndarray:
        """The reference's losses at `positions`, which has a row for each step from the first."""
        if self._reference_losses is None:
            return np.zeros(positions.shape, np.float32)
        assert isinstance(self._positions, range)
        epochs = (first_step + np.arange(len(positions))) // self._order.steps_per_epoch
        draws = epochs[:, None] % len(self._reference_losses)
        return self._reference_losses[draws, positions - self._positions.start]

    def _average_windows(self) -> list[dict[str, float]]:
        """The mean diagnostics of each stretch that has begun, with the step at which it ends."""
        has_begun = self._window_sums[:, -1] > 0
        sums = self._window_sums[has_begun].astype(np.float64)
        step_counts = sums[:, -1]
        last_steps = np.cumsum(step_counts)
        means = sums[:, :-1] / step_counts[:, None]
        curve = []
        for last_step, row in zip(last_steps, means.tolist(), strict=True):
            diagnostics = dict(zip(Info._fields, row, strict=True))
            curve.append({"step": int(last_step), **diagnostics})
        return curve


def _limit_steps_per_call(step: RecipeStep, examples: DeviceExamples, is_small: bool) -> int:
    """The most steps that one call of the compiled program may take."""
    if step.devices.platform == "cpu":
        most = _STEPS_ON_CPU
    elif is_small:
        most = _SMALL_STEPS_ON_ACCELERATORS
    else:
        most = _LARGE_STEPS_ON_ACCELERATORS
    if examples.resident:
        return most
    batches_that_fit = _BYTES_PER_CALL // (examples.row_bytes * step.recipe.batch_size)
    return min(most, max(1, batches_that_fit))


def _start_from_features(
    step: RecipeStep, examples: DeviceExamples
) -> tuple[RecipeStep, DeviceExamples]:
    """Applies the network's fixed leading layers to all examples once, instead of in every step.

    Returns a step that starts from those features, and the features. Where that would change the
    training or is not possible, it returns its arguments as they are.
    """
    if step.needs_inputs:
        return step, examples
    later_layers, features = fixed_layers.skip_fixed_layers(step.network, examples)
    if features is examples:
        return step, examples
    return dataclasses.replace(step, n_features=later_layers.example.size), features


@dataclasses.dataclass(frozen=True)
class _SurrogateLoss:
    """A surrogate's loss on one example. Unlike closures, equal ones share a compiled program."""

    surrogate: str | Callable

    def __call__(self, outputs: jax.Array, label: jax.Array) -> jax.Array:
        return surrogates.get_surrogate(self.surrogate).loss(Outputs(outputs), label)
