"""A stream's files: its start, each batch, and checking them."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import as_plain, to_json
from rpb_jax.base.trees import by_path
from rpb_jax.certificates.stream import certify_update
from rpb_jax.certificates.stream_records import BatchEvidence, StreamCertificate
from rpb_jax.data import Reading
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.engine import inputs, stages
from rpb_jax.engine.identity import add_identity
from rpb_jax.engine.manifests import StreamManifest
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.engine.workspace import stage_name
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.randomness.keys import seed_key
from rpb_jax.store import start, upgrade
from rpb_jax.store.directory import (
    BATCHES,
    CERTIFICATE,
    Directory,
    Kind,
    network_file,
    posterior_file,
    with_versions,
)
from rpb_jax.streaming.repeats import RowHashes
from rpb_jax.streaming.state import Stream
from rpb_jax.streaming.updating import batch_key
from rpb_jax.training import own_functions
from rpb_jax.training.losses import ZERO_ONE, Loss, check_probes

Value = TypeVar("Value")
# The parts of a certificate that the next update builds on.
_BUILT_ON = "stages", "history", "best_stage", "alarms", "assumptions", "loss"


@dataclasses.dataclass(frozen=True)
class _BatchAccount:
    reading: Reading | None = None


def verify(workdir: str | os.PathLike[str]) -> StreamCertificate:
    """Recomputes every hash, every KL, and the certificate of every date, or names what differs.

    Args:
      workdir: The stream's directory.
    """
    return read(Directory.at(workdir))[1]


@without_users_mesh()
def load(
    workdir: str | os.PathLike[str],
    model: Any = None,
    *,
    loss: Loss = ZERO_ONE,
    feature_map: Any = None,
    backbone: Any = None,
) -> Stream:
    """Opens a stream, after `verify`.

    Args:
      workdir: The stream's directory.
      model: Its model, unless that is a built-in model.
      loss: Its loss, for further updates, unless that is a built-in loss.
      feature_map: As for `load_run`.
      backbone: As for `load_run`.
    """
    directory = Directory.at(workdir)
    feature_map = inputs.given_feature_map(feature_map, backbone)
    loss = inputs.as_loss(loss)

    def open_stream() -> Stream:
        read(directory)
        manifest, certificate = read_to_go_on(directory)
        return as_stream(directory, manifest, certificate, model, loss, feature_map)

    return _read_between_updates(directory, open_stream)


def read(directory: Directory) -> tuple[StreamManifest, StreamCertificate]:
    """A stream's records as they are stated, after the checks of `verify`."""

    def check_stream() -> tuple[StreamManifest, StreamCertificate]:
        manifest, stated = _stated(directory)
        return manifest, _replayed(directory, manifest, stated)[0]

    return _read_between_updates(directory, check_stream)


def read_to_go_on(directory: Directory) -> tuple[StreamManifest, StreamCertificate]:
    """The records that the next update builds on.

    If the certificate is as the last update left it, that takes a bounded time. Otherwise it
    is checked in full, and computed anew from all batches.
    """
    manifest, stated = _stated(directory)
    directory.check_hashes([seen := _seen_file(len(stated.history))], stated.files)
    if np.array_equal(directory.arrays(seen).get("seal", ()), _seal(directory.read(CERTIFICATE))):
        return manifest, stated
    replayed = _replayed(directory, manifest, stated)[1]
    return manifest, dataclasses.replace(replayed, files=stated.files, versions=stated.versions)


def unstarted(manifest: StreamManifest) -> StreamCertificate:
    """The stream's certificate before its first batch."""
    empty = StreamCertificate.empty(manifest.budget)
    return dataclasses.replace(empty, loss=manifest.loss, assumptions=manifest.assumptions)


def as_stream(
    directory: Directory,
    manifest: StreamManifest,
    certificate: StreamCertificate,
    model: Any,
    loss: Loss,
    feature_map: FeatureMap | None,
) -> Stream:
    """The stream with these records. A stage's weights are read and checked as they are used."""
    fields, batches = start.read(directory, manifest, model, feature_map), len(certificate.history)
    like = fields["network"].mean
    if (loss := inputs.as_loss(loss, manifest.loss)).name == manifest.loss:
        check_probes(loss, fields["network"], fields["loss_probes"])

    def posterior(t: int) -> Posterior:
        directory.check_hashes([posterior_file(t)] * (t > 0), certificate.files)
        return directory.posterior(stage_name(t), like)

    def drawn_network(t: int) -> FixedNetwork:
        directory.check_hashes([network_file(t)], certificate.files)
        return directory.network(t, like)

    if batches:
        seen = directory.arrays(_seen_file(batches))
        fields["seen"] = RowHashes(
            **{name: seen[name] for name in RowHashes._fields if name in seen}
        )
        fields["reading"] = reading_of(directory, 1)
    numbers = range(len(certificate.stages) + 1)
    return Stream(
        **fields,
        certificate=certificate,
        posteriors=_ReadWhenUsed(numbers, posterior),
        networks=_ReadWhenUsed(
            numbers[1:] if certificate.classifier == "single" else range(0), drawn_network
        ),
        loss=loss,
        classes=manifest.classes and fields["encoder"].classes,
        scaling=manifest.scaling,
        preset=manifest.preset,
        settings=manifest.settings,
        copy_rule=manifest.copy_rule,
    )


def reading_of(directory: Directory, number: int) -> Reading | None:
    """What was understood of a batch's source, if that was kept."""
    return directory.record(batch_file(number), _BatchAccount).reading


def write_start(directory: Directory, stream: Stream, seed: int) -> StreamManifest:
    """Stores what the first batch has fixed, and returns the record of that."""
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
        settings=plain_settings(stream.settings),
        assumptions=stream.certificate.assumptions,
    )
    prior = stream.posteriors[0]
    manifest = add_identity(manifest, stream.encoder, stream.network, stream.loss, prior)
    start.write(directory, manifest, stream.encoder, stream.network, stream.loss_probes, prior)
    return manifest


def write_batch(
    directory: Directory, stream: Stream, evidence: BatchEvidence, reading: Reading
) -> StreamCertificate:
    """Stores an update, and last its certificate, with which it counts."""
    certificate = stream.certificate
    number, t = len(certificate.history), len(certificate.stages)
    written = [batch_file(number), _seen_file(number)]
    about = {"reading": reading, "identity": directory.identity}
    directory.write(written[0], to_json(as_plain(evidence) | about))
    directory.write_arrays(
        written[1], {**stream.seen._asdict(), "seal": _seal(certificate.to_json())}
    )
    if evidence.kl is not None:
        written.append(posterior_file(t))
        directory.write_posterior(stage_name(t), stream.posteriors[t])
    if evidence.log_ratio is not None:
        written.append(network_file(t))
        directory.write_arrays(written[-1], by_path(stream.networks[t].params))
    written += (Kind.STREAM.manifest, *start.FILES) if number == 1 else ()
    kept = {name: own for name, own in certificate.files.items() if name != _seen_file(number - 1)}
    return directory.write_certificate(
        with_versions(dataclasses.replace(certificate, files=kept)), written
    )


def remove_outdated(directory: Directory, certificate: StreamCertificate) -> None:
    """Removes the row hashes that the last update has replaced."""
    directory.remove(_seen_file(len(certificate.history) - 1))


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as JSON can hold them."""
    return {
        name: own_functions.kind_of(name) if own_functions.is_own(value) else value
        for name, value in settings.items()
    }


def batch_file(number: int) -> str:
    """Where the evidence of a batch is kept. Batches count from 1."""
    return f"{BATCHES}/batch_{number}.json"


def _read_between_updates(directory: Directory, read_files: Callable[[], Value]) -> Value:
    """Reads a stream without its lock, and starts again if an update finished meanwhile.

    An update removes the row hashes that the certificate before it names.
    """

    def certificate() -> bytes | None:
        return directory.read(CERTIFICATE) if directory.has(CERTIFICATE) else None

    while True:
        before = certificate()
        try:
            return read_files()
        except RpbError:
            if certificate() == before:
                raise


def _seen_file(number: int) -> str:
    return f"{BATCHES}/seen_{number}.npz"


def _seal(certificate: str | bytes) -> np.ndarray:
    """A hash of parts of a certificate's text, which spares an update the replay of every batch."""
    stored = json.loads(certificate)
    parts = to_json([stored.get(name) for name in _BUILT_ON])
    return np.frombuffer(hashlib.sha256(parts.encode()).digest(), np.uint8)


def _stated(directory: Directory) -> tuple[StreamManifest, StreamCertificate]:
    stated = directory.certificate(Kind.STREAM, StreamCertificate)
    directory.check_hashes(start.FILES, stated.files)
    manifest = directory.record(Kind.STREAM.manifest, StreamManifest)
    is_too_old = stated.format_version < manifest.format_version
    if not stated.history or stated.budget != manifest.budget or is_too_old:
        directory.refuse(["its budget, its history or its format is not the stream's"])
    return manifest, stated


@without_users_mesh()
def _replayed(
    directory: Directory, manifest: StreamManifest, stated: StreamCertificate
) -> tuple[StreamCertificate, StreamCertificate]:
    """The stated certificate if its batches give it, and the one that they give today."""
    batches, empty = _checked_batches(directory, manifest, stated), unstarted(manifest)
    today = functools.reduce(certify_update, batches, empty)
    return directory.confirmed(
        stated, upgrade.replayed_as_then(stated, empty, batches) or today
    ), today


def _checked_batches(
    directory: Directory, manifest: StreamManifest, stated: StreamCertificate
) -> list[BatchEvidence]:
    """The evidence of all batches, after checking it against the hashes and the weights."""
    numbers, trained = range(1, len(stated.history) + 1), range(1, len(stated.stages) + 1)
    names = [*map(posterior_file, trained), *map(batch_file, numbers), _seen_file(numbers[-1])]
    names += map(network_file, trained if stated.classifier == "single" else ())
    directory.check_hashes(names, stated.files)
    batches = [directory.record(batch_file(number), BatchEvidence) for number in numbers]
    prior = directory.posterior(stage_name(0))
    training = [(i, batch) for i, batch in enumerate(batches, 1) if batch.kl is not None]
    for t, (number, batch) in enumerate(training, 1):
        posterior = directory.posterior(stage_name(t))
        key = batch_key(seed_key(manifest.seed), number, batch.fingerprint or "")
        directory.check_stage(
            t, batch, stages.classifier_of(key, t, posterior, prior, stated.classifier)
        )
        prior = posterior
    return batches


@dataclasses.dataclass(frozen=True, eq=False)
class _ReadWhenUsed(Mapping[int, Value], Generic[Value]):
    numbers: range
    read: Callable[[int], Value]

    def __getitem__(self, t: int) -> Value:
        if t not in self.numbers:
            raise KeyError(t)
        return self.read(t)

    def __contains__(self, t: object) -> bool:
        return t in self.numbers

    def __iter__(self) -> Iterator[int]:
        return iter(self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)
