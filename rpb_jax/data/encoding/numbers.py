"""How a column of numbers becomes a model's inputs."""

import dataclasses

import numpy as np

from rpb_jax.data.encoding.standardizing import fit_moments, standardize
from rpb_jax.data.table import Column


@dataclasses.dataclass(frozen=True)
class NumericFeature:
    """A standard score, then a gap indicator if there is one. A text counts as a gap."""

    name: str
    marks_gaps: bool
    mean: float
    scale: float

    @property
    def width(self) -> int:
        return 1 + self.marks_gaps

    def write(self, column: Column, rows: np.ndarray, out: np.ndarray) -> None:
        numbers = column.numbers[rows]
        out[:, 0] = standardize(numbers, self.mean, self.scale)
        if self.marks_gaps:
            out[:, 1] = np.isnan(numbers)


def fit_numeric(name: str, numbers: np.ndarray) -> NumericFeature:
    """The feature for these values of a column. NaN is a gap."""
    mean, scale = fit_moments(lambda: [numbers[:, None]])
    return NumericFeature(name, bool(np.isnan(numbers).any()), float(mean[0]), float(scale[0]))
