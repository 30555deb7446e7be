"""How several arrays become one vector, which the model's adapter takes apart again."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import msgspec
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.encoding.arrays import ArrayEncoding, is_image_array
from rpb_jax.data.encoding.restoring import damaged, plain, restored
from rpb_jax.data.inputs import Inputs, Several

if TYPE_CHECKING:
    from rpb_jax.networks.packing import Packing


@dataclasses.dataclass(frozen=True)
class _Part:
    """One input. `encoding` sees an example that is one number as a row of length 1."""

    encoding: ArrayEncoding
    is_scalar: bool
    is_boolean: bool


@dataclasses.dataclass(frozen=True)
class PackedEncoding:
    """Each array as it is, since it may be indices or a mask. Only uint8 images can be scaled."""

    parts: Annotated[tuple[_Part, ...], msgspec.Meta(min_length=1)]
    names: tuple[str, ...] | None
    kind: Literal["several"] = "several"

    @classmethod
    def of(cls, x: Several, pixel_moments: tuple[float, float] | None) -> Self:
        """Without `pixel_moments`, a mean and a deviation, images too stay as they are."""

        def part(array: np.ndarray) -> _Part:
            if pixel_moments and is_image_array(array):
                return _Part(ArrayEncoding.pixels(array, *pixel_moments), False, False)
            return _Part(ArrayEncoding.unscaled(_rows(array)), array.ndim == 1, array.dtype == bool)

        return cls(tuple(map(part, x.arrays)), x.names)

    @functools.cached_property
    def packing(self) -> "Packing":
        # Reading data must not cost the import of Flax.
        import jax

        from rpb_jax.networks.packing import Packing

        parts = tuple(
            jax.ShapeDtypeStruct(
                () if part.is_scalar else part.encoding.shape,
                np.dtype(bool) if part.is_boolean else part.encoding.dtype,
            )
            for part in self.parts
        )
        return Packing(parts, self.names)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.packing.size,)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def checked(self, x: Inputs, where: str) -> Several:
        x = Several.of(x, where)
        if x.names != self.names or len(x.arrays) != len(self.parts):
            wanted = f"a tuple of {len(self.parts)} arrays"
            wanted = f"a dict with the keys {', '.join(self.names)}" if self.names else wanted
            raise RpbError(
                f"{where} has other inputs than the model was trained on: give {wanted}."
            )
        for part, array, place in zip(self.parts, x.arrays, x.places(where), strict=True):
            part.encoding.checked(_rows(array), place)
        return x

    def encode(self, x: Inputs, rows: np.ndarray) -> np.ndarray:
        assert isinstance(x, Several)
        pairs = zip(self.parts, x.arrays, strict=True)
        return self.packing.pack([part.encoding.encode(_rows(a), rows) for part, a in pairs])

    def to_json(self) -> dict[str, Any]:
        return plain(self)

    @classmethod
    def from_json(cls, record: object) -> Self:
        encoding = restored(record, cls)
        if encoding.names is not None and len(encoding.names) != len(encoding.parts):
            raise damaged("`names` must have an entry for each of `parts`")
        return encoding


def _rows(array: np.ndarray) -> np.ndarray:
    return array[:, None] if array.ndim == 1 else array
