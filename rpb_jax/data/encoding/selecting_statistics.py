"""Which columns, and which pairs of columns, get a label statistic: those that predict the label.

Everything here sees the reserved rows alone. `label_statistics.py` explains the terms.
"""

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.label_statistics import (
    FEW_VALUES,
    MOST_VALUES,
    PAIR,
    FoldSums,
    LabelStatistic,
    Targets,
    find_slots_of_numbers,
    select_commonest,
)

_MOST_SINGLE_COLUMNS = 32
_MOST_COLUMN_PAIRS = 3
# Pairs are sought among the columns with the most values, and on a limited number of rows.
_COLUMNS_FOR_PAIRS = 16
_ROWS_FOR_PAIRS = 30_000
_FEWEST_PAIRED_CELLS = 50
# In standard errors. Pairs need more, since there are many to be lucky.
_SIGNIFICANT_GAIN = 2.0
_SIGNIFICANT_GAIN_OF_A_PAIR = 3.0


class _StatisticCandidate(NamedTuple):
    """One column, or two, that might get a statistic.

    Attributes:
      columns: Their keys.
      codes: For each of them, its rising values if it holds numbers; None for categories.
      slots: For each of them, the position of each reserved row's value; −1 if it is unknown.
      fewest_holders: How many rows, or groups, a value or pair must have to be stored.
    """

    columns: tuple[str, ...]
    codes: tuple[np.ndarray | None, ...]
    slots: tuple[np.ndarray, ...]
    fewest_holders: int = anonymity.FEWEST_HOLDERS

    @property
    def n_values(self) -> int:
        """How many slots its first column has."""
        return int(self.slots[0].max()) + 1

    def pair_with(self, other: "_StatisticCandidate") -> "_StatisticCandidate":
        """Joins two columns. Two values together can single out a row, so no pair is public."""
        return _StatisticCandidate(
            self.columns + other.columns, self.codes + other.codes, self.slots + other.slots
        )

    def take_first_slots(self, n_rows: int) -> list[np.ndarray]:
        return [slots[:n_rows] for slots in self.slots]


def fit_label_statistics(
    entries: Mapping[str, np.ndarray], targets: Targets, public: Container[str]
) -> tuple[LabelStatistic, ...]:
    """Fits the statistics that predict the label, for the cells that enough rows or groups share.

    Args:
      entries: By column, the positions of the rows' categories as integers, or numbers as floats.
      targets: Their labels.
      public: The columns in which one row is enough for a cell.
    """
    columns = []
    for name, column_entries in entries.items():
        fewest_holders = anonymity.choose_fewest_holders(name in public)
        column = _make_statistic_candidate(name, column_entries, targets.units, fewest_holders)
        if column is not None and column.n_values > 1:
            columns.append(column)
    chosen = _select_single_columns(columns, targets) + _select_column_pairs(columns, targets)
    return tuple(_fit_statistic(candidate, targets) for candidate in chosen)


def _make_statistic_candidate(
    name: str, entries: np.ndarray, units: np.ndarray, fewest_holders: int
) -> _StatisticCandidate | None:
    """Makes a candidate of a column of categories, or of whole numbers of which some are common.

    A number is common if `fewest_holders` of the `units`, which are rows or groups, have it. Any
    other column gives None.
    """
    are_categories = entries.dtype.kind != "f"
    if are_categories:
        return _StatisticCandidate(
            columns=(name,), codes=(None,), slots=(entries,), fewest_holders=fewest_holders
        )
    has_fractions = (entries % 1 > 0).any()
    if has_fractions:
        return None
    is_filled = ~np.isnan(entries)
    codes = select_commonest(entries[is_filled], units[is_filled], MOST_VALUES, fewest_holders)
    if len(codes) == 0:
        return None
    slots = find_slots_of_numbers(entries, codes)
    return _StatisticCandidate((name,), (codes,), (slots,), fewest_holders)


def _select_single_columns(
    columns: Sequence[_StatisticCandidate], targets: Targets
) -> list[_StatisticCandidate]:
    """Picks the columns with many values that predict the label best."""
    candidates = [column for column in columns if column.n_values > FEW_VALUES]
    gains = [_measure_gain_of_column(column, targets) for column in candidates]
    return _keep_highest_gains(candidates, gains, _MOST_SINGLE_COLUMNS)


def _measure_gain_of_column(column: _StatisticCandidate, targets: Targets) -> float:
    """How well a column's values predict the label; for numbers, beyond what their size does."""
    (slots,) = column.slots
    holds_numbers = column.codes[0] is not None
    if holds_numbers:
        ranks = np.searchsorted(np.sort(slots), slots)
        quantile_bins = ranks * FEW_VALUES // len(slots)
        residuals = targets.values - FoldSums([quantile_bins], targets).predict()
        targets = Targets(residuals, targets.units)
    sums = FoldSums([slots], targets, fewest_holders=column.fewest_holders)
    return sums.measure_gain(_SIGNIFICANT_GAIN)


def _select_column_pairs(
    columns: Sequence[_StatisticCandidate], targets: Targets
) -> list[_StatisticCandidate]:
    """Picks the pairs that best predict what the single columns leave unexplained."""
    columns = sorted(columns, key=lambda column: -column.n_values)[:_COLUMNS_FOR_PAIRS]
    pairs = [
        one.pair_with(other)
        for one, other in itertools.combinations(columns, 2)
        if one.n_values * other.n_values >= _FEWEST_PAIRED_CELLS
    ]
    if not pairs:
        return []
    n_rows = _ROWS_FOR_PAIRS // math.ceil(targets.values.shape[1] / 8)  # Many classes take longer.
    first_targets = Targets(targets.values[:n_rows].astype(np.float64), targets.units[:n_rows])
    residuals = _subtract_single_columns(columns, first_targets)
    gains = []
    for pair in pairs:
        sums = FoldSums(pair.take_first_slots(n_rows), residuals)
        has_enough_cells = len(sums.keys) >= _FEWEST_PAIRED_CELLS
        gains.append(sums.measure_gain(_SIGNIFICANT_GAIN_OF_A_PAIR) if has_enough_cells else 0.0)
    return _keep_highest_gains(pairs, gains, _MOST_COLUMN_PAIRS)


def _subtract_single_columns(columns: Sequence[_StatisticCandidate], targets: Targets) -> Targets:
    """The first rows' `targets`, less their least-squares fit by the columns' own statistics."""
    n_rows = len(targets.values)
    by_column = [FoldSums(column.take_first_slots(n_rows), targets).predict() for column in columns]
    predictions = np.stack(by_column, axis=-1)  # (rows, targets, columns)
    residuals = []
    for index, target in enumerate(targets.values.T):
        regressors = predictions[:, index]
        weights = np.linalg.lstsq(regressors, target)[0]
        residuals.append(target - regressors @ weights)
    return Targets(np.column_stack(residuals), targets.units)


def _keep_highest_gains(
    candidates: Sequence[_StatisticCandidate], gains: Sequence[float], most: int
) -> list[_StatisticCandidate]:
    """Keeps up to `most` of the candidates with the highest gains above 0, in their own order."""
    # Rounded, so that another machine's last digits cannot reorder columns that say the same.
    best = np.argsort(-np.round(gains, 6), kind="stable")[:most]
    return [candidates[index] for index in sorted(best) if gains[index] > 0]


def _fit_statistic(candidate: _StatisticCandidate, targets: Targets) -> LabelStatistic:
    """Fits a candidate's statistic on all reserved rows."""
    sums = FoldSums(candidate.slots, targets, fewest_holders=candidate.fewest_holders)
    is_pair = len(candidate.columns) == 2
    slots_by_column = np.divmod(sums.keys, PAIR) if is_pair else (sums.keys,)
    return LabelStatistic(
        columns=candidate.columns,
        codes=tuple(None if codes is None else tuple(codes.tolist()) for codes in candidate.codes),
        cells=tuple(tuple(slots.tolist()) for slots in slots_by_column),
        inputs=tuple(sums.compute_inputs(out_of_fold=False).ravel().tolist()),
    )
