"""A Parquet file, or a folder of parts that make one table."""

import filecmp
import itertools
import pathlib
import re
import urllib.parse
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Doubt, Notes, listing, refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import files, frames, kinds
from rpb_jax.data.table import SKIPPED, KeptColumns, RawTable

_ERRORS = (pa.ArrowException, ValueError, *files.READ_ERRORS)
# Hidden files, the folders of logs and unfinished jobs, and summaries of the parts.
_NO_PART = re.compile(r"(^|/)(\.|_[^/]*/|_(common_)?metadata$)")
_OTHER_TABLE = re.compile(r"(?i)\.(csv|tsv|jsonl|xlsx|orc|avro|arrow|feather)(\.\w+)?$")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_EXPORT = "export the table as plain Parquet"


def read(
    file: IO[bytes] | None,
    path: pathlib.Path,
    options: ReadOptions,
    is_kept: KeptColumns,
) -> RawTable:
    """An opened file, or a folder."""
    notes = Notes()
    parts = [path] if file else _parts(path, notes)
    notes.form.append("Parquet" + f" in {len(parts):,} parts" * (not file))
    tables, rows, size = list[pa.Table](), 0, 0
    for part in parts:
        problem = f"{part} is no complete Parquet file"
        with refusing(_ERRORS, problem, "copy or save it again"):
            if file:
                table = _read_part(file, path, 0, is_kept)
            else:
                with files.opened(part) as opened:
                    table = _with_partition(_read_part(opened, part, rows, is_kept), part, path)
        tables.append(table)
        rows, size = rows + len(table), size + table.nbytes
        limits.check_bytes(size, path)
        if differing := sorted({*table.column_names} ^ {*tables[0].column_names}):
            raise RpbError(
                f"{parts[0]} and {part} differ in the columns {listing(differing)}, so they are "
                "not parts of one table: name one file in --dataset."
            )
    with refusing(_ERRORS, f"The parts in {path} differ in a type", "save them together"):
        table = _joined(tables) if tables[1:] else tables[0]
    table = frames.with_plain_intervals(table)
    faults = {n: SKIPPED for n in table.column_names if not is_kept(n, rows * table.num_columns)}
    numbers = np.arange(1, rows + 1)
    return RawTable(str(path), table, numbers, notes, options, is_typed=True, faults=faults)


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
    columns = [next(read).cast(f.type) if f.name in wanted else pa.nulls(n) for f in schema]
    for name in wanted.intersection(c.path for c in file.schema if c.physical_type == "INT96"):
        # Spark's times wrap around outside 1677 to 2262, unless they are read more coarsely.
        coarse = pq.ParquetFile(source, coerce_int96_timestamp_unit="us").read([name])[0]
        if not table[name].cast(coarse.type, safe=False).equals(coarse):
            columns[schema.names.index(name)] = coarse
    fields = (field.with_type(column.type) for field, column in zip(schema, columns, strict=True))
    return pa.table(columns, pa.schema(fields, file.schema_arrow.metadata))


def _unpacked_bytes(column: pa.ChunkedArray) -> int:
    if not pa.types.is_dictionary(column.type) or pa.types.is_primitive(column.type.value_type):
        return column.nbytes
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    return sum(pc.sum(each).as_py() or 0 for each in lengths)


def _with_partition(table: pa.Table, part: pathlib.Path, folder: pathlib.Path) -> pa.Table:
    """With the columns that Spark and others move into the names of folders, as in year=2024/."""
    for pair in (n.split("=", 1) for n in part.relative_to(folder).parent.parts if "=" in n):
        name, value = map(urllib.parse.unquote, pair)
        if name not in table.column_names:
            cell = pa.scalar(None if value == _NULL_PARTITION else value, pa.string())
            table = table.append_column(name, pa.repeat(cell, len(table)))
    return table


def _joined(tables: list[pa.Table]) -> pa.Table:
    """The parts, with their times in the zone of the first. The instants stay the same."""

    def like_first(field: pa.Field) -> pa.Field:
        zones = [getattr(f.type, "tz", None) for f in (field, tables[0].field(field.name))]
        return field.with_type(pa.timestamp(field.type.unit, zones[1])) if all(zones) else field

    tables = [t.cast(pa.schema(map(like_first, t.schema), t.schema.metadata)) for t in tables]
    return pa.concat_tables(tables, promote_options="permissive")


def _parts(folder: pathlib.Path, notes: Notes) -> list[pathlib.Path]:
    """The current parts of a folder's table. What speaks against their being one is a doubt."""
    parts = sorted(kinds.parquet_parts(folder))
    splits = {kinds.split_of(name) for part in parts for name in part.relative_to(folder).parts}
    if "train" in splits and splits & {"test", "validation"}:
        raise RpbError(
            f"{folder} holds both training and test examples: name the former in --dataset and the "
            "latter in --test_file."
        )
    causes = [f"{folder} holds both test and validation examples: name the folder of one kind"]
    causes *= splits >= {"test", "validation"}
    # The user may have named a partition, or Iceberg's folder of data.
    places = {place for part in parts for place in part.resolve().parents}
    others = (p.relative_to(folder).as_posix() for p in {*folder.rglob("*")} - {*parts})
    near = places - {*folder.resolve().parents[3:]}
    if any((p / ".hoodie").is_dir() or any(p.glob("metadata/*.metadata.json")) for p in near):
        causes.append(
            f"{folder} is an Iceberg or Hudi table, whose outdated parts cannot be told from the "
            f"current ones: {_EXPORT}"
        )
    elif strays := sorted(name for name in others if _may_be_a_part(folder, name)):
        causes.append(
            f"{folder} has {listing(strays, 3)} beside its Parquet parts: save that as a part if "
            "its rows belong to the table, and move it elsewhere if not"
        )
    notes.doubts += map(Doubt, causes)
    current = parts
    for table in (place for place in places if (place / "_delta_log").is_dir()):
        listed = _listed_by_delta_log(table)
        current = [p for p in current if p.resolve() in listed or table not in p.resolve().parents]
    if outdated := len(parts) - len(current):
        notes.form.append(f"without {outdated:,} parts that its Delta Lake log does not list")
    if not current:
        raise RpbError(f"The Delta Lake log of {folder} lists no part: check the table.")
    by_size = sorted(current, key=lambda part: (part.parent, part.stat().st_size))
    for pair in itertools.islice(filter(_are_twins, itertools.pairwise(by_size)), 1):
        fix = "delete one if the table was written twice, or else pass --copies=independent"
        notes.doubts.append(Doubt(f"{pair[0]} and {pair[1]} are the same: {fix}", "copies"))
    return current


def _may_be_a_part(folder: pathlib.Path, name: str) -> bool:
    is_table = _OTHER_TABLE.search(name) or kinds.is_parquet(folder / name)
    return bool(is_table) and (folder / name).is_file() and not _NO_PART.search(name)


def _are_twins(pair: tuple[pathlib.Path, pathlib.Path]) -> bool:
    if pair[0].parent != pair[1].parent or not filecmp.cmp(*pair, shallow=False):
        return False
    with refusing(_ERRORS, f"{pair[0]} is no complete Parquet file", "copy or save it again"):
        return pq.read_metadata(pair[0]).num_rows > 0


def _listed_by_delta_log(table: pathlib.Path) -> set[pathlib.Path]:
    """Delta Lake keeps the parts that it has replaced, and only its log tells them apart."""
    with refusing((ImportError,), f"{table} is a Delta Lake table", "install the extra `delta`"):
        import deltalake

    with refusing((Exception,), f"The Delta Lake log of {table} cannot be followed", _EXPORT):
        log = deltalake.DeltaTable(table)
        if any(batch.num_rows for batch in log.deletion_vectors()):
            raise ValueError("it deletes single rows")
        paths = log.get_add_actions().column("path").to_pylist()
        return {(table / urllib.parse.unquote(path)).resolve(strict=True) for path in paths}
