"""Trains several runs as one vmapped program, which fills an accelerator better than one alone."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.engine import stages
from rpb_jax.engine.fitting import iterate_stages_left, keep_stage
from rpb_jax.engine.setup import Setup
from rpb_jax.engine.workspace import Workspace
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.randomness.keys import derive_private_key
from rpb_jax.training import loop
from rpb_jax.training.descent import Descent
from rpb_jax.training.divergence import DivergedError
from rpb_jax.training.gradient_learner import GradientLearner
from rpb_jax.training.learner import StageTask


@dataclasses.dataclass(frozen=True)
class _ReadyStage:
    """One run's stage, before its steps are taken.

    Attributes:
      learner: The run's learner.
      workspace: Where the run keeps its stages.
      prior: The stage's prior, as the workspace holds it.
      task: The stage's numbers.
      arguments: What the learner is shown of them.
      descent: The steps to take.
    """

    learner: GradientLearner
    workspace: Workspace
    prior: Posterior
    task: StageTask
    arguments: stages.LearnerArguments
    descent: Descent

    def conclude(self, trained: Posterior) -> None:
        """Checks what the steps gave, and keeps it in the run's workspace."""
        posterior = self.learner.concluded(trained, *self.arguments)
        posterior = stages.validate_posterior(posterior, self.prior, self.task)
        keep_stage(self.workspace, self.task, posterior)


def train_side_by_side(runs: Sequence[tuple[Setup, Workspace, DeviceExamples]]) -> None:
    """Trains the runs' first stages together, then their second stages, and so on.

    Each stage goes into its run's workspace, where `fit` finds it. What is left out here is left to
    `fit`: the runs with a learner of the user's own, and all from a stage on that diverges.
    """
    stages_of_runs = [_prepare_stages(*run) for run in runs]
    with contextlib.suppress(DivergedError):
        for together in itertools.zip_longest(*stages_of_runs):
            ready = [stage for stage in together if stage is not None]
            trained = loop.finish([stage.descent for stage in ready])
            for stage, posterior in zip(ready, trained, strict=True):
                stage.conclude(posterior)


def _prepare_stages(
    setup: Setup, workspace: Workspace, rows: DeviceExamples
) -> Iterator[_ReadyStage]:
    """Yields each stage that a run has left. It must be concluded before the next is asked for."""
    learner = setup.learner
    if type(learner) is not GradientLearner:
        return
    for prior, task in iterate_stages_left(
        setup.key, setup.training_plan, setup.network, setup.sample, learner, workspace
    ):
        arguments = stages.make_learner_arguments(derive_private_key(setup.key), prior, rows, task)
        descent = learner.descent(*arguments)
        yield _ReadyStage(learner, workspace, prior, task, arguments, descent)
