"""Columns that say whether a model passed or failed each case, in place of labels and answers."""

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.labels import Coded, Label, label_key
from rpb_jax.data.messages import listing, quote
from rpb_jax.data.spelling import MISSING_LABELS, is_marker

# They are counted as a model's answers where the truth is always "pass". No certificate shows that.
OUTCOMES = ("pass", "fail")
_SPELLINGS = {
    **dict.fromkeys(("1", "pass", "passed", "yes", "correct", "right", "ok", "success"), "pass"),
    **dict.fromkeys(
        ("0", "fail", "failed", "no", "incorrect", "wrong", "error", "failure"), "fail"
    ),
}


def read_outcomes(column: Coded, name: str) -> Coded:
    """The column as `OUTCOMES`, with None for a missing one. Refuses any other value."""
    unknown = [value for value in column.values[:1000] if not _is_readable(value)]
    if unknown or len(column.values) > 1000:
        raise RpbError(
            f"{quote(name)} holds {listing(unknown or column.values, 3)}, which is neither a pass "
            "nor a fail: write pass or fail, true or false, or 1 or 0. A score needs a threshold "
            "that was not chosen on these rows."
        )
    values = tuple(None if value is None else _look_up(value) for value in column.values)
    if not any(values):
        raise RpbError(f"{quote(name)} is empty: give a pass or a fail for each row.")
    return Coded(values, column.codes).merged(str)


def expect_passes(rows: int) -> Coded:
    """What the outcomes of so many rows are held against."""
    return Coded(OUTCOMES[:1], np.zeros(rows, np.int32))


def _look_up(value: Label) -> str | None:
    return _SPELLINGS.get(label_key(value).casefold())


def _is_readable(value: Label | None) -> bool:
    return value is None or _look_up(value) is not None or is_marker(str(value), MISSING_LABELS)
