"""A finished run's files: writing its result, and reading and checking that."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.base.trees import PyTree, flatten_by_path
from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.evidence import Evidence, Measured
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Encoder
from rpb_jax.engine import identity, provenance
from rpb_jax.engine.manifests import RunManifest
from rpb_jax.engine.measuring import make_stage_classifiers
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.provenance import Posteriors
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.engine.workspace import REFERENCE, name_stage
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.store import start, upgrade
from rpb_jax.store.directory import (
    EVIDENCE,
    Directory,
    DirectoryKind,
    StoredDistribution,
    locate_network,
    locate_weights,
    with_versions,
)
from rpb_jax.training.prior_grid import find_prior_index


class RunResult(NamedTuple):
    """What a run ends with. `networks` are those that were drawn from the posteriors, by stage."""

    posteriors: Posteriors
    networks: Mapping[int, FixedNetwork]
    evidence: Evidence
    certificate: Certificate


class RunRecords(NamedTuple):
    """The records of a finished run, which is all of it but its encoder and its weights."""

    manifest: RunManifest
    evidence: Evidence
    certificate: Certificate


def collect_result(
    manifest: RunManifest, posteriors: Posteriors, evidence: Evidence, certificate: Certificate
) -> RunResult:
    """Joins what the steps gave, and draws again any single networks that `measure` drew."""
    plan = manifest.plan
    networks = {}
    if plan.drawn_stages:
        classifiers = make_stage_classifiers(manifest.key, plan, posteriors.stages, manifest.origin)
        for t in plan.drawn_stages:
            network = classifiers[t].classifier
            assert isinstance(network, FixedNetwork)
            networks[t] = network
    evidence = dataclasses.replace(evidence, identity=manifest.identity)
    return RunResult(posteriors, networks, evidence, with_versions(certificate))


def write_run_result(directory: Directory, plan: Plan, result: RunResult) -> Certificate:
    """Stores the drawn networks, the evidence, and last the certificate with all files' hashes.

    The run's start and its posteriors must be stored already.
    """
    for t, network in result.networks.items():
        directory.write_arrays(locate_network(t), flatten_by_path(network.params))
    directory.write(EVIDENCE, to_json(result.evidence))
    return directory.write_certificate(result.certificate, _list_certified_files(plan))


def write_whole_run(
    directory: Directory, manifest: RunManifest, run: Predictor, result: RunResult
) -> Certificate:
    """Stores a finished run in a new directory. Refuses one whose parts were not measured."""
    directory = directory.with_identity(manifest.identity)
    distributions = result.posteriors.distributions
    if result.evidence.measured is not None:
        weights = [distribution.to_arrays() for distribution in distributions]
        frozen = flatten_by_path(run.network.frozen)
        problems = _find_unmeasured(result.evidence.measured, weights, frozen, run.encoder)
        if problems:
            raise RpbError(f"the run cannot be saved: {problems[0]}")
    prior, *trained = distributions
    with directory.lock():
        directory.refuse_foreign_files()
        start.save_start(directory, manifest, run.encoder, run.network, run.loss_probes, prior)
        for name, posterior in zip(list_trained_names(manifest.plan), trained, strict=False):
            directory.write_posterior(name, posterior)
        return write_run_result(directory, manifest.plan, result)


def read_run_records(directory: Directory) -> RunRecords:
    """Reads a finished run's records, after recomputing the hashes, the KLs and the bounds."""
    stated = directory.read_certificate(DirectoryKind.RUN, Certificate)
    manifest = directory.read_record(DirectoryKind.RUN.manifest, RunManifest)
    directory.check_hashes(_list_certified_files(manifest.plan), stated.files)
    evidence = directory.read_record(EVIDENCE, Evidence)
    names = [name_stage(0), *list_trained_names(manifest.plan)]
    distributions = {name: directory.read_distribution(name) for name in names}
    _check_weights(directory, manifest, evidence, distributions)
    _check_measured(directory, manifest, evidence, distributions.values())
    certificate = directory.confirm_certificate(stated, certify(manifest.plan, evidence))
    doubts = upgrade.find_overstatements(manifest, directory.path)
    return RunRecords(manifest, evidence, certificate.with_doubts(doubts))


def read_posteriors(directory: Directory, manifest: RunManifest, like: PyTree) -> Posteriors:
    """Reads a finished run's distributions, in the shape of the parameters `like`."""
    plan = manifest.plan
    stages = [directory.read_posterior(name_stage(t), like) for t in range(len(plan.stages) + 1)]
    reference = directory.read_posterior(REFERENCE, like) if plan.reference_train else None
    return provenance.record_training(
        stages,
        reference,
        trainer=manifest.trainer,
        plan=plan,
        origin=manifest.origin,
        n_reserved=plan.n_reserved,
    )


def recertify(stated: Certificate, plan: Plan, evidence: Evidence) -> Certificate:
    """Certifies a run's evidence under a plan with another δ.

    The `stated` certificate's versions are kept, and so are those of its alarms that came from
    inspecting the data, since no evidence gives them.
    """
    doubts = [alarm.cause for alarm in stated.alarms if alarm.cause]
    certificate = dataclasses.replace(certify(plan, evidence), versions=stated.versions)
    return certificate.with_doubts(doubts)


def list_trained_names(plan: Plan) -> list[str]:
    """The names of π_1 … π_T, and last that of any deterministic reference."""
    names = [name_stage(t) for t in range(1, len(plan.stages) + 1)]
    if plan.reference_train:
        names.append(REFERENCE)
    return names


def _list_certified_files(plan: Plan) -> list[str]:
    """The files that a certificate rests on, and holds the hashes of."""
    posteriors = [locate_weights(name) for name in list_trained_names(plan)]
    networks = [locate_network(t) for t in plan.drawn_stages]
    return [DirectoryKind.RUN.manifest, EVIDENCE, *start.FILES, *posteriors, *networks]


def _check_weights(
    directory: Directory,
    manifest: RunManifest,
    evidence: Evidence,
    distributions: Mapping[str, StoredDistribution],
) -> None:
    """Refuses evidence with other KLs or another prior than the stored distributions give.

    It must also be of the manifest's data and loss.
    """
    plan = manifest.plan
    posteriors = [distributions[name_stage(t)].to_posterior() for t in range(len(plan.stages) + 1)]
    recomputed = make_stage_classifiers(manifest.key, plan, posteriors, manifest.origin)
    for (t, classifier), stated in zip(recomputed.items(), evidence.stages, strict=False):
        directory.check_stage(t, stated, classifier)
    problems = []
    if plan.stages[-1].deterministic and _has_random_weights(posteriors[-1]):
        problems.append("the last stage is certified as one network, but its weights are random")
    if evidence.prior_index != find_prior_index(plan.prior_grid, posteriors[0]):
        problems.append("the prior index is not that of the weights of stage 0")
    if evidence.fingerprints != manifest.fingerprints or evidence.loss != manifest.loss:
        problems.append("the evidence is of other data or another loss than the run started with")
    directory.refuse_if_any(problems)


def _has_random_weights(posterior: Posterior) -> bool:
    """False only for a distribution whose standard deviations are all zero."""
    if not hasattr(posterior, "std"):
        return True
    return any(np.any(std) for std in jax.tree.leaves(posterior.std))


def _check_measured(
    directory: Directory,
    manifest: RunManifest,
    evidence: Evidence,
    distributions: Iterable[StoredDistribution],
) -> None:
    """Refuses evidence of another run, or of other arrays than those that are stored."""
    if evidence.identity != manifest.identity:
        directory.refuse_if_any([f"{EVIDENCE} is of another run"])
    if evidence.measured is None:  # Earlier formats do not say what was measured.
        return
    weights = [distribution.arrays for distribution in distributions]
    frozen = directory.read_arrays(start.FROZEN)
    encoder = start.read_encoder(directory)
    directory.refuse_if_any(_find_unmeasured(evidence.measured, weights, frozen, encoder))


def _find_unmeasured(
    measured: Measured,
    weights: Sequence[Mapping[str, np.ndarray]],
    frozen: Mapping[str, np.ndarray],
    encoder: Encoder,
) -> list[str]:
    """Says which of a run's parts are not those that its evidence was measured on."""
    found = dataclasses.replace(
        measured,
        weights=identity.hash_weights(weights),
        frozen_arrays=identity.hash_arrays(frozen),
        encoder=identity.hash_encoder(encoder),
    )
    return [
        f"the evidence was not measured with its {part}" for part in measured.differences(found)
    ]
