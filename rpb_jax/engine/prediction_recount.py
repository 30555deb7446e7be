"""Reads rows the way that certified predictions were read, so that they can be counted again.

`verify` does so for the same rows, and `check` for new data.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.data import doubts
from rpb_jax.data.labels import Label
from rpb_jax.data.named_columns import COLUMN_OPTIONS
from rpb_jax.data.prediction_columns import PredictionColumns, read_prediction_columns
from rpb_jax.data.prediction_rows import find_prediction_classes
from rpb_jax.data.readers import kinds
from rpb_jax.engine.prediction_counts import MODEL_OF_SCORES, check_lone_score
from rpb_jax.engine.prediction_record import PredictionRecord
from rpb_jax.training.losses import Loss


def read_as_recorded(
    record: PredictionRecord,
    data: Any,
    options: Mapping[str, Any],
    loss: Loss,
    *,
    same_data: bool = False,
) -> tuple[PredictionColumns, tuple[Label, ...]]:
    """Reads stored predictions as the record's were read, and refuses those of another form.

    Args:
      record: The certificate's record.
      data: A table or arrays, as for `certify_predictions`.
      options: Arguments of `read_prediction_columns`, which win over the recorded ones.
      loss: The certified loss.
      same_data: Whether these are the certified rows, for which all declarations still hold.

    Returns:
      The columns, with the models under the names that the record gives them; and the classes.
    """
    declared = doubts.select_lasting_declarations(record.read_options, same_data=same_data)
    options = {**recall_read_options(record, data, options), **declared, **options}
    columns = read_prediction_columns(data, regression=loss.regression, **options)
    _check_same_form(record, columns)
    check_lone_score(columns.scores, record.questions)
    renamed = dict(zip(record.models, columns.predictions.values(), strict=False))
    recorded_classes = record.questions.classes
    classes = find_prediction_classes(columns, recorded_classes) if recorded_classes else ()
    return dataclasses.replace(columns, predictions=renamed), classes


def recall_read_options(
    record: PredictionRecord, data: Any, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the arguments that read the table `data` as the certified one was read.

    Arrays need none. `given` are the arguments that the user passes now, which the caller adds.
    """
    are_arrays = isinstance(data, tuple) or "scores" in given or "passed" in given
    if are_arrays:
        return {}
    usable: Sequence[str] = (*COLUMN_OPTIONS, "missing")
    if isinstance(data, str | os.PathLike):
        usable = kinds.list_usable_options(data)
    options: dict[str, Any] = {
        name: value for name, value in record.read_options.items() if name in usable
    }
    if record.is_pass_fail:
        return options | {"passed_columns": record.models}
    has_scores = record.score_columns is not None or "score_columns" in given
    if has_scores:
        options["score_columns"] = record.score_columns
    has_only_scores = has_scores and record.models == [MODEL_OF_SCORES]
    if not has_only_scores:
        options["prediction_columns"] = record.models
    return {"label_column": record.label_column} | options


def _check_same_form(record: PredictionRecord, columns: PredictionColumns) -> None:
    """Refuses columns on which the certificate's claims cannot be counted."""
    has_as_many_models = max(1, len(columns.predictions)) == len(record.models)
    is_grouped_alike = (record.group_column is None) == (columns.groups is None)
    needs_scores = bool(record.questions.aims and record.questions.classes)
    lacks_scores = needs_scores and not columns.scores
    if not has_as_many_models or not is_grouped_alike or lacks_scores:
        raise RpbError(
            f"the certificate is about the predictions {record.models} and the groups "
            f"{record.group_column!r}: pass the same ones to count again"
        )
    if columns.is_pass_fail != record.is_pass_fail:
        form = "passes and fails" if record.is_pass_fail else "labels and predictions"
        raise RpbError(f"the certificate is about {form}: give those to count again")
