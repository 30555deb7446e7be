"""The classes of a comparison, and how its answers and labels are matched with them."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import labels, limits
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import Doubt, itemize, quote, warn
from rpb_jax.data.named_columns import is_missing_class
from rpb_jax.data.pool import PoolValues
from rpb_jax.data.spelling import parse_float

# What a labeller writes if the truth is no class, so that both models err.
NONE_OF_THESE = "none of these"
# The index of such a label, and of a model's failure to answer.
NO_CLASS = -1
# A labeller's way to skip a row, which must not make a model that says the same look right.
_HESITATIONS = ("unsure", "not sure", "unclear", "skip")
# The first values of a column show whether it holds numbers. It may have millions.
_VALUES_LOOKED_AT = 1000


def find_answered_classes(answers: Mapping[str, Coded]) -> tuple[Label, ...]:
    """Returns the classes that the models answer. A typo among the labels must make no class."""
    found: dict[str, Label] = {}
    for name, column in answers.items():
        _refuse_measurements(name, column)
        for value in column.values:
            if not is_missing_class(value):
                found.setdefault(labels.make_class_key(value), value)
    if not found:
        raise RpbError(f"{itemize(answers)} hold no answer.")
    values = list(found.values())
    return (
        tuple(values)
        if len(values) == 1
        else labels.determine_classes(labels.make_label_array(values))
    )


def doubt_classes(classes: Sequence[Label]) -> Iterator[Doubt]:
    """Yields reasons to refuse values that the models answer, but that may not be classes."""
    yield from labels.find_doubtful_classes(classes)
    hesitations = [name for name in classes if str(name).casefold() in _HESITATIONS]
    if hesitations:
        yield Doubt(
            f"A model answers {quote(hesitations[0])}, which a labeller may write for a row that "
            "is skipped: list the true classes in --classes",
            declaration="classes",
        )


def index_answers(column: Coded, classes: Sequence[Label]) -> np.ndarray:
    """Returns each row's answer as a class index, or `NO_CLASS`."""
    return _index_classes(column.values, classes)[column.codes]


def doubt_failures(name: str, has_failed: np.ndarray, expected: str) -> Iterator[Doubt]:
    """Yields a reason to refuse if any of a model's stored answers are missing or unreadable.

    They may have been lost on the way, and would then skew the result if they counted as errors.
    `expected` says in words what an answer should be.
    """
    if has_failed.any():
        yield Doubt(
            f"{has_failed.sum():,} of the answers in {quote(name)} are missing or not {expected}, "
            f"the first in row {has_failed.argmax():,} (counted from 0). Restore any that were "
            "lost, and list any further class in --classes: only a model's own failures to answer "
            "may count as its errors",
            declaration="expected",
            column=name,
        )


def index_labels(
    column: PoolValues,
    rows: np.ndarray,
    classes: Sequence[Label],
    further: Sequence[Label],
    where: str,
) -> np.ndarray:
    """Returns some rows' labels as class indices or a regression's numbers; NaN where missing.

    "None of these" becomes `NO_CLASS`. Any other text that is no class is missing, with a warning.

    Args:
      column: The labels as they were read.
      rows: Those of its rows that are wanted.
      classes: The comparison's classes.
      further: Declared classes. Those that are not among `classes` count as "none of these".
      where: The labels' source, for a warning.
    """
    if not isinstance(column, Coded):
        numbers = column[rows, 0]
        return np.where(np.isfinite(numbers), numbers, np.nan)
    used, codes = np.unique(column.codes[rows], return_inverse=True)
    values = [column.values[code] for code in used.tolist()]
    indices = _match_entered_labels(values, classes, further)
    is_blank = np.array([is_missing_class(value) for value in values], bool)
    is_stray = np.isnan(indices) & ~is_blank
    if is_stray.any():
        strays = [values[place] for place in np.flatnonzero(is_stray)]
        warn(
            f"{where}: labels that are no class count as missing: {is_stray[codes].sum():,} "
            f"({itemize(strays, most=4)}). The classes are {itemize(classes)}. If the truth is "
            f"none of them, write {quote(NONE_OF_THESE)}, or list it in --classes."
        )
    return indices[codes]


def _match_entered_labels(
    values: Sequence[Label | None], classes: Sequence[Label], further: Sequence[Label]
) -> np.ndarray:
    """Returns each value's index among `classes`, in whatever case it was typed.

    "None of these" and a `further` class get `NO_CLASS`, and anything else gets NaN.
    """
    others = [*further, NONE_OF_THESE]
    is_new = _index_classes(others, classes) < 0
    known = [*classes, *itertools.compress(others, is_new)]
    exact_indices = _index_classes(values, known)
    index_by_folded = _index_without_case(known)
    indices = np.full(len(values), np.nan)
    for place, value in enumerate(values):
        index = exact_indices[place]
        if index < 0:
            index = index_by_folded.get(_fold_label(value), -1)
        if index >= len(classes):
            indices[place] = NO_CLASS
        elif index >= 0:
            indices[place] = index
    return indices


def _index_classes(values: Sequence[Label | None], classes: Sequence[Label]) -> np.ndarray:
    """Returns each value's index among the classes, or `NO_CLASS`."""
    positions = np.full(len(values), NO_CLASS, np.int32)
    is_given = np.array([value is not None for value in values], bool)
    given = [value for value in values if value is not None]
    positions[is_given] = labels.find_class_positions(labels.make_label_array(given), classes)
    return positions


def _index_without_case(classes: Sequence[Label]) -> dict[str, int]:
    """Maps each class in lower case to its index, since a spreadsheet capitalises what is typed.

    Classes that differ only in case are left out: those must be typed exactly.
    """
    times = collections.Counter(map(_fold_label, classes))
    return {
        _fold_label(name): index
        for index, name in enumerate(classes)
        if times[_fold_label(name)] == 1
    }


def _fold_label(value: Label | None) -> str:
    """Returns the label in lower case, without the apostrophe that guards against formulas."""
    return "" if value is None else labels.make_label_key(value).removeprefix("'").casefold()


def _refuse_measurements(name: str, column: Coded) -> None:
    """Refuses scores and measurements, before millions of them are taken for classes."""
    first = [value for value in column.values[:_VALUES_LOOKED_AT] if not is_missing_class(value)]
    numbers = np.array([parse_float(str(value).replace(",", ".")) for value in first])
    has_fractions = bool(first) and np.isfinite(numbers).all() and np.any(numbers % 1 > 0)
    if has_fractions or len(column.values) > limits.MAX_CLASSES:
        raise RpbError(
            f"{quote(name)} seems to hold no classes ({itemize(first, most=3)}): turn scores into "
            "classes first, give a regression its --loss, or list the classes in --classes."
        )
