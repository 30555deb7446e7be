"""From data and a model to a certificate, in memory or resumably in a run directory."""

import dataclasses
import hashlib
import os
import pathlib
import re
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from rpb_jax import data as data_sets
from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.evidence import Evidence
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Sample
from rpb_jax.errors import RpbError
from rpb_jax.networks.devices import Devices, Feed
from rpb_jax.networks.keys import seed_key
from rpb_jax.networks.network import Model, Network
from rpb_jax.runs import (
    directory,
    fitting,
    inputs,
    integrity,
    measuring,
    presets,
    storage,
    stored_model,
)
from rpb_jax.runs.directory import Manifest
from rpb_jax.runs.fitting import Posteriors
from rpb_jax.runs.journal import Journal, Progress
from rpb_jax.runs.run import Run, load_run
from rpb_jax.training.loop import DivergedError
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.step import Trainer

_PRIOR = directory.weights_file(fitting.stage_name(0))


def train(
    data: Any = "mnist_sample",
    model: Any = None,
    *,
    workdir: str | os.PathLike[str] | None = None,
    preset: str = "fast",
    method: str = "recursive",
    plan: Callable[..., Plan] | None = None,
    seed: int = 0,
    loss: Loss = ZERO_ONE,
    classes: Sequence[Any] | None = None,
    scaling: str | None = None,
    progress: Callable[[Progress], None] | None = None,
    **settings: Any,
) -> Run:
    """Trains a classifier and certifies it.

    Args:
      data: A data set's name, a file, a `Dataset`, `(x, y)` or `(x, y, x_test, y_test)`.
      model: A stock model's name, a Flax module, a factory or a `Model`; by default the preset's.
      workdir: Stores the run here. An interrupted run resumes; a finished one is checked and
        returned; one with other settings or data is refused.
      preset: "fast", "tight", "paper" or "neurips": the defaults of model, plan and recipe.
      method: "recursive", "uninformed", "informed", "informed_excess" or "holdout".
      plan: Your own method, called as `plan(n, n_reserved=...)`, in place of `method`.
      seed: Decides the shuffle and every draw.
      loss: The loss to certify.
      classes: The possible labels; by default those that occur.
      scaling: "auto" or "none", as for `data.prepare`. By default inputs are scaled, unless they
        are integer indices or the model brings weights that expect their own scale.
      progress: Is called every few seconds.
      **settings: Arguments of the method, such as `stages`, `gamma`, `draws` and `delta`, and
        fields of `Recipe`, such as `epochs` and `optimizer`.
    """
    key, dataset = seed_key(seed), inputs.as_dataset(data)
    model = model if isinstance(model, Model) else Model(model)
    scaling = scaling or inputs.default_scaling(model, dataset)
    sample = data_sets.prepare(
        dataset, seed=seed, classes=classes, scaling=scaling, regression=loss.regression
    )
    task = presets.Task(
        sample.name, len(sample.train), sample.n_reserved, sample.encoder.input_shape
    )
    defaults = presets.preset_for(preset, task, method)
    recipe, settings = presets.recipe_with(defaults, settings)
    if plan is None:
        planned = presets.plan_with(defaults, task, method, settings)
    else:
        planned = plan(task.n, n_reserved=task.n_reserved, **settings)
    fitting.check_sample(planned, sample)

    model = inputs.with_default(model, defaults)
    network = stored_model.network_for(key, model, sample.encoder)
    is_stock = isinstance(model.definition, str)
    manifest = Manifest(
        seed=int(seed),
        dataset=sample.name,
        fingerprints=measuring.fingerprints(sample),
        scaling=scaling,
        declared_classes=classes is not None,
        model=model.definition if is_stock else network.name,
        stock_model=is_stock,
        loss=loss.name,
        plan=planned,
        recipe=recipe_record(recipe, network),
    )
    job = _Job(key, manifest, Trainer(network, recipe, loss), sample, progress)
    _check_processes_agree(manifest)
    if workdir is None:
        return job.finish(*job.work(Journal(progress, job.total_work)))
    return _train_in(pathlib.Path(workdir), job, model)


def recipe_record(recipe: Recipe, network: Network) -> dict[str, Any]:
    """The recipe as plain data. A user's optimizer is known by a hash of what it computes."""
    record = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(recipe)}
    if not isinstance(optimizer := recipe.optimizer, str):
        first_update = jax.make_jaxpr(lambda v: optimizer.update(v, optimizer.init(v), v))
        program = str(first_update({"mean": network.mean, "std": network.mean}))
        digest = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", program).encode()).hexdigest()
        record["optimizer"] = f"optax {digest[:12]}"
    return record


@dataclasses.dataclass(frozen=True)
class _Job:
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


def _train_in(workdir: pathlib.Path, job: _Job, model: Model) -> Run:
    journal = directory.DirectoryJournal(workdir, job.progress, job.total_work)
    if jax.process_index() > 0:
        return job.finish(*job.work(journal))
    with storage.locked(workdir):
        _start_or_resume(workdir, job)
        is_finished = (workdir / directory.CERTIFICATE).exists()
        if is_finished and jax.process_count() == 1:
            return load_run(workdir, model)
        try:
            posteriors, evidence = job.work(journal)
        except DivergedError:
            # The same settings would diverge again, and others would be refused here.
            _discard(workdir)
            raise
        run = job.finish(posteriors, evidence)
        if is_finished:
            return dataclasses.replace(run, certificate=integrity.check_files(workdir)[1])
        return dataclasses.replace(run, certificate=_write_result(workdir, run, evidence))


def _start_or_resume(workdir: pathlib.Path, job: _Job) -> None:
    network, encoding = job.trainer.network, job.sample.encoder.to_json()
    if (workdir / directory.MANIFEST).exists():
        stored = storage.read_record(workdir / directory.MANIFEST, Manifest)
        _refuse_others(
            workdir, dataclasses.replace(stored, dataset=job.manifest.dataset), job.manifest
        )
    else:
        for name in (
            directory.STREAM_MANIFEST,
            directory.CERTIFICATE,
            directory.POSTERIORS,
            directory.CHECKPOINT,
        ):
            if (workdir / name).exists():
                raise RpbError(
                    f"{workdir} holds {name} but no {directory.MANIFEST}, so it is no run that "
                    "can go on: choose another directory"
                )
        storage.write_record(workdir / directory.MANIFEST, job.manifest)

    if (workdir / _PRIOR).exists():
        stored_encoding = storage.read_record(workdir / directory.PREPROCESSING, dict)
        _refuse_others(workdir, stored_encoding, encoding)
        stored_model.with_stored_start(workdir, network, _PRIOR)  # Refuses other frozen parts.
        stored_model.check_unchanged(workdir, network)
    if not (workdir / directory.CERTIFICATE).exists():
        _write_or_compare_start(workdir, job, encoding)


def _write_or_compare_start(workdir: pathlib.Path, job: _Job, encoding: dict[str, Any]) -> None:
    network = job.trainer.network
    if not (workdir / _PRIOR).exists():
        storage.write_record(workdir / directory.PREPROCESSING, encoding)
        prior = job.trainer.recipe.first_prior(network)
        stored_model.write_start(workdir, network, prior, _PRIOR)
        return
    stored = stored_model.with_stored_start(workdir, network, _PRIOR)
    pairs = zip(jax.tree.leaves(stored), jax.tree.leaves(network), strict=True)
    if not all(np.array_equal(one, other, equal_nan=True) for one, other in pairs):
        raise RpbError(
            f"the run in {workdir} started from other weights: resume it with the same model and "
            "the same versions of jax and flax"
        )


def _refuse_others(workdir: pathlib.Path, stored: Any, current: Any) -> None:
    found = list(storage.differences(storage.as_plain(stored), storage.as_plain(current)))
    if not found:
        return
    where, was, now = found[0]
    cause = "other data" if where.startswith("fingerprints") else f"{where} = {was}, not {now}"
    raise RpbError(f"{workdir} holds a run with {cause}: choose another directory")


def _write_result(workdir: pathlib.Path, run: Run, evidence: Evidence) -> Certificate:
    if run.plan.prior_grid is not None:
        storage.write_gaussian(workdir / _PRIOR, run.posteriors.stages[0])
    storage.write_record(workdir / directory.EVIDENCE, evidence)
    files = {name: storage.sha256(workdir / name) for name in directory.certified_files(run.plan)}
    certificate = dataclasses.replace(run.certificate, files=files)
    storage.write_text(workdir / directory.CERTIFICATE, certificate.to_json())
    (workdir / directory.CHECKPOINT).unlink(missing_ok=True)
    return certificate


def _discard(workdir: pathlib.Path) -> None:
    shutil.rmtree(workdir / directory.POSTERIORS)
    for name in (
        directory.CHECKPOINT,
        directory.METRICS,
        directory.PREPROCESSING,
        directory.MANIFEST,
    ):
        (workdir / name).unlink(missing_ok=True)


def _check_processes_agree(manifest: Manifest) -> None:
    digest = hashlib.sha256(str(storage.as_plain(manifest)).encode()).digest()
    own = np.frombuffer(digest, np.uint8)
    if not np.array_equal(directory.from_first_process(own, own), own):  # type: ignore[arg-type]
        raise RpbError("this process has other data or settings than process 0")
