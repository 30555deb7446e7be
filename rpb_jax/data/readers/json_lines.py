"""Reading JSON Lines, and JSON files that hold a list of records."""

import contextlib
import json
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rpb_jax.data import limits
from rpb_jax.data.messages import refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import frames
from rpb_jax.data.readers.cells import Cells
from rpb_jax.data.readers.raw_table import RawTable
from rpb_jax.data.readers.text_lines import read_lines
from rpb_jax.errors import RpbError

_FIX = 'save one record a line, such as {"age": 41, "label": "yes"}'


def read(path: pathlib.Path, options: ReadOptions) -> RawTable:
    """Each record is a row, and a key that it lacks is a gap."""
    columns: dict[str, list[Any]] = {}
    row_numbers: list[int] = []
    for number, record in _records(path, options.encoding):
        if not isinstance(record, dict):
            raise RpbError(f"{path}, row {number} is not a record: {_FIX}.")
        for name in record:
            if name not in columns:
                columns[name] = [None] * len(row_numbers)
        for name, values in columns.items():
            values.append(record.get(name))
        row_numbers.append(number)
        limits.check_table_size(len(row_numbers), len(columns), path)
    cells = [Cells(name, _as_arrow(values)) for name, values in columns.items()]
    return RawTable(str(path), cells, np.array(row_numbers), is_typed=True)


def _records(path: pathlib.Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    with contextlib.closing(read_lines(path, encoding, longest=limits.MAX_ARRAY_BYTES)) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            problem = f"{path}, row {number} is no complete JSON"
            with refusing((ValueError, RecursionError), problem, _FIX):
                if line.lstrip().startswith("["):
                    yield from enumerate(json.loads(line + "".join(lines)), 1)
                else:
                    yield number, json.loads(line)


def _as_arrow(values: list[Any]) -> Any:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return frames.python_column(values)
