"""A table as every reader gives it, and as the parsed columns that all later steps see."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import dates, labels, limits
from rpb_jax.data.cells import Cells, as_arrow, without_views
from rpb_jax.data.messages import Notes, listing, quote, warn
from rpb_jax.data.numerals import NumeralReader
from rpb_jax.data.options import ReadOptions, items_of
from rpb_jax.data.spelling import (
    FLOAT32_MAX,
    MISSING_INPUTS,
    clean_text,
    code_text,
    column_key,
    declared_markers,
    is_marker,
    number_text,
)

NESTED = "holds lists or records: give one value a cell, or pass --ignore_columns"
NO_NUMBER, NO_TEXT = np.float64("nan"), np.int32(-1)
SKIPPED = "was skipped, as the table is large"

# Whether a reader keeps the column of some name, in a table of at least so many cells.
KeptColumns = Callable[[str, int], bool]
# Is shown a block of a table's rows, in Arrow, after the position of the block's first row.
Visit = Callable[[int, Any], None]


def constant(value: np.generic, n: int) -> np.ndarray:
    """A vector that takes no memory: most columns hold only numbers, or only texts."""
    return np.ndarray(n, value.dtype, value.tobytes(), strides=(0,))


class NoLabelsError(RpbError):
    """Rows that were to have labels have none."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RawTable:
    """What every reader of tables returns. A column is only parsed, or refused, if it is used.

    Attributes:
      source: The file's name, or the argument's.
      arrow: The columns, in the source's order and under its names.
      row_numbers: The rows as the user counts them, for messages.
      notes: What else its reader found.
      options: Those that it was read with, and is to be parsed with.
      delimiter: That of a text file.
      is_typed: The source has types and missing values of its own, so its texts mean what they say.
      faults: By name, the columns that cannot be used, and why.
    """

    source: str
    arrow: Any
    row_numbers: np.ndarray
    notes: Notes
    options: ReadOptions
    delimiter: str | None = None
    is_typed: bool = False
    faults: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self) == 0:
            raise RpbError(f"{self.source} has no rows of data: give at least one example.")
        limits.check_table_size(len(self), len(self.names) - len(self.faults), self.source)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def at(self, rows: np.ndarray) -> Self:
        """The table of the rows at these positions."""
        arrow = self.arrow
        for place, column in enumerate(arrow.columns):
            plain = without_views(column)
            if plain is not column:
                arrow = arrow.set_column(place, self.names[place], plain)
        are_few = 0 < 2 * len(rows) < len(self)
        if are_few and not self.is_typed:
            arrow = _take_from_chunks(arrow, rows)
        else:
            arrow = arrow.take(as_arrow(rows))
        return dataclasses.replace(self, arrow=arrow, row_numbers=self.row_numbers[rows])

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.arrow.column_names)

    @functools.cached_property
    def by_key(self) -> dict[str, list[int]]:
        """The columns' places by `column_key`. Two under one key are refused if they are used."""
        found: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            found.setdefault(column_key(name), []).append(place)
        return found

    def key_of(self, name: str, flag: str) -> str:
        """The key of the column that an option names."""
        if column_key(name) not in self.by_key:
            raise (NoLabelsError if flag == "label_column" else RpbError)(
                f"{self.source} has no column {quote(name)}: set --{flag} to one of {self.choices}."
            )
        return column_key(name)

    def check_has(self, keys: Iterable[str]) -> None:
        if absent := [key for key in keys if key not in self.by_key]:
            raise RpbError(
                f"{self.source} lacks the columns {listing(absent)}; it has {self.choices}."
            )

    @property
    def choices(self) -> str:
        """Its columns, for a message about one that it lacks."""
        layout = ", or check --delimiter and --header_row (0 for none)"
        return listing(self.names, 12) + layout * (not self.is_typed)

    def cells(self, key: str) -> Cells:
        place, *others = self.by_key[key]
        written, values = self.names[place], self.arrow.column(place)
        name = written if self.is_typed else clean_text(written)
        if others:
            raise RpbError(f"{self.source} has two columns named {quote(name)}: rename one.")
        if fault := self.faults.get(written, NESTED * (values.type.num_fields > 0)):
            raise RpbError(f"{self.source}: column {quote(name)} {fault}.")
        return Cells(name, values, self.source, self.row_numbers, self.is_typed)

    def is_readable(self, key: str) -> bool:
        """Whether a column holds plain values, and has its name to itself."""
        try:
            cells = self.cells(key)
            # Texts and numbers are always readable, and there may be ten million of them.
            stored = getattr(cells.values.type, "value_type", cells.values.type)
            if not cells.holds_numbers and str(stored) not in ("string", "large_string"):
                cells.distinct()
        except RpbError:
            return False
        return True

    @functools.cached_property
    def index_keys(self) -> frozenset[str]:
        """The columns that pandas noted as the index of a frame."""
        names = (self.arrow.schema.pandas_metadata or {}).get("index_columns", ())
        return frozenset(column_key(name) for name in names if isinstance(name, str))

    @functools.cached_property
    def categorical_keys(self) -> frozenset[str]:
        """Likewise its categorical columns, which Parquet may store as plain numbers."""
        noted = (self.arrow.schema.pandas_metadata or {}).get("columns", ())
        coded = (column for column in noted if column.get("pandas_type") == "categorical")
        return frozenset(column_key(str(column.get("field_name"))) for column in coded)


def _take_from_chunks(arrow: Any, rows: np.ndarray) -> Any:
    """Some rows of a text file's table. Arrow would first merge all chunks and their codes."""
    import pyarrow as pa

    wanted, places = np.unique(rows, return_inverse=True)
    columns = []
    for column in arrow.columns:
        parts = []
        first_row = 0
        for chunk in column.chunks:
            start, stop = np.searchsorted(wanted, [first_row, first_row + len(chunk)])
            part = chunk.take(as_arrow(wanted[start:stop] - first_row))
            parts.append(part.dictionary_decode() if pa.types.is_dictionary(part.type) else part)
            first_row += len(chunk)
        columns.append(pa.chunked_array(parts).take(as_arrow(places)))
    return pa.table(columns, arrow.column_names)


class CellRules(enum.IntEnum):
    """How cells are read. A stored encoder keeps its rules, or it would predict otherwise.

    Each value is the first format version that had these rules.
    """

    # Labels and categories lose their spelling: 007 is 7. Dates, durations, declared categories
    # and a frame's index are columns like any other.
    BY_VALUE = 1
    # A time of day is text, and a date stays in its own zone.
    LOCAL_TIMES = 2
    CURRENT = 3


class Parsing(NamedTuple):
    """All that decides how a table's cells are parsed: the rules, and five of the `ReadOptions`."""

    rules: CellRules = CellRules.CURRENT
    decimal: str | None = None
    date_order: str | None = None
    missing: tuple[str, ...] | None = None
    categorical: frozenset[str] = frozenset()
    free_text: frozenset[str] = frozenset()

    @classmethod
    def of(cls, options: ReadOptions, rules: CellRules = CellRules.CURRENT) -> "Parsing":
        lists = options.categorical_columns, options.text_columns
        keys = (frozenset(map(column_key, items_of(names))) for names in lists)
        return cls(rules, options.decimal, options.date_order, declared_markers(options), *keys)


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """Parsed cells without a common type: that is decided later, from the reserved rows alone.

    Attributes:
      name: As the source spells it.
      numbers: Float64; NaN at texts and missing values.
      codes: Positions in `texts`; -1 at numbers and missing values.
      texts: The different cells that are no numbers, without stray spaces.
      cells: What they were parsed from, for their spelling; None for the column of an array.
      parsing: How.
      declared_categorical: By the user, or by the source's type.
      declared_text: Every cell is free text, even one that spells a number or a marker.
      features: For free text, a feature map's outputs for each row, once they are computed.
    """

    name: str
    numbers: np.ndarray
    codes: np.ndarray
    texts: tuple[str, ...] = ()
    cells: Any = None
    parsing: Parsing = Parsing()  # noqa: RUF009
    declared_categorical: bool = False
    declared_text: bool = False
    features: np.ndarray | None = None

    @classmethod
    def of_numbers(cls, name: str, numbers: np.ndarray) -> Self:
        return cls(name, numbers, constant(NO_TEXT, len(numbers)))

    @property
    def markers(self) -> tuple[str, ...]:
        return MISSING_INPUTS if self.parsing.missing is None else self.parsing.missing

    @functools.cached_property
    def identities(self) -> np.ndarray:
        """A number for each cell, equal only where the cells are. Those of texts are far out."""
        # Cells that differed in stray spaces alone have one text under several codes.
        used, which = np.unique(self.codes, return_inverse=True)
        texts = labels.coded([self.texts[code] if code >= 0 else None for code in used.tolist()])
        of_texts = (texts.codes[which] + 1) * 2.0**200
        return np.where(self.codes >= 0, of_texts, np.nan_to_num(self.numbers, nan=np.inf))

    def is_filled(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return (self.codes[rows] >= 0) | ~np.isnan(self.numbers[rows])

    def dates(self, rows: np.ndarray | slice) -> np.ndarray:
        """Shape (rows, 2): each cell's `dates.readings`."""
        codes = self.codes[rows]
        readings, is_read = self._dates
        # Only on demand: most columns are asked about their few reserved rows alone.
        for code in np.unique(codes[~is_read[codes]]):
            readings[code], is_read[code] = dates.readings(self.texts[code]), True
        return readings[codes]

    @functools.cached_property
    def _dates(self) -> tuple[np.ndarray, np.ndarray]:
        """The readings of each text, and which are done. The last entry serves the code -1."""
        count = len(self.texts)
        return np.full((count + 1, 2), np.nan), np.arange(count + 1) == count

    def spellings(self, rows: np.ndarray | None = None) -> tuple[list[str | None], np.ndarray]:
        """As `values`, but as written: 007 is not 7, and only declared markers are missing."""
        texts, which = self.cells.spelled
        if rows is not None:
            distinct, which = np.unique(which[rows], return_inverse=True)
            texts = [texts[code] for code in distinct.tolist()]
        markers = ("", *(self.parsing.missing or ()))
        return [None if is_marker(text, markers) else code_text(text) for text in texts], which

    def values(self, rows: np.ndarray | slice) -> tuple[list[str | None], np.ndarray]:
        """The distinct cells of `rows` as text (None if missing), and which one each row holds."""
        codes, numbers = self.codes[rows], self.numbers[rows]
        distinct_codes, by_code = np.unique(codes, return_inverse=True)
        distinct_numbers, by_number = np.unique(numbers, return_inverse=True)
        values = [self.texts[code] if code >= 0 else None for code in distinct_codes]
        values += [None if np.isnan(x) else number_text(x) for x in distinct_numbers.tolist()]
        return values, np.where(codes >= 0, by_code, len(distinct_codes) + by_number)

    def check_finite(self) -> None:
        (rows,) = (np.abs(self.numbers) > FLOAT32_MAX).nonzero()
        if rows.size:
            raise RpbError(
                f"{self.cells.place(rows[0])}: {self.numbers[rows[0]]} is infinite or too large "
                "for float32; correct it, leave the cell empty or list it in --missing."
            )

    def warn_of_unread(self, unread: np.ndarray, expected: str, flags: str) -> None:
        """Warns of cells that do not fit the column's kind. `unread` marks their rows."""
        # Not refused: a rare word may first show up late, and no row may be dropped.
        if (rows := np.flatnonzero(unread)).size:
            values, which = self.values(rows[:1])
            warn(
                f"{self.cells.place(rows[0])}: {quote(values[which[0]])} is not {expected} and "
                f"counts as missing ({rows.size:,} of {len(unread):,} cells); correct it, or pass "
                f"{flags}."
            )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Some columns of a file or a frame, as `parse` returns them.

    Attributes:
      raw: Their source.
      parsing: How they were parsed.
      columns: By `column_key`. Inputs are sorted by it, so that a file's own order has no effect.
      numerals: What they showed of the decimal mark.
    """

    raw: RawTable
    parsing: Parsing
    columns: Mapping[str, Column]
    numerals: NumeralReader

    def __repr__(self) -> str:
        return f"<Table {self.raw.source!r}: {len(self)} rows, columns {list(self.columns)}>"

    def __len__(self) -> int:
        return len(self.raw)

    def spelled(self, keys: Iterable[str], rows: slice) -> Iterator[tuple[str, str, labels.Coded]]:
        """The key, name and spelling of any of its source's columns that hold plain values."""
        for key in keys:
            with contextlib.suppress(RpbError):
                cells = self.raw.cells(key)
                yield key, cells.name, cells.at(rows).spelled

    def only(self, keys: Iterable[str]) -> Self:
        return dataclasses.replace(self, columns={key: self.columns[key] for key in keys})
