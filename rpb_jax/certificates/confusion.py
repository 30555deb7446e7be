"""Confusion tables: how often each label met each prediction. All claims are made from them."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from rpb_jax.base.errors import RpbError

# A label that is no declared class, or an output of NaN. It counts against every claim.
UNKNOWN = -1


@dataclasses.dataclass(frozen=True)
class Confusion:
    """A confusion table: the outcomes of all draws on all examples, or on those of one subgroup.

    Attributes:
      cells: Triples (label, prediction, count), without those that never occurred. Classes go by
        index. −1 is an undeclared label or an output of NaN, and a prediction equal to the number
        of classes is an answer that is none of them.
      subgroup: The column and its value; None for all examples.
    """

    cells: tuple[tuple[int, int, int], ...] = ()
    subgroup: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        if any(min(label, answer) < UNKNOWN or count < 0 for label, answer, count in self.cells):
            raise RpbError("a confusion table holds class indices and counts, none negative")

    @property
    def total(self) -> int:
        """The number of outcomes: examples times draws."""
        return sum(count for _, _, count in self.cells)

    @property
    def errors(self) -> int:
        """The number of wrong outcomes. An undeclared label is wrong whatever the answer."""
        return sum(
            count for label, answer, count in self.cells if label != answer or label == UNKNOWN
        )


def tabulate(
    labels: ArrayLike,
    predictions: ArrayLike,
    n_classes: int,
    subgroups: Mapping[str, tuple[Sequence[object], ArrayLike]] | None = None,
) -> tuple[Confusion, ...]:
    """Counts the confusion table of all examples, then one for each subgroup value that occurs.

    Args:
      labels: Shape (n,). Class indices; any other number is an undeclared label.
      predictions: Shape (n,) or (draws, n). Class indices; negative for an output of NaN, and
        `n_classes` or more for an answer that is no class.
      n_classes: The number of classes.
      subgroups: For each column, its values and every example's index among them, of shape (n,).
        An example with another index is in none of them.
    """
    labels = np.asarray(labels, np.int64)
    predictions = np.asarray(predictions, np.int64)
    if labels.ndim != 1 or predictions.shape[-1:] != labels.shape:
        raise RpbError(f"labels of shape {labels.shape} do not fit predictions {predictions.shape}")

    # Each outcome gets the number of its cell in a square table, whose row and column 0 are for
    # UNKNOWN, and whose last column is for an answer that is no class.
    width = n_classes + 2
    is_declared = (labels >= 0) & (labels < n_classes)
    rows = np.where(is_declared, labels + 1, 0)
    columns = np.clip(predictions, UNKNOWN, n_classes) + 1
    cell_numbers = rows * width + columns
    tables = [Confusion(tuple(_count_cells(cell_numbers, width)[0]))]

    for column, (values, indices) in (subgroups or {}).items():
        if np.shape(indices) != labels.shape:
            raise RpbError(f"the subgroup {column} needs an index for each of {len(labels)} labels")
        first_cells = np.asarray(indices, np.int64) * width**2
        for index, cells in _count_cells(cell_numbers + first_cells, width).items():
            if 0 <= index < len(values):
                tables.append(Confusion(tuple(cells), (column, str(values[index]))))
    return merge_tables(tables)


def _count_cells(cell_numbers: np.ndarray, width: int) -> dict[int, list[tuple[int, int, int]]]:
    """Counts outcomes by their cell, in square tables whose cells are numbered one after another.

    Returns, by the table's index, the triples (label, prediction, count) of its cells that occur.
    """
    cells = collections.defaultdict(list)
    numbers, counts = np.unique(cell_numbers, return_counts=True)
    for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
        table, cell = divmod(number, width**2)
        row, column = divmod(cell, width)
        cells[table].append((row - 1, column - 1, count))
    return cells


def merge_tables(tables: Iterable[Confusion]) -> tuple[Confusion, ...]:
    """Adds up the tables that are about the same subgroup, such as those of blocks of rows.

    The table of all examples comes first. The subgroups, and the cells of each table, are sorted.
    """
    sums: dict[tuple[str, str] | None, collections.Counter[tuple[int, int]]] = {}
    for table in tables:
        counter = sums.setdefault(table.subgroup, collections.Counter())
        for label, answer, count in table.cells:
            counter[label, answer] += count
    merged = []
    for subgroup in sorted(sums, key=lambda subgroup: subgroup or ()):
        cells = [(label, answer, count) for (label, answer), count in sums[subgroup].items()]
        merged.append(Confusion(tuple(sorted(cells)), subgroup))
    return tuple(merged)
