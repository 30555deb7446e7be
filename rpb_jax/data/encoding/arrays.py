"""How the rows of an array become a model's inputs."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np

from rpb_jax.data import limits
from rpb_jax.data.dataset import Inputs, Several, check_finite
from rpb_jax.data.encoding.numbers import (
    NumericBlock,
    NumericFeature,
    fit_moments,
    fit_numeric,
    numeric_from_json,
    standardize,
)
from rpb_jax.data.encoding.restoring import (
    Count,
    Finite,
    Scale,
    StoredColumns,
    damaged,
    plain,
    restored,
)
from rpb_jax.data.messages import warn
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.table import Table
from rpb_jax.errors import RpbError
from rpb_jax.formats import Format


def is_image_array(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 and x.ndim >= 3


@dataclasses.dataclass(frozen=True)
class ArrayEncoding:
    """Floats and integers pass as they are; the other kinds become (x - mean) / scale.

    Pixels have one mean and scale; standardized arrays have one for each entry of the last axis.
    """

    kind: Literal["floats", "integers", "pixels", "standardized"]
    shape: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]
    mean: tuple[Finite, ...] = ()
    scale: tuple[Scale, ...] = ()

    @classmethod
    def unscaled(cls, x: np.ndarray) -> Self:
        is_index = x.dtype.kind in "iu" and not is_image_array(x)
        return cls("integers" if is_index else "floats", x.shape[1:])

    @classmethod
    def pixels(cls, x: np.ndarray, mean: float, std: float) -> Self:
        """For constants that refer to pixels in [0, 1]."""
        return cls("pixels", x.shape[1:], (255 * mean,), (255 * std,))

    @classmethod
    def fit(cls, x: np.ndarray, rows: np.ndarray, *, sparse: bool = False) -> Self:
        def blocks() -> Iterator[np.ndarray]:
            for block in limits.row_blocks(len(rows), math.prod(x.shape[1:])):
                yield np.ascontiguousarray(x[rows[block]], np.float64).reshape(-1, x.shape[-1])

        mean, scale = fit_moments(blocks, sparse=sparse)
        return cls("standardized", x.shape[1:], tuple(mean.tolist()), tuple(scale.tolist()))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.kind == "integers" else np.float32)

    def checked(self, x: Inputs, where: str) -> np.ndarray:
        expected = f"({', '.join(map(str, ('n', *self.shape)))})"
        if isinstance(x, Table):
            raise RpbError(
                f"{x.source} is a table, but the model takes arrays of shape {expected}: give an "
                "array, or a .npy or .npz file."
            )
        if isinstance(x, Pictures):
            raise RpbError(
                f"{where} is pictures, but the model takes arrays of shape {expected}: convert "
                "them as its training data was."
            )
        if isinstance(x, Several):
            raise RpbError(f"{where} is several arrays, but the model takes one of {expected}.")
        # Equal sizes are not enough: (3, 32, 32) is not (32, 32, 3).
        given, wanted = ([n for n in shape if n != 1] for shape in (x.shape[1:], self.shape))
        if math.prod(given) != math.prod(wanted) or (
            given != wanted and len(given) > 1 < len(wanted)
        ):
            raise RpbError(
                f"{where} has shape {x.shape}, but the model takes {expected}: give one example "
                "a row, even if there is only one."
            )
        check_finite(x, where, allow_gaps=self.kind == "standardized")
        if self.kind == "integers":
            for rows in limits.row_blocks(len(x), math.prod(self.shape)):
                with np.errstate(invalid="ignore"):
                    if not np.array_equal(x[rows].astype(np.int32), x[rows]):
                        raise RpbError(
                            f"{where} has values that are not 32-bit integers, which the model "
                            "takes: renumber them from 0."
                        )
        if self.kind == "pixels" and x.dtype.kind == "f" and 0 < x.max() <= 1:
            warn(f"{where} has no value above 1, but the model takes pixels from 0 to 255.")
        return x

    def encode(self, x: Inputs, rows: np.ndarray) -> np.ndarray:
        assert isinstance(x, np.ndarray)
        encoded = np.empty((len(rows), *self.shape), self.dtype)
        mean, scale = np.array(self.mean), np.array(self.scale)
        for block in limits.row_blocks(len(rows), math.prod(self.shape)):
            values = np.asarray(x[rows[block]]).reshape(-1, *self.shape)
            if self.kind == "pixels":
                np.subtract(values, self.mean[0], out=encoded[block], dtype=np.float32)
                encoded[block] /= self.scale[0]
            elif self.kind == "standardized":
                encoded[block] = standardize(values, mean, scale)
            else:
                encoded[block] = values
        return encoded

    def to_json(self) -> dict[str, Any]:
        return plain(self)

    @classmethod
    def from_json(cls, record: object) -> Self:
        encoding = restored(record, cls)
        length = {"pixels": 1, "standardized": encoding.shape[-1]}.get(encoding.kind, 0)
        if not len(encoding.mean) == len(encoding.scale) == length:
            raise damaged(f"`mean` and `scale` must have {length} entries")
        return encoding


@dataclasses.dataclass(frozen=True)
class MatrixEncoding:
    """Each column of a 2-D array, encoded like a table's column of numbers."""

    features: tuple[NumericFeature, ...]

    @classmethod
    def fit(cls, x: np.ndarray, rows: np.ndarray, bins: int, format: Format) -> Self:
        columns = enumerate(np.asarray(x[rows]).T)
        return cls(
            tuple(fit_numeric(str(i), c.astype(np.float64), bins, format) for i, c in columns)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(feature.width for feature in self.features),)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def checked(self, x: Inputs, where: str) -> np.ndarray:
        return ArrayEncoding("standardized", (len(self.features),)).checked(x, where)

    def encode(self, x: Inputs, rows: np.ndarray) -> np.ndarray:
        assert isinstance(x, np.ndarray)
        numbers = np.asarray(x[rows], np.float64).reshape(len(rows), len(self.features))
        return self._block.encode(numbers)

    @functools.cached_property
    def _block(self) -> NumericBlock:
        return NumericBlock(self.features)

    def to_json(self) -> dict[str, Any]:
        return {"kind": "matrix", "columns": [feature.to_json() for feature in self.features]}

    @classmethod
    def from_json(cls, record: object) -> Self:
        return cls(tuple(map(numeric_from_json, restored(record, StoredColumns).columns)))
