"""Reads a finished run's directory, and checks it without the data or the model."""

import dataclasses
import pathlib
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.certificates import Certificate, Evidence, Plan, certify
from rpb_jax.certificates.ledger import joint_confidence
from rpb_jax.certificates.wording import percent
from rpb_jax.data.messages import warn
from rpb_jax.engine.fitting import REFERENCE
from rpb_jax.engine.measuring import certified_stages
from rpb_jax.errors import RpbError
from rpb_jax.keys import seed_key
from rpb_jax.store import checks, layout, records, start
from rpb_jax.store.run_manifest import RunManifest
from rpb_jax.training.prior_grid import prior_index


class FinishedRun(NamedTuple):
    """The records of a run that checks out."""

    manifest: RunManifest
    evidence: Evidence
    certificate: Certificate


def read(workdir: pathlib.Path) -> FinishedRun:
    """Recomputes the hashes, the KLs from the weights, and the bounds from the counts."""
    layout.refuse_predictions(workdir)
    if layout.is_stream(workdir):
        raise RpbError(f"{workdir} holds a stream: open it with rpb_jax.streams")
    if not (workdir / layout.CERTIFICATE).exists():
        if (workdir / layout.RUN_MANIFEST).exists():
            raise RpbError(f"the run in {workdir} is unfinished: repeat its `rpb train` command")
        if layout.holds_sweep(workdir) or layout.seed_folders(workdir):
            raise RpbError(f"{workdir} holds several runs: name the folder of one, such as seed_0")
        raise RpbError(f"{workdir} holds no run: there is no {layout.CERTIFICATE}")
    stated = records.read_record(workdir / layout.CERTIFICATE, Certificate)
    checks.check_hashes(workdir, [layout.RUN_MANIFEST], stated.files)
    manifest = records.read_record(workdir / layout.RUN_MANIFEST, RunManifest)
    checks.check_hashes(workdir, certified_files(manifest.plan), stated.files)
    evidence = records.read_record(workdir / layout.EVIDENCE, Evidence)
    _check_weights(workdir, manifest, evidence)
    certificate = checks.checked_certificate(workdir, stated, certify(manifest.plan, evidence))
    # Where the release that made a run stated more than it had shown.
    n_read = manifest.choices.n_read
    if any(stage.evaluate and stage.evaluate.start < n_read for stage in manifest.plan.stages):
        cause = f"Its plan evaluates on some of the {n_read} examples that its pilot read."
        certificate = certificate._doubted([f"{cause} Train again in a new directory."])
    if not manifest.format.states_terms:
        _warn_of_other_seeds(workdir, manifest)
    return FinishedRun(manifest, evidence, certificate)


def certified_files(plan: Plan) -> list[str]:
    """The files that a certificate rests on, and holds the hashes of."""
    weights = [layout.posterior_file(t + 1) for t in range(len(plan.stages))]
    weights += [layout.weights_file(REFERENCE)] if plan.reference_train else []
    weights += map(layout.network_file, drawn_stages(plan))
    return [layout.RUN_MANIFEST, layout.EVIDENCE, *start.FILES, *weights]


def recertified(stated: Certificate, plan: Plan, evidence: Evidence) -> Certificate:
    """A run's certificate under another budget. It keeps the versions and the doubts."""
    doubts = [alarm.cause for alarm in stated.alarms if alarm.cause]
    return dataclasses.replace(certify(plan, evidence), versions=stated.versions)._doubted(doubts)


def drawn_stages(plan: Plan) -> list[int]:
    """The stages that one network was drawn from."""
    random = [t for t, stage in enumerate(plan.stages, 1) if not stage.deterministic]
    return random if plan.classifier == "single" else []


def _warn_of_other_seeds(workdir: pathlib.Path, manifest: RunManifest) -> None:
    # `--keep_best` left no trace but a δ of its own, which a user may also have given.
    folder, plan = workdir.resolve(), manifest.plan
    runs = len(list(folder.parent.glob(f"seed_*/{layout.RUN_MANIFEST}")))
    if runs > 1 and folder.name == f"seed_{manifest.seed}" and (manifest.config or {}).get("delta"):
        joint = max(0, joint_confidence([(plan.ledger.delta, plan.ledger.delta_mc)] * runs))
        warn(
            f"{workdir} is one of {runs} seeds. If it was picked as the best of them, its "
            f"certificate holds with {percent(joint)} confidence, and not with the one it states."
        )


def _check_weights(workdir: pathlib.Path, manifest: RunManifest, evidence: Evidence) -> None:
    plan = manifest.plan
    files = map(layout.posterior_file, range(len(plan.stages) + 1))
    posteriors = [records.read_posterior(workdir / name) for name in files]
    recomputed = certified_stages(seed_key(manifest.seed), plan, posteriors, manifest.origin)
    for t, pair in enumerate(zip(evidence.stages, recomputed, strict=False), 1):
        checks.check_stage(workdir, t, *pair)
    problems = []
    spread = jax.tree.leaves(getattr(posteriors[-1], "std", 1))
    if plan.stages[-1].deterministic and any(map(np.any, spread)):
        problems.append("the last stage is certified as one network, but its weights are random")
    if evidence.prior_index != prior_index(plan.prior_grid, posteriors[0]):
        problems.append("the prior index is not that of the weights of stage 0")
    if (evidence.fingerprints, evidence.loss) != (manifest.fingerprints, manifest.loss):
        problems.append("the evidence is of other data or another loss than the run started with")
    checks.refuse(workdir, problems)
