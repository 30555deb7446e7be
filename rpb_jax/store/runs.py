"""A run's files: starting and resuming it, its checkpoints, its result, and checking that."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np

from rpb_jax.backend import processes, termination
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.base.trees import PyTree, by_path
from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.evidence import Evidence
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Encoder, inspection
from rpb_jax.engine import identity, provenance
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.manifests import RunManifest
from rpb_jax.engine.measuring import stage_classifiers
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.provenance import Posteriors
from rpb_jax.engine.resuming import AnotherRunError, resume
from rpb_jax.engine.setup import Setup
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.engine.workspace import REFERENCE, Progress, Workspace, stage_name
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.randomness.keys import private_key
from rpb_jax.store import start, upgrade
from rpb_jax.store.directory import (
    CERTIFICATE,
    CHECKPOINT,
    EVIDENCE,
    METRICS,
    POSTERIORS,
    BusyError,
    Directory,
    Kind,
    network_file,
    posterior_file,
    weights_file,
    with_versions,
)
from rpb_jax.training.learner import Curve, State
from rpb_jax.training.losses import check_probes, probes_of
from rpb_jax.training.prior_grid import prior_index

CHECKPOINT_SECONDS = 30.0


class Result(NamedTuple):
    """What a run ends with. `networks` are those that were drawn, by stage."""

    posteriors: Posteriors
    networks: Mapping[int, FixedNetwork]
    evidence: Evidence
    certificate: Certificate

    @classmethod
    def of(
        cls,
        manifest: RunManifest,
        posteriors: Posteriors,
        evidence: Evidence,
        certificate: Certificate,
    ) -> "Result":
        """The result of the steps, with the networks that `measure` drew."""
        plan = manifest.plan
        networks: dict[int, Any] = {}
        if plan.drawn_stages:
            drawn = stage_classifiers(manifest.key, plan, posteriors.stages, manifest.origin)
            networks = {t: drawn[t].classifier for t in plan.drawn_stages}
        evidence = dataclasses.replace(evidence, identity=manifest.identity)
        return cls(posteriors, networks, evidence, with_versions(certificate))


class RunStore(Workspace):
    """Where `train` finds a run that was begun, and leaves its own. This one is in memory."""

    def stored_encoder(self) -> Encoder | None:
        """The encoder of a run that was begun here."""
        return None

    def resumed(self, given: Given) -> Setup | None:
        """The setup of a run that was begun here. Refuses other data or settings."""
        return None

    def finished(self) -> Directory | None:
        """The directory, if it holds the run's certificate already."""
        return None

    @contextlib.contextmanager
    def opened(self, setup: Setup) -> Iterator[None]:
        """Makes ready for the work. A directory is locked, and its finished stages are read."""
        own = to_json(dataclasses.replace(setup.manifest, dataset="", reading=None)).encode()
        if processes.read_by_first(lambda: own) != own:
            raise RpbError("this process has other data or settings than process 0")
        self.total = setup.work()
        self.posteriors[stage_name(0)] = setup.first_prior
        if setup.sample.reading is not None and processes.is_first_process():
            inspection.announced(setup.sample.reading)
        yield

    def save(self, manifest: RunManifest, result: Result) -> Result:
        """Keeps the result. It comes back with the hashes of any files in its certificate."""
        return result


class RunDirectory(RunStore):
    """Keeps a run on disk: its start, finished stages, their metrics, and one checkpoint."""

    def __init__(self, directory: Directory, listener: Callable[[Progress], None] | None) -> None:
        super().__init__(listener)
        self._directory, self._last_checkpoint = directory, time.monotonic()
        self._manifest: RunManifest | None = None
        self._is_ours = directory.kind is Kind.RUN
        if self._is_ours:
            stored = directory.record(Kind.RUN.manifest, RunManifest)
            self._manifest = stored if start.is_written(directory) else None

    def stored_encoder(self) -> Encoder | None:
        return start.read_encoder(self._directory) if self._manifest else None

    def resumed(self, given: Given) -> Setup | None:
        if (manifest := self._manifest) is None:
            return None
        directory = self._directory
        start.check_identity(directory, manifest)
        encoder = start.read_encoder(directory).with_feature_map(given.feature_map)
        key = manifest.key if manifest.by_seed_alone else private_key(manifest.key)
        built = start.built_network(directory, manifest, given.model, encoder, key)
        network = start.with_stored_values(directory, built)
        prior = directory.posterior(stage_name(0), network.mean)
        try:
            setup = resume(given, manifest, encoder, network, built, prior)
        except AnotherRunError as difference:
            raise directory.holding_another(Kind.RUN, difference) from None
        check_probes(setup.loss, setup.network, start.read_loss_probes(directory))
        return setup

    def finished(self) -> Directory | None:
        return self._directory if self._manifest and self._directory.has(CERTIFICATE) else None

    @contextlib.contextmanager
    def opened(self, setup: Setup) -> Iterator[None]:
        directory = self._directory.with_identity(setup.manifest.identity)
        self._directory = directory
        with super().opened(setup), contextlib.ExitStack() as held:
            # A finished run is only read, and may lie where nothing can be written.
            if not self.finished():
                held.enter_context(directory.locked())
                held.enter_context(termination.deferred())
                if self._manifest is None:
                    self._begin(setup)
                self._read_finished_stages(setup)
            yield

    def save(self, manifest: RunManifest, result: Result) -> Result:
        if manifest.plan.prior_grid is not None:  # π_0 was chosen after stage 1.
            self._directory.write_posterior(stage_name(0), result.posteriors.stages[0])
        certificate = _write_result(self._directory, manifest.plan, result)
        self._directory.remove(CHECKPOINT)
        return result._replace(certificate=certificate)

    def keep(self, name: str, posterior: Posterior, curve: Curve = ()) -> None:
        super().keep(name, posterior)
        directory = self._directory
        # The metrics go first: if the weights then fail, the stage is redone and replaces them.
        text = directory.read(METRICS).decode(errors="replace") if directory.has(METRICS) else ""
        lines = [line for line in text.splitlines() if f'"{name}"' not in line]
        lines += [json.dumps({"name": name, **point}, default=float) for point in curve]
        directory.write(METRICS, "".join(f"{line}\n" for line in lines))
        directory.write_posterior(name, posterior)
        directory.remove(CHECKPOINT)

    def delete_run(self) -> None:
        """Removes the run's own files, the manifest last, and none that the user put there."""
        weights = map(weights_file, reversed(self.posteriors))
        for name in (CHECKPOINT, METRICS, *weights, *start.FILES, Kind.RUN.manifest):
            self._directory.remove(name)
        with contextlib.suppress(OSError):
            (self._directory.path / POSTERIORS).rmdir()

    def restore(self, name: str, start: State) -> State:
        if not self._directory.has(CHECKPOINT):
            return start
        try:
            self._directory.check_identity([CHECKPOINT])
            arrays = self._directory.arrays(CHECKPOINT)
        except RpbError as error:
            raise RpbError(f"{error}; delete it to go on from the last finished stage") from error
        if f"{name}/0" not in arrays:
            return start
        if isinstance(start, msgspec.Struct):
            return msgspec.json.decode(arrays[f"{name}/0"].tobytes(), type=type(start))
        leaves, structure = jax.tree.flatten(start)
        if [array.shape for array in arrays.values()] != [np.shape(leaf) for leaf in leaves]:
            path = self._directory.path / CHECKPOINT
            raise RpbError(f"{path} is of another optimizer; delete it to restart its stage")
        pairs = zip(arrays.values(), leaves, strict=True)
        return jax.tree.unflatten(
            structure, [a.astype(np.asarray(like).dtype) for a, like in pairs]
        )

    def checkpoint(self, name: str, state: object) -> None:
        must_stop = termination.is_requested()
        if must_stop or time.monotonic() - self._last_checkpoint >= CHECKPOINT_SECONDS:
            if isinstance(state, msgspec.Struct):
                state = np.frombuffer(msgspec.json.encode(state), np.uint8)
            leaves = {f"{name}/{i}": leaf for i, leaf in enumerate(jax.tree.leaves(state))}
            self._directory.write_arrays(CHECKPOINT, leaves)
            self._last_checkpoint = time.monotonic()
        if must_stop:
            raise termination.Terminated

    def _begin(self, setup: Setup) -> None:
        directory = self._directory
        if directory.has(Kind.RUN.manifest) and start.is_written(directory):
            raise BusyError(directory)  # It began while this one was being set up.
        if self._is_ours:
            self._check_leftovers()
        else:
            directory.refuse_foreign_files()
        probes = probes_of(setup.loss, setup.network)
        encoder = setup.sample.encoder
        start.write(directory, setup.manifest, encoder, setup.network, probes, setup.first_prior)

    def _check_leftovers(self) -> None:
        """Refuses to begin anew over the work of a run that has lost its π_0, unless it is ours."""
        directory = self._directory
        stored = directory.record(Kind.RUN.manifest, RunManifest)
        trained = map(weights_file, _distributions(stored.plan)[1:])
        left = [name for name in (*trained, CHECKPOINT, EVIDENCE) if directory.has(name)]
        if left and stored.identity != directory.identity:
            raise RpbError(
                f"{directory.path / posterior_file(0)} is missing, and {left[0]} is of a run that "
                "began otherwise: restore the file, or choose another directory"
            )

    def _read_finished_stages(self, setup: Setup) -> None:
        for name in _distributions(setup.training_plan)[1:]:
            if self._directory.has(weights_file(name)):
                self._directory.check_identity([weights_file(name)])
                self.posteriors[name] = self._directory.posterior(name, setup.network.mean)


def write_whole(
    directory: Directory, manifest: RunManifest, run: Predictor, result: Result
) -> Certificate:
    """Stores a finished run in a new directory."""
    directory = directory.with_identity(manifest.identity)
    first, *later = result.posteriors.distributions
    weights = [each.to_arrays() for each in (first, *later)]
    unmeasured = _find_unmeasured(
        result.evidence, weights, by_path(run.network.frozen), run.encoder
    )
    if unmeasured:
        raise RpbError(f"the run cannot be saved: {unmeasured[0]}")
    with directory.locked():
        directory.refuse_foreign_files()
        start.write(directory, manifest, run.encoder, run.network, run.loss_probes, first)
        for name, posterior in zip(_distributions(manifest.plan)[1:], later, strict=False):
            directory.write_posterior(name, posterior)
        return _write_result(directory, manifest.plan, result)


def read(directory: Directory) -> tuple[RunManifest, Evidence, Certificate]:
    """A finished run's records, after recomputing the hashes, the KLs and the bounds."""
    stated = directory.certificate(Kind.RUN, Certificate)
    manifest = directory.record(Kind.RUN.manifest, RunManifest)
    directory.check_hashes(_certified_files(manifest.plan), stated.files)
    evidence = directory.record(EVIDENCE, Evidence)
    _check_weights(directory, manifest, evidence)
    _check_measured(directory, manifest, evidence)
    certificate = directory.confirmed(stated, certify(manifest.plan, evidence))
    return (
        manifest,
        evidence,
        certificate.with_doubts(upgrade.doubts_about(manifest, directory.path)),
    )


def read_weights(
    directory: Directory, manifest: RunManifest, like: PyTree
) -> tuple[Posteriors, dict[int, FixedNetwork]]:
    """A finished run's distributions and drawn networks, in the shape of the parameters `like`."""
    plan = manifest.plan
    found = {name: directory.posterior(name, like) for name in _distributions(plan)}
    reference = found.pop(REFERENCE, None)
    posteriors = provenance.record_training(
        list(found.values()),
        reference,
        trainer=manifest.trainer,
        plan=plan,
        origin=manifest.origin,
        n_reserved=plan.n_reserved,
    )
    return posteriors, {t: directory.network(t, like) for t in plan.drawn_stages}


def recertified(stated: Certificate, plan: Plan, evidence: Evidence) -> Certificate:
    """A run's certificate under another budget. It keeps the versions and the doubts."""
    doubts = [alarm.cause for alarm in stated.alarms if alarm.cause]
    return dataclasses.replace(certify(plan, evidence), versions=stated.versions).with_doubts(
        doubts
    )


def _write_result(directory: Directory, plan: Plan, result: Result) -> Certificate:
    for t, network in result.networks.items():
        directory.write_arrays(network_file(t), by_path(network.params))
    directory.write(EVIDENCE, to_json(result.evidence))
    return directory.write_certificate(result.certificate, _certified_files(plan))


def _distributions(plan: Plan) -> list[str]:
    """The names of π_0 … π_T, and last that of any deterministic reference."""
    return [
        *map(stage_name, range(len(plan.stages) + 1)),
        *[REFERENCE] * bool(plan.reference_train),
    ]


def _certified_files(plan: Plan) -> list[str]:
    """The files that a certificate rests on, and holds the hashes of."""
    weights = *map(weights_file, _distributions(plan)[1:]), *map(network_file, plan.drawn_stages)
    return [Kind.RUN.manifest, EVIDENCE, *start.FILES, *weights]


def _check_measured(directory: Directory, manifest: RunManifest, evidence: Evidence) -> None:
    """Refuses evidence of another run, or of other arrays than those that are stored."""
    if evidence.identity != manifest.identity:
        directory.refuse([f"{EVIDENCE} is of another run"])
    if evidence.measured is not None:
        weights = [directory.weights(name) for name in _distributions(manifest.plan)]
        frozen = directory.arrays(start.FROZEN)
        directory.refuse(_find_unmeasured(evidence, weights, frozen, start.read_encoder(directory)))


def _find_unmeasured(
    evidence: Evidence,
    weights: Sequence[Mapping[str, np.ndarray]],
    frozen: Mapping[str, np.ndarray],
    encoder: Encoder,
) -> list[str]:
    """Says which of a run's parts are not those that its evidence was measured on."""
    if evidence.measured is None:
        return []
    found = dataclasses.replace(
        evidence.measured,
        weights=identity.hash_weights(weights),
        frozen_arrays=identity.hash_arrays(frozen),
        encoder=identity.hash_encoder(encoder),
    )
    return [
        f"the evidence was not measured with its {part}"
        for part in evidence.measured.differences(found)
    ]


def _check_weights(directory: Directory, manifest: RunManifest, evidence: Evidence) -> None:
    plan = manifest.plan
    posteriors = [directory.posterior(stage_name(t)) for t in range(len(plan.stages) + 1)]
    recomputed = stage_classifiers(manifest.key, plan, posteriors, manifest.origin)
    for (t, classifier), stated in zip(recomputed.items(), evidence.stages, strict=False):
        directory.check_stage(t, stated, classifier)
    problems = []
    spread = jax.tree.leaves(getattr(posteriors[-1], "std", 1))
    if plan.stages[-1].deterministic and any(map(np.any, spread)):
        problems.append("the last stage is certified as one network, but its weights are random")
    if evidence.prior_index != prior_index(plan.prior_grid, posteriors[0]):
        problems.append("the prior index is not that of the weights of stage 0")
    if (evidence.fingerprints, evidence.loss) != (manifest.fingerprints, manifest.loss):
        problems.append("the evidence is of other data or another loss than the run started with")
    directory.refuse(problems)
