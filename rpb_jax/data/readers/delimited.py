"""Splitting CSV and TSV files, as people save them, into named columns of text."""

import array
import collections
import contextlib
import csv
import itertools
import pathlib
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from rpb_jax.data import limits
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers.arrow_tables import DEFAULT_LABEL_COLUMN, RawTable
from rpb_jax.data.readers.text_lines import read_lines
from rpb_jax.data.table import clean_text, column_key
from rpb_jax.errors import RpbError

# A tie goes to the earlier one: commas also stand inside numbers and texts.
_DELIMITERS = "\t;|,"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_HEAD_LINES = 100
_BATCH_CELLS = 2**20

_Record = tuple[int, list[str]]  # the number of its first line, and its cells


def read(path: pathlib.Path, options: ReadOptions) -> RawTable:
    header_row = _header_row(options.header_row)
    skipped = max((header_row or 0) - 1, 0)
    label = column_key(options.label_column or DEFAULT_LABEL_COLUMN)
    with contextlib.closing(read_lines(path, options.encoding)) as lines:
        rest = itertools.islice(lines, skipped, None)
        head = list(itertools.islice(rest, _HEAD_LINES))
        delimiter = _declared_delimiter(options.delimiter)
        if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
            delimiter, head[0] = delimiter or hint[1], "\n"
        delimiter = delimiter or max(_DELIMITERS, key=lambda d: _fit(_preview(head, d), label))
        if header_row is None:
            skipped = _find_header(_preview(head, delimiter), label) - 1
            head = head[skipped:]
        records = _records(itertools.chain(head, rest), delimiter, skipped, path)
        first = next(records, None)
        if first is None:
            raise RpbError(f"{path} has no rows: copy or save it again, or check --header_row.")
        names = [clean_text(cell) for cell in first[1]]
        if header_row == 0:
            names = [str(number) for number in range(1, len(names) + 1)]
            records = itertools.chain([first], records)
        elif names[0].startswith("# "):  # as numpy.savetxt writes a header
            names[0] = names[0][2:]
        columns, row_numbers = _columns(records, names, path)
    return RawTable(str(path), names, columns, row_numbers, delimiter)


def _header_row(option: str | None) -> int | None:
    if option is not None and not re.fullmatch(r"[0-9]{1,9}", option):
        raise RpbError(f"--header_row must be a line number, or 0 for none, not {option!r}.")
    return None if option is None else int(option)


def _declared_delimiter(option: str | None) -> str | None:
    delimiter = None if option is None else _DELIMITER_NAMES.get(option, option)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise RpbError(f"--delimiter must be one character or 'tab', not {option!r}.")
    return delimiter


def _split(lines: Iterable[str], delimiter: str) -> Iterator[_Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 1
    for cells in reader:
        yield start, cells
        start = reader.line_num + 1


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _preview(head: list[str], delimiter: str) -> list[_Record]:
    """The first records, without blank ones and without empty cells at their ends."""
    records = []
    with contextlib.suppress(csv.Error):
        for number, cells in _split(head, delimiter):
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                records.append((number, cells))
    return records


def _names_label(cells: list[str], label: str) -> bool:
    return len(cells) > 1 and any(column_key(cell.removeprefix("# ")) == label for cell in cells)


def _usual_width(records: list[_Record]) -> tuple[int, int]:
    """The most common number of cells above one, and how many records have it."""
    widths = collections.Counter(len(cells) for _, cells in records if len(cells) > 1)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(1, 0))


def _fit(records: list[_Record], label: str) -> tuple[bool, bool, int]:
    """How well a delimiter explains the top of the file."""
    names_label = any(_names_label(cells, label) for _, cells in records)
    splits_most = 2 * sum(len(cells) > 1 for _, cells in records) > len(records)
    return names_label, splits_most, _usual_width(records)[1]


def _find_header(records: list[_Record], label: str) -> int:
    """The first line that is as wide as the data, preferably one that names the label column."""
    width, _ = _usual_width(records)
    wide = [record for record in records if len(record[1]) >= width]
    naming = [record for record in (*wide, *records) if _names_label(record[1], label)]
    return next((number for number, _ in (*naming, *wide)), 1)


def _records(
    lines: Iterable[str], delimiter: str, skipped: int, path: pathlib.Path
) -> Iterator[_Record]:
    # An open quote swallows the rest of the file without an error, this last line included.
    number, cells = 0, [""]
    try:
        for number, cells in _split(itertools.chain(lines, ["\0"]), delimiter):
            if cells == ["\0"]:
                return
            if cells and cells[-1].endswith("\0"):
                break
            if not _is_blank(cells):
                yield number + skipped, cells
    except csv.Error:
        number += 1
    raise RpbError(
        f"{path}, row {number + skipped}: a quote is never closed or a cell is over "
        f"{csv.field_size_limit():,} characters long; if the file is truncated, copy it again."
    )


def _columns(
    records: Iterator[_Record], names: list[str], path: pathlib.Path
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    width = len(names)
    named_width = max(index for index, name in enumerate(names, 1) if name or index == 1)
    keys = [column_key(name) for name in names]
    row_numbers = array.array("q")

    def rows() -> Iterator[list[str]]:
        for number, cells in records:
            if len(cells) != width:
                if len(cells) < named_width or not _is_blank(cells[width:]):
                    if cells[0].lstrip().startswith("#"):
                        continue
                    raise RpbError(
                        f"{path}, row {number} has {len(cells)} cells where the header has "
                        f"{width}: complete or remove it (is the file truncated?), or check "
                        "--delimiter and --header_row."
                    )
                cells = (cells + [""] * width)[:width]
            # Files that were joined end to end repeat their header.
            if _repeats_header(cells, keys):
                continue
            row_numbers.append(number)
            yield cells

    chunks: list[list[pa.Array]] = [[] for _ in names]
    remaining = rows()
    while batch := list(itertools.islice(remaining, max(1, _BATCH_CELLS // width))):
        limits.check_table_size(len(row_numbers), width, path)
        for column, cells in zip(chunks, zip(*batch, strict=True), strict=True):
            column.append(pa.array([cell or None for cell in cells], pa.string()))
    return [pa.chunked_array(column, pa.string()) for column in chunks], np.array(row_numbers)


def _repeats_header(cells: list[str], keys: list[str]) -> bool:
    same = all(column_key(cell) == key for cell, key in zip(cells, keys, strict=True))
    # Under the header 0, 1, 2 such a row may well be data.
    return same and any(character.isalpha() for key in keys for character in key)
