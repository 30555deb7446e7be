"""What the label says about each of many categories, as a few inputs in place of an indicator each.

A statistic is a table of the mean label for each value of a column, or for each pair of values of
two columns. It is fitted on rows that no bound evaluates. A model that trained on those same rows
would find their own labels in it, and trust it too much. So for training alone, each of those rows
gets its inputs from a table that was fitted without the row's fold.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.numbers import CLIP, fit_moments, standardize
from rpb_jax.data.encoding.restoring import Finite, damaged, plain, restored

FOLDS = 5
# A column with no more values than this is served well by its indicators or its ramps.
FEW_VALUES = 24
MOST_VALUES = 100_000
_MOST_NUMBERS = 2_000_000
_MOST_CLASSES = 100
_MOST_SINGLES, _MOST_PAIRS = 32, 3
# Pairs are sought among the columns with the most values, and on a limited number of rows.
_COLUMNS_FOR_PAIRS, _ROWS_FOR_PAIRS, _FEWEST_PAIRED_CELLS = 16, 30_000, 50
# A cell's mean counts as if it had so many more rows with the overall mean.
_SHRINKAGES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
# In standard errors. Pairs need more, since there are many to be lucky.
_SIGNIFICANT, _SIGNIFICANT_PAIR = 2.0, 3.0
# Means are not standardized: a weak statistic stays small, so that penalties can switch it off.
_MEANS_SCALE, _COUNTS_SCALE, _LEAST_DEVIATION = 3.0, 0.3, 0.05
# A pair of slots is the first times this, plus the second.
PAIR = 2**32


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
        """For class indices or a regression's targets, and the number of each row's unit."""
        if labels.dtype.kind == "f":
            values = labels.reshape(len(labels), -1)[:, :_MOST_CLASSES]
            mean, scale = fit_moments(lambda: [values.astype(np.float64)])
        else:
            classes, counts = np.unique(labels, return_counts=True)
            kept = np.argsort(-counts, kind="stable")[: 1 if len(classes) == 2 else _MOST_CLASSES]
            values, mean = labels[:, None] == classes[kept], counts[kept] / len(labels)
            scale = np.sqrt(mean * (1 - mean)).clip(_LEAST_DEVIATION)
        return cls(standardize(values, mean, scale), units)


@dataclasses.dataclass(frozen=True)
class LabelStatistic:
    """A cell's mean label, then how many rows it had. An unknown cell has no rows.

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
        return self.table.shape[1]

    @functools.cached_property
    def table(self) -> np.ndarray:
        """`inputs` in the shape (cells + 1, width)."""
        return np.array(self.inputs, np.float32).reshape(len(self.cells[0]) + 1, -1)

    def rows_of(self, entries: Mapping[str, np.ndarray]) -> np.ndarray:
        """Each example's row of `table`, given what the columns' features have read."""
        found = _positions(self._keys, _joined(self._slots_of(entries)))
        return np.where(found < 0, len(self._keys), found).astype(np.int32)

    def out_of_fold(self, entries: Mapping[str, np.ndarray], targets: Targets) -> "Lookup":
        """The inputs that the rows which it was fitted on are trained on."""
        tally = _Tally(self._slots_of(entries), *targets, self._keys)
        return Lookup(tally.inputs(out_of_fold=True).astype(np.float32), tally.places)

    @property
    def fewest_rows(self) -> int:
        """No cell had fewer rows. It is read off `inputs`, whose counts are at most scaled down."""
        above_none = (self.table[:-1, -1].min() - self.table[-1, -1]) / _COUNTS_SCALE
        return round(math.expm1(above_none))

    def _slots_of(self, entries: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return list(map(_slots, (entries[name] for name in self.columns), self._codes))

    @functools.cached_property
    def _codes(self) -> list[np.ndarray | None]:
        return [None if codes is None else np.array(codes) for codes in self.codes]

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        return _joined([np.array(slots, np.int64) for slots in self.cells])

    def to_json(self) -> dict[str, Any]:
        return plain(self)

    @classmethod
    def from_json(cls, record: object) -> Self:
        found = restored(record, cls)
        sizes = {len(slots) + 1 for slots in found.cells}
        if not 0 < len(found.columns) == len(found.codes) == len(found.cells) or len(sizes) > 1:
            raise damaged("a statistic needs `codes` and equally many `cells` for each column")
        if not found.inputs or len(found.inputs) % min(sizes) or (np.diff(found._keys) <= 0).any():
            raise damaged("a statistic's `cells` must rise, and each needs a row of `inputs`")
        return found


class Lookup(NamedTuple):
    """A statistic's inputs for some examples: a table, and each example's row of it."""

    table: np.ndarray
    rows: np.ndarray

    def with_others(self, examples: np.ndarray, others: "Lookup") -> "Lookup":
        """The same, but these examples take their inputs from `others`."""
        rows = self.rows.copy()
        rows[examples] = len(self.table) + others.rows
        return Lookup(np.concatenate([self.table, others.table]), rows)


class _Candidate(NamedTuple):
    """One column or two, with each row's slots, and how many units a stored cell must have."""

    columns: tuple[str, ...]
    codes: tuple[np.ndarray | None, ...]
    slots: tuple[np.ndarray, ...]
    fewest_holders: int = anonymity.FEWEST_HOLDERS

    @property
    def n_values(self) -> int:
        return int(self.slots[0].max()) + 1

    def paired(self, other: "_Candidate") -> "_Candidate":
        """Two values together can single out a row, so no pair is public."""
        return _Candidate(
            self.columns + other.columns, self.codes + other.codes, self.slots + other.slots
        )

    def first(self, n: int) -> "_Candidate":
        return self._replace(slots=tuple(slots[:n] for slots in self.slots))


class _Tally:
    """The rows and the sums of some values in each of a candidate's cells, fold by fold."""

    def __init__(
        self,
        slots: Sequence[np.ndarray],
        values: np.ndarray,
        units: np.ndarray,
        cells: np.ndarray | None = None,
        fewest_holders: int = anonymity.FEWEST_HOLDERS,
    ) -> None:
        self._values = values
        keys = _joined(slots)
        folds = units % FOLDS
        if cells is None:
            most = min(MOST_VALUES, _MOST_NUMBERS // (values.shape[1] + 1))
            cells = _commonest(keys[keys >= 0], units[keys >= 0], most, fewest_holders)
        self.keys = cells
        # Rows in no cell go to a last one, which stays empty.
        size = len(self.keys) + 1
        self.places = folds * size + _positions(self.keys, keys) % size
        tallies = [np.bincount(self.places, w, FOLDS * size) for w in (*values.T, None)]
        by_fold = np.stack(tallies, axis=-1).reshape(FOLDS, size, -1)
        by_fold[:, -1] = 0
        self.whole = by_fold.sum(axis=0)
        self.without_fold = (self.whole - by_fold).reshape(FOLDS * size, -1)

    @functools.cached_property
    def shrinkage(self) -> float:
        """The one with which the other folds predict each row best."""
        sums, counts = self.without_fold[:, :-1], self.without_fold[:, -1]
        own = np.tile(self.whole, (FOLDS, 1)) - self.without_fold
        agreement, size = (sums * own[:, :-1]).sum(axis=1), (sums**2).sum(axis=1) * own[:, -1]
        errors = [np.sum((size / (counts + m) - 2 * agreement) / (counts + m)) for m in _SHRINKAGES]
        return _SHRINKAGES[int(np.argmin(errors))]

    def means(self, tallies: np.ndarray) -> np.ndarray:
        return tallies[:, :-1] / (tallies[:, -1:] + self.shrinkage)

    def predictions(self) -> np.ndarray:
        """Each row's values, as the other folds predict them."""
        return self.means(self.without_fold).astype(np.float32)[self.places]

    def inputs(self, *, out_of_fold: bool) -> np.ndarray:
        """What the model gets for each cell; or for each fold and cell, without that fold."""
        # The other folds have fewer rows than the whole, which the model must not be able to tell.
        others = np.log1p(self.without_fold[:, -1:] * FOLDS / (FOLDS - 1))
        middle, spread = fit_moments(lambda: [others[self.places]])
        means = self.means(self.without_fold if out_of_fold else self.whole)
        counts = others if out_of_fold else np.log1p(self.whole[:, -1:])
        sizes = _COUNTS_SCALE * (counts - middle) / np.maximum(spread, 1)
        return np.hstack([(_MEANS_SCALE * means).clip(-CLIP, CLIP), sizes]).round(4)

    def gain(self, significant: float) -> float:
        """The squared error that `predictions` remove, or 0 if that may be luck."""
        gains = (self._values**2 - (self._values - self.predictions()) ** 2).sum(1, np.float64)
        luck = significant * gains.std() / math.sqrt(len(gains))
        return float(gains.mean()) if gains.mean() > luck else 0.0


def fit_statistics(
    entries: Mapping[str, np.ndarray], targets: Targets, public: Container[str]
) -> Iterator[LabelStatistic]:
    """The statistics that tell something. Their cells are those that enough rows or groups share.

    Args:
      entries: By column, the rows' slots of categories as integers, or their numbers as floats.
      targets: Their labels.
      public: The columns of which one row is enough.
    """
    columns = []
    for name in entries:
        fewest = anonymity.fewest_holders(name in public)
        column = _candidate(name, entries[name], targets.units, fewest)
        if column is not None and column.n_values > 1:
            columns.append(column)
    for candidate in (*_singles(columns, targets), *_pairs(columns, targets)):
        yield _fitted(candidate, targets)


def _candidate(name: str, entries: np.ndarray, units: np.ndarray, fewest: int) -> _Candidate | None:
    """Of numbers, only whole ones are taken for codes."""
    if entries.dtype.kind != "f":
        return _Candidate((name,), (None,), (entries,), fewest)
    if (entries % 1 > 0).any():
        return None
    is_filled = ~np.isnan(entries)
    codes = _commonest(entries[is_filled], units[is_filled], MOST_VALUES, fewest)
    if not len(codes):
        return None
    return _Candidate((name,), (codes,), (_slots(entries, codes),), fewest)


def _commonest(values: np.ndarray, units: np.ndarray, most: int, fewest: int) -> np.ndarray:
    """Up to `most` of the values that `fewest` units have, rising."""
    distinct, counts = np.unique(values, return_counts=True)
    is_common = np.isin(distinct, anonymity.common(values, units, fewest))
    return np.sort(distinct[is_common][np.argsort(-counts[is_common], kind="stable")[:most]])


def _singles(columns: Sequence[_Candidate], targets: Targets) -> list[_Candidate]:
    """Columns with many values that predict the label; for numbers, better than their size does."""

    def gain(column: _Candidate) -> float:
        values, (slots,) = targets.values, column.slots
        if column.codes[0] is not None:
            ranges = np.searchsorted(np.sort(slots), slots) * FEW_VALUES // len(slots)
            values = values - _Tally([ranges], *targets).predictions()
        tally = _Tally([slots], values, targets.units, fewest_holders=column.fewest_holders)
        return tally.gain(_SIGNIFICANT)

    many = [column for column in columns if column.n_values > FEW_VALUES]
    return _best(many, list(map(gain, many)), _MOST_SINGLES)


def _pairs(columns: Sequence[_Candidate], targets: Targets) -> list[_Candidate]:
    """Pairs of columns that predict what a weighted sum of the columns' own statistics does not."""
    columns = sorted(columns, key=lambda column: -column.n_values)[:_COLUMNS_FOR_PAIRS]
    pairs = [
        one.paired(other)
        for one, other in itertools.combinations(columns, 2)
        if one.n_values * other.n_values >= _FEWEST_PAIRED_CELLS
    ]
    if not pairs:
        return []
    n = _ROWS_FOR_PAIRS // math.ceil(targets.values.shape[1] / 8)  # Many classes take longer.
    values, units = targets.values[:n].astype(np.float64), targets.units[:n]
    alone = np.stack([_Tally(c.first(n).slots, values, units).predictions() for c in columns], -1)
    rest = np.column_stack(
        [
            y - x @ np.linalg.lstsq(x, y)[0]
            for x, y in zip(alone.swapaxes(0, 1), values.T, strict=True)
        ]
    )
    tallies = (_Tally(pair.first(n).slots, rest, units) for pair in pairs)
    gains = [t.gain(_SIGNIFICANT_PAIR) * (len(t.keys) >= _FEWEST_PAIRED_CELLS) for t in tallies]
    return _best(pairs, gains, _MOST_PAIRS)


def _best(candidates: Sequence[_Candidate], gains: Sequence[float], most: int) -> list[_Candidate]:
    # Rounded, so that another machine's last digits cannot reorder columns that say the same.
    order = np.argsort(-np.round(gains, 6), kind="stable")[:most]
    return [candidates[i] for i in sorted(order) if gains[i] > 0]


def _fitted(candidate: _Candidate, targets: Targets) -> LabelStatistic:
    tally = _Tally(candidate.slots, *targets, fewest_holders=candidate.fewest_holders)
    cells = np.divmod(tally.keys, PAIR)[-len(candidate.columns) :]
    return LabelStatistic(
        candidate.columns,
        tuple(None if codes is None else tuple(codes.tolist()) for codes in candidate.codes),
        tuple(tuple(slots.tolist()) for slots in cells),
        tuple(tally.inputs(out_of_fold=False).ravel().tolist()),
    )


def _joined(slots: Sequence[np.ndarray]) -> np.ndarray:
    """One number for each row's slots, which is negative if any of them is."""
    if len(slots) == 1:
        return slots[0].astype(np.int64)
    return np.where(slots[1] < 0, -1, slots[0].astype(np.int64) * PAIR + slots[1])


def _slots(entries: np.ndarray, codes: np.ndarray | None) -> np.ndarray:
    if codes is None:
        return entries
    return np.where(np.isnan(entries), len(codes), _positions(codes, entries))


def _positions(rising: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where each value is among the rising ones, or -1."""
    if not len(rising):
        return np.full(len(values), -1)
    found = np.searchsorted(rising, values).clip(max=len(rising) - 1)
    return np.where(rising[found] == values, found, -1)
