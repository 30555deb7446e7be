"""A table whose cells are each a number, a text or a gap, whatever format it came from."""

import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from rpb_jax.data import dates
from rpb_jax.data.messages import listing
from rpb_jax.data.options import ReadOptions, items_of
from rpb_jax.errors import RpbError
from rpb_jax.files import FORMAT_VERSION

if TYPE_CHECKING:
    from rpb_jax.data.readers.cells import CellReader
    from rpb_jax.data.readers.raw_table import RawTable

FLOAT32_MAX = float(np.finfo(np.float32).max)

MISSING_LABELS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?")
# "none" and "-" are plausible classes, but among inputs they mean that there is no value.
MISSING_INPUTS = (*MISSING_LABELS, "none", "nat", "-", "--", "–", "—", ".")
# With a leading zero it is a code, such as 007, and stays text.
WHOLE_NUMBER = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,99}))(?:\.0*)?")


def clean_text(text: str) -> str:
    """Text without stray spaces or invisible marks, and with accents in one form."""
    visible = text.replace("\ufeff", "").replace("\u200b", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def column_key(name: str) -> str:
    """The form in which column names are compared and stored."""
    return clean_text(name.replace("_", " ")).casefold()


def number_text(number: float) -> str:
    return str(int(number)) if number.is_integer() else repr(number)


def declared_markers(options: ReadOptions) -> tuple[str, ...] | None:
    """The markers of gaps that --missing lists, in lower case; None if it is not given."""
    if options.missing is None:
        return None
    return tuple(sorted({clean_text(item).casefold() for item in items_of(options.missing)}))


def is_marker(text: str, markers: Sequence[str]) -> bool:
    """Whether a cell is one of the markers; -999 also stands for -999.0."""
    if text.strip().casefold() in markers:
        return True
    return bool(numbers := _marked_numbers(tuple(markers))) and as_number(text) in numbers


def as_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


@functools.lru_cache
def _marked_numbers(markers: tuple[str, ...]) -> tuple[float, ...]:
    return tuple(number for number in map(as_number, markers) if not math.isnan(number))


def code_text(text: str) -> str:
    """A category as it was written, except that 1, 1.0 and "1" are one, as formats blur them."""
    return str(int(whole[1])) if (whole := WHOLE_NUMBER.fullmatch(text)) else text


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """Cells without a common type: that is decided later, from the reserved rows alone.

    Attributes:
      name: As the source spells it.
      numbers: Float64; NaN at texts and gaps.
      codes: Positions in `texts`; -1 at numbers and gaps.
      texts: The different cells that are no numbers, without stray spaces.
      declared_categorical: By the user, or by the source's type.
      reader: Gives the cells' spelling when it is needed.
      missing: The declared markers of gaps, or None for the usual ones.
      date_order: The declared order of day and month.
      declared_text: Every cell is free text, even one that spells a number or a gap.
      features: For free text, a feature map's outputs for each row, once they are computed.
    """

    name: str
    numbers: np.ndarray
    codes: np.ndarray
    texts: tuple[str, ...]
    declared_categorical: bool = False
    reader: "CellReader | None" = None
    missing: tuple[str, ...] | None = None
    date_order: str | None = None
    declared_text: bool = False
    features: np.ndarray | None = None

    @classmethod
    def of_numbers(cls, name: str, numbers: np.ndarray) -> Self:
        return cls(name, numbers, np.full(len(numbers), -1, np.int32), ())

    @property
    def markers(self) -> tuple[str, ...]:
        return MISSING_INPUTS if self.missing is None else self.missing

    @property
    def is_typed(self) -> bool:
        """Whether the source has a gap of its own, so that a text such as NA is meant as one."""
        return self.reader is None or self.reader.is_typed

    @property
    def holds_numbers(self) -> bool:
        """Whether the source stores numbers here, which have no spelling of their own."""
        return self.reader is None or self.reader.holds_numbers

    def read_with(self, options: ReadOptions) -> Self:
        """The column with gaps in place of the markers, and with the order of its dates."""
        if self.declared_text:
            return self
        column = dataclasses.replace(
            self, missing=declared_markers(options), date_order=options.date_order
        )
        numbers, codes, markers = self.numbers, self.codes, column.markers
        if marked := _marked_numbers(markers):
            numbers = np.where(np.isin(numbers, marked), np.nan, numbers)
        if gaps := [i for i, text in enumerate(self.texts) if text.casefold() in markers]:
            codes = np.where(np.isin(codes, gaps), -1, codes)
        return dataclasses.replace(column, numbers=numbers, codes=codes)

    def is_filled(self, rows: np.ndarray) -> np.ndarray:
        return (self.codes[rows] >= 0) | ~np.isnan(self.numbers[rows])

    def dates(self, rows: np.ndarray) -> np.ndarray:
        """Shape (len(rows), 2): each cell's `dates.readings`."""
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

    def spellings(self, rows: np.ndarray) -> tuple[list[str | None], np.ndarray]:
        """As `values`, but as written: 007 is not 7, and only declared markers are gaps."""
        if self.reader is None:
            return self.values(rows)
        texts, codes = self._spelled
        distinct, which = np.unique(codes[rows], return_inverse=True)
        spelled = (texts[code] for code in distinct.tolist())
        markers = ("", *(self.missing or ()))
        return [None if is_marker(text, markers) else code_text(text) for text in spelled], which

    @functools.cached_property
    def _spelled(self) -> tuple[tuple[str, ...], np.ndarray]:
        assert self.reader is not None
        return self.reader.spelled()

    def values(self, rows: np.ndarray) -> tuple[list[str | None], np.ndarray]:
        """The distinct cells of `rows` as text (None for a gap), and which one each row holds."""
        codes, numbers = self.codes[rows], self.numbers[rows]
        distinct_codes, by_code = np.unique(codes, return_inverse=True)
        distinct_numbers, by_number = np.unique(numbers, return_inverse=True)
        values = [self.texts[code] if code >= 0 else None for code in distinct_codes]
        values += [None if np.isnan(x) else number_text(x) for x in distinct_numbers.tolist()]
        return values, np.where(codes >= 0, by_code, len(distinct_codes) + by_number)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """The input columns of a file or a frame. Their cells are read when they are first needed.

    Attributes:
      raw: Every column of the source.
      options: How cells are read.
      keys: The `column_key` of each input, sorted, so that a file's own order has no effect.
      format_version: That of the run that reads it.
      text_features: By key, the features that were computed for columns of free text.
    """

    raw: "RawTable"
    options: ReadOptions
    keys: tuple[str, ...]
    format_version: int = FORMAT_VERSION
    text_features: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def columns(self) -> dict[str, Column]:
        columns = self.raw.read_inputs(self.keys, self.options, self.format_version)
        for key in columns.keys() & self.text_features.keys():
            columns[key] = dataclasses.replace(columns[key], features=self.text_features[key])
        return {key: column.read_with(self.options) for key, column in columns.items()}

    @property
    def source(self) -> str:
        return self.raw.source

    @property
    def missing(self) -> tuple[str, ...] | None:
        return declared_markers(self.options)

    def __repr__(self) -> str:
        return f"<Table {self.source!r}: {len(self)} rows, columns {list(self.keys)}>"

    def __len__(self) -> int:
        return len(self.raw.row_numbers)

    def only(self, keys: tuple[str, ...]) -> Self:
        """The table with these of its source's columns as the inputs."""
        if absent := [key for key in keys if key not in self.raw.by_key]:
            hint = "" if self.raw.is_typed else ", or check --header_row and --delimiter"
            raise RpbError(
                f"{self.source} lacks the columns {listing(absent)}; it has "
                f"{listing(self.raw.names)}: add them{hint}."
            )
        if keys == self.keys:
            return self
        table = dataclasses.replace(self, keys=keys)
        if (known := vars(self).get("columns", {})).keys() >= set(keys):  # Read once is enough.
            vars(table)["columns"] = {key: known[key] for key in keys}
        return table

    def read_with(self, format_version: int | None = None, **options: str | None) -> Self:
        """The table under other options. If nothing changes, its cells are not read again."""
        version = format_version or self.format_version
        changed = dataclasses.replace(self.options, **options)
        if (changed, version) == (self.options, self.format_version):
            return self
        return dataclasses.replace(self, options=changed, format_version=version)

    def place(self, row: int, column: Column) -> str:
        return f"{self.source}, row {self.raw.row_numbers[row]}, column {column.name!r}"

    def check_finite(self, column: Column) -> None:
        rows = np.flatnonzero(np.abs(column.numbers) > FLOAT32_MAX)
        if rows.size:
            raise RpbError(
                f"{self.place(rows[0], column)}: {column.numbers[rows[0]]} is infinite or too "
                "large for float32; correct it, leave the cell empty or list it in --missing."
            )
