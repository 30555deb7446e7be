"""Certifies a model that was trained elsewhere, from its predictions on rows that it never saw."""

import dataclasses
import math
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.arguments import as_tuple, as_whole, checked
from rpb_jax.certificates import (
    Certificate,
    Counts,
    LossValues,
    deltas_for,
    questions,
    tabulate,
    thresholds,
)
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.decisions import Decision
from rpb_jax.certificates.predictions import PredictedLosses, ledger_for
from rpb_jax.certificates.thresholds import Trial
from rpb_jax.data import ReadOptions, doubts, inspection, stored_predictions
from rpb_jax.data.frames import is_frame
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import listing
from rpb_jax.data.readers import kinds
from rpb_jax.data.stored_predictions import Columns, Outcomes
from rpb_jax.engine import inputs, regression
from rpb_jax.engine.thresholds import Target
from rpb_jax.errors import RpbError
from rpb_jax.store import checks, layout, prediction_directory, records
from rpb_jax.store.prediction_directory import PredictionRecord
from rpb_jax.training.losses import ZERO_ONE, Loss

# What a model is called whose predictions come from its scores.
_SCORES = "scores"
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
    score_columns: str | Mapping[Any, str] | None = None,
    scores: Any = None,
    target: str | None = None,
    answered_error: float | None = None,
    coverage: float | None = None,
    model_file: str | os.PathLike[str] | None = None,
    assumptions: Sequence[str] = (),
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
      **options: For a table: `label_column` (by default "label"), `group_column`,
        `subgroup_columns`, and the fields of `data.ReadOptions` that say how a file is written. For
        any data, `copies` and `assume`.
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
        score_columns=score_columns,
        scores=scores,
        groups=groups,
        subgroups=subgroups,
        regression=loss.regression,
        **options,
    )
    known = () if loss.regression else stored_predictions.classes_of(columns, classes)
    # Refuses too many subgroups before any work is done on their values.
    values = {name: column.values for name, column in columns.subgroups.items()}
    asked = questions(metrics, known, answered_error=answered_error, coverage=coverage)
    aims = (*([] if target is None else [Target.parse(target).aim(known or None)]), *asked.aims)
    asked = dataclasses.replace(asked, subgroups=values, aims=aims)
    _check_scores(columns, asked, loss)
    if model_file is not None and len(columns.predictions) > 1:
        raise RpbError("--model_file is the file of one model, and two are compared: leave it out")
    hashed = None if model_file is None else model_file_of(model_file)
    reading, rows, doubted = stored_predictions.inspected(columns, known, classes is not None)
    outcomes = stored_predictions.outcomes_of(columns, known, seed, rows)
    for doubt in () if path is not None and layout.holds_predictions(path) else doubted:
        raise RpbError(doubt)
    inspection.announced(reading)
    subgroup_values = {name: tuple(map(str, c.values)) for name, c in outcomes.subgroups.items()}
    asked = dataclasses.replace(asked, subgroups=subgroup_values)
    own = _assumptions(columns, len(outcomes.labels), known, classes is not None)
    own += (*doubts.assumptions(columns.declarations), *as_tuple("assumptions", assumptions, str))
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
        questions=asked,
        assumptions=(*own, *_about_model_file(hashed)),
        reading=reading,
        score_columns=columns.score_columns,
        model_file=hashed,
        **_counted(outcomes, asked, loss, budget),
    )
    certificate = dataclasses.replace(record.certificate(), versions=checks.versions())
    if path is None:
        return certificate
    return prediction_directory.write(path, record, certificate)._doubted(doubted)


def verify_predictions(
    workdir: pathlib.Path, data: Any, options: Mapping[str, Any], loss: Loss | str
) -> Certificate:
    """Checks the directory and, given the data, counts again. `verify` has the arguments."""
    record, certificate = prediction_directory.read(workdir)
    if data is None:
        return certificate
    loss = inputs.certified_loss(loss, record.loss)
    columns, classes = read_like(record, data, options, loss, same_data=True)
    reading, rows, doubted = stored_predictions.inspected(columns, classes, record.declared_classes)
    inspection.announced(reading)
    # What the columns are called this time is no matter, but each must be there.
    wanted = list(record.questions.subgroups)
    if len(wanted) != len(columns.subgroups):
        raise RpbError(f"the certificate is about the subgroups {wanted}: pass the same ones")
    named = dict(zip(wanted, columns.subgroups.values(), strict=True))
    columns = dataclasses.replace(columns, subgroups=named)
    with checks.reading_again(record.format):
        outcomes = stored_predictions.outcomes_of(columns, classes, record.seed, rows)
        if outcomes.fingerprint != record.fingerprint:
            raise RpbError(f"this is not the data that was certified ({record.dataset})")
    counted = _counted(outcomes, record.questions, loss, (record.delta, record.delta_mc))
    again = dataclasses.replace(record, rows=len(columns.labels.codes), **counted)
    checks.refuse(workdir, [f"its record has {found}" for found in record.differences(again)])
    return certificate._doubted(doubted)


def read_like(
    record: PredictionRecord,
    data: Any,
    options: Mapping[str, Any],
    loss: Loss,
    *,
    same_data: bool = False,
) -> tuple[Columns, tuple[Label, ...]]:
    """Rows that are read as the record's were, under its models' names; and its classes."""
    declared = doubts.remembered(record.read_options, same_data=same_data)
    options = remembered_options(record, data, options) | declared | dict(options)
    with checks.reading_again(record.format):
        columns = stored_predictions.read(data, regression=loss.regression, **options)
    models = list(columns.predictions) or [_SCORES]
    has_groups = (record.group_column is not None, columns.groups is not None)
    needs_scores = bool(record.questions.aims and record.questions.classes) and not columns.scores
    if len(models) != len(record.models) or len(set(has_groups)) > 1 or needs_scores:
        raise RpbError(
            f"the certificate is about the predictions {record.models} and the groups "
            f"{record.group_column!r}: pass the same ones to count again"
        )
    check_lone_score(columns.scores, record.questions)
    named = dict(zip(record.models, columns.predictions.values(), strict=False))
    known = record.questions.classes
    classes = stored_predictions.classes_of(columns, known) if known else ()
    return dataclasses.replace(columns, predictions=named), classes


def model_file_of(file: str | os.PathLike[str]) -> dict[str, str]:
    """A file's name and hash, as a certificate records them."""
    path = pathlib.Path(checked("model_file", file, str | os.PathLike)).expanduser()
    if not path.is_file():
        raise RpbError(f"--model_file={file} is no file: for a folder, name an archive of it")
    return {"name": path.name, "sha256": records.sha256(path)}


def check_model_file(certificate: Certificate, file: str | os.PathLike[str]) -> None:
    """Refuses another file than the one whose hash the certificate holds."""
    if certificate.model_file is None:
        raise RpbError("the certificate records no model's file: leave out --model_file")
    if model_file_of(file)["sha256"] != certificate.model_file["sha256"]:
        raise RpbError(f"{file} is not the model that was certified: its hash differs")


def _about_model_file(hashed: Mapping[str, str] | None) -> list[str]:
    if hashed is None:
        return []
    return [
        f"The user declares that the predictions came from the file {hashed['name']!r}, whose "
        f"SHA-256 is {hashed['sha256']}."
    ]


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


def check_lone_score(scores: Mapping[str, np.ndarray] | None, asked: Questions) -> None:
    """Refuses the scores of one class alone, if they must be probabilities and are none."""
    if scores and len(scores) == 1:
        ((name, own),) = scores.items()
        if (np.abs(own - 0.5) > 0.5).any() and not (asked.has_target and len(asked.aims) == 1):
            raise RpbError(
                f"the scores of {name!r} are no probabilities, so those of the other class are "
                "unknown: give a column for each class, or only a --target"
            )


def remembered_options(
    record: PredictionRecord, data: Any, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The options that read `data` as the certified table was read."""
    if isinstance(data, tuple) or "scores" in given:
        return {}
    usable: Sequence[str] = (*stored_predictions.COLUMN_OPTIONS, "missing")
    if isinstance(data, str | os.PathLike):
        usable = kinds.usable_options(data)
    options: dict[str, Any] = {n: value for n, value in record.read_options.items() if n in usable}
    if record.score_columns is not None or "score_columns" in given:
        options["score_columns"] = record.score_columns
    if "score_columns" not in options or record.models != [_SCORES]:
        options["prediction_columns"] = record.models
    return {"label_column": record.label_column} | options


def _counted(
    outcomes: Outcomes, asked: Questions, loss: Loss, budget: tuple[float, float]
) -> dict[str, Any]:
    """The fields of a `PredictionRecord` that come from the rows."""
    outcomes, trials = decided(outcomes, Decision()), tuple[Trial, ...]()
    if asked.aims:
        ledger = ledger_for(len(outcomes.predictions), asked, loss != ZERO_ONE, *budget)
        share, scores = ledger.of_each_claim(0), scores_of(outcomes)
        trials = thresholds.try_aims(asked.aims, share, scores, outcomes.labels)
    if asked.has_target:
        tested = outcomes.at(slice(trials[0].n_aside, None))
        outcomes = decided(tested, thresholds.decision_of(asked.aims, trials))
    y, answers, n_classes = outcomes.labels, outcomes.predictions, len(asked.classes)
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
        "trials": trials,
    }


def scores_of(outcomes: Outcomes) -> np.ndarray:
    """What thresholds apply to: the scores, or a regression's predictions."""
    return next(iter(outcomes.predictions.values())) if outcomes.scores is None else outcomes.scores


def decided(outcomes: Outcomes, decision: Decision) -> Outcomes:
    """The outcomes with the answers that this decision makes of their scores, if those decide."""
    if outcomes.scores is None or outcomes.predictions.keys() - {_SCORES}:
        return outcomes
    return outcomes._replace(predictions={_SCORES: decision.answers(outcomes.scores)})


def losses_of(outcomes: Outcomes, n_classes: int, loss: Loss) -> list[np.ndarray]:
    """For each model, its loss on each row."""
    y, loss, found = outcomes.labels, loss.for_labels(outcomes.labels.shape[1:]), []
    for outputs in outcomes.predictions.values():
        if loss == ZERO_ONE:
            found.append(((outputs != y) | (y < 0)).astype(np.float32))
            continue
        labels, rows = y, np.arange(len(y))
        if n_classes:  # Each pair of a label and an answer is scored once.
            pairs, rows = np.unique(np.stack([y, outputs]), axis=1, return_inverse=True)
            labels, answers = pairs[0], pairs[1, :, None]
            is_class = (answers >= 0) & (answers < n_classes)
            outputs = np.where(is_class, answers == np.arange(n_classes), np.nan).astype(np.float32)
        loss.check_name(outputs.shape[1])
        found.append(loss.in_range(loss.on_rows(outputs, labels))[rows.ravel()])
    return found


def _losses(outcomes: Outcomes, n_classes: int, loss: Loss) -> PredictedLosses:
    y, found = outcomes.labels, losses_of(outcomes, n_classes, loss)
    others = found[::-1] if len(found) == 2 else [None]
    values = (LossValues.of(own, other, 1) for own, other in zip(found, others, strict=True))
    is_one_number = loss.regression and y.ndim == 1 and scores_of(outcomes).shape[1] == 1
    baseline = regression.best_constant(loss.for_labels(()), y) if is_one_number else None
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
