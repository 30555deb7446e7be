"""How alike the rows are that share a value of a column: an analysis of variance."""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import numpy as np

# More different numbers than this are compared by their ranks.
MOST_CODES = 10
# More classes than this share their indicators, which changes a correlation little.
_MOST_INDICATORS = 16
# In standard errors. So many columns are tried that luck must be out of the question.
_SIGNIFICANT_LIKENESS = 4.5
_SIGNIFICANT_STEPS = 3.0


class ComparedVariable(NamedTuple):
    """A label or an input as numbers that can be averaged: a rank, or an indicator of each class.

    Attributes:
      slots: For each row, the index of the one among its `width` numbers that is not 0.
      values: For each row, that number.
      width: How many numbers a row has.
    """

    slots: np.ndarray
    values: np.ndarray
    width: int

    @classmethod
    def of_classes(cls, values: np.ndarray) -> Self:
        """Makes an indicator of each different value."""
        distinct, codes = np.unique(values, return_inverse=True)
        width = min(len(distinct), _MOST_INDICATORS)
        return cls(codes % width, np.ones(len(codes)), width)

    @classmethod
    def of_numbers(cls, values: np.ndarray) -> Self:
        """Ranks numbers from 0 to 1. Only a few different ones are treated as classes."""
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(counts) <= MOST_CODES:
            return cls.of_classes(codes)
        ranks = (counts.cumsum() - counts / 2) / len(codes)
        return cls(np.zeros(len(codes), int), ranks[codes], 1)


class Likeness(NamedTuple):
    """Two shares of a variable's variance. Each is 0 unless luck cannot explain it.

    Attributes:
      within: What the rows with one value have in common (the intraclass correlation).
      beyond_neighbours: The part of that which rows with the next value do not share. It is about
        0 for a measurement, such as an age, and about `within` for a code that has no order.
    """

    within: float = 0.0
    beyond_neighbours: float = 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class Clusters:
    """The rows whose value occurs more than once.

    Attributes:
      rows: Their positions.
      codes: For each of them, the position of its value among those that recur, in their order.
    """

    rows: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """The clusters of a vector, in which NaN is no value."""
        (rows,) = np.nonzero(~np.isnan(values))
        _, codes, counts = np.unique(values[rows], return_inverse=True, return_counts=True)
        recurs = counts > 1
        is_kept = recurs[codes]
        position_among_recurring = recurs.cumsum() - 1
        return cls(rows[is_kept], position_among_recurring[codes[is_kept]])

    @classmethod
    def of_ranges(cls, values: np.ndarray, size: int) -> Self:
        """Clusters of about `size` rows with successive values. Equal values stay together."""
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        n_rows_below = counts.cumsum() - counts
        range_of_value = n_rows_below // size
        return cls.of(range_of_value[codes])

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """How many rows each cluster has."""
        return np.bincount(self.codes)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def repeats(self) -> int:
        """How many rows have a value that an earlier one has."""
        return len(self.rows) - len(self)

    def measure_likeness(self, variable: ComparedVariable) -> Likeness:
        """Measures how alike a variable is within the clusters, by an analysis of variance."""
        if len(self) < 2:
            return Likeness()
        slots = variable.slots[self.rows]
        values = variable.values[self.rows]
        cells = self.codes * variable.width + slots
        sums = np.bincount(cells, values, len(self) * variable.width).reshape(len(self), -1)
        mean = sums.sum(axis=0) / len(values)
        deviations = sums / self.sizes[:, None] - mean
        # Each row's squared distance from the mean. Only one of its numbers is not 0.
        squares = values**2 - 2 * values * mean[slots] + mean @ mean
        total = squares.sum() / (len(values) - 1)
        if total < 1e-12:
            return Likeness()

        squares_in_each = np.bincount(self.codes, squares)
        explained = self.sizes * np.sum(deviations**2, axis=1)
        variances = (squares_in_each - explained) / (self.sizes - 1)
        # Both sums run over the pairs of rows within a cluster, so one lucky pair proves nothing.
        products = np.sum(explained - variances)
        squared_products = squares_in_each**2 - np.bincount(self.codes, squares**2)
        luck = math.sqrt(2 * np.sum(np.maximum(squared_products, 0) / (self.sizes - 1) ** 2))
        if products <= _SIGNIFICANT_LIKENESS * luck:
            return Likeness()

        within = float(np.average(variances, weights=self.sizes - 1))
        between = self._estimate_variance_between_neighbours(deviations, variances, within)
        return Likeness(1 - within / total, min(between, total - within) / total)

    def _estimate_variance_between_neighbours(
        self, means: np.ndarray, variances: np.ndarray, within: float
    ) -> float:
        """The variance of the clusters' true means, judged by the steps from each to the next.

        A smooth trend adds little to it. It is 0 unless luck cannot explain the steps.

        Args:
          means: Each cluster's mean, in the shape (clusters, the variable's width).
          variances: The variance within each cluster.
          within: Their weighted average.
        """
        errors = variances / self.sizes
        steps = np.sum(np.diff(means, axis=0) ** 2, axis=1) - errors[:-1] - errors[1:]
        weights = 1 / (1 / self.sizes[:-1] + 1 / self.sizes[1:])
        # Where classes are ranges of a measurement, the mean jumps at each of their limits.
        n_limits = max(2, means.shape[1] - 1)
        kept = np.argsort(weights * steps, kind="stable")[:-n_limits]
        excess = float(weights[kept] @ steps[kept])
        if excess <= max(1e-9, _SIGNIFICANT_STEPS * 2 * within * math.sqrt(len(kept))):
            return 0.0
        return excess / (2 * float(weights[kept].sum()))


def are_evenly_frequent(counts: np.ndarray) -> bool:
    """Whether values occur far more evenly than independent draws would, by a dispersion test."""
    if len(counts) < 2 or counts.mean() < 1.5:
        return False
    # The normal approximation to the cube root of a chi-square.
    limit = (1 - 3.5 * math.sqrt(2 / (9 * len(counts)))) ** 3
    return bool(counts.var() < min(limit, 0.5) * (counts.mean() - 1))
