"""Reading tables in memory: pandas and polars frames, Arrow tables and dicts of columns.

pandas and polars are never imported here, so their objects are recognised by their attributes, and
are annotated as `Any`. A pandas series is known by `iloc`.
"""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rpb_jax.base.errors import RpbError, make_encodable
from rpb_jax.data.cells import ArrowColumn, format_cell, make_text_array
from rpb_jax.data.labels import is_scalar_array
from rpb_jax.data.messages import Doubt, Notes, itemize, quote, refuse_on
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.table import NESTED_FAULT, RawTable

if TYPE_CHECKING:
    import pyarrow as pa

# How pandas prints an interval, by the side on which it is closed.
_INTERVAL_FORMATS = {
    "left": "[{}, {})",
    "right": "({}, {}]",
    "both": "[{}, {}]",
    "neither": "({}, {})",
}
_DEFAULT_READ_OPTIONS = ReadOptions()


def is_frame(x: object) -> bool:
    """Whether it is a pandas or polars frame, a pyarrow table or a dict of columns."""
    if isinstance(x, Mapping):
        return not is_sparse(x)  # One of SciPy's formats is a dict.
    return (
        is_polars(x)
        or _is_instance_of(x, "pandas", "DataFrame")
        or _is_instance_of(x, "pyarrow", "Table")
        or _is_instance_of(x, "pyarrow", "RecordBatch")
    )


def is_polars(x: object) -> bool:
    return _is_instance_of(x, "polars", "DataFrame")


def is_sparse(x: object) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def _is_instance_of(x: object, library: str, class_name: str) -> bool:
    """Tests for a library's class without importing it: whoever holds an instance has done that."""
    return library in sys.modules and isinstance(x, getattr(sys.modules[library], class_name))


def list_column_names(frame: Any) -> list[Any]:
    """Lists the names of the columns of anything that `is_frame`. They need not be texts."""
    if is_polars(frame):
        return list(frame.columns)
    # A pandas frame and a dict iterate over their names.
    return list(getattr(frame, "column_names", frame))


def stack_columns(x: Any, names: tuple[str, ...]) -> Any:
    """Stacks the named columns of a frame into one array, in that order.

    Without names, a polars frame gives all its columns, and another frame stays as it is. So do
    inputs that are no frame.
    """
    if not names:
        return np.asarray(x) if is_polars(x) else x
    if not is_frame(x):
        return x
    present = list_column_names(x)
    absent = [name for name in names if name not in present]
    if absent:
        raise RpbError(f"x lacks the columns {itemize(absent)}: add them.")
    if is_polars(x):
        return np.asarray(x.select(names))
    return np.stack([np.asarray(x[name]) for name in names], axis=1)


def doubt_differing_indexes(**arguments: object) -> Iterator[Doubt]:
    """Yields a reason to refuse if two pandas arguments of equal length differ in their index.

    Rows are paired by position here. pandas would pair them by their index, which users rely on.
    """
    indexes = _collect_distinct_indexes(arguments)
    for (name, index), (other_name, other) in itertools.combinations(indexes.items(), 2):
        if len(index) != len(other):
            continue
        # An array that was put into a series is numbered from 0, which says nothing of its rows,
        # unless the other index has the same numbers in another order.
        is_one_default = _is_default_index(index) or _is_default_index(other)
        if not is_one_default or set(index) == set(other):
            yield Doubt(
                f"The indexes of {name} and {other_name} disagree, but rows are paired by their "
                "position: put both in one order, as with .loc[index]",
                declaration="same_order",
            )
            return


def _collect_distinct_indexes(arguments: Mapping[str, object]) -> dict[str, Any]:
    """Names each different pandas index in the arguments, or in their dicts and tuples."""
    indexes: dict[str, Any] = {}
    for name, argument in arguments.items():
        for item_name, item in _name_items(name, argument):
            if not hasattr(item, "iloc"):
                continue
            if not any(item.index.equals(known) for known in indexes.values()):
                indexes[item_name] = item.index
    return indexes


def _name_items(name: str, argument: object) -> list[tuple[str, Any]]:
    """Lists the items of a dict or tuple under names such as x['age'], or else the argument."""
    if isinstance(argument, tuple):
        return [(f"{name}[{position}]", item) for position, item in enumerate(argument)]
    if isinstance(argument, Mapping):
        return [(name if k is None else f"{name}[{k!r}]", item) for k, item in argument.items()]
    return [(name, argument)]


def _is_default_index(index: Any) -> bool:
    return list(index) == list(range(len(index)))


def get_series_name(values: object, default: str) -> str:
    """Returns a pandas or polars column's own name, or the default if it has none."""
    name = getattr(values, "name", None)
    return name if isinstance(name, str) and name else default


def collect_named_arrays(arrays: Any, default: str) -> dict[str, Any]:
    """Returns the columns of a dict or frame by name, or one array under its own or the default."""
    if not is_frame(arrays):
        return {get_series_name(arrays, default): arrays}
    return {make_encodable(str(name)): arrays[name] for name in list_column_names(arrays)}


def find_shape(values: object) -> tuple[int, ...]:
    """Returns the shape of an array, or of a list of rows by its first; () for anything else."""
    if isinstance(values, list) and values and isinstance(values[0], list | tuple | np.ndarray):
        return len(values), len(values[0])
    return tuple(getattr(values, "shape", ()))


def read_as_one_column(values: Any, name: str, n: int | None = None) -> RawTable:
    """Reads a vector of labels, predictions, groups or subgroups as a table of one column.

    The shape (n, 1) serves too. If `n` is given, another number of rows is refused.
    """
    if find_shape(values)[1:] == (1,):
        values = [row[0] for row in values] if isinstance(values, list) else np.ravel(values)
    raw = read_frame({name: values}, "The table")
    if n and len(raw) != n:
        raise RpbError(f"{quote(name)} has {len(raw):,} values for {n:,} rows: give one for each.")
    return raw


def read_frame(x: Any, where: str, options: ReadOptions = _DEFAULT_READ_OPTIONS) -> RawTable:
    """Reads the columns of anything that `is_frame`. Messages call it `where`."""
    import pyarrow as pa

    notes = Notes(["a table in memory"])
    if hasattr(type(x), "to_arrow"):
        x = x.to_arrow()
    if isinstance(x, pa.Table | pa.RecordBatch):
        table = format_intervals(pa.table(x))
        return RawTable(where, table, np.arange(len(x)), notes, options, is_typed=True)

    columns = []
    lengths = set()
    for key, values in _iterate_frame_columns(x):
        name = make_encodable(str(key))
        columns.append((name, _convert_frame_column(values, f"{where}[{name!r}]")))
        lengths.add(len(values))
    if len(lengths) > 1:
        raise RpbError(
            f"{where} has columns of the lengths {itemize(sorted(lengths))}: make them equal."
        )
    return make_typed_table(where, columns, np.arange(max(lengths, default=0)), notes, options)


def make_typed_table(
    source: str,
    columns: "list[tuple[str, ArrowColumn | None]]",
    row_numbers: np.ndarray,
    notes: Notes,
    options: ReadOptions,
) -> RawTable:
    """Makes a table of named Arrow arrays. None stands for a column of lists or records."""
    import pyarrow as pa

    arrays = [pa.nulls(len(row_numbers)) if values is None else values for _, values in columns]
    table = pa.Table.from_arrays(arrays, [name for name, _ in columns])
    faults = {name: NESTED_FAULT for name, values in columns if values is None}
    return RawTable(source, table, row_numbers, notes, options, is_typed=True, faults=faults)


def _iterate_frame_columns(x: Any) -> Iterator[tuple[object, Any]]:
    """Yields the names and columns of a pandas frame or a dict."""
    if not hasattr(type(x), "_iter_column_arrays"):
        yield from x.items()
        return
    # For a row or two, wrapping each column in a series would take longer than reading it.
    columns = zip(x.columns.tolist(), x._iter_column_arrays(), strict=True)
    for position, (name, array) in enumerate(columns):
        unwrapped = _unwrap_pandas_array(array)
        yield name, x.iloc[:, position] if unwrapped is None else unwrapped


def _unwrap_pandas_array(array: Any) -> Any:
    """Returns the array behind a pandas column as one of NumPy or Arrow, if that is simple.

    It is for numbers, texts, and categories of texts. Others give None, and need their series.
    """
    import pyarrow as pa

    if isinstance(array, np.ndarray):
        is_simple = array.dtype.kind in "biuf" or set(map(type, array)) == {str}
        return array if is_simple else None
    if getattr(array.dtype, "storage", None) == "pyarrow":
        return array.__arrow_array__()
    if array.dtype.name != "category":
        return None
    categories = _unwrap_pandas_array(array.categories.values)
    is_one_chunk = getattr(categories, "num_chunks", 0) == 1
    if not is_one_chunk or not pa.types.is_large_string(categories.type):
        return None
    codes = pa.array(array.codes, mask=array.codes < 0)
    return pa.DictionaryArray.from_arrays(codes, categories.chunk(0), safe=False)


def _convert_frame_column(values: Any, where: str) -> "ArrowColumn | None":
    """Converts a column to Arrow, or to None if it holds lists. Refuses what is no column."""
    import pyarrow as pa

    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    is_scalar = not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0
    if is_scalar or isinstance(values, str | bytes | Mapping | set):
        raise RpbError(f"{where} is a single value: give a list for each column.")
    errors = (pa.ArrowException, TypeError, ValueError)
    with refuse_on(errors, f"{where} is no column", "give one value a row"):
        if hasattr(values, "iloc"):
            values = _simplify_series(values)
        elif not isinstance(values, list | tuple | np.ndarray):
            values = np.asarray(values)
        return convert_python_values(values)


def _simplify_series(series: Any) -> Any:
    """Makes a sparse pandas column dense, and texts of intervals and periods, for Arrow's sake."""
    if hasattr(series, "sparse"):
        return series.sparse.to_dense()
    is_categorical = hasattr(series, "cat")
    dtype = series.cat.categories.dtype if is_categorical else series.dtype
    if not dtype.name.startswith(("interval", "period")):
        return series
    texts = series.astype(object).map(str, na_action="ignore")
    return texts.astype("category") if is_categorical else texts


def convert_python_values(values: Any) -> "ArrowColumn | None":
    """Converts a list, vector or series to Arrow. Values of mixed types become texts.

    Returns:
      None if Arrow cannot take the values and some are lists or records.
    """
    import pyarrow as pa

    with contextlib.suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
        return pa.array(values, from_pandas=True)
    if hasattr(values, "iloc"):  # pandas has several missing values, which all become None.
        values = values.astype(object).where(values.notna(), None)
    if any(map(is_scalar_array, values)):
        scalars = [np.asarray(value)[()] if is_scalar_array(value) else value for value in values]
        return convert_python_values(scalars)
    if any(isinstance(value, list | tuple | Mapping | np.ndarray) for value in values):
        return None
    return make_text_array([format_cell(value) for value in values])


def format_intervals(table: "pa.Table") -> "pa.Table":
    """Replaces each column of intervals, such as `pandas.cut` makes, with the texts it prints."""
    for position, field in enumerate(table.schema):
        closed_side = _find_closed_side(field)
        if closed_side is None:
            continue
        template = _INTERVAL_FORMATS[closed_side]
        intervals = table.column(position).to_pylist()
        texts = [template.format(*ends.values()) if ends else "" for ends in intervals]
        table = table.set_column(position, field.name, make_text_array(texts))
    return table


def _find_closed_side(field: "pa.Field") -> str | None:
    """Returns the side on which a column's intervals are closed, or None if it holds none."""
    import pyarrow as pa

    value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    storage_type = getattr(value_type, "storage_type", value_type)
    if not pa.types.is_struct(storage_type):
        return None
    if [part.name for part in storage_type] != ["left", "right"]:
        return None
    if hasattr(value_type, "closed"):
        return value_type.closed
    # Arrow only knows the extension type once pandas has registered it.
    noted = re.search(r'"closed": "(\w+)"', str(field.metadata))
    return noted[1] if noted else "right"
