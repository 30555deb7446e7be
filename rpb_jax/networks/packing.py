"""Several inputs of an example as one float32 vector, so that all other code sees one array."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

# A batch as a model takes it: one array, or several in a tuple or dict.
ModelInputs = jax.Array | tuple[jax.Array, ...] | dict[str, jax.Array]
_OfInput = TypeVar("_OfInput")

# float32 holds 24 bits exactly, so an int32 is stored as its quotient and remainder by this.
_INTEGER_BASE = 2**16


@dataclasses.dataclass(frozen=True)
class Packing:
    """Where each of a model's inputs lies in the vector. Packing loses nothing.

    The inputs are flattened, and follow each other in order. One of integers takes twice the room:
    first the high 16 bits of all its entries, and then the low ones.

    Attributes:
      parts: Each input's shape for one example, and its type: float32, int32 or bool.
      names: The inputs' keys if they came as a dict, or None for a tuple.
    """

    parts: tuple[jax.ShapeDtypeStruct, ...]
    names: tuple[str, ...] | None = None

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(_count_packed_columns(part) for part in self.parts)

    def arrange(self, values: Sequence[_OfInput]) -> tuple[_OfInput, ...] | dict[str, _OfInput]:
        """Puts one value for each input into a tuple or a dict, whichever the inputs came in."""
        if self.names is None:
            return tuple(values)
        return dict(zip(self.names, values, strict=True))

    def pack(self, batches: Sequence[Any]) -> Any:
        """Rows of shape (n, size), from an array (n, *shape) for each input, in NumPy or in JAX."""
        library = batches[0].__array_namespace__()
        blocks = []
        for part, batch in zip(self.parts, batches, strict=True):
            flat = batch.reshape(len(batch), math.prod(part.shape))
            if part.dtype == np.int32:
                high, low = divmod(flat, _INTEGER_BASE)
                blocks += [high, low]
            else:
                blocks.append(flat)
        return library.concatenate([block.astype(np.float32) for block in blocks], axis=1)

    def unpack(self, rows: jax.Array) -> tuple[jax.Array, ...] | dict[str, jax.Array]:
        """The inputs in their own shapes and types, from rows that `pack` made."""
        batches = []
        start = 0
        for part in self.parts:
            stop = start + _count_packed_columns(part)
            flat = rows[:, start:stop].astype(part.dtype)
            if part.dtype == np.int32:
                entries = math.prod(part.shape)
                flat = flat[:, :entries] * _INTEGER_BASE + flat[:, entries:]
            batches.append(flat.reshape(len(rows), *part.shape))
            start = stop
        return self.arrange(batches)


def _count_packed_columns(part: jax.ShapeDtypeStruct) -> int:
    """How much of the vector an input takes: one number for each entry, or two for an integer."""
    columns_per_entry = 2 if part.dtype == np.int32 else 1
    return math.prod(part.shape) * columns_per_entry
