"""From a raw table's cells to columns of inputs or labels. Each cell is read for itself."""

import copy
import itertools
import math
import re
from collections.abc import Iterable

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import dates, labels, limits, spelling
from rpb_jax.data.cells import STORED_NUMBER, Cells, as_arrow, as_numpy, matching, tidied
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
    constant,
)

# A word other than true, false and inf, or a date, need not be tried as a number.
_NO_NUMBER = re.compile(r"[a-eghj-su-zA-EGHJ-SU-Z]|[a-zA-Z]+[-_ ]?\d|\d{4}-\d\d-")
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def parse(source: RawTable | Table, keys: Iterable[str], parsing: Parsing | None = None) -> Table:
    """The columns with these keys. Those that are parsed in this way already are not parsed again.

    Args:
      source: The table.
      keys: The `column_key` of each.
      parsing: By default, what the table's own options say.
    """
    raw, keys = source.raw if isinstance(source, Table) else source, list(keys)
    parsing = parsing or Parsing.of(raw.options)
    raw.check_has(keys)
    if isinstance(source, Table) and source.parsing == parsing:
        known, numerals = source.columns, copy.deepcopy(source.numerals)
    else:
        known, numerals = {}, NumeralReader(parsing.decimal, raw.delimiter)
    columns = {key: known.get(key) or _column(raw, key, parsing, numerals) for key in keys}
    numerals.check(raw.source)
    return Table(raw, parsing, columns, numerals)


def _column(raw: RawTable, key: str, parsing: Parsing, numerals: NumeralReader) -> Column:
    cells, knows_types = raw.cells(key), parsing.rules > CellRules.BY_VALUE
    values = cells.values
    if key in parsing.free_text:
        texts, codes = cells.written
        numbers = constant(NO_NUMBER, len(codes))
        tidy = tuple(map(tidied, texts))
        return Column(cells.name, numbers, codes, tidy, cells, parsing, declared_text=True)
    is_coded = raw.is_typed and hasattr(values.type, "index_type")
    is_declared = key in parsing.categorical or (knows_types and key in raw.categorical_keys)
    codes, texts = constant(NO_TEXT, len(values)), ()
    if cells.kind == "duration" and knows_types and not is_coded:
        numbers = np.asarray(values.cast("int64"), float) / _PER_SECOND[values.type.unit]
    elif cells.holds_numbers:
        # By way of its digits, 0.1 in float32 or as a decimal is 0.1.
        is_exact = not is_coded and (cells.kind == "integer" or values.type.bit_width == 64)
        is_exact &= cells.kind != "decimal"
        values = values if is_exact else values.cast("large_string").cast("float64")
        numbers = values.to_numpy().astype(np.float64, copy=False)
    else:
        numbers, codes, texts = _from_texts(cells, parsing, numerals, is_coded or is_declared)
    if marked := spelling.marked_numbers(parsing.missing or ()):
        numbers = np.where(np.isin(numbers, marked), np.nan, numbers)
    return Column(cells.name, numbers, codes, texts, cells, parsing, is_coded or is_declared)


def _from_texts(
    cells: Cells, parsing: Parsing, numerals: NumeralReader, are_codes: bool
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """A column's `numbers`, `codes` and `texts`. Each of its different cells is read once."""
    left: Iterable[tuple[int, str]]
    if cells.are_few:
        texts, which = cells.coded
        numbers, left = np.full(len(texts), np.nan), enumerate(texts)
    else:
        distinct, which = cells.distinct()
        (places,) = np.isnan(numbers := numerals.plain(distinct)).nonzero()
        blocks = (places[rows] for rows in limits.row_blocks(len(places), 64))
        pairs = (
            zip(b.tolist(), cells.texts(distinct.take(as_arrow(b))), strict=True) for b in blocks
        )
        left = itertools.chain.from_iterable(pairs)
    markers = set(spelling.MISSING_INPUTS if parsing.missing is None else parsing.missing)
    codes, words = np.full(len(numbers), -1, np.int32), list[str]()
    knows_times, is_current = parsing.rules > CellRules.BY_VALUE, parsing.rules is CellRules.CURRENT

    def place() -> str:
        row = cells.row_numbers[np.argmax(which == index)]
        return f"row {row}, column {quote(cells.name)}: {quote(text)}"

    for index, cell in left:
        text = tidied(cell)
        if knows_times and text[13:14] == ":":
            text = dates.plain_time(dates.in_utc(text) if is_current else text)
        if not _NO_NUMBER.match(text):
            number = numerals.read(text, None if are_codes else place, decorated=True)
            numbers[index] = dates.seconds(text) if is_current and math.isnan(number) else number
            if not math.isnan(numbers[index]):
                continue
        if text and text.casefold() not in markers:
            codes[index] = len(words)
            words.append(text)
    return (
        constant(NO_NUMBER, len(which)) if np.isnan(numbers).all() else numbers.take(which),
        codes.take(which) if words else constant(NO_TEXT, len(which)),
        tuple(words),
    )


def label_markers(raw: RawTable) -> tuple[str, ...]:
    """What marks a missing label in a table, besides an empty cell."""
    declared = spelling.declared_markers(raw.options)
    if declared is not None:
        return declared
    return () if raw.is_typed else spelling.MISSING_LABELS


def parse_labels(raw: RawTable, key: str, *, may_be_missing: bool = False) -> Coded:
    """A column of labels, predictions, groups or subgroups, with one value for each spelling.

    With `may_be_missing`, a missing value is None and is not refused, and only declared markers
    count as missing.
    """
    cells, options = raw.cells(key), raw.options
    distinct, which = cells.distinct()
    markers, is_text = spelling.declared_markers(options), cells.kind in ("text", "duration")
    is_verbatim = raw.is_typed and is_text
    is_short_cut = not (markers or is_verbatim) and (is_text or cells.kind == "integer")
    if is_short_cut and matching(distinct, r"0|-?[1-9]\d{0,17}").all():  # Millions of identifiers.
        return Coded(tuple(as_numpy(distinct.cast("int64")).tolist()), which)
    markers = (markers or ()) if may_be_missing else label_markers(raw)
    decimal_comma = options.decimal == "," or (not options.decimal and raw.delimiter != ",")
    texts = cells.texts(distinct) if is_verbatim else list(map(tidied, cells.texts(distinct)))
    found: list[Label | None] = []
    for index, text in enumerate(texts):
        if text[:1] == STORED_NUMBER:
            label = labels.label_from_number(text[1:])
        else:
            label = text if is_verbatim else labels.label_from_cell(text, decimal_comma)
        is_missing = not text.strip() or spelling.is_marker(str(label), markers)
        if (is_missing and not may_be_missing) or label in (math.inf, -math.inf):
            raise _no_value(cells, text, which == index, is_missing)
        found.append(None if is_missing else label)
    if len({float if type(x) is int else type(x) for x in found if x is not None}) > 1:
        # Beside words, TRUE and 1.0 are words too.
        words = (text.removeprefix(STORED_NUMBER) for text in texts)
        found = [None if x is None else word for x, word in zip(found, words, strict=True)]
    return Coded(tuple(found), which)


def _no_value(cells: Cells, text: str, is_such: np.ndarray, is_missing: bool) -> RpbError:
    """The refusal of a missing or infinite cell, which the rows that `is_such` marks hold."""
    fix = "fill it in"
    if is_missing and text.strip():
        fix += ", or pass --missing= with the true markers"
    return RpbError(
        f"{cells.place(np.argmax(is_such))}: {quote(text.removeprefix(STORED_NUMBER))} is a "
        f"missing or infinite value, in {is_such.sum():,} of {len(is_such):,} rows: {fix}. "
        f"{labels.LEAVING_OUT}."
    )


def labels_by_value(x: object, y: np.ndarray) -> np.ndarray:
    """Labels without their spelling, which is also how a regression wants them: 1E2 is 100."""
    if y.dtype.kind != "U":
        return y
    distinct, which = np.unique(y, return_inverse=True)
    texts = [spelling.clean_text(text) for text in distinct.tolist()]
    if not isinstance(x, Table) or (column := x.raw.options.label_column) is None:
        return np.array(texts)[which]
    if x.parsing.rules > CellRules.BY_VALUE:  # Refuses a decimal mark in doubt, as among inputs.
        parse(x, [spelling.column_key(column)], x.parsing)

    def by_value(text: str) -> Label:
        number = x.numerals.read(text, None, decorated=False)
        # As digits, a long integer stays exact and a code keeps its leading zeros.
        if not math.isfinite(number) or text.lstrip("+-").isdigit():
            return labels.label_from_text(text)
        return int(number) if number.is_integer() else number

    return labels.label_array(list(map(by_value, texts)))[which]
