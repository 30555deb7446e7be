"""An update of a stored stream that happens wholly or not at all, and exactly once.

Replacing `certificate.json` is the moment at which an update counts.
"""

import dataclasses
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

from rpb_jax import data as data_sets
from rpb_jax import files
from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.certificates import BatchEvidence, StreamCertificate
from rpb_jax.data import hashing
from rpb_jax.data.dataset import as_read_in
from rpb_jax.engine import inputs
from rpb_jax.engine.config import normalized
from rpb_jax.errors import RpbError
from rpb_jax.formats import FORMATS
from rpb_jax.keys import seed_key
from rpb_jax.networks import Model
from rpb_jax.store import checks, layout, records, start
from rpb_jax.streams import admitting, state, stored, updating
from rpb_jax.streams.state import BUDGET_FIELDS, Stream
from rpb_jax.streams.stored import StreamManifest
from rpb_jax.training import own_functions
from rpb_jax.training.losses import ZERO_ONE, Loss

_FIXED = ("seed", "preset", "scaling", "classes", *BUDGET_FIELDS)


@dataclasses.dataclass(frozen=True)
class _Pending:
    """An update that has begun. Only the same batch with the same settings may follow."""

    number: int
    dataset: str
    batch: str
    settings: dict[str, Any]


@without_users_mesh()
def update_stored(
    workdir: str | os.PathLike[str],
    batch: Any,
    model: Any = None,
    *,
    score_only: bool = False,
    max_scored: int = updating.MAX_SCORED,
    loss: Loss | str = ZERO_ONE,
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
      loss: The loss to certify. Later calls need it again unless it is a stock loss.
      announce: Called with the new certificate before the update is marked finished, so that a
        crash while printing can be retried.
      **settings: `seed` and the arguments of `start`, which later calls may repeat but not
        change; options for reading the file; and fields of `Recipe`. Those of the first call are
        the defaults of later ones.
    """
    path, settings, loss = records.as_directory(workdir), normalized(settings), inputs.as_loss(loss)
    model = inputs.as_model(model, **inputs.taken(settings, inputs.MODEL_OPTIONS))
    options, fixed = (inputs.taken(settings, names) for names in (inputs.READ_OPTIONS, _FIXED))
    features = inputs.taken(settings, inputs.FEATURE_OPTIONS)
    settings = state.recipe_settings(settings)
    if (path / layout.RUN_MANIFEST).exists():
        raise RpbError(f"{path} holds a run of `rpb train`, which no batch can be added to")
    is_started = layout.is_stream(path) and (path / layout.CERTIFICATE).exists()
    earlier = start.read_encoder(path) if is_started else None
    dataset = inputs.as_dataset(batch, options, earlier, model=model)
    with records.locked(path):
        if is_first := not (layout.is_stream(path) and (path / layout.CERTIFICATE).exists()):
            seed = fixed.pop("seed", 0)
            stream = _unstarted(path, model, loss, fixed | features | settings)
        else:
            feature_map = inputs.as_feature_map(**features)
            manifest, stream = stored.open_stream(path, model, loss, feature_map)
            _refuse_changes(manifest, model, stream.loss, fixed)
            seed = manifest.seed

        choices = {"score_only": score_only, "max_scored": max_scored, **_plain(settings)}
        hashes = data_sets.row_hashes(as_read_in(FORMATS[stream.format_version], dataset))
        digest = f"{hashing.digest(hashes):016x}"
        pending = _Pending(len(stream.certificate.history) + 1, dataset.name, digest, choices)
        certificate = stream.certificate
        if not _counts_already(path, pending):
            key = seed_key(seed)
            admitted = admitting.admit(key, stream, dataset, score_only, max_scored, settings)
            if is_first:
                _write_start(path, admitted.stream, seed)
            records.write_record(path / layout.PENDING, pending)
            certificate = _commit(path, *updating.apply(key, admitted), admitted.reading)
        (path / stored.seen_file(len(certificate.history) - 1)).unlink(missing_ok=True)
        if announce is not None:
            announce(certificate)
        (path / layout.PENDING).unlink()
    return certificate


def _unstarted(workdir: pathlib.Path, model: Model, loss: Loss, settings: dict[str, Any]) -> Stream:
    """The stream before its first batch, in the format in which that update may have begun."""
    if not layout.is_stream(workdir):
        layout.refuse_foreign_files(workdir)
        return state.start(model, loss=loss, **settings)
    try:
        begun = records.read_record(workdir / layout.STREAM_MANIFEST, StreamManifest)
    except RpbError as error:
        raise RpbError(f"{error}. If it is not a stream's, choose another directory") from error
    if not (workdir / layout.PENDING).exists():
        return state.start(model, loss=loss, **settings)
    if not begun.format.present_presets:
        settings.setdefault("inequality", begun.budget.inequality)
    stream = state.start(model, loss=loss, **settings)
    encoder = start.read_encoder(workdir)
    return dataclasses.replace(stream, format_version=begun.format_version, encoder=encoder)


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as JSON can hold them."""
    own = {"optimizer": admitting.OWN_OPTIMIZER}
    return {
        name: own.get(name, admitting.OWN_FUNCTION) if own_functions.is_own(value) else value
        for name, value in settings.items()
    }


def _counts_already(workdir: pathlib.Path, pending: _Pending) -> bool:
    """Whether this very update was killed after it counted. Refuses to overtake another."""
    if not (workdir / layout.PENDING).exists():
        return False
    earlier = records.read_record(workdir / layout.PENDING, _Pending)
    if earlier.number < pending.number:
        return earlier.batch == pending.batch
    if (earlier.batch, earlier.settings) != (pending.batch, records.as_plain(pending.settings)):
        raise RpbError(
            f"the update with {earlier.dataset} and the settings {earlier.settings} was "
            "interrupted, and must be finished before any other: repeat its command"
        )
    return False


def _refuse_changes(
    manifest: StreamManifest, model: Model, loss: Loss, fixed: Mapping[str, Any]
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


def _write_start(workdir: pathlib.Path, stream: Stream, seed: int) -> None:
    assert stream.encoder is not None and stream.network is not None
    prior, is_stock = stream.posteriors[0], isinstance(stream.model.definition, str)
    manifest = StreamManifest(
        format_version=stream.format_version,
        seed=seed,
        budget=stream.certificate.budget,
        model=stream.model.definition if is_stock else stream.network.name,
        stock_model=is_stock,
        frozen=tuple(stream.model.frozen),
        loss=stream.loss.name,
        preset=stream.preset,
        scaling=stream.scaling,
        classes=None if stream.classes is None else tuple(map(str, stream.classes)),
        settings=_plain(stream.settings),
        assumptions=stream.certificate.assumptions,
    )
    if (workdir / layout.PENDING).exists():
        started = records.read_record(workdir / layout.STREAM_MANIFEST, StreamManifest)
        for where, was, now in records.differences(*map(records.as_plain, (started, manifest))):
            raise RpbError(f"the interrupted first update had {where} = {was}, not {now}")
        start.check_model(workdir, stream.network)
        start.check_loss(workdir, stream.loss)
    elif (workdir / stored.evidence_file(1)).exists():
        raise RpbError(f"{workdir} has had batches, but its {layout.CERTIFICATE} is missing")
    start.write(workdir, manifest, stream.encoder, stream.network, stream._loss_probes(), prior)


def _commit(
    workdir: pathlib.Path, stream: Stream, evidence: BatchEvidence, reading: data_sets.Reading
) -> StreamCertificate:
    certificate = stream.certificate
    number, t = len(certificate.history), len(certificate.stages)
    written = [stored.evidence_file(number), stored.seen_file(number)]
    records.write_record(workdir / written[0], records.as_plain(evidence) | {"reading": reading})
    seen = {**stream.seen._asdict(), "seal": stored.checksum(certificate)}
    records.write_arrays(workdir / written[1], seen)
    if evidence.kl is not None:
        written.append(layout.posterior_file(t))
        records.write_posterior(workdir / written[-1], stream.posteriors[t])
    if evidence.log_ratio is not None:
        written.append(layout.network_file(t))
        records.write_arrays(workdir / written[-1], stream.networks[t].to_arrays())
    hashes = certificate.files | checks.hashes(workdir, written)
    hashes |= checks.hashes(workdir, stored.STARTING_FILES if number == 1 else ())
    hashes.pop(stored.seen_file(number - 1), None)
    certificate = dataclasses.replace(certificate, files=hashes, versions=checks.versions())
    files.write_text(workdir / layout.CERTIFICATE, certificate.to_json())
    return certificate
