"""A stage from start to end: many steps in each compiled call, resumable between calls."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax import compiling
from rpb_jax.backend import fixed_layers, keys, lockstep, noise, sampling
from rpb_jax.backend.feed import Feed
from rpb_jax.backend.processes import identical_programs
from rpb_jax.backend.sampling import Outputs
from rpb_jax.backend.scoring import Scorer
from rpb_jax.backend.trees import per_structure
from rpb_jax.errors import RpbError
from rpb_jax.networks.pinning import pin
from rpb_jax.posteriors import Posterior
from rpb_jax.training import surrogates
from rpb_jax.training.batches import Batches
from rpb_jax.training.losses import Loss
from rpb_jax.training.step import Batch, Goal, Info, State, Trainer

# A stage's diagnostics are averaged over this many equal stretches of it.
WINDOWS = 40
_MAX_STEPS_PER_CALL = 256
_SECONDS_PER_CALL = 5.0
_FIRST_PACE = 4
_PIECE_BYTES = 32 * 2**20
# Below these bytes of weights, and of one example's activations, a better compiled step would not
# win back the time that compiling it takes.
_SMALL_WEIGHTS, _SMALL_ACTIVATIONS = 2**20, 2**16
# The reference is fixed, so its losses are drawn ahead; the passes take turns with them.
_REFERENCE_DRAWS = 4


class DivergedError(RpbError):
    """Training left the range of finite numbers."""


class Carry(NamedTuple):
    """All that a stage needs to go on. `sums` has a row for each window: `Info`, then steps."""

    state: State
    sums: jax.Array

    def curves(self) -> list[dict[str, float]]:
        """The mean diagnostics of each window, with the step at which it ends."""
        sums = np.asarray(self.sums, np.float64)
        sums = sums[sums[:, -1] > 0]
        return [
            {
                "step": int(end),
                **dict(zip(Info._fields, (row[:-1] / row[-1]).tolist(), strict=True)),
            }
            for end, row in zip(np.cumsum(sums[:, -1]), sums, strict=True)
        ]


@identical_programs()
def train_stage(
    key: jax.Array,
    trainer: Trainer,
    prior: Posterior,
    feed: Feed,
    positions: range,
    goal: Goal,
    *,
    reference: Posterior | None = None,
    restore: Callable[[Carry], Carry] = lambda start: start,
    observe: Callable[[Carry, int], None] = lambda carry, step: None,
) -> tuple[Posterior, Carry]:
    """Trains on the examples at `positions`, and reads no others.

    Args:
      key: The stage's key.
      trainer: The step.
      prior: Where training starts, and what the KL is measured from.
      feed: The data.
      positions: The examples to train on.
      goal: The stage's numbers.
      reference: What the excess loss compares with, if `goal.gamma` is not 0.
      restore: Given the stage's start, may return a later `Carry` to go on from.
      observe: Is called between compiled calls, with a `Carry` that is valid until it returns.
    """
    devices = feed.devices
    order_key, noise_key, reference_key = (
        keys.fold_in(keys.threefry_key(key), i) for i in range(3)
    )
    batch_size, total = trainer.recipe.batch_size, int(goal.steps)
    batches = Batches(order_key, positions, batch_size, devices.round_up(batch_size))
    draws = min(_REFERENCE_DRAWS, -(-total // batches.per_epoch))
    reference_losses = _reference_losses(reference_key, trainer, reference, feed, positions, draws)

    trainer, feed = _without_fixed_layers(trainer, feed)
    run = _run_small_steps if _is_small(trainer, devices.platform) else _run_large_steps
    trainer = dataclasses.replace(devices.replicate(trainer), devices=devices)
    prior = devices.replicate(prior)
    carry = devices.replicate(restore(jax.device_get(_start(trainer, prior, goal))))
    key_words = devices.replicate(jax.random.key_data(noise_key))
    length = _MAX_STEPS_PER_CALL
    if not feed.resident:
        length = min(length, max(1, _PIECE_BYTES // (feed.row_bytes * batch_size)))

    def prepared(first: int, pace: int) -> tuple[range, tuple]:
        steps = range(first, min(first + pace, first + length, total))
        at, weights = batches.at(steps, length)
        epochs = (first + np.arange(length)) // batches.per_epoch
        references = reference_losses[epochs[:, None] % draws, at - positions.start]
        pool, rows = feed.pool(at)
        return steps, (pool, (rows, weights, references), np.int32(len(steps)))

    pace = _FIRST_PACE
    steps, inputs = prepared(int(carry.state.steps_done), pace)
    while steps:
        started, taken = time.monotonic(), steps
        arguments = carry, key_words, trainer, prior, *inputs
        carry = _with_other_runs(*arguments) or run(*arguments)
        # The host prepares the next call while the devices work.
        steps, inputs = prepared(taken.stop, pace) if taken.stop < total else (range(0), ())
        if not np.isfinite(np.asarray(carry.sums)).all():
            raise DivergedError(
                f"training diverged within {taken.stop} steps: lower the learning rate"
            )
        observe(carry, taken.stop)
        pace = _next_pace(len(taken), time.monotonic() - started)

    posterior = jax.device_get(_posterior(trainer, carry.state, prior))
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(posterior)):
        raise DivergedError("training diverged in its last steps: lower the learning rate")
    return posterior, carry


def run_steps(
    carry: Carry,
    key_words: jax.Array,
    trainer: Trainer,
    prior: Posterior,
    pool: tuple[jax.Array, jax.Array],
    schedule: tuple[jax.Array, jax.Array, jax.Array],
    steps: jax.Array,
) -> Carry:
    """Takes the first `steps` batches of the schedule. How a stage is cut changes no result."""
    key = jax.random.wrap_key_data(key_words, impl="threefry2x32")

    def take_step(index: jax.Array, carry: Carry) -> Carry:
        rows, weight, reference = (array[index] for array in schedule)
        batch = Batch(pool[0][rows], pool[1][rows], weight, reference)
        count, goal = carry.state.steps_done, carry.state.goal
        state, info = trainer.step(noise.training_fold_in(key, count), carry.state, prior, batch)
        window = jnp.minimum((count / goal.steps * WINDOWS).astype(jnp.int32), WINDOWS - 1)
        return Carry(state, carry.sums.at[window].add(jnp.array([*info, 1], jnp.float32)))

    carry = jax.lax.fori_loop(0, steps, take_step, carry)
    return carry if trainer.devices is None else trainer.devices.everywhere(carry)


_run_small_steps = compiling.jit(compiling.Runs.OFTEN, donate_argnums=0)(run_steps)
_run_large_steps = compiling.jit(compiling.Runs.LONG, donate_argnums=0)(run_steps)


def _with_other_runs(*arguments: Any) -> Carry | None:
    """`run_steps`, if runs go side by side and another one takes the same steps."""
    # Joined steps are traced in another thread, which draws the present format's noise.
    if lockstep.width() == 1 or noise.trains_as_in_format_1():
        return None
    carry, _, trainer, *_ = arguments
    each = sampling.bytes_per_example(trainer.on_batches, trainer.devices.platform, True)
    size = trainer.recipe.batch_size * each + sum(leaf.nbytes for leaf in jax.tree.leaves(carry))
    *own, steps = arguments
    return lockstep.call(lockstep.Call(run_steps, tuple(own), steps, _program(arguments), size))


@per_structure
def _program(arguments: tuple) -> str:
    """Each run builds a user's model anew, so only the traced programs can be compared."""
    return pin(run_steps, *arguments).digest


@compiling.jit(compiling.Runs.ONCE)
def _start(trainer: Trainer, prior: Posterior, goal: Goal) -> Carry:
    return Carry(
        trainer.init(prior, goal), jnp.zeros((WINDOWS, len(Info._fields) + 1), jnp.float32)
    )


_posterior = compiling.jit(compiling.Runs.ONCE)(Trainer.posterior)


def _without_fixed_layers(trainer: Trainer, feed: Feed) -> tuple[Trainer, Feed]:
    """A trainer that starts from features, and a feed of them, where that is the same training."""
    if trainer.needs_inputs:
        return trainer, feed
    network, features = fixed_layers.skip(trainer.network, feed)
    if features is feed:
        return trainer, feed
    return dataclasses.replace(trainer, features=network.example.size), features


def _is_small(trainer: Trainer, platform: str) -> bool:
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(trainer.network.mean))
    activations = sampling.bytes_per_example(trainer.on_batches, platform, True)
    return weights < _SMALL_WEIGHTS and activations < _SMALL_ACTIVATIONS


def _next_pace(steps: int, seconds: float) -> int:
    """Short calls keep progress and checkpoints timely."""
    if jax.process_count() > 1:
        return 32  # All processes must make the same calls, whatever their clocks say.
    if lockstep.width() > 1:
        return 128  # And so must runs that go side by side.
    return max(1, int(steps * _SECONDS_PER_CALL / max(seconds, 1e-6)))


@dataclasses.dataclass(frozen=True)
class _SurrogateLoss:
    """Equal for equal arguments, so that `jit` compiles it once."""

    name: str | Callable
    loss: Loss

    def __call__(self, outputs: jax.Array, label: jax.Array) -> jax.Array:
        return surrogates.surrogate_for(self.name, self.loss).loss(Outputs(outputs), label)


def _reference_losses(
    key: jax.Array,
    trainer: Trainer,
    reference: Posterior | None,
    feed: Feed,
    positions: range,
    draws: int,
) -> np.ndarray:
    if reference is None:
        return np.zeros((draws, len(positions)), np.float32)
    scorer = Scorer(trainer.network, feed.devices)
    score = _SurrogateLoss(trainer.recipe.surrogate, trainer.loss)
    return scorer.scores_of_draws(key, reference, feed, positions, score, range(draws))
