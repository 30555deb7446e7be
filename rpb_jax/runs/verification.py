"""Checks a stored certificate, and with the data measures it again."""

import dataclasses
import os
import pathlib
import warnings
from collections.abc import Iterator
from typing import Any

from rpb_jax import data as data_sets
from rpb_jax.backend.keys import seed_key
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.evidence import Counts, Evidence
from rpb_jax.errors import RpbError, RpbWarning
from rpb_jax.runs import directory, integrity, storage
from rpb_jax.runs.inputs import as_dataset
from rpb_jax.runs.measuring import measure
from rpb_jax.runs.run import load_run
from rpb_jax.training.losses import ZERO_ONE, Loss

# The same classifiers are drawn again, but other hardware may break near-ties the other way.
_TIES_PER_DRAW = 2e-4
_TIES = 2


def verify(
    workdir: str | os.PathLike[str], data: Any = None, model: Any = None, *, loss: Loss = ZERO_ONE
) -> Certificate:
    """Returns the run's certificate if it checks out, and raises `RpbError` naming what does not.

    Without `data` it checks the files' hashes, recomputes every KL from the stored weights and
    every bound from the counts. Only measuring again shows that the counts are true.

    Args:
      workdir: The run directory.
      data: The data that the run was trained on, as for `train`.
      model: The run's model, unless that is a stock model. It is checked against the run.
      loss: The run's loss, for measuring again.
    """
    path = pathlib.Path(workdir)
    if data is None and model is None:
        return integrity.check_files(path)[1]
    run = load_run(path, model)
    if data is None:
        return run.certificate

    manifest = storage.read_record(path / directory.MANIFEST, directory.Manifest)
    if loss.name != manifest.loss:
        raise RpbError(f"the run certifies the loss {manifest.loss!r}: pass it to measure again")
    sample = data_sets.prepare(
        as_dataset(data),
        seed=manifest.seed,
        classes=run.encoder.classes if manifest.declared_classes else None,
        scaling=manifest.scaling,
        regression=loss.regression,
    )
    if sample.fingerprint != manifest.fingerprints["train"]:
        raise RpbError(f"this is not the data that {path} was certified on ({manifest.dataset})")
    integrity.refuse(
        path,
        [
            f"fitting the preprocessing again gives another {problem.partition(' is ')[0]}"
            for problem in integrity.mismatches(run.encoder.to_json(), sample.encoder.to_json())
        ],
    )
    if sample.test_fingerprint != manifest.fingerprints.get("test"):
        message = "The test set is absent or another one: the mean network was not measured again."
        warnings.warn(message, RpbWarning, stacklevel=2)
        sample = dataclasses.replace(sample, test=None, test_fingerprint=None)
    key = seed_key(manifest.seed)
    evidence = measure(key, run.plan, run.network, sample, run.posteriors, loss=loss)
    integrity.refuse(path, list(_other_counts(run.certificate, evidence)))
    return run.certificate


def _other_counts(certificate: Certificate, evidence: Evidence) -> Iterator[str]:
    for t, (stated, found) in enumerate(zip(certificate.stages, evidence.stages, strict=True), 1):
        said, measured = stated.counts or Counts(), found.counts or Counts()
        for name, count in dataclasses.asdict(said).items():
            if not _up_to_ties(count, again := getattr(measured, name), said.total):
                yield f"stage {t} counts {name} is {count}, but measuring again gives {again}"
    if certificate.mean_network is not None and evidence.mean_network is not None:
        n, errors = certificate.mean_network.n_test, evidence.mean_network.posterior_only
        if not _up_to_ties(certificate.mean_network.test_error * n, errors, n):
            yield f"the mean network makes {errors} errors on the test set, not as many as stated"


def _up_to_ties(stated: float, measured: int, draws: int) -> bool:
    return abs(stated - measured) <= _TIES + _TIES_PER_DRAW * draws
