"""Inputs of any kind as the search for copies sees them: a hash of each row, and their cells.

A column of "own numbers" has another whole number or text in every row, as a line number does. It
would hide that two rows are copies, so rows are compared both with such columns and without.
"""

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

# This many rows show how common each value is.
ROWS_SAMPLED = 4096
_MOST_OWN_NUMBERS = 3
# This many columns that look like own numbers in the first rows are read in all rows.
_MOST_COLUMNS_READ_WHOLE = 16


@dataclasses.dataclass(frozen=True)
class View:
    """One way to compare rows in the search for copies: by all inputs, or without some.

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


def make_exact_view(x: Inputs) -> View:
    """Makes the view in which rows are compared by all their inputs."""
    hashes = hashing.hash_input_rows(x)
    if isinstance(x, Pictures):
        return View(hashes, columns_at=None, width=MOST_COLUMNS)
    width = len(_take_compared_columns(x, disregarded=(), rows=np.arange(1)))
    return View(hashes, functools.partial(_take_compared_columns, x, ()), width)


def make_views(x: Inputs) -> list[View]:
    """Makes the ways to compare rows in the search for copies: one `View`, or two.

    The first compares all inputs. If a few columns have another value in every row, as a line
    number does, a second disregards those.
    """
    exact = make_exact_view(x)
    own_numbers = _find_own_numbers(x, exact.hashes, exact.width)
    if not own_numbers:
        return [exact]
    if isinstance(x, Table):
        hashes = hashing.hash_input_rows(
            x.select_columns(key for key in x.columns if key not in own_numbers)
        )
    else:
        other_entries = np.delete(np.arange(exact.width), [int(key) for key in own_numbers])
        hashes = hashing.hash_input_rows(x, other_entries)
    without_own_numbers = View(
        hashes,
        columns_at=functools.partial(_take_compared_columns, x, tuple(own_numbers)),
        width=exact.width - len(own_numbers),
        own_numbers=tuple(own_numbers.values()),
    )
    return [exact, without_own_numbers]


def select_own_numbers(columns: Iterable[tuple[str, Column]]) -> dict[str, str]:
    """By key, the names of the columns in which each row has its own whole number or text."""
    names = {}
    for key, column in columns:
        has_fractions = np.any(column.numbers % 1 > 0)
        if not has_fractions and len(np.unique(column.identities)) == len(column.numbers):
            names[key] = column.name
    return names


def are_few_enough_to_disregard(own_numbers: Mapping[str, str] | Sequence[str], width: int) -> bool:
    """Whether these of `width` columns leave enough others to compare rows by.

    Where many columns differ in every row, they are measurements and number nothing.
    """
    return len(own_numbers) <= min(_MOST_OWN_NUMBERS, width - 2, width // 2)


def _take_compared_columns(x: Inputs, disregarded: Sequence[str], rows: np.ndarray) -> list[Column]:
    """These rows of all columns but those with the `disregarded` keys."""
    return [column for key, column in clusters.take_columns(x, rows) if key not in disregarded]


def _find_own_numbers(x: Inputs, hashes: np.ndarray, width: int) -> dict[str, str]:
    """By key, the names of the few columns that differ in every row, as a line number does.

    Rows with equal `hashes` are looked at once, since a row may have been copied with its number.
    """
    is_matrix = isinstance(x, np.ndarray) and x.shape[1:] == (width,)
    if not (is_matrix or isinstance(x, Table)):
        return {}
    distinct = np.sort(np.unique(hashes, return_index=True)[1])
    # The first rows rule out most columns.
    likely = select_own_numbers(clusters.take_columns(x, distinct[:ROWS_SAMPLED]))
    candidates = list(likely)[:_MOST_COLUMNS_READ_WHOLE]
    if not candidates:
        return {}
    own = select_own_numbers(clusters.take_columns(x, distinct, candidates))
    return own if are_few_enough_to_disregard(own, width) else {}
