"""Reading a Parquet file, or a folder of parts that make one table."""

import pathlib
import re
import urllib.parse
from collections.abc import Collection
from contextlib import AbstractContextManager

import pyarrow as pa
import pyarrow.parquet as pq

from rpb_jax.data import limits
from rpb_jax.data.messages import listing, refusing
from rpb_jax.data.readers import files, formats
from rpb_jax.data.readers.raw_table import RawTable
from rpb_jax.data.table import column_key
from rpb_jax.errors import RpbError

_ERRORS = (pa.ArrowException, ValueError, *files.READ_ERRORS)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read(path: pathlib.Path, only: Collection[str] | None = None) -> RawTable:
    """The columns whose keys are in `only`; by default all."""
    parts = _parts(path)
    tables, rows = [], 0
    for part in parts:
        tables.append(table := _read_part(part, only, _partition(part, path)))
        rows += len(table)
        limits.check_table_size(rows, table.num_columns, path)
        if differing := sorted({*table.column_names} ^ {*tables[0].column_names}):
            raise RpbError(
                f"{parts[0]} and {part} differ in the columns {listing(differing)}, so they are "
                "not parts of one table: name one file in --dataset."
            )
    if len(tables) > 1:
        with refusing(_ERRORS, f"The parts in {path} differ in a type", "save them together"):
            tables = [pa.concat_tables(tables, promote_options="permissive")]
    return RawTable.from_arrow(str(path), tables[0], first_row=1)


def column_names(path: pathlib.Path) -> list[str]:
    part = _parts(path)[0]
    with _refusing(part), files.open_unzipped(part) as file:
        return list(dict.fromkeys([*pq.read_schema(file).names, *_partition(part, path)]))


def _refusing(path: pathlib.Path) -> AbstractContextManager[None]:
    return refusing(_ERRORS, f"{path} is no complete Parquet file", "copy or save it again")


def _parts(path: pathlib.Path) -> list[pathlib.Path]:
    if not path.is_dir():
        return [path]
    parts = formats.parquet_parts(path)
    words = {w for part in parts for w in re.split(r"[\W_]", str(part.relative_to(path)).lower())}
    if "train" in words and words & {"test", "validation"}:
        raise RpbError(
            f"{path} holds both training and test examples: name the former in --dataset and the "
            "latter in --test_file."
        )
    return parts


def _partition(part: pathlib.Path, folder: pathlib.Path) -> dict[str, str | None]:
    """The columns that Spark and others move into the names of folders, as in year=2024/."""
    pairs = (name.split("=", 1) for name in part.relative_to(folder).parent.parts if "=" in name)
    unquote = urllib.parse.unquote
    return {unquote(name): None if v == _NULL_PARTITION else unquote(v) for name, v in pairs}


def _read_part(
    path: pathlib.Path, only: Collection[str] | None, partition: dict[str, str | None]
) -> pa.Table:
    def is_wanted(name: str) -> bool:
        return only is None or column_key(name) in only

    with _refusing(path), files.open_unzipped(path) as source:
        names = list(filter(is_wanted, pq.read_schema(source).names))
        # Columns that are picked are labels, and take far less memory as codes.
        coded = None if only is None else names
        file = pq.ParquetFile(source, read_dictionary=coded, page_checksum_verification=True)
        metadata = file.metadata
        limits.check_table_size(metadata.num_rows, len(names), path)
        if only is None:
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            limits.check_array_bytes(sum(group.total_byte_size for group in groups), path)
        table = file.read(coded, use_threads=False)
        table.validate(full=True)
    for name, value in partition.items():
        if is_wanted(name) and name not in names:
            table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
    return table
