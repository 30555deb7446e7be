"""The header of a second file, among the rows of files that were put end to end.

A row that holds the columns' names is never an example. It is left out if it has them in their
places. Otherwise the rows below it have other columns than those above, and the file is refused.
"""

import pathlib
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.cells import STORED_NUMBER, as_arrow, matching
from rpb_jax.data.readers.records import JOINT, NUMERAL, without_hash
from rpb_jax.data.spelling import column_key

# What may stand around and between the words of a name without making it another.
_FILLER = r"[\s\pZ_#\x00\x{feff}\x{200b}]*"
# RE2 limits the size of a pattern.
_NAMES_SOUGHT = 200
_CHARACTERS_SOUGHT = 40


def find(rows: Any, names: Sequence[str], numbers: np.ndarray, path: pathlib.Path) -> np.ndarray:
    """Which of `records.as_rows` repeat the header. `numbers` are theirs, for a refusal."""
    keys = list(map(_key, names))
    named = [key for key in dict.fromkeys(keys) if key]
    known = set(named)
    are_headers = np.zeros(len(rows), bool)
    suspects, are_names_values = _rows_with_names(rows, named)
    for row, text in zip(suspects, rows.take(as_arrow(suspects)).to_pylist(), strict=True):
        cells = list(map(_key, text.split(JOINT)[: len(keys)]))
        if cells == keys[: len(cells)]:
            are_headers[row] = True
        elif known <= set(cells) or (not are_names_values and _is_mostly_names(cells, known)):
            raise RpbError(
                f"{path}, row {numbers[row]} is a second header, with other columns or another "
                "order than the first: join the files by their columns' names."
            )
    return are_headers


def _rows_with_names(rows: Any, keys: Sequence[str]) -> tuple[np.ndarray, bool]:
    """The rows that may be headers, and whether a name is an ordinary value in other rows.

    It is so if the column "spam" has the values "spam" and "ham". Arrow does this search, which
    need only look at the start of most rows, so that Python sees few of them.
    """
    # Under the header 0, 1, 2 a row that equals it may well be data.
    if not any(character.isalpha() for key in keys for character in key):
        return np.zeros(0, int), False
    name = "|".join(map(_pattern_of, keys[:_NAMES_SOUGHT]))
    named_cell = f"{_FILLER}(?:{name}){_FILLER}(?:{JOINT}|$)"
    any_cell = f"[^{JOINT}]*{JOINT}"
    (found,) = matching(rows, f"(?is)(?:{any_cell}){{0,2}}{named_cell}.*").nonzero()
    if len(keys) == 1 or not len(found):
        return found, False
    have_two = matching(rows.take(as_arrow(found)), f"(?is)(?:(?:{any_cell})*{named_cell}){{2}}.*")
    return found[have_two], not have_two.all()


def _pattern_of(key: str) -> str:
    """Matches a name in any case, and with its accents in either form."""
    words = key[:_CHARACTERS_SOUGHT].split()
    forms = {
        _FILLER.join(re.escape(unicodedata.normalize(form, word)) for word in words)
        for form in ("NFC", "NFD")
    }
    rest = f"[^{JOINT}]*" if len(key) > _CHARACTERS_SOUGHT else ""
    # In a key, ß has become ss.
    return f"(?:{'|'.join(sorted(forms))}){rest}".replace("ss", "(?:ss|ß)")


def _key(cell: str) -> str:
    return column_key(without_hash(cell.removeprefix(STORED_NUMBER).strip()))


def _is_mostly_names(cells: Sequence[str], known: set[str]) -> bool:
    """As the header of a file in which a column has another name."""
    has_numbers = any(NUMERAL.fullmatch(cell) for cell in cells if cell not in known)
    return 2 * len(known.intersection(cells)) > len(known) and not has_numbers
