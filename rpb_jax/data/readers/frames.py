"""Reading tables in memory: pandas and polars frames, Arrow tables and dicts of columns."""

import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError, encodable
from rpb_jax.data.cells import cell_text, text_array
from rpb_jax.data.labels import is_scalar_array
from rpb_jax.data.messages import Doubt, Notes, listing, quote, refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.table import NESTED, RawTable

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


def named(arrays: Any, default: str) -> dict[str, Any]:
    """A dict or frame of arrays by their names, or one array by its own."""
    if not is_frame(arrays):
        return {name_of(arrays, default): arrays}
    return {encodable(str(name)): arrays[name] for name in column_names(arrays)}


def shape_of(values: Any) -> tuple[int, ...]:
    """That of an array, or of a list of rows."""
    if isinstance(values, list) and values and isinstance(values[0], list | tuple | np.ndarray):
        return len(values), len(values[0])
    return tuple(getattr(values, "shape", ()))


def one_column(values: Any, name: str, n: int | None = None) -> RawTable:
    """A vector of labels, predictions, groups or subgroups as a table, which must have n rows."""
    if shape_of(values)[1:] == (1,):
        values = [row[0] for row in values] if isinstance(values, list) else np.ravel(values)
    if len(raw := read({name: values}, "The table")) != (n or len(raw)):
        raise RpbError(f"{quote(name)} has {len(raw):,} values for {n:,} rows: give one for each.")
    return raw


def read(x: Any, where: str, options: ReadOptions = ReadOptions()) -> RawTable:  # noqa: B008
    """The columns of anything that `is_frame`. Messages call it `where`."""
    import pyarrow as pa

    notes, x = Notes(["a table in memory"]), x.to_arrow() if hasattr(type(x), "to_arrow") else x
    if isinstance(x, pa.Table | pa.RecordBatch):
        table = with_plain_intervals(pa.table(x))
        return RawTable(where, table, np.arange(len(x)), notes, options, is_typed=True)
    columns = [(encodable(str(name)), values) for name, values in _columns(x)]
    arrays = [(name, _as_arrow(values, f"{where}[{name!r}]")) for name, values in columns]
    if len(lengths := {len(values) for _, values in columns}) > 1:
        raise RpbError(
            f"{where} has columns of the lengths {listing(sorted(lengths))}: make them equal."
        )
    return of_columns(where, arrays, np.arange(max(lengths, default=0)), notes, options)


def of_columns(
    source: str,
    columns: list[tuple[str, Any]],
    rows: np.ndarray,
    notes: Notes,
    options: ReadOptions,
) -> RawTable:
    """A table of named Arrow arrays, among which None stands for one of lists or the like."""
    import pyarrow as pa

    arrays = [pa.nulls(len(rows)) if values is None else values for _, values in columns]
    table = pa.Table.from_arrays(arrays, [name for name, _ in columns])
    faults = {name: NESTED for name, values in columns if values is None}
    return RawTable(source, table, rows, notes, options, is_typed=True, faults=faults)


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


def _as_arrow(values: Any, where: str) -> Any:
    import pyarrow as pa

    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    is_single = not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0
    if is_single or isinstance(values, str | bytes | Mapping | set):
        raise RpbError(f"{where} is a single value: give a list for each column.")
    errors = (pa.ArrowException, TypeError, ValueError)
    with refusing(errors, f"{where} is no column", "give one value a row"):
        if hasattr(values, "iloc"):
            values = _plain_series(values)
        elif not isinstance(values, list | tuple | np.ndarray):
            values = np.asarray(values)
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


def python_column(values: Any) -> Any:
    """Python's values as an Arrow array: as texts if their types differ, and None for lists."""
    import pyarrow as pa

    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        if hasattr(series := values, "iloc"):
            values = series.astype(object).where(series.notna(), None)
    if any(map(is_scalar_array, values)):
        return python_column([np.asarray(v)[()] if is_scalar_array(v) else v for v in values])
    if any(isinstance(value, list | tuple | Mapping | np.ndarray) for value in values):
        return None
    return text_array(list(map(cell_text, values)))


def with_plain_intervals(table: Any) -> Any:
    """An Arrow table whose intervals, such as `pandas.cut` makes, are the texts that it prints."""
    import pyarrow as pa

    for place, field in enumerate(table.schema):
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        storage = getattr(kind, "storage_type", kind)
        if pa.types.is_struct(storage) and [part.name for part in storage] == ["left", "right"]:
            # Arrow only knows the extension type once pandas has registered it.
            note = re.search(r'"closed": "(\w+)"', str(field.metadata))
            layout = _BRACKETS[getattr(kind, "closed", note[1] if note else "right")]
            texts = [layout.format(*v.values()) if v else "" for v in table[place].to_pylist()]
            table = table.set_column(place, field.name, text_array(texts))
    return table
