"""How numbers become a model's inputs: clipped standard scores, and ramps across their bins."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.feature import Feature, Fitting
from rpb_jax.data.encoding.restoring import Finite, Scale, damaged, restored, without_unset
from rpb_jax.data.hashing import rounded
from rpb_jax.data.table import Column

# Stored encoders rely on this value: it cannot change.
CLIP = 10.0

# Stored encoders rely on this value: it cannot change. However many ramps a column has, they
# together move this far from its lowest value to its highest.
_RAMPS_LENGTH = 3.0
_MOST_RAMPS_IN_A_TABLE = 640
_FEWEST_BINS = 6
_ROWS_FOR_A_BIN = 8
# A column is spiky if one value fills this much of it, as 0 does in a column of capital gains.
_SPIKY_SHARE = 0.3
_ROWS_FOR_A_SPIKE = 10
# Beside a text, this few different numbers are taken for codes, as in 2, 3, 4, "more".
_MOST_CODES = 10


def fit_moments(
    blocks: Callable[[], Iterable[np.ndarray]], *, sparse: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and scale of each column, ignoring NaN. `blocks()` gives the rows anew.

    With `sparse`, a column that is mostly 0 has the typical size of its other values as its scale.
    Its tiny deviation would blow each of them up, and a network would learn their rows by heart.
    """
    count = np.maximum(sum(np.sum(~np.isnan(block), axis=0) for block in blocks()), 1)
    mean = sum(np.nansum(block, axis=0) for block in blocks()) / count
    std = np.sqrt(sum(np.nansum((block - mean) ** 2, axis=0) for block in blocks()) / count)
    if sparse:
        filled = sum(np.sum(np.abs(block) > 0, axis=0) for block in blocks())
        size = np.sqrt((std**2 + mean**2) * count / np.maximum(filled, 1))
        std = np.where(2 * filled < count, size, std)
    # A constant column's deviation is zero or rounding noise, and useless as a unit.
    constant = std <= 1e-12 * np.abs(mean)
    return mean, np.where(constant, np.where(mean == 0, 1.0, np.abs(mean)), std)


def standardize(
    values: np.ndarray, mean: np.ndarray | float, scale: np.ndarray | float
) -> np.ndarray:
    """Clipped standard scores, with 0 (the mean) for a missing value."""
    # Float64 first: a timestamp loses its variation in float32.
    with np.errstate(over="ignore"):
        scores = (values.astype(np.float64) - mean) / scale
    scores[np.isnan(scores)] = 0.0
    return scores.clip(-CLIP, CLIP).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class NumericFeature(Feature):
    """A standard score, then perhaps an indicator of missing values. A text counts as missing."""

    kind = "numbers"
    name: str
    marks_gaps: bool
    mean: Finite
    scale: Scale

    @classmethod
    def fit(cls, name: str, column: Column, fitting: Fitting) -> "NumericFeature | None":
        (rows, units), bins = fitting.reserved, (fitting.bins, fitting.n_columns)
        numbers, n_texts = column.numbers[rows], np.sum(column.codes[rows] >= 0)
        present = numbers[~np.isnan(numbers)]
        are_most = len(present) > n_texts and len(np.unique(present)) > _MOST_CODES
        if column.declared_categorical or (n_texts and not are_most):
            return None
        return _fitted(name, numbers, units, bins_for_each(*bins), is_wide(*bins))

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "NumericFeature | None":
        if "kind" in record or "categories" in record:
            return None
        if "edges" not in record:
            return restored(record, NumericFeature)
        feature = restored(record, BinnedFeature)
        rising = all(low < high for low, high in itertools.pairwise(feature.edges))
        if not (rising and len(feature.edges) - 1 == len(feature.centers) > 0):
            raise damaged("`edges` must rise, and `centers` must have one entry fewer")
        return feature

    @property
    def width(self) -> int:
        return 1 + self.marks_gaps

    def read(self, column: Column) -> np.ndarray:
        column.check_finite()
        if column.texts:
            flags = "--missing, --decimal or --categorical_columns"
            column.warn_of_unread(column.codes >= 0, "a number", flags)
        return column.numbers

    def quantities(self, column: Column, rows: np.ndarray) -> np.ndarray:
        return column.numbers[rows]

    codes = quantities

    def to_json(self) -> dict[str, Any]:
        return without_unset(self, "in_float32")


@dataclasses.dataclass(frozen=True)
class BinnedFeature(NumericFeature):
    """The same, then a ramp for each bin and an indicator for each spike.

    A ramp rises linearly across its bin and is flat on both sides. So a weighted sum of the ramps
    is any piecewise-linear function of the number, and small weights make it a smooth one.

    Attributes:
      edges: The bins' edges, rising.
      centers: The mean of each ramp, which is subtracted. A missing value gives zeros.
      spikes: Exact values that occur often, and may mean something that their neighbours do not.
      in_float32: Whether numbers are equal if they are so in float32, as since format 3. A number
        then has the same encoding in both precisions.
    """

    edges: tuple[Finite, ...]
    centers: tuple[Finite, ...]
    spikes: tuple[Finite, ...]
    in_float32: bool = False

    @property
    def width(self) -> int:
        return super().width + len(self.centers) + len(self.spikes)

    @property
    def height(self) -> float:
        """How far each ramp rises."""
        return _RAMPS_LENGTH / math.sqrt(len(self.centers))


class NumericBlock:
    """Applies several features side by side, in a few operations on whole arrays."""

    def __init__(self, features: Sequence[NumericFeature]) -> None:
        ends = np.cumsum([feature.width for feature in features])
        self._width, self._scores = ends[-1], np.array([0, *ends[:-1]])
        self._means, self._scales = np.array([(f.mean, f.scale) for f in features], np.float64).T
        self._gapped = np.flatnonzero([feature.marks_gaps for feature in features])
        self._edges: list[tuple[int, np.ndarray]] = []
        ramps, spikes = [], []
        for column, feature in enumerate(features):
            if isinstance(feature, BinnedFeature):
                bins, first = len(feature.centers), self._scores[column] + 1 + feature.marks_gaps
                height, binned = feature.height, len(self._edges)
                ramps += [(binned, first + i, i, c, height) for i, c in enumerate(feature.centers)]
                spikes += [
                    (column, first + bins + i, s, feature.in_float32)
                    for i, s in enumerate(feature.spikes)
                ]
                self._edges.append((column, np.array(feature.edges, np.float64)))
        self._ramps = _by_field(ramps, (int, int, np.float32, np.float32, np.float32))
        self._spikes = _by_field(spikes, (int, int, np.float64, bool))

    def encode(self, numbers: np.ndarray) -> np.ndarray:
        """The float32 inputs for float64 numbers of shape (row, feature)."""
        out = np.empty((len(numbers), self._width), np.float32)
        out[:, self._scores] = standardize(numbers, self._means, self._scales)
        if self._gapped.size:
            out[:, self._scores[self._gapped] + 1] = np.isnan(numbers[:, self._gapped])
        if self._edges:
            places = np.array([_place(numbers[:, column], edges) for column, edges in self._edges])
            source, target, bins, centers, heights = self._ramps
            ramps = ((places.T[:, source] - bins).clip(0, 1) - centers) * heights
            out[:, target] = np.where(np.isnan(ramps), 0, ramps)
            source, target, values, in_float32 = self._spikes
            cells = numbers[:, source]
            out[:, target] = np.where(in_float32, cells.astype(np.float32), cells) == values
        return out


def _by_field(records: list[Any], types: tuple[type, ...]) -> list[np.ndarray]:
    return [np.array([record[i] for record in records], kind) for i, kind in enumerate(types)]


def bins_for_each(bins: int, columns: int) -> int:
    """The bins that each of so many columns can have. Very wide data get none."""
    affordable = _MOST_RAMPS_IN_A_TABLE // max(columns, 1)
    return min(bins, affordable) if affordable >= _FEWEST_BINS else 0


def is_wide(bins: int, columns: int) -> bool:
    """Whether bins were asked for that so many columns cannot have. They may be sparse instead."""
    return bins > 0 and not bins_for_each(bins, columns)


def fit_score(
    numbers: np.ndarray, units: np.ndarray, *, sparse: bool = False
) -> tuple[bool, float, float]:
    """Whether one column has missing values, and the mean and scale that may be stored of it."""
    holders = np.array([np.count_nonzero(np.bincount(units[np.abs(numbers) > 0]))])
    moments = fit_moments(lambda: [numbers[:, None]], sparse=sparse)
    mean, scale = anonymity.coarse_moments(*moments, holders)
    return bool(np.isnan(numbers).any()), float(mean[0]), float(scale[0])


def _fitted(
    name: str, numbers: np.ndarray, units: np.ndarray, bins: int, sparse: bool
) -> NumericFeature:
    """The feature for the reserved rows' numbers, with at most so many quantile bins."""
    score = name, *fit_score(numbers, units, sparse=sparse)
    is_present = ~np.isnan(numbers)
    # No bin may be so narrow that rounding to float32 crosses it.
    present, units = rounded(numbers[is_present]), units[is_present]
    values, counts = np.unique(present, return_counts=True)
    bins = min(bins, len(present) // _ROWS_FOR_A_BIN)
    if bins < 2 or len(values) < 3 or not (span := anonymity.inner_range(present, units)):
        return NumericFeature(*score)
    inner = anonymity.blurred(_edges(values, counts, bins), present, units).clip(*span)
    if len(edges := tuple(np.unique(rounded(np.r_[span, inner])).tolist())) < 2:
        return NumericFeature(*score)
    ramps = _place(values, edges)[:, None] - np.arange(len(edges) - 1, dtype=np.float32)
    centers = np.average(ramps.clip(0, 1), axis=0, weights=counts).round(4)
    spikes = np.intersect1d(_spikes(values, counts, bins), anonymity.common(present, units))
    spikes = np.unique(spikes.astype(np.float32))
    return BinnedFeature(
        *score, edges, tuple(centers.tolist()), tuple(spikes.tolist()), in_float32=True
    )


def _place(numbers: np.ndarray, edges: Sequence[float] | np.ndarray) -> np.ndarray:
    """How many bins lie below each number, with a fraction for the one that it is in."""
    return np.interp(numbers, edges, np.arange(len(edges))).astype(np.float32)


def _edges(values: np.ndarray, counts: np.ndarray, bins: int) -> np.ndarray:
    """Quantiles, but a frequent value counts for one bin at most and leaves the rest to others."""
    if len(values) <= bins + 1:
        return values
    mass = counts.astype(np.float64)
    for _ in range(8):  # Each round lowers the cap towards the mass of one bin.
        mass = np.minimum(counts, mass.sum() / bins)
    inner = np.searchsorted(np.cumsum(mass), np.arange(1, bins) * mass.sum() / bins)
    return np.unique(values[[0, *inner, -1]])


def _spikes(values: np.ndarray, counts: np.ndarray, bins: int) -> np.ndarray:
    if len(values) <= bins + 1 or counts.max() < _SPIKY_SHARE * counts.sum():
        return values[:0]
    commonest = np.argsort(-counts, kind="stable")[: 3 * bins // 2]
    return np.sort(values[commonest[counts[commonest] >= _ROWS_FOR_A_SPIKE]])
