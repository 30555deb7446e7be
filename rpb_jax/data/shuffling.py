"""The order of a sample's independent units: its rows, or its groups of rows."""

import dataclasses
import hashlib
import json

import numpy as np

from rpb_jax.data.labels import Coded


def permutation(n: int, seed: int, fingerprint: str) -> np.ndarray:
    """A random order of n units, which is another one for every seed and every data set.

    An order made from the seed alone would be unlucky for some sorted files every time, and could
    repeat the very numbers that the user drew the data from.
    """
    return np.argsort(_random_words("shuffle", n, seed, fingerprint), kind="stable")


def permutation_by_seed_alone(n: int, seed: int) -> np.ndarray:
    """The order that runs of format 1 were made with."""
    return np.argsort(np.random.PCG64(seed).random_raw(n), kind="stable")


def _random_words(purpose: str, n: int, seed: int, fingerprint: str) -> np.ndarray:
    key = hashlib.sha256(json.dumps([f"rpb_jax {purpose}", seed, fingerprint]).encode()).digest()
    # NumPy keeps the raw stream the same in every version, unlike that of `Generator.permutation`.
    return np.random.PCG64(int.from_bytes(key, "big")).random_raw(n)


@dataclasses.dataclass(frozen=True)
class Units:
    """Rows arranged unit after unit. A group's rows are in random order; its first stands for it.

    Attributes:
      rows: Every row of the source, in the new order.
      starts: Where each unit starts in `rows`, and then their length; None if each row is a unit.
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
        position = min(position, len(self))
        return position if self.starts is None else int(self.starts[position])

    def first(self, n: int) -> "Units":
        """The first n units, each with all its rows."""
        starts = None if self.starts is None else self.starts[: n + 1]
        return Units(self.rows[: self.rows_before(n)], starts)


def shuffled(rows: np.ndarray, groups: Coded | None, seed: int, fingerprint: str) -> Units:
    """These rows of a source in random order, group by group if it has groups."""
    if groups is None:
        return Units(rows[permutation(len(rows), seed, fingerprint)])
    units = _shuffled_groups(groups.codes[rows], seed, fingerprint)
    return Units(rows[units.rows], units.starts)


def _shuffled_groups(codes: np.ndarray, seed: int, fingerprint: str) -> Units:
    """Shuffles whole groups. `codes` numbers the group of each row."""
    # Numbered by their first rows, so that the order does not depend on how a reader coded them.
    _, first_rows, which = np.unique(codes, return_index=True, return_inverse=True)
    order = np.argsort(first_rows)[permutation(len(first_rows), seed, fingerprint)]
    positions = np.argsort(order)[which]
    rows = np.lexsort((_random_words("row of a group", len(codes), seed, fingerprint), positions))
    starts = np.concatenate([[0], np.cumsum(np.bincount(positions))])
    return Units(rows, starts)
