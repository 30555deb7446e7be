"""A stream's files: its start, each batch, and checking them."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rpb_jax.backend.processes import suspend_users_mesh
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import as_plain, to_json
from rpb_jax.base.trees import flatten_by_path
from rpb_jax.certificates.stream import certify_update
from rpb_jax.certificates.stream_records import BatchEvidence, StreamCertificate
from rpb_jax.data import Reading
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.engine import inputs, stages
from rpb_jax.engine.identity import add_identity
from rpb_jax.engine.keywords import BackboneLike, FeatureMapLike, ModelLike
from rpb_jax.engine.manifests import StreamManifest
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.engine.workspace import name_stage
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.randomness.keys import make_seed_key
from rpb_jax.store import start, upgrade
from rpb_jax.store.directory import (
    BATCHES,
    CERTIFICATE,
    Directory,
    DirectoryKind,
    locate_network,
    locate_posterior,
    with_versions,
)
from rpb_jax.streaming.repeats import RowHashes
from rpb_jax.streaming.state import Stream
from rpb_jax.streaming.updating import derive_batch_key
from rpb_jax.training import own_functions
from rpb_jax.training.losses import ZERO_ONE, Loss, check_probes

Loaded = TypeVar("Loaded")
# The parts of a certificate that the next update builds on.
_SEALED_FIELDS = ("stages", "history", "best_stage", "alarms", "assumptions", "loss")


class StreamRecords(NamedTuple):
    """What a stream was started with, and its certificate as of its last batch."""

    manifest: StreamManifest
    certificate: StreamCertificate


class _Replay(NamedTuple):
    """What a stream's batches give when they are certified again from the first on.

    Attributes:
      stated: The stored certificate, which they confirm.
      today: The one that this release makes of them. Only for format 1 are its bounds others.
    """

    stated: StreamCertificate
    today: StreamCertificate


@dataclasses.dataclass(frozen=True)
class _BatchReading:
    """The field of a batch's file that says how its source was read."""

    reading: Reading | None = None


def verify(workdir: str | os.PathLike[str]) -> StreamCertificate:
    """Returns a stream's certificate if it checks out, and raises `RpbError` naming what does not.

    It recomputes every hash, every KL, and the certificate of every date. It needs neither the
    batches nor the model, and so cannot show that the counts are true.

    Args:
      workdir: The stream's directory.
    """
    return read_stream(Directory.at(workdir)).certificate


@suspend_users_mesh()
def load(
    workdir: str | os.PathLike[str],
    model: ModelLike | None = None,
    *,
    loss: Loss | str = ZERO_ONE,
    feature_map: FeatureMapLike | None = None,
    backbone: BackboneLike | None = None,
) -> Stream:
    """Opens a stream, after the checks of `verify`, to predict with it or to update it in memory.

    Args:
      workdir: The stream's directory.
      model: Its model, unless that is a built-in model.
      loss: Its loss, for further updates, unless that is a built-in loss.
      feature_map: Its feature map, if that is a function of your own.
      backbone: Its backbone, if that is no longer where the stream found it.
    """
    directory = Directory.at(workdir)
    given_map = inputs.as_optional_feature_map(feature_map, backbone)
    given_loss = inputs.as_loss(loss)

    def open_stream() -> Stream:
        read_stream(directory)
        manifest, certificate = read_for_update(directory)
        return restore_stream(directory, manifest, certificate, model, given_loss, given_map)

    return _read_between_updates(directory, open_stream)


def read_stream(directory: Directory) -> StreamRecords:
    """Reads a stream's records as they are stated, after the checks of `verify`."""

    def check_stream() -> StreamRecords:
        manifest, stated = _read_stated(directory)
        return StreamRecords(manifest, _replay_batches(directory, manifest, stated).stated)

    return _read_between_updates(directory, check_stream)


def read_for_update(directory: Directory) -> StreamRecords:
    """Reads the records that the next update builds on.

    If the certificate is as the last update left it, that takes a bounded time. Otherwise it
    is checked in full, and computed anew from all batches.
    """
    manifest, stated = _read_stated(directory)
    row_hashes_file = _locate_row_hashes(len(stated.history))
    directory.check_hashes([row_hashes_file], stated.files)
    stored_seal = directory.read_arrays(row_hashes_file).get("seal", ())
    if np.array_equal(stored_seal, _compute_seal(directory.read(CERTIFICATE))):
        return StreamRecords(manifest, stated)
    replayed = _replay_batches(directory, manifest, stated).today
    certificate = dataclasses.replace(replayed, files=stated.files, versions=stated.versions)
    return StreamRecords(manifest, certificate)


def make_empty_certificate(manifest: StreamManifest) -> StreamCertificate:
    """The stream's certificate before its first batch."""
    empty = StreamCertificate.empty(manifest.budget)
    return dataclasses.replace(empty, loss=manifest.loss, assumptions=manifest.assumptions)


def restore_stream(
    directory: Directory,
    manifest: StreamManifest,
    certificate: StreamCertificate,
    model: ModelLike | None,
    loss: Loss,
    feature_map: FeatureMap | None,
) -> Stream:
    """Makes the `Stream` with these records. A stage's weights are read and checked when used."""
    stored = start.restore_start(directory, manifest, model, feature_map)
    loss = inputs.as_loss(loss, manifest.loss)
    if loss.name == manifest.loss:
        check_probes(loss, stored.network, stored.loss_probes)

    def read_posterior(t: int) -> Posterior:
        if t > 0:  # π_0 was checked with the start, and is there before any certificate.
            directory.check_hashes([locate_posterior(t)], certificate.files)
        return directory.read_posterior(name_stage(t), stored.network.mean)

    def read_network(t: int) -> FixedNetwork:
        directory.check_hashes([locate_network(t)], certificate.files)
        return directory.read_network(t, stored.network.mean)

    seen = RowHashes()
    reading = None
    if certificate.history:
        seen = _read_row_hashes(directory, len(certificate.history))
        reading = read_batch_reading(directory, number=1)
    n_stages = len(certificate.stages)
    n_drawn = n_stages if certificate.classifier == "single" else 0
    return Stream(
        **stored._asdict(),
        certificate=certificate,
        posteriors=_LazyStages(range(n_stages + 1), read_posterior),
        networks=_LazyStages(range(1, n_drawn + 1), read_network),
        seen=seen,
        reading=reading,
        loss=loss,
        classes=stored.encoder.classes if manifest.classes else manifest.classes,
        scaling=manifest.scaling,
        preset=manifest.preset,
        settings=manifest.settings,
        copy_rule=manifest.copy_rule,
    )


def read_batch_reading(directory: Directory, number: int) -> Reading | None:
    """Reads the account of how a batch's data were read, if it was kept. Batches count from 1."""
    return directory.read_record(locate_batch(number), _BatchReading).reading


def write_stream_start(directory: Directory, stream: Stream, seed: int) -> StreamManifest:
    """Stores what the first batch has fixed, and returns the manifest."""
    assert stream.copy_rule is not None
    manifest = StreamManifest(
        seed=seed,
        copy_rule=stream.copy_rule,
        budget=stream.certificate.budget,
        model=stream.model.definition if stream.model.is_built_in else stream.network.name,
        stock_model=stream.model.is_built_in,
        frozen=tuple(stream.model.frozen),
        loss=stream.loss.name,
        preset=stream.preset,
        scaling=stream.scaling,
        classes=None if stream.classes is None else tuple(map(str, stream.classes)),
        settings=record_settings(stream.settings),
        assumptions=stream.certificate.assumptions,
    )
    prior = stream.posteriors[0]
    manifest = add_identity(manifest, stream.encoder, stream.network, stream.loss, prior)
    start.save_start(directory, manifest, stream.encoder, stream.network, stream.loss_probes, prior)
    return manifest


def write_batch(
    directory: Directory, stream: Stream, evidence: BatchEvidence, reading: Reading
) -> StreamCertificate:
    """Stores the update that has just given this stream. It counts once its certificate is stored.

    Returns that certificate, with the hashes of the stream's files.
    """
    certificate = stream.certificate
    number = len(certificate.history)
    t = len(certificate.stages)
    batch_file = locate_batch(number)
    row_hashes_file = _locate_row_hashes(number)
    batch_record = as_plain(evidence) | {"reading": reading, "identity": directory.identity}
    directory.write(batch_file, to_json(batch_record))
    seal = _compute_seal(certificate.to_json())
    directory.write_arrays(row_hashes_file, {**stream.seen._asdict(), "seal": seal})
    new_files = [batch_file, row_hashes_file]
    if evidence.kl is not None:  # The batch has trained a stage.
        directory.write_posterior(name_stage(t), stream.posteriors[t])
        new_files.append(locate_posterior(t))
    if evidence.log_ratio is not None:  # One network was drawn from it.
        directory.write_arrays(locate_network(t), flatten_by_path(stream.networks[t].params))
        new_files.append(locate_network(t))
    if number == 1:
        new_files += [DirectoryKind.STREAM.manifest, *start.FILES]

    earlier_hashes = dict(certificate.files)
    earlier_hashes.pop(_locate_row_hashes(number - 1), None)
    certificate = with_versions(dataclasses.replace(certificate, files=earlier_hashes))
    return directory.write_certificate(certificate, new_files)


def remove_outdated(directory: Directory, certificate: StreamCertificate) -> None:
    """Removes the row hashes that the last update has replaced."""
    directory.remove(_locate_row_hashes(len(certificate.history) - 1))


def record_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as JSON can hold them: of a function of the user's own, only its kind."""
    return {
        name: own_functions.name_function_kind(name) if own_functions.is_own(value) else value
        for name, value in settings.items()
    }


def locate_batch(number: int) -> str:
    """The file that holds the evidence of a batch. Batches count from 1."""
    return f"{BATCHES}/batch_{number}.json"


def _locate_row_hashes(number: int) -> str:
    """The file with the hashes of the rows up to this batch, and that of `_compute_seal`."""
    return f"{BATCHES}/seen_{number}.npz"


def _read_row_hashes(directory: Directory, number: int) -> RowHashes:
    arrays = directory.read_arrays(_locate_row_hashes(number))
    return RowHashes(**{name: arrays[name] for name in RowHashes._fields if name in arrays})


def _read_between_updates(directory: Directory, read_files: Callable[[], Loaded]) -> Loaded:
    """Reads a stream without its lock, and starts again if an update finished meanwhile.

    An update removes the row hashes that the certificate before it names.
    """

    def read_certificate() -> bytes | None:
        return directory.read(CERTIFICATE) if directory.has(CERTIFICATE) else None

    while True:
        before = read_certificate()
        try:
            return read_files()
        except RpbError:
            if read_certificate() == before:
                raise


def _compute_seal(certificate_text: str | bytes) -> np.ndarray:
    """Hashes the parts of a certificate that the next update builds on.

    If the hash is still the stored one then, that update need not replay every batch.
    """
    fields = json.loads(certificate_text)
    parts = to_json([fields.get(name) for name in _SEALED_FIELDS])
    return np.frombuffer(hashlib.sha256(parts.encode()).digest(), np.uint8)


def _read_stated(directory: Directory) -> StreamRecords:
    """Reads the records and checks that they belong together. No batch is checked yet."""
    stated = directory.read_certificate(DirectoryKind.STREAM, StreamCertificate)
    directory.check_hashes(start.FILES, stated.files)
    manifest = directory.read_record(DirectoryKind.STREAM.manifest, StreamManifest)
    is_too_old = stated.format_version < manifest.format_version
    if not stated.history or stated.budget != manifest.budget or is_too_old:
        directory.refuse_if_any(["its budget, its history or its format is not the stream's"])
    return StreamRecords(manifest, stated)


@suspend_users_mesh()
def _replay_batches(
    directory: Directory, manifest: StreamManifest, stated: StreamCertificate
) -> _Replay:
    """Certifies all batches again. Refuses a stated certificate that they do not give."""
    batches = _read_checked_batches(directory, manifest, stated)
    empty = make_empty_certificate(manifest)
    today = functools.reduce(certify_update, batches, empty)
    as_released = upgrade.replay_format_1(stated, empty, batches) or today
    return _Replay(stated=directory.confirm_certificate(stated, as_released), today=today)


def _read_checked_batches(
    directory: Directory, manifest: StreamManifest, stated: StreamCertificate
) -> list[BatchEvidence]:
    """Reads the evidence of all batches, and checks it against the hashes and the weights."""
    batch_numbers = range(1, len(stated.history) + 1)
    stage_numbers = range(1, len(stated.stages) + 1)
    files = [locate_posterior(t) for t in stage_numbers]
    files += [locate_batch(number) for number in batch_numbers]
    files.append(_locate_row_hashes(batch_numbers[-1]))
    if stated.classifier == "single":
        files += [locate_network(t) for t in stage_numbers]
    directory.check_hashes(files, stated.files)

    batches = [
        directory.read_record(locate_batch(number), BatchEvidence) for number in batch_numbers
    ]
    t = 0
    prior = directory.read_posterior(name_stage(t))
    for number, batch in enumerate(batches, 1):
        if batch.kl is None:  # It was only scored, and trained no stage.
            continue
        t += 1
        posterior = directory.read_posterior(name_stage(t))
        key = derive_batch_key(make_seed_key(manifest.seed), number, batch.fingerprint or "")
        recomputed = stages.make_stage_classifier(key, t, posterior, prior, stated.classifier)
        directory.check_stage(t, batch, recomputed)
        prior = posterior
    return batches


@dataclasses.dataclass(frozen=True, eq=False)
class _LazyStages(Mapping[int, Loaded], Generic[Loaded]):
    """A mapping from the stages' `numbers` that calls `read` each time that it is asked for one."""

    numbers: range
    read: Callable[[int], Loaded]

    def __getitem__(self, t: int) -> Loaded:
        if t not in self.numbers:
            raise KeyError(t)
        return self.read(t)

    def __contains__(self, t: object) -> bool:
        return t in self.numbers

    def __iter__(self) -> Iterator[int]:
        return iter(self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)
