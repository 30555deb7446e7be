"""Stored predictions as the search for copies sees them.

Rows whose predictions or scores differ are no copies, so those count as inputs. But equal ones are
no evidence of copying by themselves: a tree gives thousands of different rows one score.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from rpb_jax.data import clusters, hashing
from rpb_jax.data.table import Column
from rpb_jax.data.views import View

_NEARLY_ALL = 0.9
_FALSE_EVIDENCE = 1e-5


def with_outputs(
    views: Sequence[View], vectors: Sequence[np.ndarray], scores: np.ndarray | None, y: np.ndarray
) -> list[View]:
    """The views of a table's other columns together with a model's outputs, and last without.

    Args:
      views: Empty if there are no other columns.
      vectors: All predictions and scores, as numbers.
      scores: One vector of scores, or of a regression's predictions. With predicted classes alone
        and no other columns, there is too little to compare.
      y: The labels.
    """
    outputs = functools.reduce(hashing.with_numbers, vectors, np.zeros(len(y), np.uint64))
    if not views:
        no_columns = View(np.zeros(len(y), np.uint64), lambda rows: [], 0)
        return [] if scores is None else [_with_outputs(no_columns, outputs, scores, y)]
    # A model that answers at random gives one case several outputs. Those rows are no copies, but
    # neither are they independent.
    by_inputs = dataclasses.replace(views[-1], disregards_outputs=True)
    return [*(_with_outputs(view, outputs, scores, y) for view in views), by_inputs]


def _with_outputs(
    view: View, outputs: np.ndarray, scores: np.ndarray | None, y: np.ndarray
) -> View:
    view = dataclasses.replace(view, hashes=view.hashes + outputs)
    others_at = view.columns_at
    if others_at is None or scores is None or not _do_labels_show_copies(view.hashes, scores, y):
        return view

    def columns_at(rows: np.ndarray) -> list[Column]:
        return [*others_at(rows), Column.of_numbers("score", scores[rows])]

    return dataclasses.replace(view, columns_at=columns_at, width=view.width + 1)


def _do_labels_show_copies(hashes: np.ndarray, scores: np.ndarray, y: np.ndarray) -> bool:
    """Whether equal rows nearly always share a label, though rows with the next score do not."""
    _, first, sets, times = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if times.max() == 1:
        return False
    labels = y.reshape(len(y), -1)[:, 0]
    have_one_label = np.bincount(sets, labels != labels[first[sets]]) == 0
    by_score = np.argsort(scores[first], kind="stable")
    is_repeated = times[by_score[:-1]] > 1
    repeated = by_score[:-1][is_repeated]
    following = by_score[1:][is_repeated]
    if not len(repeated):
        return False
    seen = have_one_label[repeated].mean()
    due = (np.sum(labels[first[repeated]] == labels[first[following]]) + 1) / (len(repeated) + 2)
    return seen > _NEARLY_ALL and clusters.exceeds(seen, due, len(repeated), _FALSE_EVIDENCE)
