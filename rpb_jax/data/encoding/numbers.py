"""How numbers become a model's inputs: clipped standard scores, and ramps across their bins."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.feature import Feature, Fitting
from rpb_jax.data.encoding.restoring import (
    Finite,
    Scale,
    dump_without_unset,
    make_damage_error,
    restore_encoder_part,
)
from rpb_jax.data.hashing import round_to_float32
from rpb_jax.data.table import Column

# The largest size of a standard score. Stored encoders rely on this value: it cannot change.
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
_MOST_CODES_BESIDE_A_TEXT = 10
# Each round lowers the cap on a frequent value's weight towards the weight of one bin.
_CAPPING_ROUNDS = 8


def fit_moments(
    blocks: Callable[[], Iterable[np.ndarray]], *, sparse: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Computes the mean and the scale of each column, ignoring NaN. The scale is never 0.

    Args:
      blocks: Gives all rows, as blocks of shape (rows, columns), anew at every call.
      sparse: Whether a column that is mostly 0 has the typical size of its other values as its
        scale. Its tiny deviation would blow each of them up, and a network would learn their rows
        by heart.
    """
    n_present = sum(np.sum(~np.isnan(block), axis=0) for block in blocks())
    count = np.maximum(n_present, 1)
    mean = sum(np.nansum(block, axis=0) for block in blocks()) / count
    sum_of_squares = sum(np.nansum((block - mean) ** 2, axis=0) for block in blocks())
    std = np.sqrt(sum_of_squares / count)
    if sparse:
        n_nonzero = sum(np.sum(np.abs(block) > 0, axis=0) for block in blocks())
        typical_size = np.sqrt((std**2 + mean**2) * count / np.maximum(n_nonzero, 1))
        std = np.where(2 * n_nonzero < count, typical_size, std)
    # A constant column's deviation is zero or rounding noise, and useless as a unit.
    is_constant = std <= 1e-12 * np.abs(mean)
    scale_if_constant = np.where(mean == 0, 1.0, np.abs(mean))
    return mean, np.where(is_constant, scale_if_constant, std)


def standardize(
    values: np.ndarray, mean: np.ndarray | float, scale: np.ndarray | float
) -> np.ndarray:
    """Computes clipped standard scores in float32, with 0 (the mean) for a missing value."""
    # Float64 first: a timestamp loses its variation in float32.
    with np.errstate(over="ignore"):
        scores = np.subtract(values, mean, dtype=np.float64)
        scores /= scale
    scores[np.isnan(scores)] = 0.0
    return scores.clip(-CLIP, CLIP, out=scores).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class NumericFeature(Feature):
    """A standard score, then perhaps an indicator of missing values. A text counts as missing.

    It has no `write`: a `NumericBlock` encodes all such columns together, which is faster.
    """

    kind = "numbers"
    name: str
    marks_gaps: bool
    mean: Finite
    scale: Scale

    @classmethod
    def fit(cls, name: str, column: Column, fitting: Fitting) -> "NumericFeature | None":
        """Takes a column without texts, or with fewer texts than numbers if those vary enough."""
        if column.declared_categorical:
            return None
        rows, units = fitting.reserved
        numbers = column.numbers[rows]
        n_texts = np.sum(column.codes[rows] >= 0)
        present = numbers[~np.isnan(numbers)]
        if n_texts > 0:
            are_mostly_numbers = len(present) > n_texts
            if not are_mostly_numbers or len(np.unique(present)) <= _MOST_CODES_BESIDE_A_TEXT:
                return None
        may_be_sparse = is_too_wide_for_bins(fitting.bins, fitting.n_columns)
        feature = NumericFeature(name, *fit_standard_score(numbers, units, sparse=may_be_sparse))
        most_bins = count_affordable_bins(fitting.bins, fitting.n_columns)
        return _add_bins(feature, numbers, units, most_bins)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "NumericFeature | None":
        """Restores a feature of numbers, with any bins; None if the record is of another kind."""
        if "kind" in record or "categories" in record:
            return None
        if "edges" not in record:
            return restore_encoder_part(record, NumericFeature)
        feature = restore_encoder_part(record, BinnedFeature)
        do_edges_rise = all(low < high for low, high in itertools.pairwise(feature.edges))
        n_bins = len(feature.centers)
        if not do_edges_rise or n_bins == 0 or len(feature.edges) != n_bins + 1:
            raise make_damage_error("`edges` must rise, and `centers` must have one entry fewer")
        return feature

    def to_json(self) -> dict[str, Any]:
        return dump_without_unset(self, "in_float32")

    @property
    def width(self) -> int:
        return 1 + int(self.marks_gaps)

    def read(self, column: Column) -> np.ndarray:
        """Reads each row's number. It refuses an infinite one, and warns of texts."""
        column.check_finite()
        if column.texts:
            flags = "--missing, --decimal or --categorical_columns"
            column.warn_of_unread(column.codes >= 0, "a number", flags)
        return column.numbers

    def read_quantities(self, column: Column, rows: np.ndarray) -> np.ndarray:
        return column.numbers[rows]

    def read_codes(self, column: Column, rows: np.ndarray) -> np.ndarray:
        return column.numbers[rows]


@dataclasses.dataclass(frozen=True)
class BinnedFeature(NumericFeature):
    """The inputs of a `NumericFeature`, then a ramp for each bin and an indicator for each spike.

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


# The records of a `NumericBlock`. `column` is a position among its features, `binned_column` one
# among those of them that have bins, and `output` one among its inputs to the model.
_RAMP = np.dtype(
    [
        ("binned_column", int),
        ("output", int),
        ("bin", np.float32),
        ("center", np.float32),
        ("height", np.float32),
    ],
    align=True,
)
_SPIKE = np.dtype(
    [("column", int), ("output", int), ("value", np.float64), ("in_float32", bool)], align=True
)


class NumericBlock:
    """Applies several features of numbers side by side, in a few operations on whole arrays."""

    def __init__(self, features: Sequence[NumericFeature]) -> None:
        """Lays out which of the model's inputs each feature, ramp and spike fills."""
        ends = np.cumsum([feature.width for feature in features])
        self._width = ends[-1]
        # A feature's first output is its standard score.
        self._score_outputs = np.array([0, *ends[:-1]])
        self._means = np.array([feature.mean for feature in features], np.float64)
        self._scales = np.array([feature.scale for feature in features], np.float64)
        self._marked_columns = np.flatnonzero([feature.marks_gaps for feature in features])
        self._edges_by_column: dict[int, np.ndarray] = {}
        ramps = []
        spikes = []
        for column, feature in enumerate(features):
            if not isinstance(feature, BinnedFeature):
                continue
            binned_column = len(self._edges_by_column)
            self._edges_by_column[column] = np.array(feature.edges, np.float64)
            first_ramp = self._score_outputs[column] + 1 + int(feature.marks_gaps)
            for index, center in enumerate(feature.centers):
                ramps.append((binned_column, first_ramp + index, index, center, feature.height))
            first_spike = first_ramp + len(feature.centers)
            for index, value in enumerate(feature.spikes):
                spikes.append((column, first_spike + index, value, feature.in_float32))
        self._ramps = np.array(ramps, _RAMP)
        self._spikes = np.array(spikes, _SPIKE)

    def encode(self, numbers: np.ndarray) -> np.ndarray:
        """Computes the float32 inputs for float64 numbers of shape (rows, features)."""
        # Whole columns are written, which is several times faster where each is contiguous.
        out = np.empty((len(numbers), self._width), np.float32, order="F")
        out[:, self._score_outputs] = standardize(numbers, self._means, self._scales)
        if self._marked_columns.size:
            indicator_outputs = self._score_outputs[self._marked_columns] + 1
            out[:, indicator_outputs] = np.isnan(numbers[:, self._marked_columns])
        if self._edges_by_column:
            out[:, self._ramps["output"]] = self._compute_ramps(numbers)
            out[:, self._spikes["output"]] = self._match_spikes(numbers)
        return out

    def _compute_ramps(self, numbers: np.ndarray) -> np.ndarray:
        """The value of every ramp for every row; 0 for a missing value.

        A ramp rises linearly across one bin of its column, and is flat on both sides.
        """
        ramps = self._ramps
        places = np.array(
            [
                _locate_in_bins(numbers[:, column], edges)
                for column, edges in self._edges_by_column.items()
            ]
        )
        climbed = (places.T[:, ramps["binned_column"]] - ramps["bin"]).clip(0, 1)
        values = (climbed - ramps["center"]) * ramps["height"]
        return np.where(np.isnan(values), 0, values)

    def _match_spikes(self, numbers: np.ndarray) -> np.ndarray:
        """For every row and every spike, whether the row's number is the spike's.

        A spike is a frequent exact value, such as 0, that has an indicator of its own.
        """
        spikes = self._spikes
        cells = numbers[:, spikes["column"]]
        return np.where(spikes["in_float32"], cells.astype(np.float32), cells) == spikes["value"]


def count_affordable_bins(bins: int, n_columns: int) -> int:
    """How many of the `bins` that were asked for each column can have. Very wide data get none."""
    affordable = _MOST_RAMPS_IN_A_TABLE // max(n_columns, 1)
    return min(bins, affordable) if affordable >= _FEWEST_BINS else 0


def is_too_wide_for_bins(bins: int, n_columns: int) -> bool:
    """Whether the bins asked for are too many for `n_columns`. They may be sparse instead."""
    return bins > 0 and count_affordable_bins(bins, n_columns) == 0


class StandardScore(NamedTuple):
    """What may be stored of a column in order to standardize it."""

    has_missing_values: bool
    mean: float
    scale: float


def fit_standard_score(
    numbers: np.ndarray, units: np.ndarray, *, sparse: bool = False
) -> StandardScore:
    """Fits the mean and scale of one column's reserved rows.

    `units` numbers the row of each number or, with groups, its group. If few of them have a number
    other than 0, the result is coarsened so that it gives no cell away.
    """
    units_with_a_number = units[np.abs(numbers) > 0]
    n_holders = np.array([anonymity.count_units(units_with_a_number)])
    mean, scale = fit_moments(lambda: [numbers[:, None]], sparse=sparse)
    mean, scale = anonymity.coarsen_rare_moments(mean, scale, n_holders)
    return StandardScore(bool(np.isnan(numbers).any()), float(mean[0]), float(scale[0]))


def _add_bins(
    feature: NumericFeature, numbers: np.ndarray, units: np.ndarray, most_bins: int
) -> NumericFeature:
    """Returns the feature with quantile bins, or as it is if the numbers are too few for any.

    Args:
      feature: The column's standard score.
      numbers: Its reserved rows.
      units: For each of them, the index of its row or, with groups, of its group.
      most_bins: A limit. A bin also needs several rows.
    """
    is_present = ~np.isnan(numbers)
    # No bin may be so narrow that rounding to float32 crosses it.
    present = round_to_float32(numbers[is_present])
    units = units[is_present]
    values, counts = np.unique(present, return_counts=True)
    n_bins = min(most_bins, len(present) // _ROWS_FOR_A_BIN)
    if n_bins < 2 or len(values) < 3:
        return feature
    span = anonymity.find_inner_range(present, units)
    if span is None:
        return feature
    quantiles = _find_quantile_edges(values, counts, n_bins)
    inner_edges = anonymity.blur_rare_points(quantiles, present, units).clip(*span)
    edges = np.unique(round_to_float32(np.concatenate([span, inner_edges])))
    if len(edges) < 2:
        return feature

    bin_numbers = np.arange(len(edges) - 1, dtype=np.float32)
    ramps = (_locate_in_bins(values, edges)[:, None] - bin_numbers).clip(0, 1)
    centers = np.average(ramps, axis=0, weights=counts).round(4)
    spikes = np.intersect1d(
        _find_spikes(values, counts, n_bins), anonymity.find_common_values(present, units)
    )
    return BinnedFeature(
        feature.name,
        feature.marks_gaps,
        feature.mean,
        feature.scale,
        edges=tuple(edges.tolist()),
        centers=tuple(centers.tolist()),
        spikes=tuple(np.unique(spikes.astype(np.float32)).tolist()),
        in_float32=True,
    )


def _locate_in_bins(numbers: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """How many bins lie below each number, with a fraction for the one that it is in."""
    return np.interp(numbers, edges, np.arange(len(edges))).astype(np.float32)


def _find_quantile_edges(values: np.ndarray, counts: np.ndarray, n_bins: int) -> np.ndarray:
    """Picks the edges of bins among a column's different `values`, which occur `counts` times.

    They are quantiles, but a frequent value counts for one bin at most and leaves the rest to
    others.
    """
    if len(values) <= n_bins + 1:
        return values
    weights = counts.astype(np.float64)
    for _ in range(_CAPPING_ROUNDS):
        weights = np.minimum(counts, weights.sum() / n_bins)
    inner = np.searchsorted(np.cumsum(weights), np.arange(1, n_bins) * weights.sum() / n_bins)
    return np.unique(values[[0, *inner, -1]])


def _find_spikes(values: np.ndarray, counts: np.ndarray, n_bins: int) -> np.ndarray:
    """Picks the frequent ones of a column's different `values`, for indicators of their own.

    It picks none unless one value fills `_SPIKY_SHARE` of the column, and none if every value is
    the edge of a bin already.
    """
    is_every_value_an_edge = len(values) <= n_bins + 1
    if is_every_value_an_edge or counts.max() < _SPIKY_SHARE * counts.sum():
        return values[:0]
    most_spikes = 3 * n_bins // 2
    commonest = np.argsort(-counts, kind="stable")[:most_spikes]
    frequent = commonest[counts[commonest] >= _ROWS_FOR_A_SPIKE]
    return np.sort(values[frequent])
