"""Several inputs of an example as one float32 vector, so that all other code sees one array."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

# float32 holds 24 bits exactly, so an int32 is stored as two numbers of 16 bits.
_HALF = 2**16


@dataclasses.dataclass(frozen=True)
class Packing:
    """Where each of a model's inputs lies in the vector. Packing loses nothing.

    Attributes:
      parts: Each input's shape for one example, and its type: float32, int32 or bool.
      names: The inputs' keys if they came as a dict, or None for a tuple.
    """

    parts: tuple[jax.ShapeDtypeStruct, ...]
    names: tuple[str, ...] | None = None

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(map(_width, self.parts))

    def arranged(self, values: Sequence[Any]) -> tuple | dict[str, Any]:
        """One value for each input, as the tuple or dict that the inputs came in."""
        return tuple(values) if self.names is None else dict(zip(self.names, values, strict=True))

    def pack(self, batches: Sequence[Any]) -> Any:
        """Rows of shape (n, size), from a NumPy or JAX array (n, *shape) for each input."""
        arrays = batches[0].__array_namespace__()
        columns: list[Any] = []
        for part, batch in zip(self.parts, batches, strict=True):
            flat = batch.reshape(len(batch), math.prod(part.shape))
            columns += divmod(flat, _HALF) if part.dtype == np.int32 else [flat]
        return arrays.concatenate([column.astype(np.float32) for column in columns], axis=1)

    def unpack(self, rows: jax.Array) -> tuple | dict[str, jax.Array]:
        """Undoes `pack`."""
        batches, start = [], 0
        for part in self.parts:
            flat = rows[:, start : start + _width(part)].astype(part.dtype)
            if part.dtype == np.int32:
                count = math.prod(part.shape)
                flat = flat[:, :count] * _HALF + flat[:, count:]
            batches.append(flat.reshape(len(rows), *part.shape))
            start += _width(part)
        return self.arranged(batches)


def _width(part: jax.ShapeDtypeStruct) -> int:
    return math.prod(part.shape) * (2 if part.dtype == np.int32 else 1)
