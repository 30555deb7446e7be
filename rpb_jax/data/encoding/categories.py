"""How a column of categories becomes a model's inputs."""

import collections
import contextlib
import dataclasses
import functools
import math
from typing import Annotated, Any

import msgspec
import numpy as np

from rpb_jax.data.cells import Column
from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.label_statistics import FEW_VALUES, MOST_VALUES
from rpb_jax.data.encoding.restoring import without_unset
from rpb_jax.data.labels import coded
from rpb_jax.data.messages import listing, quote, warn
from rpb_jax.data.spelling import MISSING_INPUTS, as_number, clean_text
from rpb_jax.data.table import Table

MAX_CATEGORIES = 100
# Where label statistics speak for the rest, a category needs so many rows for an indicator.
_ROWS_FOR_AN_INDICATOR = 50
_UNRECORDED_UNKNOWN_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class CategoricalFeature:
    """An indicator for each category, then one for gaps if there is one. Others give zeros.

    Attributes:
      unknown_share: The share of new cells that can be expected to be in no category. Format 1
        has none, and it tells codes apart by their values and not by their spelling.
      by_value: Whether any cell that spells no category may match one as a number, as since format
        3. Before, that depended on the other cells of its column all being stored numbers.
      indicated: How many first categories have an indicator, if not all do. The others are kept
        for label statistics.
    """

    name: str
    marks_gaps: bool
    categories: tuple[str, ...]
    unknown_share: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    by_value: bool = False
    indicated: Annotated[int, msgspec.Meta(ge=0)] | None = None

    @property
    def width(self) -> int:
        return len(self.indicators)

    @functools.cached_property
    def indicators(self) -> np.ndarray:
        """The slot that each input indicates. That of a gap follows those of the categories."""
        slots = range(len(self.categories))
        return np.array([*slots[: self.indicated], *[len(slots)] * self.marks_gaps], np.int32)

    def write(self, slots: np.ndarray, out: np.ndarray) -> None:
        """Fills `out`, of shape (len(slots), width), for some rows of what `read` gave."""
        np.equal(slots[:, None], self.indicators, out=out, casting="unsafe")

    def read(self, table: Table, column: Column) -> np.ndarray:
        """Each row's slot, or -1. It warns if far more are unknown than were in training."""
        values, which = self._cells(column, None)
        slots = self._slots(column, values)
        if -1 in slots:
            unknown = np.less(slots, 0) & [value is not None for value in values]
            self._warn_of_unknown(table, column, values, unknown, int(unknown[which].sum()))
        return np.array(slots, np.int32).take(which)

    def slots_of(self, column: Column, rows: np.ndarray) -> np.ndarray:
        """What `read` gives for some rows."""
        values, which = self._cells(column, rows)
        return np.array(self._slots(column, values), np.int32).take(which)

    def _cells(self, column: Column, rows: np.ndarray | None) -> tuple[list, np.ndarray]:
        if self.unknown_share is not None:
            return column.spellings(rows)
        return column.values(slice(None) if rows is None else rows)

    def _warn_of_unknown(
        self, table: Table, column: Column, values: list[Any], unknown: np.ndarray, count: int
    ) -> None:
        n = len(table)
        usual = _UNRECORDED_UNKNOWN_SHARE if self.unknown_share is None else self.unknown_share
        limit = 0.1 + min(2 * usual, (1 + usual) / 2)
        if limit < 1 and count > n * limit + 2 * math.sqrt(n * limit * (1 - limit)):
            warn(
                f"{table.source}: {count:,} of {n:,} cells of column {quote(column.name)} are "
                f"unknown categories, far more than in training, and count as none: "
                f"{listing((values[i] for i in np.flatnonzero(unknown)), 3)}. Check their "
                f"spelling against {listing(self.categories, 3)}."
            )

    @property
    def numbers(self) -> dict[float, int]:
        """The slots of the categories that spell a number; −1 if several spell the same."""
        return self._indices[2]

    def to_json(self) -> dict[str, Any]:
        return without_unset(self, "unknown_share", "by_value", "indicated")

    def _slots(self, column: Column, values: list[str | None]) -> list[int]:
        """The slot of each value, or -1. The exact spelling comes first."""
        exact, by_folded, by_number = self._indices
        gap = len(self.categories) if self.marks_gaps else -1

        def slot(value: str | None) -> int:
            if value is None:
                return gap
            if (found := exact.get(value, by_folded.get(folded(value)))) is not None:
                return found
            if self.unknown_share is None:
                return -1
            # A frame that holds the code 007 as the number 7 has lost its spelling.
            if self.by_value and (number := as_number(value)) == number:
                return by_number.get(number, by_number.get(_in_float32(number), -1))
            if column.holds_numbers:
                return by_number.get(float(value), -1)
            return gap if column.missing is None and folded(value) in MISSING_INPUTS else -1

        return [slot(value) for value in values]

    @functools.cached_property
    def _indices(self) -> tuple[dict[str, int], dict[str, int], dict[float, int]]:
        exact = {category: index for index, category in enumerate(self.categories)}
        by_number: dict[float, int] = {}
        for category, index in exact.items():
            with contextlib.suppress(ValueError):
                number = float(category.replace(",", "."))
                if abs(number) < 2**53:
                    by_number[number] = -1 if number in by_number else index
        return exact, {folded(category): index for category, index in exact.items()}, by_number


def _in_float32(number: float) -> float:
    """0.3 for the 0.30000001192 that float32 makes of it. Whole numbers stay exact."""
    return number if number % 1 == 0 or abs(number) > 2**24 else float(str(np.float32(number)))


def folded(text: str) -> str:
    """What stays of a text without its case and its stray spaces."""
    return clean_text(text).casefold()


def fit_categorical(
    name: str, column: Column, reserved: anonymity.Reserved, *, keeps_more: bool
) -> CategoricalFeature:
    """The feature for the most frequent values of a column, among those that are common enough.

    With `keeps_more`, it also knows values that are too rare for an indicator.
    """
    rows = reserved.rows
    values, which = column.spellings(rows)
    if not (column.declared_categorical or column.is_typed):
        # A text file's only spelling of "no value" is its gap. Beside another, NA is a category.
        gaps = {v for v in values if v is None or (v.casefold() in column.markers)}
        values = [None if len(gaps) == 1 and value in gaps else value for value in values]
    counts = collections.Counter(value for i in which if (value := values[i]) is not None)
    categories = sorted(counts, key=lambda value: (-counts[value], value))
    is_varied = not column.declared_categorical and len(counts) > max(20, 0.9 * counts.total())
    # A few first rows may all differ where the whole column repeats itself well.
    if is_varied and 2 * len(column.texts) > np.count_nonzero(column.codes >= 0):
        warn(f"Column {column.name!r} {why_useless(categories)}.")
    distinct, codes = coded(values)
    common = {distinct[code] for code in anonymity.common(codes[which], reserved.units)}
    categories = [value for value in categories if value in common]
    kept, indicated = sorted(categories[:MAX_CATEGORIES]), None
    if keeps_more and len(counts) > MAX_CATEGORIES:
        frequent = sum(counts[value] >= _ROWS_FOR_AN_INDICATOR for value in kept)
        kept, indicated = categories[:MOST_VALUES], max(frequent, FEW_VALUES)
    known = sum(counts[value] for value in kept)
    unknown_share = (counts.total() - known + 1) / (counts.total() + 1)
    return CategoricalFeature(
        name,
        counts.total() < len(rows),
        tuple(kept),
        unknown_share,
        by_value=True,
        indicated=indicated,
    )


def why_useless(texts: list[str]) -> str:
    """What to say of a column whose texts hardly repeat."""
    example = quote(texts[0])
    if 2 * sum(len(text.split()) >= 3 and not _is_numeral(text) for text in texts) > len(texts):
        return (
            f"holds sentences, such as {example}, which teach little as categories: name it in "
            "--text_columns, or in --ignore_columns"
        )
    fix = "name it in --ignore_columns if it identifies rows, or in --text_columns if it is prose"
    if 2 * sum(map(_is_numeral, texts)) > len(texts):
        fix = "if these are numbers, check --decimal; otherwise name it in --ignore_columns"
    return f"has another text in almost every row, such as {example}, and teaches little: {fix}"


def _is_numeral(text: str) -> bool:
    return not text.strip("0123456789+-.,' %$€£")
