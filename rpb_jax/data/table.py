"""A table as every reader gives it, and as the parsed columns that all later steps see."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import dates, labels, limits
from rpb_jax.data.cells import Cells, as_arrow, cast_views
from rpb_jax.data.messages import Notes, itemize, quote, warn
from rpb_jax.data.numerals import NumeralReader
from rpb_jax.data.options import ReadOptions, split_items
from rpb_jax.data.spelling import (
    FLOAT32_MAX,
    MISSING_INPUTS,
    clean_text,
    format_exactly,
    is_marker,
    make_column_key,
    normalize_code,
    parse_missing_markers,
)

if TYPE_CHECKING:
    import pyarrow as pa

# Why a column cannot be used; see `RawTable.faults`.
NESTED_FAULT = "holds lists or records: give one value a cell, or pass --ignore_columns"
SKIPPED_FAULT = "was skipped, as the table is large"

# What a `Column` has among its numbers where a cell is none, and among its codes likewise.
NO_NUMBER = np.float64("nan")
NO_TEXT = np.int32(-1)
# The numbers that stand for texts are multiples of this, which lies far beyond float32's range.
_TEXT_IDENTITY_STEP = 2.0**200

# `is_kept(name, n_cells)`: whether a reader keeps this column of a table of `n_cells` or more.
KeptColumns = Callable[[str, int], bool]
# `visit(first_row, block)`: is shown a block of a table's rows, and the position of its first.
Visit = Callable[[int, "pa.Table"], None]


def repeat_without_memory(value: np.generic, n: int) -> np.ndarray:
    """Makes a read-only vector of n equal values: most columns hold only numbers, or only texts."""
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
    arrow: "pa.Table"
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

    def take_rows(self, rows: np.ndarray) -> Self:
        """Returns the table of the rows at these positions, in that order."""
        arrow = self.arrow
        for position, column in enumerate(arrow.columns):
            plain = cast_views(column)
            if plain is not column:
                arrow = arrow.set_column(position, self.names[position], plain)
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
        """The columns' positions by `make_column_key`. Two under one key are refused when used."""
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(make_column_key(name), []).append(position)
        return positions

    def find_key(self, name: str, flag: str) -> str:
        """Returns the key of the column that the option `flag` names, or refuses an absent one."""
        key = make_column_key(name)
        if key not in self.by_key:
            error_type = NoLabelsError if flag == "label_column" else RpbError
            raise error_type(
                f"{self.source} has no column {quote(name)}: set --{flag} to one of {self.choices}."
            )
        return key

    def check_has_columns(self, keys: Iterable[str]) -> None:
        """Refuses a table that lacks any of the columns with these keys."""
        absent = [key for key in keys if key not in self.by_key]
        if absent:
            raise RpbError(
                f"{self.source} lacks the columns {itemize(absent)}; it has {self.choices}."
            )

    @property
    def choices(self) -> str:
        """Its columns' names, as the end of a message about one that it lacks."""
        names = itemize(self.names, most=12)
        if self.is_typed:
            return names
        return f"{names}, or check --delimiter and --header_row (0 for none)"

    def get_cells(self, key: str) -> Cells:
        """Returns a column's cells. Refuses one that has a fault, is nested, or shares its name."""
        position, *namesakes = self.by_key[key]
        written_name = self.names[position]
        name = written_name if self.is_typed else clean_text(written_name)
        if namesakes:
            raise RpbError(f"{self.source} has two columns named {quote(name)}: rename one.")
        values = self.arrow.column(position)
        fault = self.faults.get(written_name)
        if fault is None and values.type.num_fields > 0:
            fault = NESTED_FAULT
        if fault is not None:
            raise RpbError(f"{self.source}: column {quote(name)} {fault}.")
        return Cells(name, values, self.source, self.row_numbers, self.is_typed)

    def is_readable(self, key: str) -> bool:
        """Whether a column holds plain values, and has its name to itself."""
        try:
            cells = self.get_cells(key)
            # Texts and numbers are always readable, and there may be ten million of them.
            holds_texts = str(cells.value_type) in ("string", "large_string")
            if not holds_texts and not cells.holds_numbers:
                cells.find_distinct()  # It refuses a type that cannot be turned into texts.
        except RpbError:
            return False
        return True

    @functools.cached_property
    def index_keys(self) -> frozenset[str]:
        """The keys of the columns that pandas noted as the index of a frame."""
        names = self._pandas_metadata.get("index_columns", ())
        return frozenset(make_column_key(name) for name in names if isinstance(name, str))

    @functools.cached_property
    def categorical_keys(self) -> frozenset[str]:
        """The keys of the columns that pandas noted as categorical, even if they hold numbers."""
        columns = self._pandas_metadata.get("columns", ())
        categorical = [column for column in columns if column.get("pandas_type") == "categorical"]
        return frozenset(make_column_key(str(column.get("field_name"))) for column in categorical)

    @property
    def _pandas_metadata(self) -> dict[str, Any]:
        return self.arrow.schema.pandas_metadata or {}


def _take_from_chunks(arrow: "pa.Table", rows: np.ndarray) -> "pa.Table":
    """Takes rows of a text file's table chunk by chunk. Arrow would first merge all their codes."""
    import pyarrow as pa

    sorted_rows, order = np.unique(rows, return_inverse=True)
    columns = []
    for column in arrow.columns:
        parts = []
        first_row = 0
        for chunk in column.chunks:
            start, stop = np.searchsorted(sorted_rows, [first_row, first_row + len(chunk)])
            part = chunk.take(as_arrow(sorted_rows[start:stop] - first_row))
            parts.append(part.dictionary_decode() if pa.types.is_dictionary(part.type) else part)
            first_row += len(chunk)
        columns.append(pa.chunked_array(parts).take(as_arrow(order)))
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
    """All that decides how a table's cells are parsed.

    Attributes:
      rules: Today's, or those of a stored encoder.
      decimal: The option --decimal.
      date_order: The option --date_order.
      missing: The markers that --missing lists, in lower case; None if it is not given.
      categorical: The keys of the --categorical_columns.
      free_text: The keys of the --text_columns.
    """

    rules: CellRules = CellRules.CURRENT
    decimal: str | None = None
    date_order: str | None = None
    missing: tuple[str, ...] | None = None
    categorical: frozenset[str] = frozenset()
    free_text: frozenset[str] = frozenset()

    @classmethod
    def from_options(cls, options: ReadOptions, rules: CellRules = CellRules.CURRENT) -> "Parsing":
        """Takes the read options that concern parsing."""
        return cls(
            rules=rules,
            decimal=options.decimal,
            date_order=options.date_order,
            missing=parse_missing_markers(options),
            categorical=frozenset(map(make_column_key, split_items(options.categorical_columns))),
            free_text=frozenset(map(make_column_key, split_items(options.text_columns))),
        )

    @property
    def missing_markers(self) -> tuple[str, ...]:
        """The texts that mark a missing input, in lower case: the declared ones, or the usual."""
        return MISSING_INPUTS if self.missing is None else self.missing


class _DateCache(NamedTuple):
    """By a column's codes, each text's date with the day and with the month first, once read."""

    readings: np.ndarray
    is_read: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """Parsed cells without a common type: that is decided later, from the reserved rows alone.

    Attributes:
      name: As the source spells it.
      numbers: Float64; NaN at texts and missing values.
      codes: Positions in `texts`; -1 at numbers and missing values.
      texts: The different cells that are no numbers, without stray spaces.
      cells: The `Cells` that they came from, for their spelling; None for an array's column.
      parsing: How they were parsed.
      declared_categorical: By the user, or by the source's type.
      declared_text: Every cell is free text, even one that spells a number or a marker.
      features: For free text, a feature map's outputs for each row, once they are computed.
    """

    name: str
    numbers: np.ndarray
    codes: np.ndarray
    texts: tuple[str, ...] = ()
    cells: Cells | None = None
    parsing: Parsing = Parsing()  # noqa: RUF009
    declared_categorical: bool = False
    declared_text: bool = False
    features: np.ndarray | None = None

    @classmethod
    def from_numbers(cls, name: str, numbers: np.ndarray) -> Self:
        """Makes a column that holds only numbers, and has no source."""
        return cls(name, numbers, repeat_without_memory(NO_TEXT, len(numbers)))

    @property
    def table_cells(self) -> Cells:
        """`cells`, for a column that is known to come from a table."""
        assert self.cells is not None
        return self.cells

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that mark a missing value here, in lower case."""
        return self.parsing.missing_markers

    @functools.cached_property
    def identities(self) -> np.ndarray:
        """A number for each cell, equal only where the cells are.

        A number stands for itself, a missing value is infinity, and each text gets a huge number.
        """
        number_identities = np.nan_to_num(self.numbers, nan=np.inf)
        if not self.texts:
            return number_identities
        # Cells that differed in stray spaces alone have one text under several codes.
        used_codes, which = np.unique(self.codes, return_inverse=True)
        merged = labels.encode_distinct(self._look_up_texts(used_codes))
        text_identities = (merged.codes[which] + 1) * _TEXT_IDENTITY_STEP
        return np.where(self.codes >= 0, text_identities, number_identities)

    def is_filled(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Marks those of the rows that hold a text or a number, and so no missing value."""
        return (self.codes[rows] >= 0) | ~np.isnan(self.numbers[rows])

    def read_dates(self, rows: np.ndarray | slice) -> np.ndarray:
        """Reads the rows as days since 1970, with NaN where a cell is no date.

        Returns:
          Shape (rows, 2): each cell read with the day first, and with the month first.
        """
        codes = self.codes[rows]
        cache = self._date_cache
        # Only on demand: most columns are asked about their few reserved rows alone.
        for code in np.unique(codes[~cache.is_read[codes]]):
            cache.readings[code] = dates.parse_date(self.texts[code])
            cache.is_read[code] = True
        return cache.readings[codes]

    @functools.cached_property
    def _date_cache(self) -> _DateCache:
        n_entries = len(self.texts) + 1
        is_read = np.zeros(n_entries, bool)
        is_read[NO_TEXT] = True  # The extra entry, at -1, stays NaN.
        return _DateCache(np.full((n_entries, 2), np.nan), is_read)

    def list_spellings(self, rows: np.ndarray | None = None) -> tuple[list[str | None], np.ndarray]:
        """Lists the different cells of some rows, or of all, as they are written: 007 is not 7.

        Returns:
          Their texts, and which of them each row holds. An empty cell and a marker that --missing
          lists are None.
        """
        texts, which = self.table_cells.tidy_texts
        if rows is not None:
            used, which = np.unique(which[rows], return_inverse=True)
            texts = [texts[code] for code in used.tolist()]
        markers = ("", *(self.parsing.missing or ()))
        return [None if is_marker(text, markers) else normalize_code(text) for text in texts], which

    def list_values(self, rows: np.ndarray | slice) -> tuple[list[str | None], np.ndarray]:
        """Lists the different cells of some rows as they were parsed: 007 is 7.

        Returns:
          Their texts, with None for a missing value, and which of them each row holds.
        """
        codes = self.codes[rows]
        used_codes, which_code = np.unique(codes, return_inverse=True)
        used_numbers, which_number = np.unique(self.numbers[rows], return_inverse=True)
        words = self._look_up_texts(used_codes)
        numerals = [None if np.isnan(x) else format_exactly(x) for x in used_numbers.tolist()]
        return words + numerals, np.where(codes >= 0, which_code, len(words) + which_number)

    def _look_up_texts(self, codes: np.ndarray) -> list[str | None]:
        return [self.texts[code] if code >= 0 else None for code in codes.tolist()]

    def check_finite(self) -> None:
        """Refuses a number that is infinite, or would be in float32."""
        rows = np.flatnonzero(np.abs(self.numbers) > FLOAT32_MAX)
        if rows.size:
            raise RpbError(
                f"{self.table_cells.describe_place(rows[0])}: {self.numbers[rows[0]]} is infinite "
                "or too large for float32; correct it, leave the cell empty or list it in "
                "--missing."
            )

    def warn_of_unread(self, unread: np.ndarray, expected: str, flags: str) -> None:
        """Warns of cells that do not fit the column's kind, and so count as missing.

        They are not refused: a rare word may first show up late, and no row may be dropped.

        Args:
          unread: Marks their rows.
          expected: What they should be, such as "a number".
          flags: Those that may help, for the message.
        """
        rows = np.flatnonzero(unread)
        if rows.size == 0:
            return
        values, which = self.list_values(rows[:1])
        warn(
            f"{self.table_cells.describe_place(rows[0])}: {quote(values[which[0]])} is not "
            f"{expected} and counts as missing ({rows.size:,} of {len(unread):,} cells); correct "
            f"it, or pass {flags}."
        )


class SpelledColumn(NamedTuple):
    """A column's key, its name, and its cells as texts without stray spaces."""

    key: str
    name: str
    cells: labels.Coded


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Some columns of a file or a frame, parsed.

    Attributes:
      raw: Their source.
      parsing: How they were parsed.
      columns: By their keys. Inputs are sorted by them, so that a file's own order has no effect.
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

    def spell_columns(self, keys: Iterable[str], rows: slice) -> Iterator[SpelledColumn]:
        """Yields these rows of the source's columns, parsed or not. Unreadable ones are skipped."""
        for key in keys:
            with contextlib.suppress(RpbError):
                cells = self.raw.get_cells(key)
                yield SpelledColumn(key, cells.name, cells.slice_rows(rows).tidy_texts)

    def select_columns(self, keys: Iterable[str]) -> Self:
        """Returns the table with these of its parsed columns alone, in that order."""
        return dataclasses.replace(self, columns={key: self.columns[key] for key in keys})
