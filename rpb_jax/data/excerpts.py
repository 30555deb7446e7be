"""Random rows of a table or a matrix: enough to judge a column by, and quick to look at."""

import dataclasses
import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from rpb_jax.data import limits
from rpb_jax.data.cell_hashes import hash_arrow_rows
from rpb_jax.data.likeness import MOST_CODES, ComparedVariable
from rpb_jax.data.options import split_items
from rpb_jax.data.parsing import parse_columns
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import Column, Parsing, RawTable, Table

# Of a wider array, evenly spaced columns are looked at.
MOST_COLUMNS = 1024
# Of an array, a rule follows this many columns through all rows. Each takes a pass over it.
MOST_ARRAY_PASSES = 16

_FEWEST_ROWS_IN_AN_EXCERPT = 4096
_MOST_ROWS_IN_AN_EXCERPT = 65_536
_MOST_CELLS = 2**21
_COLUMNS_COMPARED = 32
_HASH_BITS = 22
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
# Texts stand as multiples of this number, which no cell holds.
_FAR_OUT = 2.0**200


class Heading(NamedTuple):
    """A column that can be looked at: its key, its own name, and whether it is an input."""

    key: str
    name: str
    is_input: bool


def list_headings(x: Table | np.ndarray, roles: Collection[str] = ()) -> list[Heading]:
    """Lists the columns to look at: the inputs but free text, and then a table's ignored columns.

    Those of labels, groups and subgroups do not count as ignored, nor those with the keys `roles`.
    """
    if not isinstance(x, Table):
        indices = range(0, x.shape[1], choose_column_step(x.shape[1]))
        return [Heading(str(index), str(index), is_input=True) for index in indices]
    headings = [
        Heading(key, column.name, is_input=True)
        for key, column in x.columns.items()
        if not column.declared_text
    ]
    options = x.raw.options
    role_names = (
        options.label_column,
        options.group_column,
        *split_items(options.subgroup_columns),
    )
    role_keys = {make_column_key(name) for name in role_names if name}
    ignored_keys = x.raw.by_key.keys() - x.columns.keys() - role_keys - set(roles)
    for key in sorted(ignored_keys):
        if x.raw.is_readable(key):
            headings.append(Heading(key, x.raw.get_cells(key).name, is_input=False))
    return headings


def choose_column_step(width: int) -> int:
    """The distance between the columns that are looked at, in an array of this width."""
    return math.ceil(width / MOST_COLUMNS)


def read_whole_column(x: Table | np.ndarray, heading: Heading) -> np.ndarray:
    """Reads a column in all rows, as floats that are equal where the cells are.

    A text stands as a very large number. A missing value of an input is NaN.
    """
    if not isinstance(x, Table):
        return x[:, int(heading.key)].astype(np.float64)
    column = x.columns.get(heading.key)
    if column is not None and not _would_lose_digits(column):
        return np.where(column.codes >= 0, (column.codes + 1) * _FAR_OUT, column.numbers)
    cells = x.raw.get_cells(heading.key)
    if len(x) <= _MOST_CELLS:
        return (cells.find_distinct().codes + 1) * _FAR_OUT
    # Listing ten million different texts would take a gigabyte. A float keeps 52 bits of a hash.
    import pyarrow as pa

    values = np.empty(len(x))
    for rows in limits.make_row_blocks(len(x), row_size=16):
        texts = pa.table([cells.values[rows].cast(pa.large_string())], [heading.key])
        values[rows] = ((hash_arrow_rows(texts) >> np.uint64(12)) + 1) * _FAR_OUT
    return values


def take_column_rows(column: Column, rows: np.ndarray | slice) -> Column:
    """A column with the numbers and codes of some rows. Its `cells` remain those of all rows."""
    return dataclasses.replace(column, numbers=column.numbers[rows], codes=column.codes[rows])


def _would_lose_digits(column: Column) -> bool:
    """Whether it has numbers that float64 cannot tell apart, as long identifiers are."""
    return bool(np.any(np.abs(column.numbers) > 2**53))


def holds_dates(column: Column) -> bool:
    """Whether most of its first cells are dates."""
    is_no_date = np.isnan(column.read_dates(slice(20))).all(axis=1)
    return bool(is_no_date.mean() < 0.5)


def holds_mostly_texts(column: Column) -> bool:
    return bool(np.mean(column.codes >= 0) > 0.5)


def has_fractions(column: Column) -> bool:
    return bool(np.any(column.numbers > np.floor(column.numbers)))


def to_sortable_numbers(column: Column) -> np.ndarray:
    """Gives numbers that are equal where the cells are, and sort as they do; NaN if one is missing.

    Texts come after all numbers: dates in the order of time, and others as people would sort them.
    """
    text_rows = np.flatnonzero(column.codes >= 0)
    if len(text_rows) == 0:
        return column.numbers
    used_codes, first, text_index_of_row = np.unique(
        column.codes[text_rows], return_index=True, return_inverse=True
    )
    texts = [column.texts[code] for code in used_codes.tolist()]
    days = np.zeros(len(texts))
    if holds_dates(column):
        readings = column.read_dates(text_rows[first])
        days = np.nan_to_num(np.fmin.reduce(readings, axis=1))
    sort_keys = list(zip(days.tolist(), map(_pad_numbers, texts), texts, strict=True))
    rank_by_key = {key: rank for rank, key in enumerate(sorted(set(sort_keys)), start=1)}
    ranks = np.array([rank_by_key[key] for key in sort_keys])
    values = np.array(column.numbers)
    values[text_rows] = ranks[text_index_of_row] * _FAR_OUT
    return values


def _pad_numbers(text: str) -> str:
    """Pads the numbers in a text with zeros, so that A2 sorts before A10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


@dataclasses.dataclass(frozen=True, eq=False)
class Excerpt:
    """Some rows of the inputs, with their labels.

    Attributes:
      x: All inputs.
      headings: The columns that are looked at.
      outcomes: For all rows, the labels and any other vector that a certificate counts.
      counted: The rows that are to be independent, in ascending order.
      rows: Those of them that are in the excerpt, likewise.
    """

    x: Table | np.ndarray
    headings: Sequence[Heading]
    outcomes: Sequence[np.ndarray]
    counted: np.ndarray
    rows: np.ndarray
    _columns: dict[str, Column] = dataclasses.field(default_factory=dict, init=False)
    _codes: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        x: Table | np.ndarray,
        headings: Sequence[Heading],
        outcomes: Sequence[np.ndarray],
        counted: np.ndarray,
    ) -> Self:
        """Takes all `counted` rows, or a fixed random part of them if they are many.

        Of an outcome with several numbers a row, only the first is looked at.
        """
        affordable = _MOST_CELLS // max(len(headings), 1)
        size = int(np.clip(affordable, _FEWEST_ROWS_IN_AN_EXCERPT, _MOST_ROWS_IN_AN_EXCERPT))
        rows = counted
        if len(counted) > size:
            rows = np.sort(np.random.default_rng(0).choice(counted, size, replace=False))
        vectors = [outcome.reshape(len(outcome), -1)[:, 0] for outcome in outcomes]
        return cls(x, headings, vectors, counted, rows)

    @property
    def is_whole(self) -> bool:
        """Whether it has all rows that count."""
        return len(self.rows) == len(self.counted)

    def at(self, rows: np.ndarray) -> Self:
        """The excerpt of other rows of the same data."""
        return dataclasses.replace(self, rows=rows)

    def add_partner_rows(self, heading: Heading) -> Self:
        """Returns the excerpt with the rows, from anywhere, that have a value it shows only once.

        In a long table, a few random rows rarely hold two of one person.
        """
        values = read_whole_column(self.x, heading)
        distinct, counts = np.unique(values[self.rows], return_counts=True)
        lone_values = distinct[(counts == 1) & ~np.isnan(distinct)]
        # A table of buckets rules out most rows much faster than `np.isin` would.
        is_wanted_bucket = np.zeros(2**_HASH_BITS, bool)
        is_wanted_bucket[_hash_to_buckets(lone_values)] = True
        likely = self.counted[is_wanted_bucket[_hash_to_buckets(values[self.counted])]]
        partners = likely[np.isin(values[likely], lone_values)]
        # If they are too many, whole values are dropped.
        share_kept = 2 * len(self.rows) / max(len(partners), 1)
        is_kept = _hash_to_buckets(values[partners]) < share_kept * 2**_HASH_BITS
        return self.at(np.union1d(self.rows, partners[is_kept]))

    def read_column(self, heading: Heading) -> Column:
        """Reads a column's cells in these rows, once however often it is asked."""
        if heading.key not in self._columns:
            self._columns[heading.key] = self._parse_column(heading)
        return self._columns[heading.key]

    def read_codes(self, heading: Heading) -> np.ndarray:
        """For each of these rows, the position of its cell among the column's different ones."""
        if heading.key not in self._codes:
            identities = self.read_column(heading).identities
            self._codes[heading.key] = np.unique(identities, return_inverse=True)[1]
        return self._codes[heading.key]

    @functools.cached_property
    def classes(self) -> ComparedVariable:
        """The labels, of which any two are equal or not."""
        return ComparedVariable.of_classes(self.outcomes[0][self.rows])

    @functools.cached_property
    def labels(self) -> list[ComparedVariable]:
        """The outcomes as variables. Many different whole numbers give two: classes and amounts."""
        variables = []
        for outcome in self.outcomes:
            values = outcome[self.rows]
            if values.dtype.kind == "f":
                variables.append(ComparedVariable.of_numbers(values))
                continue
            as_classes = ComparedVariable.of_classes(values)
            variables.append(as_classes)
            if values.dtype.kind in "iu" and as_classes.width > MOST_CODES:
                variables.append(ComparedVariable.of_numbers(values))
        return variables

    @property
    def input_headings(self) -> list[Heading]:
        return [heading for heading in self.headings if heading.is_input]

    @functools.cached_property
    def inputs(self) -> Mapping[str, ComparedVariable]:
        """By key, the inputs that vary; of many, an evenly spaced choice."""
        headings = self.input_headings
        step = max(1, math.ceil(len(headings) / _COLUMNS_COMPARED))
        variables = {}
        for heading in headings[::step]:
            column = self.read_column(heading)
            values = column.identities
            if values.min() == values.max():
                continue
            if holds_mostly_texts(column):
                variables[heading.key] = ComparedVariable.of_classes(values)
            else:
                variables[heading.key] = ComparedVariable.of_numbers(values)
        return variables

    @functools.cached_property
    def _matrix(self) -> np.ndarray:
        """An array's columns that are looked at, each as a row."""
        assert isinstance(self.x, np.ndarray)
        return self.x[:, :: self._step][self.rows].T

    @property
    def _step(self) -> int:
        assert isinstance(self.x, np.ndarray)
        return choose_column_step(self.x.shape[1])

    def _parse_column(self, heading: Heading) -> Column:
        """Takes these rows of an input, or parses them of an ignored column."""
        if not isinstance(self.x, Table):
            numbers = self._matrix[int(heading.key) // self._step]
            return Column.from_numbers(heading.name, numbers.astype(np.float64))
        column = self.x.columns.get(heading.key)
        if column is not None:
            column = take_column_rows(column, self.rows)
        else:
            # As codes, so that no doubt about a decimal mark refuses a column that is ignored.
            parsing = Parsing(missing=self.x.parsing.missing, categorical=frozenset([heading.key]))
            column = parse_columns(self._take_raw_cells(heading), [heading.key], parsing).columns[
                heading.key
            ]
        if not _would_lose_digits(column):
            return column
        # Long identifiers are compared as texts.
        texts, codes = self._take_raw_cells(heading).get_cells(heading.key).tidy_texts
        codes = np.where(column.is_filled(), codes, -1)
        return Column(column.name, np.full(len(codes), np.nan), codes, texts)

    def _take_raw_cells(self, heading: Heading) -> RawTable:
        """These rows of one column, as its source holds them."""
        assert isinstance(self.x, Table)
        raw = self.x.raw
        alone = dataclasses.replace(raw, arrow=raw.arrow.select(raw.by_key[heading.key]))
        return alone.take_rows(self.rows)


def _hash_to_buckets(values: np.ndarray) -> np.ndarray:
    """Hashes each float64 to a number below 2**_HASH_BITS."""
    bits = values.view(np.uint64)
    mixed = (bits ^ (bits >> np.uint64(32))) * _HASH_FACTOR
    return mixed >> np.uint64(64 - _HASH_BITS)
