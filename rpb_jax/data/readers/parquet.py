"""A Parquet file, or a folder of parts that make one table."""

import contextlib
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
from rpb_jax.data.cells import replace_view_type
from rpb_jax.data.messages import Notes, itemize, refuse_on
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import delta_lake, files, frames, parquet_folders
from rpb_jax.data.table import SKIPPED_FAULT, KeptColumns, RawTable, Visit

_PARQUET_ERRORS = (pa.ArrowException, ValueError, *files.READ_ERRORS)
_CELLS_SCANNED_AT_ONCE = 2**20
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(
    file: IO[bytes] | None,
    path: pathlib.Path,
    options: ReadOptions,
    is_kept: KeptColumns,
) -> RawTable:
    """Reads an open Parquet file or, if `file` is None, the parts in the folder `path`."""
    notes = Notes()
    if file is None:
        table = _read_parquet_folder(path, notes, is_kept)
    else:
        notes.form.append("Parquet")
        with _refuse_damaged_file(path):
            table = _read_part(file, path, rows_before=0, is_kept=is_kept)
    table = frames.format_intervals(table)
    n_cells = len(table) * table.num_columns
    faults = {name: SKIPPED_FAULT for name in table.column_names if not is_kept(name, n_cells)}
    numbers = np.arange(1, len(table) + 1)
    return RawTable(str(path), table, numbers, notes, options, is_typed=True, faults=faults)


def scan_parquet(file: IO[bytes] | None, path: pathlib.Path, visit: Visit) -> None:
    """Shows `visit` all rows and columns of an open file or a folder, without holding them."""
    if file is None:
        _scan_parquet_folder(path, visit)
        return
    n_rows = 0
    with _refuse_damaged_file(path):
        for block in _read_part_in_blocks(file):
            visit(n_rows, block)
            n_rows += len(block)


def _scan_parquet_folder(folder: pathlib.Path, visit: Visit) -> None:
    """Shows the plain parts in their order, and then those of the Delta Lake tables in any."""
    found = parquet_folders.find_parquet_parts(folder, Notes())
    lake_sizes: dict[pathlib.Path, int] = {}
    for lake in found.lakes:
        lake_sizes.update(lake.sizes)

    next_rows = {}  # By a lake's part, the position in the whole table of its next row.
    n_rows = 0
    for part in found.in_order:
        if part in lake_sizes:
            next_rows[part] = n_rows
            n_rows += lake_sizes[part]
            continue
        with _refuse_damaged_file(part), files.open_unpacked(part) as file:
            for block in _read_part_in_blocks(file):
                visit(n_rows, _add_partition_columns(block, part.parent, folder))
                n_rows += len(block)

    for lake in found.lakes:
        for part, block in delta_lake.read_lake_blocks(lake):
            visit(next_rows[part], _add_partition_columns(block, lake.root, folder))
            next_rows[part] += len(block)


def _read_part_in_blocks(source: IO[bytes]) -> Iterator[pa.Table]:
    """Yields a Parquet file's rows as tables of about a million cells each."""
    file = pq.ParquetFile(source)
    rows_at_once = max(1, _CELLS_SCANNED_AT_ONCE // file.metadata.num_columns)
    for batch in file.iter_batches(rows_at_once, use_threads=False):
        yield frames.format_intervals(pa.Table.from_batches([batch]))


def _refuse_damaged_file(path: pathlib.Path) -> contextlib.AbstractContextManager[None]:
    """Makes a context that turns Arrow's errors into the refusal of this file."""
    return refuse_on(
        _PARQUET_ERRORS, f"{path} is no complete Parquet file", "copy or save it again"
    )


def _read_parquet_folder(folder: pathlib.Path, notes: Notes, is_kept: KeptColumns) -> pa.Table:
    """Joins a folder's parts in the order of their paths. They must have the same columns."""
    found = parquet_folders.find_parquet_parts(folder, notes)
    format_name = "Delta Lake" if found.lakes else "Parquet"
    notes.form.append(f"{format_name} in {len(found.in_order):,} parts")
    tables = _read_plain_parts(found.plain, folder, is_kept)
    for lake in found.lakes:
        for part, table in delta_lake.read_lake_parts(lake, is_kept).items():
            tables[part] = _add_partition_columns(table, lake.root, folder)

    parts = [part for part in found.in_order if part in tables]
    if not parts:
        raise RpbError(f"The Delta Lake table {folder} has no rows: give at least one example.")
    first_names = set(tables[parts[0]].column_names)
    for part in parts:
        differing = sorted(first_names.symmetric_difference(tables[part].column_names))
        if differing:
            raise RpbError(
                f"{parts[0]} and {part} differ in the columns {itemize(differing)}, so they are "
                "not parts of one table: save them with the same columns, or name one file in "
                "--dataset."
            )
    with refuse_on(
        _PARQUET_ERRORS, f"The parts in {folder} differ in a type", "save them together"
    ):
        return _concatenate_parts([tables[part] for part in parts])


def _read_plain_parts(
    parts: list[pathlib.Path], folder: pathlib.Path, is_kept: KeptColumns
) -> dict[pathlib.Path, pa.Table]:
    """Reads each of these files, as long as all together are within the limits."""
    tables = {}
    n_rows = 0
    n_bytes = 0
    for part in parts:
        with _refuse_damaged_file(part), files.open_unpacked(part) as file:
            table = _read_part(file, part, n_rows, is_kept)
            table = _add_partition_columns(table, part.parent, folder)
        n_rows += len(table)
        n_bytes += table.nbytes
        limits.check_bytes(n_bytes, folder)
        tables[part] = table
    return tables


def _read_part(
    source: IO[bytes], path: pathlib.Path, rows_before: int, is_kept: KeptColumns
) -> pa.Table:
    """Reads one Parquet file within the limits. A column that is not kept holds only nulls.

    `rows_before` is the number of rows in the table's earlier parts, which count towards its size.
    """
    metadata = pq.read_metadata(source)
    schema = metadata.schema.to_arrow_schema()
    n_rows_so_far = rows_before + metadata.num_rows
    kept = [name for name in schema.names if is_kept(name, n_rows_so_far * len(schema))]
    are_all_kept = len(kept) == len(schema)
    limits.check_table_size(n_rows_so_far, len(kept), path)
    if are_all_kept:
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        limits.check_bytes(sum(group.total_byte_size for group in row_groups), path)

    # As codes, a text that repeats takes its memory once, so its full size can be checked first.
    flat = [field.name for field in schema if not _is_nested_type(field.type)]
    file = pq.ParquetFile(source, read_dictionary=flat, page_checksum_verification=True)
    table = file.read(None if are_all_kept else kept, use_threads=False)
    table.validate(full=True)
    limits.check_bytes(sum(map(_count_decoded_bytes, table.columns)), path)

    # By position, since two columns may have one name.
    kept_names = set(kept)
    kept_columns = iter(table.columns)
    columns = []
    for field in schema:
        if field.name in kept_names:
            columns.append(_decode_column(next(kept_columns), field.type))
        else:
            columns.append(pa.nulls(metadata.num_rows))

    # Spark's times wrap around outside 1677 to 2262, unless they are read more coarsely.
    spark_times = {column.path for column in file.schema if column.physical_type == "INT96"}
    for name in spark_times & kept_names:
        coarse = pq.ParquetFile(source, coerce_int96_timestamp_unit="us").read([name]).column(0)
        has_wrapped = not table[name].cast(coarse.type, safe=False).equals(coarse)
        if has_wrapped:
            columns[schema.names.index(name)] = coarse

    fields = [field.with_type(column.type) for field, column in zip(schema, columns, strict=True)]
    return pa.table(columns, pa.schema(fields, file.schema_arrow.metadata))


def _is_nested_type(arrow_type: pa.DataType) -> bool:
    """Whether a type holds lists or records, itself or as the storage of an extension type."""
    storage_type = getattr(arrow_type, "storage_type", arrow_type)
    return storage_type.num_fields > 0


def _decode_column(column: pa.ChunkedArray, stored_type: pa.DataType) -> pa.ChunkedArray:
    """Casts a column that may have been read as codes back to its stored type, but not to a view.

    Texts get the type that has room for over 2 GiB.
    """
    plain_type = replace_view_type(stored_type)
    if plain_type not in (pa.string(), pa.large_string()):
        return column.cast(plain_type)
    return column.cast(pa.dictionary(pa.int32(), pa.large_string())).cast(pa.large_string())


def _count_decoded_bytes(column: pa.ChunkedArray) -> int:
    """Counts the bytes that a column will take once its codes are replaced by their texts."""
    if not pa.types.is_dictionary(column.type) or pa.types.is_primitive(column.type.value_type):
        return column.nbytes
    n_bytes = 0
    for chunk in column.chunks:
        lengths = pc.binary_length(chunk.dictionary).take(chunk.indices)
        n_bytes += pc.sum(lengths).as_py() or 0
    return n_bytes


def _add_partition_columns(table: pa.Table, place: pathlib.Path, folder: pathlib.Path) -> pa.Table:
    """Adds a column of text for each name such as year=2024 on the way from `folder` to `place`.

    Spark and others move columns into the names of folders so.
    """
    if not place.is_relative_to(folder):
        return table
    for folder_name in place.relative_to(folder).parts:
        if "=" not in folder_name:
            continue
        name, value = map(urllib.parse.unquote, folder_name.split("=", 1))
        if name not in table.column_names:
            cell = pa.scalar(None if value == _NULL_PARTITION else value, pa.string())
            table = table.append_column(name, pa.repeat(cell, len(table)))
    return table


def _concatenate_parts(tables: list[pa.Table]) -> pa.Table:
    """Puts tables with the same columns end to end, under types that hold the values of all."""
    if len(tables) == 1:
        return tables[0]
    aligned = [_align_time_zones(table, tables[0].schema) for table in tables]
    return pa.concat_tables(aligned, promote_options="permissive")


def _align_time_zones(table: pa.Table, reference: pa.Schema) -> pa.Table:
    """Moves each column of zoned times into the zone that `reference` has. The instants stay."""
    fields = []
    for field in table.schema:
        zone = getattr(field.type, "tz", None)
        reference_zone = getattr(reference.field(field.name).type, "tz", None)
        if zone and reference_zone:
            field = field.with_type(pa.timestamp(field.type.unit, reference_zone))
        fields.append(field)
    return table.cast(pa.schema(fields, table.schema.metadata))
