"""A Parquet file, or a folder of parts that make one table."""

import contextlib
import functools
import pathlib
import urllib.parse
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Notes, listing, refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import delta_lake, files, frames, parquet_folders
from rpb_jax.data.table import SKIPPED, KeptColumns, RawTable, Visit

_ERRORS = (pa.ArrowException, ValueError, *files.READ_ERRORS)
_CELLS_AT_ONCE = 2**20
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read(
    file: IO[bytes] | None,
    path: pathlib.Path,
    options: ReadOptions,
    is_kept: KeptColumns,
) -> RawTable:
    """An opened file, or a folder."""
    notes = Notes()
    if file is None:
        table = _read_folder(path, notes, is_kept)
    else:
        notes.form.append("Parquet")
        with _refusing_damage(path):
            table = _read_part(file, path, 0, is_kept)
    table = frames.with_plain_intervals(table)
    cells = len(table) * table.num_columns
    faults = {name: SKIPPED for name in table.column_names if not is_kept(name, cells)}
    numbers = np.arange(1, len(table) + 1)
    return RawTable(str(path), table, numbers, notes, options, is_typed=True, faults=faults)


def scan(file: IO[bytes] | None, path: pathlib.Path, visit: Visit) -> None:
    """Shows all rows and columns that `read` would give, without holding them."""
    if file is not None:
        with _refusing_damage(path):
            _scan_part(file, 0, visit)
        return
    found = parquet_folders.find_parts(path, Notes())
    starts = {}
    sizes = {part: size for lake in found.lakes for part, size in lake.sizes.items()}
    n_rows = 0
    for part in found.in_order:
        starts[part] = n_rows
        if part in sizes:
            n_rows += sizes[part]
        else:
            with _refusing_damage(part), files.opened(part) as opened:
                show = functools.partial(_visit_with_partition, visit, part.parent, path)
                n_rows = _scan_part(opened, n_rows, show)
    for lake in found.lakes:
        for part, block in delta_lake.blocks(lake):
            _visit_with_partition(visit, lake.root, path, starts[part], block)
            starts[part] += len(block)


def _scan_part(source: IO[bytes], first_row: int, visit: Visit) -> int:
    """Returns the position after the part's last row."""
    file = pq.ParquetFile(source)
    rows_at_once = max(1, _CELLS_AT_ONCE // file.metadata.num_columns)
    for batch in file.iter_batches(rows_at_once, use_threads=False):
        visit(first_row, frames.with_plain_intervals(pa.Table.from_batches([batch])))
        first_row += len(batch)
    return first_row


def _visit_with_partition(
    visit: Visit, place: pathlib.Path, folder: pathlib.Path, first_row: int, block: pa.Table
) -> None:
    visit(first_row, _with_partition(block, place, folder))


def _refusing_damage(path: pathlib.Path) -> contextlib.AbstractContextManager[None]:
    return refusing(_ERRORS, f"{path} is no complete Parquet file", "copy or save it again")


def _read_folder(folder: pathlib.Path, notes: Notes, is_kept: KeptColumns) -> pa.Table:
    found = parquet_folders.find_parts(folder, notes)
    notes.form.append(
        f"{'Delta Lake' if found.lakes else 'Parquet'} in {len(found.in_order):,} parts"
    )
    tables = dict(_read_plain_parts(found.plain, folder, is_kept))
    for lake in found.lakes:
        for part, table in delta_lake.read_parts(lake, is_kept).items():
            tables[part] = _with_partition(table, lake.root, folder)
    parts = [part for part in found.in_order if part in tables]
    if not parts:
        raise RpbError(f"The Delta Lake table {folder} has no rows: give at least one example.")
    for part in parts:
        differing = sorted({*tables[part].column_names} ^ {*tables[parts[0]].column_names})
        if differing:
            raise RpbError(
                f"{parts[0]} and {part} differ in the columns {listing(differing)}, so they are "
                "not parts of one table: save them with the same columns, or name one file in "
                "--dataset."
            )
    with refusing(_ERRORS, f"The parts in {folder} differ in a type", "save them together"):
        return _joined([tables[part] for part in parts])


def _read_plain_parts(
    parts: list[pathlib.Path], folder: pathlib.Path, is_kept: KeptColumns
) -> Iterator[tuple[pathlib.Path, pa.Table]]:
    rows = 0
    size = 0
    for part in parts:
        with _refusing_damage(part), files.opened(part) as file:
            table = _with_partition(_read_part(file, part, rows, is_kept), part.parent, folder)
        rows += len(table)
        size += table.nbytes
        limits.check_bytes(size, folder)
        yield part, table


def _read_part(
    source: IO[bytes], path: pathlib.Path, rows_before: int, is_kept: KeptColumns
) -> pa.Table:
    metadata = pq.read_metadata(source)
    schema, n = metadata.schema.to_arrow_schema(), metadata.num_rows
    names = [name for name in schema.names if is_kept(name, (rows_before + n) * len(schema))]
    limits.check_table_size(rows_before + n, len(names), path)
    if len(names) == len(schema):
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        limits.check_bytes(sum(group.total_byte_size for group in groups), path)
    # As codes, a text that repeats takes its memory once, so its full size can be checked.
    coded = [f.name for f in schema if not getattr(f.type, "storage_type", f.type).num_fields]
    file = pq.ParquetFile(source, read_dictionary=coded, page_checksum_verification=True)
    table = file.read(None if len(names) == len(schema) else names, use_threads=False)
    table.validate(full=True)
    limits.check_bytes(sum(map(_unpacked_bytes, table.columns)), path)
    read, wanted = iter(table.columns), set(names)
    columns = [_unpacked(next(read), f.type) if f.name in wanted else pa.nulls(n) for f in schema]
    for name in wanted.intersection(c.path for c in file.schema if c.physical_type == "INT96"):
        # Spark's times wrap around outside 1677 to 2262, unless they are read more coarsely.
        coarse = pq.ParquetFile(source, coerce_int96_timestamp_unit="us").read([name])[0]
        if not table[name].cast(coarse.type, safe=False).equals(coarse):
            columns[schema.names.index(name)] = coarse
    fields = (field.with_type(column.type) for field, column in zip(schema, columns, strict=True))
    return pa.table(columns, pa.schema(fields, file.schema_arrow.metadata))


def _unpacked(column: pa.ChunkedArray, stored: pa.DataType) -> pa.ChunkedArray:
    """A column that was read as codes. Texts get the type that has room for over 2 GiB."""
    if stored not in (pa.string(), pa.large_string(), pa.string_view()):
        return column.cast(pa.large_binary() if stored == pa.binary_view() else stored)
    return column.cast(pa.dictionary(pa.int32(), pa.large_string())).cast(pa.large_string())


def _unpacked_bytes(column: pa.ChunkedArray) -> int:
    if not pa.types.is_dictionary(column.type) or pa.types.is_primitive(column.type.value_type):
        return column.nbytes
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    return sum(pc.sum(each).as_py() or 0 for each in lengths)


def _with_partition(table: pa.Table, place: pathlib.Path, folder: pathlib.Path) -> pa.Table:
    """With the columns that Spark and others move into the names of folders, as in year=2024/."""
    between = place.relative_to(folder).parts if place.is_relative_to(folder) else ()
    for pair in (name.split("=", 1) for name in between if "=" in name):
        name, value = map(urllib.parse.unquote, pair)
        if name not in table.column_names:
            cell = pa.scalar(None if value == _NULL_PARTITION else value, pa.string())
            table = table.append_column(name, pa.repeat(cell, len(table)))
    return table


def _joined(tables: list[pa.Table]) -> pa.Table:
    """The parts, with their times in the zone of the first. The instants stay the same."""
    if len(tables) == 1:
        return tables[0]

    def like_first(field: pa.Field) -> pa.Field:
        zones = [getattr(f.type, "tz", None) for f in (field, tables[0].field(field.name))]
        return field.with_type(pa.timestamp(field.type.unit, zones[1])) if all(zones) else field

    tables = [t.cast(pa.schema(map(like_first, t.schema), t.schema.metadata)) for t in tables]
    return pa.concat_tables(tables, promote_options="permissive")
