"""Warnings about data that may void a certificate. None of them changes what is computed."""

import dataclasses
import math
import weakref

import numpy as np

from rpb_jax.data import hashing
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.messages import warn
from rpb_jax.data.table import Table

_MANY_DUPLICATES = 0.1

# One run may prepare its data several times, and hashing every row is slow.
_inspected: weakref.WeakSet[Dataset] = weakref.WeakSet()


def warn_once(dataset: Dataset) -> None:
    """Gives every warning that applies, unless this data set has had them already."""
    if dataset in _inspected:
        return
    hashes = hashing.row_hashes(dataset)
    if dataset.groups is None:
        _warn_of_duplicates(hashes)
    _warn_of_shared_rows(dataset, hashes)
    _warn_of_shared_groups(dataset)
    if isinstance(dataset.x, Table):
        _warn_of_row_counters(dataset.x)
    _inspected.add(dataset)


def _warn_of_duplicates(hashes: np.ndarray) -> None:
    n = len(hashes)
    repeats = n - len(np.unique(hashes))
    if repeats > max(2, _MANY_DUPLICATES * n):
        warn(
            f"{repeats:,} of {n:,} examples repeat another one exactly. If they are copies (from "
            "oversampling or a join, say), the examples are not independent and the certificate "
            "is void."
        )


def _warn_of_shared_rows(dataset: Dataset, hashes: np.ndarray) -> None:
    if dataset.x_test is None or dataset.y_test is None:
        return
    test = dataclasses.replace(dataset, x=dataset.x_test, y=dataset.y_test)
    n_test, shared = len(test.y), int(np.isin(hashing.row_hashes(test), hashes).sum())
    # A new row equals a training row about as often as a training row equals another one.
    counts = np.unique(hashes, return_counts=True)[1]
    chance = (counts[counts > 1].sum() + 1) / (len(hashes) + 2)
    spread = math.sqrt(n_test * chance * (1 - chance) * (1 + 2 * n_test / len(hashes)))
    if shared > n_test * chance + 4 * spread + 1:
        warn(
            f"{shared:,} of {n_test:,} test examples are also training examples, so the test "
            "error will look better than it is: remove them from the test set."
        )


def _warn_of_shared_groups(dataset: Dataset) -> None:
    if dataset.groups is None or dataset.groups_test is None:
        return
    shared = np.isin(*map(hashing.value_hashes, (dataset.groups_test, dataset.groups)))
    if shared.any():
        warn(
            f"{shared.sum():,} of the test set's {len(shared):,} groups also occur in training, so "
            "the test error is not that of new groups: keep each group on one side."
        )


def _warn_of_row_counters(table: Table) -> None:
    for column in table.columns.values():
        if len(table) >= 50 and np.array_equal(
            column.numbers, column.numbers[0] + np.arange(len(table))
        ):
            warn(
                f"Column {column.name!r} counts the rows. In a sorted file it gives away the "
                "label, which it will not do for new examples: pass --ignore_columns."
            )
