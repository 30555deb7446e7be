"""How people spell numbers: 1.5, 1,5, 1 234,5, 1,234.5, $12, 7%, (3).

A cell's value follows from that cell, the delimiter and `--decimal` alone. Other cells can get a
file refused, but never change a value: evaluation rows would then shape the rows before them.
"""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.cells import STORED_NUMBER, as_arrow, as_numpy, match_fully
from rpb_jax.data.spelling import parse_float

if TYPE_CHECKING:
    import pyarrow as pa

# By decimal mark, the characters that may group thousands.
_THOUSANDS_MARKS = {".": ", '’", ",": ". '’"}


def _compile_numeral(decimal_mark: str) -> re.Pattern[str]:
    """Compiles the pattern of the numerals that have this decimal mark, or none."""
    whole_parts = [r"\d+", rf"[1-9]\d{{0,2}}(?:[{_THOUSANDS_MARKS[decimal_mark]}]\d{{3}})+"]
    if decimal_mark == ".":
        whole_parts.append(r"[1-9]\d?(?:,\d\d)+,\d{3}")  # The Indian style: 12,34,567.
    with_whole_part = rf"(?:{'|'.join(whole_parts)})(?:[{decimal_mark}]\d*)?"
    only_fraction = rf"[{decimal_mark}]\d+"
    finite = rf"(?:{with_whole_part}|{only_fraction})(?:e[+-]?\d+)?"
    return re.compile(rf"[+-]?(?:{finite}|inf|infinity)", re.ASCII | re.IGNORECASE)


_NUMERAL_BY_MARK = {mark: _compile_numeral(mark) for mark in _THOUSANDS_MARKS}
# By decimal mark, the translation of a numeral into one that `float` reads.
_TO_PYTHON = {mark: str.maketrans(mark, ".", others) for mark, others in _THOUSANDS_MARKS.items()}
# The full-width forms of East Asian keyboards, and typographic minus signs.
_FULL_WIDTH_TO_ASCII = {0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)}
_TO_ASCII = _FULL_WIDTH_TO_ASCII | {ord("−"): "-", ord("–"): "-"}
# Patterns and their replacements, which turn other notations into numerals, in this order.
_DECORATIONS = [
    (re.compile(r" ?[$€£¥₹] ?"), ""),
    (re.compile(r"^\((.*)\)$|^(.*\d)-$", re.ASCII), r"-\1\2"),  # (3) and 3- are -3.
    (re.compile(r" ?%$"), "e-2"),
    (re.compile(r"(?i)^true$", re.ASCII), "1"),
    (re.compile(r"(?i)^false$", re.ASCII), "0"),
]
_SHORT_EXPONENT = r"([eE][+-]?\d\d?)?"
# Compiling the patterns for Arrow takes as long as Python needs for this many different cells.
_MOST_NUMERALS_FOR_PYTHON = 200


@dataclasses.dataclass
class NumeralReader:
    """Reads the numerals of one table, and notes where it saw which decimal mark.

    Attributes:
      decimal: The option --decimal. With it, nothing is in doubt.
      delimiter: That of a text file.
    """

    decimal: str | None
    delimiter: str | None
    # By decimal mark, the place of the first numeral that can only have it, such as 1,5.
    _proven: dict[str, str] = dataclasses.field(default_factory=dict)
    # Likewise for the numerals that were taken to have it but have two readings, such as 1,234.
    _assumed: dict[str, str] = dataclasses.field(default_factory=dict)
    # The place of the first of those that is too doubtful to stand without any proof.
    _needs_proof: str | None = None

    def read_plain(self, texts: "pa.Array") -> np.ndarray:
        """Parses, in one vectorized pass, a column's distinct texts that are as plain as -12.5.

        NaN in the result means that the text is left to `read`, as all of a short column are.
        `read` also collects the evidence on which mark is the decimal one. So two plain numerals
        are left to it for each mark: the first that proves it (1,5), and the first in which it
        could separate thousands too (1,234). Later ones would add no evidence.
        """
        import pyarrow.compute as pc

        numbers = np.full(len(texts), np.nan)
        if len(texts) <= _MOST_NUMERALS_FOR_PYTHON:
            return numbers
        usual_marks = "." if self.delimiter == "," else ".,"
        for mark in self.decimal or usual_marks:
            is_plain = match_fully(texts, rf"-?\d{{1,40}}([{mark}]\d{{1,40}})?{_SHORT_EXPONENT}")
            plain = texts.filter(as_arrow(is_plain))
            rows = np.flatnonzero(is_plain)
            numbers[rows] = as_numpy(pc.replace_substring(plain, mark, ".").cast("float64"))

            is_ambiguous = match_fully(plain, rf"-?[1-9]\d?\d?[{mark}]\d\d\d{_SHORT_EXPONENT}")
            proves_mark = match_fully(plain, f".*[{mark}].*") & ~is_ambiguous
            numbers[rows[is_ambiguous][:1]] = np.nan
            numbers[rows[proves_mark][:1]] = np.nan
        return numbers

    def read(self, text: str, place: Callable[[], str] | None, *, decorated: bool) -> float:
        """Returns the number in a cell, or NaN if it holds none.

        Args:
          text: The cell, without stray spaces.
          place: Describes where the cell stands. Without it, its decimal mark is not noted.
          decorated: Also read amounts of money, percentages and truth values.
        """
        if text[:1] == STORED_NUMBER:
            return parse_float(text[1:])
        if not text.isascii():
            text = text.translate(_TO_ASCII)
        values = self._read_under_each_mark(text)
        if not values and decorated:
            for pattern, replacement in _DECORATIONS:
                text = pattern.sub(replacement, text)
            values = self._read_under_each_mark(text)
        if not values:
            return math.nan

        is_proof = len(values) == 1
        if is_proof:
            (mark,) = values
        else:
            # 1.234 and 1,234 are fractions, but for the second in a comma-separated file.
            mark = "," if "," in text and self.delimiter != "," else "."
        depends_on_mark = values.get(".") != values.get(",")
        if place is not None and depends_on_mark and not self.decimal:
            self._note_mark(mark, text, is_proof, place)
        return values[mark]

    def check_decimal_marks(self, source: str) -> None:
        """Refuses the table if the numerals that were read leave its decimal mark in doubt."""
        fix = "pass --decimal=. or --decimal=, to say which is the decimal mark."
        places = self._assumed | self._proven
        has_both_marks = len(places) == 2
        if has_both_marks:
            raise RpbError(
                f"{source}, {places['.']} and {places[',']} are ambiguous together, as a point or "
                f"a comma may group thousands: {fix}"
            )
        if self._needs_proof and not self._proven:
            raise RpbError(
                f"{source}, {self._needs_proof} may be a fraction or a number of thousands: {fix}"
            )

    def _read_under_each_mark(self, text: str) -> dict[str, float]:
        """Returns the text's value under each decimal mark that makes a numeral of it."""
        values = {}
        for mark in self.decimal or ".,":
            if _NUMERAL_BY_MARK[mark].fullmatch(text):
                values[mark] = float(text.translate(_TO_PYTHON[mark]))
        return values

    def _note_mark(self, mark: str, text: str, is_proof: bool, place: Callable[[], str]) -> None:
        """Notes that a numeral was read with this decimal mark, by proof or by assumption."""
        places = self._proven if is_proof else self._assumed
        if mark not in places:
            places[mark] = place()
        if is_proof or self._needs_proof:
            return
        # Semicolons go with decimal commas, and all other tables with decimal points.
        has_comma = "," in text
        expects_comma = self.delimiter == ";"
        if has_comma != expects_comma:
            self._needs_proof = place()
