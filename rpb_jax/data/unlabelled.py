"""Rows without a label. They are left out, with a doubt that only a declaration settles."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from rpb_jax.data import spelling
from rpb_jax.data.cells import STORED_NUMBER, Cells, as_arrow, match_fully, tidy_cell
from rpb_jax.data.messages import Doubt, Remedy, quote
from rpb_jax.data.parsing import get_label_markers
from rpb_jax.data.table import RawTable

if TYPE_CHECKING:
    import pyarrow as pa

# Under this reason a `Reading` counts them among the rows that were left out.
UNLABELLED_REASON = "without a label"
_IF_MARKER_IS_A_CLASS = Remedy("If that is a class, and marks nothing,", "missing", "")


def make_unlabelled_doubt(
    first: str, count: int, total: int, remedies: tuple[Remedy, ...] = ()
) -> Doubt:
    """Makes the reason to refuse `count` of `total` rows without a label. `first` describes one."""
    cause = (
        f"{first}, and {count:,} of {total:,} rows have no label for that reason. Label them, "
        "since a certificate on the others may not hold for new examples"
    )
    return Doubt(cause, declaration="missing_at_random", remedies=remedies)


def leave_out_unlabelled(raw: RawTable, key: str) -> RawTable:
    """Leaves out the rows in which the column of labels is empty, or marks a missing value.

    The table's notes then count them, and have a reason to refuse the data unless the user declares
    them a random part. If no row has a label, all stay, for the parser to refuse.
    """
    cells = raw.get_cells(key)
    distinct, codes = cells.find_distinct()
    markers = get_label_markers(raw)
    texts = _read_possible_markers(cells, distinct, markers)
    empty_codes = [code for code, text in texts.items() if not text]
    marker_codes = [
        code for code, text in texts.items() if text and spelling.is_marker(text, markers)
    ]
    is_empty = np.isin(codes, empty_codes)
    is_marked = np.isin(codes, marker_codes)
    is_missing = is_empty | is_marked
    if is_missing.all() or not is_missing.any():
        return raw

    def make_doubt(is_affected: np.ndarray, remedies: tuple[Remedy, ...]) -> Doubt:
        row = np.argmax(is_affected)
        first = f"{cells.describe_place(row)}: {quote(texts[codes[row]])} is a missing value"
        return make_unlabelled_doubt(first, int(is_affected.sum()), len(raw), remedies)

    doubts = list(raw.notes.doubts)
    if is_empty.any():
        doubts.append(make_doubt(is_empty, remedies=()))
    if is_marked.any():
        doubts.append(make_doubt(is_marked, remedies=(_IF_MARKER_IS_A_CLASS,)))
    left_out = raw.notes.left_out.copy()
    left_out[UNLABELLED_REASON] = int(is_missing.sum())
    notes = dataclasses.replace(raw.notes, left_out=left_out, doubts=doubts)
    return dataclasses.replace(raw.take_rows(np.flatnonzero(~is_missing)), notes=notes)


def _read_possible_markers(
    cells: Cells, distinct: "pa.Array", markers: tuple[str, ...]
) -> dict[int, str]:
    """By their positions, the texts of those `distinct` cells that may be empty or a marker."""
    if spelling.parse_marker_numbers(markers):
        positions = np.arange(len(distinct))
    else:
        # No number is a marker, which spares reading millions of them one by one.
        positions = np.flatnonzero(~match_fully(distinct, r"-?\d[\d.,]*"))
    written = cells.convert_to_texts(distinct.take(as_arrow(positions)))
    return {
        position: tidy_cell(text.removeprefix(STORED_NUMBER))
        for position, text in zip(positions.tolist(), written, strict=True)
    }
