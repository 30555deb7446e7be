"""The header of a second file, among the rows of files that were put end to end.

A row that holds the columns' names is never an example. It is left out if it has them in their
places. Otherwise the rows below it have other columns than those above, and the file is refused.
"""

import pathlib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.cells import STORED_NUMBER, ArrowColumn, as_arrow, match_fully
from rpb_jax.data.readers.headers import SIMPLE_NUMERAL, strip_comment_mark
from rpb_jax.data.readers.records import CELL_SEPARATOR
from rpb_jax.data.spelling import make_column_key

# What may stand around and between the words of a name without making it another.
_FILLER = r"[\s\pZ_#\x00\x{feff}\x{200b}]*"
_REST_OF_CELL = f"[^{CELL_SEPARATOR}]*"
# RE2 limits the size of a pattern.
_NAMES_SOUGHT = 200
_CHARACTERS_SOUGHT = 40


class _SuspectRows(NamedTuple):
    """The rows that may be headers.

    Attributes:
      positions: Theirs among all rows.
      are_names_also_values: Whether a column's name is an ordinary value in other rows, as when the
        column "spam" holds "spam" and "ham".
    """

    positions: np.ndarray
    are_names_also_values: bool = False


def find_repeated_headers(
    joined: ArrowColumn, names: Sequence[str], numbers: np.ndarray, path: pathlib.Path
) -> np.ndarray:
    """Marks the rows that repeat the header, and refuses a header that differs from the first.

    Args:
      joined: The rows, from `records.join_cells`.
      names: The first header's.
      numbers: The rows' numbers, for messages.
      path: The file, for messages.
    """
    keys = [_make_cell_key(name) for name in names]
    distinct_keys = [key for key in dict.fromkeys(keys) if key]
    known = set(distinct_keys)
    suspects = _find_rows_with_names(joined, distinct_keys)
    texts = joined.take(as_arrow(suspects.positions)).to_pylist()

    are_headers = np.zeros(len(joined), bool)
    for row, text in zip(suspects.positions, texts, strict=True):
        cells = [_make_cell_key(cell) for cell in text.split(CELL_SEPARATOR)[: len(keys)]]
        if cells == keys[: len(cells)]:
            are_headers[row] = True
            continue
        is_reordered = known <= set(cells)
        is_partly_renamed = not suspects.are_names_also_values and _is_mostly_names(cells, known)
        if is_reordered or is_partly_renamed:
            raise RpbError(
                f"{path}, row {numbers[row]} is a second header, with other columns or another "
                "order than the first: join the files by their columns' names."
            )
    return are_headers


def _find_rows_with_names(joined: ArrowColumn, keys: Sequence[str]) -> _SuspectRows:
    """Finds the rows that have a column's name in one of their first three cells, and one more.

    One name is enough if the table has only one. Arrow does this search, which need only look at
    the start of most rows, so that Python sees few of them.
    """
    # Under the header 0, 1, 2 a row that equals it may well be data.
    has_letters = any(character.isalpha() for character in "".join(keys))
    if not has_letters:
        return _SuspectRows(np.zeros(0, int))
    any_name = "|".join(_make_name_pattern(key) for key in keys[:_NAMES_SOUGHT])
    named_cell = f"{_FILLER}(?:{any_name}){_FILLER}(?:{CELL_SEPARATOR}|$)"
    any_cell = _REST_OF_CELL + CELL_SEPARATOR

    name_near_start = f"(?is)(?:{any_cell}){{0,2}}{named_cell}.*"
    positions = np.flatnonzero(match_fully(joined, name_near_start))
    if len(keys) == 1 or len(positions) == 0:
        return _SuspectRows(positions)
    two_names = f"(?is)(?:(?:{any_cell})*{named_cell}){{2}}.*"
    have_two = match_fully(joined.take(as_arrow(positions)), two_names)
    return _SuspectRows(positions[have_two], are_names_also_values=not have_two.all())


def _make_name_pattern(key: str) -> str:
    """Makes a pattern for the name with this key, with its accents in either Unicode form."""
    words = key[:_CHARACTERS_SOUGHT].split()
    spellings = set()
    for form in ("NFC", "NFD"):
        escaped_words = [re.escape(unicodedata.normalize(form, word)) for word in words]
        spellings.add(_FILLER.join(escaped_words))
    pattern = f"(?:{'|'.join(sorted(spellings))})"
    if len(key) > _CHARACTERS_SOUGHT:
        pattern += _REST_OF_CELL
    # In a key, ß has become ss.
    return pattern.replace("ss", "(?:ss|ß)")


def _make_cell_key(cell: str) -> str:
    """Returns the key that a column would have if this cell were its name."""
    return make_column_key(strip_comment_mark(cell.removeprefix(STORED_NUMBER).strip()))


def _is_mostly_names(cells: Sequence[str], known: set[str]) -> bool:
    """Whether a row holds more than half of the known names, and no numbers beside them."""
    has_numbers = any(SIMPLE_NUMERAL.fullmatch(cell) for cell in cells if cell not in known)
    return 2 * len(known.intersection(cells)) > len(known) and not has_numbers
