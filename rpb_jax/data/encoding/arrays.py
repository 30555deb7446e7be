"""How the rows of an array become a model's inputs."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.encoding.anonymity import Reserved, coarsen_rare_moments
from rpb_jax.data.encoding.feature import Fitting
from rpb_jax.data.encoding.numbers import NumericBlock, NumericFeature, fit_moments, standardize
from rpb_jax.data.encoding.restoring import (
    Finite,
    PositiveCount,
    Scale,
    StoredFeatures,
    dump_without_unset,
    make_damage_error,
    restore_encoder_part,
)
from rpb_jax.data.inputs import Inputs, check_finite_entries, describe_input_kind
from rpb_jax.data.table import Column

# On a scale from 0 to 1, no picture has the share BRIGHT_SHARE of its pixels above BRIGHT.
BRIGHT = 10
BRIGHT_SHARE = 0.02
# A shorter row of a matrix is not taken for a flattened picture.
_FEWEST_PIXELS_IN_A_ROW = 256
_SMALLEST_SHARE_OF_TYPICAL_SCALE = 0.05


class PixelMoments(NamedTuple):
    """The constants with which pixels on a scale from 0 to 1 are standardized."""

    mean: float
    deviation: float


_DEFAULT_PIXEL_MOMENTS = PixelMoments(mean=0.5, deviation=0.25)


def choose_pixel_moments(published: tuple[float, float] | None) -> PixelMoments:
    """Takes a data set's published mean and deviation, or else those that suit any picture."""
    return _DEFAULT_PIXEL_MOMENTS if published is None else PixelMoments(*published)


def is_image_array(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 and x.ndim >= 3


def _validate_array(
    x: Inputs, shape: tuple[int, ...], where: str, *, allow_missing: bool
) -> np.ndarray:
    """Returns `x` if it is an array of finite examples that fit `shape`, and refuses it if not."""
    if not isinstance(x, np.ndarray) or not _can_reshape_safely(x.shape[1:], shape):
        raise RpbError(
            f"{where} is {describe_input_kind(x)}, but the model takes arrays of shape "
            f"({', '.join(map(str, ('n', *shape)))}): give one example a row, even if it is alone."
        )
    check_finite_entries(x, where, allow_missing=allow_missing)
    return x


def _can_reshape_safely(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether two shapes differ only in axes of length 1, or one is the other flattened.

    Equal sizes are not enough: channels first would be taken for channels last.
    """
    if math.prod(given) != math.prod(wanted):
        return False
    given_axes = [length for length in given if length != 1]
    wanted_axes = [length for length in wanted if length != 1]
    return given_axes == wanted_axes or len(given_axes) <= 1 or len(wanted_axes) <= 1


def _read_first_block(x: np.ndarray) -> np.ndarray:
    """As many first rows as are held in memory at a time."""
    rows = next(limits.make_row_blocks(len(x), math.prod(x.shape[1:])))
    return np.asarray(x[rows])


def _guess_white_level(x: np.ndarray) -> Literal[1, 255] | None:
    """Guesses the value of a white pixel; None if the array does not look like pictures.

    It may read rows that are not reserved, since no encoding depends on it. It only decides which
    new data are refused.
    """
    if x.ndim < 3 and x.shape[1] < _FEWEST_PIXELS_IN_A_ROW:
        return None
    first_rows = _read_first_block(x)
    if not first_rows.min() >= 0:  # Also if any is NaN.
        return None
    brightest = first_rows.max()
    if 0.5 < brightest <= 1:
        return 1
    are_levels = x.dtype.kind == "f" or x.dtype == np.uint8  # Other integers are indices.
    if are_levels and 127 < brightest <= 255:
        return 255
    return None


def _are_pixels_on_another_scale(pixels: np.ndarray, white: int) -> bool:
    """Whether these pixels plainly do not run from 0 to `white`, which is 1 or 255."""
    if white == 1:
        return bool(np.mean(pixels > BRIGHT) > BRIGHT_SHARE)
    if pixels.dtype.kind != "f":
        return False
    # Fractions that stay small were scaled to [0, 1], or standardized.
    return bool(np.abs(pixels).max() <= BRIGHT and np.any(pixels % 1))


def _count_units_with_nonzero(x: np.ndarray, reserved: Reserved) -> np.ndarray:
    """For each entry of the last axis, counts the reserved rows that are not all 0 there.

    Of a group, only the first row counts.
    """
    first_rows = reserved.rows[np.unique(reserved.units, return_index=True)[1]]
    middle_axes = tuple(range(1, x.ndim - 1))
    counts = np.zeros(x.shape[-1], int)
    for block in limits.make_row_blocks(len(first_rows), math.prod(x.shape[1:])):
        is_nonzero = np.abs(x[first_rows[block]]) > 0
        counts += is_nonzero.any(axis=middle_axes).sum(axis=0)
    return counts


def _check_fits_int32(x: np.ndarray, where: str) -> None:
    """Refuses an array that a cast to int32 would change. Messages call it `where`."""
    for rows in limits.make_row_blocks(len(x), math.prod(x.shape[1:])):
        with np.errstate(invalid="ignore"):
            is_unchanged = np.array_equal(x[rows].astype(np.int32), x[rows])
        if not is_unchanged:
            raise RpbError(
                f"{where} has values that are not 32-bit integers, which the model takes: "
                "renumber them from 0."
            )


@dataclasses.dataclass(frozen=True)
class ArrayEncoding:
    """The encoding of an array that keeps its shape.

    Attributes:
      kind: "floats" and "integers" pass as they are. "pixels" and "standardized" become
        (x − mean) / scale. Only "standardized" is fitted on the data.
      shape: That of one example.
      mean: One number for "pixels"; one for each entry of the last axis for "standardized".
      scale: Likewise.
      white: 1 or 255 if a kind other than "pixels" was given what looks like pixels on that scale.
    """

    kind: Literal["floats", "integers", "pixels", "standardized"]
    shape: Annotated[tuple[PositiveCount, ...], msgspec.Meta(min_length=1)]
    mean: tuple[Finite, ...] = ()
    scale: tuple[Scale, ...] = ()
    white: Literal[1, 255] | None = None

    def __post_init__(self) -> None:
        length = {"pixels": 1, "standardized": self.shape[-1]}.get(self.kind, 0)
        if len(self.mean) != length or len(self.scale) != length:
            raise ValueError(f"`mean` and `scale` must have {length} entries")

    @classmethod
    def without_scaling(cls, x: np.ndarray) -> Self:
        """Makes the encoding that keeps the values: images and floats as float32, others int32."""
        holds_indices = x.dtype.kind in "iu" and not is_image_array(x)
        return cls(
            "integers" if holds_indices else "floats", x.shape[1:], white=_guess_white_level(x)
        )

    @classmethod
    def for_pixels(cls, x: np.ndarray, moments: PixelMoments) -> Self:
        """Makes the encoding that standardizes uint8 images by constants."""
        return cls(
            "pixels", x.shape[1:], mean=(255 * moments.mean,), scale=(255 * moments.deviation,)
        )

    @classmethod
    def fit(cls, x: np.ndarray, reserved: Reserved, *, sparse: bool = False) -> Self:
        """Fits a mean and a scale for each entry of the last axis. See `fit_moments`."""

        def read_reserved_blocks() -> Iterator[np.ndarray]:
            for block in limits.make_row_blocks(len(reserved.rows), math.prod(x.shape[1:])):
                values = np.ascontiguousarray(x[reserved.rows[block]], np.float64)
                yield values.reshape(-1, x.shape[-1])

        mean, scale = fit_moments(read_reserved_blocks, sparse=sparse)
        mean, scale = coarsen_rare_moments(mean, scale, _count_units_with_nonzero(x, reserved))
        return cls(
            "standardized",
            x.shape[1:],
            mean=tuple(mean.tolist()),
            scale=tuple(scale.tolist()),
            white=_guess_white_level(x),
        )

    @classmethod
    def fit_on_features(cls, features: np.ndarray, fitting: Fitting) -> Self:
        """Chooses and fits the scaling for the outputs of a feature map."""
        if fitting.scaling == "none" or fitting.map_kind == "hashed_ngrams":
            return cls.without_scaling(features)
        if is_image_array(features):
            return cls.for_pixels(features, _DEFAULT_PIXEL_MOMENTS)
        check_finite_entries(features, "features", allow_missing=True)
        encoding = cls.fit(features, fitting.reserved)
        if fitting.map_kind != "backbone":
            return encoding
        # Embeddings have dead entries, whose rounding errors must not be blown up into inputs.
        smallest_scale = _SMALLEST_SHARE_OF_TYPICAL_SCALE * np.median(encoding.scale)
        scale = np.maximum(encoding.scale, smallest_scale)
        return dataclasses.replace(encoding, scale=tuple(scale.tolist()))

    @property
    def pixel_range(self) -> int | None:
        """The value of a white pixel in training, if the inputs were pictures."""
        return 255 if self.kind == "pixels" else self.white

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.kind == "integers" else np.float32)

    def validate(self, x: Inputs, where: str) -> np.ndarray:
        """Returns inputs that `encode` takes, and refuses others. Messages call them `where`."""
        x = _validate_array(x, self.shape, where, allow_missing=self.kind == "standardized")
        if self.kind == "integers":
            _check_fits_int32(x, where)
        if self.pixel_range and _are_pixels_on_another_scale(
            _read_first_block(x), self.pixel_range
        ):
            raise RpbError(
                f"{where} has pixels on another scale than the model's, which is from 0 to "
                f"{self.pixel_range}: scale them as its training data were."
            )
        return x

    def encode(self, x: Inputs, rows: np.ndarray) -> np.ndarray:
        """Computes the model's inputs for some rows of a validated array."""
        assert isinstance(x, np.ndarray)
        encoded = np.empty((len(rows), *self.shape), self.dtype)
        mean = np.array(self.mean)
        scale = np.array(self.scale)
        for block in limits.make_row_blocks(len(rows), math.prod(self.shape)):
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
        return dump_without_unset(self, "white")

    @classmethod
    def from_json(cls, record: object) -> Self:
        return restore_encoder_part(record, cls)


@dataclasses.dataclass(frozen=True)
class MatrixEncoding:
    """The encoding of a 2-D array in which each column is treated like a table's numbers.

    Attributes:
      features: One for each column, in their order.
    """

    features: tuple[NumericFeature, ...]

    @classmethod
    def fit(cls, x: np.ndarray, fitting: Fitting) -> Self:
        """Fits a standard score and bins for each column, on the reserved rows."""
        rows, units = fitting.reserved
        reserved_numbers = np.asarray(x[rows], float)
        # The columns below hold the reserved rows and no others.
        fitting = fitting._replace(reserved=Reserved(np.arange(len(rows)), units))
        features = []
        for index, numbers in enumerate(reserved_numbers.T):
            name = str(index)
            feature = NumericFeature.fit(name, Column.from_numbers(name, numbers), fitting)
            assert feature is not None  # The column has no texts.
            features.append(feature)
        return cls(tuple(features))

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(feature.width for feature in self.features),)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def validate(self, x: Inputs, where: str) -> np.ndarray:
        """Returns inputs that `encode` takes, and refuses others. Messages call them `where`."""
        return _validate_array(x, (len(self.features),), where, allow_missing=True)

    def encode(self, x: Inputs, rows: np.ndarray) -> np.ndarray:
        """Computes the model's inputs for some rows of a validated array."""
        assert isinstance(x, np.ndarray)
        numbers = np.asarray(x[rows], np.float64).reshape(len(rows), len(self.features))
        return np.ascontiguousarray(self._block.encode(numbers))

    @functools.cached_property
    def _block(self) -> NumericBlock:
        return NumericBlock(self.features)

    def to_json(self) -> dict[str, Any]:
        return {"kind": "matrix", "columns": [feature.to_json() for feature in self.features]}

    @classmethod
    def from_json(cls, record: object) -> Self:
        """Restores what `to_json` wrote, and refuses a column that is not one of numbers."""
        features = []
        for column in restore_encoder_part(record, StoredFeatures).columns:
            feature = NumericFeature.from_json(column)
            if feature is None:
                raise make_damage_error("an array has only columns of numbers")
            features.append(feature)
        return cls(tuple(features))
