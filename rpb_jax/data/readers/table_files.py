"""Reading a table's file once, in any format. Each format's library is imported if it is needed."""

import collections
import contextlib
import dataclasses
import functools
import io
import math
import pathlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import IO

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Notes, quote, refusing, warn
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import encodings, files, json_records, kinds
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import RawTable, Visit

# By kind, the limits that `files.check_size` takes.
_LIMITS = {
    "workbook": (limits.MAX_WORKBOOK_BYTES, b"", limits.MAX_BYTES),
    "json": (math.inf, b",", limits.MAX_JSON_LINE_BYTES),
    "text": (math.inf, b"\t;|,", limits.MAX_LINE_BYTES),
}


def read(
    path: pathlib.Path,
    layouts: Sequence[ReadOptions],
    *,
    expected: Collection[str] = (),
    keep_blank_rows: bool = False,
    is_needed: Callable[[str], bool] | None = None,
) -> RawTable:
    """The file's columns.

    Args:
      path: A file or folder whose kind is among `kinds.TABLES`.
      layouts: Ways to read it, of which the first that fits is taken, or else the first.
      expected: The keys of the columns that a layout must show to fit.
      keep_blank_rows: A row of empty cells is an example whose inputs are all missing.
      is_needed: By their names, the columns to keep even of a large table; by default all.
    """
    from rpb_jax.data.readers import delimited

    parts = filter(pathlib.Path.is_file, (path, *path.rglob("*")) if is_needed else ())
    size = sum(part.stat().st_size for part in parts)

    def is_kept(name: str, cells: int) -> bool:
        return not (is_needed and limits.is_large(cells, size)) or is_needed(name)

    with _open_table(path) as (file, kind):
        if file is None or kind == "parquet":
            from rpb_jax.data.readers import parquet

            return parquet.read(file, path, layouts[0], is_kept)
        most, marks, longest = _LIMITS[kind]
        if is_needed and kind == "text":
            # Skipped columns do not count, so a line is two cells: a label and a prediction.
            marks = b"\n"
        files.check_size(file, path, most, marks, longest)
        # The bytes are kept only if they may be needed again.
        content = file.read() if layouts[1:] or kind == "workbook" else None

        def text_of(options: ReadOptions, notes: Notes) -> Iterator[bytes]:
            source = file if content is None else io.BytesIO(content)
            return files.text(source, path, options.encoding, notes, longest)

        @functools.cache
        def table_of(options: ReadOptions) -> RawTable:
            notes = Notes()
            if kind == "workbook":
                from rpb_jax.data.readers import workbooks

                return workbooks.read(
                    content or b"", path, options, notes, keep_blank_rows, expected
                )
            if kind == "json":
                return json_records.read(text_of(options, notes), path, options, notes)
            text = text_of(options, notes)
            return delimited.read(text, path, options, notes, keep_blank_rows, is_kept, expected)

        def fits(options: ReadOptions) -> bool:
            """A text's header decides, so that a broken row is refused, and not read otherwise."""
            try:
                if kind != "text":
                    return table_of(options).by_key.keys() >= set(expected)
                text = text_of(options, Notes())
                header = delimited.find_header(text, path, options, Notes(), expected)
                if has_columns := set(map(column_key, header.names)) >= set(expected):
                    collections.deque(header.text, maxlen=0)  # The rest must decode too.
                return has_columns
            except RpbError:
                return False

        raw = table_of(next(filter(fits, layouts if layouts[1:] else ()), layouts[0]))
    for message in raw.notes.warnings:
        warn(message)
    if raw.notes.code_page is None:
        return raw
    # A run keeps the guess with its options, so that no other version of chardet changes its rows.
    encoding = encodings.unless_unicode(raw.notes.code_page)
    return dataclasses.replace(raw, options=dataclasses.replace(raw.options, encoding=encoding))


def scan(path: pathlib.Path, options: ReadOptions, visit: Visit) -> None:
    """Shows a table that `read` has skipped columns of, block by block and with all its columns.

    Each row is in one block. The blocks of a Delta Lake table may come in any order.
    """
    from rpb_jax.data.readers import delimited, parquet

    with _open_table(path) as (file, kind):
        if file is None or kind == "parquet":
            parquet.scan(file, path, visit)
        else:
            assert kind == "text", "Other formats are read whole."
            text = files.text(file, path, options.encoding, Notes(), limits.MAX_LINE_BYTES)
            delimited.scan(text, path, options, visit)


@contextlib.contextmanager
def _open_table(path: pathlib.Path) -> Iterator[tuple[IO[bytes] | None, str]]:
    """The unpacked file, or None for a folder, and its kind."""
    with refusing(files.READ_ERRORS, f"{path} cannot be read", "check the path, or copy it again"):
        if path.is_dir():
            yield None, "parquet"
            return
        with files.opened(path) as file:
            name = file.name if path.suffix.lower() == ".zip" else path.name
            kind = kinds.table_kind(name)
            if kind is None:
                raise RpbError(f"{path} holds {quote(name)}, which is no table: unpack it.")
            yield file, kind
