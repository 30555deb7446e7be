"""From the columns of stored predictions to one outcome for each independent example."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import (
    clusters,
    copies,
    doubts,
    inspection,
    labels,
    large_views,
    outcome_views,
    shuffling,
)
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import listing, quote, warn
from rpb_jax.data.spelling import MISSING_LABELS, as_number, column_key, is_marker
from rpb_jax.data.stored_predictions import NOT_CLASSES, Columns, doubt_picked_rows
from rpb_jax.data.views import View, views_of

_MISSING = -1


class CountedRows(NamedTuple):
    """One outcome for each independent example: every row, or one random row of each group.

    Attributes:
      labels: Shape (n,). Class indices; −1 for a label that is not among declared classes.
      predictions: For each column, shape (n,). Class indices; −1 for a missing prediction, and the
        number of classes for one that is no class. A regression has its numbers in both, and
        predictions of shape (n, outputs) with NaN for a missing one.
      subgroups: For each column, its values and every example's index among them.
      fingerprint: A hash of all rows, which does not depend on the file's format.
      scores: Shape (n, classes), if the model gave scores in place of predictions.
    """

    labels: np.ndarray
    predictions: dict[str, np.ndarray]
    subgroups: dict[str, Coded]
    fingerprint: str
    scores: np.ndarray | None = None

    def at(self, rows: np.ndarray | slice) -> "CountedRows":
        """Those of some rows."""
        return self._replace(
            labels=self.labels[rows],
            predictions={name: answers[rows] for name, answers in self.predictions.items()},
            subgroups={n: Coded(c.values, c.codes[rows]) for n, c in self.subgroups.items()},
            scores=None if self.scores is None else self.scores[rows],
        )


def known_classes(columns: Columns, declared: Sequence[Any] | None) -> tuple[Label, ...]:
    """The declared classes; else those that have scores, or that occur among the labels."""
    if declared is None and columns.scores and len(columns.scores) > 1:
        declared = list(columns.scores)
    return labels.classes_of(labels.label_array(columns.labels.values), declared)


class Inspected(NamedTuple):
    """What the inspection of stored predictions found.

    Attributes:
      reading: Their account.
      rows: Those that count.
      doubts: Those that are not settled.
      copy_rule: Finds these rows again.
    """

    reading: inspection.Reading
    rows: np.ndarray
    doubts: tuple[str, ...]
    copy_rule: CopyRule


def inspected(
    columns: Columns,
    classes: Sequence[Label],
    are_declared: bool,
    copy_rule: CopyRule | None = None,
) -> Inspected:
    """Inspects the rows as a run's are. With a stored `copy_rule`, its rows count."""
    values, codes = columns.labels
    groups = columns.groups
    table = columns.table
    answers = _as_classes(columns, classes)
    y = codes if classes else np.asarray(values)[codes]
    views = _views_of(columns, y, is_regression=not classes)
    if columns.declarations.get("copies") == "once" and not views:
        raise RpbError(
            "--copies=once knows copies by their scores or by a table's other columns, and there "
            "are none: give each example once."
        )
    x = np.zeros((len(y), 0)) if table is None else table
    dataset = Dataset(columns.source, x, y, groups=groups, read_options=columns.declarations)
    if table is None:
        copied = copies.search(dataset, copy_rule, views)
        raised = (*(clusters.groups_spelled_twice(groups) if groups else ()), *copied.doubts)
        found = inspection.Inspection(copied, raised)
        reading = inspection.Reading(source=columns.source, form=("in memory",), rows=len(codes))
    else:
        by_key = inspection.kinds_of(columns.label_column, columns.group_column, columns.subgroups)
        by_key |= dict.fromkeys(map(column_key, columns.predictions), "predictions")
        by_key |= dict.fromkeys(map(column_key, (columns.score_columns or {}).values()), "scores")
        reading = inspection.of_source(columns.source, table, by_key)
        outcomes = [own != answers[0] for own in answers[1:]] + [*(columns.scores or {}).values()]
        found = inspection.inspect(
            dataset,
            is_for_training=False,
            outcomes=outcomes[:2],
            roles=by_key,
            copy_rule=copy_rule,
            views=views,
        )
    raised, counts = (*columns.doubts, *found.doubts), {}
    if classes:
        sizes = np.bincount(codes[found.rows], minlength=len(values))
        counts = inspection.class_counts(labels.label_array(values), sizes, classes)
        raised += tuple(labels.doubts_about(classes))
    if len(answers) == 3:
        raised += tuple(doubt_picked_rows(columns.predictions, answers[1] != answers[2]))
    remarks = () if are_declared else tuple(labels.lone_labels(counts))
    for message in remarks:
        warn(message)
    reading = dataclasses.replace(
        reading.counting(found, groups),
        label=columns.label_column,
        classes={} if columns.is_pass_fail else counts,
        warnings=(*reading.warnings, *remarks),
    )
    left = doubts.unsettled(raised, columns.declarations, has_classes=are_declared)
    return Inspected(reading, found.rows, left, found.copies.rule)


def _views_of(columns: Columns, y: np.ndarray, is_regression: bool) -> list[View]:
    """How the rows are compared: by a table's other columns, and by the models' outputs."""
    if columns.is_held_out:
        return []
    predictions = columns.predictions.values()
    labelled = None if is_regression else columns.labels
    answers = []
    numbers = list((columns.scores or {}).values())
    if columns.is_pass_fail:  # Passing is an outcome, as a label is, and no part of the case.
        labelled = next(iter(predictions))
    elif is_regression:
        numbers = [vector for column in predictions for vector in np.asarray(column.values).T]
    else:
        answers = [column.codes for column in predictions]
    views = _views_of_other_columns(columns)
    if answers or numbers:
        scores = numbers[0] if numbers else None
        views = outcome_views.with_outputs(views, [*answers, *numbers], scores, y)
    return [dataclasses.replace(view, classes=labelled) for view in views]


def _views_of_other_columns(columns: Columns) -> list[View]:
    table = columns.table
    if table is None:
        return []
    if table.columns:
        return views_of(table)
    if columns.declarations.get("copies") == "independent":
        return []  # Going through a large table again could change nothing.
    scored = (columns.score_columns or {}).values()
    named = (columns.label_column, columns.group_column, *columns.predictions, *scored)
    keys = sorted(table.raw.by_key.keys() - set(map(column_key, filter(None, named))))
    return large_views.views_of(table.raw, keys) if keys else []


def _as_classes(columns: Columns, classes: Sequence[Label]) -> list[np.ndarray]:
    """The labels and each column of predictions as class indices; nothing for a regression."""
    coded = [columns.labels, *columns.predictions.values()]
    # Probabilities in place of classes are refused later, and would take long here.
    if not classes or any(len(each.values) > 100 * len(classes) for each in coded):
        return []
    known = (["" if value is None else value for value in each.values] for each in coded)
    positions = (labels.class_positions(labels.label_array(each), classes) for each in known)
    return [found[each.codes] for found, each in zip(positions, coded, strict=True)]


def counted_rows(
    columns: Columns, classes: Sequence[Label], seed: int, counted: np.ndarray
) -> CountedRows:
    """Matches the `counted` rows with any classes, and keeps one random row of each group."""
    if classes:
        y = _class_indices(columns.labels, classes)
        answers = {name: _answers(name, c, classes) for name, c in columns.predictions.items()}
    else:
        y = np.asarray(columns.labels.values)[columns.labels.codes]
        answers = {name: np.asarray(c.values) for name, c in columns.predictions.items()}
    scores = None if columns.scores is None else scores_by_class(columns.scores, classes)
    fingerprint = _digest("", [y, *answers.values(), *[scores] * (scores is not None)])
    rows: Any = slice(None)
    if len(counted) < len(y):
        rows, fingerprint = counted, _digest(fingerprint, [counted])
    if columns.groups is not None:
        fingerprint = _digest(fingerprint, [columns.groups.codes])
        rows = shuffling.shuffled(counted, columns.groups, seed, fingerprint).representatives
    # The subgroups come last into the hash, so that asking about them chooses no other rows.
    whole = _digest(fingerprint, [column.codes for column in columns.subgroups.values()])
    outcomes = CountedRows(y, answers, columns.subgroups, whole, scores).at(rows)
    if scores is None:
        return outcomes
    # Some first rows may be set aside, so their order must be random.
    return outcomes.at(shuffling.permutation(len(outcomes.labels), seed, fingerprint))


def _class_indices(column: Coded, classes: Sequence[Label]) -> np.ndarray:
    values, codes = column
    known = labels.class_positions(labels.label_array(values), classes)
    if (known < 0).all():
        raise RpbError(
            f"No label ({listing(values)}) is among the classes ({listing(classes)}): check them."
        )
    _warn_of(column, known < 0, "labels are not among the classes")
    return known[codes]


def _answers(name: str, column: Coded, classes: Sequence[Label]) -> np.ndarray:
    """Each row's prediction, coded as `CountedRows` describes."""
    # The first values tell, before millions of them are matched one by one.
    first = [value for value in column.values[: 100 * len(classes)] if not _is_missing(value)]
    numbers = np.array([as_number(str(value).replace(",", ".")) for value in first])
    are_strays = labels.class_positions(labels.label_array(first), classes) < 0
    if np.all(np.abs(numbers - 0.5) <= 0.5) and np.any(are_strays & (numbers % 1 > 0)):
        raise RpbError(f"{quote(name)} holds probabilities ({listing(first, 3)}): {NOT_CLASSES}.")
    is_given = np.array([value is not None for value in column.values])
    given = [value for value in column.values if value is not None]
    known = np.full(len(column.values), _MISSING, np.int32)
    known[is_given] = labels.class_positions(labels.label_array(given), classes)
    if (known < 0).all():
        raise RpbError(
            f"No prediction in {quote(name)} ({listing(column.values, 4)}) is among the classes "
            f"({listing(classes)}): spell them as the labels are spelt. If they are scores, "
            f"{NOT_CLASSES}."
        )
    is_stray = (known < 0) & ~np.array(list(map(_is_missing, column.values)))
    known[is_stray] = len(classes)
    _warn_of(column, is_stray, f"predictions in {quote(name)} are no class")
    _warn_of(column, known == _MISSING, f"predictions in {quote(name)} are missing")
    return known[column.codes]


def _is_missing(value: Label | None) -> bool:
    return value is None or is_marker(str(value), MISSING_LABELS)


def _warn_of(column: Coded, is_wrong: np.ndarray, problem: str) -> None:
    """`is_wrong` has an entry for each of the column's different values."""
    if is_wrong.any():
        values = [v for i in np.flatnonzero(is_wrong) if (v := column.values[i]) is not None]
        shown = f" ({listing(values, 4)})" if values else ""
        count, n = is_wrong[column.codes].sum(), len(column.codes)
        warn(f"{count:,} of {n:,} {problem}{shown}; they count as errors.")


def _digest(start: str, arrays: Sequence[Any]) -> str:
    digest = hashlib.sha256(f"{start} {len(arrays)}".encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array, "<f8" if array.dtype.kind == "f" else "<i4").data)
    return digest.hexdigest()


def scores_by_class(scores: Mapping[str, np.ndarray], classes: Sequence[Label]) -> np.ndarray:
    """Shape (rows, classes). A row that lacks any score has none."""
    names = [labels.label_from_text(name) for name in scores]
    places = [int(labels.class_positions(labels.label_array([n]), classes)[0]) for n in names]
    columns = dict(zip(places, scores.values(), strict=True))
    if len(classes) == 2 and len(places) == 1 and places[0] >= 0:
        columns[1 - places[0]] = 1 - columns[places[0]]
    if sorted(columns) != list(range(len(classes))) or len(set(places)) < len(places):
        raise RpbError(
            f"There are scores for {listing(scores)}, but the classes are {listing(classes)}: give "
            "each class its scores. Of two classes, one may have its probability alone."
        )
    matrix = np.column_stack([columns[place] for place in range(len(classes))])
    lacking = np.isnan(matrix).any(axis=1)
    if lacking.all():
        raise RpbError(f"No row has a number for each of the scores of {listing(scores)}.")
    if lacking.any():
        warn(f"{lacking.sum():,} of {len(matrix):,} rows lack a score; they count as errors.")
    matrix[lacking] = np.nan
    return matrix
