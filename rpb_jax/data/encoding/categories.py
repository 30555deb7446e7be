"""How a column of categories becomes a model's inputs."""

import collections
import contextlib
import dataclasses
import functools
import math
from typing import Annotated, Any

import msgspec
import numpy as np

from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.feature import FEWEST_ROWS, LOST, Feature, Fitting
from rpb_jax.data.encoding.label_statistics import FEW_VALUES, MOST_VALUES
from rpb_jax.data.encoding.restoring import restored, without_unset
from rpb_jax.data.labels import coded
from rpb_jax.data.messages import listing, quote, warn
from rpb_jax.data.spelling import MISSING_INPUTS, as_number, clean_text
from rpb_jax.data.table import Column

MAX_CATEGORIES = 100
# Where label statistics speak for the rest, a category needs so many rows for an indicator.
_ROWS_FOR_AN_INDICATOR = 50
_UNRECORDED_UNKNOWN_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class CategoricalFeature(Feature):
    """An indicator for each category, then perhaps one for missing values. Others give zeros.

    Attributes:
      unknown_share: The share of new cells that can be expected to be in no category. Format 1
        has none, and it tells codes apart by their values and not by their spelling.
      by_value: Whether any cell that spells no category may match one as a number, as since format
        3. Before, that depended on the other cells of its column all being stored numbers.
      indicated: How many first categories have an indicator, if not all do. The others are kept
        for label statistics.
    """

    kind = "categories"
    name: str
    marks_gaps: bool
    categories: tuple[str, ...]
    unknown_share: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    by_value: bool = False
    indicated: Annotated[int, msgspec.Meta(ge=0)] | None = None

    @classmethod
    def fit(cls, name: str, column: Column, fitting: Fitting) -> "CategoricalFeature":
        """Knows the most frequent values that are common enough; more of them for statistics."""
        rows, units = fitting.reserved
        values, which = column.spellings(rows)
        if not (column.declared_categorical or column.cells.is_typed):
            # A text file's only spelling of "no value" means that. Beside another, it is a value.
            marks = {v for v in values if v is None or (v.casefold() in column.markers)}
            values = [None if len(marks) == 1 and value in marks else value for value in values]
        counts = collections.Counter(value for i in which if (value := values[i]) is not None)
        categories = sorted(counts, key=lambda value: (-counts[value], value))
        is_varied = not column.declared_categorical and len(counts) > max(20, 0.9 * counts.total())
        # A few first rows may all differ where the whole column repeats itself well.
        if is_varied and 2 * len(column.texts) > np.count_nonzero(column.codes >= 0):
            warn(
                f"Column {column.name!r} has another text in almost every row, and teaches little: "
                "name it in --text_columns if it holds sentences, or else in --ignore_columns."
            )
        distinct, codes = coded(values)
        fewest = anonymity.fewest_holders(name in fitting.public)
        common = {distinct[code] for code in anonymity.common(codes[which], units, fewest)}
        categories = [value for value in categories if value in common]
        kept, indicated = sorted(categories[:MAX_CATEGORIES]), None
        if fitting.has_statistics and len(counts) > MAX_CATEGORIES:
            frequent = sum(counts[value] >= _ROWS_FOR_AN_INDICATOR for value in kept)
            kept, indicated = categories[:MOST_VALUES], max(frequent, FEW_VALUES)
        # New rows bring new values as often as these rows have a value that no other unit has.
        shared = {distinct[code] for code in anonymity.common(codes[which], units, 2)}
        known = sum(counts[value] for value in kept if value in shared)
        unknown_share = (counts.total() - known + 1) / (counts.total() + 1)
        return cls(
            name,
            counts.total() < len(rows),
            tuple(kept),
            unknown_share,
            by_value=True,
            indicated=indicated,
        )

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "CategoricalFeature | None":
        return restored(record, cls) if "categories" in record else None

    @property
    def width(self) -> int:
        return len(self.indicators)

    @functools.cached_property
    def indicators(self) -> np.ndarray:
        """The slot that each input indicates. That of a missing value follows all categories."""
        slots = range(len(self.categories))
        return np.array([*slots[: self.indicated], *[len(slots)] * self.marks_gaps], np.int32)

    def write(self, slots: np.ndarray, out: np.ndarray) -> None:
        np.equal(slots[:, None], self.indicators, out=out, casting="unsafe")

    def read(self, column: Column) -> np.ndarray:
        """Each row's slot, or -1. It warns if far more are unknown than were in training."""
        values, which = self._cells(column, None)
        slots = self._slots(column, values)
        if -1 in slots:
            unknown = np.less(slots, 0) & [value is not None for value in values]
            self._warn_of_unknown(column, values, unknown, int(unknown[which].sum()))
        return np.array(slots, np.int32).take(which)

    def codes(self, column: Column, rows: np.ndarray) -> np.ndarray:
        values, which = self._cells(column, rows)
        return np.array(self._slots(column, values), np.int32).take(which)

    def why_lost(self, column: Column, slots: np.ndarray, usual: float | None) -> str | None:
        unknown = slots[column.is_filled()] < 0
        if len(unknown) < FEWEST_ROWS or unknown.mean() < LOST or (self.unknown_share or 0) >= 0.5:
            return super().why_lost(column, slots, usual)
        cells = f"{unknown.sum():,} of {len(slots):,} cells of column {quote(column.name)}"
        return f"{cells} are unknown categories"

    def served(self, column: Column, slots: np.ndarray) -> np.ndarray:
        texts, which = column.cells.written
        return np.array(texts, object)[which]

    def _cells(self, column: Column, rows: np.ndarray | None) -> tuple[list, np.ndarray]:
        if self.unknown_share is not None:
            return column.spellings(rows)
        return column.values(slice(None) if rows is None else rows)

    def _warn_of_unknown(
        self, column: Column, values: list[Any], unknown: np.ndarray, count: int
    ) -> None:
        n = len(column.codes)
        usual = _UNRECORDED_UNKNOWN_SHARE if self.unknown_share is None else self.unknown_share
        limit = 0.1 + min(2 * usual, (1 + usual) / 2)
        if limit < 1 and count > n * limit + 2 * math.sqrt(n * limit * (1 - limit)):
            warn(
                f"{column.cells.source}: {count:,} of {n:,} cells of column {quote(column.name)} "
                f"are unknown categories, far more than in training, and count as none: "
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
        of_missing = len(self.categories) if self.marks_gaps else -1

        def slot(value: str | None) -> int:
            if value is None:
                return of_missing
            if (found := exact.get(value, by_folded.get(folded(value)))) is not None:
                return found
            if self.unknown_share is None:
                return -1
            # A frame that holds the code 007 as the number 7 has lost its spelling.
            if self.by_value and (number := as_number(value)) == number:
                return by_number.get(number, by_number.get(_in_float32(number), -1))
            if column.cells.holds_numbers:
                return by_number.get(float(value), -1)
            return (
                of_missing
                if column.parsing.missing is None and folded(value) in MISSING_INPUTS
                else -1
            )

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
