"""Numbers as people write them: 1.5, 1,5, 1 234,5, 1,234.5, $12, 7%, (3).

A cell's value follows from that cell, the delimiter and `--decimal` alone. Other cells can get a
file refused, but never change a value: evaluation rows would then shape the rows before them.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rpb_jax.errors import RpbError

_OTHER_MARK = {".": ",", ",": "."}
_SPACERS = " '’"
# Typographic minus signs, and the full-width forms of East Asian keyboards.
_TO_ASCII = {ord("−"): "-", ord("–"): "-"} | {0xFEE0 + i: chr(i) for i in range(0x21, 0x7F)}
_DECORATIONS = (
    (r" ?[$€£¥₹] ?", ""),
    (r"^\((.*)\)$|^(.*\d)-$", r"-\1\2"),
    (r" ?%$", "e-2"),
    (r"(?i)^true$", "1"),
    (r"(?i)^false$", "0"),
)


def _values(texts: pa.Array, mark: str) -> np.ndarray:
    """The numbers if `mark` is the decimal mark; NaN for the other texts."""
    other = _OTHER_MARK[mark]
    # Groups of two digits are the Indian style, which has commas.
    lakhs = r"|[1-9]\d?(,\d\d)+,\d{3}" if mark == "." else ""
    whole = rf"(\d+|[1-9]\d{{0,2}}([{other}{_SPACERS}]\d{{3}})+{lakhs})"
    pattern = rf"(?i)^[+-]?(({whole}([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|inf|infinity)$"
    numerals = pc.if_else(pc.match_substring_regex(texts, pattern), texts, "nan")
    numerals = pc.replace_substring_regex(numerals, rf"[{other}{_SPACERS}]|^\+", "")
    return pc.replace_substring(numerals, ",", ".").cast(pa.float64()).to_numpy()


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
    ) -> np.ndarray:
        """The number in each text, or NaN.

        Args:
          texts: Cells without stray spaces.
          describe: Says where a text stands. Without it, the texts do not count in `check`.
          decorated: Also read amounts of money, percentages and truth values.
        """
        cells = pa.array(
            [t if t.isascii() else t.translate(_TO_ASCII) for t in texts], pa.large_string()
        )
        for pattern, replacement in _DECORATIONS if decorated else ():
            cells = pc.replace_substring_regex(cells, pattern, replacement)
        if self.decimal is not None:
            return _values(cells, self.decimal)

        by_point, by_comma = _values(cells, "."), _values(cells, ",")
        point_fits, comma_fits = ~np.isnan(by_point), ~np.isnan(by_comma)
        ambiguous = point_fits & comma_fits & (by_point != by_comma)
        has_comma = pc.match_substring(cells, ",").to_numpy(zero_copy_only=False)
        # 1.234 and 1,234 are fractions, but for the second in a comma-separated file.
        assumes_comma = ambiguous & has_comma & (self.delimiter != ",")
        if describe is not None:

            def first(cases: np.ndarray) -> str | None:
                return describe(int(np.argmax(cases))) if cases.any() else None

            for notes, mark, cases in (
                (self._proven, ".", point_fits & ~comma_fits),
                (self._proven, ",", comma_fits & ~point_fits),
                (self._assumed, ".", ambiguous & ~assumes_comma),
                (self._assumed, ",", assumes_comma),
            ):
                if mark not in notes and (place := first(cases)):
                    notes[mark] = place
            unusual = ~has_comma if self.delimiter == ";" else has_comma
            self._needs_proof = self._needs_proof or first(ambiguous & unusual)
        return np.where(assumes_comma | ~point_fits, by_comma, by_point)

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
