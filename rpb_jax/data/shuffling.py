"""The order of a sample's independent units: its rows, or its groups of rows.

Stored runs are measured again from their seed, so these orders belong to the format.
"""

import dataclasses
import hashlib
import json

import numpy as np

from rpb_jax.data.labels import Coded


def draw_permutation(n: int, seed: int, fingerprint: str) -> np.ndarray:
    """Draws a permutation of `range(n)`, which is another for every seed and every data set.

    An order made from the seed alone would be unlucky for some sorted files every time, and could
    repeat the very numbers that the user drew the data from.
    """
    return np.argsort(_draw_sort_keys("shuffle", n, seed, fingerprint), kind="stable")


def permute_by_seed_alone(n: int, seed: int) -> np.ndarray:
    """Draws the order of n rows as runs of format 1 did: from the seed, without the data's hash."""
    return np.argsort(np.random.PCG64(seed).random_raw(n), kind="stable")


def _draw_sort_keys(purpose: str, n: int, seed: int, fingerprint: str) -> np.ndarray:
    """Draws n random uint64, which are independent of those for any other purpose."""
    key = hashlib.sha256(json.dumps([f"rpb_jax {purpose}", seed, fingerprint]).encode()).digest()
    # NumPy keeps the raw stream the same in every version, unlike that of `Generator.permutation`.
    return np.random.PCG64(int.from_bytes(key, "big")).random_raw(n)


@dataclasses.dataclass(frozen=True)
class Units:
    """Shuffled rows, arranged by independent unit: a group of rows or, without groups, one row.

    A group's rows are in random order, and its first stands for it.

    Attributes:
      rows: The positions in the source of all rows, in the new order.
      starts: Where each unit starts in `rows`, and last the length of `rows`. None if each row is
        a unit.
    """

    rows: np.ndarray
    starts: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows) if self.starts is None else len(self.starts) - 1

    @property
    def representatives(self) -> np.ndarray:
        """The source row that stands for each unit."""
        return self.rows if self.starts is None else self.rows[self.starts[:-1]]

    def rows_before(self, position: int) -> int:
        """How many rows the first `position` units have together."""
        position = min(position, len(self))
        return position if self.starts is None else int(self.starts[position])

    def take_rows_of_first(self, n: int) -> np.ndarray:
        """The source rows of the first n units."""
        return self.rows[: self.rows_before(n)]

    def first(self, n: int) -> "Units":
        """The first n units, each with all its rows."""
        starts = None if self.starts is None else self.starts[: n + 1]
        return Units(self.take_rows_of_first(n), starts)


def shuffle_units(rows: np.ndarray, groups: Coded | None, seed: int, fingerprint: str) -> Units:
    """Puts some rows of a source in random order, group by group if it has groups.

    Args:
      rows: Their positions in the source.
      groups: The group of every row of the source, or None.
      seed: With `fingerprint`, it decides the order.
      fingerprint: A hash of the data.
    """
    if groups is None:
        return Units(rows[draw_permutation(len(rows), seed, fingerprint)])
    units = _shuffle_groups(groups.codes[rows], seed, fingerprint)
    return Units(rows[units.rows], units.starts)


def _shuffle_groups(codes: np.ndarray, seed: int, fingerprint: str) -> Units:
    """Shuffles whole groups, and the rows within each. `codes` numbers the group of each row."""
    _, first_rows, group_of_row = np.unique(codes, return_index=True, return_inverse=True)
    # By their first rows, so that the order does not depend on how a reader numbered the groups.
    by_appearance = np.argsort(first_rows)
    shuffled_groups = by_appearance[draw_permutation(len(first_rows), seed, fingerprint)]
    unit_of_row = np.argsort(shuffled_groups)[group_of_row]
    order_within_unit = _draw_sort_keys("row of a group", len(codes), seed, fingerprint)
    rows = np.lexsort((order_within_unit, unit_of_row))
    starts = np.concatenate([[0], np.cumsum(np.bincount(unit_of_row))])
    return Units(rows, starts)
