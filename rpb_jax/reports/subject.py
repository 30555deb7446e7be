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
from rpb_jax.engine.offsets import target_aim
from rpb_jax.engine.stored_predictions import PredictionRecord
from rpb_jax.store import results, start, streams
from rpb_jax.store.directory import METRICS, Directory

# For each piece of training, such as "stage_1": the metrics at each of its reports.
Curves = dict[str, list[dict[str, float]]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject:
    """A run, a stream or stored predictions that passed `verify`.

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
      by_seed_alone: See `data.Sample`.
      readings: What was understood of the data; for a stream, of each batch.
      target: The claim that a run's threshold was moved for, if any.
    """

    name: str
    certificate: Certificate | StreamCertificate
    n: int
    dataset: str | None = None
    label_column: str | None
    classes: tuple[str, ...]
    encoder: Encoder | None = None
    confusions: dict[str, Confusion] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any]
    curves: Curves = dataclasses.field(default_factory=dict)
    by_seed_alone: bool = False
    readings: tuple[Reading | None, ...]
    target: Aim | None = None

    @property
    def short_name(self) -> str:
        """The end of the name, for a row of a comparison."""
        return self.name if len(self.name) < 30 else f"…{self.name[-28:]}"


def read_subject(directory: Directory) -> Subject:
    """Refuses a directory whose hashes, KLs or bounds do not hold."""
    record, certificate = results.read(directory)
    if isinstance(record, PredictionRecord):
        return _predictions(directory, record, certificate)
    if isinstance(record, StreamManifest):
        return _stream(directory, record, certificate)
    return _run(directory, record, certificate)


def _predictions(
    directory: Directory, record: PredictionRecord, certificate: Certificate
) -> Subject:
    return Subject(
        name=str(directory),
        certificate=certificate,
        n=certificate.n,
        dataset=record.dataset,
        label_column=record.label_column,
        classes=certificate.classes,
        confusions={
            name: next(table for table in tables if table.subgroup is None)
            for name, tables in record.confusions.items()
            if not certificate.is_pass_fail
        },
        settings=record.read_options | ({"seed": record.seed} if record.group_column else {}),
        readings=(record.reading,),
    )


def _stream(
    directory: Directory, manifest: StreamManifest, certificate: StreamCertificate
) -> Subject:
    settings = {"preset": manifest.preset, **dataclasses.asdict(manifest.budget)}
    readings = tuple(streams.reading_of(directory, i + 1) for i in range(len(certificate.history)))
    n = certificate.history[-1].n_seen
    return _trained(directory, manifest, settings, certificate=certificate, n=n, readings=readings)


def _run(directory: Directory, manifest: RunManifest, certificate: Certificate) -> Subject:
    settings: dict[str, Any] = {"method": certificate.method}
    if manifest.learner is not None:
        settings["learner"] = manifest.learner
    elif certificate.stages[-1].kl is not None:  # Most of a recipe is about distributions.
        settings |= manifest.recipe
    target = ((manifest.config or {}).get("pilot") or {}).get("target")
    return _trained(
        directory,
        manifest,
        settings,
        target=target and target_aim(target, certificate.classes),
        certificate=certificate,
        n=certificate.n,
        dataset=manifest.dataset,
        readings=(manifest.reading,),
        confusions={"": certificate.confusion} if certificate.confusion else {},
        curves=_curves(directory.path / METRICS),
    )


def _trained(
    directory: Directory, manifest: Manifest, settings: dict[str, Any], **fields: Any
) -> Subject:
    encoder = start.read_encoder(directory)
    settings = {"model": manifest.model, "seed": manifest.seed, **settings}
    return Subject(
        name=str(directory),
        label_column=encoder.label_column,
        classes=tuple(map(str, encoder.classes or ())),
        encoder=encoder,
        settings={name: value for name, value in settings.items() if value not in (None, {}, [])},
        by_seed_alone=manifest.by_seed_alone,
        **fields,
    )


def _curves(path: pathlib.Path) -> Curves:
    """Whatever finite numbers a learner reported. No certificate rests on them."""
    curves: Curves = {}
    try:
        for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
            record = dict(json.loads(line))
            name = str(record.pop("name"))
            numbers = {key: x for key, x in record.items() if isinstance(x, int | float)}
            curves.setdefault(name, []).append(
                {key: float(x) for key, x in numbers.items() if math.isfinite(x)}
            )
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        message = f"{path} is damaged, so the report has no training curves."
        warnings.warn(message, RpbWarning, stacklevel=2)
        return {}
    return curves
