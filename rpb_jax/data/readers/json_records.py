"""JSON Lines, or a list of records. Each is a row, and a key that it lacks is a missing value."""

import io
import itertools
import json
import pathlib
from collections.abc import Iterator

import numpy as np

from rpb_jax.base.errors import SURROGATE, RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Notes, refuse_on
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import frames
from rpb_jax.data.table import RawTable

_JSON_FIX = 'save one record a line, such as {"age": 41, "label": "yes"}'


def read_json_table(
    text: Iterator[bytes], path: pathlib.Path, options: ReadOptions, notes: Notes
) -> RawTable:
    """Reads a table with a column for each key, from UTF-8 text in blocks of whole lines."""
    # By row, and without what is missing: a few records with many keys must not cost a whole table.
    values_by_name: dict[str, dict[int, object]] = {}
    numbers: list[int] = []
    for row, (number, record) in enumerate(_parse_json_values(text, path)):
        if not isinstance(record, dict):
            raise RpbError(f"{path}, row {number} is not a record: {_JSON_FIX}.")
        for name, value in record.items():
            if isinstance(value, str):
                value = _replace_surrogates(value)
            values_by_name.setdefault(name, {})[row] = value
        numbers.append(number)
        limits.check_table_size(len(numbers), len(values_by_name), path)

    columns = []
    for name, by_row in values_by_name.items():
        values = list(map(by_row.get, range(len(numbers))))
        columns.append((_replace_surrogates(name), frames.convert_python_values(values)))
    notes.form.append("JSON records")
    return frames.make_typed_table(str(path), columns, np.array(numbers), notes, options)


def _parse_json_values(text: Iterator[bytes], path: pathlib.Path) -> Iterator[tuple[int, object]]:
    """Yields each line's value with the line's number, or each item of a list with its own.

    A line that starts with a bracket starts one list, which takes up the rest of the text.
    """
    lines = itertools.chain.from_iterable(map(io.BytesIO, text))
    for number, line in enumerate(lines, 1):
        problem = f"{path}, row {number} is no complete JSON"
        with refuse_on((ValueError, RecursionError), problem, _JSON_FIX):
            if line.lstrip().startswith(b"["):
                items = json.loads(b"".join([line, *lines]))
                yield from enumerate(items, 1)
            elif line.decode().strip():
                yield number, json.loads(line)


def _replace_surrogates(text: str) -> str:
    """Replaces each lone surrogate, which UTF-8 cannot encode, with U+FFFD.

    JSON may write a character such as an emoji as a pair of surrogates, and a program that cuts a
    text between the two leaves one alone.
    """
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)
