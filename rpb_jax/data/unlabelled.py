"""Rows without a label. They are left out, with a doubt that only a declaration settles."""

import dataclasses

import numpy as np

from rpb_jax.data import spelling
from rpb_jax.data.cells import STORED_NUMBER, as_arrow, matching, tidied
from rpb_jax.data.messages import Doubt, Remedy, quote
from rpb_jax.data.parsing import label_markers
from rpb_jax.data.table import RawTable

REASON = "without a label"


def doubt_about(first: str, count: int, total: int, remedies: tuple[Remedy, ...] = ()) -> Doubt:
    """The doubt about `count` rows without a label, where `first` describes the first of them."""
    cause = (
        f"{first}, and {count:,} of {total:,} rows have no label for that reason. Label them, "
        "since a certificate on the others may not hold for new examples"
    )
    return Doubt(cause, "missing_at_random", remedies=remedies)


def leave_out(raw: RawTable, key: str) -> RawTable:
    """The table without the rows in which this column is empty, or marks a missing value.

    If no row has a label, all stay, for the parser to refuse.
    """
    cells = raw.cells(key)
    distinct, which = cells.distinct()
    markers = label_markers(raw)
    is_suspect = np.ones(len(distinct), bool)
    if not spelling.marked_numbers(markers):  # Spares reading millions of numbers one by one.
        is_suspect = ~matching(distinct, r"-?\d[\d.,]*")
    suspects = np.flatnonzero(is_suspect)
    written = cells.texts(distinct.take(as_arrow(suspects)))
    texts = {
        code: tidied(text.removeprefix(STORED_NUMBER))
        for code, text in zip(suspects.tolist(), written, strict=True)
    }
    is_empty = np.isin(which, [code for code, text in texts.items() if not text])
    marked = [code for code, text in texts.items() if text and spelling.is_marker(text, markers)]
    is_marked = np.isin(which, marked)
    is_missing = is_empty | is_marked
    if is_missing.all() or not is_missing.any():
        return raw

    doubts = list(raw.notes.doubts)
    as_a_class = (Remedy("If that is a class, and marks nothing,", "missing", ""),)
    for is_such, remedies in ((is_empty, ()), (is_marked, as_a_class)):
        if is_such.any():
            row = np.argmax(is_such)
            first = f"{cells.place(row)}: {quote(texts[which[row]])} is a missing value"
            doubts.append(doubt_about(first, int(is_such.sum()), len(raw), remedies))
    left_out = raw.notes.left_out.copy()
    left_out[REASON] = int(is_missing.sum())
    notes = dataclasses.replace(raw.notes, left_out=left_out, doubts=doubts)
    return dataclasses.replace(raw.at(np.flatnonzero(~is_missing)), notes=notes)
