"""How the rows of an array become a model's inputs."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.encoding.anonymity import Reserved, coarse_moments
from rpb_jax.data.encoding.feature import Fitting
from rpb_jax.data.encoding.numbers import (
    NumericBlock,
    NumericFeature,
    fit_moments,
    standardize,
)
from rpb_jax.data.encoding.restoring import (
    Count,
    Finite,
    Scale,
    StoredColumns,
    damaged,
    restored,
    without_unset,
)
from rpb_jax.data.inputs import Inputs, check_finite, description
from rpb_jax.data.table import Column

# On a scale from 0 to 1, no picture has this share of its pixels above this value.
BRIGHT_SHARE, BRIGHT = 0.02, 10
_FEWEST_PIXELS_IN_A_ROW = 256
_SMALLEST_SHARE_OF_TYPICAL_SCALE = 0.05


def is_image_array(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 and x.ndim >= 3


def checked_array(x: Inputs, shape: tuple[int, ...], where: str, allow_missing: bool) -> np.ndarray:
    """Finite examples of this shape, or flattened. Equal sizes would confuse axes of channels."""
    if isinstance(x, np.ndarray) and math.prod(x.shape[1:]) == math.prod(shape):
        given, wanted = ([n for n in each if n != 1] for each in (x.shape[1:], shape))
        if given == wanted or min(len(given), len(wanted)) <= 1:
            check_finite(x, where, allow_missing=allow_missing)
            return x
    raise RpbError(
        f"{where} is {description(x)}, but the model takes arrays of shape "
        f"({', '.join(map(str, ('n', *shape)))}): give one example a row, even if it is alone."
    )


def _first_rows(x: np.ndarray) -> np.ndarray:
    return np.asarray(x[next(limits.row_blocks(len(x), math.prod(x.shape[1:])))])


def _white_of(x: np.ndarray) -> Literal[1, 255] | None:
    """No encoding depends on this. It only decides which other inputs are refused."""
    first = _first_rows(x)
    if (x.ndim < 3 and x.shape[1] < _FEWEST_PIXELS_IN_A_ROW) or not first.min() >= 0:
        return None
    are_levels = x.dtype.kind == "f" or x.dtype == np.uint8  # Other integers are indices.
    return 1 if 0.5 < first.max() <= 1 else 255 if are_levels and 127 < first.max() <= 255 else None


def _is_on_another_scale(pixels: np.ndarray, white: int) -> bool:
    if white == 1:
        return bool(np.mean(pixels > BRIGHT) > BRIGHT_SHARE)
    # Fractions that stay small were scaled to [0, 1], or standardized.
    return pixels.dtype.kind == "f" and bool(np.abs(pixels).max() <= BRIGHT and np.any(pixels % 1))


@dataclasses.dataclass(frozen=True)
class ArrayEncoding:
    """Floats and integers pass as they are; the other kinds become (x - mean) / scale.

    Pixels have one mean and scale; standardized arrays have one for each entry of the last axis.
    `white` is 1 or 255 if the other kinds were given what looks like pixels on that scale.
    """

    kind: Literal["floats", "integers", "pixels", "standardized"]
    shape: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]
    mean: tuple[Finite, ...] = ()
    scale: tuple[Scale, ...] = ()
    white: Literal[1, 255] | None = None

    def __post_init__(self) -> None:
        length = {"pixels": 1, "standardized": self.shape[-1]}.get(self.kind, 0)
        if not len(self.mean) == len(self.scale) == length:
            raise ValueError(f"`mean` and `scale` must have {length} entries")

    @classmethod
    def unscaled(cls, x: np.ndarray) -> Self:
        is_index = x.dtype.kind in "iu" and not is_image_array(x)
        return cls("integers" if is_index else "floats", x.shape[1:], white=_white_of(x))

    @classmethod
    def pixels(cls, x: np.ndarray, mean: float, std: float) -> Self:
        """For constants that refer to pixels in [0, 1]."""
        return cls("pixels", x.shape[1:], (255 * mean,), (255 * std,))

    @classmethod
    def fit(cls, x: np.ndarray, reserved: Reserved, *, sparse: bool = False) -> Self:
        rows = reserved.rows

        def blocks() -> Iterator[np.ndarray]:
            for block in limits.row_blocks(len(rows), math.prod(x.shape[1:])):
                yield np.ascontiguousarray(x[rows[block]], np.float64).reshape(-1, x.shape[-1])

        firsts = rows[np.unique(reserved.units, return_index=True)[1]]
        holders = sum(
            (np.abs(x[firsts[block]]) > 0).any(axis=tuple(range(1, x.ndim - 1))).sum(axis=0)
            for block in limits.row_blocks(len(firsts), math.prod(x.shape[1:]))
        )
        moments = coarse_moments(*fit_moments(blocks, sparse=sparse), np.asarray(holders))
        mean, scale = (tuple(each.tolist()) for each in moments)
        return cls("standardized", x.shape[1:], mean, scale, _white_of(x))

    @classmethod
    def of_features(cls, features: np.ndarray, fitting: Fitting) -> Self:
        """The scaling for the outputs of a feature map."""
        if fitting.scaling == "none" or fitting.map_kind == "hashed_ngrams":
            return cls.unscaled(features)
        if is_image_array(features):
            return cls.pixels(features, 0.5, 0.25)
        check_finite(features, "features", allow_missing=True)
        fitted = cls.fit(features, fitting.reserved)
        if fitting.map_kind != "backbone":
            return fitted
        # Embeddings have dead entries, whose rounding errors must not be blown up into inputs.
        least = _SMALLEST_SHARE_OF_TYPICAL_SCALE * np.median(fitted.scale)
        return dataclasses.replace(fitted, scale=tuple(np.maximum(fitted.scale, least).tolist()))

    @property
    def pixel_range(self) -> int | None:
        """The value of a white pixel in training, if the inputs were pictures."""
        return 255 if self.kind == "pixels" else self.white

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.kind == "integers" else np.float32)

    def checked(self, x: Inputs, where: str) -> np.ndarray:
        x = checked_array(x, self.shape, where, allow_missing=self.kind == "standardized")
        if self.kind == "integers":
            for rows in limits.row_blocks(len(x), math.prod(self.shape)):
                with np.errstate(invalid="ignore"):
                    if not np.array_equal(x[rows].astype(np.int32), x[rows]):
                        raise RpbError(
                            f"{where} has values that are not 32-bit integers, which the model "
                            "takes: renumber them from 0."
                        )
        if self.pixel_range and _is_on_another_scale(_first_rows(x), self.pixel_range):
            raise RpbError(
                f"{where} has pixels on another scale than the model's, which is from 0 to "
                f"{self.pixel_range}: scale them as its training data were."
            )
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
        return without_unset(self, "white")

    @classmethod
    def from_json(cls, record: object) -> Self:
        return restored(record, cls)


@dataclasses.dataclass(frozen=True)
class MatrixEncoding:
    """Each column of a 2-D array, encoded like a table's column of numbers."""

    features: tuple[NumericFeature, ...]

    @classmethod
    def fit(cls, x: np.ndarray, fitting: Fitting) -> Self:
        rows, units = fitting.reserved
        fitting = fitting._replace(reserved=Reserved(np.arange(len(rows)), units))
        columns = (Column.of_numbers(str(i), c) for i, c in enumerate(np.asarray(x[rows], float).T))
        return cls(tuple(filter(None, (NumericFeature.fit(c.name, c, fitting) for c in columns))))

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(feature.width for feature in self.features),)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def checked(self, x: Inputs, where: str) -> np.ndarray:
        return checked_array(x, (len(self.features),), where, allow_missing=True)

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
        features = list(map(NumericFeature.from_json, restored(record, StoredColumns).columns))
        if not all(features):
            raise damaged("an array has only columns of numbers")
        return cls(tuple(filter(None, features)))
