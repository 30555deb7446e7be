"""The file in which a user labels rows of a pool: written blind, and read as people save it."""

import contextlib
import csv
import dataclasses
import io
import os
import pathlib
import re
from typing import NamedTuple

import numpy as np

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError
from rpb_jax.data.cells import tidied
from rpb_jax.data.messages import listing, quote, refusing, warn
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.parsing import parse
from rpb_jax.data.pool import Pool, Values, read_column
from rpb_jax.data.predictions import inert
from rpb_jax.data.readers import kinds, table_files
from rpb_jax.data.spelling import MISSING_INPUTS, column_key
from rpb_jax.data.table import Parsing, RawTable

ROW_COLUMN = "row"
# A spreadsheet opens no more than about ten times as many, and nobody labels so many at a sitting.
MOST_ROWS = 100_000
_ROWS_COMPARED = 10_000
_THOUSANDS = re.compile(r"\d([.,])(?!000)\d{3}$")
# Cells that a spreadsheet leaves alone: whole numbers, and texts that start with a letter.
_STABLE_CELL = re.compile(r"0*(?P<whole>\d{1,15})(\.0+)?|(?P<text>[^\W\d].*)", re.DOTALL)


class LabelFile(NamedTuple):
    """What a user has entered: for each line, the row of the pool and its label."""

    source: str
    rows: np.ndarray
    labels: Values


def check_output(path: pathlib.Path, pool: Pool) -> None:
    """Refuses to replace anything but an empty file, or a file to label that nobody has touched."""
    if path.suffix.lower() != ".csv":
        raise RpbError(f"{path} cannot hold the rows to label: end --output in .csv.")
    if column_key(pool.label_column) == ROW_COLUMN:
        raise RpbError(f"The file to label numbers its rows in {ROW_COLUMN!r}: rename the labels.")
    if os.path.lexists(path) and not _is_untouched(path, pool):
        raise RpbError(
            f"{path} exists and may hold labels or other work, so it is not replaced: pass it as "
            "--labels_file if it does, or choose another --output."
        )


def write_rows_to_label(path: pathlib.Path, pool: Pool, rows: np.ndarray) -> None:
    """Writes the first of these rows with an empty label, and without the models' answers."""
    check_output(path, pool)
    content = _render(pool, rows[:MOST_ROWS])
    if pool.table is not None:
        shown = {*_read_visible_cells(pool, rows[:1]), *pool.hidden_keys}
        absent = [name for name in pool.table.names if column_key(name) not in shown]
        if absent:
            warn(f"{path} lacks the columns {listing(absent)}, whose cells cannot be shown.")
    with files.replacing(path) as file:
        file.write(content)


def read_label_file(
    path: pathlib.Path, pool: Pool, wanted_rows: np.ndarray, *, is_regression: bool
) -> LabelFile | None:
    """Reads a file to label in any order and format, and checks that it is about this pool.

    It is None if the file has just its header, as it has when no row needed a label.
    """
    if kinds.kind_of(path) not in kinds.TABLES:
        raise RpbError(f"--labels_file={path} is no table: give the file that --output wrote.")
    if _is_untouched(path, pool) and not _list_rows(path.read_bytes()):
        return None
    table = _read_table(path, pool)
    labels = read_column(table, column_key(pool.label_column), is_regression)
    texts, codes = table.cells(column_key(pool.label_column)).spelled
    is_filled = np.array([bool(text.strip()) for text in texts])[codes]
    numbers = _read_row_numbers(table)
    is_row = (numbers >= 0) & (numbers < pool.rows) & (np.floor(numbers) == numbers)
    is_astray = is_filled & ~is_row
    if is_astray.any():
        raise RpbError(
            f"{table.cells(ROW_COLUMN).place(is_astray.argmax())}: this is no row of the pool, "
            f"whose rows are 0 to {pool.rows - 1}. Restore the number, or remove the label."
        )
    lines = np.flatnonzero(is_row)
    rows = numbers[lines].astype(np.int64)
    if is_filled.any():
        first_lines = lines[np.argsort(~is_filled[lines], kind="stable")[:_ROWS_COMPARED]]
        is_confirmed = _compare_cells(table, first_lines, numbers[first_lines].astype(int), pool)
        is_foreign = np.isin(rows, wanted_rows).mean() < 0.5 and len(rows) < pool.rows
        if is_foreign and not is_confirmed:
            raise RpbError(
                f"Most rows of {path} are not those on which the models disagree, so it seems to "
                "be about another pool: give the file that --output wrote for this comparison."
            )
    if is_regression:
        _warn_of_words(table, is_filled & ~np.isfinite(labels[:, 0]), pool)  # type: ignore[call-overload]
    return LabelFile(str(path), rows, _take(labels, lines))


def _read_row_numbers(table: RawTable) -> np.ndarray:
    """They are whole, so a mark before three digits that are not all 0 groups thousands."""
    matches = map(_THOUSANDS.search, table.cells(ROW_COLUMN).spelled.values)
    marks = {match[1] for match in matches if match}
    decimal = "," if marks == {"."} else "." if marks else None
    return parse(table, [ROW_COLUMN], Parsing(decimal=decimal)).columns[ROW_COLUMN].numbers


def _take(values: Values, lines: np.ndarray) -> Values:
    if isinstance(values, np.ndarray):
        return values[lines]
    return values._replace(codes=values.codes[lines])


def _warn_of_words(table: RawTable, is_word: np.ndarray, pool: Pool) -> None:
    if is_word.any():
        place = table.cells(column_key(pool.label_column)).place(is_word.argmax())
        warn(f"Labels that are no number count as missing: {is_word.sum():,}, from {place} on.")


def _read_table(path: pathlib.Path, pool: Pool) -> RawTable:
    plain = ReadOptions(label_column=pool.label_column, decimal=pool.options.decimal)
    as_the_pool = dataclasses.replace(plain, encoding=pool.options.encoding)
    expected = (ROW_COLUMN, column_key(pool.label_column))
    table = table_files.read(path, list(dict.fromkeys([plain, as_the_pool])), expected=expected)
    for key, name in zip(expected, (ROW_COLUMN, pool.label_column), strict=True):
        if key not in table.by_key:
            raise RpbError(
                f"{path} has no column {quote(name)}: keep the columns {ROW_COLUMN!r} and "
                f"{quote(pool.label_column)} that --output wrote."
            )
    return table


def _compare_cells(table: RawTable, lines: np.ndarray, rows: np.ndarray, pool: Pool) -> bool:
    """Refuses a line that holds another row's cell. Returns whether some column clearly agrees.

    A spreadsheet rewrites dates and fractions, so a cell that merely differs proves nothing.
    """
    in_file = _read_cells(table, lines)
    is_confirmed = False
    for key, pool_cells in _read_visible_cells(pool, rows).items():
        if key == ROW_COLUMN or key not in in_file or not table.is_readable(key):
            continue
        expected = list(map(_stable_form, pool_cells.texts))
        found = list(map(_stable_form, in_file[key].texts))
        elsewhere = set(expected) - {None}
        for line, row, own, cell in zip(lines, rows, expected, found, strict=True):
            if own is not None and cell != own and cell in elsewhere:
                raise RpbError(
                    f"{table.cells(key).place(line)}: this is not the cell of the pool's row "
                    f"{row}, so its label may be another row's. Sort all columns together, and "
                    "give this pool's file. If you edited this column on purpose, delete it."
                )
        agreeing = sum(
            own is not None and own == cell for own, cell in zip(expected, found, strict=True)
        )
        is_confirmed |= len(elsewhere) > 1 and 2 * agreeing > len(rows)
    return is_confirmed


def _stable_form(text: str) -> str | None:
    """What stays of a cell in any spreadsheet; None if it may be rewritten or is missing."""
    text = tidied(text).removeprefix("'").casefold()
    match = _STABLE_CELL.fullmatch(text)
    if match is None or text in MISSING_INPUTS:
        return None
    return match["whole"] or match["text"]


class _Column(NamedTuple):
    name: str
    texts: list[str]


def _read_cells(table: RawTable, rows: np.ndarray) -> dict[str, _Column]:
    """By key, these rows of each column that can be shown, as they are written."""
    taken = rows if len(rows) else np.zeros(1, int)  # A table cannot be empty.
    part = table.at(np.ascontiguousarray(taken))
    columns = {}
    for key, (place, *_) in part.by_key.items():
        name = part.names[place]
        if part.is_readable(key):
            texts, codes = part.cells(key).written
            columns[key] = _Column(name, [texts[code] for code in codes[: len(rows)].tolist()])
        elif part.arrow[place].type.num_fields:  # Lists and records, such as a chat's messages.
            cells = part.arrow[place][: len(rows)].to_pylist()
            columns[key] = _Column(name, ["" if cell is None else str(cell) for cell in cells])
    return columns


def _read_visible_cells(pool: Pool, rows: np.ndarray) -> dict[str, _Column]:
    columns = {} if pool.table is None else _read_cells(pool.table, rows)
    return {key: column for key, column in columns.items() if key not in pool.hidden_keys}


def _render(pool: Pool, rows: np.ndarray) -> bytes:
    header = [ROW_COLUMN, inert(pool.label_column)]
    columns = [list(map(str, rows.tolist())), [""] * len(rows)]
    for key, column in _read_visible_cells(pool, rows).items():
        header.append(f"{column.name} in the pool" if key == ROW_COLUMN else inert(column.name))
        columns.append(list(map(inert, column.texts)))
    text = io.StringIO()
    # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a text.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(header)
    writer.writerows(zip(*columns, strict=True))
    # Without the mark at its start, Excel would read other letters in a local code page.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def _list_rows(content: bytes) -> list[int]:
    """The row numbers in a file that is still as it was written."""
    lines = list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))
    return [int(line[0]) for line in lines[1:]]


def _is_untouched(path: pathlib.Path, pool: Pool) -> bool:
    """Whether the file is empty, or to the byte what would be written for its rows."""
    if not files.has_mark(path, rb'\A(\xef\xbb\xbf)?"row",'):
        return False
    with refusing((OSError,), f"{path} cannot be read", "check its permissions"):
        content = path.read_bytes()
    with contextlib.suppress(ValueError, IndexError, OverflowError, csv.Error):
        rows = np.array(_list_rows(content), np.int64)
        is_inside = np.all((rows >= 0) & (rows < pool.rows))
        return not content or bool(is_inside and content == _render(pool, rows))
    return False
