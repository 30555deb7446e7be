"""Reading JSON Lines, and JSON files that hold a list of records."""

import contextlib
import json
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rpb_jax.data import frames, limits
from rpb_jax.data.cells import Cells
from rpb_jax.data.messages import Notes, refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers.text_lines import check_unpacked_size, read_lines
from rpb_jax.data.table import RawTable
from rpb_jax.errors import SURROGATE, RpbError

_LONGEST_LINE = 2**29
_FIX = 'save one record a line, such as {"age": 41, "label": "yes"}'


def read(path: pathlib.Path, options: ReadOptions, notes: Notes) -> RawTable:
    """Each record is a row, and a key that it lacks is a gap."""
    check_unpacked_size(path, ",\n")
    # By row, and without the gaps: a few records with many keys must not cost a whole table.
    columns: dict[str, dict[int, Any]] = {}
    row_numbers: list[int] = []
    for number, record in _records(path, options.encoding):
        if not isinstance(record, dict):
            raise RpbError(f"{path}, row {number} is not a record: {_FIX}.")
        row = len(row_numbers)
        for name, value in record.items():
            columns.setdefault(name, {})[row] = value
        row_numbers.append(number)
        limits.check_table_size(len(row_numbers), len(columns), path)
    rows = range(len(row_numbers))
    cells = [Cells(_whole(name), _as_arrow(list(map(c.get, rows)))) for name, c in columns.items()]
    notes.form.append("JSON records")
    return RawTable(str(path), cells, np.array(row_numbers), is_typed=True, notes=notes)


def _records(path: pathlib.Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    with contextlib.closing(read_lines(path, encoding, longest=_LONGEST_LINE)) as lines:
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
    import pyarrow as pa

    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return frames.python_column([_whole(v) if isinstance(v, str) else v for v in values])


def _whole(text: str) -> str:
    """Cutting a JavaScript string may leave half an emoji, which is no character."""
    return SURROGATE.sub("\ufffd", text)
