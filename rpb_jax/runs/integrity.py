"""Checks a run directory against its certificate, without the data or the model."""

import contextlib
import dataclasses
import importlib.metadata
import math
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.evidence import Evidence
from rpb_jax.errors import RpbError
from rpb_jax.runs import directory, fitting, measuring, storage
from rpb_jax.runs.directory import Manifest

# Other hardware and versions may round a bound or a KL differently by far less than this.
_TOLERANCE = 1e-9
_PROBLEMS_SHOWN = 4


def check_files(workdir: pathlib.Path) -> tuple[Manifest, Certificate]:
    """Recomputes the hashes, the KLs from the weights, and the bounds from the counts."""
    if (workdir / directory.STREAM_MANIFEST).exists():
        raise RpbError(f"{workdir} holds a stream: open it with rpb_jax.streams")
    if not (workdir / directory.CERTIFICATE).exists():
        if (workdir / directory.MANIFEST).exists():
            raise RpbError(f"the run in {workdir} is unfinished: repeat its `rpb train` command")
        raise RpbError(f"{workdir} holds no run: there is no {directory.CERTIFICATE}")
    certificate = storage.read_record(workdir / directory.CERTIFICATE, Certificate)
    manifest = storage.read_record(workdir / directory.MANIFEST, Manifest)
    check_hashes(workdir, directory.certified_files(manifest.plan), certificate.files)
    evidence = storage.read_record(workdir / directory.EVIDENCE, Evidence)
    refuse(workdir, list(_against_weights(workdir, manifest, evidence)))
    recomputed = dataclasses.replace(
        certify(manifest.plan, evidence), versions=certificate.versions, files=certificate.files
    )
    refuse(workdir, mismatches(certificate, recomputed))
    return manifest, certificate


def check_hashes(workdir: pathlib.Path, names: Iterable[str], hashes: Mapping[str, str]) -> None:
    """Refuses files that have changed since they were certified."""
    changed = [name for name in names if storage.sha256(workdir / name) != hashes.get(name)]
    refuse(workdir, [f"{name} is not the file that was certified" for name in changed])


def versions() -> dict[str, str]:
    """The versions of the packages that a result depends on."""
    found = {}
    for package in ("rpb_jax", "jax", "flax", "optax", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def mismatches(stated: Any, recomputed: Any) -> list[str]:
    """Where a stored certificate is not what its evidence gives."""
    return [
        f"{where} is {said} in the certificate, but the evidence gives {found}"
        for where, said, found in storage.differences(
            storage.as_plain(stated), storage.as_plain(recomputed)
        )
        if not _close(said, found)
    ]


def refuse(workdir: pathlib.Path, problems: Sequence[str]) -> None:
    """Raises if there is any problem, and names the first few."""
    if problems:
        more = len(problems) - _PROBLEMS_SHOWN
        named = "; ".join(problems[:_PROBLEMS_SHOWN]) + (f"; and {more} more" if more > 0 else "")
        raise RpbError(f"the certificate in {workdir} does not check out: {named}")


def _against_weights(
    workdir: pathlib.Path, manifest: Manifest, evidence: Evidence
) -> Iterator[str]:
    plan = manifest.plan
    stages = [
        storage.read_gaussian(workdir / directory.weights_file(fitting.stage_name(t)))
        for t in range(len(plan.stages) + 1)
    ]
    kls = measuring.stage_kls(plan, stages)
    for t, (measured, kl) in enumerate(zip(evidence.stages, kls, strict=False), 1):
        if not _close(measured.kl, kl):
            yield f"stage {t} kl is {measured.kl} in the evidence, but the weights give {kl}"
    if kls[-1] is None and any(np.any(leaf) for leaf in jax.tree.leaves(stages[-1].std)):
        yield f"stage {len(kls)} is certified as one network, but its weights are random"
    if evidence.prior_index != measuring.prior_index(plan, stages[0]):
        yield "the prior index is not that of the weights of stage 0"
    if (evidence.fingerprints, evidence.loss) != (manifest.fingerprints, manifest.loss):
        yield "the evidence is of other data or another loss than the run was started with"


def _close(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE / 1000)
    return one == other
