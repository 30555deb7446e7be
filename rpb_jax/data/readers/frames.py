"""Reading tables in memory: pandas and polars frames, Arrow tables and dicts of columns."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rpb_jax.data.labels import is_scalar_array
from rpb_jax.data.messages import Notes, listing, quote, refusing
from rpb_jax.data.readers.cells import Cells, mixed_cells
from rpb_jax.data.readers.raw_table import RawTable
from rpb_jax.errors import RpbError, encodable


def read(x: Any, where: str) -> RawTable:
    notes, x = Notes(["a table in memory"]), x.to_arrow() if hasattr(type(x), "to_arrow") else x
    if isinstance(x, pa.Table | pa.RecordBatch):
        return RawTable.from_arrow(where, x, 0, notes)
    cells, lengths = [], set()
    for name, values in x.items():
        cells.append(Cells(encodable(str(name)), _as_arrow(values, f"{where}[{quote(str(name))}]")))
        lengths.add(len(values))
    if len(lengths) > 1:
        raise RpbError(
            f"{where} has columns of the lengths {listing(sorted(lengths))}: make them equal."
        )
    return RawTable(where, cells, np.arange(max(lengths, default=0)), is_typed=True, notes=notes)


def _as_arrow(values: Any, where: str) -> Any:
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
        try:
            return pa.array(values, from_pandas=True)
        except (*errors, OverflowError):
            if hasattr(values, "iloc"):
                values = values.astype(object).where(values.notna(), None)
            if any(map(is_scalar_array, values)):
                return _as_arrow(
                    [np.asarray(v)[()] if is_scalar_array(v) else v for v in values], where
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
    return mixed_cells(values)
