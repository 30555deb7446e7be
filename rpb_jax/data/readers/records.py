"""From the rows of a text file or a sheet to named columns: titles, header and blank rows."""

import array
import collections
import itertools
import pathlib
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.cells import STORED_NUMBER, Cells, text_array
from rpb_jax.data.messages import Notes, listing
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions
from rpb_jax.data.spelling import clean_text, column_key
from rpb_jax.data.table import RawTable, looks_like_data

HEAD_ROWS = 100  # in which the header is looked for
_BATCH_CELLS, _FEWEST_BATCH_ROWS = 2**14, 256  # which stay in the processor's cache
_COMMENT = re.compile(r"\s*#(\s|#|$)")

Record = tuple[int, list[str]]  # the number of its first line, and its cells


def header_row(options: ReadOptions) -> int | None:
    option = options.header_row
    if option is not None and not re.fullmatch(r"[0-9]{1,9}", option):
        raise RpbError(f"--header_row must be a line number, or 0 for none, not {option!r}.")
    return None if option is None else int(option)


def label_key(options: ReadOptions) -> str:
    return column_key(options.label_column or DEFAULT_LABEL_COLUMN)


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def trimmed(records: Iterable[Record]) -> list[Record]:
    """The records without blank ones, and without empty cells at their ends."""
    kept = []
    for number, cells in records:
        if filled := [index for index, cell in enumerate(cells, 1) if cell.strip()]:
            kept.append((number, cells[: filled[-1]]))
    return kept


def names_label(cells: list[str], label: str) -> bool:
    return len(cells) > 1 and any(column_key(cell.removeprefix("# ")) == label for cell in cells)


def usual_width(records: list[Record]) -> tuple[int, int]:
    """The most common number of cells above one, and how many records have it."""
    widths = collections.Counter(len(cells) for _, cells in records if len(cells) > 1)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(1, 0))


def find_header(records: list[Record], label: str) -> int:
    """The first line that is as wide as the data, preferably one that names the label column."""
    width, _ = usual_width(records)
    wide = [record for record in records if len(record[1]) >= width]
    naming = [record for record in (*wide, *records) if names_label(record[1], label)]
    return next((number for number, _ in (*naming, *wide)), 1)


def note_header(notes: Notes, number: int, rows_above: int) -> None:
    """Notes the header's line, or with 0 that there is none, and the filled rows above it."""
    notes.form.append(f"the header in row {number}" if number else "no header")
    notes.left_out["above the header"] += max(rows_above, 0)


def read_header(
    records: Iterator[Record], path: pathlib.Path, options: ReadOptions
) -> tuple[list[str], Iterator[Record]]:
    """The columns' names as they are written, and the records of data."""
    first = next((record for record in records if not is_blank(record[1])), None)
    if first is None:
        raise RpbError(f"{path} has no rows: copy or save it again, or check --header_row.")
    written = [cell.removeprefix(STORED_NUMBER) for cell in first[1]]
    if header_row(options) == 0:
        return [str(i) for i in range(1, len(written) + 1)], itertools.chain([first], records)
    written[0] = written[0].removeprefix("# ")  # as numpy.savetxt writes a header
    if header_row(options) is None and looks_like_data(names := list(map(clean_text, written))):
        head = list(itertools.islice(records, HEAD_ROWS))
        _refuse_lost_row(names, head, path, label_key(options), first[0])
        records = itertools.chain(head, records)
    return written, records


def _refuse_lost_row(
    names: list[str], head: list[Record], path: pathlib.Path, label: str, number: int
) -> None:
    """Refuses a first row of data that would pass for a header, as its label was given as one."""
    for index, name in enumerate(names):
        below = (cells[index] for _, cells in head if index < len(cells))
        if column_key(name) == label and name in map(clean_text, below):
            raise RpbError(
                f"{path}, row {number} ({listing(names, 4)}) looks like data. If there is no "
                f"header, pass --header_row=0 --label_column={index + 1}; if that row is the "
                f"header, pass --header_row={number}."
            )


def as_table(
    records: Iterator[Record],
    path: pathlib.Path,
    options: ReadOptions,
    notes: Notes,
    *,
    keep_blank_rows: bool,
    delimiter: str | None = None,
    only: Collection[str] | None = None,
) -> RawTable:
    """A table from its header and the records below it.

    Args:
      records: From the header on.
      path: The file, for messages.
      options: How it is read.
      notes: Takes the rows that are left out.
      keep_blank_rows: A row of empty cells is an example whose inputs are all gaps.
      delimiter: That of a text file.
      only: The keys of the columns to keep; by default all.
    """
    import pyarrow as pa

    written, records = read_header(records, path, options)
    names = list(map(clean_text, written))
    wanted = [i for i, name in enumerate(names) if only is None or column_key(name) in only]
    chunks: dict[int, list[Any]] = {index: [] for index in wanted}
    row_numbers = array.array("q")
    rows = _rows(records, names, path, notes, keep_blank_rows)
    batch_rows = max(_BATCH_CELLS // len(names), min(_FEWEST_BATCH_ROWS, 2**18 // len(names)), 1)
    while batch := list(itertools.islice(rows, batch_rows)):
        numbers, cells = zip(*batch, strict=True)
        row_numbers.extend(numbers)
        limits.check_table_size(len(row_numbers), len(wanted), path)
        for index, column in chunks.items():
            column.append(text_array([row[index] for row in cells]))
    columns = [
        Cells(names[i], pa.chunked_array(chunks[i], pa.string()), header=written[i]) for i in wanted
    ]
    return RawTable(str(path), columns, np.asarray(row_numbers), delimiter, notes=notes)


def _rows(
    records: Iterator[Record],
    names: list[str],
    path: pathlib.Path,
    notes: Notes,
    keep_blank_rows: bool,
) -> Iterator[Record]:
    """The records of data, each as wide as the header."""
    width = len(names)
    named_width = max(index for index, name in enumerate(names, 1) if name or index == 1)
    keys = [column_key(name) for name in names]
    # Under the header 0, 1, 2 a row that equals it may well be data.
    may_repeat = any(character.isalpha() for key in keys for character in key)
    # A glance at one cell tells most rows from the header, which matters for millions of them.
    telling = keys.index(max(keys, key=len))
    word = keys[telling].partition(" ")[0]
    empty_lines: list[int] = []
    comment, has_hashes = None, False
    for number, cells in records:
        if not (cells and cells[0].strip()) and is_blank(cells):
            if not keep_blank_rows or len(cells) < named_width > 1:
                notes.left_out["blank"] += 1
                continue
            # In a table of one column an empty line is a gap, unless only such lines follow.
            if not cells:
                empty_lines.append(number)
                continue
        if len(cells) != width:
            if len(cells) < named_width or not is_blank(cells[width:]):
                if has_hashes or not _COMMENT.match(cells[0]):
                    raise _ragged(path, number, len(cells), width)
                if comment is None or len(cells) > 1 == comment[1]:
                    comment = number, len(cells)
                notes.left_out["comments"] += 1
                continue
            cells = (cells + [""] * width)[:width]
        # Files that were joined end to end repeat their header.
        is_alike = may_repeat and (word in cells[telling].lower() or not cells[telling].isascii())
        if is_alike and column_key(cells[0]) == keys[0] and list(map(column_key, cells)) == keys:
            notes.left_out["the header again"] += 1
            continue
        # Where a row of data starts with #, a short one is no comment.
        if (has_hashes := has_hashes or cells[0][:1] == "#") and comment:
            raise _ragged(path, *comment, width)
        while empty_lines:
            yield empty_lines.pop(0), [""] * width
        yield number, cells
    notes.left_out["blank"] += len(empty_lines)
    if comment and comment[1] > 1:
        notes.warnings.append(
            f"{path}, row {comment[0]} starts with # and has {comment[1]} cells where the header "
            f"has {width}, so it is left out as a comment. If it is data, complete it."
        )


def _ragged(path: pathlib.Path, number: int, found: int, width: int) -> RpbError:
    fix = (
        "complete or remove it (is the file truncated?)"
        if found < width
        else "put cells that hold the delimiter in quotes, or name every column"
    )
    return RpbError(
        f"{path}, row {number} has {found} cells where the header has {width}: {fix}, or check "
        "--delimiter, --header_row and --quotes."
    )
