"""One column of any source, read as inputs or as labels. Each cell is read for itself.

Columns are Arrow arrays. Arrow is imported where it is used, so that arrays do not wait for it.
"""

import dataclasses
import enum
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from rpb_jax.base.errors import RpbError, encodable
from rpb_jax.data import dates, labels, spelling
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import first_line, quote
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.spelling import NumeralReader, clean_text, code_text, is_marker, number_text

# Among texts, a cell that its source stores as a number starts with this, which no text file has.
# Its point is Python's and not the user's, so --decimal must not apply to it.
STORED_NUMBER = "\0"

_EXCEL_TEXT = re.compile(r'="(.*)"')
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# Categories are asked for their spelling again. Millions of different cells are not worth keeping.
_MOST_TEXTS_KEPT = 1000
# Each of Arrow's kernels takes as long to start as Python needs for so many cells.
_FEW_ROWS = 64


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


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """A column as its source holds it.

    Attributes:
      name: As the source spells it.
      values: An Arrow array; None if the cells are lists or the like.
      is_index: The source says that it labels the rows, as a pandas index does.
      is_categorical: The source says so, beside the Arrow type.
      fault: Why it cannot be used, if it cannot.
      header: The name with its stray spaces, if a file's reader has tidied that.
    """

    name: str
    values: Any
    is_index: bool = False
    is_categorical: bool = False
    fault: str | None = None
    header: str | None = None


def text_array(texts: list[str]) -> Any:
    """An Arrow array of texts, in which the empty ones are gaps."""
    import pyarrow as pa

    # From buffers, since `pa.array` imports pandas, which takes longer than reading most files.
    content = (joined := "".join(texts)).encode()
    pieces = texts if len(content) == len(joined) else map(str.encode, texts)
    lengths = np.fromiter(map(len, pieces), np.int32, len(texts))
    is_large = len(content) >= 2**31
    offsets = np.zeros(len(texts) + 1, np.int64 if is_large else np.int32)
    np.cumsum(lengths, dtype=offsets.dtype, out=offsets[1:])
    buffers = map(pa.py_buffer, (np.packbits(lengths > 0, bitorder="little"), offsets, content))
    return pa.Array.from_buffers(
        pa.large_string() if is_large else pa.string(), len(texts), list(buffers)
    )


def cell_text(value: object) -> str:
    """A Python value as a cell among texts; a gap is empty."""
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else STORED_NUMBER + number_text(float(str(value)))
    return "" if value is None else encodable(str(value))


@dataclasses.dataclass(frozen=True, eq=False)
class CellReader:
    """Reads a column, each of its different cells once.

    Attributes:
      cells: The column.
      source: The file's name, for messages.
      row_numbers: The rows as the user counts them, for messages.
      is_typed: The source has types and a gap of its own, so its texts mean what they say.
    """

    cells: Cells
    source: str
    row_numbers: np.ndarray
    is_typed: bool
    _kept: list[Coded] = dataclasses.field(default_factory=list, init=False)

    def column(
        self, numerals: NumeralReader, categorical: bool, options: ReadOptions, rules: CellRules
    ) -> "Column":
        """The cells as inputs, with gaps in place of their markers."""
        values, missing = self._values, spelling.declared_markers(options)
        markers = spelling.MISSING_INPUTS if missing is None else missing
        is_coded = hasattr(values.type, "index_type")
        knows_types = rules > CellRules.BY_VALUE
        categorical |= is_coded or (knows_types and self.cells.is_categorical)
        words: list[str] = []
        if self._kind == "duration" and knows_types and not is_coded:
            numbers = np.asarray(values.cast("int64"), float) / _PER_SECOND[values.type.unit]
            codes = np.full(len(numbers), -1, np.int32)
        elif self._kind in ("integer", "float64") and not is_coded:
            numbers = values.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
            codes = np.full(len(numbers), -1, np.int32)
        else:
            texts, which = self._distinct(tidy=True)
            if knows_types:
                texts = _with_plain_times(texts, in_utc=rules is CellRules.CURRENT)
            describe = None if categorical else self._describer(texts, which)
            numerals_only = [_without_mark(t[1:]) if t[:1] == STORED_NUMBER else t for t in texts]
            found = numerals.read(numerals_only, describe, decorated=True)
            places = [-1] * len(texts)
            for index, text in enumerate(texts):
                if rules is CellRules.CURRENT and math.isnan(found[index]):
                    found[index] = dates.seconds(text)
                if text and math.isnan(found[index]):
                    places[index] = -1 if text.casefold() in markers else len(words)
                    words.append(text)
            numbers, codes = np.array(found).take(which), np.array(places, np.int32).take(which)
        if missing and (marked := spelling.marked_numbers(missing)):
            numbers = np.where(np.isin(numbers, marked), np.nan, numbers)
        name, order = self.cells.name, options.date_order
        return Column(name, numbers, codes, tuple(words), categorical, self, missing, order)

    def free_text(self) -> "Column":
        """The cells as sentences, none of which is a number. A gap is an empty text."""
        texts, which = self._distinct(tidy=True)
        words = tuple(text.removeprefix(STORED_NUMBER) for text in texts)
        numbers = np.full(len(which), np.nan)
        return Column(self.cells.name, numbers, which, words, reader=self, declared_text=True)

    def first(self, n: int) -> "CellReader":
        """The reader of the first n rows."""
        cells = dataclasses.replace(self.cells, values=self._values[:n])
        return dataclasses.replace(self, cells=cells, row_numbers=self.row_numbers[:n])

    def spelled(self) -> Coded:
        """The cells as they were written; "" for an empty one."""
        texts, which = self._distinct(tidy=not self.is_typed)
        return Coded(tuple(t.removeprefix(STORED_NUMBER) for t in _with_plain_times(texts)), which)

    def written(self) -> Coded:
        """The cells exactly as the source holds them, with any stray spaces."""
        texts, which = self._distinct(tidy=False)
        return Coded(tuple(text.removeprefix(STORED_NUMBER) for text in texts), which)

    @property
    def holds_numbers(self) -> bool:
        """Whether the source stores numbers here, which have no spelling of their own."""
        return self._kind in ("integer", "float64", "floating", "decimal")

    def labels(
        self, missing: Sequence[str] | None, *, decimal_comma: bool, gaps_allowed: bool = False
    ) -> Coded:
        """The cells as labels, one for each different spelling.

        Args:
          missing: The declared markers of gaps.
          decimal_comma: 0,5 is the number 0.5.
          gaps_allowed: A gap is None, and not refused. Only declared markers are gaps then.
        """
        if not missing and (whole := self._whole_numbers()):
            return whole
        is_text = self.is_typed and self._kind in ("text", "duration")
        texts, which = self._distinct(tidy=not is_text)
        if missing is None:
            missing = () if self.is_typed or gaps_allowed else spelling.MISSING_LABELS
        found: list[labels.Label | None] = []
        for index, text in enumerate(texts):
            if text[:1] == STORED_NUMBER:
                label = labels.label_from_number(text[1:])
            else:
                label = text if is_text else labels.label_from_cell(text, decimal_comma)
            is_gap = not text.strip() or is_marker(str(label), missing)
            if (is_gap and not gaps_allowed) or label in (math.inf, -math.inf):
                fix = f"fill it in. {labels.LEAVING_OUT}"
                if np.argmax(which == index) == len(which) - 1:
                    fix = f"delete this last row if it holds totals or averages, or else {fix}"
                if text.strip():
                    fix += ". If it is a value, pass --missing= with the true marks of gaps, if any"
                place = self._describer(texts, which)(index)
                raise RpbError(f"{self.source}, {place} is a missing or infinite value: {fix}.")
            found.append(None if is_gap else label)
        kinds = {float if type(x) is int else type(x) for x in found if x is not None}
        if len(kinds) > 1:  # Beside words, TRUE and 1.0 are words too.
            spelled = (text.removeprefix(STORED_NUMBER) for text in texts)
            found = [None if x is None else text for x, text in zip(found, spelled, strict=True)]
        return Coded(tuple(found), which)

    def _whole_numbers(self) -> Coded | None:
        """A short cut for columns of plain integers, which may be millions of identifiers."""
        import pyarrow as pa
        import pyarrow.compute as pc

        values = self._values
        if values.null_count:
            return None
        if not pa.types.is_integer(values.type):
            if self.is_typed:
                return None
            for part in (values[:100], values):
                if not pc.all(pc.match_substring_regex(part, r"^(0|-?[1-9][0-9]{0,17})$")).as_py():
                    return None
            values = values.cast(pa.int64())
        return _coded(values)

    @functools.cached_property
    def _values(self) -> Any:
        """The Arrow array, unless the column is one to refuse."""
        import pyarrow as pa

        values = self.cells.values
        if fault := self.cells.fault:
            raise RpbError(f"{self.source}: column {quote(self.cells.name)} {fault}.")
        if values is None or pa.types.is_nested(values.type):
            kind = "list or record" if values is None else quote(str(values.type))
            raise RpbError(
                f"{self.source}: column {quote(self.cells.name)} has the type {kind}: give one "
                "value a cell, or pass --ignore_columns."
            )
        return values

    @functools.cached_property
    def _kind(self) -> str:
        """What the source stores, as codes or not. Whatever is of no other kind is "text"."""
        import pyarrow as pa

        stored = self._values.type
        stored = stored.value_type if pa.types.is_dictionary(stored) else stored
        for kind in ("integer", "float64", "floating", "decimal", "boolean", "duration"):
            if getattr(pa.types, f"is_{kind}")(stored):
                return kind
        return "text"

    def _distinct(self, *, tidy: bool) -> tuple[list[str], np.ndarray]:
        """The different cells as text, in order of appearance, and which one each row holds."""
        texts, which = coded = self._kept[0] if self._kept else self._as_texts()
        self._kept[:] = [coded] if len(texts) <= _MOST_TEXTS_KEPT else []
        if self._kind in ("float64", "floating"):
            return [cell_text(float(text or "nan")) for text in texts], which
        if self._kind == "decimal":
            return [text and STORED_NUMBER + text for text in texts], which
        if not tidy:
            return list(texts), which
        tidied = map(clean_text, texts)
        return [m[1] if (m := _EXCEL_TEXT.fullmatch(text)) else text for text in tidied], which

    def _as_texts(self) -> Coded:
        import pyarrow as pa

        values = self._values
        stored = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
        is_text = pa.types.is_string(stored) or pa.types.is_large_string(stored)
        if is_text and len(values) <= _FEW_ROWS:
            return labels.coded([text or "" for text in values.to_pylist()])
        try:
            texts = values.cast(pa.large_string())
        except pa.ArrowException as error:
            raise RpbError(
                f"{self.source}: column {quote(self.cells.name)} has the type {quote(str(stored))} "
                f"({first_line(error)}): convert it or pass --ignore_columns."
            ) from error
        if texts.null_count:
            empty = pa.Array.from_buffers(texts.type, 1, [None, *[pa.py_buffer(bytes(16))] * 2])
            texts = texts.fill_null(empty[0])
        return _coded(texts)

    def _describer(self, texts: list[str], which: np.ndarray) -> Callable[[int], str]:
        def describe(index: int) -> str:
            row = self.row_numbers[np.argmax(which == index)]
            text = texts[index].removeprefix(STORED_NUMBER)
            return f"row {row}, column {quote(self.cells.name)}: {quote(text)}"

        return describe


def _coded(values: Any) -> Coded:
    """An Arrow column without gaps as its different values, in order of appearance."""
    encoded = values.dictionary_encode()
    chunks = [chunk for chunk in getattr(encoded, "chunks", [encoded]) if len(chunk)]
    # From buffers, since `to_numpy` imports pandas. The last chunk knows all values.
    codes = [np.frombuffer(c.buffers()[1], np.int32, len(c), 4 * c.offset) for c in chunks]
    return Coded(tuple(chunks[-1].dictionary.to_pylist()), np.concatenate(codes))


def _with_plain_times(texts: list[str], *, in_utc: bool = False) -> list[str]:
    return [
        dates.plain_time(dates.in_utc(text) if in_utc else text) if text[13:14] == ":" else text
        for text in texts
    ]


def _without_mark(numeral: str) -> str:
    """1.25 as 125e-2, which reads the same under every decimal mark."""
    digits, _, exponent = numeral.lower().partition("e")
    whole, _, fraction = digits.partition(".")
    return f"{whole}{fraction}e{int(exponent or 0) - len(fraction)}" if fraction else numeral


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
    reader: CellReader | None = None
    missing: tuple[str, ...] | None = None
    date_order: str | None = None
    declared_text: bool = False
    features: np.ndarray | None = None

    @classmethod
    def of_numbers(cls, name: str, numbers: np.ndarray) -> Self:
        return cls(name, numbers, np.full(len(numbers), -1, np.int32), ())

    @property
    def markers(self) -> tuple[str, ...]:
        return spelling.MISSING_INPUTS if self.missing is None else self.missing

    @property
    def is_typed(self) -> bool:
        """Whether the source has a gap of its own, so that a text such as NA is meant as one."""
        return self.reader is None or self.reader.is_typed

    @property
    def holds_numbers(self) -> bool:
        """Whether the source stores numbers here, which have no spelling of their own."""
        return self.reader is None or self.reader.holds_numbers

    @functools.cached_property
    def identities(self) -> np.ndarray:
        """A number for each cell, equal only where the cells are. Those of texts are far out."""
        # Cells that differed in stray spaces alone have one text under several codes.
        used, which = np.unique(self.codes, return_inverse=True)
        texts = labels.coded([self.texts[code] if code >= 0 else None for code in used.tolist()])
        of_texts = (texts.codes[which] + 1) * 2.0**200
        return np.where(self.codes >= 0, of_texts, np.nan_to_num(self.numbers, nan=np.inf))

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

    def spellings(self, rows: np.ndarray | None = None) -> tuple[list[str | None], np.ndarray]:
        """As `values`, but as written: 007 is not 7, and only declared markers are gaps."""
        assert self.reader is not None
        texts, which = self.reader.spelled()
        if rows is not None:
            distinct, which = np.unique(which[rows], return_inverse=True)
            texts = tuple(texts[code] for code in distinct.tolist())
        markers = ("", *(self.missing or ()))
        return [None if is_marker(text, markers) else code_text(text) for text in texts], which

    def values(self, rows: np.ndarray | slice) -> tuple[list[str | None], np.ndarray]:
        """The distinct cells of `rows` as text (None for a gap), and which one each row holds."""
        codes, numbers = self.codes[rows], self.numbers[rows]
        distinct_codes, by_code = np.unique(codes, return_inverse=True)
        distinct_numbers, by_number = np.unique(numbers, return_inverse=True)
        values = [self.texts[code] if code >= 0 else None for code in distinct_codes]
        values += [None if np.isnan(x) else number_text(x) for x in distinct_numbers.tolist()]
        return values, np.where(codes >= 0, by_code, len(distinct_codes) + by_number)
