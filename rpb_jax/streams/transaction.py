"""An update of a stored stream that happens wholly or not at all, and exactly once."""

import dataclasses
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

from rpb_jax import data as data_sets
from rpb_jax.backend.keys import seed_key
from rpb_jax.certificates.stream import BatchEvidence, StreamCertificate
from rpb_jax.errors import RpbError
from rpb_jax.networks.network import Model
from rpb_jax.runs import directory, inputs, integrity, storage, stored_model
from rpb_jax.streams import repeats, state, stored, updating
from rpb_jax.streams.state import BUDGET_FIELDS, Stream
from rpb_jax.streams.stored import StreamManifest
from rpb_jax.training.losses import ZERO_ONE, Loss

PENDING = "pending.json"
_FIXED = ("seed", "preset", "scaling", "classes", *BUDGET_FIELDS)


@dataclasses.dataclass(frozen=True)
class _Pending:
    """An update that has begun. Only the same batch with the same settings may follow."""

    number: int
    dataset: str
    batch: str
    settings: dict[str, Any]


def update_stored(
    workdir: str | os.PathLike[str],
    batch: Any,
    model: Any = None,
    *,
    score_only: bool = False,
    max_scored: int = updating.MAX_SCORED,
    loss: Loss = ZERO_ONE,
    announce: Callable[[StreamCertificate], None] | None = None,
    **settings: Any,
) -> StreamCertificate:
    """`update` for the stream in a directory; the first call starts it. This is `rpb update`.

    If it is interrupted, the last certificate stands and the same call finishes the update.

    Args:
      workdir: The stream's directory.
      batch: As for `update`.
      model: As for `start`. Later calls need it again unless it is a stock model.
      score_only: As for `update`.
      max_scored: As for `update`.
      loss: The loss to certify, in every call.
      announce: Is given the new certificate while repeating the call is still harmless.
      **settings: `seed` and the arguments of `start`, which later calls may repeat but not
        change, and fields of `Recipe`. Those of the first call are the defaults of later ones.
    """
    path, dataset = pathlib.Path(workdir), inputs.as_dataset(batch)
    model = model if isinstance(model, Model) else Model(model)
    fixed = {name: settings.pop(name) for name in _FIXED if name in settings}
    fixed = {name: value for name, value in fixed.items() if value is not None}
    if "classes" in fixed:
        fixed["classes"] = tuple(fixed["classes"])
    digest = f"{repeats.digest(data_sets.row_hashes(dataset)):016x}"
    with storage.locked(path):
        is_first = not (path / directory.CERTIFICATE).exists()
        if (path / directory.MANIFEST).exists():
            raise RpbError(f"{path} holds a run of `rpb train`, which no batch can be added to")
        if is_first:
            seed = fixed.get("seed", 0)
            declared = {name: value for name, value in fixed.items() if name != "seed"}
            stream = state.start(model, loss=loss, **declared, **settings)
        else:
            manifest, stream = stored.open_stream(path, model, loss)
            _refuse_changes(manifest, stream, model, loss, fixed)
            seed = manifest.seed

        choices = {"score_only": score_only, "max_scored": max_scored, **_plain(settings)}
        pending = _Pending(len(stream.certificate.history) + 1, dataset.name, digest, choices)
        certificate = stream.certificate
        if not _counts_already(path, pending):
            key = seed_key(seed)
            admitted = updating.admit(key, stream, dataset, score_only, max_scored, settings)
            if is_first:
                _write_start(path, admitted, seed)
            storage.write_record(path / PENDING, pending)
            certificate = _commit(path, *updating.apply(key, admitted))
        (path / stored.seen_file(len(certificate.history) - 1)).unlink(missing_ok=True)
        if announce is not None:
            announce(certificate)
        (path / PENDING).unlink()
    return certificate


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as JSON can hold them."""
    return {
        name: updating.OWN_OPTIMIZER if hasattr(value, "update") else value
        for name, value in settings.items()
    }


def _counts_already(workdir: pathlib.Path, pending: _Pending) -> bool:
    """Whether this very update was killed after it counted. Refuses to overtake another."""
    if not (workdir / PENDING).exists():
        return False
    earlier = storage.read_record(workdir / PENDING, _Pending)
    if earlier.number < pending.number:
        return earlier.batch == pending.batch
    if (earlier.batch, earlier.settings) != (pending.batch, storage.as_plain(pending.settings)):
        raise RpbError(
            f"the update with {earlier.dataset} and the settings {earlier.settings} was "
            "interrupted, and must be finished before any other: repeat its command"
        )
    return False


def _refuse_changes(
    manifest: StreamManifest, stream: Stream, model: Model, loss: Loss, fixed: Mapping[str, Any]
) -> None:
    started = dataclasses.asdict(manifest) | dataclasses.asdict(manifest.budget)
    asked = {**fixed, "loss": loss.name}
    if "classes" in asked:
        asked["classes"] = tuple(map(str, asked["classes"]))
    if model.frozen:
        asked["frozen"] = model.frozen
    for name, value in asked.items():
        if value != started[name]:
            raise RpbError(
                f"the stream started with {name} = {started[name]}, which cannot change to {value}"
            )


def _write_start(workdir: pathlib.Path, first: updating.Admitted, seed: int) -> None:
    stream, network = first.stream, first.network
    is_stock = isinstance(stream.model.definition, str)
    manifest = StreamManifest(
        seed=seed,
        budget=stream.certificate.budget,
        model=stream.model.definition if is_stock else network.name,
        stock_model=is_stock,
        frozen=tuple(stream.model.frozen),
        loss=stream.loss.name,
        preset=stream.preset,
        scaling=stream.scaling,
        classes=None if stream.classes is None else tuple(map(str, stream.classes)),
        settings=_plain(stream.settings),
        assumptions=stream.certificate.assumptions,
    )
    if (workdir / PENDING).exists():
        started = storage.read_record(workdir / stored.MANIFEST, StreamManifest)
        for where, was, now in storage.differences(*map(storage.as_plain, (started, manifest))):
            raise RpbError(f"the interrupted first update had {where} = {was}, not {now}")
        stored_model.check_unchanged(workdir, network)
    elif (workdir / stored.evidence_file(1)).exists():
        raise RpbError(f"{workdir} has had batches, but its {directory.CERTIFICATE} is missing")
    elif (workdir / directory.POSTERIORS).exists() and not stored.is_stream(workdir):
        raise RpbError(f"{workdir} holds weights of something else: choose another directory")
    assert stream.encoder is not None
    storage.write_record(workdir / stored.MANIFEST, manifest)
    storage.write_record(workdir / directory.PREPROCESSING, stream.encoder.to_json())
    stored_model.write_start(workdir, network, stream.posteriors[0], stored.posterior_file(0))


def _commit(workdir: pathlib.Path, stream: Stream, evidence: BatchEvidence) -> StreamCertificate:
    certificate = stream.certificate
    number, t = len(certificate.history), len(certificate.stages)
    written = [stored.evidence_file(number), stored.seen_file(number)]
    storage.write_record(workdir / written[0], evidence)
    storage.write_arrays(
        workdir / written[1], {**stream.seen._asdict(), "seal": stored.seal(certificate)}
    )
    if evidence.kl is not None:
        written.append(stored.posterior_file(t))
        storage.write_gaussian(workdir / written[-1], stream.posteriors[t])
    if number == 1:
        written += [*stored.STARTING_FILES, stored.posterior_file(0)]
    files = certificate.files | {name: storage.sha256(workdir / name) for name in written}
    files.pop(stored.seen_file(number - 1), None)
    certificate = dataclasses.replace(certificate, files=files, versions=integrity.versions())
    storage.write_text(workdir / directory.CERTIFICATE, certificate.to_json())
    return certificate
