"""Turns the columns of stored predictions into the independent examples that are counted."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import labels, shuffling
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import itemize, quote, warn
from rpb_jax.data.named_columns import is_missing_class
from rpb_jax.data.prediction_columns import PredictionColumns
from rpb_jax.data.prediction_scores import ADVICE_FOR_SCORES, stack_scores
from rpb_jax.data.spelling import parse_float

# A column with more different values than this for each class probably holds probabilities. It may
# have millions, which would take long to match with the classes one by one.
MOST_VALUES_PER_CLASS = 100

_MISSING_PREDICTION = -1


class CountedRows(NamedTuple):
    """One outcome for each independent example: every row, or one random row of each group.

    Attributes:
      labels: Shape (n,). Class indices; −1 for a label that is not among declared classes.
      predictions: For each column, shape (n,). Class indices; −1 for a missing prediction, and the
        number of classes for one that is no class. A regression has its numbers in both, and
        predictions of shape (n, outputs) with NaN for a missing one.
      subgroups: For each column, its values and every example's index among them.
      fingerprint: A hash of all rows, which does not depend on the file's format.
      scores: Shape (n, classes), if the model gave scores.
    """

    labels: np.ndarray
    predictions: dict[str, np.ndarray]
    subgroups: dict[str, Coded]
    fingerprint: str
    scores: np.ndarray | None = None

    def select(self, rows: np.ndarray | slice) -> "CountedRows":
        """Returns only these rows, in this order. The fingerprint stays that of all."""
        subgroups = {
            name: Coded(column.values, column.codes[rows])
            for name, column in self.subgroups.items()
        }
        return self._replace(
            labels=self.labels[rows],
            predictions={name: answers[rows] for name, answers in self.predictions.items()},
            subgroups=subgroups,
            scores=None if self.scores is None else self.scores[rows],
        )


def find_prediction_classes(
    columns: PredictionColumns, declared: Sequence[Any] | None
) -> tuple[Label, ...]:
    """Returns the declared classes; else those that have scores, or that occur among the labels."""
    if declared is None and columns.scores and len(columns.scores) > 1:
        declared = list(columns.scores)
    return labels.determine_classes(labels.make_label_array(columns.labels.values), declared)


def choose_counted_rows(
    columns: PredictionColumns, classes: Sequence[Label], seed: int, kept_rows: np.ndarray
) -> CountedRows:
    """Turns labels and predictions into class indices, and keeps one random row of each group.

    Args:
      columns: The rows as they were read.
      classes: The classes; none for a regression, whose numbers stay as they are.
      seed: Decides the random choices, together with a hash of the data.
      kept_rows: The positions of the rows that the inspection kept: all but copies.
    """
    if classes:
        y = _index_true_labels(columns.labels, classes)
        answers = {
            name: _index_predictions(name, column, classes)
            for name, column in columns.predictions.items()
        }
    else:
        y = np.asarray(columns.labels.values)[columns.labels.codes]
        answers = {name: np.asarray(column.values) for name, column in columns.predictions.items()}
    hashed = [y, *answers.values()]
    scores = None
    if columns.scores is not None:
        scores = stack_scores(columns.scores, classes)
        hashed.append(scores)
    fingerprint = _extend_fingerprint("", hashed)

    rows: np.ndarray | slice = slice(None)
    if len(kept_rows) < len(y):
        rows = kept_rows
        fingerprint = _extend_fingerprint(fingerprint, [kept_rows])
    if columns.groups is not None:
        fingerprint = _extend_fingerprint(fingerprint, [columns.groups.codes])
        rows = shuffling.shuffle_units(kept_rows, columns.groups, seed, fingerprint).representatives

    # The subgroups come last into the hash, so that asking about them chooses no other rows.
    subgroup_codes = [column.codes for column in columns.subgroups.values()]
    whole_fingerprint = _extend_fingerprint(fingerprint, subgroup_codes)
    counted = CountedRows(y, answers, columns.subgroups, whole_fingerprint, scores).select(rows)
    if scores is None:
        return counted
    # The first rows may be set aside to choose a threshold, so the order must be random.
    return counted.select(shuffling.draw_permutation(len(counted.labels), seed, fingerprint))


def _index_true_labels(column: Coded, classes: Sequence[Label]) -> np.ndarray:
    """Returns each row's label as a class index. One that is no class gets −1, and a warning."""
    indices = labels.find_class_positions(labels.make_label_array(column.values), classes)
    if (indices < 0).all():
        raise RpbError(
            f"No label ({itemize(column.values)}) is among the classes ({itemize(classes)}): "
            "check them."
        )
    _warn_of_errors(column, indices < 0, "labels are not among the classes")
    return indices[column.codes]


def _index_predictions(name: str, column: Coded, classes: Sequence[Label]) -> np.ndarray:
    """Returns each row's prediction as a class index.

    A missing prediction gets −1, and one that is no class gets `len(classes)`. Both count as
    errors, with a warning. A column in which no prediction is a class is refused.
    """
    _refuse_probabilities(name, column, classes)
    is_given = np.array([value is not None for value in column.values])
    given = [value for value in column.values if value is not None]
    indices = np.full(len(column.values), _MISSING_PREDICTION, np.int32)
    indices[is_given] = labels.find_class_positions(labels.make_label_array(given), classes)
    if (indices < 0).all():
        raise RpbError(
            f"No prediction in {quote(name)} ({itemize(column.values, most=4)}) is among the "
            f"classes ({itemize(classes)}): spell them as the labels are spelt. If they are "
            f"scores, {ADVICE_FOR_SCORES}."
        )
    is_blank = np.array([is_missing_class(value) for value in column.values])
    is_no_class = (indices < 0) & ~is_blank
    indices[is_no_class] = len(classes)
    is_missing = indices == _MISSING_PREDICTION
    _warn_of_errors(column, is_no_class, f"predictions in {quote(name)} are no class")
    _warn_of_errors(column, is_missing, f"predictions in {quote(name)} are missing")
    return indices[column.codes]


def _refuse_probabilities(name: str, column: Coded, classes: Sequence[Label]) -> None:
    """Refuses a column whose first values lie in [0, 1], with a fraction that is no class."""
    first = column.values[: MOST_VALUES_PER_CLASS * len(classes)]
    first = [value for value in first if not is_missing_class(value)]
    numbers = np.array([parse_float(str(value).replace(",", ".")) for value in first])
    is_no_class = labels.find_class_positions(labels.make_label_array(first), classes) < 0
    are_in_unit_interval = np.all(np.abs(numbers - 0.5) <= 0.5)
    if are_in_unit_interval and np.any(is_no_class & (numbers % 1 > 0)):
        raise RpbError(
            f"{quote(name)} holds probabilities ({itemize(first, most=3)}): {ADVICE_FOR_SCORES}."
        )


def _warn_of_errors(column: Coded, is_affected: np.ndarray, problem: str) -> None:
    """Warns of how many rows count as errors for this problem, if any do.

    `is_affected` has an entry for each of the column's different values, not for each row.
    """
    if not is_affected.any():
        return
    values = [column.values[index] for index in np.flatnonzero(is_affected)]
    values = [value for value in values if value is not None]
    examples = f" ({itemize(values, most=4)})" if values else ""
    count = is_affected[column.codes].sum()
    warn(f"{count:,} of {len(column.codes):,} {problem}{examples}; they count as errors.")


def _extend_fingerprint(fingerprint: str, arrays: Sequence[np.ndarray]) -> str:
    """Hashes an earlier hash with more arrays. Stored results depend on these very bytes."""
    digest = hashlib.sha256(f"{fingerprint} {len(arrays)}".encode())
    for array in arrays:
        dtype = "<f8" if array.dtype.kind == "f" else "<i4"
        digest.update(np.ascontiguousarray(array, dtype).data)
    return digest.hexdigest()
