"""Where `train` keeps a run while it works: in memory, or in a directory that it can resume."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator

import jax
import msgspec
import numpy as np

from rpb_jax.backend import processes, termination
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.data import Encoder, readings
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.manifests import RunManifest
from rpb_jax.engine.resuming import AnotherRunError, restore_setup
from rpb_jax.engine.setup import Setup
from rpb_jax.engine.workspace import Progress, Workspace, name_stage
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.randomness.keys import derive_private_key
from rpb_jax.store import runs, start
from rpb_jax.store.directory import (
    CERTIFICATE,
    CHECKPOINT,
    EVIDENCE,
    METRICS,
    POSTERIORS,
    BusyError,
    Directory,
    DirectoryKind,
    locate_posterior,
    locate_weights,
)
from rpb_jax.store.runs import RunResult
from rpb_jax.training.learner import CheckpointState, Curve
from rpb_jax.training.losses import check_probes, compute_loss_probes

# The least time between two checkpoints.
CHECKPOINT_SECONDS = 30.0


class RunStore(Workspace):
    """Where `train` finds a run that was begun, and leaves its own.

    This one is in memory, and so never holds an earlier run. `RunDirectory` is the one on disk.
    """

    def read_encoder(self) -> Encoder | None:
        """The encoder of a run that was begun here, if there is one."""
        return None

    def resume(self, given: Given) -> Setup | None:
        """The setup of a run that was begun here, if there is one. Refuses other arguments."""
        return None

    def find_finished(self) -> Directory | None:
        """The directory, if it holds the run's certificate already."""
        return None

    @contextlib.contextmanager
    def open(self, setup: Setup) -> Iterator[None]:
        """Makes ready for the work. A directory is locked, and its finished stages are read."""
        _check_processes_agree(setup.manifest)
        self.total = setup.total_work
        self.posteriors[name_stage(0)] = setup.first_prior
        if setup.sample.reading is not None and processes.is_first_process():
            readings.log_reading(setup.sample.reading)
        yield

    def save(self, manifest: RunManifest, result: RunResult) -> RunResult:
        """Keeps the result. It comes back with the hashes of any files in its certificate."""
        return result


class RunDirectory(RunStore):
    """Keeps a run on disk: its start, finished stages, their metrics, and one checkpoint."""

    def __init__(self, directory: Directory, listener: Callable[[Progress], None] | None) -> None:
        """Finds out whether the directory holds a run to resume. It writes nothing yet."""
        super().__init__(listener)
        self._directory = directory
        self._last_checkpoint_time = time.monotonic()
        self._held_a_run = directory.kind is DirectoryKind.RUN
        # That of a run to resume. One that was cut short while storing its start begins anew.
        self._stored_manifest: RunManifest | None = None
        if self._held_a_run:
            manifest = directory.read_record(DirectoryKind.RUN.manifest, RunManifest)
            if start.is_saved(directory):
                self._stored_manifest = manifest

    def read_encoder(self) -> Encoder | None:
        if self._stored_manifest is None:
            return None
        return start.read_encoder(self._directory)

    def resume(self, given: Given) -> Setup | None:
        """Rebuilds the stored run's setup, if there is one. Refuses other data or settings."""
        manifest = self._stored_manifest
        if manifest is None:
            return None
        directory = self._directory
        start.check_identity(directory, manifest)
        encoder = start.read_encoder(directory).with_feature_map(given.feature_map)
        key = manifest.key if manifest.by_seed_alone else derive_private_key(manifest.key)
        built_network = start.rebuild_network(directory, manifest, given.model, encoder, key)
        network = start.load_starting_values(directory, built_network)
        prior = directory.read_posterior(name_stage(0), network.mean)
        try:
            setup = restore_setup(given, manifest, encoder, network, built_network, prior)
        except AnotherRunError as difference:
            raise directory.make_mismatch_error(DirectoryKind.RUN, difference) from None
        check_probes(setup.loss, setup.network, start.read_loss_probes(directory))
        return setup

    def find_finished(self) -> Directory | None:
        is_finished = self._stored_manifest is not None and self._directory.has(CERTIFICATE)
        return self._directory if is_finished else None

    @contextlib.contextmanager
    def open(self, setup: Setup) -> Iterator[None]:
        """Locks an unfinished run, stores a new one's start, and reads its finished stages."""
        self._directory = self._directory.with_identity(setup.manifest.identity)
        with super().open(setup), contextlib.ExitStack() as stack:
            # A finished run is only read, and may lie where nothing can be written.
            if self.find_finished() is None:
                stack.enter_context(self._directory.lock())
                stack.enter_context(termination.defer_termination())
                if self._stored_manifest is None:
                    self._begin(setup)
                self._read_finished_stages(setup)
            yield

    def save(self, manifest: RunManifest, result: RunResult) -> RunResult:
        if manifest.plan.prior_grid is not None:  # π_0 was chosen after stage 1.
            self._directory.write_posterior(name_stage(0), result.posteriors.stages[0])
        certificate = runs.write_run_result(self._directory, manifest.plan, result)
        self._directory.remove(CHECKPOINT)
        return result._replace(certificate=certificate)

    def keep(self, name: str, posterior: Posterior, curve: Curve = ()) -> None:
        super().keep(name, posterior)
        # The metrics go first: if the weights then fail, the stage is redone and replaces them.
        self._replace_metrics(name, curve)
        self._directory.write_posterior(name, posterior)
        self._directory.remove(CHECKPOINT)

    def delete_run(self) -> None:
        """Removes the run's own files, the manifest last, and none that the user put there."""
        weights = [locate_weights(name) for name in reversed(self.posteriors)]
        for name in (CHECKPOINT, METRICS, *weights, *start.FILES, DirectoryKind.RUN.manifest):
            self._directory.remove(name)
        with contextlib.suppress(OSError):  # It may hold files of the user's.
            (self._directory.path / POSTERIORS).rmdir()

    def restore(self, name: str, start: CheckpointState) -> CheckpointState:
        """The state in the checkpoint, if that is of this piece of work; or else `start`."""
        if not self._directory.has(CHECKPOINT):
            return start
        try:
            self._directory.check_identity([CHECKPOINT])
            arrays = self._directory.read_arrays(CHECKPOINT)
        except RpbError as error:
            raise RpbError(f"{error}; delete it to go on from the last finished stage") from error
        first_array = arrays.get(f"{name}/0")
        if first_array is None:
            return start
        if isinstance(start, msgspec.Struct):
            return msgspec.json.decode(first_array.tobytes(), type=type(start))

        start_leaves, structure = jax.tree.flatten(start)
        stored_shapes = [array.shape for array in arrays.values()]
        if stored_shapes != [np.shape(leaf) for leaf in start_leaves]:
            path = self._directory.path / CHECKPOINT
            raise RpbError(f"{path} is of another optimizer; delete it to restart its stage")
        leaves = [
            array.astype(np.asarray(leaf).dtype)
            for array, leaf in zip(arrays.values(), start_leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, leaves)

    def checkpoint(self, name: str, state: object) -> None:
        """Stores the state if a checkpoint is due, or if the process was asked to end.

        Its leaves are stored by position, and a `msgspec.Struct` as the bytes of its JSON.
        """
        must_stop = termination.is_requested()
        is_due = time.monotonic() - self._last_checkpoint_time >= CHECKPOINT_SECONDS
        if must_stop or is_due:
            if isinstance(state, msgspec.Struct):
                state = np.frombuffer(msgspec.json.encode(state), np.uint8)
            leaves = {f"{name}/{i}": leaf for i, leaf in enumerate(jax.tree.leaves(state))}
            self._directory.write_arrays(CHECKPOINT, leaves)
            self._last_checkpoint_time = time.monotonic()
        if must_stop:
            raise termination.Terminated

    def _replace_metrics(self, name: str, curve: Curve) -> None:
        """Writes a line for each point of the curve, in place of any earlier lines of this name."""
        text = ""
        if self._directory.has(METRICS):
            text = self._directory.read(METRICS).decode(errors="replace")
        lines = [line for line in text.splitlines() if f'"{name}"' not in line]
        lines += [json.dumps({"name": name, **point}, default=float) for point in curve]
        self._directory.write(METRICS, "".join(f"{line}\n" for line in lines))

    def _begin(self, setup: Setup) -> None:
        """Stores the start of a new run, if that overwrites nothing. The lock must be held."""
        directory = self._directory
        if directory.has(DirectoryKind.RUN.manifest) and start.is_saved(directory):
            raise BusyError(directory)  # Another began while this one was being set up.
        if self._held_a_run:
            self._check_leftovers()
        else:
            directory.refuse_foreign_files()
        network = setup.network
        probes = compute_loss_probes(setup.loss, network)
        encoder = setup.sample.encoder
        start.save_start(directory, setup.manifest, encoder, network, probes, setup.first_prior)

    def _check_leftovers(self) -> None:
        """Refuses to begin anew over the work of a run that has lost its π_0, unless it is ours."""
        directory = self._directory
        stored = directory.read_record(DirectoryKind.RUN.manifest, RunManifest)
        trained = [locate_weights(name) for name in runs.list_trained_names(stored.plan)]
        leftovers = [name for name in (*trained, CHECKPOINT, EVIDENCE) if directory.has(name)]
        if leftovers and stored.identity != directory.identity:
            raise RpbError(
                f"{directory.path / locate_posterior(0)} is missing, and {leftovers[0]} is of a "
                "run that began otherwise: restore the file, or choose another directory"
            )

    def _read_finished_stages(self, setup: Setup) -> None:
        """Adds the stored posteriors to the workspace, so that `fit` skips their stages."""
        for name in runs.list_trained_names(setup.training_plan):
            if self._directory.has(locate_weights(name)):
                self._directory.check_identity([locate_weights(name)])
                self.posteriors[name] = self._directory.read_posterior(name, setup.network.mean)


def _check_processes_agree(manifest: RunManifest) -> None:
    """Refuses a process whose run is not process 0's. Their files may have other paths."""
    decided = to_json(dataclasses.replace(manifest, dataset="", reading=None)).encode()
    if processes.read_by_first(lambda: decided) != decided:
        raise RpbError("this process has other data or settings than process 0")
