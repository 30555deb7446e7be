"""`rpb update`: an update of a stored stream that happens wholly or not at all, and exactly once.

Replacing `certificate.json` is the moment at which an update counts.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import as_plain, to_json
from rpb_jax.certificates import StreamCertificate
from rpb_jax.data import hashing
from rpb_jax.data.dataset import read_by
from rpb_jax.data.table import CellRules
from rpb_jax.engine import inputs
from rpb_jax.engine.config import normalized
from rpb_jax.engine.manifests import StreamManifest
from rpb_jax.networks.model import Model
from rpb_jax.randomness.keys import seed_key
from rpb_jax.store import start, streams
from rpb_jax.store.directory import CERTIFICATE, PENDING, Directory, Kind
from rpb_jax.streaming import admitting, state, updating
from rpb_jax.streaming.state import BUDGET_FIELDS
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
      model: As for `start`. Later calls need it again unless it is a built-in model.
      score_only: As for `update`.
      max_scored: As for `update`.
      loss: The loss to certify. Later calls need it again unless it is a built-in loss.
      announce: Called with the new certificate before the update is marked finished, so that a
        crash while printing can be retried.
      **settings: `seed` and the arguments of `start`, which later calls may repeat but not
        change; options for reading the file; and fields of `Recipe`. Those of the first call are
        the defaults of later ones.
    """
    directory, settings, loss = Directory.at(workdir), normalized(settings), inputs.as_loss(loss)
    model = inputs.as_model(model, **inputs.pop_given(settings, inputs.MODEL_OPTIONS))
    options, fixed = (inputs.pop_given(settings, names) for names in (inputs.READ_OPTIONS, _FIXED))
    features = inputs.pop_given(settings, inputs.FEATURE_OPTIONS)
    settings = state.recipe_settings(settings)
    if directory.kind is Kind.RUN:
        raise RpbError(f"{directory} holds a run of `rpb train`, which no batch can be added to")
    earlier = start.read_encoder(directory) if _has_begun(directory) else None
    is_first = not directory.has(CERTIFICATE)
    dataset = inputs.as_dataset(batch, options, earlier, same_data=is_first, model=model)

    with directory.locked():
        if has_begun := _has_begun(directory):
            manifest, certificate = _records(directory)
            _check_no_later_batch(directory, len(certificate.history) + 1)
            feature_map = inputs.given_feature_map(**features)
            stream = streams.as_stream(directory, manifest, certificate, model, loss, feature_map)
            _refuse_changes(manifest, model, stream.loss, fixed)
            seed, rules = manifest.seed, stream.encoder.cell_rules
        else:
            _check_unused(directory)
            _check_no_later_batch(directory, 1)
            seed, rules = fixed.pop("seed", 0), CellRules.CURRENT
            stream = state.start(model, loss=loss, **fixed, **features, **settings)
        choices = {"score_only": score_only, "max_scored": max_scored}
        choices |= streams.plain_settings(settings)
        digest = f"{hashing.digest(hashing.row_hashes(read_by(rules, dataset))):016x}"
        certificate = stream.certificate
        pending = _Pending(len(certificate.history) + 1, dataset.name, digest, choices)
        if not _counts_already(directory, pending):
            key = seed_key(seed)
            admitted = admitting.admit(key, stream, dataset, score_only, max_scored, settings)
            if not has_begun:
                manifest = streams.write_start(directory, admitted.stream, seed)
            directory = directory.with_identity(manifest.identity)
            directory.write(PENDING, to_json(pending))
            updated, evidence = updating.apply(key, admitted)
            certificate = streams.write_batch(directory, updated, evidence, admitted.reading)
        streams.remove_outdated(directory, certificate)
        if announce is not None:
            announce(certificate)
        directory.remove(PENDING)
    return certificate


def _has_begun(directory: Directory) -> bool:
    """Whether a first update got so far that its batch and its settings are fixed."""
    return directory.kind is Kind.STREAM and (directory.has(CERTIFICATE) or directory.has(PENDING))


def _records(directory: Directory) -> tuple[StreamManifest, StreamCertificate]:
    if directory.has(CERTIFICATE):
        return streams.read_to_go_on(directory)
    manifest = directory.record(Kind.STREAM.manifest, StreamManifest)
    return manifest, streams.unstarted(manifest)


def _check_unused(directory: Directory) -> None:
    """Refuses a directory that holds more than a stream's start that was cut short."""
    if directory.kind is not Kind.STREAM:
        directory.refuse_foreign_files()
        return
    try:
        directory.record(Kind.STREAM.manifest, StreamManifest)
    except RpbError as error:
        raise RpbError(f"{error}. If it is not a stream's, choose another directory") from error


def _check_no_later_batch(directory: Directory, number: int) -> None:
    """Refuses to store batch `number` if the directory has seen more than its certificate tells.

    Only the batch of an interrupted update may be there already. To replace any other would lose
    the stream's history, and would take back a batch whose counts were seen.
    """
    pending = directory.record(PENDING, _Pending).number if directory.has(PENDING) else 0
    first_unknown = number + 1 if pending == number else number
    if pending > number or directory.has(streams.batch_file(first_unknown)):
        problem = "is of an earlier date" if directory.has(CERTIFICATE) else "is missing"
        raise RpbError(
            f"{directory} has had further batches, but its {CERTIFICATE} {problem}: restore the "
            "stream's latest files"
        )


def _counts_already(directory: Directory, pending: _Pending) -> bool:
    """Whether this very update was killed after it counted. Refuses to overtake another."""
    if not directory.has(PENDING):
        return False
    earlier = directory.record(PENDING, _Pending)
    if earlier.number < pending.number:
        return earlier.batch == pending.batch
    if (earlier.batch, earlier.settings) != (pending.batch, as_plain(pending.settings)):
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
