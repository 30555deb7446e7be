"""How a column of free text becomes a model's inputs: by its feature map's outputs."""

import dataclasses
import math
from typing import Any

import numpy as np

from rpb_jax.data.encoding.arrays import ArrayEncoding
from rpb_jax.data.encoding.feature import Feature, Fitting
from rpb_jax.data.encoding.restoring import Scale, make_damage_error, restore_encoder_part
from rpb_jax.data.table import Column


@dataclasses.dataclass(frozen=True)
class TextFeature(Feature):
    """The outputs of a feature map for a column of free text.

    Attributes:
      scaling: How those outputs are scaled.
      weight: A further factor, which balances them against the table's other columns.
    """

    kind = "text"
    name: str
    scaling: ArrayEncoding
    weight: Scale = 1.0

    @classmethod
    def fit(cls, name: str, column: Column, fitting: Fitting) -> "TextFeature | None":
        """Takes a column for which a feature map has computed features."""
        if column.features is None:
            return None
        return cls(
            name, ArrayEncoding.fit_on_features(column.features, fitting), fitting.text_weight
        )

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "TextFeature | None":
        return restore_encoder_part(record, cls) if record.get("kind") == "text" else None

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form, without the weight if that is 1."""
        record: dict[str, Any] = {
            "kind": "text",
            "name": self.name,
            "scaling": self.scaling.to_json(),
        }
        if self.weight != 1:
            record["weight"] = self.weight
        return record

    @property
    def width(self) -> int:
        return math.prod(self.scaling.shape)

    @property
    def gives_indices(self) -> bool:
        return self.scaling.kind == "integers"

    def read(self, column: Column) -> np.ndarray:
        if column.features is None:
            raise make_damage_error(f"no feature map serves column {column.name!r}")
        return self.scaling.validate(column.features, f"The features of column {column.name!r}")

    def write(self, features: np.ndarray, out: np.ndarray) -> None:
        out[:] = self.scaling.encode(features, np.arange(len(features))).reshape(out.shape)
        out *= self.weight

    def explain_if_lost(
        self, column: Column, entries: np.ndarray, usual_unread: float | None
    ) -> None:
        """Finds no fault with new data, since any text can be read."""
        return None
