"""Counts a model's stored predictions: for `certify`, `verify` and `check` alike."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.base.records import as_plain, differences
from rpb_jax.bounds._values import STEPS
from rpb_jax.certificates import thresholds
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.decisions import Decision
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.outcomes import Outcomes, zero_one_losses
from rpb_jax.certificates.predictions import PredictedLosses, certify_tables, ledger_for
from rpb_jax.certificates.thresholds import Trial
from rpb_jax.data import Reading, doubts, stored_predictions
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.labels import Label
from rpb_jax.data.readers import kinds
from rpb_jax.data.stored_outcomes import CountedRows, known_classes
from rpb_jax.data.stored_predictions import Columns
from rpb_jax.engine import regression
from rpb_jax.training.losses import ZERO_ONE, Loss

# What a model is called whose predictions come from its scores.
_SCORES = "scores"
# Where the rows came from is no matter to a certificate, and losses are compared more loosely.
_NOT_COMPARED = (
    *("dataset", "read_options", "label_column", "score_columns", "reading", "assumptions"),
    *("format_version", "losses", "declared_classes"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictionRecord:
    """What was asked of stored predictions, and what was counted. It holds no row.

    Attributes:
      dataset: The data's name, for the reader; `fingerprint` identifies them.
      read_options: The options that the table was read with.
      label_column: What the labels are called; None for columns of pass or fail.
      group_column: What the groups are called, or None.
      fingerprint: The hash of all rows.
      rows: Their number.
      copy_rule: Finds those that count again, where some are copies.
      seed: Chooses the row of each group, together with the fingerprint.
      declared_classes: Whether the user declared the classes.
      delta: δ.
      delta_mc: δ′, which joins δ.
      questions: The claims that were asked for, with the classes and the subgroups.
      assumptions: What is taken on trust, in sentences.
      confusions: For each column of predictions, its confusion tables.
      paired: For two columns, how often neither, only the first, only the second and both err.
      reading: What was understood of the source.
      losses: The values of another loss than 0-1, if that is what is certified.
      score_columns: By class, the columns of the scores that gave the predictions, if any did.
      trials: The evidence for the aims among the questions.
      model_file: The name and SHA-256 of the model's file, if the user gave one.
    """

    format_version: int = FORMAT_VERSION
    dataset: str
    read_options: dict[str, str]
    label_column: str | None
    group_column: str | None
    fingerprint: str
    rows: int
    copy_rule: CopyRule = dataclasses.field(default_factory=CopyRule)
    seed: int
    declared_classes: bool
    delta: float
    delta_mc: float
    questions: Questions
    assumptions: tuple[str, ...]
    confusions: dict[str, tuple[Confusion, ...]]
    paired: Counts | None
    reading: Reading | None = None
    losses: PredictedLosses | None = None
    score_columns: dict[str, str] | None = None
    trials: tuple[Trial, ...] = ()
    model_file: dict[str, str] | None = None

    @property
    def models(self) -> list[str]:
        """The names of the columns of predictions."""
        return list(self.confusions if self.losses is None else self.losses.values)

    @property
    def loss(self) -> str:
        """The name of the loss."""
        return ZERO_ONE.name if self.losses is None else self.losses.name

    def certificate(self) -> Certificate:
        """The certificate that these counts give."""
        certificate = certify_tables(
            self.confusions,
            self.questions,
            paired=self.paired,
            delta=self.delta,
            delta_mc=self.delta_mc,
            unit=self.group_column,
            assumptions=self.assumptions,
            fingerprints={"predictions": self.fingerprint},
            losses=self.losses,
            trials=self.trials,
        )
        if self.label_column is None:
            certificate = dataclasses.replace(
                certificate, classes=(), confusion=None, baseline=None
            )
        return dataclasses.replace(certificate, model_file=self.model_file)

    def differences(self, other: "PredictionRecord") -> Iterator[str]:
        """What is not the same in the other record. Where the rows came from is no matter."""
        said, found = (
            {
                "fingerprint": record.fingerprint,
                "prediction columns": record.models,
                "loss": record.loss,
                "confidence": round(1 - record.delta - record.delta_mc, 12),
                **as_plain(record),
                **dict.fromkeys(_NOT_COMPARED),
            }
            for record in (self, other)
        )
        for where, was, now in differences(said, found):
            yield "other data" if where == "fingerprint" else f"{where} = {was}, not {now}"
        if self.losses and other.losses:
            # Other hardware may round a loss into the next step of the grid.
            for one, two in zip(
                self.losses.values.values(), other.losses.values.values(), strict=False
            ):
                if one.total != two.total or one.distance(two) > one.total / STEPS:
                    yield f"a mean loss of {one.mean:.6f}, not {two.mean:.6f}"
            was, now = (e.baseline.error if e.baseline else 0 for e in (self.losses, other.losses))
            if abs(was - now) > 1 / STEPS:
                yield f"a baseline of {was}, not {now}"


def counted(
    rows: CountedRows, asked: Questions, loss: Loss, budget: tuple[float, float]
) -> dict[str, Any]:
    """The fields of a `PredictionRecord` that come from the rows."""
    trials, decision = tuple[Trial, ...](), Decision()
    if asked.aims:
        ledger = ledger_for(len(rows.predictions) or 1, asked, loss != ZERO_ONE, *budget)
        trials = thresholds.try_aims(
            asked.aims, ledger.of_each_claim(0), _scores(rows), rows.labels
        )
    if asked.has_target:
        rows = rows.at(slice(trials[0].n_aside, None))
        decision = thresholds.chosen_decision(asked.aims, trials)
    outcomes = outcomes_of(rows, len(asked.classes), loss, decision)
    # Of two models, each is the other's reference.
    others = [own.losses for own in reversed(outcomes.values())] if len(outcomes) == 2 else [None]
    tallies = {
        name: own.tally(other, gamma=1, keeps_values=loss != ZERO_ONE)
        for (name, own), other in zip(outcomes.items(), others, strict=True)
    }
    paired = losses = None
    if loss != ZERO_ONE:
        is_one_number = loss.regression and rows.labels.ndim == 1 and _scores(rows).shape[1] == 1
        baseline = (
            regression.best_constant(loss.for_labels(()), rows.labels) if is_one_number else None
        )
        losses = PredictedLosses(
            loss.name, {n: t.values for n, t in tallies.items() if t.values}, baseline
        )
    elif len(tallies) == 2:
        paired = next(iter(tallies.values())).counts
    return {
        "fingerprint": rows.fingerprint,
        "confusions": {name: tally.confusions for name, tally in tallies.items() if asked.classes},
        "paired": paired,
        "losses": losses,
        "trials": trials,
    }


def outcomes_of(
    rows: CountedRows, n_classes: int, loss: Loss, decision: Decision
) -> dict[str, Outcomes]:
    """What each model did on the rows. Scores that stand alone answer by the decision."""
    answers, y = rows.predictions, rows.labels
    if rows.scores is not None and not answers.keys() - {_SCORES}:
        answers = {_SCORES: decision.answers(rows.scores)}
    loss = loss.for_labels(y.shape[1:])
    marks = None if decision == Decision() else decision.mark(_scores(rows), y)
    return {
        name: Outcomes(
            compute_losses(y, own, n_classes, loss), own, y, n_classes, rows.subgroups, marks
        )
        for name, own in answers.items()
    }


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
    columns = stored_predictions.read(data, regression=loss.regression, **options)
    models = list(columns.predictions) or [_SCORES]
    has_groups = (record.group_column is not None, columns.groups is not None)
    needs_scores = bool(record.questions.aims and record.questions.classes) and not columns.scores
    if len(models) != len(record.models) or len(set(has_groups)) > 1 or needs_scores:
        raise RpbError(
            f"the certificate is about the predictions {record.models} and the groups "
            f"{record.group_column!r}: pass the same ones to count again"
        )
    if columns.is_pass_fail != (record.label_column is None):
        form = "passes and fails" if record.label_column is None else "labels and predictions"
        raise RpbError(f"the certificate is about {form}: give those to count again")
    check_lone_score(columns.scores, record.questions)
    named = dict(zip(record.models, columns.predictions.values(), strict=False))
    known = record.questions.classes
    classes = known_classes(columns, known) if known else ()
    return dataclasses.replace(columns, predictions=named), classes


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
    if isinstance(data, tuple) or "scores" in given or "passed" in given:
        return {}
    usable: Sequence[str] = (*stored_predictions.COLUMN_OPTIONS, "missing")
    if isinstance(data, str | os.PathLike):
        usable = kinds.usable_options(data)
    options: dict[str, Any] = {n: value for n, value in record.read_options.items() if n in usable}
    if record.label_column is None:
        return options | {"passed_columns": record.models}
    if record.score_columns is not None or "score_columns" in given:
        options["score_columns"] = record.score_columns
    if "score_columns" not in options or record.models != [_SCORES]:
        options["prediction_columns"] = record.models
    return {"label_column": record.label_column} | options


def _scores(rows: CountedRows) -> np.ndarray:
    """What thresholds apply to: the scores, or a regression's predictions."""
    return next(iter(rows.predictions.values())) if rows.scores is None else rows.scores


def compute_losses(
    labels: np.ndarray, outputs: np.ndarray, n_classes: int, loss: Loss
) -> np.ndarray:
    """Each row's loss. With `n_classes` the outputs are class indices, and with 0 a model's own."""
    if loss == ZERO_ONE:
        return zero_one_losses(labels, outputs)
    rows = np.arange(len(labels))
    if n_classes:  # Each pair of a label and an answer is scored once.
        pairs, rows = np.unique(np.stack([labels, outputs]), axis=1, return_inverse=True)
        labels = pairs[0]
        outputs = encode_one_hot(pairs[1], n_classes)
    loss.check_name(outputs.shape[1])
    return loss.in_range(loss.on_rows(outputs, labels))[rows.ravel()]


def encode_one_hot(answers: np.ndarray, n_classes: int) -> np.ndarray:
    """The outputs that stored classes stand for: 1 among zeros, or NaN for no class."""
    column = answers[:, None]
    is_class = (column >= 0) & (column < n_classes)
    return np.where(is_class, column == np.arange(n_classes), np.nan).astype(np.float32)
