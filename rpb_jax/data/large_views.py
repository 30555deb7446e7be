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
from rpb_jax.data.cell_hashes import hash_rows
from rpb_jax.data.cells import as_arrow
from rpb_jax.data.parsing import parse
from rpb_jax.data.readers import table_files
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import SKIPPED, Column, Parsing, RawTable, Visit
from rpb_jax.data.views import View

if TYPE_CHECKING:
    import pyarrow as pa

# A row may be long however few columns it has, so no more rows are fetched than of a wide table.
_LEAST_WIDTH = 512


def _scan(raw: RawTable, visit: Visit) -> None:
    """Shows every row once, in any order. Columns that were skipped are read from the file."""
    if SKIPPED in raw.faults.values():
        table_files.scan(pathlib.Path(raw.source), raw.options, visit)
        return
    for rows in limits.row_blocks(len(raw), min(len(raw.names), _LEAST_WIDTH // 2)):
        visit(rows.start, raw.arrow[rows])


def views_of(raw: RawTable, keys: Sequence[str]) -> list[View]:
    """As `views.views_of`, for the columns with these keys, which `raw` itself may have skipped."""
    hasher = _Hasher(
        raw, [raw.names[raw.by_key[key][0]] for key in keys if not raw.by_key[key][1:]]
    )
    _scan(raw, hasher.add)
    if not hasher.names:
        return []
    of_candidates = hasher.of_candidates

    def view_without(own: Sequence[str]) -> View:
        kept = [hashes for name, hashes in of_candidates.items() if name not in own]
        hashes = functools.reduce(hashing.with_words, kept, hasher.of_rest)
        names = [name for name in hasher.names if name not in own]
        judged_by = names[:: -(-len(names) // excerpts.MOST_COLUMNS)]
        columns_at = functools.partial(_fetch, raw, judged_by)
        return View(hashes, columns_at, max(len(judged_by), _LEAST_WIDTH), tuple(own))

    exact = view_without(())
    n_distinct = _count_distinct(exact.hashes) if of_candidates else 0
    own = [name for name, each in of_candidates.items() if _count_distinct(each) == n_distinct]
    return [exact, view_without(own)] if own else [exact]


class _Hasher:
    """Hashes blocks of rows.

    Attributes:
      names: The columns that are compared. The first block shows which of them can be.
      of_candidates: By name, the hashes of each column that may hold the rows' own numbers.
      of_rest: The hashes of all other columns together.
    """

    def __init__(self, raw: RawTable, names: Sequence[str]) -> None:
        self._raw = raw
        self.names = list(names)
        self.of_candidates: dict[str, np.ndarray] = {}
        self.of_rest = np.zeros(len(raw), np.uint64)
        self._has_chosen = False

    def add(self, first_row: int, block: "pa.Table") -> None:
        if not len(block):
            return
        if not self._has_chosen:
            self._choose_columns(block[: views.ROWS_SAMPLED])
            self._has_chosen = True
        rows = slice(first_row, first_row + len(block))
        for name, hashes in self.of_candidates.items():
            hashes[rows] = hash_rows(block.select([name]))
        rest = [name for name in self.names if name not in self.of_candidates]
        self.of_rest[rows] = hash_rows(block.select(rest))

    def _choose_columns(self, head: "pa.Table") -> None:
        present = set(head.column_names)
        head = head.select([name for name in self.names if name in present])
        table = _as_raw(self._raw, head)
        self.names = [name for name in table.names if table.is_readable(column_key(name))]
        if len(self.names) > excerpts.MOST_COLUMNS:
            return
        columns = _parse(self._raw, head.select(self.names))
        own = views.select_own_numbers(zip(self.names, columns, strict=True))
        if views.are_few(own, len(self.names)):
            self.of_candidates = {name: np.zeros_like(self.of_rest) for name in own}


def _count_distinct(hashes: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(hashes))))


def _fetch(raw: RawTable, names: Sequence[str], rows: np.ndarray) -> list[Column]:
    """These rows of some columns."""
    import pyarrow as pa

    if not raw.is_typed and SKIPPED not in raw.faults.values():
        return _parse(raw, dataclasses.replace(raw, arrow=raw.arrow.select(names)).at(rows).arrow)
    wanted, order = np.unique(rows, return_inverse=True)
    parts: dict[int, pa.Table] = {}

    def take(first_row: int, block: "pa.Table") -> None:
        start, stop = np.searchsorted(wanted, [first_row, first_row + len(block)])
        if start < stop:
            parts[first_row] = block.select(names).take(as_arrow(wanted[start:stop] - first_row))

    _scan(raw, take)
    table = pa.concat_tables([parts[row] for row in sorted(parts)], promote_options="permissive")
    return _parse(raw, table.take(as_arrow(order)))


def _as_raw(raw: RawTable, part: "pa.Table") -> RawTable:
    return dataclasses.replace(raw, arrow=part, row_numbers=np.arange(len(part)), faults={})


def _parse(raw: RawTable, part: "pa.Table") -> list[Column]:
    keys = [column_key(name) for name in part.column_names]
    # As codes, so that no doubt about a decimal mark refuses a column that is only compared.
    table = parse(_as_raw(raw, part), keys, Parsing(categorical=frozenset(keys)))
    return list(table.columns.values())
