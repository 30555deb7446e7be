"""`rpb update`: an update of a stored stream that happens wholly or not at all, and exactly once.

Replacing `certificate.json` is the moment at which an update counts.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from rpb_jax.backend.processes import suspend_users_mesh
from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import as_plain, to_json
from rpb_jax.certificates import StreamCertificate
from rpb_jax.data import Dataset, hashing
from rpb_jax.data.dataset import parse_by_rules
from rpb_jax.data.table import CellRules
from rpb_jax.engine import inputs
from rpb_jax.engine.config import normalize_settings
from rpb_jax.engine.keywords import DataLike, ModelLike, UpdateKeywords
from rpb_jax.engine.manifests import StreamManifest
from rpb_jax.networks.model import Model
from rpb_jax.randomness.keys import make_seed_key
from rpb_jax.store import start, streams
from rpb_jax.store.directory import CERTIFICATE, PENDING, Directory, DirectoryKind
from rpb_jax.streaming import admitting, state, updating
from rpb_jax.streaming.state import BUDGET_FIELDS
from rpb_jax.training.losses import ZERO_ONE, Loss

# The settings that a stream starts with, and that no later update may change.
_FIXED_SETTINGS = ("seed", "preset", "scaling", "classes", *BUDGET_FIELDS)


@dataclasses.dataclass(frozen=True)
class _PendingUpdate:
    """An update that has begun. Only the same batch with the same settings may follow.

    Attributes:
      number: Which batch of the stream it is, counting from 1.
      dataset: The batch's name, for messages.
      batch: The hash of its rows.
      settings: The update's own settings, as plain data.
    """

    number: int
    dataset: str
    batch: str
    settings: dict[str, Any]


@suspend_users_mesh()
def update_stored(
    workdir: str | os.PathLike[str],
    batch: DataLike,
    model: ModelLike | None = None,
    *,
    score_only: bool = False,
    max_scored: int = updating.MAX_SCORED,
    loss: Loss | str = ZERO_ONE,
    announce: Callable[[StreamCertificate], None] | None = None,
    **settings: Unpack[UpdateKeywords],
) -> StreamCertificate:
    """Adds a batch to the stream in a directory, and returns the new certificate.

    This is `rpb update`. The first call starts the stream. If a call is interrupted, the last
    certificate stands, and the same call finishes the update.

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
    directory = Directory.at(workdir)
    arguments = normalize_settings(settings)
    loss = inputs.as_loss(loss)
    model = inputs.as_model(model, **inputs.pop_given(arguments, inputs.MODEL_OPTIONS))
    read_options = inputs.pop_given(arguments, inputs.READ_OPTIONS)
    fixed_settings = inputs.pop_given(arguments, _FIXED_SETTINGS)
    feature_options = inputs.pop_given(arguments, inputs.FEATURE_OPTIONS)
    recipe_settings = state.read_update_settings(arguments)
    if directory.kind is DirectoryKind.RUN:
        raise RpbError(f"{directory} holds a run of `rpb train`, which no batch can be added to")
    encoder = start.read_encoder(directory) if _has_begun(directory) else None
    is_first = not directory.has(CERTIFICATE)
    dataset = inputs.as_dataset(batch, read_options, encoder, same_data=is_first, model=model)

    with directory.lock():
        manifest = None
        if _has_begun(directory):
            manifest, certificate = _read_begun_stream(directory)
            _check_no_later_batch(directory, len(certificate.history) + 1)
            feature_map = inputs.as_optional_feature_map(**feature_options)
            stream = streams.restore_stream(
                directory, manifest, certificate, model, loss, feature_map
            )
            _refuse_changes(manifest, model, stream.loss, fixed_settings)
            seed = manifest.seed
            rules = stream.encoder.cell_rules
        else:
            _check_unused(directory)
            _check_no_later_batch(directory, number=1)
            seed = fixed_settings.pop("seed", 0)
            rules = CellRules.CURRENT
            stream = state.start(
                model, loss=loss, **fixed_settings, **feature_options, **recipe_settings
            )

        certificate = stream.certificate
        scoring = {"score_only": score_only, "max_scored": max_scored}
        pending = _PendingUpdate(
            number=len(certificate.history) + 1,
            dataset=dataset.name,
            batch=_hash_batch(dataset, rules),
            settings=scoring | streams.record_settings(recipe_settings),
        )
        if not _was_counted_already(directory, pending):
            key = make_seed_key(seed)
            # A batch that is refused here leaves no trace. Once it is pending, it must be finished.
            admitted = admitting.admit(
                key, stream, dataset, score_only, max_scored, recipe_settings
            )
            if manifest is None:
                manifest = streams.write_stream_start(directory, admitted.stream, seed)
            directory = directory.with_identity(manifest.identity)
            directory.write(PENDING, to_json(pending))
            updated, evidence = updating.apply_batch(key, admitted)
            certificate = streams.write_batch(directory, updated, evidence, admitted.reading)
        streams.remove_outdated(directory, certificate)
        if announce is not None:
            announce(certificate)
        directory.remove(PENDING)
    return certificate


def _hash_batch(dataset: Dataset, rules: CellRules) -> str:
    """Hashes the batch's rows, with their cells read by the stream's rules."""
    row_hashes = hashing.row_hashes(parse_by_rules(rules, dataset))
    return f"{hashing.compute_unordered_digest(row_hashes):016x}"


def _has_begun(directory: Directory) -> bool:
    """Whether a first update got so far that its batch and its settings are fixed."""
    return directory.kind is DirectoryKind.STREAM and (
        directory.has(CERTIFICATE) or directory.has(PENDING)
    )


def _read_begun_stream(directory: Directory) -> streams.StreamRecords:
    """The records that this update builds on. The first update may have been interrupted."""
    if directory.has(CERTIFICATE):
        return streams.read_for_update(directory)
    manifest = directory.read_record(DirectoryKind.STREAM.manifest, StreamManifest)
    return streams.StreamRecords(manifest, streams.make_empty_certificate(manifest))


def _check_unused(directory: Directory) -> None:
    """Refuses a directory that holds more than a stream's start that was cut short."""
    if directory.kind is not DirectoryKind.STREAM:
        directory.refuse_foreign_files()
        return
    try:
        directory.read_record(DirectoryKind.STREAM.manifest, StreamManifest)
    except RpbError as error:
        raise RpbError(f"{error}. If it is not a stream's, choose another directory") from error


def _check_no_later_batch(directory: Directory, number: int) -> None:
    """Refuses to store batch `number` if the directory has seen more than its certificate tells.

    Only the batch of an interrupted update may be there already. To replace any other would lose
    the stream's history, and would take back a batch whose counts were seen.
    """
    interrupted_number = 0
    if directory.has(PENDING):
        interrupted_number = directory.read_record(PENDING, _PendingUpdate).number
    first_unexpected = number + 1 if interrupted_number == number else number
    if interrupted_number > number or directory.has(streams.locate_batch(first_unexpected)):
        problem = "is of an earlier date" if directory.has(CERTIFICATE) else "is missing"
        raise RpbError(
            f"{directory} has had further batches, but its {CERTIFICATE} {problem}: restore the "
            "stream's latest files"
        )


def _was_counted_already(directory: Directory, pending: _PendingUpdate) -> bool:
    """Whether this very update was interrupted after its certificate was stored.

    Refuses to go on if another update was interrupted before it counted.
    """
    if not directory.has(PENDING):
        return False
    earlier = directory.read_record(PENDING, _PendingUpdate)
    if earlier.number < pending.number:
        return earlier.batch == pending.batch
    if earlier.batch != pending.batch or earlier.settings != as_plain(pending.settings):
        raise RpbError(
            f"the update with {earlier.dataset} and the settings {earlier.settings} was "
            "interrupted, and must be finished before any other: repeat its command"
        )
    return False


def _refuse_changes(
    manifest: StreamManifest, model: Model, loss: Loss, fixed: Mapping[str, Any]
) -> None:
    """Refuses a loss, frozen parameters or a `fixed` setting that the stream did not start with."""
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
