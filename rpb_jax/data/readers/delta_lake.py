"""Delta Lake tables. deltalake reads the rows, and this tells which part each came from."""

import collections
import contextlib
import pathlib
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.cells import without_views
from rpb_jax.data.messages import refusing
from rpb_jax.data.readers import kinds
from rpb_jax.data.table import KeptColumns

if TYPE_CHECKING:
    import deltalake

# A query then reads one part after the other, in the order of the table's add actions. Parts
# with deleted rows are read beside the others all the same, in an order that changes each time.
_IN_ORDER = {"datafusion.execution.target_partitions": "1"}


class Lake(NamedTuple):
    """The current version of a table.

    Attributes:
      root: Its folder.
      log: The library's table.
      sizes: How many rows each part gives, in the order in which a query reads them.
      parts: Those that were asked for: all, unless the user named the folder of a partition.
      fixed_columns: The columns by which that partition was picked.
      has_deleted_rows: Whether it has deletion vectors. Its rows are then sorted by their cells,
        and fill the parts in the order of their paths.
    """

    root: pathlib.Path
    log: "deltalake.DeltaTable"
    sizes: dict[pathlib.Path, int]
    parts: list[pathlib.Path]
    fixed_columns: frozenset[str]
    has_deleted_rows: bool


def roots_at(folder: pathlib.Path) -> list[pathlib.Path]:
    """The table that a folder is, or is a partition of; or else the tables within it."""
    for place in (folder, *folder.resolve().parents):
        if (place / kinds.DELTA_LOG).is_dir():
            return [place]
    roots = (log.parent for log in folder.rglob(kinds.DELTA_LOG))
    return sorted(root for root in roots if not kinds.is_hidden(root.relative_to(folder)))


def open_table(root: pathlib.Path, folder: pathlib.Path) -> Lake:
    """The table at one of `roots_at(folder)`. Its parts' paths start as the folder's does."""
    with refusing((ImportError,), f"{root} is a Delta Lake table", "install the extra `delta`"):
        import deltalake

    is_partition = root in folder.resolve().parents
    named = folder if is_partition else root
    absolute = named.resolve()

    with _refusing_damage(root):
        log = deltalake.DeltaTable(root.resolve())
        counts = _count_rows(log, root.resolve())
        deleted = _count_deleted_rows(log, root.resolve())
    if deleted and is_partition:
        raise RpbError(
            f"The Delta Lake table {root} has deleted rows, and can only be read whole: name its "
            "own folder, not that of a partition."
        )
    if deleted:
        counts = {path: counts[path] - deleted.get(path, 0) for path in sorted(counts)}
    inside = {
        path: named / path.relative_to(absolute) for path in counts if path.is_relative_to(absolute)
    }
    sizes = {inside.get(path, path): size for path, size in counts.items()}
    if not is_partition:
        return Lake(root, log, sizes, list(sizes), frozenset(), has_deleted_rows=bool(deleted))
    fixed = (urllib.parse.unquote(name.split("=")[0]) for name in absolute.relative_to(root).parts)
    return Lake(root, log, sizes, list(inside.values()), frozenset(fixed), has_deleted_rows=False)


def read_parts(lake: Lake, is_kept: KeptColumns) -> dict[pathlib.Path, pa.Table]:
    """The rows of each of the table's `parts`. A column that is not kept has no values."""
    n_rows = sum(lake.sizes[part] for part in lake.parts)
    names = _column_names(lake)
    kept = [name for name in names if is_kept(name, n_rows * len(names))]
    limits.check_table_size(n_rows, len(kept), lake.root)
    by_part = collections.defaultdict(list)
    size = 0
    for part, block in blocks(lake, kept or names[:1]):
        columns = {name: block[name] if name in kept else pa.nulls(len(block)) for name in names}
        by_part[part].append(pa.table(columns))
        size += block.nbytes
        limits.check_bytes(size, lake.root)
    if not by_part:
        return {}
    with _refusing_damage(lake.root):
        # It tells of a saved frame's index and categories.
        metadata = pq.read_schema(min(by_part)).metadata
    return {
        part: pa.concat_tables(tables).replace_schema_metadata(metadata)
        for part, tables in by_part.items()
    }


def blocks(lake: Lake, names: Sequence[str] = ()) -> Iterator[tuple[pathlib.Path, pa.Table]]:
    """These columns, or all, of the table's `parts`. Only the blocks of one part come in order."""
    asked = set(lake.parts)
    waiting = collections.deque((part, size) for part, size in lake.sizes.items() if size)
    with _refusing_damage(lake.root):
        for block in _query(lake, names or _column_names(lake)):
            while len(block):
                part, size = waiting.popleft()
                if size > len(block):
                    waiting.appendleft((part, size - len(block)))
                if part in asked:
                    yield part, block.slice(0, size)
                block = block.slice(min(size, len(block)))
        if waiting:
            raise ValueError("it gives fewer rows than its parts have")


def _column_names(lake: Lake) -> list[str]:
    names = (field.name for field in lake.log.schema().fields)
    return [name for name in names if name not in lake.fixed_columns]


def _count_rows(log: "deltalake.DeltaTable", root: pathlib.Path) -> dict[pathlib.Path, int]:
    """By each part's path, its rows, the deleted ones too."""
    sizes = {}
    # `file_uris` would look for an absolute path within the table's folder.
    for uri in log.get_add_actions().column("path").to_pylist():
        path = _path_of(uri, root)
        with open(path, "rb") as file:
            sizes[path] = pq.read_metadata(file).num_rows
    return sizes


def _count_deleted_rows(log: "deltalake.DeltaTable", root: pathlib.Path) -> dict[pathlib.Path, int]:
    """By the path of each part that has a deletion vector, the rows that it marks."""
    vectors = pa.table(log.deletion_vectors().read_all())
    return {
        _path_of(uri.as_py(), root): are_kept.values.false_count
        for uri, are_kept in zip(vectors["filepath"], vectors["selection_vector"], strict=True)
    }


def _path_of(uri: str, root: pathlib.Path) -> pathlib.Path:
    address = urllib.parse.urlsplit(urllib.parse.urljoin(f"{root.as_uri()}/", uri))
    if address.scheme != "file":
        raise ValueError("it has parts that are not on this machine")
    return pathlib.Path(urllib.request.url2pathname(address.path))


def _query(lake: Lake, names: Sequence[str]) -> Iterator[pa.Table]:
    import deltalake

    partitions = lake.log.metadata().partition_columns
    statement = f"select {_list_for_sql(names)} from lake"
    if lake.has_deleted_rows:
        statement += f" order by {_list_for_sql(_column_names(lake))}"
    query = deltalake.QueryBuilder(_IN_ORDER).register("lake", lake.log)
    for batch in pa.RecordBatchReader.from_stream(query.execute(statement)):
        columns = {}
        for name, column in zip(names, batch.columns, strict=True):
            plain = without_views(column)
            columns[name] = _as_folder_name(plain) if name in partitions else plain
        yield pa.table(columns)


def _list_for_sql(names: Sequence[str]) -> str:
    return ", ".join('"' + name.replace('"', '""') + '"' for name in names)


def _as_folder_name(column: pa.Array) -> pa.Array:
    """A partition's values are texts, as those of a folder of plain Parquet parts are."""
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp(column.type.unit))
    return column.cast(pa.large_string())


def _refusing_damage(root: pathlib.Path) -> contextlib.AbstractContextManager[None]:
    # The library's errors share no class of their own.
    problem = f"The Delta Lake log of {root} cannot be followed"
    return refusing((Exception,), problem, "copy the whole table again, or export it as Parquet")
