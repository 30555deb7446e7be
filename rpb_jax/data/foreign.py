"""Whatever another library's estimator takes as inputs, in a form that can be inspected."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rpb_jax.data.dataset import Dataset, given_groups
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.labels import as_labels
from rpb_jax.data.parsing import parse
from rpb_jax.data.readers import frames
from rpb_jax.data.table import Parsing, Table

_MOST_DENSE_CELLS = 2**26


def as_inspected(x: Any, y: Any, groups: Any, declarations: Mapping[str, str]) -> Dataset:
    """A data set to inspect and to hash. No cell is refused, since no encoder will read it."""
    inputs = _as_inputs(x)
    coded = None if groups is None else given_groups(groups, len(inputs), "groups")
    return Dataset("X", inputs, as_labels(y, "y"), groups=coded, read_options=declarations)


def _as_inputs(x: Any) -> Inputs:
    if frames.is_frame(x):
        raw = frames.read(x, "X")
        keys = tuple(filter(raw.is_readable, sorted(raw.by_key)))
        # As codes, so that no doubt about a decimal mark refuses a column.
        table = parse(raw, keys, Parsing(categorical=frozenset(keys)))
        return table if keys else _as_texts(np.asarray(x).tolist())
    if frames.is_sparse(x) and math.prod(x.shape) > _MOST_DENSE_CELLS:
        x = x.tocsr().sorted_indices()
        rows = map(slice, x.indptr[:-1], x.indptr[1:])
        return _as_texts([(x.indices[row].tobytes(), x.data[row].tobytes()) for row in rows])
    try:
        array = x.toarray() if frames.is_sparse(x) else np.asarray(x)
    except ValueError:  # Rows of different lengths.
        return _as_texts(x)
    if array.dtype.kind in "biuf":
        return array[:, None] if array.ndim == 1 else array
    if array.ndim == 2:
        return _as_inputs({str(index): column.tolist() for index, column in enumerate(array.T)})
    return _as_texts(array.tolist())


def _as_texts(rows: Any) -> Table:
    """Each row as one text. NumPy would shorten that of a long array."""
    texts = [repr(row.tolist() if isinstance(row, np.ndarray) else row) for row in rows]
    return parse(frames.read({"row": texts}, "X"), ["row"], Parsing(free_text=frozenset(["row"])))
