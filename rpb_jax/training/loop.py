"""Drives the core's loop through a stage in pieces, for checkpoints, progress and large data."""

import collections
import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.backend.device_examples import InputsAndLabels
from rpb_jax.backend.processes import keep_programs_identical
from rpb_jax.base import compiling
from rpb_jax.base.trees import PyTree, cache_per_structure
from rpb_jax.core import Batch, Info, State
from rpb_jax.core.training import take_steps
from rpb_jax.networks.pinning import pin
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness import keys
from rpb_jax.training.descent import BatchSchedule, CallInputs, Descent
from rpb_jax.training.step import RecipeStep

# Calls of about this length keep progress and checkpoints timely.
_SECONDS_PER_CALL = 5.0
# The steps of a call before any was timed, and where several processes must make the same calls.
_STEPS_OF_FIRST_CALL = 4
_STEPS_WITH_SEVERAL_PROCESSES = 32
# A vmapped call of this size has long filled any accelerator.
_MOST_BYTES_SIDE_BY_SIDE = 2**31


def run_steps(
    state: State,
    key_words: jax.Array,
    step: RecipeStep,
    prior: Posterior,
    pool: InputsAndLabels,
    schedule: BatchSchedule,
    steps: jax.Array,
) -> tuple[State, Info]:
    """The compiled program of training: a step on each of the schedule's first `steps` batches.

    Args:
      state: The state before them.
      key_words: The data of the key from which the stage's noise is drawn.
      step: What one step does.
      prior: What the KL is measured from.
      pool: The inputs and labels in which the schedule's rows are looked up.
      schedule: The batches.
      steps: How many of them to take. It is traced, so calls of any length share one program.

    Returns:
      The state after them, and diagnostics with an entry for each batch of the schedule.
    """
    inputs, labels = pool

    def get_batch(index: jax.Array) -> Batch:
        rows = schedule.rows[index]
        weights = schedule.weights[index]
        reference_losses = schedule.reference_losses[index]
        return Batch(inputs[rows], labels[rows], weights, reference_losses)

    def take_step(key: jax.Array, state: State, batch: Batch) -> tuple[State, Info]:
        return step.step(key, state, prior, batch)

    key = keys.wrap_key_words(key_words)
    results = take_steps(key, take_step, state, get_batch, len(schedule.rows), steps)
    return step.devices.gather_everywhere(results)


_COMPILED_STEPS = {
    runs: compiling.jit(runs, donate_argnums=0)(run_steps) for runs in compiling.Runs
}


@keep_programs_identical()
def finish(descents: Sequence[Descent]) -> list[Posterior]:
    """Takes the remaining steps of these descents, and returns their posteriors in order.

    Those with the same program take their steps together, under `vmap`.

    Raises:
      DivergedError: One of them left the range of finite numbers.
    """
    for group in _group_by_program(list(descents)):
        _take_remaining_steps(group)
    return [descent.fetch_posterior() for descent in descents]


def finish_each(descents: Iterator[Descent]) -> Iterator[Posterior]:
    """Like `finish`, but without `vmap`, for descents of one network that keep no log.

    The steps of a small network keep one core busy, so there each descent gets a thread.
    """
    first = next(descents)
    all_descents = itertools.chain([first], descents)
    is_on_one_cpu = first.step.devices.platform == "cpu" and jax.device_count() == 1
    # A user's own model may not be safe to call from a second thread.
    uses_threads = is_on_one_cpu and first.is_small and first.step.network.is_built_in
    if not uses_threads:
        yield from map(_finish_alone, all_descents)
        return
    first.prepare_call(range(0))  # Encodes the examples, which the threads share.
    with futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        yield from threads.map(_finish_alone, all_descents)


def _finish_alone(descent: Descent) -> Posterior:
    (posterior,) = finish([descent])
    return posterior


def _take_remaining_steps(group: list[Descent]) -> None:
    """Takes descents to their end, call by call. They must share a program and the steps left."""
    first = group[0]

    def prepare_call(start: int, wanted_steps: int) -> tuple[range, list[CallInputs]]:
        stop = min(start + wanted_steps, start + first.most_steps_per_call, first.total_steps)
        steps = range(start, stop)
        if not steps:
            return steps, []
        return steps, [descent.prepare_call(steps) for descent in group]

    wanted_steps = _choose_steps_per_call(first, _STEPS_OF_FIRST_CALL, _SECONDS_PER_CALL)
    next_steps, next_inputs = prepare_call(first.steps_done, wanted_steps)
    while next_steps:
        started = time.monotonic()
        steps = next_steps
        results = _start_call(group, next_inputs, len(steps))
        # The host prepares the next call while the devices work.
        next_steps, next_inputs = prepare_call(steps.stop, wanted_steps)
        # After SIGTERM a checkpoint raises. The stack still makes those of the other descents.
        with contextlib.ExitStack() as stack:
            for descent, (state, info) in zip(group, results, strict=True):
                stack.callback(descent.record_call, steps, state, info)
        wanted_steps = _choose_steps_per_call(first, len(steps), time.monotonic() - started)


def _start_call(
    group: list[Descent], inputs: list[CallInputs], n_steps: int
) -> list[tuple[State, Info]]:
    """Starts `run_steps` for each descent on its inputs. The devices may still be at work after."""
    count = np.int32(n_steps)
    arguments = [(descent.state, *own) for descent, own in zip(group, inputs, strict=True)]
    if len(group) == 1:
        run = _COMPILED_STEPS[_choose_compiling(group[0])]
        return [run(*arguments[0], count)]
    leaves = [jax.tree.leaves(own) for own in arguments]
    return _vmapped(jax.tree.structure(arguments[0]), leaves, count)


def _choose_compiling(descent: Descent) -> compiling.Runs:
    """How the descent's steps are compiled on a CPU."""
    if not descent.is_small:
        return compiling.Runs.LONG
    # `OFTEN_TO_TRAIN` rests on an experimental part of XLA, which was not tried on users' models.
    if descent.step.network.is_built_in:
        return compiling.Runs.OFTEN_TO_TRAIN
    return compiling.Runs.OFTEN


def _choose_steps_per_call(descent: Descent, steps: int, seconds: float) -> int:
    """How many steps a call should take, given that an earlier one took `steps` in `seconds`."""
    if descent.step.devices.platform != "cpu":
        # Fewer steps would take as long: see `compiling.repeat`.
        return descent.most_steps_per_call
    if jax.process_count() > 1:
        # All must make the same calls, whatever their clocks say.
        return _STEPS_WITH_SEVERAL_PROCESSES
    return max(1, int(steps * _SECONDS_PER_CALL / max(seconds, 1e-6)))


def _group_by_program(descents: list[Descent]) -> Iterator[list[Descent]]:
    """Groups of descents with the same program and steps left, each small enough for one call."""
    if len(descents) == 1:
        yield descents
        return
    groups = collections.defaultdict(list)
    bytes_needed = {}
    for descent in descents:
        arguments = (descent.state, *descent.prepare_call(range(0)), np.int32(0))
        program = _hash_step_program(arguments)
        groups[program, descent.steps_done, descent.total_steps].append(descent)
        argument_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments))
        bytes_needed[descent] = descent.activation_bytes + argument_bytes
    for group in groups.values():
        most_descents = max(1, _MOST_BYTES_SIDE_BY_SIDE // bytes_needed[group[0]])
        for start in range(0, len(group), most_descents):
            yield group[start : start + most_descents]


@cache_per_structure
def _hash_step_program(arguments: tuple[PyTree, ...]) -> str:
    """A hash of the program that `run_steps` traces for these arguments.

    Each run builds a user's model anew, so only the traced programs can be compared.
    """
    return pin(run_steps, *arguments).digest


# The stored measurements of compiled programs know this one by its name.
@compiling.jit(compiling.Runs.OFTEN, static_argnums=0)
def _vmapped(
    structure: jax.tree_util.PyTreeDef, leaves: list[list[jax.Array]], steps: jax.Array
) -> list[tuple[State, Info]]:
    """`run_steps` for several descents at once, with a result for each.

    Args:
      structure: That of one descent's arguments, without `steps`.
      leaves: For each descent, the leaves of those arguments.
      steps: How many steps each takes.
    """
    stacked_leaves = [jnp.stack(same_leaf) for same_leaf in zip(*leaves, strict=True)]
    arguments = jax.tree.unflatten(structure, stacked_leaves)
    results = jax.vmap(functools.partial(run_steps, steps=steps))(*arguments)
    result_leaves, result_structure = jax.tree.flatten(results)
    unstacked_leaves = [jnp.unstack(leaf) for leaf in result_leaves]
    leaves_by_descent = zip(*unstacked_leaves, strict=True)
    return [jax.tree.unflatten(result_structure, own) for own in leaves_by_descent]
