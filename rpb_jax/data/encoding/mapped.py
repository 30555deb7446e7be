"""How the outputs of a feature map become a model's inputs."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from rpb_jax.data.cells import Column
from rpb_jax.data.dataset import check_finite
from rpb_jax.data.encoding.anonymity import Reserved
from rpb_jax.data.encoding.arrays import ArrayEncoding, is_image_array
from rpb_jax.data.encoding.restoring import Scale, damaged, restored
from rpb_jax.data.table import Table

_SMALLEST_SHARE_OF_TYPICAL_SCALE = 0.05


class FeatureScaling(ArrayEncoding):
    """The encoding of an array of features."""

    @classmethod
    def choose(cls, features: np.ndarray, rows: Reserved, kind: str, scaling: str) -> Self:
        """The scaling for the outputs of this kind of feature map, fitted on `rows` if at all."""
        if scaling == "none" or kind == "hashed_ngrams":
            return cls.unscaled(features)
        if is_image_array(features):
            return cls.pixels(features, 0.5, 0.25)
        check_finite(features, "features", allow_gaps=True)
        fitted = cls.fit(features, rows)
        if kind != "backbone":
            return fitted
        # Embeddings have dead entries, whose rounding errors must not be blown up into inputs.
        least = _SMALLEST_SHARE_OF_TYPICAL_SCALE * np.median(fitted.scale)
        return dataclasses.replace(fitted, scale=tuple(np.maximum(fitted.scale, least).tolist()))


@dataclasses.dataclass(frozen=True)
class _StoredText:
    name: str
    scaling: dict[str, Any]
    weight: Scale = 1.0


@dataclasses.dataclass(frozen=True)
class TextFeature:
    """A column of text, by the features that were computed for it, scaled and times `weight`."""

    name: str
    scaling: FeatureScaling
    weight: float = 1.0

    @property
    def width(self) -> int:
        return math.prod(self.scaling.shape)

    def read(self, table: Table, column: Column) -> np.ndarray:
        """Each row's features."""
        if column.features is None:
            raise damaged(f"no feature map serves column {column.name!r}")
        return self.scaling.checked(column.features, f"The features of column {column.name!r}")

    def write(self, features: np.ndarray, out: np.ndarray) -> None:
        """Fills `out`, of shape (len(features), width), for some rows of what `read` gave."""
        out[:] = self.scaling.encode(features, np.arange(len(features))).reshape(out.shape)
        out *= self.weight

    def to_json(self) -> dict[str, Any]:
        record = {"kind": "text", "name": self.name, "scaling": self.scaling.to_json()}
        return record if self.weight == 1 else record | {"weight": self.weight}

    @classmethod
    def from_json(cls, record: object) -> Self:
        stored = restored(record, _StoredText)
        return cls(stored.name, FeatureScaling.from_json(stored.scaling), stored.weight)
