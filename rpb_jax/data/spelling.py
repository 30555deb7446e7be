"""How people spell names, gaps and numbers: N/A, 1.5, 1,5, 1 234,5, 1,234.5, $12, 7%, (3).

A cell's value follows from that cell, the delimiter and `--decimal` alone. Other cells can get a
file refused, but never change a value: evaluation rows would then shape the rows before them.
"""

import dataclasses
import functools
import math
import re
import string
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.options import ReadOptions, items_of

FLOAT32_MAX = float(np.finfo(np.float32).max)
MISSING_LABELS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?")
# "none" and "-" are plausible classes, but among inputs they mean that there is no value.
MISSING_INPUTS = (*MISSING_LABELS, "none", "nat", "-", "--", "–", "—", ".")
# With a leading zero it is a code, such as 007, and stays text.
WHOLE_NUMBER = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,99}))(?:\.0*)?")

_SPACERS = " '’"
# By decimal mark: what groups thousands. Groups of two digits are the Indian style, with commas.
_GROUPINGS = {".": (",", r"|[1-9]\d?(?:,\d\d)+,\d{3}"), ",": (".", "")}
_NUMERALS = {
    mark: re.compile(
        rf"[+-]?(?:(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}{_SPACERS}]\d{{3}})+{lakhs})(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:e[+-]?\d+)?|inf|infinity)",
        re.ASCII | re.IGNORECASE,
    )
    for mark, (other, lakhs) in _GROUPINGS.items()
}
_TO_PYTHON = {
    mark: str.maketrans(mark, ".", other + _SPACERS) for mark, (other, _) in _GROUPINGS.items()
}
# Typographic minus signs, and the full-width forms of East Asian keyboards.
_TO_ASCII = {ord("−"): "-", ord("–"): "-"} | {0xFEE0 + i: chr(i) for i in range(0x21, 0x7F)}
_DECORATIONS = [
    (re.compile(pattern, re.ASCII), replacement)
    for pattern, replacement in (
        (r" ?[$€£¥₹] ?", ""),
        (r"^\((.*)\)$|^(.*\d)-$", r"-\1\2"),
        (r" ?%$", "e-2"),
        (r"(?i)^true$", "1"),
        (r"(?i)^false$", "0"),
    )
]
# Of words, only true, false and inf are numbers.
_STARTS_NO_NUMBER = frozenset(string.ascii_letters) - set("tfiTFI")


def clean_text(text: str) -> str:
    """Text without stray spaces or invisible marks, and with accents in one form."""
    visible = text.replace("\ufeff", "").replace("\u200b", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def column_key(name: str) -> str:
    """The form in which column names are compared and stored."""
    return clean_text(name.replace("_", " ")).casefold()


def number_text(number: float) -> str:
    return str(int(number)) if number.is_integer() else repr(number)


def declared_markers(options: ReadOptions) -> tuple[str, ...] | None:
    """The markers of gaps that --missing lists, in lower case; None if it is not given."""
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


@dataclasses.dataclass
class NumeralReader:
    """Reads the numerals of one table, and notes where it saw which decimal mark."""

    decimal: str | None
    delimiter: str | None
    _proven: dict[str, str] = dataclasses.field(default_factory=dict)
    _assumed: dict[str, str] = dataclasses.field(default_factory=dict)
    _needs_proof: str | None = None

    def read(
        self, texts: list[str], describe: Callable[[int], str] | None, *, decorated: bool
    ) -> list[float]:
        """The number in each text, or NaN.

        Args:
          texts: Cells without stray spaces.
          describe: Says where a text stands. Without it, the texts do not count in `check`.
          decorated: Also read amounts of money, percentages and truth values.
        """
        numbers = [math.nan] * len(texts)
        for index, text in enumerate(texts):
            if text[:1] in _STARTS_NO_NUMBER:
                continue
            text = text if text.isascii() else text.translate(_TO_ASCII)
            if not (values := self._values(text)) and decorated:
                for pattern, replacement in _DECORATIONS:
                    text = pattern.sub(replacement, text)
                values = self._values(text)
            if not values:
                continue
            # 1.234 and 1,234 are fractions, but for the second in a comma-separated file.
            has_comma, is_proof = "," in text, len(values) == 1
            assumed = "," if has_comma and self.delimiter != "," else "."
            mark = next(iter(values)) if is_proof else assumed
            numbers[index] = values[mark]
            if describe and not self.decimal and values.get(".") != values.get(","):
                if mark not in (seen := self._proven if is_proof else self._assumed):
                    seen[mark] = describe(index)
                if not is_proof and has_comma != (self.delimiter == ";"):
                    self._needs_proof = self._needs_proof or describe(index)
        return numbers

    def _values(self, text: str) -> dict[str, float]:
        """The text's value under each decimal mark that makes a numeral of it."""
        values = {}
        for mark in self.decimal or ".,":
            if _NUMERALS[mark].fullmatch(text):
                values[mark] = float(text.translate(_TO_PYTHON[mark]))
        return values

    def check(self, source: str) -> None:
        """Refuses a table whose numerals, as they were read, are in doubt."""
        fix = "pass --decimal=. or --decimal=, to say which is the decimal mark."
        seen = self._assumed | self._proven
        if len(seen) == 2:
            raise RpbError(
                f"{source}, {seen['.']} and {seen[',']} are ambiguous together, as a point or a "
                f"comma may group thousands: {fix}"
            )
        if self._needs_proof and not self._proven:
            raise RpbError(
                f"{source}, {self._needs_proof} may be a fraction or a number of thousands: {fix}"
            )
