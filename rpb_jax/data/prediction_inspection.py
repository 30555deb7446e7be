"""Inspects stored predictions for copies, undeclared groups and whatever else voids a bound."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import clusters, copies, doubts, inspection, labels, readings
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import Doubt, itemize, warn
from rpb_jax.data.prediction_columns import PredictionColumns
from rpb_jax.data.prediction_rows import MOST_VALUES_PER_CLASS
from rpb_jax.data.prediction_views import list_prediction_views
from rpb_jax.data.spelling import make_column_key

# On fewer rows than this, two models may always disagree by chance.
_FEWEST_DISAGREEMENTS = 10


class PredictionInspection(NamedTuple):
    """What the inspection of stored predictions found.

    Attributes:
      reading: What was understood of the source, for the user to see.
      rows: The positions of the rows that count: all but copies.
      doubts: In sentences, the reasons to refuse the data that no declaration has settled.
      copy_rule: The rule by which copies were left out, which finds the same rows again.
    """

    reading: readings.Reading
    rows: np.ndarray
    doubts: tuple[str, ...]
    copy_rule: CopyRule


def inspect_predictions(
    columns: PredictionColumns,
    classes: Sequence[Label],
    *,
    has_declared_classes: bool,
    copy_rule: CopyRule | None = None,
) -> PredictionInspection:
    """Searches stored predictions for copies, dependent rows and doubtful classes.

    It refuses none of these itself: it returns the reasons, and the caller refuses.

    Args:
      columns: The rows as they were read.
      classes: The classes; none for a regression.
      has_declared_classes: Whether the user named the classes, which settles doubts about them.
      copy_rule: That of a stored certificate, so that the same rows count as then.
    """
    values, codes = columns.labels
    indexed = _index_class_columns(columns, classes)
    reading, found = _inspect_prediction_rows(columns, classes, indexed, copy_rule)
    raised = [*columns.doubts, *found.doubts]
    class_counts = {}
    if classes:
        sizes = np.bincount(codes[found.rows], minlength=len(values))
        class_counts = readings.count_rows_by_class(labels.make_label_array(values), sizes, classes)
        raised += labels.find_doubtful_classes(classes)
    answers = indexed[1:]
    if len(answers) == 2:
        raised += doubt_picked_rows(columns.predictions, answers[0] != answers[1])
    warnings = () if has_declared_classes else tuple(labels.describe_lone_labels(class_counts))
    for message in warnings:
        warn(message)
    reading = dataclasses.replace(
        reading.counting(found, columns.groups),
        label=columns.label_column,
        classes={} if columns.is_pass_fail else class_counts,
        warnings=(*reading.warnings, *warnings),
    )
    unsettled = doubts.describe_open_doubts(
        raised, columns.declarations, has_classes=has_declared_classes
    )
    return PredictionInspection(reading, found.rows, unsettled, found.copies.rule)


def doubt_picked_rows(models: Collection[str], differs: np.ndarray) -> Iterator[Doubt]:
    """Yields a reason to refuse if two models disagree on every row, as on no random sample."""
    if len(differs) >= _FEWEST_DISAGREEMENTS and differs.all():
        yield Doubt(
            f"The predictions {itemize(models)} differ on every row, so the rows seem to be "
            "picked: give all rows of the sample, also those on which they agree",
            declaration="random_sample",
        )


def _inspect_prediction_rows(
    columns: PredictionColumns,
    classes: Sequence[Label],
    indexed: Sequence[np.ndarray],
    copy_rule: CopyRule | None,
) -> tuple[readings.Reading, inspection.Inspection]:
    """Searches the rows for copies, and a table's other columns for signs of dependent rows.

    `indexed` has the labels and then each model's predictions as class indices, or is empty. It
    returns the account of what was read, and what was found.
    """
    values, codes = columns.labels
    y = codes if classes else np.asarray(values)[codes]
    views = list_prediction_views(columns, y, is_regression=not classes)
    if columns.declarations.get("copies") == "once" and not views:
        raise RpbError(
            "--copies=once knows copies by their scores or by a table's other columns, and there "
            "are none: give each example once."
        )
    groups = columns.groups
    x = np.zeros((len(y), 0)) if columns.table is None else columns.table
    dataset = Dataset(columns.source, x, y, groups=groups, read_options=columns.declarations)
    if columns.table is None:
        copied = copies.search_for_copies(dataset, copy_rule, views)
        group_doubts = () if groups is None else clusters.find_groups_spelled_twice(groups)
        found = inspection.Inspection(copied, (*group_doubts, *copied.doubts))
        reading = readings.Reading(source=columns.source, form=("in memory",), rows=len(y))
        return reading, found

    roles = readings.name_column_roles(
        columns.label_column, columns.group_column, columns.subgroups
    )
    roles |= dict.fromkeys(map(make_column_key, columns.predictions), "predictions")
    roles |= dict.fromkeys(map(make_column_key, (columns.score_columns or {}).values()), "scores")
    reading = readings.make_reading_of_source(columns.source, columns.table, roles)
    errors = [answers != indexed[0] for answers in indexed[1:]]
    outcomes = [*errors, *(columns.scores or {}).values()]
    found = inspection.inspect_dataset(
        dataset,
        is_for_training=False,
        outcomes=outcomes[:2],
        roles=roles,
        copy_rule=copy_rule,
        views=views,
    )
    return reading, found


def _index_class_columns(columns: PredictionColumns, classes: Sequence[Label]) -> list[np.ndarray]:
    """Returns the labels and then each model's predictions as class indices, −1 for no class.

    The list is empty for a regression. So it is for probabilities in place of classes, which are
    refused later and would take long here.
    """
    coded = [columns.labels, *columns.predictions.values()]
    most_values = MOST_VALUES_PER_CLASS * len(classes)
    if not classes or any(len(column.values) > most_values for column in coded):
        return []
    indexed = []
    for column in coded:
        values = ["" if value is None else value for value in column.values]
        indices = labels.find_class_positions(labels.make_label_array(values), classes)
        indexed.append(indices[column.codes])
    return indexed
