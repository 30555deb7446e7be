"""`rpb verify` for stored predictions: with the data, it counts them again."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.commands.certify import hash_model_file
from rpb_jax.data import readings
from rpb_jax.data.prediction_columns import PredictionColumns
from rpb_jax.data.prediction_inspection import inspect_predictions
from rpb_jax.data.prediction_rows import choose_counted_rows
from rpb_jax.engine import inputs
from rpb_jax.engine.prediction_counts import count_predictions
from rpb_jax.engine.prediction_record import PredictionRecord
from rpb_jax.engine.prediction_recount import read_as_recorded
from rpb_jax.store import predictions, upgrade
from rpb_jax.store.directory import Directory
from rpb_jax.training.losses import Loss


def verify_predictions(
    directory: Directory,
    data: Any,
    loss: Loss | str,
    model_file: str | os.PathLike[str] | None,
    options: Mapping[str, Any],
) -> Certificate:
    """Returns the directory's certificate if it checks out. The arguments are those of `verify`.

    The bounds are always recomputed from the stored counts. With data, the counts are made again
    too, and whatever would get those data refused today is added to the certificate's alarms.
    """
    record, certificate = predictions.read_certified_predictions(directory)
    if model_file is not None:
        _check_model_file(certificate, model_file)
    if data is None and not options:
        return certificate

    loss = inputs.find_certified_loss(loss, record.loss)
    with upgrade.explain_earlier_misreading(record):
        columns, classes = read_as_recorded(record, data, options, loss, same_data=True)
        inspected = inspect_predictions(
            columns,
            classes,
            has_declared_classes=record.declared_classes,
            copy_rule=record.copy_rule,
        )
        readings.log_reading(inspected.reading)
        columns = _name_subgroups_as_recorded(columns, record)
        rows = choose_counted_rows(columns, classes, record.seed, inspected.rows)
        if rows.fingerprint != record.fingerprint:
            raise RpbError(f"this is not the data that was certified ({record.dataset})")
    counts = count_predictions(rows, record.questions, loss, record.delta, record.delta_mc)
    recounted = dataclasses.replace(record, rows=columns.n_rows, **counts._asdict())
    differences = record.list_differences(recounted)
    directory.refuse_if_any(f"its record has {difference}" for difference in differences)
    return certificate.with_doubts(inspected.doubts)


def _check_model_file(certificate: Certificate, model_file: str | os.PathLike[str]) -> None:
    if certificate.model_file is None:
        raise RpbError("the certificate records no model's file: leave out --model_file")
    if hash_model_file(model_file)["sha256"] != certificate.model_file["sha256"]:
        raise RpbError(f"{model_file} is not the model that was certified: its hash differs")


def _name_subgroups_as_recorded(
    columns: PredictionColumns, record: PredictionRecord
) -> PredictionColumns:
    """Gives the subgroups their recorded names, in order. What they are called now is no matter."""
    names = list(record.questions.subgroups)
    if len(names) != len(columns.subgroups):
        raise RpbError(f"the certificate is about the subgroups {names}: pass the same ones")
    subgroups = dict(zip(names, columns.subgroups.values(), strict=True))
    return dataclasses.replace(columns, subgroups=subgroups)
