"""Fitting, measuring and certifying as one piece of work."""

import dataclasses
from collections.abc import Callable

import jax

from rpb_jax.backend.devices import Devices, Feed
from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.evidence import Evidence
from rpb_jax.data import Sample
from rpb_jax.runs import (
    fitting,
    integrity,
    measuring,
)
from rpb_jax.runs.directory import Manifest
from rpb_jax.runs.fitting import Posteriors
from rpb_jax.runs.journal import Journal, Progress
from rpb_jax.runs.run import Run
from rpb_jax.training.step import Trainer


@dataclasses.dataclass(frozen=True)
class Job:
    """A run whose every setting is decided."""

    key: jax.Array
    manifest: Manifest
    trainer: Trainer
    sample: Sample
    progress: Callable[[Progress], None] | None

    @property
    def total_work(self) -> float:
        plan, test = self.manifest.plan, self.sample.test
        training = fitting.training_work(plan, self.trainer.recipe)
        return training + measuring.measuring_work(plan, 0 if test is None else len(test))

    def work(self, journal: Journal) -> tuple[Posteriors, Evidence]:
        key, plan, trainer, sample = self.key, self.manifest.plan, self.trainer, self.sample
        feed = Feed(sample.train, Devices.all())
        posteriors = fitting.fit_with(key, plan, trainer, sample, feed, journal)
        evidence = measuring.measure_with(
            key, plan, trainer.network, sample, posteriors, trainer.loss, feed, journal
        )
        return posteriors, evidence

    def finish(self, posteriors: Posteriors, evidence: Evidence) -> Run:
        plan = self.manifest.plan
        certificate = dataclasses.replace(certify(plan, evidence), versions=integrity.versions())
        return Run(certificate, plan, self.trainer.network, posteriors, self.sample.encoder)
