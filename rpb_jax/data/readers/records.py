"""The rows of a text file or a sheet, with the numbers under which the user finds them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rpb_jax.data.cells import ArrowColumn, as_arrow, make_text_array, match_fully
from rpb_jax.data.messages import Notes

if TYPE_CHECKING:
    import pyarrow as pa

# Joins a row's cells, so that one of Arrow's kernels can look at all of them.
CELL_SEPARATOR = "\x1f"
# What `str.strip` removes, for RE2. The separator is among it.
_ONLY_WHITESPACE = r"[\s\pZ\v\x1c-\x1f\x85]*"


class NumberedRow(NamedTuple):
    """A row's cells, and its number from 1: in a text file, that of the line on which it starts."""

    number: int
    cells: list[str]


class NumberedTable(NamedTuple):
    """An Arrow table, and for each of its rows the number that a `NumberedRow` would have."""

    table: "pa.Table"
    numbers: np.ndarray


def is_blank_row(cells: Iterable[str]) -> bool:
    return not "".join(cells).strip()


def trim_rows(rows: Iterable[NumberedRow]) -> list[NumberedRow]:
    """Drops the blank rows, and the blank cells at the end of each other row."""
    trimmed = []
    for number, cells in rows:
        filled = [position for position, cell in enumerate(cells) if cell.strip()]
        if filled:
            trimmed.append(NumberedRow(number, cells[: filled[-1] + 1]))
    return trimmed


def join_cells(columns: Sequence[ArrowColumn]) -> ArrowColumn:
    """Makes one text of each row of these columns, with `CELL_SEPARATOR` between its cells."""
    import pyarrow.compute as pc

    separator = make_text_array([CELL_SEPARATOR])[0]
    return pc.binary_join_element_wise(*columns, separator)


def are_blank(texts: ArrowColumn) -> np.ndarray:
    """Marks the cells, or the rows from `join_cells`, that hold nothing but whitespace."""
    return match_fully(texts, _ONLY_WHITESPACE)


def drop_rows(
    rows: NumberedTable, masks_by_reason: Mapping[str, np.ndarray], notes: Notes
) -> NumberedTable:
    """Drops the rows that any of the masks marks, and counts them in the notes, by reason."""
    for reason, is_marked in masks_by_reason.items():
        notes.left_out[reason] += int(is_marked.sum())
    are_kept = ~np.any(list(masks_by_reason.values()), axis=0)
    if are_kept.all():
        return rows
    return NumberedTable(rows.table.filter(as_arrow(are_kept)), rows.numbers[are_kept])
