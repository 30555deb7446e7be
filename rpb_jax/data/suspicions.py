"""Warnings about data that may void a certificate. None of them changes what is computed."""

import dataclasses
import math
import re
import weakref
from typing import TYPE_CHECKING

import numpy as np

from rpb_jax.data import dates, hashing
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.messages import quote, warn
from rpb_jax.data.options import items_of
from rpb_jax.data.table import MISSING_INPUTS, Table, column_key, is_marker
from rpb_jax.errors import RpbError

if TYPE_CHECKING:
    from rpb_jax.data.readers.raw_table import RawTable

_MANY_DUPLICATES = 0.1
_ROWS_TO_INSPECT = 200_000
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|uuid)([\W_]|$))|[a-z]I[Dd]$|(?i:^(patient|subject|participant|person|"
    r"customer|client|user|member|account|household)[\W_]?(id|no|nr|num|number|code)?$)"
)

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
        if dataset.groups is None:
            _warn_of_repeated_identifiers(dataset.x)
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
    if isinstance(dataset.x, Table) and isinstance(test.x, Table):
        keys = tuple(key for key in dataset.x.keys if key in test.x.keys)
        if keys != dataset.x.keys:
            return  # The encoder refuses such a test set.
        test = dataclasses.replace(test, x=test.x.only(keys))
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
    shared = np.isin(
        hashing.value_hashes(dataset.groups_test), hashing.value_hashes(dataset.groups)
    )
    if shared.any():
        warn(
            f"{shared.sum():,} of the test set's {len(shared):,} groups also occur in training, so "
            "the test error is not that of new groups: keep each group on one side."
        )


def looks_like_identifier(name: str) -> bool:
    return _IDENTIFIER.search(name) is not None


def _warn_of_repeated_identifiers(table: Table) -> None:
    named = (table.options.label_column or "", *items_of(table.options.subgroup_columns))
    for key, (cells, *_) in table.raw.by_key.items():
        is_suspect = key not in table.keys or looks_like_identifier(cells.name)
        if is_suspect and key not in map(column_key, named):
            warn_if_rows_share(table.raw, key)


def warn_if_rows_share(raw: "RawTable", key: str) -> None:
    """Warns if a column may say whose row it is, and repeats in the table's first rows."""
    try:
        reader = raw.reader(key).first(_ROWS_TO_INSPECT)
        texts, codes = reader.spelled()
    except RpbError:
        return  # Lists or the like, in a column that is not used.
    name, n = reader.cells.name, len(codes)
    counts = np.bincount(codes)[[not is_marker(text, ("", *MISSING_INPUTS)) for text in texts]]
    if not looks_like_identifier(name) and (len(counts) < 20 or _are_measurements(texts[:20])):
        return
    # A part of a long table shows only a part of its repeats.
    if len(counts) > 1 and counts.sum() - len(counts) > max(2, 0.02 * n * n / len(raw.row_numbers)):
        first = "the first " if n < len(raw.row_numbers) else ""
        warn(
            f"Column {quote(name)} has {len(counts):,} different values in {first}{n:,} rows. If "
            "rows that share one belong to one patient, customer or the like, they are not "
            "independent and the certificate is void: name it in --group_column."
        )


def _are_measurements(texts: tuple[str, ...]) -> bool:
    """Whether cells are fractions or dates, which identify nobody."""
    return any(
        re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", text) or not np.isnan(dates.readings(text)).all()
        for text in texts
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
