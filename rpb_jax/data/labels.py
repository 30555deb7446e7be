"""The user's labels, their classes, and how the two are matched."""

import decimal
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError, encodable
from rpb_jax.data import limits
from rpb_jax.data.messages import Doubt, listing, quote, refusing, warn
from rpb_jax.data.spelling import (
    FLOAT32_MAX,
    WHOLE_NUMBER,
    as_number,
    clean_text,
    code_text,
    number_text,
)

Label = bool | int | float | str

UNLABELLED = (-1, -100)
LEAVING_OUT = (
    "Leave such rows out only if they are a random part of all: otherwise the certificate does not "
    "hold for new examples"
)

_FRACTION = re.compile(r"[+-]?[0-9]*[.,][0-9]+(e[+-]?[0-9]+)?", re.IGNORECASE)
# As numpy.savetxt writes every number.
_FULL_PRECISION = re.compile(r"-?[0-9]\.[0-9]{6,}e[+-][0-9]{2,3}")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+")
_FRACTION_OR_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_TRUTH_VALUES = {"true": True, "false": False}
_MOST_FRACTIONAL_CLASSES = 50


class MissingLabelsError(RpbError):
    """Some rows have no label. `is_missing` marks them."""

    is_missing: np.ndarray


class Coded(NamedTuple):
    """A column as its different values and, for each row, the position of its value among them."""

    values: Any
    codes: np.ndarray

    def at(self, rows: np.ndarray) -> "Coded":
        """The column of some rows, without the values that only the others have."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Coded(tuple(self.values[i] for i in used.tolist()), codes)

    def merged(self, key: Callable[[Any], object]) -> "Coded":
        """The column in which values with the same key are one, under its first spelling."""
        if set(map(type, self.values)) == {int} and len(set(self.values)) == len(self.values):
            return self  # Much faster, for millions of identifiers.
        positions: dict[object, int] = {}
        keys = (None if value is None else key(value) for value in self.values)
        moved = np.fromiter((positions.setdefault(k, len(positions)) for k in keys), np.int32)
        firsts = np.unique(moved, return_index=True)[1]
        return Coded(tuple(self.values[i] for i in firsts.tolist()), moved[self.codes])


def label_from_text(text: str) -> Label:
    text = clean_text(text)
    if whole := WHOLE_NUMBER.fullmatch(text):
        return int(whole[1])
    return _TRUTH_VALUES.get(text.lower(), text)


def label_from_number(numeral: str) -> Label:
    """The label for a number that its source stores as one."""
    return int(whole[1]) if (whole := WHOLE_NUMBER.fullmatch(numeral)) else float(numeral)


def label_from_cell(text: str, decimal_comma: bool) -> Label:
    """A cell of a text file: a number if it is written as that number would be, or else a text.

    So 1E2, 1.10 and 007 stay what they are, and come back as they were written.
    """
    if decimal_comma and _FRACTION_OR_THOUSANDS.fullmatch(text):
        return text
    is_comma = decimal_comma and _DECIMAL_COMMA.fullmatch(text)
    numeral = text.replace(",", ".") if is_comma else text
    if whole := WHOLE_NUMBER.fullmatch(numeral):
        return int(whole[1])
    if _FULL_PRECISION.fullmatch(numeral):
        return label_from_number(number_text(float(numeral)))
    if _FRACTION.fullmatch(numeral) and "," not in numeral and repr(float(numeral)) == numeral:
        return float(numeral)
    return _TRUTH_VALUES.get(text.lower(), text)


def class_key(label: Label) -> str:
    """What tells classes apart: their spelling, except that 1, 1.0 and "1" are one class."""
    return code_text(label) if isinstance(label, str) else label_key(label)


def label_key(label: Label) -> str:
    """What stays of a label in every file format: stray spaces go, and "true" is 1."""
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


def is_scalar_array(value: object) -> bool:
    """Whether it is an array without axes, as a loop over a vector of JAX or PyTorch gives."""
    return not isinstance(value, np.generic) and getattr(value, "shape", None) == ()


def _plain(value: object) -> Label | None:
    """A Python label; None for one that is missing or is no label."""
    if is_scalar_array(value):
        value = np.asarray(value)[()]
    if isinstance(value, np.float16 | np.float32):
        value = float(str(value))  # 0.1, and not 0.10000000149011612
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, decimal.Decimal):
        value = label_from_number(str(value)) if value.is_finite() else None
    if hasattr(value, "closed_left"):  # an interval, as pandas.cut makes them
        value = str(value)
    if isinstance(value, bytes):
        value = value.decode("utf-8", "backslashreplace")
    if isinstance(value, str):
        return encodable(value) if clean_text(value) else None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int) else None


def as_labels(y: Any, where: str) -> np.ndarray:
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
            is_missing = np.count_nonzero(bad.reshape(len(bad), -1), axis=1) > 0
            error = MissingLabelsError(
                f"{where}[{is_missing.argmax()}]: the label is missing, infinite, or neither a "
                f"number nor a string, in {is_missing.sum():,} of {len(bad):,} rows: correct it. "
                f"{LEAVING_OUT}."
            )
            error.is_missing = is_missing
            raise error

    if np.ma.is_masked(y):
        refuse_any(np.ma.getmaskarray(y))
    is_plain = labels.dtype.kind == "U" and all(_plain(x) == x for x in np.unique(labels).tolist())
    if is_text and not is_plain:
        cells = labels.tolist()
        # Other values than texts stay apart, since 1, 1.0 and True compare equal.
        are_texts = set(map(type, cells)) == {str}
        values, codes = coded(cells) if are_texts else Coded(tuple(cells), np.arange(len(cells)))
        plain = [_plain(value) for value in values]
        refuse_any(np.array([value is None for value in plain], bool)[codes])
        labels = label_array([value for value in plain if value is not None])[codes]
    if labels.dtype.kind == "f":
        refuse_any(~(np.abs(labels.astype(np.float64)) <= FLOAT32_MAX))
    return labels


def coded(values: list[Any]) -> Coded:
    """Values of one type, each once and in order of appearance."""
    positions: dict[Any, int] = {}
    codes = [positions.setdefault(value, len(positions)) for value in values]
    return Coded(tuple(positions), np.array(codes, np.int32))


def check_one_a_row(shape: tuple[int, ...]) -> None:
    """Refuses labels of this shape if each row has several."""
    if shape[1:] not in ((), (1,)):
        raise RpbError(
            f"The labels have shape {shape}: give one class for each example (for one-hot "
            "labels, y.argmax(axis=1))."
        )


def checked_classes(classes: Iterable[object]) -> tuple[Label, ...]:
    given = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else []
    plain = tuple(label for label in map(_plain, given) if label is not None)
    if not 2 <= len(given) <= limits.MAX_CLASSES or len(set(map(class_key, plain))) != len(given):
        raise RpbError(
            f"The classes must be a list of 2 to {limits.MAX_CLASSES:,} different numbers or "
            f"strings, not {quote(given or classes)}."
        )
    return plain


def classes_of(labels: np.ndarray, declared: Iterable[object] | None = None) -> tuple[Label, ...]:
    """The declared classes, or else those that occur among the labels."""
    return _observed_classes(labels) if declared is None else _declared_classes(declared, labels)


def _declared_classes(classes: Iterable[object], labels: np.ndarray) -> tuple[Label, ...]:
    """The declared classes, as numbers if a command line gave numeric labels as text."""
    plain = checked_classes(
        np.ravel(np.asarray(classes)) if hasattr(classes, "tolist") else classes
    )
    if labels.dtype.kind == "U":
        return plain
    return tuple(label_from_text(label) if isinstance(label, str) else label for label in plain)


def narrow_float_dtype(labels: np.ndarray, classes: Sequence[Label]) -> str | None:
    """The labels' type, if predictions must have it to compare equal: 0.1 in float32 is not 0.1."""
    if labels.dtype.name in ("float16", "float32") and label_array(classes).dtype.kind == "f":
        return labels.dtype.name
    return None


def _observed_classes(labels: np.ndarray) -> tuple[Label, ...]:
    check_one_a_row(labels.shape)
    values = np.unique(labels)
    distinct = values.tolist()
    if labels.dtype.kind == "f":
        if all(label.is_integer() for label in distinct):
            distinct = [int(label) for label in distinct]
        else:
            distinct = [float(str(value)) for value in values]
    if _look_like_measurements(distinct):
        raise RpbError(
            f"The labels are {len(distinct):,} different fractions, which look like "
            "measurements: check --label_column, declare the classes, or use a regression loss."
        )
    key = _class_key_without_spaces
    spellings: dict[str, Label] = {}
    for label in distinct:
        if key(label) not in spellings or key(label) == class_key(label):
            spellings[key(label)] = label
    classes = tuple(label for label in distinct if spellings[key(label)] is label)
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
    return classes


def _class_key_without_spaces(label: Label) -> str:
    return class_key(clean_text(label) if isinstance(label, str) else label)


def _look_like_measurements(distinct: list[Label]) -> bool:
    if len(distinct) <= _MOST_FRACTIONAL_CLASSES:
        return False
    if isinstance(distinct[0], str):
        return 2 * sum(bool(_FRACTION.fullmatch(str(x))) for x in distinct) > len(distinct)
    return isinstance(distinct[0], float)


def doubts_about(classes: Sequence[Label]) -> Iterator[Doubt]:
    """Classes that were read from the labels, and may be none."""
    folded: dict[str, Label] = {}
    are_truths = set(map(label_key, classes)) <= {"0", "1"}
    for label in classes:
        key = label_key(label) if are_truths else clean_text(str(label)).casefold()
        if (other := folded.setdefault(key, label)) != label:
            yield Doubt(
                f"The labels {listing([other, label])} differ only in case, or as True and 1 do: "
                "spell each class in one way, or list both in --classes if they are two",
                "classes",
            )
            break
    numbers = sorted(n for n in (as_number(label_key(c)) for c in classes) if not math.isnan(n))
    if len(numbers) == len(classes) > 2 and numbers[0] in UNLABELLED and numbers[1] >= 0:
        yield Doubt(
            f"The label {numbers[0]:.0f} often marks unlabelled examples: label them, or list it "
            f"in --classes if it is a class. {LEAVING_OUT}",
            "classes",
        )


def lone_labels(counts: Mapping[str, int]) -> Iterator[str]:
    """A warning of a class of one example. It can make a bound higher, but not false."""
    lone = [name for name, count in counts.items() if count == 1 and math.isnan(as_number(name))]
    if lone and sum(counts.values()) >= 10 * len(counts):
        yield (
            f"The label {quote(lone[0])} occurs once and is a class of its own: correct it if it "
            "is a typo, a row of units, or the end of a truncated file."
        )


def class_positions(distinct: np.ndarray, classes: Sequence[Label]) -> np.ndarray:
    """Each label's position among the classes, or -1. The exact spelling comes first."""
    exact = {class_key(label): index for index, label in enumerate(classes)}
    blurred = {label_key(label): index for index, label in enumerate(classes)}

    def position(value: np.generic) -> int:
        label = value.item()
        found = exact.get(class_key(label), blurred.get(label_key(label)))
        if found is None and isinstance(value, np.floating):
            found = exact.get(class_key(float(str(value))))
        return -1 if found is None else found

    return np.array([position(value) for value in distinct], np.int32)


def class_indices(labels: np.ndarray, classes: Sequence[Label]) -> np.ndarray:
    """Each label's position among the classes; -1, with a warning, if it has none."""
    check_one_a_row(labels.shape)
    distinct, which = np.unique(labels, return_inverse=True)
    known = class_positions(distinct, classes)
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
