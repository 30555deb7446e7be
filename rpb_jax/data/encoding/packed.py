"""How several arrays become one vector, which the model's adapter takes apart again."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import msgspec
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.encoding.arrays import ArrayEncoding, PixelMoments, is_image_array
from rpb_jax.data.encoding.restoring import (
    dump_encoder_part,
    make_damage_error,
    restore_encoder_part,
)
from rpb_jax.data.inputs import Inputs, SeveralInputs

if TYPE_CHECKING:
    from rpb_jax.networks.packing import Packing


@dataclasses.dataclass(frozen=True)
class _PackedInput:
    """One of a model's several inputs.

    Attributes:
      encoding: It sees an example that is one number as a row of length 1.
      is_scalar: Whether an example is one number.
      is_boolean: Whether the model takes it as truth values, as it does a mask.
    """

    encoding: ArrayEncoding
    is_scalar: bool
    is_boolean: bool


@dataclasses.dataclass(frozen=True)
class PackedEncoding:
    """Keeps each array as it is, since it may be indices or a mask. Only uint8 images are scaled.

    Attributes:
      parts: One for each array.
      names: The arrays' keys, if they came as a dict.
      kind: Marks the stored form.
    """

    parts: Annotated[tuple[_PackedInput, ...], msgspec.Meta(min_length=1)]
    names: tuple[str, ...] | None
    kind: Literal["several"] = "several"

    @classmethod
    def of(cls, x: SeveralInputs, pixel_moments: PixelMoments | None) -> Self:
        """Makes the encoding for arrays like these. Without `pixel_moments` none is scaled."""
        parts = []
        for array in x.arrays:
            if pixel_moments is not None and is_image_array(array):
                encoding = ArrayEncoding.for_pixels(array, pixel_moments)
            else:
                encoding = ArrayEncoding.without_scaling(_ensure_two_axes(array))
            parts.append(
                _PackedInput(encoding, is_scalar=array.ndim == 1, is_boolean=array.dtype == bool)
            )
        return cls(tuple(parts), x.names)

    @functools.cached_property
    def packing(self) -> "Packing":
        """Where each input lies in the vector, and in what shape and dtype the model takes it."""
        # Reading data must not cost the import of Flax.
        import jax

        from rpb_jax.networks.packing import Packing

        layouts = []
        for part in self.parts:
            shape = () if part.is_scalar else part.encoding.shape
            dtype = np.dtype(bool) if part.is_boolean else part.encoding.dtype
            layouts.append(jax.ShapeDtypeStruct(shape, dtype))
        return Packing(tuple(layouts), self.names)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.packing.size,)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def validate(self, x: Inputs, where: str) -> SeveralInputs:
        """Returns inputs that `encode` takes, and refuses others. Messages call them `where`."""
        x = SeveralInputs.of(x, where)
        if x.names != self.names or len(x.arrays) != len(self.parts):
            if self.names:
                wanted = f"a dict with the keys {', '.join(self.names)}"
            else:
                wanted = f"a tuple of {len(self.parts)} arrays"
            raise RpbError(
                f"{where} has other inputs than the model was trained on: give {wanted}."
            )
        for part, array, name in zip(self.parts, x.arrays, x.name_arrays(where), strict=True):
            part.encoding.validate(_ensure_two_axes(array), name)
        return x

    def encode(self, x: Inputs, rows: np.ndarray) -> np.ndarray:
        """Computes one vector for each of these rows of validated arrays."""
        assert isinstance(x, SeveralInputs)
        encoded = [
            part.encoding.encode(_ensure_two_axes(array), rows)
            for part, array in zip(self.parts, x.arrays, strict=True)
        ]
        return self.packing.pack(encoded)

    def to_json(self) -> dict[str, Any]:
        return dump_encoder_part(self)

    @classmethod
    def from_json(cls, record: object) -> Self:
        encoding = restore_encoder_part(record, cls)
        if encoding.names is not None and len(encoding.names) != len(encoding.parts):
            raise make_damage_error("`names` must have an entry for each of `parts`")
        return encoding


def _ensure_two_axes(array: np.ndarray) -> np.ndarray:
    """Turns a vector into a matrix of one column. Other arrays stay as they are."""
    return array[:, None] if array.ndim == 1 else array
