"""Reads some columns of a table by their names, and skips the others.

Stored predictions and the pool of a comparison are read this way, since they need only a few
columns of a table that may be very large.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypedDict, Unpack

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data import doubts, labels, limits
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import quote
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.parsing import parse_columns, parse_labels
from rpb_jax.data.read_keywords import ReadKeywords, TextList
from rpb_jax.data.readers import frames, kinds, table_files
from rpb_jax.data.spelling import MISSING_LABELS, is_marker, make_column_key
from rpb_jax.data.table import SKIPPED_FAULT, Parsing, RawTable, Table

# The fields of `ReadOptions` that name columns, and those that say how a file is written.
COLUMN_OPTIONS = ("label_column", "group_column", "subgroup_columns")
FILE_OPTIONS = ("missing", "delimiter", "decimal", "quotes", "encoding", "header_row", "sheet")


class TableKeywords(TypedDict, total=False):
    """The fields of `ReadOptions` that both stored predictions and a comparison's pool take."""

    label_column: str | None
    group_column: str | None
    missing: str | float | Iterable[str | float] | None
    delimiter: str | None
    decimal: str | None
    quotes: str | None
    encoding: str | None
    header_row: int | str | None
    sheet: int | str | None
    copies: str | None
    assume: TextList | None


def load_columns(
    source: Any,
    names: Sequence[str],
    *,
    with_gaps: Collection[str] = (),
    **options: Unpack[ReadKeywords],
) -> dict[str, Coded]:
    """Reads some columns of a table as labels, with their spelling, and skips the others.

    Args:
      source: A table file that `load` reads, a frame, a pyarrow table or a dict of columns.
      names: The columns.
      with_gaps: The names of those that may have missing values, which the others may not.
      **options: The fields of `ReadOptions`.

    Returns:
      For each name, `values` and `codes`: the column's different labels in order of appearance
      (None if missing), and for each row the position of its label among them.
    """
    is_list_of_names = isinstance(names, list | tuple) and set(map(type, names)) == {str}
    if not is_list_of_names:
        raise RpbError(f"names must be a list of column names, not {quote(names)}.")
    raw = read_named_columns(source, names, ReadOptions.parse(options), is_wanted=lambda _: False)
    require_columns(raw, names)
    doubts.refuse_open_doubts(raw.notes.doubts, raw.options.given())
    return {name: read_class_column(raw, name, may_be_missing=name in with_gaps) for name in names}


def read_named_columns(
    source: Any, names: Sequence[str], options: ReadOptions, is_wanted: Callable[[str], bool]
) -> RawTable:
    """Reads a frame or a table's file. Of a large file, only some columns are kept.

    Args:
      source: The frame, or the path of the file.
      names: The columns that are needed. `require_columns` checks that they are there.
      options: How the table is written.
      is_wanted: Tells from its name whether a further column of a large file is kept too.
    """
    if frames.is_frame(source):
        return frames.read_frame(source, "The table", options)
    require_table_file(source)
    keys = set(map(make_column_key, names))

    def is_needed(name: str) -> bool:
        return make_column_key(name) in keys or is_wanted(name)

    # A header is recognised by the label column's name, or by the first one that must be there.
    if names and make_column_key(options.label_column or "") not in keys:
        options = dataclasses.replace(options, label_column=names[0])
    return table_files.read_table_file(resolve_path(source), [options], is_needed=is_needed)


def require_table_file(path: Any) -> None:
    """Refuses a file that is of no kind of table, such as a .npy file."""
    if kinds.detect_source_kind(path) not in kinds.TABLE_KINDS:
        raise RpbError(f"{path} is no table: give a .csv, .xlsx, .jsonl or .parquet file.")


def require_columns(raw: RawTable, names: Sequence[str]) -> None:
    """Refuses a table that lacks any of these columns."""
    absent = [name for name in names if make_column_key(name) not in raw.by_key]
    if absent:
        raise RpbError(f"{raw.source} has no column {quote(absent[0])}: name one of {raw.choices}.")


def read_class_column(raw: RawTable, name: str, *, may_be_missing: bool = False) -> Coded:
    """Reads a column of labels or predicted classes. Spellings of one class become one value."""
    column = parse_labels(raw, make_column_key(name), may_be_missing=may_be_missing)
    return column.merge_by(labels.make_class_key)


def is_missing_class(value: Label | None) -> bool:
    """Whether a value of such a column is empty, or is a text such as "NA"."""
    return value is None or is_marker(str(value), MISSING_LABELS)


def parse_other_columns(raw: RawTable, left_out: Collection[str]) -> Table:
    """Parses all columns but those with these keys, so that rows can be searched for copies.

    For a large table it parses none, and `large_views` compares the rows instead.
    """
    others = sorted(raw.by_key.keys() - left_out)
    were_columns_skipped = SKIPPED_FAULT in raw.faults.values()
    if were_columns_skipped or limits.is_large(len(raw) * len(others)):
        others = []
    return parse_as_codes(raw, [key for key in others if raw.is_readable(key)])


def parse_as_codes(raw: RawTable, keys: Sequence[str]) -> Table:
    """Parses columns as categories, whose cells are only compared with each other.

    No cell is read as a number, so an ambiguous decimal mark cannot get the table refused.
    """
    return parse_columns(raw, keys, Parsing(categorical=frozenset(keys)))
