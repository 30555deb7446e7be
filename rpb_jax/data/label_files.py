"""The file in which a user labels rows of a pool: written blind, and read as people save it."""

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
from rpb_jax.data.cells import tidy_cell
from rpb_jax.data.messages import itemize, quote, refuse_on, warn
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.output_files import escape_formula
from rpb_jax.data.parsing import parse_columns
from rpb_jax.data.pool import Pool, PoolValues, read_pool_column
from rpb_jax.data.readers import kinds, table_files
from rpb_jax.data.spelling import MISSING_INPUTS, make_column_key
from rpb_jax.data.table import Parsing, RawTable

ROW_COLUMN = "row"
# A spreadsheet opens no more than about ten times as many, and nobody labels so many at a sitting.
MOST_ROWS_TO_LABEL = 100_000
# This many lines of a returned file are compared with the pool, the labelled ones first.
_LINES_COMPARED = 10_000
# A number that ends in a point or comma and three digits, which are not all 0.
_GROUPED_THOUSANDS = re.compile(r"\d([.,])(?!000)\d{3}$")
# Cells that a spreadsheet leaves alone: whole numbers, and texts that start with a letter.
_STABLE_CELL = re.compile(r"0*(?P<whole>\d{1,15})(\.0+)?|(?P<text>[^\W\d].*)", re.DOTALL)
# How every file to label starts, after any byte-order mark.
_START_OF_LABEL_FILE = rb'\A(\xef\xbb\xbf)?"row",'


class LabelFile(NamedTuple):
    """What a user has entered.

    Attributes:
      source: The file's name.
      rows: For each of its lines that names a row of the pool, that row's position.
      labels: The label on each of those lines, which may be missing.
    """

    source: str
    rows: np.ndarray
    labels: PoolValues


class _ShownColumn(NamedTuple):
    """A column's name, and the texts of some of its cells."""

    name: str
    texts: list[str]


def check_label_output(path: pathlib.Path, pool: Pool) -> None:
    """Refuses to replace anything but an empty file, or a file to label that nobody has touched.

    A file to label is the CSV file in which a user enters labels for some rows of the pool, the
    rows on which models are compared.
    """
    if path.suffix.lower() != ".csv":
        raise RpbError(f"{path} cannot hold the rows to label: end --output in .csv.")
    if make_column_key(pool.label_column) == ROW_COLUMN:
        raise RpbError(f"The file to label numbers its rows in {ROW_COLUMN!r}: rename the labels.")
    if os.path.lexists(path) and not _is_untouched(path, pool):
        raise RpbError(
            f"{path} exists and may hold labels or other work, so it is not replaced: pass it as "
            "--labels_file if it does, or choose another --output."
        )


def write_rows_to_label(path: pathlib.Path, pool: Pool, rows: np.ndarray) -> None:
    """Writes up to `MOST_ROWS_TO_LABEL` of these rows, with no label and no model's answer."""
    check_label_output(path, pool)
    content = _render_label_file(pool, rows[:MOST_ROWS_TO_LABEL])
    if pool.table is not None:
        accounted_for = {*_read_visible_cells(pool, rows[:1]), *pool.hidden_keys}
        absent = [name for name in pool.table.names if make_column_key(name) not in accounted_for]
        if absent:
            warn(f"{path} lacks the columns {itemize(absent)}, whose cells cannot be shown.")
    with files.open_replacement(path) as file:
        file.write(content)


def read_label_file(
    path: pathlib.Path, pool: Pool, wanted_rows: np.ndarray, *, is_regression: bool
) -> LabelFile | None:
    """Reads the file in which the user labelled rows, and checks that it is about this pool.

    The user may have sorted it, or saved it in another format. A *line* is a position in the file,
    and a *row* is one in the pool.

    Args:
      path: The file, as the user saved it.
      pool: The rows on which the models are compared, from which it was written.
      wanted_rows: The positions of the rows that need a label.
      is_regression: Whether the labels are numbers, and not classes.

    Returns:
      None if the file has just its header, as it has when no row needed a label.
    """
    if kinds.detect_source_kind(path) not in kinds.TABLE_KINDS:
        raise RpbError(f"--labels_file={path} is no table: give the file that --output wrote.")
    if _is_untouched(path, pool) and not _list_written_rows(path.read_bytes()):
        return None
    table = _read_label_table(path, pool)
    label_key = make_column_key(pool.label_column)
    labels = read_pool_column(table, label_key, is_regression)
    texts, codes = table.get_cells(label_key).tidy_texts
    is_labelled = np.array([bool(text.strip()) for text in texts])[codes]

    numbers = _read_row_numbers(table)
    names_a_row = (numbers >= 0) & (numbers < pool.rows) & (np.floor(numbers) == numbers)
    is_astray = is_labelled & ~names_a_row
    if is_astray.any():
        raise RpbError(
            f"{table.get_cells(ROW_COLUMN).describe_place(is_astray.argmax())}: this is no row of "
            f"the pool, whose rows are 0 to {pool.rows - 1}. Restore the number, or remove the "
            "label."
        )
    lines = np.flatnonzero(names_a_row)
    rows = numbers[lines].astype(np.int64)

    if is_labelled.any():
        compared = np.argsort(~is_labelled[lines], kind="stable")[:_LINES_COMPARED]
        is_confirmed = _check_cells_against_pool(table, lines[compared], rows[compared], pool)
        are_most_unwanted = np.isin(rows, wanted_rows).mean() < 0.5
        is_whole_pool = len(rows) >= pool.rows
        if are_most_unwanted and not is_whole_pool and not is_confirmed:
            raise RpbError(
                f"Most rows of {path} are not those on which the models disagree, so it seems to "
                "be about another pool: give the file that --output wrote for this comparison."
            )

    if not isinstance(labels, np.ndarray):
        return LabelFile(str(path), rows, labels._replace(codes=labels.codes[lines]))
    if is_regression:
        _warn_of_words(table, label_key, is_labelled & ~np.isfinite(labels[:, 0]))
    return LabelFile(str(path), rows, labels[lines])


def _read_label_table(path: pathlib.Path, pool: Pool) -> RawTable:
    """Reads the user's file of labels, which must have the columns of row numbers and labels.

    Its encoding is detected, or else taken from `pool`, the data that it was written from.
    """
    detected = ReadOptions(label_column=pool.label_column, decimal=pool.options.decimal)
    layouts = [detected]
    if pool.options.encoding is not None:
        layouts.append(dataclasses.replace(detected, encoding=pool.options.encoding))
    needed = (ROW_COLUMN, pool.label_column)
    table = table_files.read_table_file(
        path, layouts, expected=[make_column_key(name) for name in needed]
    )
    for name in needed:
        if make_column_key(name) not in table.by_key:
            raise RpbError(
                f"{path} has no column {quote(name)}: keep the columns {ROW_COLUMN!r} and "
                f"{quote(pool.label_column)} that --output wrote."
            )
    return table


def _read_row_numbers(table: RawTable) -> np.ndarray:
    """Reads the column of rows as floats, with NaN for what is no number.

    They are whole numbers, so the point or comma in 1.234 or 1,234 groups thousands.
    """
    thousands_marks = set()
    for text in table.get_cells(ROW_COLUMN).tidy_texts.values:
        match = _GROUPED_THOUSANDS.search(text)
        if match:
            thousands_marks.add(match[1])
    if "," in thousands_marks:
        decimal = "."
    elif "." in thousands_marks:
        decimal = ","
    else:
        decimal = None
    return parse_columns(table, [ROW_COLUMN], Parsing(decimal=decimal)).columns[ROW_COLUMN].numbers


def _warn_of_words(table: RawTable, label_key: str, is_word: np.ndarray) -> None:
    """Warns of a regression's labels that are no numbers. `is_word` is true for their lines."""
    if is_word.any():
        place = table.get_cells(label_key).describe_place(is_word.argmax())
        warn(f"Labels that are no number count as missing: {is_word.sum():,}, from {place} on.")


def _check_cells_against_pool(
    table: RawTable, lines: np.ndarray, rows: np.ndarray, pool: Pool
) -> bool:
    """Refuses a line that holds another row's cell, as after sorting only some columns.

    A spreadsheet rewrites dates and fractions, so a cell that merely differs proves nothing.

    Args:
      table: The user's file.
      lines: The positions of some of its lines.
      rows: The row of the pool that each of them names.
      pool: The rows on which the models are compared, from which the file was written.

    Returns:
      Whether the file is confirmed: some column that varies agrees with the pool in most lines.
    """
    file_columns = _read_cells_as_written(table, lines)
    is_confirmed = False
    for key, pool_column in _read_visible_cells(pool, rows).items():
        if key == ROW_COLUMN or key not in file_columns or not table.is_readable(key):
            continue
        pool_cells = [_reduce_to_stable_form(text) for text in pool_column.texts]
        file_cells = [_reduce_to_stable_form(text) for text in file_columns[key].texts]
        pool_values = set(pool_cells) - {None}
        n_agreeing = 0
        for line, row, in_pool, in_file in zip(lines, rows, pool_cells, file_cells, strict=True):
            if in_pool is None:
                continue
            if in_file == in_pool:
                n_agreeing += 1
            elif in_file in pool_values:
                raise RpbError(
                    f"{table.get_cells(key).describe_place(line)}: this is not the cell of the "
                    f"pool's row {row}, so its label may be another row's. Sort all columns "
                    "together, and give this pool's file. If you edited this column on purpose, "
                    "delete it."
                )
        if len(pool_values) > 1 and 2 * n_agreeing > len(rows):
            is_confirmed = True
    return is_confirmed


def _reduce_to_stable_form(text: str) -> str | None:
    """Returns what stays of a cell in any spreadsheet; None if it may change or is missing."""
    text = tidy_cell(text).removeprefix("'").casefold()
    match = _STABLE_CELL.fullmatch(text)
    if match is None or text in MISSING_INPUTS:
        return None
    return match["text"] if match["whole"] is None else match["whole"]


def _read_cells_as_written(table: RawTable, rows: np.ndarray) -> dict[str, _ShownColumn]:
    """Reads these rows of each column that can be shown as text, by the column's key."""
    n_rows = len(rows)
    taken = rows if n_rows else np.zeros(1, int)  # A table cannot be empty.
    part = table.take_rows(np.ascontiguousarray(taken))
    columns = {}
    for key, positions in part.by_key.items():
        name = part.names[positions[0]]
        values = part.arrow.column(positions[0])
        if part.is_readable(key):
            texts, codes = part.get_cells(key).written_texts
            columns[key] = _ShownColumn(name, [texts[code] for code in codes[:n_rows].tolist()])
        elif values.type.num_fields:  # Lists and records, such as a chat's messages.
            cells = values[:n_rows].to_pylist()
            columns[key] = _ShownColumn(name, ["" if cell is None else str(cell) for cell in cells])
    return columns


def _read_visible_cells(pool: Pool, rows: np.ndarray) -> dict[str, _ShownColumn]:
    """Reads these rows of the pool's columns that whoever labels may see, by the column's key."""
    if pool.table is None:
        return {}
    columns = _read_cells_as_written(pool.table, rows)
    return {key: column for key, column in columns.items() if key not in pool.hidden_keys}


def _render_label_file(pool: Pool, rows: np.ndarray) -> bytes:
    """Makes the CSV file for these rows: each one's position, an empty label, and its cells."""
    header = [ROW_COLUMN, escape_formula(pool.label_column)]
    row_numbers = [str(row) for row in rows.tolist()]
    empty_labels = [""] * len(rows)
    columns = [row_numbers, empty_labels]
    for key, column in _read_visible_cells(pool, rows).items():
        header.append(
            f"{column.name} in the pool" if key == ROW_COLUMN else escape_formula(column.name)
        )
        columns.append(list(map(escape_formula, column.texts)))

    buffer = io.StringIO()
    # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a text.
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(header)
    writer.writerows(zip(*columns, strict=True))
    text = buffer.getvalue()
    # Without the mark at its start, Excel would read other letters in a local code page.
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def _list_written_rows(content: bytes) -> list[int]:
    """Lists the row numbers in a file that is still as it was written."""
    lines = list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))
    return [int(line[0]) for line in lines[1:]]


def _is_untouched(path: pathlib.Path, pool: Pool) -> bool:
    """Whether the file is empty, or to the byte what would be written for its rows."""
    if not files.has_mark(path, _START_OF_LABEL_FILE):
        return False
    with refuse_on((OSError,), f"{path} cannot be read", "check its permissions"):
        content = path.read_bytes()
    if not content:
        return True
    try:
        rows = np.array(_list_written_rows(content), np.int64)
        are_in_pool = bool(np.all((rows >= 0) & (rows < pool.rows)))
        return are_in_pool and content == _render_label_file(pool, rows)
    except (ValueError, IndexError, OverflowError, csv.Error):
        return False
