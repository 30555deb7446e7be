"""Random rows of a table or a matrix: enough to judge a column by, and quick to look at."""

import dataclasses
import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from rpb_jax.data import limits
from rpb_jax.data.cell_hashes import hash_rows
from rpb_jax.data.likeness import MOST_CODES, Variable
from rpb_jax.data.options import items_of
from rpb_jax.data.parsing import parse
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import Column, Parsing, RawTable, Table

MOST_COLUMNS = 1024  # of an array that are looked at

_FEWEST_ROWS = 4096
_MOST_ROWS = 65_536
_MOST_CELLS = 2**21
_COLUMNS_COMPARED = 32
_HASH_BITS = 22
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
# Texts are told apart by numbers that no cell holds.
_FAR_OUT = 2.0**200


class Heading(NamedTuple):
    """A column that can be looked at: its key, its own name, and whether it is an input."""

    key: str
    name: str
    is_input: bool


def headings_of(x: Table | np.ndarray, roles: Collection[str] = ()) -> list[Heading]:
    """The inputs but free text, and a table's ignored columns but those with the keys `roles`."""
    if not isinstance(x, Table):
        step = math.ceil(x.shape[1] / MOST_COLUMNS)
        return [Heading(str(index), str(index), True) for index in range(0, x.shape[1], step)]
    raw = x.raw
    options = raw.options
    named = (options.label_column, options.group_column, *items_of(options.subgroup_columns))
    taken = {*x.columns, *roles, *(column_key(name) for name in named if name)}
    inputs = [Heading(key, c.name, True) for key, c in x.columns.items() if not c.declared_text]
    ignored = [key for key in sorted(raw.by_key.keys() - taken) if raw.is_readable(key)]
    return inputs + [Heading(key, raw.cells(key).name, False) for key in ignored]


def whole_column(x: Table | np.ndarray, heading: Heading) -> np.ndarray:
    """Each row's number, or a number that stands for its text; NaN if an input is missing."""
    if not isinstance(x, Table):
        return x[:, int(heading.key)].astype(np.float64)
    column = x.columns.get(heading.key)
    if column is not None and not _loses_digits(column):
        return np.where(column.codes >= 0, (column.codes + 1) * _FAR_OUT, column.numbers)
    cells = x.raw.cells(heading.key)
    if len(x) <= _MOST_CELLS:
        return (cells.distinct().codes + 1) * _FAR_OUT
    # Listing ten million different texts would take a gigabyte. A float keeps 52 bits of a hash.
    import pyarrow as pa

    values = np.empty(len(x))
    for rows in limits.row_blocks(len(x), 16):
        texts = pa.table([cells.values[rows].cast(pa.large_string())], [heading.key])
        values[rows] = ((hash_rows(texts) >> np.uint64(12)) + 1) * _FAR_OUT
    return values


def _loses_digits(column: Column) -> bool:
    """Whether it has numbers that float64 cannot tell apart, as long identifiers are."""
    return bool(np.any(np.abs(column.numbers) > 2**53))


def is_date(column: Column) -> bool:
    """Whether most of its first cells are dates."""
    readings = column.dates(slice(20))
    return bool(np.isnan(readings).all(axis=1).mean() < 0.5)


def has_fractions(column: Column) -> bool:
    return bool(np.any(column.numbers > np.floor(column.numbers)))


def in_order(column: Column) -> np.ndarray:
    """Numbers that are equal where the cells are, and sort as they do; NaN for a missing value."""
    (rows,) = np.nonzero(column.codes >= 0)
    if not len(rows):
        return column.numbers
    used, first, which = np.unique(column.codes[rows], return_index=True, return_inverse=True)
    texts = [column.texts[code] for code in used.tolist()]
    times = np.zeros(len(texts))
    if is_date(column):
        times = np.nan_to_num(np.fmin.reduce(column.dates(rows[first]), axis=1))
    cells = list(zip(times.tolist(), map(_with_padded_numbers, texts), texts, strict=True))
    ranks = {cell: rank for rank, cell in enumerate(sorted(set(cells)), 1)}
    values = np.array(column.numbers)
    values[rows] = np.array([ranks[cell] for cell in cells])[which] * _FAR_OUT
    return values


def _with_padded_numbers(text: str) -> str:
    """A text that sorts as people would: A2 before A10."""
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
        """All rows that count, or a random part of them if they are many."""
        size = int(np.clip(_MOST_CELLS // max(len(headings), 1), _FEWEST_ROWS, _MOST_ROWS))
        rows = counted
        if len(counted) > size:
            rows = np.sort(np.random.default_rng(0).choice(counted, size, replace=False))
        vectors = [each.reshape(len(each), -1)[:, 0] for each in outcomes]
        return cls(x, headings, vectors, counted, rows)

    @property
    def is_whole(self) -> bool:
        return len(self.rows) == len(self.counted)

    def at(self, rows: np.ndarray) -> Self:
        return dataclasses.replace(self, rows=rows)

    def with_partners(self, heading: Heading) -> Self:
        """The excerpt with further rows, from anywhere, that have the values it shows only once.

        In a long table, a few random rows rarely hold two of one person.
        """
        values = whole_column(self.x, heading)
        distinct, counts = np.unique(values[self.rows], return_counts=True)
        lone = distinct[(counts == 1) & ~np.isnan(distinct)]
        is_wanted = np.zeros(2**_HASH_BITS, bool)
        is_wanted[_hashes(lone)] = True
        likely = self.counted[is_wanted[_hashes(values[self.counted])]]
        partners = likely[np.isin(values[likely], lone)]
        # If they are too many, whole values are dropped.
        share = 2 * len(self.rows) / max(len(partners), 1)
        partners = partners[_hashes(values[partners]) < share * 2**_HASH_BITS]
        return self.at(np.union1d(self.rows, partners))

    def column(self, heading: Heading) -> Column:
        """A column's cells in these rows."""
        if heading.key not in self._columns:
            self._columns[heading.key] = self._read(heading)
        return self._columns[heading.key]

    def codes(self, heading: Heading) -> np.ndarray:
        """For each of these rows, the position of its cell among the column's different ones."""
        if heading.key not in self._codes:
            identities = self.column(heading).identities
            self._codes[heading.key] = np.unique(identities, return_inverse=True)[1]
        return self._codes[heading.key]

    @functools.cached_property
    def classes(self) -> Variable:
        """The labels, of which any two are equal or not."""
        return Variable.of_classes(self.outcomes[0][self.rows])

    @functools.cached_property
    def labels(self) -> list[Variable]:
        """The outcomes. Many different whole numbers count both as classes and as amounts."""
        variables = []
        for outcome in self.outcomes:
            values = outcome[self.rows]
            if values.dtype.kind != "f":
                variables.append(Variable.of_classes(values))
            are_many = values.dtype.kind in "iu" and variables[-1].width > MOST_CODES
            if values.dtype.kind == "f" or are_many:
                variables.append(Variable.of_numbers(values))
        return variables

    @functools.cached_property
    def inputs(self) -> Mapping[str, Variable]:
        """By key, the inputs that vary; of many, an evenly spaced choice."""
        headings = [heading for heading in self.headings if heading.is_input]
        step = max(1, math.ceil(len(headings) / _COLUMNS_COMPARED))
        variables = {}
        for heading in headings[::step]:
            column = self.column(heading)
            values = column.identities
            if values.min() < values.max():
                are_texts = np.mean(column.codes >= 0) > 0.5
                variable = Variable.of_classes if are_texts else Variable.of_numbers
                variables[heading.key] = variable(values)
        return variables

    @functools.cached_property
    def _matrix(self) -> np.ndarray:
        """An array's columns that are looked at, each as a row."""
        assert isinstance(self.x, np.ndarray)
        return self.x[:, :: self._step][self.rows].T

    @property
    def _step(self) -> int:
        assert isinstance(self.x, np.ndarray)
        return math.ceil(self.x.shape[1] / MOST_COLUMNS)

    def _read(self, heading: Heading) -> Column:
        if not isinstance(self.x, Table):
            numbers = self._matrix[int(heading.key) // self._step]
            return Column.of_numbers(heading.name, numbers.astype(np.float64))
        column = self.x.columns.get(heading.key)
        if column is not None:
            numbers = column.numbers[self.rows]
            column = dataclasses.replace(column, numbers=numbers, codes=column.codes[self.rows])
        else:
            # As codes, so that no doubt about a decimal mark refuses a column that is ignored.
            parsing = Parsing(missing=self.x.parsing.missing, categorical=frozenset([heading.key]))
            column = parse(self._cells(heading), [heading.key], parsing).columns[heading.key]
        if not _loses_digits(column):
            return column
        texts, codes = self._cells(heading).cells(heading.key).spelled
        codes = np.where(column.is_filled(), codes, -1)
        return Column(column.name, np.full(len(codes), np.nan), codes, texts)

    def _cells(self, heading: Heading) -> RawTable:
        """These rows of one column, as its source holds them."""
        assert isinstance(self.x, Table)
        raw = self.x.raw
        alone = dataclasses.replace(raw, arrow=raw.arrow.select(raw.by_key[heading.key]))
        return alone.at(self.rows)


def _hashes(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint64)
    return ((bits ^ (bits >> np.uint64(32))) * _HASH_FACTOR) >> np.uint64(64 - _HASH_BITS)
