"""Trains several runs as one vmapped program, which fills an accelerator better than one alone."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.engine import stages
from rpb_jax.engine.fitting import keep, stages_left
from rpb_jax.engine.setup import Setup
from rpb_jax.engine.workspace import Workspace
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.randomness.keys import private_key
from rpb_jax.training import loop
from rpb_jax.training.gradient_learner import GradientLearner
from rpb_jax.training.learner import StageTask
from rpb_jax.training.loop import DivergedError


def train_side_by_side(runs: Sequence[tuple[Setup, Workspace, DeviceExamples]]) -> None:
    """Trains the runs' first stages together, then their second stages, and so on.

    Each stage goes into its run's workspace, where `fit` finds it. What is left out here is left to
    `fit`: the runs with a learner of the user's own, and all from a stage on that diverges.
    """
    with contextlib.suppress(DivergedError):
        for together in itertools.zip_longest(*itertools.starmap(_stages_of, runs)):
            ready = [stage for stage in together if stage is not None]
            trained = loop.finish([descent for descent, _ in ready])
            for (_, conclude), posterior in zip(ready, trained, strict=True):
                conclude(posterior)


def _stages_of(
    setup: Setup, workspace: Workspace, rows: DeviceExamples
) -> Iterator[tuple[loop.Descent, Callable[[Posterior], None]]]:
    """`stages.learn` for each stage that is left, in two halves: before its steps, and after."""
    learner, key = setup.learner, setup.key
    if type(learner) is not GradientLearner:
        return

    def conclude(shown: tuple, prior: Posterior, task: StageTask, trained: Posterior) -> None:
        keep(workspace, task, stages.accepted(learner.concluded(trained, *shown), prior, task))

    for prior, task in stages_left(
        key, setup.training_plan, setup.network, setup.sample, learner, workspace
    ):
        shown = stages.as_shown(private_key(key), prior, rows, task)
        yield learner.descent(*shown), functools.partial(conclude, shown, prior, task)
