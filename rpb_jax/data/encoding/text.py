"""How a column of free text becomes a model's inputs: by its feature map's outputs."""

import dataclasses
import math
from typing import Any

import numpy as np

from rpb_jax.data.encoding.arrays import ArrayEncoding
from rpb_jax.data.encoding.feature import Feature, Fitting
from rpb_jax.data.encoding.restoring import Scale, damaged, restored
from rpb_jax.data.table import Column


@dataclasses.dataclass(frozen=True)
class TextFeature(Feature):
    """The features that were computed for it, scaled and times `weight`."""

    kind = "text"
    name: str
    scaling: ArrayEncoding
    weight: Scale = 1.0

    @classmethod
    def fit(cls, name: str, column: Column, fitting: Fitting) -> "TextFeature | None":
        if column.features is None:
            return None
        return cls(name, ArrayEncoding.of_features(column.features, fitting), fitting.text_weight)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "TextFeature | None":
        return restored(record, cls) if record.get("kind") == "text" else None

    def to_json(self) -> dict[str, Any]:
        record = {"kind": "text", "name": self.name, "scaling": self.scaling.to_json()}
        return record if self.weight == 1 else record | {"weight": self.weight}

    @property
    def width(self) -> int:
        return math.prod(self.scaling.shape)

    @property
    def gives_indices(self) -> bool:
        return self.scaling.kind == "integers"

    def read(self, column: Column) -> np.ndarray:
        if column.features is None:
            raise damaged(f"no feature map serves column {column.name!r}")
        return self.scaling.checked(column.features, f"The features of column {column.name!r}")

    def write(self, features: np.ndarray, out: np.ndarray) -> None:
        out[:] = self.scaling.encode(features, np.arange(len(features))).reshape(out.shape)
        out *= self.weight

    def why_lost(self, column: Column, entries: np.ndarray, usual: float | None) -> None:
        return None
