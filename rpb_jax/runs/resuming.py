"""Running a job in a directory, so that it survives any interruption."""

import dataclasses
import pathlib
import shutil
from typing import Any

import jax
import numpy as np

from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.evidence import Evidence
from rpb_jax.errors import RpbError
from rpb_jax.networks.network import Model, Network
from rpb_jax.runs import (
    directory,
    fitting,
    integrity,
    storage,
    stored_model,
)
from rpb_jax.runs.directory import Manifest
from rpb_jax.runs.job import Job
from rpb_jax.runs.run import Run, load_run
from rpb_jax.training.loop import DivergedError

_PRIOR = directory.weights_file(fitting.stage_name(0))


def train_in(workdir: pathlib.Path, job: Job, model: Model) -> Run:
    """Starts the job, resumes it, or opens its result. The first process alone has the files."""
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


def _start_or_resume(workdir: pathlib.Path, job: Job) -> None:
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

    if (workdir / _PRIOR).exists() or (workdir / directory.CERTIFICATE).exists():
        _refuse_others(
            workdir, storage.read_record(workdir / directory.PREPROCESSING, dict), encoding
        )
        _refuse_another_network(workdir, network)
    else:
        storage.write_record(workdir / directory.PREPROCESSING, encoding)
        stored_model.write_start(workdir, network, job.trainer.recipe.first_prior(network), _PRIOR)


def _refuse_another_network(workdir: pathlib.Path, network: Network) -> None:
    stored = stored_model.with_stored_start(workdir, network, _PRIOR)
    stored_model.check_unchanged(workdir, network)
    if (workdir / directory.CERTIFICATE).exists():
        return  # Nothing more is trained, so another version's rounding does no harm.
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
