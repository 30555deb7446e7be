"""Inputs of any kind as the search for copies sees them: a hash of each row, and their cells."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from rpb_jax.data import chance, clusters, hashing
from rpb_jax.data.excerpts import MOST_COLUMNS
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.labels import Coded
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.table import Column, Table

ROWS_SAMPLED = 4096
_MOST_OWN_NUMBERS = 3
_MOST_CANDIDATES = 16


@dataclasses.dataclass(frozen=True)
class View:
    """One way to compare rows.

    Attributes:
      hashes: Equal where the rows are.
      columns_at: The cells of some rows, by which chance is judged. None for pictures, which are
        never equal by chance.
      width: How many columns are compared. Pictures count as the widest of tables.
      own_numbers: The names of the columns that are disregarded, since each row has its own value.
      disregards_outputs: Whether the rows have predictions, which are not compared.
      classes: Each row's class, where the data set's labels do not name it.
    """

    hashes: np.ndarray
    columns_at: Callable[[np.ndarray], list[Column]] | None
    width: int
    own_numbers: tuple[str, ...] = ()
    disregards_outputs: bool = False
    classes: Coded | None = None

    def estimate_chances(self, judged: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For each judged row, the chance that a row which is drawn like `rows` equals it."""
        if self.columns_at is None:
            return np.zeros(len(judged))
        sample = np.random.default_rng(0).permutation(rows)[:ROWS_SAMPLED]
        both = np.concatenate([judged, sample])
        columns = self.columns_at(both)
        return chance.estimate_chances(columns, self.hashes[both], len(judged), len(rows))


def exact_view_of(x: Inputs) -> View:
    """The rows as they are."""
    hashes = hashing.input_hashes(x)
    if isinstance(x, Pictures):
        return View(hashes, None, MOST_COLUMNS)
    width = len(_columns_at(x, (), np.arange(1)))
    return View(hashes, functools.partial(_columns_at, x, ()), width)


def views_of(x: Inputs) -> list[View]:
    """The rows as they are; and without their own numbers, if they have any."""
    exact = exact_view_of(x)
    width = exact.width
    own = _find_own_numbers(x, exact.hashes, width)
    if not own:
        return [exact]
    if isinstance(x, Table):
        hashes = hashing.input_hashes(x.only(key for key in x.columns if key not in own))
    else:
        hashes = hashing.input_hashes(x, np.delete(np.arange(width), list(map(int, own))))
    columns_at = functools.partial(_columns_at, x, tuple(own))
    return [exact, View(hashes, columns_at, width - len(own), tuple(own.values()))]


def select_own_numbers(columns: Iterable[tuple[str, Column]]) -> dict[str, str]:
    """By key, the names of the columns in which each row has its own whole number or text."""
    return {
        key: column.name
        for key, column in columns
        if not np.any(column.numbers % 1 > 0)
        and len(np.unique(column.identities)) == len(column.numbers)
    }


def are_few(own_numbers: Mapping[str, str] | Sequence[str], width: int) -> bool:
    """Whether these columns leave enough others to compare. Many are measurements, not numbers."""
    return len(own_numbers) <= min(_MOST_OWN_NUMBERS, width - 2, width // 2)


def _columns_at(x: Inputs, disregarded: Sequence[str], rows: np.ndarray) -> list[Column]:
    return [column for key, column in clusters.columns_of(x, rows) if key not in disregarded]


def _find_own_numbers(x: Inputs, hashes: np.ndarray, width: int) -> dict[str, str]:
    """Those of a table or a matrix. A row that was copied with its number is looked at once."""
    is_matrix = isinstance(x, np.ndarray) and x.shape[1:] == (width,)
    if not (is_matrix or isinstance(x, Table)):
        return {}
    distinct = np.sort(np.unique(hashes, return_index=True)[1])
    # The first rows rule out most columns.
    likely = select_own_numbers(clusters.columns_of(x, distinct[:ROWS_SAMPLED]))
    candidates = list(likely)[:_MOST_CANDIDATES]
    if not candidates:
        return {}
    own = select_own_numbers(clusters.columns_of(x, distinct, candidates))
    return own if are_few(own, width) else {}
