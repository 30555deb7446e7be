"""Reading a table in any of its formats. Each format's library is imported when it is needed."""

import dataclasses
import pathlib
from collections.abc import Collection

from rpb_jax.data.messages import Notes, warn
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import delimited, formats, json_lines, text_lines
from rpb_jax.data.table import RawTable


def read(
    path: pathlib.Path,
    options: ReadOptions,
    *,
    keep_blank_rows: bool = False,
    only: Collection[str] | None = None,
) -> RawTable:
    """The file's columns.

    Args:
      path: A file or folder whose kind is among `formats.TABLES`.
      options: How it is read.
      keep_blank_rows: A row of empty cells is an example whose inputs are all gaps.
      only: The keys of the columns that are needed. Formats that can do so skip the others.
    """
    raw = read_quietly(path, options, keep_blank_rows=keep_blank_rows, only=only)
    for message in raw.notes.warnings:
        warn(message)
    return raw


def column_names(path: pathlib.Path, options: ReadOptions) -> list[str]:
    """The names of the file's columns, without reading their cells if the format allows it."""
    kind = formats.kind_of(path)
    if kind == "parquet":
        from rpb_jax.data.readers import parquet

        return parquet.column_names(path)
    if kind == "text":
        return delimited.column_names(path, _with_encoding(path, options, Notes()))
    return read_quietly(path, options).names


def read_quietly(
    path: pathlib.Path,
    options: ReadOptions,
    *,
    keep_blank_rows: bool = False,
    only: Collection[str] | None = None,
) -> RawTable:
    """As `read`, but its warnings only stand in the table's notes."""
    kind, notes = formats.kind_of(path), Notes()
    if kind == "parquet":
        from rpb_jax.data.readers import parquet

        return parquet.read(path, notes, only)
    if kind == "workbook":
        from rpb_jax.data.readers import workbooks

        return workbooks.read(path, options, notes, keep_blank_rows=keep_blank_rows)
    options = _with_encoding(path, options, notes)
    if kind == "json":
        return json_lines.read(path, options, notes)
    return delimited.read(path, options, notes, keep_blank_rows=keep_blank_rows, only=only)


def _with_encoding(path: pathlib.Path, options: ReadOptions, notes: Notes) -> ReadOptions:
    encoding = options.encoding or text_lines.find_encoding(path, notes)
    name = encoding.replace("utf_", "UTF-").replace("_", "-")
    is_guess = not (options.encoding or name.startswith("UTF"))
    notes.form.append(f"text in {name}" + " (or say otherwise with --encoding)" * is_guess)
    return dataclasses.replace(options, encoding=encoding)
