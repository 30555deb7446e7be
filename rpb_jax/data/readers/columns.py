"""Reading a few columns of a large table as labels, such as stored predictions."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Collection, Sequence
from typing import Any

from rpb_jax.data import frames, labels, suspicions
from rpb_jax.data.cells import Cells
from rpb_jax.data.frames import is_frame
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import quote
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import formats, table_files
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import RawTable, absent_column
from rpb_jax.errors import RpbError

# Up to this size a table's other columns are read too, when copies are looked for.
MOST_CELLS, _MOST_BYTES = 10**7, 2**28
NOT_SEARCHED = "not searched for copies"


def load_columns(
    source: Any, names: Sequence[str], *, with_gaps: Collection[str] = (), **options: Any
) -> dict[str, Coded]:
    """Reads some columns of a table as labels, with their spelling, and skips the others.

    Args:
      source: A table file that `load` reads, a frame, a pyarrow table or a dict of columns.
      names: The columns.
      with_gaps: The names of those that may have gaps. In the others a gap is refused.
      **options: The fields of `ReadOptions`. Without `group_column`, another column that looks
        like an identifier and repeats gets a warning.

    Returns:
      For each name, `values` and `codes`: the column's different labels in order of appearance
      (None for a gap), and for each row the position of its label among them.
    """
    return read_columns(source, names, with_gaps, ReadOptions.parse(options))[0]


def read_columns(
    source: Any,
    names: Sequence[str],
    with_gaps: Collection[str],
    settings: ReadOptions,
    *,
    whole: bool = False,
) -> tuple[dict[str, Coded], RawTable]:
    """`load_columns`, and the table. With `whole` that has all columns, unless it is too large."""
    if not isinstance(names, list | tuple) or not names or {type(n) for n in names} != {str}:
        raise RpbError(f"names must be a list of column names, not {quote(names)}.")
    keys = {name: column_key(name) for name in names}
    if is_frame(source):
        raw = frames.read(source, "The table")
        found = raw.names
    elif formats.kind_of(source) in formats.TABLES:
        path = pathlib.Path(source).expanduser()
        # A header is recognised by the label column's name.
        settings = dataclasses.replace(settings, label_column=settings.label_column or names[0])
        raw, found = None, table_files.column_names(path, settings)
    else:
        raise RpbError(f"{source} is no table: give a .csv, .xlsx, .jsonl or .parquet file.")
    for name, key in keys.items():
        if key not in map(column_key, found):
            where, is_typed = (str(source), False) if raw is None else (raw.source, True)
            raise absent_column(where, name, None, found, is_typed)
    identifiers = [] if settings.group_column else filter(suspicions.looks_like_identifier, found)
    suspects = [key for key in map(column_key, identifiers) if key not in keys.values()][:3]
    if raw is None:
        raw = table_files.read(path, settings, only={*keys.values(), *suspects})
    for key in suspects:
        for message in suspicions.rows_that_share(raw, key):
            raw.notes.warn(message)
    columns = {
        name: raw.read_labels(key, settings, gaps_allowed=name in with_gaps).merged(
            labels.class_key
        )
        for name, key in keys.items()
    }
    if whole and len(raw.cells) < len(found):
        size = sum(file.stat().st_size for file in (path, *path.rglob("*")))
        if size <= _MOST_BYTES and len(raw.row_numbers) * len(found) <= MOST_CELLS:
            # A fault in a column that is not needed must not stop the work.
            with contextlib.suppress(RpbError):
                others = table_files.read_quietly(path, settings, only=set(map(column_key, found)))
                if len(others.row_numbers) == len(raw.row_numbers):
                    return columns, dataclasses.replace(raw, cells=others.cells)
        unread = [Cells(name, None) for name in found if column_key(name) not in raw.by_key]
        raw = dataclasses.replace(raw, cells=[*raw.cells, *unread])
        raw.notes.form.append(NOT_SEARCHED)
    return columns, raw
