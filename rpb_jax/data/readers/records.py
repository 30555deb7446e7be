"""What text files and sheets share: finding the header, and the rows below it that are no data."""

import collections
import pathlib
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.cells import STORED_NUMBER, as_arrow, matching, text_array
from rpb_jax.data.messages import Notes, listing
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions
from rpb_jax.data.spelling import clean_text, column_key

HEAD_ROWS = 100  # in which the header is looked for
# Joins a row's cells, so that one of Arrow's kernels can look at all of them.
JOINT = "\x1f"
_SPACE = r"\s\pZ\v\x1c-\x1f\x85"
BLANK = f"[{_SPACE}]*"
NUMERAL = re.compile(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?")

Record = tuple[int, list[str]]  # the number of its first line, and its cells


def header_row(options: ReadOptions) -> int | None:
    option = options.header_row
    if option is not None and not re.fullmatch(r"[0-9]{1,9}", option):
        raise RpbError(f"--header_row must be a line number, or 0 for none, not {option!r}.")
    return None if option is None else int(option)


def label_column_key(options: ReadOptions) -> str:
    return column_key(options.label_column or DEFAULT_LABEL_COLUMN)


def trimmed(records: Iterable[Record]) -> list[Record]:
    """The records without blank ones, and without empty cells at their ends."""
    kept = []
    for number, cells in records:
        if filled := [index for index, cell in enumerate(cells, 1) if cell.strip()]:
            kept.append((number, cells[: filled[-1]]))
    return kept


def without_hash(cell: str) -> str:
    """numpy.savetxt writes a header as a comment."""
    return cell.removeprefix("# ")


def _keys_of(cell: str) -> tuple[str, str]:
    return column_key(cell), column_key(without_hash(cell))


def names_label(cells: list[str], label: str) -> bool:
    return len(cells) > 1 and any(label in _keys_of(cell) for cell in cells)


def usual_width(records: list[Record]) -> tuple[int, int]:
    """The most common number of cells above one, and how many records have it."""
    widths = collections.Counter(len(cells) for _, cells in records if len(cells) > 1)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(1, 0))


def header_line(records: list[Record], label: str) -> int:
    """The first line that is as wide as the data, preferably one that names the label column."""
    width, _ = usual_width(records)
    wide = [record for record in records if len(record[1]) >= width]
    naming = [record for record in (*wide, *records) if names_label(record[1], label)]
    return next((number for number, _ in (*naming, *wide)), 1)


def is_blank(cells: Iterable[str]) -> bool:
    return not "".join(cells).strip()


def names_from(
    head: Sequence[Record],
    path: pathlib.Path,
    options: ReadOptions,
    notes: Notes,
    titles: int,
    expected: Collection[str],
) -> list[str]:
    """The columns' names, given the first records from the header on and the filled rows above.

    The first keeps a leading "# " only if it is so in an option or among the `expected` keys.
    """
    if not head:
        raise RpbError(f"{path} has no rows: copy or save it again, or check --header_row.")
    (number, cells), asked = head[0], header_row(options)
    notes.form.append("no header" if asked == 0 else f"the header in row {number}")
    notes.left_out["above the header"] += titles
    if asked == 0:
        return [str(place) for place in range(1, len(cells) + 1)]
    names = [cell.removeprefix(STORED_NUMBER) for cell in cells]
    if column_key(names[0]) not in {*expected, *map(column_key, options.named_columns())}:
        names[0] = without_hash(names[0])
    if asked is None and _looks_like_data(tidy := list(map(clean_text, names))):
        # Such a row passes for a header if its own label is given as the label column.
        for place in (i for i, n in enumerate(tidy) if column_key(n) == label_column_key(options)):
            if any(tidy[place] in map(clean_text, row[place : place + 1]) for _, row in head[1:]):
                raise RpbError(
                    f"{path}, row {number} ({listing(tidy, 4)}) looks like data: pass "
                    f"--header_row=0 --label_column={place + 1}, or --header_row={number}."
                )
    return names


def _looks_like_data(names: list[str]) -> bool:
    """Whether a header holds numbers, other than a count such as 0, 1, 2 or a run of years."""
    numerals = list(filter(NUMERAL.fullmatch, names))
    counts = [int(name) for name in numerals if re.fullmatch("[0-9]{1,9}", name)]
    is_count = len(counts) == len(numerals) > 1 and set(np.diff(counts).tolist()) == {1}
    return bool(numerals) and not is_count


def as_rows(columns: Sequence[Any]) -> Any:
    """Each row of these Arrow arrays as one text."""
    import pyarrow.compute as pc

    return pc.binary_join_element_wise(*columns, text_array([JOINT])[0])


def are_blank(rows: Any) -> np.ndarray:
    """Which of `as_rows` have no filled cell."""
    return matching(rows, BLANK)


def without(table: Any, numbers: np.ndarray, notes: Notes, *marks: np.ndarray) -> tuple[Any, Any]:
    """A table and its rows' numbers, without the marked blank rows, headers and comments."""
    for reason, are_such in zip(("blank", "the header again", "comments"), marks, strict=False):
        notes.left_out[reason] += int(are_such.sum())
    are_kept = ~np.any(marks, axis=0)
    if are_kept.all():
        return table, numbers
    return table.filter(as_arrow(are_kept)), numbers[are_kept]
