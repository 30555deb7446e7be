"""How a column of numbers becomes a model's inputs."""

import dataclasses
from typing import Any

import numpy as np

from rpb_jax.data.encoding.restoring import Finite, Scale, plain, restored
from rpb_jax.data.encoding.standardizing import fit_moments, standardize
from rpb_jax.data.table import Column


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


def numeric_from_json(record: object) -> NumericFeature:
    return restored(record, NumericFeature)


def fit_numeric(name: str, numbers: np.ndarray, bins: int = 0) -> NumericFeature:
    """The feature for these values of a column. NaN is a gap."""
    mean, scale = fit_moments(lambda: [numbers[:, None]])
    return NumericFeature(name, bool(np.isnan(numbers).any()), float(mean[0]), float(scale[0]))
