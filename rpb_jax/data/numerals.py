"""How people spell numbers: 1.5, 1,5, 1 234,5, 1,234.5, $12, 7%, (3).

A cell's value follows from that cell, the delimiter and `--decimal` alone. Other cells can get a
file refused, but never change a value: evaluation rows would then shape the rows before them.
"""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.cells import STORED_NUMBER, as_arrow, as_numpy, matching
from rpb_jax.data.spelling import as_number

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
_EXPONENT = r"([eE][+-]?\d\d?)?"
# Compiling the patterns for Arrow takes as long as Python needs for so many different cells.
_FEW_CELLS = 200


@dataclasses.dataclass
class NumeralReader:
    """Reads the numerals of one table, and notes where it saw which decimal mark."""

    decimal: str | None
    delimiter: str | None
    _proven: dict[str, str] = dataclasses.field(default_factory=dict)
    _assumed: dict[str, str] = dataclasses.field(default_factory=dict)
    _needs_proof: str | None = None

    def plain(self, texts: Any) -> np.ndarray:
        """The values of those of Arrow's texts that are as plain as -12.5; NaN is left to `read`.

        All numerals of one form say the same about the decimal mark, so only the first is left.
        """
        import pyarrow.compute as pc

        numbers = np.full(len(texts), np.nan)
        marks = self.decimal or ("." if self.delimiter == "," else ".,")
        for mark in marks if len(texts) > _FEW_CELLS else ():
            is_plain = matching(texts, rf"-?\d{{1,40}}([{mark}]\d{{1,40}})?{_EXPONENT}")
            plain, rows = texts.filter(as_arrow(is_plain)), np.flatnonzero(is_plain)
            numbers[rows] = as_numpy(pc.replace_substring(plain, mark, ".").cast("float64"))
            in_doubt = matching(plain, rf"-?[1-9]\d?\d?[{mark}]\d\d\d{_EXPONENT}")
            for form in (in_doubt, matching(plain, f".*[{mark}].*") & ~in_doubt):
                numbers[rows[form][:1]] = np.nan
        return numbers

    def read(self, text: str, place: Callable[[], str] | None, *, decorated: bool) -> float:
        """The number in a cell without stray spaces, or NaN.

        Args:
          text: The cell.
          place: Says where it stands. Without that, it does not count in `check`.
          decorated: Also read amounts of money, percentages and truth values.
        """
        if text[:1] == STORED_NUMBER:
            return as_number(text[1:])
        text = text if text.isascii() else text.translate(_TO_ASCII)
        if not (values := self._values(text)) and decorated:
            for pattern, replacement in _DECORATIONS:
                text = pattern.sub(replacement, text)
            values = self._values(text)
        if not values:
            return math.nan
        # 1.234 and 1,234 are fractions, but for the second in a comma-separated file.
        has_comma, is_proof = "," in text, len(values) == 1
        assumed = "," if has_comma and self.delimiter != "," else "."
        mark = next(iter(values)) if is_proof else assumed
        if place and not self.decimal and values.get(".") != values.get(","):
            if mark not in (seen := self._proven if is_proof else self._assumed):
                seen[mark] = place()
            if not is_proof and has_comma != (self.delimiter == ";"):
                self._needs_proof = self._needs_proof or place()
        return values[mark]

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
