"""What the encodings of a table's different kinds of columns have in common."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Protocol

import msgspec
import numpy as np

from rpb_jax.data.messages import quote, warn
from rpb_jax.data.table import Column, Table


class Feature(Protocol):
    """The fitted encoding of one column. A row's result depends on that row's cell alone."""

    @property
    def name(self) -> str:
        """The column's `column_key`."""

    @property
    def width(self) -> int:
        """How many inputs of the model the column becomes."""

    def write(self, column: Column, rows: np.ndarray, out: np.ndarray) -> None:
        """Fills `out`, of shape (len(rows), width)."""

    def to_json(self) -> dict[str, Any]: ...


@dataclasses.dataclass(frozen=True)
class StoredColumns:
    """The JSON form of an encoding that has a feature for each column."""

    columns: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    missing: tuple[str, ...] | None = None


def side_by_side(
    features: Sequence[Feature], columns: Iterable[Column], rows: np.ndarray
) -> np.ndarray:
    """The rows of each column through its feature, as one float32 matrix."""
    encoded = np.empty((len(rows), sum(feature.width for feature in features)), np.float32)
    start = 0
    for feature, column in zip(features, columns, strict=True):
        feature.write(column, rows, encoded[:, start : start + feature.width])
        start += feature.width
    return encoded


def warn_of_unread_cells(
    table: Table, column: Column, unread: np.ndarray, expected: str, flags: str
) -> None:
    """Warns of cells that do not fit their column's kind. `unread` marks their rows."""
    # Not refused: a rare word may first show up late, and no row may be dropped.
    if (rows := np.flatnonzero(unread)).size:
        values, which = column.values(rows[:1])
        warn(
            f"{table.place(rows[0], column)}: {quote(values[which[0]])} is not {expected} and "
            f"counts as a gap ({rows.size:,} of {len(table):,} cells); correct it, or pass {flags}."
        )
