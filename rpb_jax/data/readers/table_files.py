"""Reading a table's file once, in any format. Each format's library is imported if it is needed."""

import contextlib
import dataclasses
import io
import math
import pathlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import IO

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Notes, quote, refuse_on, warn
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import encodings, files, json_records, kinds
from rpb_jax.data.readers.files import FileLimits
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import KeptColumns, RawTable, Visit

_LIMITS_BY_KIND = {
    "workbook": FileLimits(limits.MAX_WORKBOOK_BYTES, limits.MAX_BYTES, separators=b""),
    "json": FileLimits(math.inf, limits.MAX_JSON_LINE_BYTES, separators=b","),
    "text": FileLimits(math.inf, limits.MAX_LINE_BYTES, separators=b"\t;|,"),
}


def read_table_file(
    path: pathlib.Path,
    layouts: Sequence[ReadOptions],
    *,
    expected: Collection[str] = (),
    keep_blank_rows: bool = False,
    is_needed: Callable[[str], bool] | None = None,
) -> RawTable:
    """Reads the columns of a table in any format, and issues its reader's warnings.

    Args:
      path: A file or folder whose kind is among `kinds.TABLE_KINDS`.
      layouts: Ways to read it, of which the first that fits is taken, or else the first.
      expected: The keys of the columns that a layout must show to fit.
      keep_blank_rows: A row of empty cells is an example whose inputs are all missing.
      is_needed: By their names, the columns to keep even of a large table; by default all.
    """
    is_kept = _make_column_filter(path, is_needed)
    with _open_table_file(path) as (file, kind):
        if file is None or kind == "parquet":
            from rpb_jax.data.readers import parquet

            return parquet.read_parquet(file, path, layouts[0], is_kept)
        allowed = _LIMITS_BY_KIND[kind]
        if is_needed and kind == "text":
            # Skipped columns do not count, so a line is two cells: a label and a prediction.
            allowed = allowed._replace(separators=b"\n")
        files.check_file_size(file, path, allowed)
        reader = _TableReader(file, path, kind, expected, keep_blank_rows, is_kept)
        raw = reader.read_first_fitting(layouts)

    for message in raw.notes.warnings:
        warn(message)
    if raw.notes.code_page is None:
        return raw
    # A run keeps the guess with its options, so that no other version of chardet changes its rows.
    encoding = encodings.prefer_unicode(raw.notes.code_page)
    return dataclasses.replace(raw, options=dataclasses.replace(raw.options, encoding=encoding))


def scan_table_file(path: pathlib.Path, options: ReadOptions, visit: Visit) -> None:
    """Shows `visit` a CSV or Parquet table with all its columns, block by block.

    It serves a table so large that columns were skipped in reading it. Each row is in one block.
    The blocks of a Delta Lake table may come in any order.
    """
    from rpb_jax.data.readers import delimited, parquet

    with _open_table_file(path) as (file, kind):
        if file is None or kind == "parquet":
            parquet.scan_parquet(file, path, visit)
        else:
            assert kind == "text", "Other formats are read whole."
            text = files.read_text_blocks(
                file, path, options.encoding, Notes(), limits.MAX_LINE_BYTES
            )
            delimited.scan_delimited(text, path, options, visit)


@dataclasses.dataclass
class _TableReader:
    """Reads an open text file, JSON file or workbook under one or several layouts.

    Attributes:
      file: The unpacked file.
      path: Its name, for messages.
      kind: "text", "json" or "workbook".
      expected: The keys of the columns that a layout must show to fit.
      keep_blank_rows: Whether a row of empty cells is an example.
      is_kept: Says which columns of a text file to keep.
    """

    file: IO[bytes]
    path: pathlib.Path
    kind: str
    expected: Collection[str]
    keep_blank_rows: bool
    is_kept: KeptColumns

    def read_first_fitting(self, layouts: Sequence[ReadOptions]) -> RawTable:
        """Reads the table under the first layout that shows the expected columns, or the first."""
        if len(layouts) == 1:
            return self._read(self.file, layouts[0])
        content = self.file.read()
        if self.kind == "text":
            return self._read_by_header(content, layouts)
        return self._read_by_trial(content, layouts)

    def _read_by_header(self, content: bytes, layouts: Sequence[ReadOptions]) -> RawTable:
        """Lets a text's header choose the layout, so that a broken row is refused under it."""
        for layout in layouts:
            if self._has_expected_header(io.BytesIO(content), layout):
                return self._read(io.BytesIO(content), layout)
        return self._read(io.BytesIO(content), layouts[0])

    def _read_by_trial(self, content: bytes, layouts: Sequence[ReadOptions]) -> RawTable:
        """Reads the whole table under one layout after the other, until one fits."""
        misfits = {}
        for layout in layouts:
            try:
                raw = self._read(io.BytesIO(content), layout)
            except RpbError:
                continue
            if raw.by_key.keys() >= set(self.expected):
                return raw
            misfits[layout] = raw
        if layouts[0] in misfits:
            return misfits[layouts[0]]
        return self._read(io.BytesIO(content), layouts[0])  # It raises its refusal again.

    def _read(self, file: IO[bytes], options: ReadOptions) -> RawTable:
        """Reads the whole table under one set of options, with the reader for its kind of file."""
        notes = Notes()
        if self.kind == "workbook":
            from rpb_jax.data.readers import workbooks

            return workbooks.read_workbook(
                file.read(),
                self.path,
                options,
                notes,
                keep_blank_rows=self.keep_blank_rows,
                expected=self.expected,
            )
        text = self._decode(file, options, notes)
        if self.kind == "json":
            return json_records.read_json_table(text, self.path, options, notes)

        from rpb_jax.data.readers import delimited

        return delimited.read_delimited(
            text,
            self.path,
            options,
            notes,
            keep_blank_rows=self.keep_blank_rows,
            is_kept=self.is_kept,
            expected=self.expected,
        )

    def _has_expected_header(self, file: IO[bytes], options: ReadOptions) -> bool:
        """Whether a text file's header has the expected columns, and all of the file decodes."""
        from rpb_jax.data.readers import delimited

        text = self._decode(file, options, Notes())
        try:
            body = delimited.read_up_to_body(text, self.path, options, Notes(), self.expected)
            keys = {make_column_key(name) for name in body.parser.names}
            if not keys >= set(self.expected):
                return False
            for _ in body.blocks:
                pass  # Taking a block decodes it.
        except RpbError:
            return False
        return True

    def _decode(self, file: IO[bytes], options: ReadOptions, notes: Notes) -> Iterator[bytes]:
        longest = _LIMITS_BY_KIND[self.kind].most_line_bytes
        return files.read_text_blocks(file, self.path, options.encoding, notes, longest)


def _make_column_filter(path: pathlib.Path, is_needed: Callable[[str], bool] | None) -> KeptColumns:
    """Makes the rule that keeps all columns of a small table, and the needed ones of a large."""
    if is_needed is None:
        return lambda name, n_cells: True
    size = sum(part.stat().st_size for part in (path, *path.rglob("*")) if part.is_file())
    return lambda name, n_cells: not limits.is_large(n_cells, size) or is_needed(name)


@contextlib.contextmanager
def _open_table_file(path: pathlib.Path) -> Iterator[tuple[IO[bytes] | None, str]]:
    """Gives the unpacked file, or None for a folder, and its kind. Refuses errors in reading it."""
    with refuse_on(files.READ_ERRORS, f"{path} cannot be read", "check the path, or copy it again"):
        if path.is_dir():
            yield None, "parquet"
            return
        with files.open_unpacked(path) as file:
            name = file.name if path.suffix.lower() == ".zip" else path.name
            kind = kinds.get_table_kind(name)
            if kind is None:
                raise RpbError(f"{path} holds {quote(name)}, which is no table: unpack it.")
            yield file, kind
