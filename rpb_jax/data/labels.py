"""The user's labels, their classes, and how the two are matched."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.data import limits
from rpb_jax.data.messages import listing, quote, refusing, warn
from rpb_jax.data.table import FLOAT32_MAX, clean_text, number_text
from rpb_jax.errors import RpbError

Label = bool | int | float | str

# With a leading zero it is a code, such as 007, and stays text.
_WHOLE_NUMBER = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,99}))(?:\.0*)?")
_TRUTH_VALUES = {"true": True, "false": False}
_MOST_FRACTIONAL_CLASSES = 50


class Coded(NamedTuple):
    """A column as its different values and, for each row, the position of its value among them."""

    values: tuple[Any, ...]
    codes: np.ndarray


def label_from_text(text: str) -> Label:
    text = clean_text(text)
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return int(whole[1])
    return _TRUTH_VALUES.get(text.lower(), text)


def label_key(label: Label) -> str:
    """What labels are compared by: 1, 1.0 and "1" are one class, as file formats blur them."""
    if isinstance(label, str):
        label = label_from_text(label)
    if isinstance(label, int):
        return str(int(label))
    return number_text(label) if isinstance(label, float) else label


def label_array(labels: Sequence[Label]) -> np.ndarray:
    """The labels in one plain dtype that changes none of them; text if there is no other."""
    if all(isinstance(label, bool) for label in labels):
        return np.array(labels, bool)
    if all(isinstance(label, int) for label in labels):
        for dtype in (np.int64, np.uint64):
            if all(np.iinfo(dtype).min <= int(label) <= np.iinfo(dtype).max for label in labels):
                return np.array(labels, dtype)
    elif all(isinstance(x, float) or (isinstance(x, int) and abs(x) <= 2**53) for x in labels):
        return np.array(labels, np.float64)
    return np.array([str(x) if isinstance(x, str | bool) else label_key(x) for x in labels], str)


def _plain(value: object) -> Label | None:
    """A Python label; None for one that is missing or is no label."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode("utf-8", "backslashreplace")
    if isinstance(value, str):
        return clean_text(value) or None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int) else None


def as_labels(y: Any, where: str, place: Callable[[int], str] | None = None) -> np.ndarray:
    """Checked labels: a vector, or numbers with several values a row for a regression."""
    with refusing((ValueError, TypeError), f"{where} is not an array", "give one label a row"):
        # NumPy would turn a NaN in a list of strings into the class "nan".
        labels = np.array(y, object) if isinstance(y, list | tuple) else np.asarray(y)
        if labels.dtype == object and labels.ndim > 1 and labels.shape[1:] != (1,):
            labels = np.asarray(y)
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    is_text = labels.dtype.kind in "OUST"
    if labels.ndim == 0 or not (labels.ndim == 1 if is_text else labels.dtype.kind in "biuf"):
        raise RpbError(
            f"{where} has shape {labels.shape} and type {labels.dtype}: give one number or "
            "string for each example."
        )

    def refuse_any(bad: np.ndarray) -> None:
        if bad.any():
            row = int(np.argwhere(bad)[0, 0])
            raise RpbError(
                f"{place(row) if place else f'{where}[{row}]'}: the label is missing, infinite, "
                "or neither a number nor a string; correct or remove that example."
            )

    if np.ma.is_masked(y):
        refuse_any(np.ma.getmaskarray(y))
    if is_text:
        plain = [_plain(value) for value in labels.tolist()]
        refuse_any(np.array([value is None for value in plain], bool))
        labels = label_array([value for value in plain if value is not None])
    if labels.dtype.kind == "f":
        refuse_any(~(np.abs(labels.astype(np.float64)) <= FLOAT32_MAX))
    return labels


def _check_one_a_row(labels: np.ndarray) -> None:
    if labels.ndim != 1:
        raise RpbError(
            f"The labels have shape {labels.shape}: give one class for each example (for one-hot "
            "labels, y.argmax(axis=1))."
        )


def checked_classes(classes: Iterable[object]) -> tuple[Label, ...]:
    given = [] if isinstance(classes, str) else list(classes)
    plain = tuple(label for label in map(_plain, given) if label is not None)
    if not 2 <= len(given) <= limits.MAX_CLASSES or len(set(map(label_key, plain))) != len(given):
        raise RpbError(
            f"The classes must be a list of 2 to {limits.MAX_CLASSES:,} different numbers or "
            f"strings, not {quote(given or classes)}."
        )
    return plain


def declared_classes(classes: Iterable[object], labels: np.ndarray) -> tuple[Label, ...]:
    """The declared classes, as numbers if a command line gave numeric labels as text."""
    plain = checked_classes(classes.tolist() if hasattr(classes, "tolist") else classes)
    if labels.dtype.kind == "U":
        return plain
    return tuple(label_from_text(label) if isinstance(label, str) else label for label in plain)


def observed_classes(labels: np.ndarray) -> tuple[Label, ...]:
    _check_one_a_row(labels)
    values, counts = np.unique(labels, return_counts=True)
    distinct = values.tolist()
    if labels.dtype.kind == "f":
        if all(label.is_integer() for label in distinct):
            distinct = [int(label) for label in distinct]
        elif len(distinct) > _MOST_FRACTIONAL_CLASSES:
            raise RpbError(
                f"The labels are {len(distinct):,} different fractions, which look like "
                "measurements: check --label_column, declare the classes, or use a regression loss."
            )
    classes = tuple({label_key(label): label for label in distinct}.values())
    if len(classes) < 2:
        raise RpbError(
            f"Every example has the label {quote(classes[0])}: check the labels, or declare the "
            "classes."
        )
    if len(classes) > limits.MAX_CLASSES:
        raise RpbError(
            f"The labels take {len(classes):,} values, over the limit of {limits.MAX_CLASSES:,} "
            "classes: check --label_column."
        )
    if labels.dtype.kind == "U":
        _warn_of_stray_labels(distinct, counts)
    return classes


def _warn_of_stray_labels(texts: list[str], counts: np.ndarray) -> None:
    folded: dict[str, str] = {}
    for text in texts:
        if (other := folded.setdefault(text.casefold(), text)) != text:
            warn(f"The labels {listing([other, text])} differ only in case and are two classes.")
            break
    if counts.min() == 1 and counts.mean() >= 10:
        warn(
            f"The label {quote(texts[counts.argmin()])} occurs once and is a class of its own: "
            "correct it if it is a typo, a row of units or totals, or the end of a truncated file."
        )


def class_indices(labels: np.ndarray, classes: Sequence[Label]) -> np.ndarray:
    """Each label's position among the classes; -1, with a warning, if it has none."""
    _check_one_a_row(labels)
    positions = {label_key(label): index for index, label in enumerate(classes)}
    distinct, which = np.unique(labels, return_inverse=True)
    known = np.array([positions.get(label_key(x), -1) for x in distinct.tolist()], np.int32)
    indices = known[which]
    if (known < 0).any():
        warn(
            f"{np.sum(indices < 0):,} of {len(labels):,} examples have a label that is not among "
            f"the classes ({listing(distinct[known < 0].tolist())}); they count as errors."
        )
    return indices


def regression_targets(labels: np.ndarray) -> np.ndarray:
    with refusing((ValueError,), "The labels are not numbers", "a regression needs numbers"):
        return as_labels(labels.astype(np.float64), "y").astype(np.float32)
