"""A run's directory while it is being written: starting, resuming, checkpoints and the result.

Of several processes, the first alone reads and writes it.
"""

import contextlib
import dataclasses
import json
import pathlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import msgspec
import numpy as np

from rpb_jax import files
from rpb_jax.backend import termination
from rpb_jax.backend.processes import from_first_process, is_first_process
from rpb_jax.certificates import Certificate, Evidence
from rpb_jax.data import Encoder
from rpb_jax.engine import stages
from rpb_jax.engine.journal import Journal, Progress
from rpb_jax.engine.predicting import loss_probes
from rpb_jax.engine.provenance import Posteriors
from rpb_jax.engine.spec import Begun, Spec
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.errors import RpbError
from rpb_jax.keys import private_key, seed_key
from rpb_jax.posteriors import Posterior
from rpb_jax.store import checks, finished_runs, layout, records, start
from rpb_jax.store.run_manifest import RunManifest
from rpb_jax.training.learner import Curve, State

CHECKPOINT_SECONDS = 30.0
# Relative to an array's largest entry: above other hardware's rounding, below another start.
_SAME_START = 1e-2


def earlier_manifest(workdir: pathlib.Path | None) -> RunManifest | None:
    """The manifest of a run that was started in this directory before, in every process."""
    if workdir is None:
        return None
    path = workdir / layout.RUN_MANIFEST
    found = records.read_record(path, RunManifest) if is_first_process() and path.exists() else None
    return records.shared_between_processes(found, RunManifest)


def begun(workdir: pathlib.Path | None) -> Begun | None:
    """What a run that was started in this directory before has settled, in every process."""
    if workdir is None or (manifest := earlier_manifest(workdir)) is None:
        return None
    stored = None
    if is_first_process() and _has_its_start(workdir):
        stored = records.read_record(workdir / layout.PREPROCESSING, dict)
    stored = records.shared_between_processes(stored, dict)
    return manifest.begun(None if stored is None else Encoder.from_json(stored))


def _has_its_start(workdir: pathlib.Path) -> bool:
    return any((workdir / name).exists() for name in (layout.CERTIFICATE, layout.posterior_file(0)))


@contextlib.contextmanager
def opened(
    workdir: pathlib.Path | None,
    spec: Spec,
    manifest: RunManifest,
    listener: Callable[[Progress], None] | None,
) -> Iterator[tuple[Spec, Journal]]:
    """Locks the directory and starts or resumes the run in it.

    Yields:
      The spec with the stored frozen arrays, and the journal that keeps its work. Without a
      directory, that is the spec as it came and a journal that keeps nothing.
    """
    first = records.shared_between_processes(manifest, RunManifest)
    if first is None or first.essentials() != manifest.essentials():
        raise RpbError("this process has other data or settings than process 0")
    if workdir is None:
        yield spec, Journal(listener, spec.work())
        return
    # A finished run is only read, and may lie where nothing can be written.
    writes = is_first_process() and not (workdir / layout.CERTIFICATE).exists()
    with records.locked(workdir) if writes else contextlib.nullcontext():
        frozen = _start_or_resume(workdir, spec, manifest) if is_first_process() else None
        frozen = from_first_process(frozen, spec.prepared.network.frozen)
        journal = _DirectoryJournal(workdir, manifest, listener, spec.work())
        with termination.deferred():
            yield spec.with_frozen(frozen), journal


def write_result(
    workdir: pathlib.Path,
    manifest: RunManifest,
    posteriors: Posteriors,
    networks: Mapping[int, FixedNetwork],
    evidence: Evidence,
    certificate: Certificate,
) -> Certificate:
    """Stores what is left to store, and last the certificate, which it returns with the hashes."""
    if manifest.plan.prior_grid is not None:
        records.write_posterior(workdir / layout.posterior_file(0), posteriors.stages[0])
    for t in finished_runs.drawn_stages(manifest.plan):
        records.write_arrays(workdir / layout.network_file(t), networks[t].to_arrays())
    records.write_record(workdir / layout.EVIDENCE, evidence)
    hashes = checks.hashes(workdir, finished_runs.certified_files(manifest.plan))
    certificate = dataclasses.replace(certificate, files=hashes)
    files.write_text(workdir / layout.CERTIFICATE, certificate.to_json())
    (workdir / layout.CHECKPOINT).unlink(missing_ok=True)
    return certificate


def _start_or_resume(workdir: pathlib.Path, spec: Spec, manifest: RunManifest) -> Any:
    """Returns the frozen arrays that the run started with."""
    if (workdir / layout.RUN_MANIFEST).exists():
        stored = records.read_record(workdir / layout.RUN_MANIFEST, RunManifest)
        for difference in stored.differences(manifest):
            raise layout.holding_another(workdir, f"a run with {difference}")
    else:
        layout.refuse_foreign_files(workdir)

    key, encoder = seed_key(manifest.seed), spec.prepared.sample.encoder
    prior = stages.first_prior(private_key(key, manifest.format), spec.learner)
    network = start.starting_at(spec.prepared.network, prior)
    is_finished = (workdir / layout.CERTIFICATE).exists()
    if not _has_its_start(workdir):
        start.write(workdir, manifest, encoder, network, loss_probes(spec.loss, network), prior)
        return network.frozen

    start.check_loss(workdir, spec.loss)
    stored_network = start.with_stored_values(workdir, network)
    start.check_model(workdir, network)
    pairs = zip(jax.tree.leaves(stored_network), jax.tree.leaves(network), strict=True)
    if not is_finished and not all(_alike(*pair) for pair in pairs):
        raise RpbError(f"the run in {workdir} started from other weights: pass the same model")
    return stored_network.frozen


def _alike(stored: Any, now: Any) -> bool:
    stored, now = np.asarray(stored, np.float64), np.asarray(now, np.float64)
    slack = _SAME_START * np.max(np.abs(stored), where=np.isfinite(stored), initial=0)
    return np.allclose(stored, now, 0, slack, equal_nan=True)


class _DirectoryJournal(Journal):
    """Keeps finished stages, their training metrics, and one checkpoint."""

    def __init__(
        self,
        workdir: pathlib.Path,
        manifest: RunManifest,
        listener: Callable[[Progress], None] | None,
        total: float,
    ) -> None:
        super().__init__(listener, total)
        self._workdir, self._plan = workdir, manifest.plan
        self._last_checkpoint = time.monotonic()

    def finished(self, name: str, like: Posterior) -> Posterior | None:
        path = self._workdir / layout.weights_file(name)
        found = (
            records.read_posterior(path, like.mean)
            if is_first_process() and path.exists()
            else None
        )
        return from_first_process(found, like)

    def keep(self, name: str, posterior: Posterior, curve: Curve) -> None:
        if not is_first_process():
            return
        # The metrics go first: if the weights then fail, the stage is redone and replaces them.
        path = self._workdir / layout.METRICS
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        lines = [line for line in lines if f'"{name}"' not in line]
        lines += [json.dumps({"name": name, **point}, default=float) for point in curve]
        files.write_text(path, "".join(f"{line}\n" for line in lines))
        records.write_posterior(self._workdir / layout.weights_file(name), posterior)
        (self._workdir / layout.CHECKPOINT).unlink(missing_ok=True)

    def discard(self) -> None:
        """Removes the run's own files, the manifest last, and none that the user put there."""
        if not is_first_process():
            return
        certified = reversed(finished_runs.certified_files(self._plan))
        for name in (layout.CHECKPOINT, layout.METRICS, *certified):
            if name != layout.EVIDENCE:
                (self._workdir / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (self._workdir / layout.POSTERIORS).rmdir()

    def restore(self, name: str, start: State) -> State:
        found = self._read_checkpoint(name, start) if is_first_process() else None
        if isinstance(start, msgspec.Struct):
            restored = records.shared_between_processes(found, type(start))
        else:
            restored = from_first_process(found, start)
        return start if restored is None else restored

    def checkpoint(self, name: str, state: object) -> None:
        must_stop = termination.is_requested()
        is_due = time.monotonic() - self._last_checkpoint >= CHECKPOINT_SECONDS
        if is_first_process() and (must_stop or is_due):
            if isinstance(state, msgspec.Struct):
                state = np.frombuffer(msgspec.json.encode(state), np.uint8)
            leaves = {f"{name}/{i}": leaf for i, leaf in enumerate(jax.tree.leaves(state))}
            records.write_arrays(self._workdir / layout.CHECKPOINT, leaves)
            self._last_checkpoint = time.monotonic()
        if must_stop:
            raise termination.Terminated

    def _read_checkpoint(self, name: str, start: State) -> State | None:
        path = self._workdir / layout.CHECKPOINT
        try:
            arrays = records.read_arrays(path) if path.exists() else {}
        except RpbError as error:
            raise RpbError(f"{error}; delete it to go on from the last finished stage") from error
        if f"{name}/0" not in arrays:
            return None
        if isinstance(start, msgspec.Struct):
            return msgspec.json.decode(arrays[f"{name}/0"].tobytes(), type=type(start))
        leaves, structure = jax.tree.flatten(start)
        if [array.shape for array in arrays.values()] != [np.shape(leaf) for leaf in leaves]:
            raise RpbError(f"{path} is of another optimizer; delete it to restart its stage")
        pairs = zip(arrays.values(), leaves, strict=True)
        return jax.tree.unflatten(
            structure, [a.astype(np.asarray(like).dtype) for a, like in pairs]
        )
