"""Counts the errors or losses of stored predictions, for `certify`, `verify` and `check` alike."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import thresholds
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.claims import Baseline
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.decisions import Decision
from rpb_jax.certificates.evidence import Counts, Tally
from rpb_jax.certificates.outcomes import Outcomes, compute_zero_one_losses
from rpb_jax.certificates.prediction_claims import PredictedLosses, divide_prediction_budget
from rpb_jax.certificates.thresholds import Trial
from rpb_jax.data.prediction_rows import CountedRows
from rpb_jax.engine import regression
from rpb_jax.training.losses import ZERO_ONE, Loss

# What a model is called whose predictions come from its scores.
MODEL_OF_SCORES = "scores"


class PredictionCounts(NamedTuple):
    """The fields of a `PredictionRecord` that come from the rows. It describes them."""

    fingerprint: str
    confusions: dict[str, tuple[Confusion, ...]]
    paired: Counts | None
    losses: PredictedLosses | None
    trials: tuple[Trial, ...]


def count_predictions(
    rows: CountedRows, questions: Questions, loss: Loss, delta: float, delta_mc: float
) -> PredictionCounts:
    """Chooses any thresholds that the questions ask for, and counts what each model did.

    The thresholds are tested at the share of `delta` and `delta_mc` that the certificate will give
    them. The threshold of a target, such as a recall of 80%, changes the answers, so the rows that
    were set aside for it are not counted.
    """
    has_other_loss = loss != ZERO_ONE
    trials: tuple[Trial, ...] = ()
    if questions.aims:
        n_models = max(1, len(rows.predictions))
        ledger = divide_prediction_budget(n_models, questions, has_other_loss, delta, delta_mc)
        share = ledger.of_each_claim(stage=0)
        trials = thresholds.try_aims(questions.aims, share, _get_scores(rows), rows.labels)
    decision = Decision()
    if questions.has_target:
        rows = rows.select(slice(trials[0].n_aside, None))
        decision = thresholds.build_chosen_decision(questions.aims, trials)

    outcomes = find_prediction_outcomes(rows, len(questions.classes), loss, decision)
    tallies = _tally_models(outcomes, keeps_values=has_other_loss)
    confusions = {}
    if questions.classes:
        confusions = {name: tally.confusions for name, tally in tallies.items()}
    paired = None
    losses = None
    if has_other_loss:
        values = {name: tally.values for name, tally in tallies.items() if tally.values}
        losses = PredictedLosses(loss.name, values, _find_constant_baseline(rows, loss))
    elif len(tallies) == 2:
        first, _ = tallies.values()
        paired = first.counts
    return PredictionCounts(rows.fingerprint, confusions, paired, losses, trials)


def find_prediction_outcomes(
    rows: CountedRows, n_classes: int, loss: Loss, decision: Decision
) -> dict[str, Outcomes]:
    """Returns, by model, its answer and its loss on each row.

    Where there are scores and no predictions, `decision` turns the scores into the answers.
    """
    by_model = rows.predictions
    has_own_predictions = any(name != MODEL_OF_SCORES for name in by_model)
    if rows.scores is not None and not has_own_predictions:
        by_model = {MODEL_OF_SCORES: decision.choose_answers(rows.scores)}
    loss = loss.for_labels(rows.labels.shape[1:])
    has_thresholds = decision != Decision()
    marks = decision.mark(_get_scores(rows), rows.labels) if has_thresholds else None
    outcomes = {}
    for name, answers in by_model.items():
        losses = compute_stored_losses(rows.labels, answers, n_classes, loss)
        outcomes[name] = Outcomes(losses, answers, rows.labels, n_classes, rows.subgroups, marks)
    return outcomes


def check_lone_score(scores: Mapping[str, np.ndarray] | None, questions: Questions) -> None:
    """Refuses scores of one class alone that are no probabilities.

    The other class's scores are taken to be 1 − p, which is right only for probabilities. If
    nothing but a target is asked for, such as a recall of 80%, only the order of the scores
    matters, and any numbers will do.
    """
    if scores is None or len(scores) != 1:
        return
    ((name, numbers),) = scores.items()
    leaves_unit_interval = (np.abs(numbers - 0.5) > 0.5).any()
    has_only_target = questions.has_target and len(questions.aims) == 1
    if leaves_unit_interval and not has_only_target:
        raise RpbError(
            f"the scores of {name!r} are no probabilities, so those of the other class are "
            "unknown: give a column for each class, or only a --target"
        )


def compute_stored_losses(
    labels: np.ndarray, outputs: np.ndarray, n_classes: int, loss: Loss
) -> np.ndarray:
    """Computes each row's loss.

    Args:
      labels: Class indices, or a regression's targets.
      outputs: Class indices of shape (n,); or a model's own outputs, of shape (n, k).
      n_classes: The number of classes if `outputs` are class indices, and otherwise 0.
      loss: The loss. Any other than 0-1 gets a class as a one-hot vector.
    """
    if loss == ZERO_ONE:
        return compute_zero_one_losses(labels, outputs)
    case_of_row = np.arange(len(labels))
    if n_classes:
        # The loss is computed once for each pair of a label and an answer.
        pairs, case_of_row = np.unique(np.stack([labels, outputs]), axis=1, return_inverse=True)
        labels = pairs[0]
        outputs = encode_one_hot(pairs[1], n_classes)
    loss.check_name(outputs.shape[1])
    return loss.in_range(loss.on_rows(outputs, labels))[case_of_row.ravel()]


def encode_one_hot(answers: np.ndarray, n_classes: int) -> np.ndarray:
    """Returns the outputs that class indices stand for: 1 among zeros, or NaN for no class."""
    column = answers[:, None]
    is_class = (column >= 0) & (column < n_classes)
    return np.where(is_class, column == np.arange(n_classes), np.nan).astype(np.float32)


def _tally_models(outcomes: Mapping[str, Outcomes], *, keeps_values: bool) -> dict[str, Tally]:
    """Counts the errors of one model or of two, and with `keeps_values` their real-valued losses.

    Each of two is also counted against the other: its loss less γ = 1 times the other's.
    """
    references: list[np.ndarray | None] = [None]
    if len(outcomes) == 2:
        first, second = outcomes.values()
        references = [second.losses, first.losses]
    return {
        name: outcomes[name].tally(reference, gamma=1, keeps_values=keeps_values)
        for name, reference in zip(outcomes, references, strict=True)
    }


def _find_constant_baseline(rows: CountedRows, loss: Loss) -> Baseline | None:
    """Finds the best constant prediction for a regression of one number, and otherwise None."""
    is_one_number = loss.regression and rows.labels.ndim == 1 and _get_scores(rows).shape[1] == 1
    if not is_one_number:
        return None
    return regression.measure_constant(loss.for_labels(shape=()), rows.labels)


def _get_scores(rows: CountedRows) -> np.ndarray:
    """Returns what thresholds apply to: the scores, or else a regression's predictions."""
    if rows.scores is not None:
        return rows.scores
    return next(iter(rows.predictions.values()))
