"""Trains several runs as one vmapped program, which fills an accelerator better than one alone."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.engine import stages
from rpb_jax.engine.fitting import keep, stages_left
from rpb_jax.engine.progress import RunLog
from rpb_jax.engine.setup import Setup
from rpb_jax.randomness.keys import private_key
from rpb_jax.training import loop
from rpb_jax.training.gradient_learner import GradientLearner
from rpb_jax.training.loop import DivergedError


def train_side_by_side(runs: Sequence[tuple[Setup, RunLog, DeviceExamples]]) -> None:
    """Trains the runs' first stages together, then their second stages, and so on.

    Each stage goes into its run's log, where `fit` finds it. What is left out here is left to
    `fit`: the runs with a learner of the user's own, and all from a stage on that diverges.
    """
    runs = [run for run in runs if type(run[0].learner) is GradientLearner]
    left = [stages_left(s.key, s.plan, s.network, s.sample, s.learner, log) for s, log, _ in runs]
    with contextlib.suppress(DivergedError):
        for next_stages in itertools.zip_longest(*left):
            _train_together([(*run, *s) for run, s in zip(runs, next_stages, strict=True) if s])


def _train_together(jobs: Sequence[tuple[Any, ...]]) -> None:
    shown = [
        stages.as_shown(private_key(setup.key), prior, rows, task)
        for setup, _, rows, prior, task in jobs
    ]
    descents = [job[0].learner.descent(*own) for job, own in zip(jobs, shown, strict=True)]
    for job, own, trained in zip(jobs, shown, loop.finish(descents), strict=True):
        setup, log, _, prior, task = job
        keep(log, task, stages.accepted(setup.learner.concluded(trained, *own), prior, task))
