"""`rpb certify`: a model that was trained elsewhere, by its predictions on rows it never saw.

The steps, in order:

    read      data/prediction_columns.py         labels and predictions as they are spelt
    inspect   data/prediction_inspection.py      copies, and reasons to refuse the rows
    choose    data/prediction_rows.py            class indices, and one row of each group
    count     engine/prediction_counts.py        confusion tables, losses and thresholds
    record    engine/prediction_record.py        those counts, with what was asked
    certify   certificates/prediction_claims.py  the bounds, from the record alone
    save      store/predictions.py               the directory
"""

import dataclasses
import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike

from rpb_jax.base.arguments import as_tuple, as_whole, convert_argument
from rpb_jax.base.errors import DoubtsError, RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.certificates import deltas_for, questions
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.data import doubts, readings
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import itemize
from rpb_jax.data.named_columns import TableKeywords
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.pass_fail import PASS_FAIL_CLASSES
from rpb_jax.data.prediction_columns import PredictionColumns, read_prediction_columns
from rpb_jax.data.prediction_inspection import inspect_predictions
from rpb_jax.data.prediction_rows import choose_counted_rows, find_prediction_classes
from rpb_jax.data.read_keywords import TextList
from rpb_jax.data.readers.frames import is_frame
from rpb_jax.engine import inputs
from rpb_jax.engine.offsets import parse_target_aim
from rpb_jax.engine.prediction_counts import check_lone_score, count_predictions
from rpb_jax.engine.prediction_record import PredictionRecord
from rpb_jax.store.directory import Directory, DirectoryKind, with_versions
from rpb_jax.store.predictions import read_copy_rule, write_certified_predictions
from rpb_jax.training.losses import ZERO_ONE, Loss

PREDICTIONS_DECLARATION = (
    "The user declares that no model named here ever saw these rows: not in training, nor in "
    "preprocessing, tuning, or the choice of a threshold, a prompt or the model itself."
)


class HeldOut(NamedTuple):
    """Says that the scikit-learn estimator held the rows out, so the user declared nothing.

    Attributes:
      assumption: What is taken on trust in place of the user's declaration.
      has_declared_classes: Whether the user named the classes, or the estimator read them.
    """

    assumption: str
    has_declared_classes: bool


class PredictionKeywords(TableKeywords, total=False):
    """The `**options` of `certify_predictions`. Only the estimator passes `held_out`."""

    subgroup_columns: TextList | None
    held_out: HeldOut | None


def certify_predictions(
    data: Any = None,
    predictions: Any = None,
    *,
    workdir: str | os.PathLike[str] | None = None,
    metrics: str | Sequence[str] = ("error",),
    confidence: float = 0.965,
    classes: Sequence[Any] | None = None,
    prediction_columns: str | Sequence[str] | None = None,
    groups: ArrayLike | None = None,
    subgroups: Any = None,
    seed: int = 0,
    never_saw_data: bool = True,
    loss: Loss | str = ZERO_ONE,
    score_columns: str | Mapping[Any, str] | None = None,
    scores: Any = None,
    target: str | None = None,
    answered_error: float | None = None,
    coverage: float | None = None,
    model_file: str | os.PathLike[str] | None = None,
    assumptions: Sequence[str] = (),
    passed_columns: str | Sequence[str] | None = None,
    passed: Any = None,
    margin: float | None = None,
    **options: Unpack[PredictionKeywords],
) -> Certificate:
    """Certifies any classifier from its predictions, by exact binomial tails.

    Calling this declares that the model never saw these rows, and the certificate records that:
    not in training, in tuning, or when a threshold, a prompt or the model was chosen. The rows must
    be a random sample, so do not balance the classes, or add rows until the bound is low enough.

    A prediction that is missing, or is none of the classes, counts as an error, with a warning. A
    missing one also counts against every class's precision and false positives.

    Args:
      data: The true labels, of shape (n,); or a table file, frame or dict that holds the labels
        and the predictions; or the pair `(labels, predictions)`.
      predictions: Beside labels, the predicted classes, of shape (n,); or a dict or frame of two
        models' predictions. Each of two gets all the claims, and the certificate says whether one
        has the lower error, and by at least how much. Give all rows, also those where they agree.
      workdir: Stores the certificate here, for `verify`, `check` and `report`, with the counts and
        no row. The same call returns it again; one with other settings or data is refused.
      metrics: Any of "error", "balanced_error", "recall", "precision" and "false_positive_rate".
        The last three are claimed for every class, or for one, as in "recall:Yes". Claims share δ,
        so each loosens the others a little, and at most 2,000 are allowed.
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
      score_columns: In place of predictions, a table's column of scores for each class, as a dict
        or as "Yes=p_yes,No=p_no". The class with the highest is the answer, and a row that lacks a
        score is an error. Of two classes, one may have its scores alone, if they are probabilities
        or only a `target` is asked for. Beside predictions, scores serve only a `coverage`.
      scores: The same beside an array of labels: a dict or frame of numbers by class.
      target: With scores, a claim for which a threshold is chosen, such as "recall:Yes>=0.8". Of
        the thresholds that are certified to meet it, the one with the fewest errors is taken. A
        fifth of the rows, 5,000 at most, is set aside for that, and all claims are about this
        threshold on the others. The certificate keeps it in `rules`: deploy it with all its digits.
      answered_error: With scores, the most error among the answers if the model may abstain.
      coverage: With scores or for a regression, how often a set or interval is to hold the truth.
      model_file: The model's file. The certificate records its SHA-256, which `verify` compares,
        and takes it on trust that the predictions came from it.
      assumptions: Further sentences for the certificate, on what you take on trust.
      passed_columns: In place of labels and predictions, a table's column that says whether the
        model passed each case, or two. A cell is pass or fail, true or false, yes or no, correct or
        wrong, or 1 or 0. A fail is an error, and so is a missing value.
      passed: The same without a table: truth values of shape (n,), or a dict or frame of two.
      margin: For two models, by how much the first may be worse than the second. The certificate
        then has a `verdict`, as that of `compare` has. It may be chosen afterwards.
      **options: For a table: `label_column` (by default "label"), `group_column`,
        `subgroup_columns`, and the options of `data.load` that say how a file is written. For
        any data, `copies` and `assume`.
    """
    if not convert_argument("never_saw_data", never_saw_data, bool):
        raise RpbError(
            "predictions certify a model only on rows that it never saw: predict on fresh rows, "
            "or let `rpb train` train and certify on the same ones"
        )
    directory = None if workdir is None else Directory.at(workdir)
    delta, delta_mc = deltas_for(confidence)
    seed = as_whole("seed", seed, least=0)
    if predictions is not None and _is_table_of_predictions(data):
        raise RpbError("a table holds its predictions: name them in prediction_columns")
    loss = inputs.as_loss(loss)
    if loss.regression and classes is not None:
        raise RpbError("a regression has no classes: declare none")
    read_options: dict[str, Any] = dict(options)
    held_out = convert_argument("held_out", read_options.pop("held_out", None), HeldOut | None)

    # Read the rows, and fix what is asked of them.
    columns = read_prediction_columns(
        data if predictions is None else (data, predictions),
        prediction_columns=prediction_columns,
        score_columns=score_columns,
        scores=scores,
        passed_columns=passed_columns,
        passed=passed,
        groups=groups,
        subgroups=subgroups,
        regression=loss.regression,
        **read_options,
    )
    columns = dataclasses.replace(columns, is_held_out=held_out is not None)
    if columns.is_pass_fail:
        _check_pass_fail_request(metrics, loss, classes, aims=(target, answered_error, coverage))
        classes = PASS_FAIL_CLASSES
    known_classes = () if loss.regression else find_prediction_classes(columns, classes)
    asked = questions(metrics, known_classes, answered_error=answered_error, coverage=coverage)
    aims = asked.aims
    if target is not None:
        aims = (parse_target_aim(target, known_classes or None), *aims)
    subgroup_values = {name: column.values for name, column in columns.subgroups.items()}
    asked = dataclasses.replace(asked, subgroups=subgroup_values, aims=aims)
    _check_scores_fit_aims(columns, asked, loss)
    if model_file is not None and len(columns.predictions) > 1:
        raise RpbError("--model_file is the file of one model, and two are compared: leave it out")
    hashed_file = None if model_file is None else hash_model_file(model_file)

    # Inspect them, and choose those that count.
    inspected = inspect_predictions(
        columns,
        known_classes,
        has_declared_classes=classes is not None,
        copy_rule=read_copy_rule(directory),
    )
    rows = choose_counted_rows(columns, known_classes, seed, inspected.rows)
    # A certificate that is stored already is still returned, with the doubts among its alarms.
    is_stored = directory is not None and directory.kind is DirectoryKind.PREDICTIONS
    if inspected.doubts and not is_stored:
        raise DoubtsError(inspected.doubts)
    readings.log_reading(inspected.reading)

    # Count, certify and save.
    are_declared = classes is not None if held_out is None else held_out.has_declared_classes
    all_assumptions = (
        PREDICTIONS_DECLARATION if held_out is None else held_out.assumption,
        *_list_row_assumptions(columns, len(rows.labels), known_classes, are_declared),
        *inspected.reading.assumptions,
        *doubts.describe_declarations(columns.declarations),
        *as_tuple("assumptions", assumptions, str),
        *_list_model_file_assumptions(hashed_file),
    )
    if columns.table is not None:
        # It holds any code page that was guessed, which a later release might guess otherwise.
        read_options["encoding"] = columns.table.raw.options.encoding
    record = PredictionRecord(
        dataset=columns.source,
        read_options=ReadOptions.parse(read_options).given(),
        label_column=columns.label_column,
        group_column=columns.group_column,
        rows=columns.n_rows,
        copy_rule=inspected.copy_rule,
        seed=seed,
        declared_classes=are_declared,
        delta=delta,
        delta_mc=delta_mc,
        questions=asked,
        assumptions=all_assumptions,
        reading=inspected.reading,
        score_columns=columns.score_columns,
        model_file=hashed_file,
        **count_predictions(rows, asked, loss, delta, delta_mc)._asdict(),
    )
    certificate = with_versions(record.certify().with_margin(margin))
    if directory is None:
        return certificate
    return write_certified_predictions(directory, record, certificate).with_doubts(inspected.doubts)


def hash_model_file(file: str | os.PathLike[str]) -> dict[str, str]:
    """Returns a file's "name" and "sha256", as a certificate records them."""
    path = resolve_path(file, "model_file")
    if not path.is_file():
        raise RpbError(f"--model_file={file} is no file: for a folder, name an archive of it")
    with path.open("rb") as opened:
        return {"name": path.name, "sha256": hashlib.file_digest(opened, "sha256").hexdigest()}


def _is_table_of_predictions(data: object) -> bool:
    """Whether it is a file or a frame. A frame of one column is taken for the labels alone."""
    if isinstance(data, str | os.PathLike):
        return True
    return is_frame(data) and getattr(data, "shape", ())[1:] != (1,)


def _check_pass_fail_request(
    metrics: str | Sequence[str], loss: Loss, classes: object, aims: Sequence[object]
) -> None:
    """Refuses whatever needs labels, since passes and fails give only an error rate.

    `aims` holds the arguments `target`, `answered_error` and `coverage`, each None if not given.
    """
    has_other_metrics = questions(metrics, PASS_FAIL_CLASSES).count > 0
    has_aim = any(aim is not None for aim in aims)
    if has_other_metrics or has_aim or loss != ZERO_ONE or classes is not None:
        raise RpbError(
            "passes and fails give an error rate alone: for classes, other metrics, a loss or a "
            "threshold, give labels and predictions"
        )


def _check_scores_fit_aims(columns: PredictionColumns, asked: Questions, loss: Loss) -> None:
    """Refuses thresholds that these columns cannot give, and scores that would go unused.

    An aim is a level, such as a coverage of 90%, for which a threshold is to be chosen.
    """
    asks_only_coverage = {aim.metric for aim in asked.aims} == {"coverage"}
    if asked.aims and loss.regression:
        all_columns = (columns.labels, *columns.predictions.values())
        widths = {math.prod(np.shape(column.values)[1:]) for column in all_columns}
        if widths != {1}:
            raise RpbError("--coverage gives intervals for predictions of one number: leave it out")
    elif asked.aims and columns.scores is None:
        raise RpbError("a threshold needs the model's scores: name them in --score_columns")
    elif columns.scores and columns.predictions and not asks_only_coverage:
        raise RpbError(
            "scores decide the answers, so beside predictions they serve only a --coverage: give "
            "no predictions for another threshold"
        )
    check_lone_score(columns.scores, asked)


def _list_row_assumptions(
    columns: PredictionColumns, n_counted: int, classes: Sequence[Label], are_declared: bool
) -> list[str]:
    """Returns the certificate's assumptions on the predictions, classes, groups and subgroups.

    `n_counted` is the number of rows that count, and `are_declared` says whether the user named the
    classes.
    """
    taken_as_known = "were read from these rows and are taken as known beforehand"
    if columns.is_pass_fail:
        sentences = ["Each case was answered and judged by itself, and a fail is an error."]
    else:
        sentences = ["Each prediction was made from its own row alone, and without its label."]
        if classes:
            origin = "were declared by the user" if are_declared else taken_as_known
            sentences.append(f"The {len(classes):,} classes {origin}.")
    if columns.groups is not None:
        sentences.append(
            f"The {columns.n_rows:,} rows form {n_counted:,} groups by "
            f"{columns.group_column!r}, which are taken as independent and as new to the model. "
            "One random row of each was counted, under a seed that was fixed beforehand."
        )
    if columns.subgroups:
        sentences.append(f"The subgroups of {itemize(columns.subgroups)} {taken_as_known}.")
    return sentences


def _list_model_file_assumptions(hashed_file: Mapping[str, str] | None) -> list[str]:
    """Returns the assumption that the predictions came from this file; none without a file."""
    if hashed_file is None:
        return []
    return [
        f"The user declares that the predictions came from the file {hashed_file['name']!r}, whose "
        f"SHA-256 is {hashed_file['sha256']}."
    ]
