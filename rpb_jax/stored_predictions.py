"""Certifies a model that was trained elsewhere, from its predictions on rows that it never saw."""

import dataclasses
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.arguments import as_whole, checked
from rpb_jax.certificates import Certificate, Counts, LossValues, deltas_for, questions, tabulate
from rpb_jax.certificates.predictions import PredictedLosses
from rpb_jax.data import ReadOptions, inspection, stored_predictions
from rpb_jax.data.frames import is_frame
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import listing
from rpb_jax.data.readers import kinds
from rpb_jax.data.stored_predictions import Columns, Outcomes
from rpb_jax.engine import inputs, regression
from rpb_jax.errors import RpbError
from rpb_jax.store import checks, prediction_directory, records
from rpb_jax.store.prediction_directory import PredictionRecord
from rpb_jax.training.losses import ZERO_ONE, Loss

DECLARATION = (
    "The user declares that no model named here ever saw these rows: not in training, nor in "
    "preprocessing, tuning, or the choice of a threshold, a prompt or the model itself."
)


def certify_predictions(
    data: Any,
    predictions: Any = None,
    *,
    workdir: str | os.PathLike[str] | None = None,
    metrics: str | Sequence[str] = ("error",),
    confidence: float = 0.965,
    classes: Sequence[Any] | None = None,
    prediction_columns: str | Sequence[str] | None = None,
    groups: Any = None,
    subgroups: Any = None,
    seed: int = 0,
    never_saw_data: bool = True,
    loss: Loss | str = ZERO_ONE,
    **options: Any,
) -> Certificate:
    """Certifies any classifier from its predictions, by exact binomial tails.

    Calling this declares that the model never saw these rows, and the certificate records that.
    A prediction that is missing, or is none of the classes, counts as an error.

    Args:
      data: The true labels, of shape (n,); or a table file, frame or dict that holds the labels
        and the predictions; or the pair `(labels, predictions)`.
      predictions: Beside labels, the predicted classes, of shape (n,); or a dict or frame of two
        models' predictions, which are then compared.
      workdir: Stores the certificate here, for `verify` and `report`. The same call returns it
        again; one with other settings or data is refused.
      metrics: Any of "error", "balanced_error", "recall", "precision" and "false_positive_rate".
        The last three are claimed for every class, or for one, as in "recall:Yes".
      confidence: The probability with which all claims hold together.
      classes: The possible labels; by default those that occur among the true ones.
      prediction_columns: A table's column of predictions, or two; by default "prediction".
      groups: Shape (n,). Rows that share a value, such as a patient's visits, are not independent,
        and one random row of each group is counted.
      subgroups: Shape (n,), or a dict or frame of such columns. Each value gets claims of its own.
      seed: Chooses the row of each group, together with the data.
      never_saw_data: The declaration. Without it there is nothing to certify.
      loss: Another loss than 0-1, as for `train`; its mean is bounded by betting. For a regression
        the predictions are its outputs. A predicted class stands for an output of 1 among zeros.
      **options: For a table: `label_column` (by default "label"), `group_column`,
        `subgroup_columns`, and the fields of `data.ReadOptions` that say how a file is written.
    """
    if not checked("never_saw_data", never_saw_data, bool):
        raise RpbError(
            "predictions certify a model only on rows that it never saw: predict on fresh rows, "
            "or let `rpb train` train and certify on the same ones"
        )
    path = None if workdir is None else records.as_directory(workdir)
    budget, seed = deltas_for(confidence), as_whole("seed", seed, least=0)
    is_table = is_frame(data) and getattr(data, "shape", ())[1:] != (1,)
    if predictions is not None and (is_table or isinstance(data, str | os.PathLike)):
        raise RpbError("a table holds its predictions: name them in prediction_columns")
    loss = inputs.as_loss(loss)
    if loss.regression and classes is not None:
        raise RpbError("a regression has no classes: declare none")
    columns = stored_predictions.read(
        data if predictions is None else (data, predictions),
        prediction_columns=prediction_columns,
        groups=groups,
        subgroups=subgroups,
        regression=loss.regression,
        **options,
    )
    known = () if loss.regression else stored_predictions.classes_of(columns, classes)
    # Refuses too many subgroups before any work is done on their values.
    values = {name: column.values for name, column in columns.subgroups.items()}
    dataclasses.replace(questions(metrics, known), subgroups=values)
    reading = inspection.announced(
        stored_predictions.reading_of(columns, known, classes is not None)
    )
    outcomes = stored_predictions.outcomes_of(columns, known, seed)
    record = PredictionRecord(
        dataset=columns.source,
        read_options=ReadOptions.parse(options).given(),
        label_column=columns.label_column,
        group_column=columns.group_column,
        rows=len(columns.labels.codes),
        seed=seed,
        declared_classes=classes is not None,
        delta=budget[0],
        delta_mc=budget[1],
        questions=questions(metrics, known, {n: c.values for n, c in outcomes.subgroups.items()}),
        assumptions=_assumptions(columns, len(outcomes.labels), known, classes is not None),
        reading=reading,
        **_counted(outcomes, len(known), loss),
    )
    certificate = dataclasses.replace(record.certificate(), versions=checks.versions())
    return certificate if path is None else prediction_directory.write(path, record, certificate)


def verify_predictions(
    workdir: pathlib.Path, data: Any, options: Mapping[str, Any], loss: Loss | str
) -> Certificate:
    """Checks the directory and, given the data, counts again. `verify` has the arguments."""
    record, certificate = prediction_directory.read(workdir)
    if data is None:
        return certificate
    loss = inputs.as_loss(loss, record.loss)
    if loss.name != record.loss:
        raise RpbError(f"the certificate is about the loss {record.loss!r}: pass it to count again")
    options = _remembered(record, data) | dict(options)
    with checks.reading_again(record.format):
        columns = stored_predictions.read(data, regression=loss.regression, **options)
    declared = record.questions.classes
    classes = stored_predictions.classes_of(columns, declared) if declared else ()
    inspection.announced(stored_predictions.reading_of(columns, classes, are_declared=True))
    # What the columns are called this time is no matter, but each must be there.
    wanted = record.models, list(record.questions.subgroups)
    has_groups = (record.group_column is not None, columns.groups is not None)
    given = columns.predictions, columns.subgroups
    if list(map(len, wanted)) != list(map(len, given)) or len(set(has_groups)) > 1:
        raise RpbError(
            f"the certificate is about the predictions {wanted[0]}, the subgroups {wanted[1]} and "
            f"the groups {record.group_column!r}: pass the same ones to count again"
        )
    columns = dataclasses.replace(
        columns,
        predictions=dict(zip(wanted[0], given[0].values(), strict=True)),
        subgroups=dict(zip(wanted[1], given[1].values(), strict=True)),
    )
    with checks.reading_again(record.format):
        outcomes = stored_predictions.outcomes_of(columns, classes, record.seed)
        if outcomes.fingerprint != record.fingerprint:
            raise RpbError(f"this is not the data that was certified ({record.dataset})")
    again = dataclasses.replace(
        record, rows=len(columns.labels.codes), **_counted(outcomes, len(classes), loss)
    )
    checks.refuse(workdir, [f"its record has {found}" for found in record.differences(again)])
    return certificate


def _remembered(record: PredictionRecord, data: Any) -> dict[str, Any]:
    """The options that read `data` as the certified table was read."""
    if isinstance(data, tuple):
        return {}
    usable: Sequence[str] = (*stored_predictions.COLUMN_OPTIONS, "missing")
    if isinstance(data, str | os.PathLike):
        usable = kinds.usable_options(data)
    options = {name: value for name, value in record.read_options.items() if name in usable}
    names = {"label_column": record.label_column, "prediction_columns": record.models}
    return names | options


def _counted(outcomes: Outcomes, n_classes: int, loss: Loss) -> dict[str, Any]:
    """The fields of a `PredictionRecord` that come from the rows."""
    y, answers = outcomes.labels, outcomes.predictions
    paired, losses = None, None if loss == ZERO_ONE else _losses(outcomes, n_classes, loss)
    if len(answers) == 2 and losses is None:
        first, second = ((answer != y) | (y < 0) for answer in answers.values())
        paired = Counts(*np.bincount(first + 2 * second, minlength=4).tolist())
    tables = {
        name: tabulate(y, a, n_classes, outcomes.subgroups)
        for name, a in answers.items()
        if n_classes
    }
    return {
        "fingerprint": outcomes.fingerprint,
        "confusions": tables,
        "paired": paired,
        "losses": losses,
    }


def _losses(outcomes: Outcomes, n_classes: int, loss: Loss) -> PredictedLosses:
    y, loss, found = outcomes.labels, loss.for_labels(outcomes.labels.shape[1:]), []
    for outputs in outcomes.predictions.values():
        labels, rows = y, np.arange(len(y))
        if n_classes:  # Each pair of a label and an answer is scored once.
            pairs, rows = np.unique(np.stack([y, outputs]), axis=1, return_inverse=True)
            labels, answers = pairs[0], pairs[1, :, None]
            is_class = (answers >= 0) & (answers < n_classes)
            outputs = np.where(is_class, answers == np.arange(n_classes), np.nan).astype(np.float32)
        loss.check_name(outputs.shape[1])
        found.append(loss.in_range(loss.on_rows(outputs, labels))[rows.ravel()])
    others = found[::-1] if len(found) == 2 else [None]
    values = (LossValues.of(own, other, 1) for own, other in zip(found, others, strict=True))
    is_one_number = loss.regression and y.ndim == 1 and outputs.shape[1] == 1
    baseline = regression.best_constant(loss, y) if is_one_number else None
    return PredictedLosses(
        loss.name, dict(zip(outcomes.predictions, values, strict=True)), baseline
    )


def _assumptions(
    columns: Columns, n: int, classes: Sequence[Label], are_declared: bool
) -> tuple[str, ...]:
    taken = "were read from these rows and are taken as known beforehand"
    sentences = [
        DECLARATION,
        "Each prediction was made from its own row alone, and without its label.",
    ]
    if classes:
        origin = "were declared by the user" if are_declared else taken
        sentences.append(f"The {len(classes):,} classes {origin}.")
    if columns.groups is not None:
        sentences.append(
            f"The {len(columns.labels.codes):,} rows form {n:,} groups by "
            f"{columns.group_column!r}, which are taken as independent and as new to the model. "
            "One random row of each was counted, under a seed that was fixed beforehand."
        )
    if columns.subgroups:
        sentences.append(f"The subgroups of {listing(columns.subgroups)} {taken}.")
    return tuple(sentences)
