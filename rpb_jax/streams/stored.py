"""A stream in a directory. Replacing `certificate.json` is the moment at which an update counts."""

import dataclasses
import hashlib
import operator
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rpb_jax.certificates.certificate import FORMAT_VERSION
from rpb_jax.certificates.stream import (
    BatchEvidence,
    StreamBudget,
    StreamCertificate,
    certify_update,
)
from rpb_jax.data import Encoder
from rpb_jax.errors import RpbError
from rpb_jax.networks.network import Model, Network
from rpb_jax.posteriors.gaussian import Gaussian, kl_divergence
from rpb_jax.runs import directory, integrity, storage, stored_model
from rpb_jax.runs.fitting import stage_name
from rpb_jax.streams.repeats import Seen
from rpb_jax.streams.state import Stream
from rpb_jax.training.losses import ZERO_ONE, Loss

MANIFEST = directory.STREAM_MANIFEST
_SEALED = (
    "n_eval",
    "n_first",
    "n_held_out",
    "held_out_errors",
    "kl",
    "gamma",
    "draws",
    "retired",
    "bound",
    "tightest",
)
STARTING_FILES = (MANIFEST, directory.PREPROCESSING, directory.FROZEN, directory.PROBE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamManifest:
    """All that a stream was started with. `settings` are its own defaults for the recipe."""

    format_version: int = FORMAT_VERSION
    seed: int
    budget: StreamBudget
    model: str
    stock_model: bool
    frozen: tuple[str, ...]
    loss: str
    preset: str
    scaling: str | None
    classes: tuple[str, ...] | None
    settings: dict[str, Any]
    assumptions: tuple[str, ...]


def posterior_file(t: int) -> str:
    return directory.weights_file(stage_name(t))


def evidence_file(number: int) -> str:
    """Where the evidence of a batch is kept. Batches count from 1."""
    return f"batches/batch_{number}.json"


def seen_file(number: int) -> str:
    """Where the row hashes are kept once this many batches count."""
    return f"batches/seen_{number}.npz"


def seal(certificate: StreamCertificate) -> np.ndarray:
    """A hash of the sums that the next update adds to, which spares it a replay of all batches."""
    fields = operator.attrgetter(*_SEALED)
    sums = [(*dataclasses.astuple(stage.counts), *fields(stage)) for stage in certificate.stages]
    return np.frombuffer(hashlib.sha256(np.array(sums, "<f8").tobytes()).digest(), np.uint8)


def is_stream(workdir: str | os.PathLike[str]) -> bool:
    """Whether the directory holds a stream rather than a run."""
    return pathlib.Path(workdir, MANIFEST).exists()


def verify(workdir: str | os.PathLike[str]) -> StreamCertificate:
    """Recomputes every hash, every KL, and the certificate of every date, or names what differs."""
    path = pathlib.Path(workdir)
    manifest, stated = _read(path)
    numbers = range(1, len(stated.history) + 1)
    names = [*map(posterior_file, range(len(stated.stages) + 1)), *map(evidence_file, numbers)]
    integrity.check_hashes(path, [*names, seen_file(numbers[-1])], stated.files)
    empty = StreamCertificate.empty(manifest.budget)
    replayed = dataclasses.replace(empty, loss=manifest.loss, assumptions=manifest.assumptions)
    prior = storage.read_gaussian(path / posterior_file(0))
    for number in numbers:
        evidence = storage.read_record(path / evidence_file(number), BatchEvidence)
        if evidence.kl is not None:
            posterior = storage.read_gaussian(path / posterior_file(len(replayed.stages) + 1))
            evidence = dataclasses.replace(evidence, kl=kl_divergence(posterior, prior))
            prior = posterior
        replayed = certify_update(replayed, evidence)
    replayed = dataclasses.replace(replayed, versions=stated.versions, files=stated.files)
    integrity.refuse(path, integrity.mismatches(stated, replayed))
    return stated


def load(workdir: str | os.PathLike[str], model: Any = None, *, loss: Loss = ZERO_ONE) -> Stream:
    """Opens a stream, after `verify`. `model` is needed unless it is a stock model."""
    verify(workdir)
    return open_stream(pathlib.Path(workdir), model, loss)[1]


def open_stream(workdir: pathlib.Path, model: Any, loss: Loss) -> tuple[StreamManifest, Stream]:
    """Opens a stream in bounded time: each file is checked when it is read, and no other."""
    manifest, certificate = _read(workdir)
    seen = seen_file(len(certificate.history))
    integrity.check_hashes(workdir, [posterior_file(0), seen], certificate.files)
    encoder = Encoder.from_json(storage.read_record(workdir / directory.PREPROCESSING, dict))
    network = stored_model.rebuild(
        workdir, manifest.model, manifest.stock_model, model, encoder, posterior_file(0)
    )
    arrays = storage.read_arrays(workdir / seen)
    if not np.array_equal(arrays.pop("seal", ()), seal(certificate)):
        integrity.refuse(workdir, ["its stages are not those that the last update left"])
    return manifest, Stream(
        certificate=certificate,
        posteriors=_StoredPosteriors(workdir, certificate, network),
        network=network,
        encoder=encoder,
        model=Model(model),
        loss=loss,
        classes=encoder.classes,
        scaling=manifest.scaling,
        preset=manifest.preset,
        settings=manifest.settings,
        seen=Seen(**arrays),
    )


def _read(workdir: pathlib.Path) -> tuple[StreamManifest, StreamCertificate]:
    if not is_stream(workdir):
        raise RpbError(f"{workdir} holds no stream: there is no {MANIFEST}")
    if not (workdir / directory.CERTIFICATE).exists():
        raise RpbError(f"the first update in {workdir} is unfinished: repeat its command")
    certificate = storage.read_record(workdir / directory.CERTIFICATE, StreamCertificate)
    manifest = storage.read_record(workdir / MANIFEST, StreamManifest)
    integrity.check_hashes(workdir, STARTING_FILES, certificate.files)
    if not certificate.history or certificate.budget != manifest.budget:
        integrity.refuse(workdir, ["its budget or its history is not the stream's"])
    return manifest, certificate


@dataclasses.dataclass(frozen=True, eq=False)
class _StoredPosteriors(Mapping[int, Gaussian]):
    workdir: pathlib.Path
    certificate: StreamCertificate
    network: Network

    def __getitem__(self, t: int) -> Gaussian:
        if not 0 <= t < len(self):
            raise KeyError(t)
        integrity.check_hashes(self.workdir, [posterior_file(t)], self.certificate.files)
        return directory.read_weights(self.workdir / posterior_file(t), self.network.mean)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.certificate.stages) + 1
