"""Reads and checks a stream's directory."""

import dataclasses
import hashlib
import json
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.certificates import BatchEvidence, StreamBudget, StreamCertificate, certify_update
from rpb_jax.certificates.stated import to_json
from rpb_jax.data import FeatureMap, Reading
from rpb_jax.engine import inputs, stages
from rpb_jax.errors import RpbError
from rpb_jax.formats import FORMATS, PRESENT, Format
from rpb_jax.keys import seed_key
from rpb_jax.store import checks, layout, records, start
from rpb_jax.streams.repeats import Seen
from rpb_jax.streams.state import Stream
from rpb_jax.streams.updating import batch_key
from rpb_jax.training.losses import ZERO_ONE, Loss

Value = TypeVar("Value")

STARTING_FILES = (layout.STREAM_MANIFEST, *start.FILES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamManifest(start.Manifest):
    """All that a stream was started with. `settings` are its own defaults for the recipe."""

    FILE = layout.STREAM_MANIFEST

    budget: StreamBudget
    frozen: tuple[str, ...]
    preset: str
    scaling: str | None
    classes: tuple[str, ...] | None
    settings: dict[str, Any]
    assumptions: tuple[str, ...]


def evidence_file(number: int) -> str:
    """Where the evidence of a batch is kept. Batches count from 1."""
    return f"{layout.BATCHES}/batch_{number}.json"


@dataclasses.dataclass(frozen=True)
class _BatchAccount:
    reading: Reading | None = None


def readings(workdir: pathlib.Path, certificate: StreamCertificate) -> tuple[Reading | None, ...]:
    """What was understood of each batch's source. Formats before 3 did not keep that."""
    files = map(evidence_file, range(1, len(certificate.history) + 1))
    return tuple(records.read_record(workdir / name, _BatchAccount).reading for name in files)


def seen_file(number: int) -> str:
    """Where the row hashes are kept once this many batches count."""
    return f"{layout.BATCHES}/seen_{number}.npz"


def checksum(certificate: StreamCertificate) -> np.ndarray:
    """A hash of all that the next update builds on, which spares it a replay of every batch."""
    stored = json.loads(certificate.to_json())
    names = "stages", "history", "best_stage", "alarms", "assumptions", "loss"
    parts = to_json([stored[name] for name in names])
    return np.frombuffer(hashlib.sha256(parts.encode()).digest(), np.uint8)


def verify(workdir: str | os.PathLike[str]) -> StreamCertificate:
    """Recomputes every hash, every KL, and the certificate of every date, or names what differs.

    Args:
      workdir: The stream's directory.
    """
    return read_checked(records.as_directory(workdir))[1]


@without_users_mesh()
def read_checked(workdir: pathlib.Path) -> tuple[StreamManifest, StreamCertificate]:
    """A stream's records, after the checks of `verify`."""
    manifest, stated = _read(workdir)
    batches = _checked_batches(workdir, manifest, stated)
    format = FORMATS[stated.format_version]
    checks.checked_certificate(workdir, stated, _replayed(manifest, batches, format))
    if format.lists_claims:
        return manifest, stated
    return manifest, dataclasses.replace(stated, alarms=_replayed(manifest, batches).alarms)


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
      model: Its model, unless that is a stock model.
      loss: Its loss, for further updates, unless that is a stock loss.
      feature_map: As for `load_run`.
      backbone: As for `load_run`.
    """
    verify(workdir)
    feature_map = inputs.as_feature_map(feature_map, backbone)
    return open_stream(records.as_directory(workdir), model, inputs.as_loss(loss), feature_map)[1]


def open_stream(
    workdir: pathlib.Path, model: Any, loss: Loss, feature_map: FeatureMap | None
) -> tuple[StreamManifest, Stream]:
    """Opens a stream in bounded time: each file is checked when it is read, and no other.

    The exception is a certificate of format 1, which is computed anew from all batches.
    """
    manifest, certificate = _read(workdir)
    seen = seen_file(len(certificate.history))
    checks.check_hashes(workdir, [seen], certificate.files)
    arrays = records.read_arrays(workdir / seen)
    stored_checksum = arrays.pop("seal", ())
    if not FORMATS[certificate.format_version].lists_claims:
        migrated = _replayed(manifest, _checked_batches(workdir, manifest, verify(workdir)))
        certificate = dataclasses.replace(
            migrated, files=certificate.files, versions=certificate.versions
        )
    elif not np.array_equal(stored_checksum, checksum(certificate)):
        checks.refuse(workdir, ["its stages are not those that the last update left"])
    encoder = start.read_encoder(workdir, feature_map)
    network = start.rebuild(workdir, manifest, model, encoder)
    if (loss := inputs.as_loss(loss, manifest.loss)).name == manifest.loss:
        start.check_loss(workdir, loss)

    def posterior(t: int) -> Any:
        checks.check_hashes(workdir, [layout.posterior_file(t)], certificate.files)
        return records.read_posterior(workdir / layout.posterior_file(t), network.mean)

    def drawn_network(t: int) -> Any:
        checks.check_hashes(workdir, [layout.network_file(t)], certificate.files)
        return records.read_network(workdir, t, network.mean)

    numbers = range(len(certificate.stages) + 1)
    return manifest, Stream(
        certificate=certificate,
        posteriors=_ReadWhenUsed(numbers, posterior),
        networks=_ReadWhenUsed(numbers[1:], drawn_network)
        if certificate.classifier == "single"
        else {},
        network=network,
        encoder=encoder,
        model=inputs.as_model(model),
        loss=loss,
        classes=encoder.classes,
        scaling=manifest.scaling,
        preset=manifest.preset,
        settings=manifest.settings,
        seen=Seen(**arrays),
        stored_probes=start.read_loss_probes(workdir),
        format_version=manifest.format_version,
    )


def _read(workdir: pathlib.Path) -> tuple[StreamManifest, StreamCertificate]:
    if not layout.is_stream(workdir):
        raise RpbError(f"{workdir} holds no stream: there is no {layout.STREAM_MANIFEST}")
    manifest = records.read_record(workdir / layout.STREAM_MANIFEST, StreamManifest)
    if not (workdir / layout.CERTIFICATE).exists():
        raise RpbError(f"the first update in {workdir} is unfinished: repeat its command")
    certificate = records.read_record(workdir / layout.CERTIFICATE, StreamCertificate)
    checks.check_hashes(workdir, STARTING_FILES, certificate.files)
    is_too_old = certificate.format_version < manifest.format_version
    if not certificate.history or certificate.budget != manifest.budget or is_too_old:
        checks.refuse(workdir, ["its budget, its history or its format is not the stream's"])
    return manifest, certificate


def _checked_batches(
    workdir: pathlib.Path, manifest: StreamManifest, stated: StreamCertificate
) -> list[BatchEvidence]:
    """The evidence of all batches, after checking it against the hashes and the weights."""
    numbers, trained = range(1, len(stated.history) + 1), range(1, len(stated.stages) + 1)
    names = [*map(layout.posterior_file, trained), *map(evidence_file, numbers)]
    names += map(layout.network_file, trained if stated.classifier == "single" else ())
    checks.check_hashes(workdir, [*names, seen_file(numbers[-1])], stated.files)
    batches = [records.read_record(workdir / evidence_file(i), BatchEvidence) for i in numbers]
    prior = records.read_posterior(workdir / layout.posterior_file(0))
    training = (
        (i, batch) for i, batch in zip(numbers, batches, strict=True) if batch.kl is not None
    )
    for t, (number, batch) in enumerate(training, 1):
        posterior = records.read_posterior(workdir / layout.posterior_file(t))
        key = batch_key(seed_key(manifest.seed), manifest.format, number, batch.fingerprint or "")
        checks.check_stage(
            workdir, t, batch, stages.certified(key, t, posterior, prior, stated.classifier)
        )
        prior = posterior
    return batches


def _replayed(
    manifest: StreamManifest, batches: list[BatchEvidence], format: Format = PRESENT
) -> StreamCertificate:
    empty = StreamCertificate.empty(manifest.budget, format_version=format.version)
    certificate = dataclasses.replace(empty, loss=manifest.loss, assumptions=manifest.assumptions)
    for batch in batches:
        certificate = certify_update(certificate, batch)
    return certificate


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
