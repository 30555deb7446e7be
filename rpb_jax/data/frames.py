"""Reading tables in memory: pandas and polars frames, Arrow tables and dicts of columns."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError, encodable
from rpb_jax.data.cells import Cells, cell_text, text_array
from rpb_jax.data.labels import is_scalar_array
from rpb_jax.data.messages import Doubt, Notes, listing, quote, refusing
from rpb_jax.data.table import RawTable

_BRACKETS = {"left": "[{}, {})", "right": "({}, {}]", "both": "[{}, {}]", "neither": "({}, {})"}


def is_frame(x: Any) -> bool:
    """Whether it is a pandas or polars frame, a pyarrow table or a dict of columns."""
    # Whoever holds a frame has imported its library; arrays must not pay for that import.
    libraries = (("pandas", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch"))
    frames = tuple(getattr(sys.modules[m], name) for m, name in libraries if m in sys.modules)
    return is_polars(x) or (isinstance(x, (Mapping, *frames)) and not is_sparse(x))


def is_polars(x: Any) -> bool:
    return "polars" in sys.modules and isinstance(x, sys.modules["polars"].DataFrame)


def is_sparse(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def column_names(frame: Any) -> list[Any]:
    """The names of the columns of anything that `is_frame`."""
    return list(frame.columns if is_polars(frame) else getattr(frame, "column_names", frame))


def in_order(x: Any, names: tuple[str, ...]) -> Any:
    """A frame as an array of these columns, or without names of all. Other inputs stay the same."""
    if not (is_polars(x) or (names and is_frame(x))):
        return x
    if absent := [name for name in names if name not in column_names(x)]:
        raise RpbError(f"x lacks the columns {listing(absent)}: add them.")
    if is_polars(x):
        return np.asarray(x.select(names) if names else x)
    return np.stack([np.asarray(x[name]) for name in names], axis=1)


def other_indexes(**arguments: Any) -> Iterator[Doubt]:
    """Rows are paired by position. pandas would pair them by their index, which users rely on."""
    indexes: dict[str, Any] = {}
    for name, value in arguments.items():
        columns = value.items() if isinstance(value, Mapping) else [(None, value)]
        for key, column in enumerate(value) if isinstance(value, tuple) else columns:
            if hasattr(column, "iloc") and not any(map(column.index.equals, indexes.values())):
                indexes[name if key is None else f"{name}[{key!r}]"] = column.index
    for (name, one), (other_name, other) in itertools.combinations(indexes.items(), 2):
        if len(one) != len(other):
            continue
        # An array that was put into a series is numbered from 0, which says nothing of its rows.
        is_fresh = any(list(index) == list(range(len(index))) for index in (one, other))
        if not is_fresh or set(one) == set(other):
            yield Doubt(
                f"The indexes of {name} and {other_name} disagree, but rows are paired by their "
                "position: put both in one order, as with .loc[index]",
                "same_order",
            )
            return


def name_of(values: Any, default: str) -> str:
    """A pandas or polars column's own name."""
    return name if isinstance(name := getattr(values, "name", None), str) and name else default


def read(x: Any, where: str) -> RawTable:
    """The columns of anything that `is_frame`. Messages call it `where`."""
    import pyarrow as pa

    notes, x = Notes(["a table in memory"]), x.to_arrow() if hasattr(type(x), "to_arrow") else x
    if isinstance(x, pa.Table | pa.RecordBatch):
        return from_arrow(where, x, 0, notes)
    cells, lengths = [], set()
    for name, values in _columns(x):
        cells.append(Cells(encodable(str(name)), _as_arrow(values, where, name)))
        lengths.add(len(values))
    if len(lengths) > 1:
        raise RpbError(
            f"{where} has columns of the lengths {listing(sorted(lengths))}: make them equal."
        )
    return RawTable(where, cells, np.arange(max(lengths, default=0)), is_typed=True, notes=notes)


def from_arrow(source: str, table: Any, first_row: int, notes: Notes) -> RawTable:
    """An Arrow table, with what pandas noted about its index and its categories."""
    noted: dict[str, Any] = {}
    with contextlib.suppress(ValueError):
        noted = table.schema.pandas_metadata or {}
    categorical = [
        column.get("field_name")
        for column in noted.get("columns", ())
        if column.get("pandas_type") == "categorical"
    ]
    cells = [
        Cells(
            field.name,
            _with_plain_intervals(field, values),
            is_index=field.name in noted.get("index_columns", ()),
            is_categorical=field.name in categorical,
        )
        for field, values in zip(table.schema, table.columns, strict=True)
    ]
    return RawTable(source, cells, np.arange(len(table)) + first_row, is_typed=True, notes=notes)


def _columns(x: Any) -> Iterator[tuple[Any, Any]]:
    """The names and columns of a pandas frame or a dict."""
    # For a row or two, wrapping each column in a series would take longer than reading it.
    if not hasattr(type(x), "_iter_column_arrays"):
        yield from x.items()
        return
    arrays = map(_plain_array, x._iter_column_arrays())
    for index, (name, plain) in enumerate(zip(x.columns.tolist(), arrays, strict=True)):
        yield name, x.iloc[:, index] if plain is None else plain


def _plain_array(array: Any) -> Any:
    """The array behind a pandas column as one of NumPy or Arrow; None if it needs its series."""
    import pyarrow as pa

    if isinstance(array, np.ndarray):
        return array if array.dtype.kind in "biuf" or set(map(type, array)) == {str} else None
    if getattr(array.dtype, "storage", None) == "pyarrow":
        return array.__arrow_array__()
    if array.dtype.name != "category":
        return None
    texts = _plain_array(array.categories.values)
    if getattr(texts, "num_chunks", 0) != 1 or not pa.types.is_large_string(texts.type):
        return None
    codes = pa.array(array.codes, mask=array.codes < 0)
    return pa.DictionaryArray.from_arrays(codes, texts.chunk(0), safe=False)


def _as_arrow(values: Any, source: str, name: Any) -> Any:
    import pyarrow as pa

    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    where = f"{source}[{quote(str(name))}]"
    is_single = not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0
    if is_single or isinstance(values, str | bytes | Mapping | set):
        raise RpbError(f"{where} is a single value: give a list for each column.")
    errors = (pa.ArrowException, TypeError, ValueError)
    with refusing(errors, f"{where} is no column", "give one value a row"):
        if hasattr(values, "iloc"):
            values = _plain_series(values)
        elif not isinstance(values, list | tuple | np.ndarray):
            values = np.asarray(values)
        try:
            return pa.array(values, from_pandas=True)
        except (*errors, OverflowError):
            if hasattr(values, "iloc"):
                values = values.astype(object).where(values.notna(), None)
            if any(map(is_scalar_array, values)):
                return _as_arrow(
                    [np.asarray(v)[()] if is_scalar_array(v) else v for v in values], source, name
                )
            return python_column(values)


def _plain_series(series: Any) -> Any:
    """A pandas column in a type that Arrow can turn into text."""
    if hasattr(series, "sparse"):
        return series.sparse.to_dense()
    kind = series.cat.categories.dtype if hasattr(series, "cat") else series.dtype
    if kind.name.startswith(("interval", "period")):
        texts = series.astype(object).map(str, na_action="ignore")
        return texts.astype("category") if hasattr(series, "cat") else texts
    return series


def python_column(values: Iterable[object]) -> Any:
    """Values of several types, each to be read for itself; None if some are lists or the like."""
    if any(isinstance(value, list | tuple | Mapping | np.ndarray) for value in values):
        return None
    return text_array(list(map(cell_text, values)))


def _with_plain_intervals(field: Any, values: Any) -> Any:
    """Intervals, such as `pandas.cut` makes, as the texts that pandas prints for them."""
    import pyarrow as pa

    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    storage = getattr(kind, "storage_type", kind)
    if not pa.types.is_struct(storage) or [part.name for part in storage] != ["left", "right"]:
        return values
    # Arrow only knows the extension type once pandas has registered it.
    note = re.search(r'"closed": "(\w+)"', str(field.metadata))
    layout = _BRACKETS[getattr(kind, "closed", note[1] if note else "right")]
    texts = [ends and layout.format(*ends.values()) for ends in values.to_pylist()]
    return pa.array(texts, pa.large_string())
