"""Whatever another library's estimator takes as inputs, in a form that can be inspected."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rpb_jax.data.dataset import Dataset, read_given_groups
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.labels import as_labels
from rpb_jax.data.parsing import parse_columns
from rpb_jax.data.readers import frames
from rpb_jax.data.table import Parsing, Table

# A larger sparse matrix is not made dense.
_MOST_DENSE_CELLS = 2**26


def make_dataset_to_inspect(
    x: Any, y: Any, groups: Any, declarations: Mapping[str, str]
) -> Dataset:
    """Makes a data set to inspect and to hash. No cell is refused, as no encoder will read it.

    Args:
      x: The inputs, in any form that the estimator takes.
      y: Their labels.
      groups: Each row's group, or None.
      declarations: The read options that settle doubts, such as `copies` and `assume`.
    """
    inputs = _convert_foreign_inputs(x)
    coded = None if groups is None else read_given_groups(groups, len(inputs), "groups")
    return Dataset("X", inputs, as_labels(y, "y"), groups=coded, read_options=declarations)


def _convert_foreign_inputs(x: Any) -> Inputs:
    """Converts any inputs to an array of numbers or to a table, in which equal rows stay equal."""
    if frames.is_frame(x):
        return _convert_foreign_frame(x)
    if frames.is_sparse(x) and math.prod(x.shape) > _MOST_DENSE_CELLS:
        return _tabulate_rows_as_texts(_list_sparse_rows(x))
    try:
        array = x.toarray() if frames.is_sparse(x) else np.asarray(x)
    except ValueError:  # Rows of different lengths.
        return _tabulate_rows_as_texts(x)
    if array.dtype.kind in "biuf":
        return array[:, None] if array.ndim == 1 else array
    if array.ndim == 2:
        columns = {str(position): column.tolist() for position, column in enumerate(array.T)}
        return _convert_foreign_frame(columns)
    return _tabulate_rows_as_texts(array.tolist())


def _convert_foreign_frame(frame: Any) -> Table:
    """Parses a frame's readable columns. If it has none, each of its rows becomes one text."""
    raw = frames.read_frame(frame, "X")
    keys = [key for key in sorted(raw.by_key) if raw.is_readable(key)]
    if not keys:
        return _tabulate_rows_as_texts(np.asarray(frame).tolist())
    # As categories, so that no doubt about a decimal mark refuses a column.
    return parse_columns(raw, keys, Parsing(categorical=frozenset(keys)))


def _list_sparse_rows(matrix: Any) -> list[tuple[bytes, bytes]]:
    """Lists each row of a SciPy matrix as the bytes of its filled columns and of their values."""
    matrix = matrix.tocsr().sorted_indices()
    rows = []
    for start, stop in itertools.pairwise(matrix.indptr):
        rows.append((matrix.indices[start:stop].tobytes(), matrix.data[start:stop].tobytes()))
    return rows


def _tabulate_rows_as_texts(rows: Iterable[object]) -> Table:
    """Makes a table of one column, which holds each row's `repr` as free text."""
    # As a list, since NumPy would shorten the text of a long array.
    texts = [repr(row.tolist() if isinstance(row, np.ndarray) else row) for row in rows]
    raw = frames.read_frame({"row": texts}, "X")
    return parse_columns(raw, ["row"], Parsing(free_text=frozenset(["row"])))
