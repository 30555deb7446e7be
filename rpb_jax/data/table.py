"""A table whose cells are each a number, a text or a gap, whatever format it came from."""

import contextlib
import dataclasses
import functools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from rpb_jax.errors import RpbError

FLOAT32_MAX = float(np.finfo(np.float32).max)

MISSING_LABELS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?")
# "none" and "-" are plausible classes, but among inputs they mean that there is no value.
MISSING_INPUTS = (*MISSING_LABELS, "none", "nat", "-", "--", "–", "—", ".")


def clean_text(text: str) -> str:
    """Text without stray spaces or invisible marks, and with accents in one form."""
    visible = text.replace("\ufeff", "").replace("\u200b", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def column_key(name: str) -> str:
    """The form in which column names are compared and stored."""
    return clean_text(name.replace("_", " ")).casefold()


def number_text(number: float) -> str:
    return str(int(number)) if number.is_integer() else repr(number)


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """Cells without a common type: that is decided later, from the reserved rows alone."""

    name: str
    numbers: np.ndarray  # float64; NaN at texts and gaps
    codes: np.ndarray  # positions in `texts`; -1 at numbers and gaps
    texts: tuple[str, ...]
    declared_categorical: bool = False

    @classmethod
    def of_numbers(cls, name: str, numbers: np.ndarray) -> Self:
        return cls(name, numbers, np.full(len(numbers), -1, np.int32), ())

    def with_gaps(self, markers: Sequence[str]) -> Self:
        """The column with gaps in place of the markers; -999 also stands for -999.0."""
        numbers, codes = self.numbers, self.codes
        for marker in markers:
            with contextlib.suppress(ValueError):
                if (marked := numbers == float(marker)).any():
                    numbers = np.where(marked, np.nan, numbers)
        if gaps := [i for i, text in enumerate(self.texts) if text.casefold() in markers]:
            codes = np.where(np.isin(codes, gaps), -1, codes)
        return dataclasses.replace(self, numbers=numbers, codes=codes)

    def values(self, rows: np.ndarray) -> tuple[list[str | None], np.ndarray]:
        """The distinct cells of `rows` as text (None for a gap), and which one each row holds."""
        codes, numbers = self.codes[rows], self.numbers[rows]
        distinct_codes, by_code = np.unique(codes, return_inverse=True)
        distinct_numbers, by_number = np.unique(numbers, return_inverse=True)
        values = [self.texts[code] if code >= 0 else None for code in distinct_codes]
        values += [None if np.isnan(x) else number_text(x) for x in distinct_numbers.tolist()]
        return values, np.where(codes >= 0, by_code, len(distinct_codes) + by_number)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Columns by `column_key`, in the keys' order, so that a file's own order has no effect."""

    source: str
    # Markers of gaps stay in these, so that a stored encoder can apply those of its own run.
    unmarked_columns: Mapping[str, Column]
    row_numbers: np.ndarray  # as the user counts them, for messages
    missing: tuple[str, ...] | None = None  # declared markers, in lower case

    @functools.cached_property
    def columns(self) -> dict[str, Column]:
        markers = MISSING_INPUTS if self.missing is None else self.missing
        return {key: column.with_gaps(markers) for key, column in self.unmarked_columns.items()}

    def __repr__(self) -> str:
        return f"<Table {self.source!r}: {len(self)} rows, columns {list(self.unmarked_columns)}>"

    def __len__(self) -> int:
        return len(self.row_numbers)

    def place(self, row: int, column: Column) -> str:
        return f"{self.source}, row {self.row_numbers[row]}, column {column.name!r}"

    def check_finite(self, column: Column) -> None:
        rows = np.flatnonzero(np.abs(column.numbers) > FLOAT32_MAX)
        if rows.size:
            raise RpbError(
                f"{self.place(rows[0], column)}: {column.numbers[rows[0]]} is infinite or too "
                "large for float32; correct it, leave the cell empty or list it in --missing."
            )
