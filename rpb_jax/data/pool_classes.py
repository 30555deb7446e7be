"""The classes of a comparison, and how its answers and labels are matched with them."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import labels, limits
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import Doubt, listing, quote, warn
from rpb_jax.data.pool import Values
from rpb_jax.data.spelling import MISSING_LABELS, as_number, is_marker

# What a labeller writes if the truth is no class, so that both models err.
NONE_OF_THESE = "none of these"
# The index of such a label, and of a model's failure to answer.
NO_CLASS = -1
# A labeller's way to skip a row, which must not make a model that says the same look right.
_HESITATIONS = ("unsure", "not sure", "unclear", "skip")


def classes_in_answers(answers: Mapping[str, Coded]) -> tuple[Label, ...]:
    """The classes that the models name. Labels have no say: a typo among them is no class."""
    found: dict[str, Label] = {}
    for name, column in answers.items():
        _check_for_numbers(name, column)
        for value in column.values:
            if not _is_blank(value):
                found.setdefault(labels.class_key(value), value)
    if not found:
        raise RpbError(f"{listing(answers)} hold no answer.")
    values = list(found.values())
    return tuple(values) if len(values) == 1 else labels.classes_of(labels.label_array(values))


def doubt_classes(classes: Sequence[Label]) -> Iterator[Doubt]:
    """Classes that were read from the answers, and may be none."""
    yield from labels.doubts_about(classes)
    hesitations = [name for name in classes if str(name).casefold() in _HESITATIONS]
    if hesitations:
        yield Doubt(
            f"A model answers {quote(hesitations[0])}, which a labeller may write for a row that "
            "is skipped: list the true classes in --classes",
            "classes",
        )


def index_answers(column: Coded, classes: Sequence[Label]) -> np.ndarray:
    """Each row's answer as a class index, or `NO_CLASS`."""
    return _find_classes(column.values, classes)[column.codes]


def doubt_failures(name: str, has_failed: np.ndarray, expected: str) -> Iterator[Doubt]:
    """Stored answers that are missing or unreadable. As errors, lost ones would skew the result."""
    if has_failed.any():
        yield Doubt(
            f"{has_failed.sum():,} of the answers in {quote(name)} are missing or not {expected}, "
            f"the first in row {has_failed.argmax():,} (counted from 0). Restore any that were "
            "lost, and list any further class in --classes: only a model's own failures to answer "
            "may count as its errors",
            "expected",
            name,
        )


def index_labels(
    column: Values, rows: np.ndarray, classes: Sequence[Label], further: Sequence[Label], where: str
) -> np.ndarray:
    """The labels of some rows as class indices or a regression's numbers; NaN where missing.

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
    extra = [*further, NONE_OF_THESE]
    is_new = _find_classes(extra, classes) < 0
    known = [*classes, *itertools.compress(extra, is_new)]
    exact = _find_classes(values, known)
    by_folded = _index_without_case(known)
    indices = np.full(len(values), np.nan)
    for place, value in enumerate(values):
        index = exact[place] if exact[place] >= 0 else by_folded.get(_fold(value), -1)
        if index >= 0:
            indices[place] = index if index < len(classes) else NO_CLASS
    is_stray = np.isnan(indices) & ~np.array([_is_blank(value) for value in values], bool)
    if is_stray.any():
        strays = [values[place] for place in np.flatnonzero(is_stray)]
        warn(
            f"{where}: labels that are no class count as missing: {is_stray[codes].sum():,} "
            f"({listing(strays, 4)}). The classes are {listing(classes)}. If the truth is none of "
            f"them, write {quote(NONE_OF_THESE)}, or list it in --classes."
        )
    return indices[codes]


def _find_classes(values: Sequence[Label | None], classes: Sequence[Label]) -> np.ndarray:
    positions = np.full(len(values), NO_CLASS, np.int32)
    is_given = np.array([value is not None for value in values], bool)
    given = [value for value in values if value is not None]
    positions[is_given] = labels.class_positions(labels.label_array(given), classes)
    return positions


def _index_without_case(classes: Sequence[Label]) -> dict[str, int]:
    """A spreadsheet capitalises what is typed. That is undone where it can mean only one class."""
    times = collections.Counter(map(_fold, classes))
    return {_fold(name): index for index, name in enumerate(classes) if times[_fold(name)] == 1}


def _fold(value: Label | None) -> str:
    return "" if value is None else labels.label_key(value).removeprefix("'").casefold()


def _is_blank(value: Label | None) -> bool:
    return value is None or is_marker(str(value), MISSING_LABELS)


def _check_for_numbers(name: str, column: Coded) -> None:
    """Refuses scores and measurements, before millions of them are taken for classes."""
    first = [value for value in column.values[:1000] if not _is_blank(value)]
    numbers = np.array([as_number(str(value).replace(",", ".")) for value in first])
    has_fractions = bool(first) and np.isfinite(numbers).all() and np.any(numbers % 1 > 0)
    if has_fractions or len(column.values) > limits.MAX_CLASSES:
        raise RpbError(
            f"{quote(name)} seems to hold no classes ({listing(first, 3)}): turn scores into "
            "classes first, give a regression its --loss, or list the classes in --classes."
        )
