"""How rows of stored predictions are compared with each other in the search for copies.

Rows whose predictions or scores differ are no copies, so those count as inputs. But equal ones are
no evidence of copying by themselves: a tree gives thousands of different rows one score.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rpb_jax.data import clusters, hashing, large_views
from rpb_jax.data.prediction_columns import PredictionColumns
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import Column
from rpb_jax.data.views import View, make_views

# Copies share their label. Equal scores count as evidence of copying only if more than this part of
# the sets of equal rows have one label each, and chance explains that less often than the second.
_LEAST_SHARE_WITH_ONE_LABEL = 0.9
_FALSE_EVIDENCE_RATE = 1e-5


def list_prediction_views(
    columns: PredictionColumns, y: np.ndarray, *, is_regression: bool
) -> list[View]:
    """Lists the ways to compare the rows: by a table's other columns, and by the models' outputs.

    The list is empty if there is nothing to tell copies by. `y` has each row's label, as a code or
    as a regression's number.
    """
    if columns.is_held_out:
        return []
    predictions = list(columns.predictions.values())
    row_classes = None if is_regression else columns.labels
    answers = []
    numbers = list((columns.scores or {}).values())
    if columns.is_pass_fail:
        # Passing is an outcome, as a label is, and no part of the case.
        row_classes = predictions[0]
    elif is_regression:
        numbers = [vector for column in predictions for vector in np.asarray(column.values).T]
    else:
        answers = [column.codes for column in predictions]
    views = _list_views_of_other_columns(columns)
    if answers or numbers:
        scores = numbers[0] if numbers else None
        views = add_outputs_to_views(views, [*answers, *numbers], scores, y)
    return [dataclasses.replace(view, classes=row_classes) for view in views]


def add_outputs_to_views(
    views: Sequence[View], outputs: Sequence[np.ndarray], scores: np.ndarray | None, y: np.ndarray
) -> list[View]:
    """Returns views in which rows are equal only if the models' outputs are equal too.

    A view is one way to compare rows in the search for copies. After these comes one that
    disregards the outputs.

    Args:
      views: Those of a table's other columns; empty if there are none.
      outputs: All predictions and scores, each as a vector of numbers.
      scores: One vector of scores, or of a regression's predictions. With predicted classes alone
        and no other columns, there is too little to compare, and no view is returned.
      y: The labels.
    """
    output_hashes = np.zeros(len(y), np.uint64)
    for vector in outputs:
        output_hashes = hashing.mix_in_numbers(output_hashes, vector)
    if not views:
        if scores is None:
            return []
        no_columns = View(np.zeros(len(y), np.uint64), columns_at=lambda rows: [], width=0)
        return [_add_outputs_to_view(no_columns, output_hashes, scores, y)]
    with_outputs = [_add_outputs_to_view(view, output_hashes, scores, y) for view in views]
    # A model that answers at random gives one case several outputs. Those rows are no copies, but
    # neither are they independent.
    by_inputs_alone = dataclasses.replace(views[-1], disregards_outputs=True)
    return [*with_outputs, by_inputs_alone]


def _list_views_of_other_columns(columns: PredictionColumns) -> list[View]:
    """Lists the ways to compare rows by all columns but labels, groups, predictions and scores."""
    table = columns.table
    if table is None:
        return []
    if table.columns:
        return make_views(table)
    # No column was parsed: the table has no others, or it is large.
    if columns.declarations.get("copies") == "independent":
        return []  # Going through a large table again could change nothing.
    score_columns = (columns.score_columns or {}).values()
    used = (columns.label_column, columns.group_column, *columns.predictions, *score_columns)
    used_keys = {make_column_key(name) for name in used if name}
    other_keys = sorted(table.raw.by_key.keys() - used_keys)
    return large_views.make_views_of_large_table(table.raw, other_keys) if other_keys else []


def _add_outputs_to_view(
    view: View, output_hashes: np.ndarray, scores: np.ndarray | None, y: np.ndarray
) -> View:
    """Makes the view tell rows apart by their outputs too.

    A view's columns also decide how likely rows are to be equal by chance. The scores join those
    columns only if the labels show that rows with equal scores are copies.
    """
    view = dataclasses.replace(view, hashes=view.hashes + output_hashes)
    other_columns_at = view.columns_at
    if other_columns_at is None or scores is None:
        return view
    if not _do_labels_show_copies(view.hashes, scores, y):
        return view

    def columns_at(rows: np.ndarray) -> list[Column]:
        return [*other_columns_at(rows), Column.from_numbers("score", scores[rows])]

    return dataclasses.replace(view, columns_at=columns_at, width=view.width + 1)


def _do_labels_show_copies(hashes: np.ndarray, scores: np.ndarray, y: np.ndarray) -> bool:
    """Whether equal rows nearly always share a label, though rows with the next score do not.

    Rows with one hash form a set. A good model gives similar scores to rows with one label, so the
    set with the next higher score shows how often labels would agree without any copying.
    """
    _, first_rows, set_of_row, sizes = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if sizes.max() == 1:
        return False
    labels = y.reshape(len(y), -1)[:, 0]
    first_labels = labels[first_rows]
    has_one_label = np.bincount(set_of_row, labels != first_labels[set_of_row]) == 0

    sets_by_score = np.argsort(scores[first_rows], kind="stable")
    is_repeated = sizes[sets_by_score[:-1]] > 1
    repeated = sets_by_score[:-1][is_repeated]
    following = sets_by_score[1:][is_repeated]
    if not len(repeated):
        return False
    seen = has_one_label[repeated].mean()
    n_agreeing = np.sum(first_labels[repeated] == first_labels[following])
    expected = (n_agreeing + 1) / (len(repeated) + 2)  # Smoothed, so that it is neither 0 nor 1.
    if seen <= _LEAST_SHARE_WITH_ONE_LABEL:
        return False
    return clusters.is_significantly_above(seen, expected, len(repeated), _FALSE_EVIDENCE_RATE)
