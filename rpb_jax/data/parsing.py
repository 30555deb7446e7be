"""From a raw table's cells to columns of inputs or labels. Each cell is read for itself."""

import copy
import math
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import dates, labels, limits, spelling
from rpb_jax.data.cells import STORED_NUMBER, Cells, as_arrow, as_numpy, match_fully, tidy_cell
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import quote
from rpb_jax.data.numerals import NumeralReader
from rpb_jax.data.table import (
    NO_NUMBER,
    NO_TEXT,
    CellRules,
    Column,
    Parsing,
    RawTable,
    Table,
    repeat_without_memory,
)

if TYPE_CHECKING:
    import pyarrow as pa

# A text that starts so need not be tried as a number.
_START_OF_NO_NUMBER = re.compile(
    r"[a-eghj-su-zA-EGHJ-SU-Z]"  # any letter but the first of false, inf and true
    r"|[a-zA-Z]+[-_ ]?\d"  # a code, such as T-34
    r"|\d{4}-\d\d-"  # a date
)
# A whole number without leading zeros that fits into int64.
_PLAIN_INTEGER = r"0|-?[1-9]\d{0,17}"
_UNITS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# Texts become Python's objects in blocks, in which each counts as this many values.
_VALUES_PER_TEXT = 64


class _ParsedCells(NamedTuple):
    """The fields of a `Column` that hold its cells."""

    numbers: np.ndarray
    codes: np.ndarray
    texts: tuple[str, ...]


def parse_columns(
    source: RawTable | Table, keys: Iterable[str], parsing: Parsing | None = None
) -> Table:
    """Parses some columns of a table. Those that are parsed in this way already are used again.

    Args:
      source: The table.
      keys: The `make_column_key` of each column.
      parsing: By default, what the table's own options say.
    """
    raw = source.raw if isinstance(source, Table) else source
    keys = list(keys)
    parsing = parsing or Parsing.from_options(raw.options)
    raw.check_has_columns(keys)
    if isinstance(source, Table) and source.parsing == parsing:
        already_parsed = source.columns
        numerals = copy.deepcopy(source.numerals)
    else:
        already_parsed = {}
        numerals = NumeralReader(parsing.decimal, raw.delimiter)

    columns = {}
    for key in keys:
        if key in already_parsed:
            columns[key] = already_parsed[key]
        else:
            columns[key] = _parse_column(raw, key, parsing, numerals)
    numerals.check_decimal_marks(raw.source)
    return Table(raw, parsing, columns, numerals)


def _parse_column(raw: RawTable, key: str, parsing: Parsing, numerals: NumeralReader) -> Column:
    """Parses a column as free text, durations, stored numbers, or texts that may spell numbers."""
    cells = raw.get_cells(key)
    if key in parsing.free_text:
        return _parse_free_text(cells, parsing)

    knows_types = parsing.rules > CellRules.BY_VALUE
    has_own_codes = raw.is_typed and hasattr(cells.values.type, "index_type")
    is_categorical = (
        has_own_codes or key in parsing.categorical or (knows_types and key in raw.categorical_keys)
    )
    codes = repeat_without_memory(NO_TEXT, len(cells.values))
    texts: tuple[str, ...] = ()
    if cells.kind == "duration" and knows_types and not has_own_codes:
        ticks = np.asarray(cells.values.cast("int64"), float)
        numbers = ticks / _UNITS_PER_SECOND[cells.values.type.unit]
    elif cells.holds_numbers:
        numbers = _convert_stored_numbers(cells, has_own_codes)
    else:
        numbers, codes, texts = _parse_texts(cells, parsing, numerals, is_categorical)

    missing_numbers = spelling.parse_marker_numbers(parsing.missing or ())
    if missing_numbers:
        numbers = np.where(np.isin(numbers, missing_numbers), np.nan, numbers)
    return Column(cells.name, numbers, codes, texts, cells, parsing, is_categorical)


def _parse_free_text(cells: Cells, parsing: Parsing) -> Column:
    """Takes every cell as a text, even one that spells a number or a missing value."""
    written, codes = cells.written_texts
    numbers = repeat_without_memory(NO_NUMBER, len(codes))
    texts = tuple(map(tidy_cell, written))
    return Column(cells.name, numbers, codes, texts, cells, parsing, declared_text=True)


def _convert_stored_numbers(cells: Cells, has_own_codes: bool) -> np.ndarray:
    """Converts a column that its source stores as numbers to float64, with NaN for nulls."""
    values = cells.values
    if has_own_codes or cells.kind == "decimal":
        is_direct = False
    else:
        is_direct = cells.kind == "integer" or values.type.bit_width == 64
    if not is_direct:
        # By way of its digits, 0.1 in float32 or as a decimal is 0.1.
        values = values.cast("large_string").cast("float64")
    return values.to_numpy().astype(np.float64, copy=False)


def _parse_texts(
    cells: Cells, parsing: Parsing, numerals: NumeralReader, is_categorical: bool
) -> _ParsedCells:
    """Reads each of a column's different texts once: as a number, a missing value or a word.

    The numerals of a categorical column are codes, so they raise no doubt about the decimal mark.
    """
    # Here `numbers` and `codes` have an entry for each different cell, and `which` for each row.
    unread: Iterable[tuple[int, str]]
    if cells.are_few:
        texts, which = cells.marked_texts
        numbers = np.full(len(texts), np.nan)
        unread = enumerate(texts)
    else:
        distinct, which = cells.find_distinct()
        numbers = numerals.read_plain(distinct)
        unread = _enumerate_texts(cells, distinct, np.flatnonzero(np.isnan(numbers)))
    codes = np.full(len(numbers), NO_TEXT, np.int32)
    words: list[str] = []

    markers = set(parsing.missing_markers)
    knows_timestamps = parsing.rules > CellRules.BY_VALUE
    has_current_rules = parsing.rules is CellRules.CURRENT

    def describe_current_cell() -> str:
        """Says where the loop's cell first stands. That takes a search, so only on demand."""
        row = cells.row_numbers[np.argmax(which == index)]
        return f"row {row}, column {quote(cells.name)}: {quote(text)}"

    place = None if is_categorical else describe_current_cell
    for index, cell in unread:
        text = tidy_cell(cell)
        may_be_timestamp = text[13:14] == ":"  # As in 2024-12-31 23:59.
        if may_be_timestamp and knows_timestamps:
            if has_current_rules:
                text = dates.convert_to_utc(text)
            text = dates.normalize_timestamp(text)

        if not _START_OF_NO_NUMBER.match(text):
            number = numerals.read(text, place, decorated=True)
            if math.isnan(number) and has_current_rules:
                number = dates.parse_duration(text)
            if not math.isnan(number):
                numbers[index] = number
                continue
        if text and text.casefold() not in markers:
            codes[index] = len(words)
            words.append(text)

    n_rows = len(which)
    has_numbers = not np.isnan(numbers).all()
    return _ParsedCells(
        numbers=numbers.take(which) if has_numbers else repeat_without_memory(NO_NUMBER, n_rows),
        codes=codes.take(which) if words else repeat_without_memory(NO_TEXT, n_rows),
        texts=tuple(words),
    )


def _enumerate_texts(
    cells: Cells, distinct: "pa.Array", positions: np.ndarray
) -> Iterator[tuple[int, str]]:
    """Yields these positions in `distinct` with their texts, converting a block at a time."""
    for block in limits.make_row_blocks(len(positions), _VALUES_PER_TEXT):
        texts = cells.convert_to_texts(distinct.take(as_arrow(positions[block])))
        yield from zip(positions[block].tolist(), texts, strict=True)


def get_label_markers(raw: RawTable) -> tuple[str, ...]:
    """Returns the texts that mark a missing label in a table, besides an empty cell."""
    declared = spelling.parse_missing_markers(raw.options)
    if declared is not None:
        return declared
    return () if raw.is_typed else spelling.MISSING_LABELS


def parse_labels(raw: RawTable, key: str, *, may_be_missing: bool = False) -> Coded:
    """Parses a column of labels, predictions, groups or subgroups: a value for each spelling.

    The values are all numbers, all truth values or all texts. An infinite one is refused, and so
    is a missing one. With `may_be_missing` that is None instead, and only an empty cell and the
    markers of --missing count as missing.
    """
    cells = raw.get_cells(key)
    options = raw.options
    distinct, which = cells.find_distinct()
    declared_markers = spelling.parse_missing_markers(options) or ()
    holds_texts = cells.kind in ("text", "duration")
    is_verbatim = raw.is_typed and holds_texts  # Such a source's text "1" is no number.

    # Arrow converts plain integers at once, which matters for millions of identifiers.
    may_be_integers = cells.kind == "integer" or (holds_texts and not is_verbatim)
    if may_be_integers and not declared_markers and match_fully(distinct, _PLAIN_INTEGER).all():
        return Coded(tuple(as_numpy(distinct.cast("int64")).tolist()), which)

    markers = declared_markers if may_be_missing else get_label_markers(raw)
    has_decimal_comma = options.decimal == "," if options.decimal else raw.delimiter != ","
    texts = cells.convert_to_texts(distinct)
    if not is_verbatim:
        texts = list(map(tidy_cell, texts))
    values: list[Label | None] = []
    for index, text in enumerate(texts):
        if text[:1] == STORED_NUMBER:
            label = labels.parse_label_number(text[1:])
        elif is_verbatim:
            label = text
        else:
            label = labels.parse_label_cell(text, has_decimal_comma)
        is_missing = not text.strip() or spelling.is_marker(str(label), markers)
        if (is_missing and not may_be_missing) or label in (math.inf, -math.inf):
            raise _make_no_label_error(cells, text, which == index, is_missing)
        values.append(None if is_missing else label)

    if _are_of_mixed_kinds(values):
        # Beside words, TRUE and 1.0 are words too.
        words = [text.removeprefix(STORED_NUMBER) for text in texts]
        values = [None if old is None else word for old, word in zip(values, words, strict=True)]
    return Coded(tuple(values), which)


def _are_of_mixed_kinds(values: list[Label | None]) -> bool:
    """Whether there is more than one of these among the labels: numbers, truth values and texts."""
    types = {type(value) for value in values if value is not None}
    kinds = {float if each is int else each for each in types}
    return len(kinds) > 1


def _make_no_label_error(
    cells: Cells, text: str, has_text: np.ndarray, is_missing: bool
) -> RpbError:
    """Makes the refusal of a missing or infinite label, whose rows `has_text` marks."""
    fix = "fill it in"
    if is_missing and text.strip():
        fix += ", or pass --missing= with the true markers"
    return RpbError(
        f"{cells.describe_place(np.argmax(has_text))}: {quote(text.removeprefix(STORED_NUMBER))} "
        f"is a missing or infinite value, in {has_text.sum():,} of {len(has_text):,} rows: {fix}. "
        f"{labels.LEAVING_OUT}."
    )


def read_labels_by_value(x: object, y: np.ndarray) -> np.ndarray:
    """Rids labels that are texts of their spelling, as a regression wants them: 1E2 becomes 100.

    Args:
      x: The inputs. If they are a table with a label column, the labels are read as its numerals
        are. Otherwise they only lose stray spaces.
      y: The labels. Those that are no texts are returned as they are.
    """
    if y.dtype.kind != "U":
        return y
    distinct, which = np.unique(y, return_inverse=True)
    texts = [spelling.clean_text(text) for text in distinct.tolist()]
    if not isinstance(x, Table) or x.raw.options.label_column is None:
        return np.array(texts)[which]
    if x.parsing.rules > CellRules.BY_VALUE:  # Refuses a decimal mark in doubt, as among inputs.
        parse_columns(x, [spelling.make_column_key(x.raw.options.label_column)], x.parsing)
    values = [_read_label_by_value(text, x.numerals) for text in texts]
    return labels.make_label_array(values)[which]


def _read_label_by_value(text: str, numerals: NumeralReader) -> Label:
    """Reads a label as the number it spells, an int if whole; or else by `parse_label_text`."""
    number = numerals.read(text, place=None, decorated=False)
    # As digits, a long integer stays exact and a code keeps its leading zeros.
    if not math.isfinite(number) or text.lstrip("+-").isdigit():
        return labels.parse_label_text(text)
    return int(number) if number.is_integer() else number
