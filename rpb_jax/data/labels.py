"""The user's labels, their classes, and how the two are matched."""

import decimal
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rpb_jax.base.errors import RpbError, make_encodable
from rpb_jax.data import limits
from rpb_jax.data.messages import Doubt, itemize, quote, refuse_on, warn
from rpb_jax.data.spelling import (
    FLOAT32_MAX,
    WHOLE_NUMBER,
    clean_text,
    format_exactly,
    normalize_code,
    parse_float,
)

Label = bool | int | float | str

# The labels with which many data sets mark their unlabelled examples.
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
# More different fractions than this are taken for measurements.
_MOST_FRACTIONAL_CLASSES = 50


class MissingLabelsError(RpbError):
    """Some rows have no label. `is_missing` marks them."""

    is_missing: np.ndarray


class Coded(NamedTuple):
    """A column that holds each of its different values once.

    Attributes:
      values: The different values, as a tuple, a list or an Arrow array.
      codes: For each row, the position of its value among them.
    """

    values: Any
    codes: np.ndarray

    def at(self, rows: np.ndarray) -> "Coded":
        """The column of some rows, without the values that only the others have."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Coded(tuple(self.values[code] for code in used.tolist()), codes)

    def merge_by(self, key: Callable[[Any], object]) -> "Coded":
        """Makes one value of all that have the same key, under the first of their spellings."""
        are_integers = set(map(type, self.values)) == {int}
        if are_integers and len(set(self.values)) == len(self.values):
            return self  # Much faster, for millions of identifiers.
        keys = (None if value is None else key(value) for value in self.values)
        new_codes = encode_distinct(keys).codes
        first_spellings = np.unique(new_codes, return_index=True)[1]
        values = tuple(self.values[code] for code in first_spellings.tolist())
        return Coded(values, new_codes[self.codes])


def encode_distinct(values: Iterable[Any]) -> Coded:
    """Numbers the different values in order of appearance. Those that compare equal are one."""
    code_by_value: dict[Any, int] = {}
    codes = (code_by_value.setdefault(value, len(code_by_value)) for value in values)
    code_array = np.fromiter(codes, np.int32)
    return Coded(tuple(code_by_value), code_array)


def parse_label_text(text: str) -> Label:
    """Parses a text as a whole number or a truth value; or keeps it, without stray spaces."""
    text = clean_text(text)
    whole = WHOLE_NUMBER.fullmatch(text)
    if whole:
        return int(whole[1])
    return _TRUTH_VALUES.get(text.lower(), text)


def parse_label_number(numeral: str) -> Label:
    """Parses a label that its source stores as a number: an int if it is whole, or else a float."""
    whole = WHOLE_NUMBER.fullmatch(numeral)
    return int(whole[1]) if whole else float(numeral)


def parse_label_cell(text: str, decimal_comma: bool) -> Label:
    """Parses a text file's cell: as a number only if it is written as that number would be.

    So 1E2, 1.10 and 007 stay texts, and come back as they were written. With `decimal_comma`, 1,5
    is a number, while 1,500 and 1.500 are ambiguous and stay texts.
    """
    if decimal_comma and _FRACTION_OR_THOUSANDS.fullmatch(text):
        return text
    numeral = text
    if decimal_comma and _DECIMAL_COMMA.fullmatch(text):
        numeral = text.replace(",", ".")
    whole = WHOLE_NUMBER.fullmatch(numeral)
    if whole:
        return int(whole[1])
    if _FULL_PRECISION.fullmatch(numeral):
        return parse_label_number(format_exactly(float(numeral)))
    has_decimal_point = _FRACTION.fullmatch(numeral) and "," not in numeral
    if has_decimal_point and repr(float(numeral)) == numeral:
        return float(numeral)
    return _TRUTH_VALUES.get(text.lower(), text)


def make_class_key(label: Label) -> str:
    """What tells classes apart: their spelling, except that 1, 1.0 and "1" are one class."""
    return normalize_code(label) if isinstance(label, str) else make_label_key(label)


def make_label_key(label: Label) -> str:
    """What stays of a label in every file format: stray spaces go, and "true" is 1."""
    if isinstance(label, str):
        label = parse_label_text(label)
    if isinstance(label, int):
        return str(int(label))
    return format_exactly(label) if isinstance(label, float) else label


def make_label_array(labels: Sequence[Label]) -> np.ndarray:
    """Puts labels in an array of bool, int64, uint64 or float64: the first that holds all exactly.

    If none does, as with texts or huge integers, all become texts. Numbers are then written in
    full, and whole ones without a decimal point.
    """
    if all(isinstance(label, bool) for label in labels):
        return np.array(labels, bool)
    if all(isinstance(label, int) for label in labels):
        for dtype in (np.int64, np.uint64):
            bounds = np.iinfo(dtype)
            if all(bounds.min <= int(label) <= bounds.max for label in labels):
                return np.array(labels, dtype)
    elif all(map(_is_exact_in_float64, labels)):
        return np.array(labels, np.float64)
    texts = [
        str(label) if isinstance(label, str | bool) else make_label_key(label) for label in labels
    ]
    return np.array(texts, str)


def _is_exact_in_float64(label: Label) -> bool:
    return isinstance(label, float) or (isinstance(label, int) and abs(label) <= 2**53)


def is_scalar_array(value: object) -> bool:
    """Whether it is an array without axes, as a loop over a vector of JAX or PyTorch gives."""
    return not isinstance(value, np.generic) and getattr(value, "shape", None) == ()


def _as_python_label(value: object) -> Label | None:
    """Converts a value of any library to a `Label`; None if it is missing, infinite or no label."""
    if is_scalar_array(value):
        value = np.asarray(value)[()]
    if isinstance(value, np.float16 | np.float32):
        value = float(str(value))  # 0.1, and not 0.10000000149011612
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, decimal.Decimal):
        value = parse_label_number(str(value)) if value.is_finite() else None
    if hasattr(value, "closed_left"):  # an interval, as pandas.cut makes them
        value = str(value)
    if isinstance(value, bytes):
        value = value.decode("utf-8", "backslashreplace")
    if isinstance(value, str):
        return make_encodable(value) if clean_text(value) else None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int) else None


def as_labels(y: ArrayLike, where: str) -> np.ndarray:
    """Converts the user's labels, which messages call `where`, to an array.

    It is a vector of numbers or of texts, or for a regression it may have several numbers a row.

    Raises:
      MissingLabelsError: If some rows have no label, or an infinite one.
    """
    with refuse_on((ValueError, TypeError), f"{where} is not an array", "give one label a row"):
        # NumPy would turn a NaN in a list of strings into the class "nan".
        labels = np.array(y, object) if isinstance(y, list | tuple) else np.asarray(y)
        has_several_a_row = labels.shape[1:] not in ((), (1,))
        if labels.dtype == object and has_several_a_row:
            labels = np.asarray(y)
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    are_numbers = labels.dtype.kind in "biuf" and labels.ndim >= 1
    are_texts_or_objects = labels.dtype.kind in "OUST" and labels.ndim == 1
    if not (are_numbers or are_texts_or_objects):
        raise RpbError(
            f"{where} has shape {labels.shape} and type {labels.dtype}: give one number or "
            "string for each example."
        )
    if np.ma.is_masked(y):
        _refuse_missing_labels(np.ma.getmaskarray(np.asanyarray(y)), where)
    if are_texts_or_objects and not _are_valid_texts(labels):
        labels = _convert_object_labels(labels, where)
    if labels.dtype.kind == "f":
        is_finite = np.abs(labels.astype(np.float64)) <= FLOAT32_MAX
        _refuse_missing_labels(~is_finite, where)
    return labels


def _are_valid_texts(labels: np.ndarray) -> bool:
    """Whether it is an array of Unicode strings that are all labels as they stand."""
    if labels.dtype.kind != "U":
        return False
    return all(_as_python_label(text) == text for text in np.unique(labels).tolist())


def _convert_object_labels(labels: np.ndarray, where: str) -> np.ndarray:
    """Converts a vector of objects or strings to a plain dtype, and refuses missing labels."""
    cells = labels.tolist()
    if set(map(type, cells)) == {str}:
        column = encode_distinct(cells)
    else:
        # Each is converted by itself, since 1, 1.0 and True compare equal.
        column = Coded(tuple(cells), np.arange(len(cells)))
    converted = [_as_python_label(value) for value in column.values]
    is_missing = np.array([label is None for label in converted], bool)
    _refuse_missing_labels(is_missing[column.codes], where)
    return make_label_array([label for label in converted if label is not None])[column.codes]


def _refuse_missing_labels(is_bad: np.ndarray, where: str) -> None:
    """Raises a `MissingLabelsError` if any entry of the labels is marked as bad."""
    if not is_bad.any():
        return
    is_missing = np.count_nonzero(is_bad.reshape(len(is_bad), -1), axis=1) > 0
    error = MissingLabelsError(
        f"{where}[{is_missing.argmax()}]: the label is missing, infinite, or neither a number nor "
        f"a string, in {is_missing.sum():,} of {len(is_bad):,} rows: correct it. {LEAVING_OUT}."
    )
    error.is_missing = is_missing
    raise error


def check_one_a_row(shape: tuple[int, ...]) -> None:
    """Refuses labels of this shape if each row has several."""
    if shape[1:] not in ((), (1,)):
        raise RpbError(
            f"The labels have shape {shape}: give one class for each example (for one-hot "
            "labels, y.argmax(axis=1))."
        )


def validate_classes(classes: Iterable[object]) -> tuple[Label, ...]:
    """Converts declared classes to labels. There must be at least two, and all must differ."""
    is_list = isinstance(classes, Iterable) and not isinstance(classes, str)
    given = list(classes) if is_list else []
    converted = tuple(label for label in map(_as_python_label, given) if label is not None)
    are_different_labels = len(set(map(make_class_key, converted))) == len(given)
    if not are_different_labels or not 2 <= len(given) <= limits.MAX_CLASSES:
        raise RpbError(
            f"The classes must be a list of 2 to {limits.MAX_CLASSES:,} different numbers or "
            f"strings, not {quote(given or classes)}."
        )
    return converted


def determine_classes(
    labels: np.ndarray, declared: Iterable[object] | None = None
) -> tuple[Label, ...]:
    """Returns the declared classes, or else those that occur among the labels, in sorted order."""
    if declared is None:
        return _collect_observed_classes(labels)
    if hasattr(declared, "tolist"):  # An array, of any library.
        declared = np.ravel(np.asarray(declared))
    classes = validate_classes(declared)
    if labels.dtype.kind == "U":
        return classes
    # A command line gives numeric classes as texts.
    return tuple(parse_label_text(label) if isinstance(label, str) else label for label in classes)


def find_narrow_dtype(labels: np.ndarray, classes: Sequence[Label]) -> str | None:
    """The labels' dtype, if predictions need it to compare equal: 0.1 in float32 is not 0.1."""
    if labels.dtype.name in ("float16", "float32") and make_label_array(classes).dtype.kind == "f":
        return labels.dtype.name
    return None


def _collect_observed_classes(labels: np.ndarray) -> tuple[Label, ...]:
    """The different labels. It refuses them if they are too few, too many, or measurements."""
    check_one_a_row(labels.shape)
    values = np.unique(labels)
    distinct = values.tolist()
    if labels.dtype.kind == "f":
        if all(label.is_integer() for label in distinct):
            distinct = [int(label) for label in distinct]
        else:
            distinct = [float(str(value)) for value in values]  # 0.1, also from float32
    if _look_like_measurements(distinct):
        raise RpbError(
            f"The labels are {len(distinct):,} different fractions, which look like "
            "measurements: check --label_column, declare the classes, or use a regression loss."
        )
    classes = _keep_one_spelling_of_each(distinct)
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


def _keep_one_spelling_of_each(distinct: Sequence[Label]) -> tuple[Label, ...]:
    """Of labels that differ only in stray spaces, keeps one: if possible, one without any."""
    keys = [
        make_class_key(clean_text(label) if isinstance(label, str) else label) for label in distinct
    ]
    kept_by_key: dict[str, int] = {}
    for position, key in enumerate(keys):
        has_no_stray_spaces = key == make_class_key(distinct[position])
        if key not in kept_by_key or has_no_stray_spaces:
            kept_by_key[key] = position
    return tuple(distinct[position] for position in sorted(kept_by_key.values()))


def _look_like_measurements(distinct: list[Label]) -> bool:
    """Whether the different labels are many, and are floats or mostly spell fractions."""
    if len(distinct) <= _MOST_FRACTIONAL_CLASSES:
        return False
    if isinstance(distinct[0], str):
        n_fractions = sum(bool(_FRACTION.fullmatch(str(label))) for label in distinct)
        return 2 * n_fractions > len(distinct)
    return isinstance(distinct[0], float)


def find_doubtful_classes(classes: Sequence[Label]) -> Iterator[Doubt]:
    """Yields reasons to refuse classes that were read from the labels, and may not be meant so.

    Two may be spellings of one class, and one may only mark the unlabelled examples.
    """
    spellings = _find_two_spellings(classes)
    if spellings is not None:
        yield Doubt(
            f"The labels {itemize(spellings)} differ only in case, or as True and 1 do: "
            "spell each class in one way, or list both in --classes if they are two",
            declaration="classes",
        )
    numbers = [parse_float(make_label_key(label)) for label in classes]
    if len(numbers) <= 2 or any(map(math.isnan, numbers)):
        return
    lowest, second_lowest = sorted(numbers)[:2]
    if lowest in UNLABELLED and second_lowest >= 0:
        yield Doubt(
            f"The label {lowest:.0f} often marks unlabelled examples: label them, or list it "
            f"in --classes if it is a class. {LEAVING_OUT}",
            declaration="classes",
        )


def _find_two_spellings(classes: Sequence[Label]) -> tuple[Label, Label] | None:
    """The first two classes that differ only in case, or as True and 1 do."""
    are_truth_values = set(map(make_label_key, classes)) <= {"0", "1"}
    first_by_key: dict[str, Label] = {}
    for label in classes:
        key = make_label_key(label) if are_truth_values else clean_text(str(label)).casefold()
        first = first_by_key.setdefault(key, label)
        if first != label:
            return first, label
    return None


def describe_lone_labels(counts: Mapping[str, int]) -> Iterator[str]:
    """Yields a warning if a text is the label of one row, while classes average ten or more.

    Such a class can make a bound higher, but not false. `counts` has the rows of each class.
    """
    lone = [name for name, count in counts.items() if count == 1 and math.isnan(parse_float(name))]
    if lone and sum(counts.values()) >= 10 * len(counts):
        yield (
            f"The label {quote(lone[0])} occurs once and is a class of its own: correct it if it "
            "is a typo, a row of units, or the end of a truncated file."
        )


def find_class_positions(distinct: np.ndarray, classes: Sequence[Label]) -> np.ndarray:
    """Finds the position of each of some different labels among the classes, or −1.

    A label matches the class of its exact spelling, or else one with the same `make_label_key`.
    """
    by_spelling = {make_class_key(label): index for index, label in enumerate(classes)}
    by_loose_key = {make_label_key(label): index for index, label in enumerate(classes)}

    def find_position(value: np.generic) -> int:
        """The position of one label's class, or −1."""
        label = value.item()
        if make_class_key(label) in by_spelling:
            return by_spelling[make_class_key(label)]
        if make_label_key(label) in by_loose_key:
            return by_loose_key[make_label_key(label)]
        if isinstance(value, np.floating):
            return by_spelling.get(make_class_key(float(str(value))), -1)  # 0.1, also from float32
        return -1

    return np.array([find_position(value) for value in distinct], np.int32)


def encode_classes(labels: np.ndarray, classes: Sequence[Label]) -> np.ndarray:
    """Finds the position of every label among the classes; −1, with a warning, if it has none."""
    check_one_a_row(labels.shape)
    distinct, label_index_of_row = np.unique(labels, return_inverse=True)
    positions = find_class_positions(distinct, classes)
    indices = positions[label_index_of_row]
    unknown = distinct[positions < 0].tolist()
    if unknown:
        warn(
            f"{np.sum(indices < 0):,} of {len(labels):,} examples have a label that is not among "
            f"the classes ({itemize(unknown)}); they count as errors."
        )
    return indices


def as_regression_targets(labels: np.ndarray) -> np.ndarray:
    """Converts labels to float32, and refuses any that is no finite number."""
    with refuse_on((ValueError,), "The labels are not numbers", "a regression needs numbers"):
        return as_labels(labels.astype(np.float64), "y").astype(np.float32)
