"""The kinds of raw inputs: an array, a table, pictures, or several arrays."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sized
from typing import Any, Self, TypeAlias

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits, roles
from rpb_jax.data.messages import Notes, refuse_on
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.pictures import Pictures, as_pictures, is_list_like
from rpb_jax.data.readers import frames
from rpb_jax.data.spelling import FLOAT32_MAX
from rpb_jax.data.table import RawTable, Table

# Inputs in any form that `from_arrays` lists. No union can name them, since most are of libraries
# that are optional.
GivenInputs: TypeAlias = Any

# The dtype kinds of truth values, integers and floats.
_NUMERIC_KINDS = "biuf"


@dataclasses.dataclass(frozen=True, eq=False)
class SeveralInputs:
    """The inputs of a model that takes several.

    Attributes:
      arrays: Each has one row for each example.
      names: Their keys, in sorted order, if they came as a dict.
    """

    arrays: tuple[np.ndarray, ...]
    names: tuple[str, ...] | None

    def __len__(self) -> int:
        return len(self.arrays[0])

    @classmethod
    def of(cls, x: GivenInputs, where: str) -> Self:
        """Checks a tuple or dict of arrays, which messages call `where`.

        A dict is sorted, so that its order does not matter. A deeper PyTree becomes the dict of its
        arrays by their paths.
        """
        if isinstance(x, cls):
            return x
        if _is_nested_tree(x):
            x = _name_leaves(x)
        if not isinstance(x, tuple | Mapping) or not x:
            raise RpbError(f"The model takes several inputs: give {where} as a tuple or a dict.")
        if isinstance(x, Mapping):
            if not all(isinstance(name, str) for name in x):
                raise RpbError(
                    f"The keys of {where} must be texts, the names of the model's inputs."
                )
            names = tuple(sorted(x))
            by_key = {name: x[name] for name in names}
        else:
            names = None
            by_key = dict(enumerate(x))
        arrays = tuple(_as_one_input(value, f"{where}[{key!r}]") for key, value in by_key.items())
        lengths = sorted({len(array) for array in arrays})
        if len(lengths) > 1:
            raise RpbError(
                f"The arrays of {where} have {' and '.join(map(str, lengths))} rows: give each one "
                "row for each example."
            )
        return cls(arrays, names)

    def name_arrays(self, where: str) -> list[str]:
        """What messages call each array, if they call all of them together `where`."""
        keys = range(len(self.arrays)) if self.names is None else self.names
        return [f"{where}[{key!r}]" for key in keys]


Inputs = np.ndarray | Table | Pictures | SeveralInputs


def are_several(x: GivenInputs, y: object, inputs_of_model: Collection[str] = ()) -> bool:
    """Whether `x` is several inputs. A tuple can also be rows, and a dict a table's columns.

    Args:
      x: The inputs, as the user gave them.
      y: Their labels.
      inputs_of_model: The names of the inputs that the model asks for, if they are known.
    """
    if isinstance(x, Mapping):
        is_asked_for = len(inputs_of_model) > 1 and x.keys() >= set(inputs_of_model)
        # No column of a table has several numbers in a row.
        has_wide_array = any(math.prod(_get_shape(value)[1:]) > 1 for value in x.values())
        return is_asked_for or (len(x) > 1 and has_wide_array)
    if not isinstance(x, tuple):
        return isinstance(x, SeveralInputs)
    shapes = {_get_shape(value) for value in x}
    if len(x) < 2 or () in shapes:
        return False
    if len(shapes) > 1:
        return True
    # Arrays of one shape may be the rows of one input. The number of labels tells.
    return isinstance(y, Sized) and len(y) == len(x[0]) and len(y) != len(x)


def _is_nested_tree(x: object) -> bool:
    """Whether it holds dicts or tuples of arrays, or is a dataclass of arrays."""
    if not isinstance(x, tuple | Mapping):
        return dataclasses.is_dataclass(x)
    parts = x.values() if isinstance(x, Mapping) else x
    if not any(isinstance(part, Mapping | tuple) for part in parts):
        return False
    # An inner tuple may also be the rows of one array. Then the leaves are no equally long arrays.
    first_axes = {_get_shape(leaf)[:1] for leaf in _name_leaves(x).values()}
    return len(first_axes) == 1 and () not in first_axes


def _name_leaves(tree: object) -> dict[str, Any]:
    """The leaves of a PyTree by their paths."""
    from rpb_jax.base.trees import (
        flatten_by_path,  # Reading a file must not cost the import of JAX.
    )

    return flatten_by_path(tree)


def _get_shape(value: object) -> tuple[int, ...]:
    """An array's shape; () for anything else."""
    return getattr(value, "shape", ())


def _as_one_input(value: object, where: str) -> np.ndarray:
    """Converts one of several inputs to an array of numbers, without copying one that is."""
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except ValueError:
        raise RpbError(f"The rows of {where} differ in length: pad them to one length.") from None
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in _NUMERIC_KINDS or array.ndim == 0 or array.size == 0:
        raise RpbError(
            f"{where} has type {array.dtype} and shape {array.shape}: each of several inputs must "
            "be an array of numbers with one row for each example."
        )
    return array


def get_reader_notes(x: Inputs) -> Notes:
    """Returns what the reader of these inputs noted. Of arrays, that is their dtype and shape."""
    if isinstance(x, Table):
        return x.raw.notes
    if isinstance(x, Pictures):
        return x.notes
    arrays = x.arrays if isinstance(x, SeveralInputs) else [x]
    return Notes(form=[describe_input_kind(array) for array in arrays])


def describe_input_kind(x: Inputs) -> str:
    """Describes inputs of any kind in a few words, for a message."""
    if isinstance(x, np.ndarray):
        return f"{x.dtype} of shape {x.shape}"
    if isinstance(x, Pictures):
        return "a list of pictures"
    if isinstance(x, SeveralInputs):
        return "several arrays"
    return "a table or text"


def is_list_of_texts(x: GivenInputs) -> bool:
    """Whether it is a list, vector or pandas column of strings that are no paths of pictures.

    Some of its items may be missing.
    """
    if not is_list_like(x) or as_pictures(x):
        return False
    filled = x.dropna() if hasattr(x, "dropna") else [item for item in x if item is not None]
    return len(filled) > 0 and all(isinstance(item, str) for item in filled)


def _do_all_spell_numbers(texts: object) -> bool:
    """Whether every text converts to a float, as "1.5" does."""
    try:
        np.asarray(texts, object).astype(np.float64)
    except (ValueError, TypeError):
        return False
    return True


def as_inputs(x: GivenInputs, where: str) -> Inputs:
    """Converts the user's inputs, which messages call `where`, to one of the kinds of `Inputs`.

    A frame becomes a table, and a list of texts a table with one column of free text. Whatever is
    no table, pictures or several arrays must be an array of numbers; a vector gets a second axis.
    """
    if isinstance(x, Table | SeveralInputs):
        return x
    if isinstance(x, RawTable):
        return roles.parse_inputs(x)
    if frames.is_frame(x):
        return roles.parse_inputs(frames.read_frame(x, where))
    pictures = as_pictures(x)
    if pictures:
        return pictures
    if is_list_of_texts(x) and not _do_all_spell_numbers(x):
        return roles.parse_inputs(
            frames.read_frame({"text": x}, where, ReadOptions(text_columns="text"))
        )
    if frames.is_sparse(x):
        x = _make_dense(x, where)
    return _as_input_array(x, where)


def _make_dense(sparse: GivenInputs, where: str) -> np.ndarray:
    """Converts a sparse matrix to an array, and refuses one that would not fit in memory."""
    n_bytes = math.prod(sparse.shape) * sparse.dtype.itemsize
    if n_bytes > limits.MAX_BYTES:
        raise RpbError(
            f"{where} is sparse, and would take {n_bytes / 2**30:,.0f} GiB as the dense array "
            "that a model needs: keep fewer columns."
        )
    return sparse.toarray()


def _as_input_array(x: GivenInputs, where: str) -> np.ndarray:
    """Converts to an array of numbers with at least two axes, with NaN for a missing value."""
    fix = "give numbers in rows of equal length, or a dict of columns for text"
    with refuse_on((ValueError, TypeError), f"{where} is not an array of numbers", fix):
        if np.ma.is_masked(x):
            x = x.astype(np.float64).filled(np.nan)
        array = x if isinstance(x, np.memmap) else np.asarray(x)
        if array.dtype == object and array.ndim > 0:
            array = array.astype(np.float64)
        elif array.dtype.name == "bfloat16":
            array = array.astype(np.float32)
    if array.dtype.kind not in _NUMERIC_KINDS or array.ndim == 0:
        raise RpbError(f"{where} has type {array.dtype} and shape {array.shape}: {fix}.")
    if array.size == 0:
        raise RpbError(f"{where} is empty (shape {array.shape}): give at least one example.")
    if len(array) > limits.MAX_ROWS:
        raise RpbError(f"{where} is over the limit of {limits.MAX_ROWS:,} rows: use a part of it.")
    return array[:, None] if array.ndim == 1 else array


def check_finite_entries(x: np.ndarray, where: str, *, allow_missing: bool) -> None:
    """Refuses an array with an entry beyond float32's range or, unless allowed, with NaN."""
    if x.dtype.kind != "f":
        return
    for rows in limits.make_row_blocks(len(x), math.prod(x.shape[1:])):
        is_bad = np.abs(x[rows]) > np.float32(FLOAT32_MAX)
        if not allow_missing:
            is_bad |= np.isnan(x[rows])
        if not is_bad.any():
            continue
        index = np.argwhere(is_bad)[0]
        index[0] += rows.start
        value = x[tuple(index)]
        if np.isnan(value):
            cause = "missing, and this encoding fills nothing in"
        else:
            cause = "infinite or too large for float32"
        raise RpbError(f"{where}{index.tolist()} is {value}, which is {cause}: replace it.")
