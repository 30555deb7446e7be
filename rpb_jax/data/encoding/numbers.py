"""How a column of numbers becomes a model's inputs."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from rpb_jax.data.encoding.restoring import Finite, Scale, damaged, plain, restored
from rpb_jax.data.encoding.standardizing import fit_moments, standardize
from rpb_jax.data.table import Column

# Stored encoders rely on this value: it cannot change. However many ramps a column has, they
# together move this far from its lowest value to its highest.
_RAMPS_LENGTH = 3.0
_MOST_RAMPS_IN_A_TABLE = 640
_FEWEST_BINS = 6
_ROWS_FOR_A_BIN = 8
# A column is spiky if one value fills this much of it, as 0 does in a column of capital gains.
_SPIKY_SHARE = 0.3
_ROWS_FOR_A_SPIKE = 10


@dataclasses.dataclass(frozen=True)
class NumericFeature:
    """A standard score, then a gap indicator if there is one. A text counts as a gap."""

    name: str
    marks_gaps: bool
    mean: Finite
    scale: Scale

    @property
    def width(self) -> int:
        return 1 + self.marks_gaps

    def write(self, column: Column, rows: np.ndarray, out: np.ndarray) -> None:
        numbers = column.numbers[rows]
        out[:, 0] = standardize(numbers, self.mean, self.scale)
        if self.marks_gaps:
            out[:, 1] = np.isnan(numbers)

    def to_json(self) -> dict[str, Any]:
        return plain(self)


@dataclasses.dataclass(frozen=True)
class BinnedFeature(NumericFeature):
    """The same, then a ramp for each bin and an indicator for each spike.

    A ramp rises linearly across its bin and is flat on both sides. So a weighted sum of the ramps
    is any piecewise-linear function of the number, and small weights make it a smooth one.

    Attributes:
      edges: The bins' edges, rising.
      centers: The mean of each ramp, which is subtracted. A gap gives zeros.
      spikes: Exact values that occur often, and may mean something that their neighbours do not.
    """

    edges: tuple[Finite, ...]
    centers: tuple[Finite, ...]
    spikes: tuple[Finite, ...]

    @property
    def width(self) -> int:
        return super().width + len(self.centers) + len(self.spikes)

    def write(self, column: Column, rows: np.ndarray, out: np.ndarray) -> None:
        super().write(column, rows, out)
        numbers, start, bins = column.numbers[rows], super().width, len(self.centers)
        ramps = np.nan_to_num(_ramps(numbers, self.edges) - np.array(self.centers, np.float32))
        out[:, start : start + bins] = ramps * (_RAMPS_LENGTH / math.sqrt(bins))
        out[:, start + bins :] = numbers[:, None] == np.array(self.spikes)


def numeric_from_json(record: object) -> NumericFeature:
    """The feature that `to_json` described."""
    if not (isinstance(record, dict) and "edges" in record):
        return restored(record, NumericFeature)
    feature = restored(record, BinnedFeature)
    rising = all(low < high for low, high in itertools.pairwise(feature.edges))
    if not (rising and len(feature.edges) - 1 == len(feature.centers) > 0):
        raise damaged("`edges` must rise, and `centers` must have one entry fewer")
    return feature


def bins_for_each(bins: int, columns: int) -> int:
    """The bins that each of so many columns can have. Very wide data get none."""
    affordable = _MOST_RAMPS_IN_A_TABLE // max(columns, 1)
    return min(bins, affordable) if affordable >= _FEWEST_BINS else 0


def fit_numeric(name: str, numbers: np.ndarray, bins: int = 0) -> NumericFeature:
    """The feature for these values of a column.

    Args:
      name: The column's key.
      numbers: Its values in the rows that may be used for fitting. NaN is a gap.
      bins: At most so many quantile bins. With 0 the feature is the standard score alone.
    """
    mean, scale = fit_moments(lambda: [numbers[:, None]])
    score = name, bool(np.isnan(numbers).any()), float(mean[0]), float(scale[0])
    present = numbers[~np.isnan(numbers)]
    values, counts = np.unique(present, return_counts=True)
    bins = min(bins, len(present) // _ROWS_FOR_A_BIN)
    if bins < 2 or len(values) < 3:
        return NumericFeature(*score)
    edges = tuple(_edges(values, counts, bins).tolist())
    centers = np.average(_ramps(values, edges), axis=0, weights=counts).round(4)
    spikes = _spikes(values, counts, bins)
    return BinnedFeature(*score, edges, tuple(centers.tolist()), tuple(spikes.tolist()))


def _ramps(numbers: np.ndarray, edges: tuple[float, ...]) -> np.ndarray:
    """Shape (number, bin): 0 below the bin, 1 above it."""
    place = np.interp(numbers, edges, np.arange(len(edges))).astype(np.float32)
    return np.clip(place[:, None] - np.arange(len(edges) - 1, dtype=np.float32), 0, 1)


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
