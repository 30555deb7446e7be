"""How people spell names, missing values and codes."""

import functools
import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from rpb_jax.data.options import ReadOptions, items_of

FLOAT32_MAX = float(np.finfo(np.float32).max)
MISSING_LABELS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?")
# "none" and "-" are plausible classes, but among inputs they mean that there is no value.
MISSING_INPUTS = (*MISSING_LABELS, "none", "nat", "-", "--", "–", "—", ".")
# With a leading zero it is a code, such as 007, and stays text.
WHOLE_NUMBER = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,99}))(?:\.0*)?")


def clean_text(text: str) -> str:
    """Text without stray spaces or invisible marks, and with accents in one form."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\u200b", ""))
    return " ".join(text.split())


def column_key(name: str) -> str:
    """The form in which column names are compared and stored."""
    return clean_text(name.replace("_", " ")).casefold()


def number_text(number: float) -> str:
    return str(int(number)) if number.is_integer() else repr(number)


def declared_markers(options: ReadOptions) -> tuple[str, ...] | None:
    """The markers that --missing lists, in lower case; None if it is not given."""
    if options.missing is None:
        return None
    return tuple(sorted({clean_text(item).casefold() for item in items_of(options.missing)}))


def is_marker(text: str, markers: Sequence[str]) -> bool:
    """Whether a cell is one of the markers; -999 also stands for -999.0."""
    if text.strip().casefold() in markers:
        return True
    return bool(numbers := marked_numbers(tuple(markers))) and as_number(text) in numbers


def as_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


@functools.lru_cache
def marked_numbers(markers: tuple[str, ...]) -> tuple[float, ...]:
    return tuple(number for number in map(as_number, markers) if not math.isnan(number))


def code_text(text: str) -> str:
    """A category as it was written, except that 1, 1.0 and "1" are one, as formats blur them."""
    return str(int(whole[1])) if (whole := WHOLE_NUMBER.fullmatch(text)) else text
