"""What the label says about each of many categories, as a few inputs in place of an indicator each.

A statistic is a table of the mean label for each cell: each value of a column, or each pair of
values of two columns. It is fitted on rows that no bound evaluates. A model that trained on those
same rows would find their own labels in it, and trust it too much. So for training alone, each of
those rows gets its inputs from a table that was fitted without the row's fold.

A slot numbers a column's value, and is −1 for an unknown one. A key numbers a cell.
`selecting_statistics.py` decides which columns get a statistic.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.numbers import CLIP, fit_moments, standardize
from rpb_jax.data.encoding.restoring import (
    Finite,
    dump_encoder_part,
    make_damage_error,
    restore_encoder_part,
)

# A column with no more values than this is served well by its indicators or its ramps.
FEW_VALUES = 24
MOST_VALUES = 100_000
# The key of a pair of slots is the first times this, plus the second.
PAIR = 2**32

_N_FOLDS = 5
_MOST_NUMBERS_IN_A_STATISTIC = 2_000_000
_MOST_TARGETS = 100
# A cell's mean counts as if it had this many more rows at the overall mean. The best is chosen.
_SHRINKAGES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
# Means are not standardized: a weak statistic stays small, so that penalties can switch it off.
_MEANS_SCALE = 3.0
_COUNTS_SCALE = 0.3
_LEAST_DEVIATION_OF_A_CLASS = 0.05


class Targets(NamedTuple):
    """The labels of the rows that statistics are fitted on.

    Attributes:
      values: Shape (rows, outputs), with the mean 0 and about the deviation 1.
      units: The number of each row, or of its group. The rows of a group share a fold.
    """

    values: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, units: np.ndarray) -> "Targets":
        """Standardizes a regression's floats, or an indicator of each of the commonest classes."""
        if labels.dtype.kind == "f":
            values = labels.reshape(len(labels), -1)[:, :_MOST_TARGETS]
            mean, scale = fit_moments(lambda: [values.astype(np.float64)])
        else:
            classes, counts = np.unique(labels, return_counts=True)
            # Of two classes, one indicator says all.
            n_kept = 1 if len(classes) == 2 else _MOST_TARGETS
            kept = np.argsort(-counts, kind="stable")[:n_kept]
            values = labels[:, None] == classes[kept]
            mean = counts[kept] / len(labels)
            scale = np.sqrt(mean * (1 - mean)).clip(_LEAST_DEVIATION_OF_A_CLASS)
        return cls(standardize(values, mean, scale), units)


class Lookup(NamedTuple):
    """A statistic's inputs for some examples: example i gets `table[rows[i]]`."""

    table: np.ndarray
    rows: np.ndarray

    def override(self, examples: np.ndarray, others: "Lookup") -> "Lookup":
        """Returns a lookup in which the examples at these positions get the inputs of `others`."""
        rows = self.rows.copy()
        rows[examples] = len(self.table) + others.rows
        return Lookup(np.concatenate([self.table, others.table]), rows)


@dataclasses.dataclass(frozen=True)
class LabelStatistic:
    """Gives an example its cell's mean label, then how many rows it had. An unknown cell has none.

    Attributes:
      columns: The keys of one column, or of two.
      codes: For each of them, its rising values if it holds numbers; None for categories.
      cells: For each of them, its slot in each cell: a category's, or a position in `codes`. The
        slot after the last is that of a missing value.
      inputs: A row for each cell and a last one for any other, flattened.
    """

    columns: tuple[str, ...]
    codes: tuple[tuple[Finite, ...] | None, ...]
    cells: tuple[tuple[int, ...], ...]
    inputs: tuple[Finite, ...]

    @property
    def width(self) -> int:
        """How many inputs it gives the model."""
        return self.table.shape[1]

    @functools.cached_property
    def table(self) -> np.ndarray:
        """`inputs` in the shape (cells + 1, width)."""
        return np.array(self.inputs, np.float32).reshape(len(self.cells[0]) + 1, -1)

    def look_up(self, entries: Mapping[str, np.ndarray]) -> Lookup:
        """Finds each example's row of `table`, given what the columns' features have read."""
        positions = _find_in_sorted(self._keys, _join_slots(self._read_slots(entries)))
        rows = np.where(positions < 0, len(self._keys), positions)
        return Lookup(self.table, rows.astype(np.int32))

    def compute_out_of_fold(self, entries: Mapping[str, np.ndarray], targets: Targets) -> Lookup:
        """Computes the inputs of the rows that it was fitted on, each from the other folds."""
        sums = FoldSums(self._read_slots(entries), targets, keys=self._keys)
        return Lookup(sums.compute_inputs(out_of_fold=True).astype(np.float32), sums.places)

    @property
    def fewest_rows(self) -> int:
        """No cell had fewer rows. It is read off `inputs`, whose counts are at most scaled down."""
        count_inputs = self.table[:, -1]
        # The last row of the table is that of a cell without rows.
        log_count = (count_inputs[:-1].min() - count_inputs[-1]) / _COUNTS_SCALE
        return round(math.expm1(log_count))

    def _read_slots(self, entries: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """For each of its columns, the position of each example's value; −1 if it is unknown."""
        slots = []
        for name, codes in zip(self.columns, self._code_arrays, strict=True):
            if codes is None:
                slots.append(entries[name])
            else:
                slots.append(find_slots_of_numbers(entries[name], codes))
        return slots

    @functools.cached_property
    def _code_arrays(self) -> list[np.ndarray | None]:
        return [None if codes is None else np.array(codes) for codes in self.codes]

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        """The key of each cell, rising."""
        return _join_slots([np.array(slots, np.int64) for slots in self.cells])

    def to_json(self) -> dict[str, Any]:
        return dump_encoder_part(self)

    @classmethod
    def from_json(cls, record: object) -> Self:
        """Restores what `to_json` wrote, and refuses fields that do not fit together."""
        statistic = restore_encoder_part(record, cls)
        n_columns = len(statistic.columns)
        has_all_columns = len(statistic.codes) == len(statistic.cells) == n_columns
        has_equal_lengths = len({len(slots) for slots in statistic.cells}) == 1
        if not (has_all_columns and has_equal_lengths):
            raise make_damage_error(
                "a statistic needs `codes` and equally many `cells` for each column"
            )
        n_rows = len(statistic.cells[0]) + 1
        has_whole_rows = len(statistic.inputs) > 0 and len(statistic.inputs) % n_rows == 0
        if not has_whole_rows or (np.diff(statistic._keys) <= 0).any():
            raise make_damage_error(
                "a statistic's `cells` must rise, and each needs a row of `inputs`"
            )
        return statistic


class FoldSums:
    """The sums of some rows' targets in each cell, with and without each fold.

    A row of sums holds one for each target, and last the number of rows that were added up.

    Attributes:
      keys: The cells, rising. Rows in none of them go to a further cell, whose sums stay 0.
      whole: A row of sums for each cell.
      without_fold: For each fold and, within it, each cell: the sums over the other folds.
      places: For each of the rows, the position of its fold and cell in `without_fold`.
    """

    def __init__(
        self,
        slots: Sequence[np.ndarray],
        targets: Targets,
        *,
        keys: np.ndarray | None = None,
        fewest_holders: int = anonymity.FEWEST_HOLDERS,
    ) -> None:
        """Adds up the rows.

        Args:
          slots: For one column or two, the position of each row's value; −1 if it is unknown.
          targets: The rows' labels, and which of the rows form a group.
          keys: The cells, each being a value or a pair of values. By default the commonest.
          fewest_holders: How many rows, or groups, such a default cell must have.
        """
        values, units = targets
        self._values = values
        key_of_row = _join_slots(slots)
        if keys is None:
            most_cells = min(MOST_VALUES, _MOST_NUMBERS_IN_A_STATISTIC // (values.shape[1] + 1))
            is_known = key_of_row >= 0
            keys = select_commonest(
                key_of_row[is_known], units[is_known], most_cells, fewest_holders
            )
        self.keys = keys
        n_cells = len(keys) + 1
        cell_of_row = _find_in_sorted(keys, key_of_row) % n_cells  # −1 becomes the last cell.
        fold_of_row = units % _N_FOLDS
        self.places = fold_of_row * n_cells + cell_of_row

        n_places = _N_FOLDS * n_cells
        sums = [np.bincount(self.places, target, n_places) for target in values.T]
        counts = np.bincount(self.places, minlength=n_places)
        by_fold = np.stack([*sums, counts], axis=-1).reshape(_N_FOLDS, n_cells, -1)
        by_fold[:, -1] = 0
        self.whole = by_fold.sum(axis=0)
        self.without_fold = (self.whole - by_fold).reshape(n_places, -1)

    @functools.cached_property
    def shrinkage(self) -> float:
        """That of `_SHRINKAGES` with which the other folds predict each row best."""
        other_sums = self.without_fold[:, :-1]
        other_counts = self.without_fold[:, -1]
        own_fold = np.tile(self.whole, (_N_FOLDS, 1)) - self.without_fold
        cross_terms = (other_sums * own_fold[:, :-1]).sum(axis=1)
        square_terms = (other_sums**2).sum(axis=1) * own_fold[:, -1]
        errors = []
        for shrinkage in _SHRINKAGES:
            # The squared error of `other_sums / divisor`, less a part that no shrinkage changes.
            divisor = other_counts + shrinkage
            errors.append(np.sum((square_terms / divisor - 2 * cross_terms) / divisor))
        return _SHRINKAGES[int(np.argmin(errors))]

    def _compute_means(self, sums: np.ndarray) -> np.ndarray:
        """The mean targets for some rows of sums, shrunk towards the overall mean of 0."""
        return sums[:, :-1] / (sums[:, -1:] + self.shrinkage)

    def predict(self) -> np.ndarray:
        """Predicts each row's targets by the mean of its cell in the other folds."""
        return self._compute_means(self.without_fold).astype(np.float32)[self.places]

    def compute_inputs(self, *, out_of_fold: bool) -> np.ndarray:
        """Computes what the model gets: the scaled means, and the scaled logarithm of the count.

        The result has a row for each row of `whole`, or with `out_of_fold` of `without_fold`.
        """
        # The other folds have fewer rows than the whole, which the model must not be able to tell.
        other_log_counts = np.log1p(self.without_fold[:, -1:] * _N_FOLDS / (_N_FOLDS - 1))
        middle, spread = fit_moments(lambda: [other_log_counts[self.places]])
        if out_of_fold:
            means = self._compute_means(self.without_fold)
            log_counts = other_log_counts
        else:
            means = self._compute_means(self.whole)
            log_counts = np.log1p(self.whole[:, -1:])
        mean_inputs = (_MEANS_SCALE * means).clip(-CLIP, CLIP)
        count_inputs = _COUNTS_SCALE * (log_counts - middle) / np.maximum(spread, 1)
        return np.hstack([mean_inputs, count_inputs]).round(4)

    def measure_gain(self, standard_errors: float) -> float:
        """The mean squared error that `predict` removes; 0 if within `standard_errors` of 0."""
        residuals = self._values - self.predict()
        gains = (self._values**2 - residuals**2).sum(axis=1, dtype=np.float64)
        luck = standard_errors * gains.std() / math.sqrt(len(gains))
        return float(gains.mean()) if gains.mean() > luck else 0.0


def select_commonest(
    values: np.ndarray, units: np.ndarray, most: int, fewest_holders: int
) -> np.ndarray:
    """Picks the `most` commonest of the values that `fewest_holders` units have, and sorts them.

    `units` numbers the row of each value or, with groups, its group.
    """
    distinct, counts = np.unique(values, return_counts=True)
    may_be_stored = np.isin(distinct, anonymity.find_common_values(values, units, fewest_holders))
    commonest = np.argsort(-counts[may_be_stored], kind="stable")[:most]
    return np.sort(distinct[may_be_stored][commonest])


def find_slots_of_numbers(numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Each number's position among the rising `codes`, or −1. A missing value follows the last."""
    return np.where(np.isnan(numbers), len(codes), _find_in_sorted(codes, numbers))


def _join_slots(slots: Sequence[np.ndarray]) -> np.ndarray:
    """Joins the positions of each row's values, in one column or two, into one integer.

    It is negative if any position is, which stands for an unknown value.
    """
    if len(slots) == 1:
        return slots[0].astype(np.int64)
    return np.where(slots[1] < 0, -1, slots[0].astype(np.int64) * PAIR + slots[1])


def _find_in_sorted(rising: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The position of each value among the rising ones, or −1 if it is not among them."""
    if len(rising) == 0:
        return np.full(len(values), -1)
    positions = np.searchsorted(rising, values).clip(max=len(rising) - 1)
    return np.where(rising[positions] == values, positions, -1)
