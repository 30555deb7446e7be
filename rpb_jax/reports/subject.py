"""What a report knows of one directory, after checking it."""

import dataclasses
import json
import math
import pathlib
import warnings
from typing import Any

from rpb_jax.base.errors import RpbWarning
from rpb_jax.certificates import Confusion, StreamCertificate
from rpb_jax.certificates.asking import Aim
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.data import Encoder, Reading
from rpb_jax.engine.manifests import Manifest, RunManifest, StreamManifest
from rpb_jax.engine.prediction_record import PredictionRecord
from rpb_jax.store import results, start, streams
from rpb_jax.store.directory import METRICS, Directory
from rpb_jax.store.targets import find_run_target

# The certificate of a run, of stored predictions or of a stream.
SubjectCertificate = Certificate | StreamCertificate
# For each piece of training, such as "stage_1": the metrics at each of its reports.
TrainingCurves = dict[str, list[dict[str, float]]]

_LONGEST_SHORT_NAME = 29


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject:
    """What a report is about: a run, a stream or stored predictions that passed `verify`.

    Attributes:
      name: The directory, as the user named it.
      certificate: Its certificate.
      n: The number of examples, or of groups, that it has seen.
      dataset: The data's name. A stream has none.
      label_column: What the labels are called, if they have a name.
      classes: The names of the classes; none for a regression.
      encoder: The preprocessing, if the model was trained here.
      confusions: The confusion table of all examples, for each classifier that has one.
      settings: The settings to show.
      curves: The training metrics.
      by_seed_alone: Whether an earlier release shuffled the data by the seed alone.
      readings: The account of how the data were read; for a stream, one for each batch. An entry is
        None where an earlier release did not store that.
      target: The claim that a run's threshold was moved for, if any.
    """

    name: str
    certificate: SubjectCertificate
    n: int
    dataset: str | None = None
    label_column: str | None
    classes: tuple[str, ...]
    encoder: Encoder | None = None
    confusions: dict[str, Confusion] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any]
    curves: TrainingCurves = dataclasses.field(default_factory=dict)
    by_seed_alone: bool = False
    readings: tuple[Reading | None, ...]
    target: Aim | None = None

    @property
    def short_name(self) -> str:
        """The name, or its end if it is too long for a row of a table."""
        if len(self.name) <= _LONGEST_SHORT_NAME:
            return self.name
        return "…" + self.name[-(_LONGEST_SHORT_NAME - 1) :]


def read_subject(directory: Directory) -> Subject:
    """Collects what a report shows of a finished directory.

    Refuses one whose hashes, KLs or bounds do not hold.
    """
    record, certificate = results.read_stored_result(directory)
    if isinstance(record, PredictionRecord):
        return _make_predictions_subject(directory, record, certificate)
    if isinstance(record, StreamManifest):
        return _make_stream_subject(directory, record, certificate)
    return _make_run_subject(directory, record, certificate)


def _make_predictions_subject(
    directory: Directory, record: PredictionRecord, certificate: Certificate
) -> Subject:
    """Collects what a report shows of a certificate for stored predictions."""
    confusions = {}
    if not certificate.is_pass_fail:
        for name, tables in record.confusions.items():
            confusions[name] = next(table for table in tables if table.subgroup is None)
    settings: dict[str, Any] = dict(record.read_options)
    if record.group_column:  # The seed chose the row of each group.
        settings["seed"] = record.seed
    return Subject(
        name=str(directory),
        certificate=certificate,
        n=certificate.n,
        dataset=record.dataset,
        label_column=record.label_column,
        classes=certificate.classes,
        confusions=confusions,
        settings=settings,
        readings=(record.reading,),
    )


def _make_stream_subject(
    directory: Directory, manifest: StreamManifest, certificate: StreamCertificate
) -> Subject:
    """Collects what a report shows of a stream, which must have had a batch.

    Its `readings` are the stored accounts of how each batch was read. `by_seed_alone` is set for a
    stream of format 1, whose shuffle came from the seed without a hash of the data.
    """
    settings = {"preset": manifest.preset, **dataclasses.asdict(manifest.budget)}
    batch_numbers = range(1, len(certificate.history) + 1)
    readings = tuple(streams.read_batch_reading(directory, number) for number in batch_numbers)
    encoder = start.read_encoder(directory)
    return Subject(
        name=str(directory),
        certificate=certificate,
        n=certificate.history[-1].n_seen,
        label_column=encoder.label_column,
        classes=_name_classes(encoder),
        encoder=encoder,
        settings=_choose_shown_settings(manifest, settings),
        by_seed_alone=manifest.by_seed_alone,
        readings=readings,
    )


def _make_run_subject(
    directory: Directory, manifest: RunManifest, certificate: Certificate
) -> Subject:
    """Collects what a report shows of a finished run, with its training curves."""
    settings: dict[str, Any] = {"method": certificate.method}
    if manifest.learner is not None:
        settings["learner"] = manifest.learner
    elif certificate.stages[-1].kl is not None:  # Most of a recipe is about distributions.
        settings |= manifest.recipe
    encoder = start.read_encoder(directory)
    return Subject(
        name=str(directory),
        certificate=certificate,
        n=certificate.n,
        dataset=manifest.dataset,
        label_column=encoder.label_column,
        classes=_name_classes(encoder),
        encoder=encoder,
        confusions={"": certificate.confusion} if certificate.confusion else {},
        settings=_choose_shown_settings(manifest, settings),
        curves=_read_training_curves(directory.path / METRICS),
        by_seed_alone=manifest.by_seed_alone,
        readings=(manifest.reading,),
        target=find_run_target(manifest, certificate.classes),
    )


def _name_classes(encoder: Encoder) -> tuple[str, ...]:
    return tuple(str(label) for label in encoder.classes or ())


def _choose_shown_settings(manifest: Manifest, others: dict[str, Any]) -> dict[str, Any]:
    """The model, the seed and the other settings, without those that are empty."""
    settings = {"model": manifest.model, "seed": manifest.seed, **others}
    return {name: value for name, value in settings.items() if value not in (None, {}, [])}


def _read_training_curves(path: pathlib.Path) -> TrainingCurves:
    """Reads the finite numbers that a learner reported, from a file of JSON lines.

    No certificate rests on them, so a damaged file only gives a warning.
    """
    curves: TrainingCurves = {}
    try:
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        for line in text.splitlines():
            record = dict(json.loads(line))
            name = str(record.pop("name"))
            point = {
                metric: float(value)
                for metric, value in record.items()
                if isinstance(value, int | float) and math.isfinite(value)
            }
            curves.setdefault(name, []).append(point)
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        message = f"{path} is damaged, so the report has no training curves."
        warnings.warn(message, RpbWarning, stacklevel=2)
        return {}
    return curves
