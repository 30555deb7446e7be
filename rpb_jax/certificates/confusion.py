"""Confusion tables: how often each label met each prediction. All claims are made from them."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError

# A label that is no declared class, or an output of NaN. It counts against every claim.
UNKNOWN = -1


@dataclasses.dataclass(frozen=True)
class Confusion:
    """The outcomes of all draws on all examples, or on those of one subgroup.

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
        """The number of wrong outcomes."""
        return self.total - sum(n for label, answer, n in self.cells if label == answer != UNKNOWN)


def tabulate(
    labels: Any,
    predictions: Any,
    n_classes: int,
    subgroups: Mapping[str, tuple[Sequence[str], Any]] | None = None,
) -> tuple[Confusion, ...]:
    """The table of all examples, then one for each subgroup value that occurs.

    Args:
      labels: Shape (n,). Class indices; any other number is an undeclared label.
      predictions: Shape (n,) or (draws, n). Class indices; negative for an output of NaN, and
        `n_classes` or more for an answer that is no class.
      n_classes: The number of classes.
      subgroups: For each column, its values and every example's index among them, of shape (n,).
        An example with another index is in none of them.
    """
    labels, predictions = np.asarray(labels, np.int64), np.asarray(predictions, np.int64)
    if labels.ndim != 1 or predictions.shape[-1:] != labels.shape:
        raise RpbError(f"labels of shape {labels.shape} do not fit predictions {predictions.shape}")
    width = n_classes + 2
    rows = np.where((labels >= 0) & (labels < n_classes), labels + 1, 0)
    codes = rows * width + np.clip(predictions, UNKNOWN, n_classes) + 1

    def cells_by_part(codes: np.ndarray) -> dict[int, list[tuple[int, int, int]]]:
        cells = collections.defaultdict(list)
        found, counts = np.unique(codes, return_counts=True)
        for code, count in zip(found.tolist(), counts.tolist(), strict=True):
            part, cell = divmod(code, width**2)
            cells[part].append((cell // width - 1, cell % width - 1, count))
        return cells

    tables = [Confusion(tuple(cells_by_part(codes)[0]))]
    for column, (values, indices) in (subgroups or {}).items():
        if np.shape(indices) != labels.shape:
            raise RpbError(f"the subgroup {column} needs an index for each of {len(labels)} labels")
        parts = cells_by_part(codes + np.asarray(indices, np.int64) * width**2)
        tables += [
            Confusion(tuple(cells), (column, str(values[part])))
            for part, cells in parts.items()
            if 0 <= part < len(values)
        ]
    return merged(tables)


def merged(tables: Iterable[Confusion]) -> tuple[Confusion, ...]:
    """Adds up the tables of the same subgroup, such as those of blocks, in a fixed order."""
    sums: dict[Any, collections.Counter[tuple[int, int]]] = {}
    for table in tables:
        counter = sums.setdefault(table.subgroup, collections.Counter())
        for label, answer, count in table.cells:
            counter[label, answer] += count
    return tuple(
        Confusion(tuple((*cell, count) for cell, count in sorted(sums[part].items())), part)
        for part in sorted(sums, key=lambda part: part or ())
    )
