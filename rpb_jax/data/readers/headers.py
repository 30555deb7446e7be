"""Finding the header among the first rows of a text file or a sheet, and reading its names."""

import collections
import pathlib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.cells import STORED_NUMBER
from rpb_jax.data.messages import Notes, itemize
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions
from rpb_jax.data.readers.records import NumberedRow
from rpb_jax.data.spelling import clean_text, make_column_key

# The header is looked for in this many rows.
HEAD_ROWS = 100
# The value of --header_row for a table without a header.
NO_HEADER = 0
SIMPLE_NUMERAL = re.compile(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?")

_SMALL_WHOLE_NUMBER = re.compile(r"[0-9]{1,9}")


class UsualWidth(NamedTuple):
    """The commonest number of cells in a row, and how many rows have it."""

    n_cells: int
    n_rows: int


def parse_header_row(options: ReadOptions) -> int | None:
    """Returns --header_row as a number, which may be `NO_HEADER`, or None if it is not given."""
    option = options.header_row
    if option is None:
        return None
    if not _SMALL_WHOLE_NUMBER.fullmatch(option):
        raise RpbError(f"--header_row must be a line number, or 0 for none, not {option!r}.")
    return int(option)


def get_label_column_key(options: ReadOptions) -> str:
    return make_column_key(options.label_column or DEFAULT_LABEL_COLUMN)


def strip_comment_mark(cell: str) -> str:
    """Removes the "# " that numpy.savetxt writes before a header."""
    return cell.removeprefix("# ")


def has_label_name(cells: list[str], label_key: str) -> bool:
    """Whether a row has several cells, one of which is the name of the label column."""
    if len(cells) < 2:
        return False
    return any(
        label_key in (make_column_key(cell), make_column_key(strip_comment_mark(cell)))
        for cell in cells
    )


def find_usual_width(rows: list[NumberedRow]) -> UsualWidth:
    """Finds the commonest width among the rows of several cells. A tie goes to the wider."""
    counts = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if not counts:
        return UsualWidth(n_cells=1, n_rows=0)
    n_cells = max(counts, key=lambda width: (counts[width], width))
    return UsualWidth(n_cells, counts[n_cells])


def find_header_number(rows: list[NumberedRow], label_key: str) -> int:
    """Returns the number of the row that is most likely the header, among trimmed rows.

    That is the first that names the label column, preferably one that is as wide as the data.
    Failing that, it is the first that is as wide as the data, since titles are narrower.
    """
    width = find_usual_width(rows).n_cells
    wide_rows = [row for row in rows if len(row.cells) >= width]
    for row in [*wide_rows, *rows]:
        if has_label_name(row.cells, label_key):
            return row.number
    return wide_rows[0].number if wide_rows else 1


def read_header_names(
    head: Sequence[NumberedRow],
    path: pathlib.Path,
    options: ReadOptions,
    notes: Notes,
    n_titles: int,
    expected: Collection[str],
) -> list[str]:
    """Returns the columns' names, which are "1", "2" and so on if there is no header.

    Args:
      head: The first rows that are not blank, from the header on.
      path: The file, for messages.
      options: The read options.
      notes: Is told where the header is.
      n_titles: How many rows above the header are not blank.
      expected: The keys of the columns that an existing run takes. The first name keeps a leading
        "# " only if it has it here or in an option.
    """
    if not head:
        raise RpbError(f"{path} has no rows: copy or save it again, or check --header_row.")
    header = head[0]
    given_row = parse_header_row(options)
    notes.left_out["above the header"] += n_titles
    if given_row == NO_HEADER:
        notes.form.append("no header")
        return [str(position + 1) for position in range(len(header.cells))]
    notes.form.append(f"the header in row {header.number}")

    names = [cell.removeprefix(STORED_NUMBER) for cell in header.cells]
    known_keys = {*expected, *map(make_column_key, options.named_columns())}
    if make_column_key(names[0]) not in known_keys:
        names[0] = strip_comment_mark(names[0])
    if given_row is None:
        _refuse_data_as_header(names, head, path, get_label_column_key(options))
    return names


def _refuse_data_as_header(
    names: list[str], head: Sequence[NumberedRow], path: pathlib.Path, label_key: str
) -> None:
    """Refuses a "header" that holds numbers, and whose label column's name is a label below it.

    The first row of a file without a header passes for one if the user gives that row's own label
    as --label_column.
    """
    names = [clean_text(name) for name in names]
    if not _looks_like_data(names):
        return
    number = head[0].number
    for position, name in enumerate(names):
        if make_column_key(name) != label_key:
            continue
        below = [row.cells[position] for row in head[1:] if position < len(row.cells)]
        if name in map(clean_text, below):
            raise RpbError(
                f"{path}, row {number} ({itemize(names, most=4)}) looks like data: pass "
                f"--header_row=0 --label_column={position + 1}, or --header_row={number}."
            )


def _looks_like_data(names: list[str]) -> bool:
    """Whether a header holds numbers, other than a count such as 0, 1, 2 or a run of years."""
    numerals = [name for name in names if SIMPLE_NUMERAL.fullmatch(name)]
    if not numerals:
        return False
    if len(numerals) == 1 or not all(map(_SMALL_WHOLE_NUMBER.fullmatch, numerals)):
        return True
    steps = np.diff([int(numeral) for numeral in numerals])
    return bool((steps != 1).any())
