"""How people spell names, missing values and codes."""

import functools
import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from rpb_jax.data.options import ReadOptions, split_items

FLOAT32_MAX = float(np.finfo(np.float32).max)
# The usual markers of a missing value, in lower case.
MISSING_LABELS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?")
# "none" and "-" are plausible classes, but among inputs they mean that there is no value.
MISSING_INPUTS = (*MISSING_LABELS, "none", "nat", "-", "--", "–", "—", ".")
# Such as 7 or 7.0. With a leading zero it is a code, such as 007, and stays text.
WHOLE_NUMBER = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,99}))(?:\.0*)?")


def clean_text(text: str) -> str:
    """Removes stray spaces and invisible marks, and joins accents to their letters."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\u200b", ""))
    return " ".join(text.split())


def make_column_key(name: str) -> str:
    """Returns the form in which a name is compared and stored: "Zip_Code" is "zip code"."""
    return clean_text(name.replace("_", " ")).casefold()


def format_exactly(number: float) -> str:
    """Writes a number in full, and a whole one without a decimal point."""
    return str(int(number)) if number.is_integer() else repr(number)


def parse_missing_markers(options: ReadOptions) -> tuple[str, ...] | None:
    """Returns the markers that --missing lists, in lower case; None if it is not given."""
    if options.missing is None:
        return None
    return tuple(sorted({clean_text(item).casefold() for item in split_items(options.missing)}))


def is_marker(text: str, markers: Sequence[str]) -> bool:
    """Whether a cell is one of the markers, given in lower case; -999 also stands for -999.0."""
    if text.strip().casefold() in markers:
        return True
    numbers = parse_marker_numbers(tuple(markers))
    return bool(numbers) and parse_float(text) in numbers


def parse_float(text: str) -> float:
    """Reads a text as Python's `float` does, but gives NaN for one that is no number."""
    try:
        return float(text)
    except ValueError:
        return math.nan


@functools.lru_cache
def parse_marker_numbers(markers: tuple[str, ...]) -> tuple[float, ...]:
    """Returns the values of those markers of a missing value that are numbers, such as -999."""
    return tuple(number for number in map(parse_float, markers) if not math.isnan(number))


def normalize_code(text: str) -> str:
    """Returns a category as it is written, but 1.0 as 1, since file formats blur the two."""
    whole = WHOLE_NUMBER.fullmatch(text)
    return str(int(whole[1])) if whole else text
