"""`rpb certify`: a model that was trained elsewhere, by its predictions on rows it never saw."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.base.arguments import as_tuple, as_whole, checked
from rpb_jax.base.errors import DoubtsError, RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.certificates import deltas_for, questions
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.data import doubts, inspection, pass_fail, stored_outcomes, stored_predictions
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import listing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers.frames import is_frame
from rpb_jax.data.stored_predictions import Columns
from rpb_jax.engine import inputs
from rpb_jax.engine.offsets import target_aim
from rpb_jax.engine.stored_predictions import PredictionRecord, check_lone_score, counted
from rpb_jax.store import predictions as stored
from rpb_jax.store.directory import Directory, Kind, with_versions
from rpb_jax.training.losses import ZERO_ONE, Loss

DECLARATION = (
    "The user declares that no model named here ever saw these rows: not in training, nor in "
    "preprocessing, tuning, or the choice of a threshold, a prompt or the model itself."
)


class HeldOut(NamedTuple):
    """How the scikit-learn estimator says that it held the rows out, and the user declared nothing.

    Attributes:
      assumption: What is taken on trust in place of the user's declaration.
      has_declared_classes: Whether the user named the classes, or the estimator read them.
    """

    assumption: str
    has_declared_classes: bool


def certify_predictions(
    data: Any = None,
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
      score_columns: In place of predictions, a table's column of scores for each class, as a dict
        or as "Yes=p_yes,No=p_no". The class with the highest is the answer. Of two classes, one may
        have its probability alone. Beside predictions, they serve only a `coverage`.
      scores: The same beside an array of labels: a dict or frame of numbers by class.
      target: With scores, a claim for which a threshold is chosen, such as "recall:Yes>=0.8".
      answered_error: With scores, the most error among the answers if the model may abstain.
      coverage: With scores or for a regression, how often a set or interval is to hold the truth.
      model_file: The model's file. The certificate records its hash, and takes it on trust that
        the predictions came from it.
      assumptions: Further sentences for the certificate, on what you take on trust.
      passed_columns: In place of labels and predictions, a table's column that says whether the
        model passed each case, or two. A fail is an error, and so is a missing value.
      passed: The same without a table: truth values of shape (n,), or a dict or frame of two.
      margin: For two models, by how much the first may be worse than the second. The certificate
        then has a `verdict`, as that of `compare` has. It may be chosen afterwards.
      **options: For a table: `label_column` (by default "label"), `group_column`,
        `subgroup_columns`, and the options of `data.load` that say how a file is written. For
        any data, `copies` and `assume`.
    """
    if not checked("never_saw_data", never_saw_data, bool):
        raise RpbError(
            "predictions certify a model only on rows that it never saw: predict on fresh rows, "
            "or let `rpb train` train and certify on the same ones"
        )
    directory = None if workdir is None else Directory.at(workdir)
    budget, seed = deltas_for(confidence), as_whole("seed", seed, least=0)
    is_table = is_frame(data) and getattr(data, "shape", ())[1:] != (1,)
    if predictions is not None and (is_table or isinstance(data, str | os.PathLike)):
        raise RpbError("a table holds its predictions: name them in prediction_columns")
    loss = inputs.as_loss(loss)
    if loss.regression and classes is not None:
        raise RpbError("a regression has no classes: declare none")
    held_out = checked("held_out", options.pop("held_out", None), HeldOut | None)
    columns = stored_predictions.read(
        data if predictions is None else (data, predictions),
        prediction_columns=prediction_columns,
        score_columns=score_columns,
        scores=scores,
        passed_columns=passed_columns,
        passed=passed,
        groups=groups,
        subgroups=subgroups,
        regression=loss.regression,
        **options,
    )
    if columns.is_pass_fail:
        aims_given = (target, answered_error, coverage)
        _check_pass_fail(metrics, loss, classes, aims_given)
        classes = pass_fail.OUTCOMES
    columns = dataclasses.replace(columns, is_held_out=held_out is not None)
    are_declared = classes is not None if held_out is None else held_out.has_declared_classes
    known = () if loss.regression else stored_outcomes.known_classes(columns, classes)
    values = {name: column.values for name, column in columns.subgroups.items()}
    asked = questions(metrics, known, answered_error=answered_error, coverage=coverage)
    aims = (*([] if target is None else [target_aim(target, known or None)]), *asked.aims)
    asked = dataclasses.replace(asked, subgroups=values, aims=aims)
    _check_scores(columns, asked, loss)
    if model_file is not None and len(columns.predictions) > 1:
        raise RpbError("--model_file is the file of one model, and two are compared: leave it out")
    hashed = None if model_file is None else model_file_of(model_file)
    reading, rows, doubted, copy_rule = stored_outcomes.inspected(
        columns, known, classes is not None, stored.read_copy_rule(directory)
    )
    kept = stored_outcomes.counted_rows(columns, known, seed, rows)
    is_stored = directory is not None and directory.kind is Kind.PREDICTIONS
    if doubted and not is_stored:
        raise DoubtsError(doubted)
    inspection.announced(reading)
    own = (
        DECLARATION if held_out is None else held_out.assumption,
        *_assumptions(columns, len(kept.labels), known, are_declared),
    )
    own += reading.assumptions
    own += (*doubts.assumptions(columns.declarations), *as_tuple("assumptions", assumptions, str))
    if columns.table is not None:  # Its options hold any code page that was guessed.
        options = options | {"encoding": columns.table.raw.options.encoding}
    record = PredictionRecord(
        dataset=columns.source,
        read_options=ReadOptions.parse(options).given(),
        label_column=columns.label_column,
        group_column=columns.group_column,
        rows=len(columns.labels.codes),
        copy_rule=copy_rule,
        seed=seed,
        declared_classes=are_declared,
        delta=budget[0],
        delta_mc=budget[1],
        questions=asked,
        assumptions=(*own, *_about_model_file(hashed)),
        reading=reading,
        score_columns=columns.score_columns,
        model_file=hashed,
        **counted(kept, asked, loss, budget),
    )
    certificate = with_versions(record.certificate().with_margin(margin))
    if directory is None:
        return certificate
    return stored.write(directory, record, certificate).with_doubts(doubted)


def model_file_of(file: str | os.PathLike[str]) -> dict[str, str]:
    """A file's name and hash, as a certificate records them."""
    path = resolve_path(file, "model_file")
    if not path.is_file():
        raise RpbError(f"--model_file={file} is no file: for a folder, name an archive of it")
    with path.open("rb") as opened:
        return {"name": path.name, "sha256": hashlib.file_digest(opened, "sha256").hexdigest()}


def _about_model_file(hashed: Mapping[str, str] | None) -> list[str]:
    if hashed is None:
        return []
    return [
        f"The user declares that the predictions came from the file {hashed['name']!r}, whose "
        f"SHA-256 is {hashed['sha256']}."
    ]


def _check_pass_fail(
    metrics: str | Sequence[str], loss: Loss, classes: object, aims: Sequence[object]
) -> None:
    """Refuses whatever needs labels."""
    asks_more = questions(metrics, pass_fail.OUTCOMES).count > 0
    has_aim = any(aim is not None for aim in aims)
    if asks_more or has_aim or loss != ZERO_ONE or classes is not None:
        raise RpbError(
            "passes and fails give an error rate alone: for classes, other metrics, a loss or a "
            "threshold, give labels and predictions"
        )


def _check_scores(columns: Columns, asked: Questions, loss: Loss) -> None:
    """Refuses aims and answers that these columns cannot give."""
    if asked.aims and loss.regression:
        shapes = [np.shape(c.values)[1:] for c in (columns.labels, *columns.predictions.values())]
        if any(math.prod(shape) != 1 for shape in shapes):
            raise RpbError("--coverage gives intervals for predictions of one number: leave it out")
    elif asked.aims and columns.scores is None:
        raise RpbError("a threshold needs the model's scores: name them in --score_columns")
    elif columns.scores and columns.predictions and {a.metric for a in asked.aims} != {"coverage"}:
        raise RpbError(
            "scores decide the answers, so beside predictions they serve only a --coverage: give "
            "no predictions for another threshold"
        )
    check_lone_score(columns.scores, asked)


def _assumptions(
    columns: Columns, n: int, classes: Sequence[Label], are_declared: bool
) -> tuple[str, ...]:
    taken = "were read from these rows and are taken as known beforehand"
    sentences = ["Each prediction was made from its own row alone, and without its label."]
    if columns.is_pass_fail:
        sentences[0] = "Each case was answered and judged by itself, and a fail is an error."
    elif classes:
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
