"""Reading a table in any of its formats. Only tables pay for importing their libraries."""

import pathlib
from collections.abc import Collection

from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import delimited, formats, json_lines, parquet, workbooks
from rpb_jax.data.readers.raw_table import RawTable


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
    kind = formats.kind_of(path)
    if kind == "parquet":
        return parquet.read(path, only)
    if kind == "json":
        return json_lines.read(path, options)
    if kind == "workbook":
        return workbooks.read(path, options, keep_blank_rows=keep_blank_rows)
    return delimited.read(path, options, keep_blank_rows=keep_blank_rows, only=only)


def column_names(path: pathlib.Path, options: ReadOptions) -> list[str]:
    """The names of the file's columns, without reading their cells if the format allows it."""
    kind = formats.kind_of(path)
    if kind == "parquet":
        return parquet.column_names(path)
    return delimited.column_names(path, options) if kind == "text" else read(path, options).names
