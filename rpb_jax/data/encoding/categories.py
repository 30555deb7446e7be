"""How a column of categories becomes a model's inputs.

A slot is a category's position among those that the feature knows. The slot after the last is that
of a missing value, and −1 is that of an unknown one.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.feature import FEWEST_ROWS_TO_BE_LOST, LOST_SHARE, Feature, Fitting
from rpb_jax.data.encoding.label_statistics import FEW_VALUES, MOST_VALUES
from rpb_jax.data.encoding.restoring import dump_without_unset, restore_encoder_part
from rpb_jax.data.labels import encode_distinct
from rpb_jax.data.messages import itemize, quote, warn
from rpb_jax.data.spelling import MISSING_INPUTS, clean_text, parse_float
from rpb_jax.data.table import Column

MAX_CATEGORIES = 100
# Where label statistics speak for the rest, a category needs this many rows for an indicator.
_ROWS_FOR_AN_INDICATOR = 50
# Assumed for an encoder of format 1, which does not record the share of unknown categories.
_UNRECORDED_UNKNOWN_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class CategoricalFeature(Feature):
    """An indicator for each category, then perhaps one for missing values. Others give zeros.

    Attributes:
      categories: The values that it knows, in the order of their slots.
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
        """Takes any column, and keeps its most frequent values that are not too rare to be stored.

        It keeps many more if label statistics will be fitted, but few of them get an indicator.
        """
        rows, units = fitting.reserved
        values, value_index_of_row = column.list_spellings(rows)
        values = _treat_lone_marker_as_missing(column, values)
        cells = (values[index] for index in value_index_of_row)
        counts = collections.Counter(cell for cell in cells if cell is not None)
        _warn_if_all_texts_differ(column, counts)

        distinct, codes = encode_distinct(values)

        def find_values_held_by(n_units: int) -> set[str | None]:
            """The values that at least `n_units` of the reserved rows, or groups, have."""
            held_codes = anonymity.find_common_values(codes[value_index_of_row], units, n_units)
            return {distinct[code] for code in held_codes}

        storable = find_values_held_by(anonymity.choose_fewest_holders(name in fitting.public))
        by_frequency = sorted(counts.keys() & storable, key=lambda value: (-counts[value], value))
        most_frequent = by_frequency[:MAX_CATEGORIES]
        if fitting.has_statistics and len(counts) > MAX_CATEGORIES:
            categories = by_frequency[:MOST_VALUES]
            n_frequent = sum(counts[value] >= _ROWS_FOR_AN_INDICATOR for value in most_frequent)
            n_indicated = max(n_frequent, FEW_VALUES)
        else:
            categories = sorted(most_frequent)
            n_indicated = None

        # New rows bring new values as often as these rows have a value that no other unit has.
        shared = find_values_held_by(n_units=2)
        n_known = sum(counts[value] for value in categories if value in shared)
        n_filled = counts.total()
        return cls(
            name,
            marks_gaps=n_filled < len(rows),
            categories=tuple(categories),
            unknown_share=(n_filled - n_known + 1) / (n_filled + 1),
            by_value=True,
            indicated=n_indicated,
        )

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "CategoricalFeature | None":
        return restore_encoder_part(record, cls) if "categories" in record else None

    def to_json(self) -> dict[str, Any]:
        return dump_without_unset(self, "unknown_share", "by_value", "indicated")

    @property
    def width(self) -> int:
        return len(self.indicators)

    @functools.cached_property
    def indicators(self) -> np.ndarray:
        """For each input, the position of the category that it indicates.

        An indicator of missing values comes last, with the position `len(categories)`.
        """
        slots = list(range(len(self.categories))[: self.indicated])
        if self.marks_gaps:
            slots.append(len(self.categories))
        return np.array(slots, np.int32)

    @functools.cached_property
    def numbers(self) -> dict[float, int]:
        """By number, the position of the category that spells it; −1 if several do."""
        slot_by_number: dict[float, int] = {}
        for category, slot in self._slot_by_spelling.items():
            try:
                number = float(category.replace(",", "."))
            except ValueError:
                continue
            if abs(number) < 2**53:  # Float64 cannot tell larger ones apart.
                slot_by_number[number] = -1 if number in slot_by_number else slot
        return slot_by_number

    @functools.cached_property
    def _slot_by_spelling(self) -> dict[str, int]:
        return {category: slot for slot, category in enumerate(self.categories)}

    @functools.cached_property
    def _slot_by_folded_spelling(self) -> dict[str, int]:
        return {fold_category(category): slot for category, slot in self._slot_by_spelling.items()}

    def write(self, slots: np.ndarray, out: np.ndarray) -> None:
        np.equal(slots[:, None], self.indicators, out=out, casting="unsafe")

    def read(self, column: Column) -> np.ndarray:
        """Reads each row's slot: the position of its cell among `categories`, or −1 if unknown.

        A missing value gets `len(categories)` if training had any, and −1 if not. It warns if far
        more cells are unknown than in training.
        """
        if self._knows_no_value:
            return np.full(len(column.codes), -1, np.int32)
        values, value_index_of_row = self._list_values(column, rows=None)
        slots = [self._find_slot(column, value) for value in values]
        if -1 in slots:
            is_filled = [value is not None for value in values]
            is_unknown = np.less(slots, 0) & is_filled
            n_unknown = int(is_unknown[value_index_of_row].sum())
            if self._are_too_many_unknown(n_unknown, len(column.codes)):
                unknown = [values[index] for index in np.flatnonzero(is_unknown)]
                self._warn_of_unknown(column, unknown, n_unknown)
        return np.array(slots, np.int32).take(value_index_of_row)

    def read_codes(self, column: Column, rows: np.ndarray) -> np.ndarray:
        if self._knows_no_value:
            return np.full(len(rows), -1, np.int32)
        values, value_index_of_row = self._list_values(column, rows)
        slots = [self._find_slot(column, value) for value in values]
        return np.array(slots, np.int32).take(value_index_of_row)

    def explain_if_lost(
        self, column: Column, slots: np.ndarray, usual_unread: float | None
    ) -> str | None:
        """As `Feature.explain_if_lost`, and also if nearly all filled cells are unknown.

        `slots` has each row's position among the categories, and −1 for an unknown one.
        """
        is_unknown = slots[column.is_filled()] < 0
        were_most_known = self.unknown_share is None or self.unknown_share < 0.5
        has_enough_rows = len(is_unknown) >= FEWEST_ROWS_TO_BE_LOST
        if were_most_known and has_enough_rows and is_unknown.mean() >= LOST_SHARE:
            return (
                f"{is_unknown.sum():,} of {len(slots):,} cells of column {quote(column.name)} "
                "are unknown categories"
            )
        return super().explain_if_lost(column, slots, usual_unread)

    def convert_for_export(self, column: Column, slots: np.ndarray) -> np.ndarray:
        """An exported model takes the texts of the cells, as they were written."""
        texts, text_index_of_row = column.table_cells.written_texts
        return np.array(texts, object)[text_index_of_row]

    @property
    def _knows_no_value(self) -> bool:
        """Whether every cell is unknown and was expected to be, as in a column of identifiers.

        Such a column need not be read, which for a million different cells takes seconds.
        """
        return not self.categories and not self.marks_gaps and self.unknown_share == 1

    @property
    def _is_of_format_1(self) -> bool:
        return self.unknown_share is None

    def _list_values(
        self, column: Column, rows: np.ndarray | None
    ) -> tuple[list[str | None], np.ndarray]:
        """The different cells of some rows, or of all, and which of them each row holds."""
        if self._is_of_format_1:
            return column.list_values(slice(None) if rows is None else rows)
        return column.list_spellings(rows)

    def _find_slot(self, column: Column, value: str | None) -> int:
        """Matches a cell of `column` to a category: as spelled, in any case, or as a number.

        Returns the category's position, or −1 for none. A missing value gets `len(categories)` if
        training had any.
        """
        missing_slot = len(self.categories) if self.marks_gaps else -1
        if value is None:
            return missing_slot
        if value in self._slot_by_spelling:
            return self._slot_by_spelling[value]
        folded_value = fold_category(value)
        if folded_value in self._slot_by_folded_spelling:
            return self._slot_by_folded_spelling[folded_value]
        if self._is_of_format_1:
            return -1
        # A frame that holds the code 007 as the number 7 has lost its spelling.
        if self.by_value:
            number = parse_float(value)
            if number in self.numbers:
                return self.numbers[number]
            if not math.isnan(number):
                return self.numbers.get(_undo_float32_rounding(number), -1)
        if column.table_cells.holds_numbers:
            return self.numbers.get(float(value), -1)
        has_default_markers = column.parsing.missing is None
        if has_default_markers and folded_value in MISSING_INPUTS:
            return missing_slot
        return -1

    def _are_too_many_unknown(self, n_unknown: int, n_rows: int) -> bool:
        """Whether unknown cells exceed a share well above the usual, by two standard deviations."""
        usual = _UNRECORDED_UNKNOWN_SHARE if self.unknown_share is None else self.unknown_share
        limit = 0.1 + min(2 * usual, (1 + usual) / 2)
        if limit >= 1:
            return False
        return n_unknown > n_rows * limit + 2 * math.sqrt(n_rows * limit * (1 - limit))

    def _warn_of_unknown(
        self, column: Column, unknown: Sequence[str | None], n_unknown: int
    ) -> None:
        """Warns that `n_unknown` cells are in no category, and shows some `unknown` values."""
        warn(
            f"{column.table_cells.source}: {n_unknown:,} of {len(column.codes):,} cells of column "
            f"{quote(column.name)} are unknown categories, far more than in training, and count as "
            f"none: {itemize(unknown, most=3)}. Check their spelling against "
            f"{itemize(self.categories, most=3)}."
        )


def _treat_lone_marker_as_missing(column: Column, values: list[str | None]) -> list[str | None]:
    """Replaces a marker such as NA by None, if a text file spells "no value" in no other way.

    Beside an empty cell or another marker, it is a category of its own.
    """
    if column.declared_categorical or column.table_cells.is_typed:
        return values
    markers = {value for value in values if value is None or value.casefold() in column.markers}
    if len(markers) != 1:
        return values
    return [None if value in markers else value for value in values]


def _warn_if_all_texts_differ(column: Column, counts: collections.Counter[str]) -> None:
    """Warns of a column of names or sentences. `counts` are those of its reserved rows' values."""
    if column.declared_categorical:
        return
    do_reserved_rows_differ = len(counts) > max(20, 0.9 * counts.total())
    # A few first rows may all differ where the whole column repeats itself well.
    if do_reserved_rows_differ and 2 * len(column.texts) > np.count_nonzero(column.codes >= 0):
        warn(
            f"Column {column.name!r} has another text in almost every row, and teaches little: "
            "name it in --text_columns if it holds sentences, or else in --ignore_columns."
        )


def _undo_float32_rounding(number: float) -> float:
    """Gives 0.3 for the 0.30000001192 that float32 makes of it. Whole numbers stay exact."""
    if number % 1 == 0 or abs(number) > 2**24:
        return number
    return float(str(np.float32(number)))


def fold_category(text: str) -> str:
    """Returns a text without its case and its stray spaces, as categories are matched loosely."""
    return clean_text(text).casefold()
