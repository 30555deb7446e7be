"""Reading a table's file once, in any format. Each format's library is imported if it is needed."""

import contextlib
import functools
import pathlib
from collections.abc import Callable, Collection, Sequence

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Notes, quote, refusing, warn
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import files, json_records, kinds
from rpb_jax.data.table import RawTable

# By kind, the limits that `files.content` takes.
_LIMITS = {
    "workbook": (limits.MAX_WORKBOOK_BYTES, b"", limits.MAX_BYTES),
    "json": (limits.MAX_BYTES, b",", limits.MAX_JSON_LINE_BYTES),
    "text": (limits.MAX_BYTES, b"\t;|,", limits.MAX_LINE_BYTES),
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
    size = sum(part.stat().st_size for part in (path, *path.rglob("*"))) if is_needed else 0

    def is_kept(name: str, cells: int) -> bool:
        return not (is_needed and limits.is_large(cells, size)) or is_needed(name)

    with (
        refusing(files.READ_ERRORS, f"{path} cannot be read", "check the path, or copy it again"),
        contextlib.nullcontext() if path.is_dir() else files.opened(path) as file,
    ):
        name = file.name if file and path.suffix.lower() == ".zip" else path.name
        if file is None or (kind := kinds.table_kind(name)) == "parquet":
            from rpb_jax.data.readers import parquet

            return parquet.read(file, path, layouts[0], is_kept)
        if kind is None:
            raise RpbError(f"{path} holds {quote(name)}, which is no table: unpack it.")
        content: Callable[[], bytes] = functools.partial(files.content, file, path, *_LIMITS[kind])
        # The bytes are kept only if they may be needed again.
        content = functools.cache(content) if layouts[1:] else content

        def attempt(options: ReadOptions) -> RawTable:
            notes = Notes()
            if kind == "workbook":
                from rpb_jax.data.readers import workbooks

                return workbooks.read(content(), path, options, notes, keep_blank_rows)
            text = files.text(content(), path, options.encoding, notes, _LIMITS[kind][2])
            if kind == "json":
                return json_records.read(text, path, options, notes)
            from rpb_jax.data.readers import delimited

            return delimited.read(text, path, options, notes, keep_blank_rows, is_kept)

        for options in layouts if layouts[1:] else ():
            with contextlib.suppress(RpbError):
                if (raw := attempt(options)).by_key.keys() >= set(expected):
                    break
        else:
            raw = attempt(layouts[0])
    for message in raw.notes.warnings:
        warn(message)
    return raw
