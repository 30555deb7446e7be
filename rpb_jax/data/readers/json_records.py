"""JSON Lines, or a list of records. Each is a row, and a key that it lacks is a missing value."""

import io
import itertools
import json
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rpb_jax.base.errors import SURROGATE, RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Notes, refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import frames
from rpb_jax.data.table import RawTable

_FIX = 'save one record a line, such as {"age": 41, "label": "yes"}'


def read(text: Iterator[bytes], path: pathlib.Path, options: ReadOptions, notes: Notes) -> RawTable:
    """The columns of a `files.text`."""
    # By row, and without what is missing: a few records with many keys must not cost a whole table.
    columns: dict[str, dict[int, Any]] = {}
    numbers: list[int] = []
    for row, (number, record) in enumerate(_records(text, path)):
        if not isinstance(record, dict):
            raise RpbError(f"{path}, row {number} is not a record: {_FIX}.")
        for name, value in record.items():
            columns.setdefault(name, {})[row] = _whole(value) if isinstance(value, str) else value
        numbers.append(number)
        limits.check_table_size(len(numbers), len(columns), path)
    rows = range(len(numbers))
    arrays = [(_whole(n), frames.python_column(list(map(c.get, rows)))) for n, c in columns.items()]
    notes.form.append("JSON records")
    return frames.of_columns(str(path), arrays, np.array(numbers), notes, options)


def _records(text: Iterator[bytes], path: pathlib.Path) -> Iterator[tuple[int, Any]]:
    lines = itertools.chain.from_iterable(map(io.BytesIO, text))
    for number, line in enumerate(lines, 1):
        problem = f"{path}, row {number} is no complete JSON"
        with refusing((ValueError, RecursionError), problem, _FIX):
            if line.lstrip().startswith(b"["):
                yield from enumerate(json.loads(b"".join([line, *lines])), 1)
            elif line.decode().strip():
                yield number, json.loads(line)


def _whole(text: str) -> str:
    """Cutting a JavaScript string may leave half an emoji, which is no character."""
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)
