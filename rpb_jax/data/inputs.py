"""The kinds of raw inputs: an array, a table, pictures, or several arrays."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits, roles
from rpb_jax.data.messages import Notes, refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.pictures import Pictures, as_pictures, is_list_like
from rpb_jax.data.readers import frames
from rpb_jax.data.spelling import FLOAT32_MAX
from rpb_jax.data.table import RawTable, Table


@dataclasses.dataclass(frozen=True, eq=False)
class Several:
    """Arrays with one row for each example, and their keys if they came as a dict."""

    arrays: tuple[np.ndarray, ...]
    names: tuple[str, ...] | None

    def __len__(self) -> int:
        return len(self.arrays[0])

    @classmethod
    def of(cls, x: Any, where: str) -> Self:
        """From a tuple or dict of arrays. A dict is sorted, so that its order does not matter.

        A deeper PyTree becomes the dict of its arrays by their paths.
        """
        if isinstance(x, cls):
            return x
        if _is_nested(x):
            x = _name_leaves(x)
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


Inputs = np.ndarray | Table | Pictures | Several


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


def _is_nested(x: Any) -> bool:
    """Whether it holds dicts or tuples of arrays, or is a dataclass of arrays."""
    if not isinstance(x, tuple | Mapping):
        return dataclasses.is_dataclass(x)
    parts = x.values() if isinstance(x, Mapping) else x
    if not any(isinstance(part, Mapping | tuple) for part in parts):
        return False
    # A tuple may also be the rows of one array.
    lengths = {_shape(leaf)[:1] for leaf in _name_leaves(x).values()}
    return len(lengths) == 1 and lengths != {()}


def _name_leaves(x: Any) -> dict[str, Any]:
    from rpb_jax.base.trees import by_path  # Reading a file must not cost the import of JAX.

    return by_path(x)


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


def notes_of(x: Inputs) -> Notes:
    """What the reader of these inputs noted."""
    if isinstance(x, np.ndarray | Several):
        arrays = x.arrays if isinstance(x, Several) else [x]
        return Notes([f"{array.dtype} of shape {array.shape}" for array in arrays])
    return x.raw.notes if isinstance(x, Table) else x.notes


def description(x: Inputs) -> str:
    """Inputs of any kind in a few words, for a message."""
    if isinstance(x, np.ndarray):
        return f"{x.dtype} of shape {x.shape}"
    return {Pictures: "a list of pictures", Several: "several arrays"}.get(
        type(x), "a table or text"
    )


def is_list_of_texts(x: Any) -> bool:
    """Whether it is a list, vector or pandas column of strings, or None, that names no pictures."""
    if not is_list_like(x) or as_pictures(x):
        return False
    filled = x.dropna() if hasattr(x, "dropna") else [item for item in x if item is not None]
    return len(filled) > 0 and all(isinstance(item, str) for item in filled)


def _are_numerals(texts: Any) -> bool:
    try:
        np.asarray(texts, object).astype(np.float64)
    except (ValueError, TypeError):
        return False
    return True


def as_inputs(x: Any, where: str) -> Inputs:
    """An array of numbers with at least two axes, a table, pictures, or several arrays."""
    if isinstance(x, Table | Several):
        return x
    if isinstance(x, RawTable) or frames.is_frame(x):
        return roles.inputs_of(x if isinstance(x, RawTable) else frames.read(x, where))
    if pictures := as_pictures(x):
        return pictures
    if is_list_of_texts(x) and not _are_numerals(x):
        return roles.inputs_of(frames.read({"text": x}, where, ReadOptions(text_columns="text")))
    if frames.is_sparse(x):
        if (size := math.prod(x.shape) * x.dtype.itemsize) > limits.MAX_BYTES:
            raise RpbError(
                f"{where} is sparse, and would take {size / 2**30:,.0f} GiB as the dense array "
                "that a model needs: keep fewer columns."
            )
        x = x.toarray()
    fix = "give numbers in rows of equal length, or a dict of columns for text"
    with refusing((ValueError, TypeError), f"{where} is not an array of numbers", fix):
        if np.ma.is_masked(x):
            x = x.astype(np.float64).filled(np.nan)
        array = x if isinstance(x, np.memmap) else np.asarray(x)
        if array.dtype == object and array.ndim:
            array = array.astype(np.float64)
        elif array.dtype.name == "bfloat16":
            array = array.astype(np.float32)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise RpbError(f"{where} has type {array.dtype} and shape {array.shape}: {fix}.")
    if array.size == 0:
        raise RpbError(f"{where} is empty (shape {array.shape}): give at least one example.")
    if len(array) > limits.MAX_ROWS:
        raise RpbError(f"{where} is over the limit of {limits.MAX_ROWS:,} rows: use a part of it.")
    return array[:, None] if array.ndim == 1 else array


def check_finite(x: np.ndarray, where: str, *, allow_missing: bool) -> None:
    if x.dtype.kind != "f":
        return
    for rows in limits.row_blocks(len(x), math.prod(x.shape[1:])):
        bad = np.abs(x[rows]) > np.float32(FLOAT32_MAX)
        if not allow_missing:
            bad |= np.isnan(x[rows])
        if bad.any():
            index = np.argwhere(bad)[0]
            index[0] += rows.start
            value = x[tuple(index)]
            cause = (
                "missing, and this encoding fills nothing in"
                if np.isnan(value)
                else "infinite or too large for float32"
            )
            raise RpbError(f"{where}{index.tolist()} is {value}, which is {cause}: replace it.")
