"""From Arrow columns, whatever they were read from, to a table of inputs and its labels."""

import csv
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rpb_jax.data import labels, limits
from rpb_jax.data.messages import listing, quote, refusing, warn
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers.numerals import NumeralReader
from rpb_jax.data.table import MISSING_LABELS, Column, Table, clean_text, column_key, number_text
from rpb_jax.errors import RpbError

DEFAULT_LABEL_COLUMN = "label"

# Row numbers that pandas and R save. In a file sorted by label they would give the label away.
_UNNAMED = re.compile(r"|unnamed: \d+|index level \d+")
_EXCEL_TEXT = re.compile(r'="(.*)"')


@dataclasses.dataclass(frozen=True)
class RawTable:
    source: str
    names: list[str]
    columns: list[pa.Array | pa.ChunkedArray]
    row_numbers: np.ndarray
    delimiter: str | None = None


def names_in(option: str | None) -> list[str]:
    """The items of a comma-separated option, in which quotes protect a comma."""
    return next(csv.reader([clean_text(option or "")], skipinitialspace=True))


def from_memory(x: Any, where: str) -> Table:
    """A pandas frame, a pyarrow table or a dict of columns."""
    if isinstance(x, pa.Table | pa.RecordBatch):
        names, columns = x.column_names, list(x.columns)
    else:
        names = [str(name) for name in (x.keys() if isinstance(x, Mapping) else x.columns)]
        columns = [_as_arrow(values, f"{where}[{quote(name)}]") for name, values in x.items()]
    lengths = sorted({len(column) for column in columns})
    if len(lengths) > 1:
        raise RpbError(f"{where} has columns of the lengths {listing(lengths)}: make them equal.")
    raw = RawTable(where, names, columns, np.arange(max(lengths, default=0)))
    return interpret(raw, ReadOptions(), labelled=False, in_memory=True)[0]


def _as_arrow(values: Any, where: str) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise RpbError(f"{where} is a single value: give a list for each column.")
    with refusing((pa.ArrowException, TypeError), f"{where} is no column", "give one value a row"):
        if not isinstance(values, list | tuple | np.ndarray) and not hasattr(values, "iloc"):
            values = np.asarray(values)
        try:
            return pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            if not all(value is None or np.ndim(value) == 0 for value in values):
                raise
            # Numbers and texts side by side: each cell is read for itself.
            return pa.array([None if value is None else str(value) for value in values])


def interpret(
    raw: RawTable, options: ReadOptions, *, labelled: bool, in_memory: bool = False
) -> tuple[Table, np.ndarray | None]:
    """The inputs and, if `labelled`, the labels. Otherwise options may name absent columns."""
    if len(raw.row_numbers) == 0:
        raise RpbError(f"{raw.source} has no rows of data: give at least one example.")
    limits.check_table_size(len(raw.row_numbers), len(raw.names), raw.source)
    keys = [column_key(name) for name in raw.names]

    def chosen(names: list[str], flag: str) -> set[str]:
        absent = [name for name in names if column_key(name) not in keys]
        if absent and labelled:
            raise RpbError(
                f"{raw.source} has no column {quote(absent[0])}: set --{flag} to one of "
                f"{listing(raw.names, 12)}, or check --header_row and --delimiter."
            )
        return {column_key(name) for name in names}

    label = options.label_column or (DEFAULT_LABEL_COLUMN if labelled else None)
    label_keys = chosen([label] if label else [], "label_column")
    ignored = chosen(names_in(options.ignore_columns), "ignore_columns") - label_keys
    categorical = chosen(names_in(options.categorical_columns), "categorical_columns")
    reader = _CellReader(raw, options)
    columns, y, seen = {}, None, set()
    for index, key in sorted(enumerate(keys), key=lambda item: item[1]):
        name, values = raw.names[index], raw.columns[index]
        if key in ignored:
            continue
        if _UNNAMED.fullmatch(key) and key not in label_keys:
            if (labelled or in_memory) and values.null_count < len(values):
                warn(f"{raw.source}: column {index + 1} has no name and is left out.")
            continue
        if key in seen:
            raise RpbError(f"{raw.source} has two columns named {quote(name)}: rename one.")
        seen.add(key)
        if key in label_keys:
            y = reader.labels(name, values) if labelled else None
        elif labelled or in_memory or not pa.types.is_nested(values.type):
            columns[key] = reader.column(name, values, key in categorical)
    reader.numerals.check(raw.source)
    if not columns:
        raise RpbError(f"{raw.source} has no column of inputs: add one, or check --delimiter.")
    return Table(raw.source, columns, raw.row_numbers, reader.missing), y


class _CellReader:
    """Reads each distinct cell of a column once, and for itself."""

    def __init__(self, raw: RawTable, options: ReadOptions) -> None:
        self.raw = raw
        self.numerals = NumeralReader(options.decimal, raw.delimiter)
        self.missing: tuple[str, ...] | None = None
        if options.missing is not None:
            self.missing = tuple(sorted({m.strip().casefold() for m in names_in(options.missing)}))

    def column(self, name: str, values: pa.Array, categorical: bool) -> Column:
        categorical = categorical or pa.types.is_dictionary(values.type)
        if pa.types.is_integer(values.type) or pa.types.is_float64(values.type):
            numbers = np.asarray(values.cast(pa.float64(), safe=False))
            return Column(name, numbers, np.full(len(numbers), -1, np.int32), (), categorical)
        texts, which = self._distinct(name, values)
        describe = None if categorical else self._describer(name, texts, which)
        numbers = self.numerals.read(texts, describe, decorated=True)
        is_text = np.isnan(numbers) & np.array([text != "" for text in texts])
        codes = np.where(is_text, np.cumsum(is_text) - 1, -1).astype(np.int32)
        words = tuple(texts[i] for i in np.flatnonzero(is_text))
        return Column(name, numbers[which], codes[which], words, categorical)

    def labels(self, name: str, values: pa.Array) -> np.ndarray:
        texts, which = self._distinct(name, values)
        describe = self._describer(name, texts, which)
        numbers = self.numerals.read(texts, describe, decorated=False).tolist()
        markers = ("", *(MISSING_LABELS if self.missing is None else self.missing))
        distinct: list[labels.Label] = []
        spellings: dict[float, str] = {}
        for index, (text, number) in enumerate(zip(texts, numbers, strict=True)):
            value = text.casefold() if math.isnan(number) else number_text(number)
            if value in markers or math.isinf(number):
                raise RpbError(
                    f"{self.raw.source}, {describe(index)} is a missing or infinite label: fill it "
                    "in or remove the row; if it is a class, list the marks of gaps in --missing."
                )
            # As digits, a long integer stays exact and a code keeps its leading zeros.
            if math.isnan(number) or text.lstrip("+-").isdigit():
                distinct.append(labels.label_from_text(text))
            elif number.is_integer():
                distinct.append(int(number))
            else:
                distinct.append(number)
                if (other := spellings.setdefault(number, text)) != text:
                    warn(f"The labels {listing([other, text])} are equal numbers, and one class.")
        return labels.label_array(distinct)[which]

    def _distinct(self, name: str, values: pa.Array) -> tuple[list[str], np.ndarray]:
        """The different cells as text, in order of appearance, and which one each row holds."""
        problem = f"{self.raw.source}: column {quote(name)} has the type {quote(str(values.type))}"
        with refusing((pa.ArrowException,), problem, "flatten it or pass --ignore_columns"):
            cells = values.cast(pa.large_string()).fill_null("")
        distinct = pc.unique(cells)
        texts = [clean_text(text) for text in distinct.to_pylist()]
        texts = [excel[1] if (excel := _EXCEL_TEXT.fullmatch(text)) else text for text in texts]
        kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
        if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            # These points are Arrow's, not the user's: --decimal must not apply to them.
            texts = [_without_mark(text) for text in texts]
        return texts, np.asarray(pc.index_in(cells, value_set=distinct))

    def _describer(self, name: str, texts: list[str], which: np.ndarray) -> Callable[[int], str]:
        def describe(index: int) -> str:
            row = self.raw.row_numbers[np.argmax(which == index)]
            return f"row {row}, column {quote(name)}: {quote(texts[index])}"

        return describe


def _without_mark(numeral: str) -> str:
    """1.25 as 125e-2."""
    digits, _, exponent = numeral.lower().partition("e")
    whole, _, fraction = digits.partition(".")
    if not fraction:
        return "" if numeral == "nan" else numeral
    return f"{whole}{fraction}e{int(exponent or 0) - len(fraction)}"
