"""CSV and TSV files as people save them: their top shows the delimiter and the header."""

import collections
import io
import itertools
import pathlib
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Notes
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import records
from rpb_jax.data.readers.records import Record
from rpb_jax.data.readers.splitting import Body, Layout
from rpb_jax.data.table import SKIPPED, KeptColumns, RawTable, Visit

# A tie goes to the earlier one: commas also stand inside numbers and texts.
DELIMITERS = "\t;|,"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_HEAD_BYTES = 2**20

# Gives a text's lines from the first on, as often as it is called.
_Lines = Callable[[], Iterator[bytes]]


class Header(NamedTuple):
    """The columns' names, how to split the rows, their text, and the line at which it starts."""

    names: list[str]
    delimiter: str
    body: Body
    text: Iterator[bytes]
    line: int


def find_header(
    text: Iterator[bytes],
    path: pathlib.Path,
    options: ReadOptions,
    notes: Notes,
    expected: Collection[str],
) -> Header:
    """What the top of a `files.text` shows. `expected` are the keys of columns that it may have."""
    if options.quotes == "backslash":
        text = map(_without_backslashes, text)
    seen: list[bytes] = []

    def lines() -> Iterator[bytes]:
        yield from itertools.chain.from_iterable(map(io.BytesIO, seen))
        for block in text:
            seen.append(block)
            yield from io.BytesIO(block)

    layout, skipped, has_row_names = _find_layout(lines, path, options)
    notes.form.append(f"cells split at {layout.delimiter!r}")
    above = itertools.islice(lines(), skipped)
    titles = sum(bool(line.decode().strip(f"{layout.delimiter} \n")) for line in above)
    top = _head(lines, skipped, path)
    head = [record for record in layout.split(top, skipped + 1) if not records.is_blank(record[1])]
    if not head and max(map(len, top), default=0) > limits.MAX_CELL_LENGTH:
        raise RpbError(
            f"{path}, row {skipped + 1} has a cell of over {limits.MAX_CELL_LENGTH:,} characters: "
            "check the file, or --delimiter."
        )
    names = [""] * has_row_names + records.names_from(head, path, options, notes, titles, expected)
    fitting = (cells for _, cells in head[1:] if records.is_blank(cells[len(names) :]))
    widths = collections.Counter(map(len, fitting)).most_common(1)
    body, (line, cells) = Body(path, layout, names, widths[0][0] if widths else 0), head[0]
    if records.header_row(options) != 0:
        last = line + "".join(cells).count("\n")
        body.check_record(cells, line, last, is_open=last > skipped + len(top))
        line = last + 1
    start = sum(map(len, itertools.islice(lines(), line - 1)))
    below = itertools.chain([b"".join(seen)[start:]], text)
    return Header(names, layout.delimiter, body, below, line)


def read(
    text: Iterator[bytes],
    path: pathlib.Path,
    options: ReadOptions,
    notes: Notes,
    keep_blank_rows: bool,
    is_kept: KeptColumns,
    expected: Collection[str],
) -> RawTable:
    """The columns of a `files.text`."""
    names, delimiter, body, below, line = find_header(text, path, options, notes, expected)
    table, numbers = body.split(below, line, notes, keep_blank_rows, is_kept)
    table = body.name_columns(table, len(numbers))
    faults = {name: SKIPPED for name in names if not is_kept(name, len(numbers) * len(names))}
    return RawTable(str(path), table, numbers, notes, options, delimiter, faults=faults)


def scan(text: Iterator[bytes], path: pathlib.Path, options: ReadOptions, visit: Visit) -> None:
    """Shows all rows and columns that `read` would give, without holding them."""
    header = find_header(text, path, options, Notes(), ())
    header.body.split(header.text, header.line, Notes(), False, lambda name, cells: False, visit)


def _without_backslashes(block: bytes) -> bytes:
    """Text that has a backslash before a quote or a backslash, as plain CSV."""
    pieces = block.split(rb"\\")
    return b"\\".join(piece.replace(rb"\"", b'""') for piece in pieces)


def _head(lines: _Lines, skipped: int, path: pathlib.Path) -> list[str]:
    """The first lines below those that are skipped."""
    head, size = [], 0
    for line in itertools.islice(lines(), skipped, skipped + records.HEAD_ROWS):
        unquoted = re.sub(b'"[^"]*"', b"", line)
        limits.check_table_size(1, 1 + max(map(unquoted.count, DELIMITERS.encode())), path)
        head.append(line.decode())
        if (size := size + len(line)) > _HEAD_BYTES and len(head) > 4:
            break
    return head


def _find_layout(
    lines: _Lines, path: pathlib.Path, options: ReadOptions
) -> tuple[Layout, int, bool]:
    """Also the lines above the header, and whether rows start with a name, as R writes them."""
    header_row, label = records.header_row(options), records.label_column_key(options)
    head = _head(lines, skipped := max((header_row or 0) - 1, 0), path)
    delimiter = _DELIMITER_NAMES.get(options.delimiter or "", options.delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise RpbError(f"--delimiter must be one character or 'tab', not {options.delimiter!r}.")
    if head and (hint := _EXCEL_HINT.fullmatch(head[0])):
        delimiter, head, skipped = delimiter or hint[1], head[1:], skipped + 1

    def split(delimiter: str) -> list[Record]:
        return [row for row in Layout(delimiter, options.quotes).split(head) if row[1]]

    def fit(delimiter: str) -> tuple[bool, bool, int]:
        """How well a delimiter explains the top of the file."""
        rows = records.trimmed(split(delimiter))
        names_label = any(records.names_label(cells, label) for _, cells in rows)
        splits_most = 2 * sum(len(cells) > 1 for _, cells in rows) > len(rows)
        return names_label, splits_most, records.usual_width(rows)[1]

    def has_row_names(delimiter: str) -> bool:
        # The quotes tell R's row names from a decimal comma that was taken for a delimiter.
        rows = split(delimiter)
        return (
            len(rows) > 1
            and all(head[number - 1].startswith('"') for number, _ in rows)
            and all(len(cells) == len(rows[0][1]) + 1 and cells[-1] for _, cells in rows[1:])
            and len({cells[0] for _, cells in rows[1:]}) == len(rows) - 1
        )

    if delimiter is None:
        delimiter = max(DELIMITERS, key=fit)
        # Spaces stand inside many cells, so they count only where nothing else splits the file.
        if not any(fit(delimiter)[:2]) and (all(fit(" ")[:2]) or has_row_names(" ")):
            delimiter = " "
    if header_row != 0 and has_row_names(delimiter):
        return Layout(delimiter, options.quotes), skipped, True
    if header_row is None:
        skipped += records.header_line(records.trimmed(split(delimiter)), label) - 1
    return Layout(delimiter, options.quotes), skipped, False
