"""Reading a Parquet file, or a folder of parts that make one table."""

import filecmp
import itertools
import json
import pathlib
import re
import urllib.parse
from collections.abc import Collection
from contextlib import AbstractContextManager

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rpb_jax.base.errors import RpbError
from rpb_jax.data import frames, limits
from rpb_jax.data.messages import Doubt, Notes, listing, refusing
from rpb_jax.data.readers import files, kinds
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import RawTable

_ERRORS = (pa.ArrowException, ValueError, *files.READ_ERRORS)
# Hidden files, the folders of logs and unfinished jobs, and summaries of the parts.
_NO_PART = re.compile(r"(^|/)(\.|_[^/]*/|_(common_)?metadata$)")
_OTHER_TABLE = re.compile(r"(?i)\.(csv|tsv|jsonl|xlsx|orc|avro|arrow|feather)(\.\w+)?$")
_ICEBERG_LOG = "metadata/*.metadata.json"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read(path: pathlib.Path, notes: Notes, only: Collection[str] | None = None) -> RawTable:
    """The columns whose keys are in `only`; by default all."""
    parts = _parts(path, notes)
    notes.form.append("Parquet" + f" in {len(parts):,} parts" * path.is_dir())
    tables, rows, size = [], 0, 0
    for part in parts:
        table, size = _read_part(part, only, _partition(part, path), size)
        tables.append(table)
        rows += len(table)
        limits.check_table_size(rows, table.num_columns, path)
        if differing := sorted({*table.column_names} ^ {*tables[0].column_names}):
            raise RpbError(
                f"{parts[0]} and {part} differ in the columns {listing(differing)}, so they are "
                "not parts of one table: name one file in --dataset."
            )
    if len(tables) > 1:
        with refusing(_ERRORS, f"The parts in {path} differ in a type", "save them together"):
            tables = [pa.concat_tables(_in_one_zone(tables), promote_options="permissive")]
    return frames.from_arrow(str(path), tables[0], 1, notes)


def column_names(path: pathlib.Path) -> list[str]:
    part = _parts(path, Notes())[0]
    with _refusing(part), files.open_unzipped(part) as file:
        return list(dict.fromkeys([*pq.read_schema(file).names, *_partition(part, path)]))


def _refusing(path: pathlib.Path) -> AbstractContextManager[None]:
    return refusing(_ERRORS, f"{path} is no complete Parquet file", "copy or save it again")


def _parts(path: pathlib.Path, notes: Notes) -> list[pathlib.Path]:
    if not path.is_dir():
        return [path]
    parts = kinds.parquet_parts(path)
    splits = {kinds.split_of(name) for part in parts for name in part.relative_to(path).parts}
    if "train" in splits and splits & {"test", "validation"}:
        raise RpbError(
            f"{path} holds both training and test examples: name the former in --dataset and the "
            "latter in --test_file."
        )
    if splits >= {"test", "validation"}:
        notes.doubts.append(
            Doubt(f"{path} holds both test and validation examples: name the folder of one kind")
        )
    others = sorted(
        p.relative_to(path).as_posix() for p in {*path.rglob("*")} - {*parts} if p.is_file()
    )
    # The user may have named a partition, or Iceberg's folder of data.
    above = [*path.resolve().parents][:3]
    is_inside = any((p / ".hoodie").is_dir() or any(p.glob(_ICEBERG_LOG)) for p in above)
    if is_inside or any(re.search(r"(^|/)\.hoodie/|\.metadata\.json$", name) for name in others):
        notes.doubts.append(
            Doubt(
                f"{path} is an Iceberg or Hudi table, whose outdated parts cannot be told from "
                "the current ones: export the table as plain Parquet"
            )
        )
    elif strays := [name for name in others if _may_be_a_part(path, name)]:
        notes.doubts.append(
            Doubt(
                f"{path} has {listing(strays, 3)} beside its Parquet parts: save that as a part "
                "if its rows belong to the table, and move it elsewhere if not"
            )
        )
    current = _current_in_delta_logs(path, parts)
    if outdated := len(parts) - len(current):
        notes.form.append(f"without {outdated:,} parts that its Delta Lake log does not list")
    by_size = sorted(current, key=lambda part: (part.parent, part.stat().st_size))
    for pair in [p for p in itertools.pairwise(by_size) if _are_twins(*p)][:1]:
        fix = "delete one if the table was written twice, or else pass --copies=independent"
        notes.doubts.append(Doubt(f"{pair[0]} and {pair[1]} are the same: {fix}", "copies"))
    if not current:
        raise RpbError(f"The Delta Lake log of {path} lists no part: check the table.")
    return current


def _may_be_a_part(folder: pathlib.Path, name: str) -> bool:
    is_table = _OTHER_TABLE.search(name) or kinds.is_parquet(folder / name)
    return bool(is_table) and not _NO_PART.search(name)


def _are_twins(one: pathlib.Path, other: pathlib.Path) -> bool:
    if one.parent != other.parent or not filecmp.cmp(one, other, shallow=False):
        return False
    with _refusing(one), files.open_unzipped(one) as file:
        return pq.read_metadata(file).num_rows > 0


def _current_in_delta_logs(folder: pathlib.Path, parts: list[pathlib.Path]) -> list[pathlib.Path]:
    """Delta Lake keeps the parts that it has replaced, and only its log tells them apart."""
    places = {above for part in parts for above in part.resolve().parents}
    tables = {place for place in places if (place / "_delta_log").is_dir()}
    current = set()
    for table in tables:
        commits = sorted((table / "_delta_log").glob("[0-9]" * 20 + ".json"))
        fix = "export the table as plain Parquet"
        with refusing(
            (*_ERRORS, KeyError, TypeError),
            f"The Delta Lake log of {folder} cannot be followed",
            fix,
        ):
            if [int(commit.stem) for commit in commits] != list(range(len(commits) or 1)):
                raise ValueError("its first versions are gone")
            for line in (line for c in commits for line in c.read_bytes().splitlines() if line):
                for action, entry in dict(json.loads(line)).items():
                    if action in ("add", "remove"):
                        if entry.get("deletionVector"):
                            raise ValueError("it deletes single rows")
                        part = (table / urllib.parse.unquote(entry["path"])).resolve()
                        current.add(part) if action == "add" else current.discard(part)
    return [p for p in parts if p.resolve() in current or tables.isdisjoint(p.resolve().parents)]


def _in_one_zone(tables: list[pa.Table]) -> list[pa.Table]:
    """The parts with their times in the zone of the first. The instants stay the same."""

    def field_like_first(field: pa.Field) -> pa.Field:
        zones = [getattr(f.type, "tz", None) for f in (field, tables[0].field(field.name))]
        return field.with_type(pa.timestamp(field.type.unit, zones[1])) if all(zones) else field

    return [t.cast(pa.schema(map(field_like_first, t.schema), t.schema.metadata)) for t in tables]


def _partition(part: pathlib.Path, folder: pathlib.Path) -> dict[str, str | None]:
    """The columns that Spark and others move into the names of folders, as in year=2024/."""
    pairs = (name.split("=", 1) for name in part.relative_to(folder).parent.parts if "=" in name)
    unquote = urllib.parse.unquote
    return {unquote(name): None if v == _NULL_PARTITION else unquote(v) for name, v in pairs}


def _read_part(
    path: pathlib.Path, only: Collection[str] | None, partition: dict[str, str | None], size: int
) -> tuple[pa.Table, int]:
    """The part, and `size` with the bytes that it takes when it is unpacked."""

    def is_wanted(name: str) -> bool:
        return only is None or column_key(name) in only

    with _refusing(path), files.open_unzipped(path) as source:
        schema = pq.read_schema(source)
        names = list(filter(is_wanted, schema.names))
        # As codes, a text that repeats takes its memory once, so its full size can be checked.
        coded = [f.name for f in schema if f.name in names and not _is_nested(f.type)]
        file = pq.ParquetFile(source, read_dictionary=coded, page_checksum_verification=True)
        metadata = file.metadata
        limits.check_table_size(metadata.num_rows, len(names), path)
        if only is None:
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            limits.check_array_bytes(sum(group.total_byte_size for group in groups), path)
        table = file.read(None if only is None else names, use_threads=False)
        table.validate(full=True)
        limits.check_array_bytes(size := size + sum(map(_unpacked_bytes, table.columns)), path)
        for index, field in enumerate(table.schema):
            if (
                only is None
                and pa.types.is_dictionary(field.type)
                and not pa.types.is_dictionary(schema[index].type)
            ):
                # Codes would count as declared categories.
                table = table.set_column(
                    index, schema[index], table[index].cast(schema[index].type)
                )
        for name in (c.path for c in file.schema if c.physical_type == "INT96" and c.path in names):
            # Spark's times wrap around outside 1677 to 2262, unless they are read more coarsely.
            coarse = pq.ParquetFile(source, coerce_int96_timestamp_unit="us").read([name])[0]
            if not table[name].cast(coarse.type, safe=False).equals(coarse):
                table = table.set_column(table.column_names.index(name), name, coarse)
    for name, value in partition.items():
        if is_wanted(name) and name not in names:
            table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
    return table, size


def _is_nested(kind: pa.DataType) -> bool:
    return pa.types.is_nested(getattr(kind, "storage_type", kind))


def _unpacked_bytes(column: pa.ChunkedArray) -> int:
    if not pa.types.is_dictionary(column.type) or pa.types.is_primitive(column.type.value_type):
        return column.nbytes
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    return sum(pc.sum(each).as_py() or 0 for each in lengths)
