"""Examples that consist of several arrays, such as tokens and their lengths."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np

from rpb_jax.errors import RpbError


@dataclasses.dataclass(frozen=True, eq=False)
class Several:
    """Arrays with one row for each example, and their keys if they came as a dict."""

    arrays: tuple[np.ndarray, ...]
    names: tuple[str, ...] | None

    def __len__(self) -> int:
        return len(self.arrays[0])

    @classmethod
    def of(cls, x: Any, where: str) -> Self:
        """From a tuple or dict of arrays. A dict is sorted, so that its order does not matter."""
        if isinstance(x, cls):
            return x
        if not isinstance(x, tuple | Mapping) or not x:
            raise RpbError(f"The model takes several inputs: give {where} as a tuple or a dict.")
        if isinstance(x, Mapping) and not all(isinstance(name, str) for name in x):
            raise RpbError(f"The keys of {where} must be texts, the names of the model's inputs.")
        names = tuple(sorted(x)) if isinstance(x, Mapping) else None
        keys: Any = names or range(len(x))
        arrays = tuple(_as_numbers(x[key], f"{where}[{key!r}]") for key in keys)
        if len(lengths := {len(array) for array in arrays}) > 1:
            raise RpbError(
                f"The arrays of {where} have {' and '.join(map(str, sorted(lengths)))} rows: give "
                "each one row for each example."
            )
        return cls(arrays, names)

    def places(self, where: str) -> list[str]:
        """What messages call each array."""
        return [f"{where}[{key!r}]" for key in self.names or range(len(self.arrays))]


def are_several(x: Any, y: Any, inputs_of_model: Collection[str] = ()) -> bool:
    """Whether `x` is several inputs. A tuple can also be rows, and a dict a table's columns.

    Args:
      x: The inputs, as the user gave them.
      y: Their labels.
      inputs_of_model: The names of the inputs that the model asks for, if they are known.
    """
    if isinstance(x, Mapping):
        is_asked_for = len(inputs_of_model) > 1 and x.keys() >= set(inputs_of_model)
        has_wide_array = any(math.prod(_shape(value)[1:]) > 1 for value in x.values())
        return is_asked_for or (len(x) > 1 and has_wide_array)
    if not (isinstance(x, tuple) and len(x) > 1 and all(map(_shape, x))):
        return isinstance(x, Several)
    return len({*map(_shape, x)}) > 1 or (hasattr(y, "__len__") and len(y) == len(x[0]) != len(x))


def _shape(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def _as_numbers(value: Any, where: str) -> np.ndarray:
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except ValueError:
        raise RpbError(f"The rows of {where} differ in length: pad them to one length.") from None
    array = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise RpbError(
            f"{where} has type {array.dtype} and shape {array.shape}: each of several inputs must "
            "be an array of numbers with one row for each example."
        )
    return array
