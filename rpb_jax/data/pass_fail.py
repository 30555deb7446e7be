"""Columns that say whether a model passed or failed each case, in place of labels and answers.

They are counted as the answers of a classifier on rows whose label is always "pass", so that a fail
is an error. The certificate does not show these two classes.
"""

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.labels import Coded, Label, make_label_key
from rpb_jax.data.messages import itemize, quote
from rpb_jax.data.named_columns import is_missing_class

PASS_FAIL_CLASSES = ("pass", "fail")

_WORDS_FOR_PASS = ("1", "pass", "passed", "yes", "correct", "right", "ok", "success")
_WORDS_FOR_FAIL = ("0", "fail", "failed", "no", "incorrect", "wrong", "error", "failure")
# A column with more different values holds something else, and is refused without reading them all.
_MOST_PASS_FAIL_VALUES = 1000


def read_passes(column: Coded, name: str) -> Coded:
    """Returns the column as "pass", "fail" and None for a missing value. Refuses anything else."""
    unknown = [
        value
        for value in column.values[:_MOST_PASS_FAIL_VALUES]
        if _read_pass_or_fail(value) is None and not is_missing_class(value)
    ]
    if unknown or len(column.values) > _MOST_PASS_FAIL_VALUES:
        raise RpbError(
            f"{quote(name)} holds {itemize(unknown or column.values, most=3)}, which is neither "
            "a pass nor a fail: write pass or fail, true or false, or 1 or 0. A score needs a "
            "threshold that was not chosen on these rows."
        )
    values = tuple(map(_read_pass_or_fail, column.values))
    if not any(values):
        raise RpbError(f"{quote(name)} is empty: give a pass or a fail for each row.")
    return Coded(values, column.codes).merge_by(str)


def label_all_as_pass(n_rows: int) -> Coded:
    """Returns the labels that passes and fails are compared with: "pass" in every row."""
    return Coded(("pass",), np.zeros(n_rows, np.int32))


def _read_pass_or_fail(value: Label | None) -> str | None:
    """Returns "pass" or "fail" for a value that means one, such as "yes" or 0; or else None."""
    if value is None:
        return None
    word = make_label_key(value).casefold()  # True and False become "1" and "0".
    if word in _WORDS_FOR_PASS:
        return "pass"
    if word in _WORDS_FOR_FAIL:
        return "fail"
    return None
