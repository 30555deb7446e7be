"""One column of any source, read as inputs or as labels. Each cell is read for itself."""

import contextlib
import dataclasses
import datetime
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rpb_jax.data import dates, labels
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import quote, refusing
from rpb_jax.data.readers.numerals import NumeralReader
from rpb_jax.data.table import MISSING_LABELS, Column, clean_text, is_marker, number_text
from rpb_jax.errors import RpbError, encodable

# Among texts, a cell that its source stores as a number starts with this, which no text file has.
# Its point is Python's and not the user's, so --decimal must not apply to it.
STORED_NUMBER = "\0"

_EXCEL_TEXT = re.compile(r'="(.*)"')
_UNTIDY = r'[^ -~]|^ | $|  |^="'
# One spelling for a time, whichever program wrote it: no T, and no zeros at its end.
_TIME_SPELLINGS = (
    (r"^(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:\.0+|(\.\d*[1-9])0*)?$", r"\1 \2\3"),
    (r"^(\d{4}-\d\d-\d\d) 00:00:00$", r"\1"),
)
_ZONED_TIME = r"^\d{4}-\d\d-\d\d[ T]\d\d:[\d:.]+(Z|[+-]\d\d(:?\d\d)?)$"
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """A column as its source holds it.

    Attributes:
      name: As the source spells it.
      values: An Arrow array; None if the cells are lists or the like.
      is_index: The source says that it labels the rows, as a pandas index does.
      is_categorical: The source says so, beside the Arrow type.
      fault: Why it cannot be used, if it cannot.
    """

    name: str
    values: Any
    is_index: bool = False
    is_categorical: bool = False
    fault: str | None = None


def mixed_cells(values: Iterable[object]) -> pa.Array:
    """Numbers, texts and None side by side, as one array of texts."""
    return pa.array([cell_text(value) or None for value in values], pa.large_string())


def cell_text(value: object) -> str:
    """A Python value as `mixed_cells` holds it; a gap is empty."""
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

    def column(self, numerals: NumeralReader, categorical: bool, format_version: int) -> Column:
        """The cells as inputs."""
        name, values, is_new = self.cells.name, self._values(), format_version > 1
        categorical |= pa.types.is_dictionary(values.type) or (is_new and self.cells.is_categorical)
        if is_new and pa.types.is_duration(values.type):
            seconds = np.asarray(values.cast(pa.int64()), float) / _PER_SECOND[values.type.unit]
            column = Column.of_numbers(name, seconds)
        elif pa.types.is_integer(values.type) or pa.types.is_float64(values.type):
            column = Column.of_numbers(name, np.asarray(values.cast(pa.float64(), safe=False)))
        else:
            texts, which = self._distinct(tidy=True)
            if is_new:
                texts = _with_plain_times(_in_utc(texts) if format_version > 2 else texts)
            describe = None if categorical else self._describer(texts, which)
            numerals_only = [_without_mark(t[1:]) if t[:1] == STORED_NUMBER else t for t in texts]
            numbers = numerals.read(numerals_only, describe, decorated=True)
            if format_version > 2:
                spans = np.flatnonzero(_matching(texts, dates.DURATION.pattern))
                numbers = numbers.copy()
                numbers[spans] = [dates.seconds(texts[index]) for index in spans]
            is_text = np.isnan(numbers) & np.array([text != "" for text in texts])
            codes = np.where(is_text, np.cumsum(is_text) - 1, -1).astype(np.int32)
            words = tuple(texts[i] for i in np.flatnonzero(is_text))
            column = Column(name, numbers[which], codes[which], words)
        return dataclasses.replace(column, declared_categorical=categorical, reader=self)

    def free_text(self) -> Column:
        """The cells as sentences, none of which is a number. A gap is an empty text."""
        texts, which = self._distinct(tidy=True)
        words = tuple(text.removeprefix(STORED_NUMBER) for text in texts)
        numbers = np.full(len(which), np.nan)
        return Column(self.cells.name, numbers, which, words, reader=self, declared_text=True)

    def first(self, n: int) -> "CellReader":
        """The reader of the first n rows."""
        cells = dataclasses.replace(self.cells, values=self._values()[:n])
        return dataclasses.replace(self, cells=cells, row_numbers=self.row_numbers[:n])

    def spelled(self) -> Coded:
        """The cells as they were written; "" for an empty one."""
        texts, which = self._distinct(tidy=not self.is_typed)
        return Coded(tuple(t.removeprefix(STORED_NUMBER) for t in _with_plain_times(texts)), which)

    @property
    def holds_numbers(self) -> bool:
        """Whether the source stores numbers here, which have no spelling of their own."""
        kind = self._value_type()
        return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)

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
        is_number = self.holds_numbers
        is_text = self.is_typed and not (is_number or pa.types.is_boolean(self._value_type()))
        texts, which = self._distinct(tidy=not is_text)
        if missing is None:
            missing = () if self.is_typed or gaps_allowed else MISSING_LABELS
        found: list[labels.Label | None] = []
        for index, text in enumerate(texts):
            if text[:1] == STORED_NUMBER:
                label = labels.label_from_number(text[1:])
            else:
                label = text if is_text else labels.label_from_cell(text, decimal_comma)
            is_gap = not text.strip() or is_marker(str(label), missing)
            if (is_gap and not gaps_allowed) or label in (math.inf, -math.inf):
                fix = "fill it in or remove the row"
                if text.strip():
                    fix += "; if it is a value, pass --missing= with the true marks of gaps, if any"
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
        values = self._values()
        if values.null_count:
            return None
        if not pa.types.is_integer(values.type):
            if self.is_typed:
                return None
            values = values.cast(pa.large_string())
            if not pc.all(pc.match_substring_regex(values, r"^(0|-?[1-9][0-9]{0,17})$")).as_py():
                return None
            values = values.cast(pa.int64())
        distinct = pc.unique(values)
        codes = np.asarray(pc.index_in(values, value_set=distinct))
        return Coded(tuple(distinct.to_pylist()), codes)

    def _values(self) -> Any:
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

    def _value_type(self) -> pa.DataType:
        kind = self._values().type
        return kind.value_type if pa.types.is_dictionary(kind) else kind

    def _distinct(self, *, tidy: bool) -> tuple[list[str], np.ndarray]:
        """The different cells as text, in order of appearance, and which one each row holds."""
        values, kind = self._values(), self._value_type()
        problem = f"{self.source}: column {quote(self.cells.name)} has the type {quote(str(kind))}"
        with refusing((pa.ArrowException,), problem, "convert it or pass --ignore_columns"):
            cells = values.cast(pa.large_string()).fill_null("")
        distinct = pc.unique(cells)
        which = np.asarray(pc.index_in(cells, value_set=distinct))
        texts = distinct.to_pylist()
        if pa.types.is_floating(kind):
            return [cell_text(float(text or "nan")) for text in texts], which
        if pa.types.is_decimal(kind):
            return [text and STORED_NUMBER + text for text in texts], which
        if tidy:
            for index in np.flatnonzero(np.asarray(pc.match_substring_regex(distinct, _UNTIDY))):
                text = clean_text(texts[index])
                texts[index] = excel[1] if (excel := _EXCEL_TEXT.fullmatch(text)) else text
        return texts, which

    def _describer(self, texts: list[str], which: np.ndarray) -> Callable[[int], str]:
        def describe(index: int) -> str:
            row = self.row_numbers[np.argmax(which == index)]
            text = texts[index].removeprefix(STORED_NUMBER)
            return f"row {row}, column {quote(self.cells.name)}: {quote(text)}"

        return describe


def _matching(texts: list[str], pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(pa.array(texts, pa.large_string()), pattern))


def _in_utc(texts: list[str]) -> list[str]:
    """One spelling for an instant, in whichever zone it was written."""
    texts = list(texts)
    for index in np.flatnonzero(_matching(texts, _ZONED_TIME)):
        with contextlib.suppress(ValueError, OverflowError):
            instant = datetime.datetime.fromisoformat(texts[index]).astimezone(datetime.UTC)
            texts[index] = str(instant.replace(tzinfo=None))
    return texts


def _with_plain_times(texts: list[str]) -> list[str]:
    if not any(text[13:14] == ":" for text in texts):
        return texts
    cells = pa.array(texts, pa.large_string())
    for pattern, replacement in _TIME_SPELLINGS:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells.to_pylist()


def _without_mark(numeral: str) -> str:
    """1.25 as 125e-2, which reads the same under every decimal mark."""
    digits, _, exponent = numeral.lower().partition("e")
    whole, _, fraction = digits.partition(".")
    return f"{whole}{fraction}e{int(exponent or 0) - len(fraction)}" if fraction else numeral
