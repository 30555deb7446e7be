"""A large table as the search for copies sees it, without holding its cells.

One pass hashes the rows. Only where some repeat does another fetch the few that are judged.
"""

import dataclasses
import functools
import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rpb_jax.data import excerpts, hashing, limits, views
from rpb_jax.data.cell_hashes import hash_arrow_rows
from rpb_jax.data.cells import as_arrow
from rpb_jax.data.parsing import parse_columns
from rpb_jax.data.readers import table_files
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import SKIPPED_FAULT, Column, Parsing, RawTable, Visit
from rpb_jax.data.views import View

if TYPE_CHECKING:
    import pyarrow as pa

# A row may be long however few columns it has, so no more rows are fetched than of a wide table.
_LEAST_WIDTH = 512


def _visit_all_rows(raw: RawTable, visit: Visit) -> None:
    """Calls `visit` on blocks of all rows, in any order. Skipped columns are read from the file."""
    if SKIPPED_FAULT in raw.faults.values():
        table_files.scan_table_file(pathlib.Path(raw.source), raw.options, visit)
        return
    for rows in limits.make_row_blocks(len(raw), min(len(raw.names), _LEAST_WIDTH // 2)):
        visit(rows.start, raw.arrow[rows])


def make_views_of_large_table(raw: RawTable, keys: Sequence[str]) -> list[View]:
    """Makes the ways to compare rows in the search for copies: one `View`, or two.

    The first compares all these columns. If some have another value in every row, as a line number
    does, a second disregards those.

    Args:
      raw: The table. It may have skipped these columns, which are then read from its file.
      keys: The columns to compare. Those that cannot be read, or share their key, are passed over.
    """
    names = [raw.names[raw.by_key[key][0]] for key in keys if len(raw.by_key[key]) == 1]
    hasher = _RowHasher(raw, names)
    _visit_all_rows(raw, hasher.add)
    if not hasher.names:
        return []
    exact = _make_view_without(raw, hasher, own_numbers=())
    if not hasher.candidate_hashes:
        return [exact]
    n_different_rows = _count_distinct(exact.hashes)
    own_numbers = tuple(
        name
        for name, hashes in hasher.candidate_hashes.items()
        if _count_distinct(hashes) == n_different_rows
    )
    if not own_numbers:
        return [exact]
    return [exact, _make_view_without(raw, hasher, own_numbers)]


def _make_view_without(raw: RawTable, hasher: "_RowHasher", own_numbers: tuple[str, ...]) -> View:
    """Makes the comparison of rows by all hashed columns but those named in `own_numbers`.

    Those have another value in every row, and would hide that two rows are copies.
    """
    hashes = hasher.other_hashes
    for name, column_hashes in hasher.candidate_hashes.items():
        if name not in own_numbers:
            hashes = hashing.mix_in_hashes(hashes, column_hashes)
    names = [name for name in hasher.names if name not in own_numbers]
    judged_by = names[:: excerpts.choose_column_step(len(names))]
    return View(
        hashes,
        columns_at=functools.partial(_fetch_rows, raw, judged_by),
        width=max(len(judged_by), _LEAST_WIDTH),
        own_numbers=own_numbers,
    )


class _RowHasher:
    """Collects the hashes of a table's rows, block by block.

    Attributes:
      names: The columns that are compared. The first block shows which of them can be.
      candidate_hashes: By name, the hashes of each column that may hold the rows' own numbers.
      other_hashes: The hashes of all other columns together.
    """

    def __init__(self, raw: RawTable, names: Sequence[str]) -> None:
        self._raw = raw
        self.names = list(names)
        self.candidate_hashes: dict[str, np.ndarray] = {}
        self.other_hashes = np.zeros(len(raw), np.uint64)
        self._has_chosen = False

    def add(self, first_row: int, block: "pa.Table") -> None:
        """Hashes a block of rows that starts at this position of the table."""
        if len(block) == 0:
            return
        if not self._has_chosen:
            self._choose_columns(block[: views.ROWS_SAMPLED])
            self._has_chosen = True
        rows = slice(first_row, first_row + len(block))
        for name, hashes in self.candidate_hashes.items():
            hashes[rows] = hash_arrow_rows(block.select([name]))
        rest = [name for name in self.names if name not in self.candidate_hashes]
        self.other_hashes[rows] = hash_arrow_rows(block.select(rest))

    def _choose_columns(self, head: "pa.Table") -> None:
        """By the first rows, drops unreadable columns, and finds those that may number the rows."""
        present = set(head.column_names)
        head = head.select([name for name in self.names if name in present])
        table = _wrap_as_raw_table(self._raw, head)
        self.names = [name for name in table.names if table.is_readable(make_column_key(name))]
        if len(self.names) > excerpts.MOST_COLUMNS:
            return
        columns = _parse_as_codes(self._raw, head.select(self.names))
        own = views.select_own_numbers(zip(self.names, columns, strict=True))
        if views.are_few_enough_to_disregard(own, len(self.names)):
            self.candidate_hashes = {name: np.zeros_like(self.other_hashes) for name in own}


def _count_distinct(hashes: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(hashes))))


def _fetch_rows(raw: RawTable, names: Sequence[str], rows: np.ndarray) -> list[Column]:
    """Reads these rows of some columns: from memory if they are there, or else by another pass."""
    import pyarrow as pa

    if not raw.is_typed and SKIPPED_FAULT not in raw.faults.values():
        narrow = dataclasses.replace(raw, arrow=raw.arrow.select(names))
        return _parse_as_codes(raw, narrow.take_rows(rows).arrow)
    wanted, order = np.unique(rows, return_inverse=True)
    parts: dict[int, pa.Table] = {}

    def take(first_row: int, block: "pa.Table") -> None:
        start, stop = np.searchsorted(wanted, [first_row, first_row + len(block)])
        if start < stop:
            parts[first_row] = block.select(names).take(as_arrow(wanted[start:stop] - first_row))

    _visit_all_rows(raw, take)
    table = pa.concat_tables([parts[row] for row in sorted(parts)], promote_options="permissive")
    return _parse_as_codes(raw, table.take(as_arrow(order)))


def _wrap_as_raw_table(raw: RawTable, part: "pa.Table") -> RawTable:
    """Some of a table's cells as a table of their own, with the same source and options."""
    return dataclasses.replace(raw, arrow=part, row_numbers=np.arange(len(part)), faults={})


def _parse_as_codes(raw: RawTable, part: "pa.Table") -> list[Column]:
    """Parses every column of a part of `raw`."""
    keys = [make_column_key(name) for name in part.column_names]
    # As codes, so that no doubt about a decimal mark refuses a column that is only compared.
    table = parse_columns(_wrap_as_raw_table(raw, part), keys, Parsing(categorical=frozenset(keys)))
    return list(table.columns.values())
