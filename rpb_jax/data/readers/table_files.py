"""Reading a table in any of its formats. Each format's library is imported when it is needed."""

import contextlib
import dataclasses
import json
import pathlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from rpb_jax.base.errors import SURROGATE, RpbError
from rpb_jax.data import frames, limits
from rpb_jax.data.cells import Cells
from rpb_jax.data.messages import Notes, refusing, warn
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import delimited, files, kinds
from rpb_jax.data.readers.files import check_unpacked_size, read_lines
from rpb_jax.data.table import RawTable

_LONGEST_JSON_LINE = 2**29
_JSON_FIX = 'save one record a line, such as {"age": 41, "label": "yes"}'


def read(
    path: pathlib.Path,
    options: ReadOptions,
    *,
    keep_blank_rows: bool = False,
    only: Collection[str] | None = None,
    quietly: bool = False,
) -> RawTable:
    """The file's columns.

    Args:
      path: A file or folder whose kind is among `kinds.TABLES`.
      options: How it is read.
      keep_blank_rows: A row of empty cells is an example whose inputs are all gaps.
      only: The keys of the columns that are needed. Formats that can do so skip the others.
      quietly: Its warnings only stand in the table's notes.
    """
    kind, notes = kinds.kind_of(path), Notes()
    if kind == "parquet":
        from rpb_jax.data.readers import parquet

        raw = parquet.read(path, notes, only)
    elif kind == "workbook":
        from rpb_jax.data.readers import workbooks

        raw = workbooks.read(path, options, notes, keep_blank_rows=keep_blank_rows)
    elif kind == "json":
        raw = _read_json(path, _with_encoding(path, options, notes), notes)
    else:
        options = _with_encoding(path, options, notes)
        raw = delimited.read(path, options, notes, keep_blank_rows=keep_blank_rows, only=only)
    for message in () if quietly else raw.notes.warnings:
        warn(message)
    return raw


def column_names(path: pathlib.Path, options: ReadOptions) -> list[str]:
    """The names of the file's columns, without reading their cells if the format allows it."""
    kind = kinds.kind_of(path)
    if kind == "parquet":
        from rpb_jax.data.readers import parquet

        return parquet.column_names(path)
    if kind == "text":
        return delimited.column_names(path, _with_encoding(path, options, Notes()))
    return read(path, options, quietly=True).names


def _with_encoding(path: pathlib.Path, options: ReadOptions, notes: Notes) -> ReadOptions:
    encoding = options.encoding or files.find_encoding(path, notes)
    name = encoding.replace("_", "-").replace("utf-", "UTF-")
    is_guess = not (options.encoding or name.startswith("UTF"))
    notes.form.append(f"text in {name}" + " (or say otherwise with --encoding)" * is_guess)
    return dataclasses.replace(options, encoding=encoding)


def _read_json(path: pathlib.Path, options: ReadOptions, notes: Notes) -> RawTable:
    """JSON Lines, or a list of records. Each is a row, and a key that it lacks is a gap."""
    check_unpacked_size(path, ",\n")
    # By row, and without the gaps: a few records with many keys must not cost a whole table.
    columns: dict[str, dict[int, Any]] = {}
    row_numbers: list[int] = []
    for number, record in _json_records(path, options.encoding):
        if not isinstance(record, dict):
            raise RpbError(f"{path}, row {number} is not a record: {_JSON_FIX}.")
        row = len(row_numbers)
        for name, value in record.items():
            columns.setdefault(name, {})[row] = value
        row_numbers.append(number)
        limits.check_table_size(len(row_numbers), len(columns), path)
    rows = range(len(row_numbers))
    cells = [
        Cells(_whole(name), _json_column(list(map(c.get, rows)))) for name, c in columns.items()
    ]
    notes.form.append("JSON records")
    return RawTable(str(path), cells, np.array(row_numbers), is_typed=True, notes=notes)


def _json_records(path: pathlib.Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    with contextlib.closing(read_lines(path, encoding, longest=_LONGEST_JSON_LINE)) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            problem = f"{path}, row {number} is no complete JSON"
            with refusing((ValueError, RecursionError), problem, _JSON_FIX):
                if line.lstrip().startswith("["):
                    yield from enumerate(json.loads(line + "".join(lines)), 1)
                else:
                    yield number, json.loads(line)


def _json_column(values: list[Any]) -> Any:
    import pyarrow as pa

    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return frames.python_column([_whole(v) if isinstance(v, str) else v for v in values])


def _whole(text: str) -> str:
    """Cutting a JavaScript string may leave half an emoji, which is no character."""
    return SURROGATE.sub("\ufffd", text)
