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
from rpb_jax.data.cells import cast_views
from rpb_jax.data.messages import refuse_on
from rpb_jax.data.readers import kinds
from rpb_jax.data.table import KeptColumns

if TYPE_CHECKING:
    import deltalake

# A query then reads one part after the other, in the order of the table's add actions. Parts
# with deleted rows are read beside the others all the same, in an order that changes each time.
_ONE_PART_AT_A_TIME = {"datafusion.execution.target_partitions": "1"}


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


def find_lake_roots(folder: pathlib.Path) -> list[pathlib.Path]:
    """Finds the table that a folder is, or is a partition of; or else the tables within it."""
    for place in (folder, *folder.resolve().parents):
        if (place / kinds.DELTA_LOG).is_dir():
            return [place]
    roots = [log.parent for log in folder.rglob(kinds.DELTA_LOG)]
    return sorted(root for root in roots if not kinds.is_hidden(root.relative_to(folder)))


def open_lake(root: pathlib.Path, folder: pathlib.Path) -> Lake:
    """Reads the log of the table at `root`, which `find_lake_roots(folder)` has found.

    The paths of the parts start as the user wrote `folder`, so that they sort with its other files.
    """
    with refuse_on((ImportError,), f"{root} is a Delta Lake table", "install the extra `delta`"):
        import deltalake

    with _refuse_damaged_lake(root):
        log = deltalake.DeltaTable(root.resolve())
        counts = _count_rows_by_part(log, root.resolve())
        deleted = _count_deleted_rows(log, root.resolve())
    is_partition = root in folder.resolve().parents
    if deleted and is_partition:
        raise RpbError(
            f"The Delta Lake table {root} has deleted rows, and can only be read whole: name its "
            "own folder, not that of a partition."
        )
    if deleted:
        counts = {path: counts[path] - deleted.get(path, 0) for path in sorted(counts)}

    wanted = folder if is_partition else root
    absolute = wanted.resolve()
    sizes = {}
    parts_inside = []
    for path, n_rows in counts.items():
        if path.is_relative_to(absolute):
            path = wanted / path.relative_to(absolute)
            parts_inside.append(path)
        sizes[path] = n_rows
    if not is_partition:
        return Lake(root, log, sizes, list(sizes), frozenset(), has_deleted_rows=bool(deleted))

    folder_names = absolute.relative_to(root).parts  # Such as year=2024.
    fixed_columns = frozenset(urllib.parse.unquote(name.split("=")[0]) for name in folder_names)
    return Lake(root, log, sizes, parts_inside, fixed_columns, has_deleted_rows=False)


def read_lake_parts(lake: Lake, is_kept: KeptColumns) -> dict[pathlib.Path, pa.Table]:
    """Reads the rows of each of `lake.parts` that has any. A column not kept holds only nulls."""
    n_rows = sum(lake.sizes[part] for part in lake.parts)
    names = _list_lake_columns(lake)
    kept = [name for name in names if is_kept(name, n_rows * len(names))]
    limits.check_table_size(n_rows, len(kept), lake.root)
    queried = kept if kept else names[:1]  # A query needs some column.

    blocks_by_part = collections.defaultdict(list)
    n_bytes = 0
    for part, block in read_lake_blocks(lake, queried):
        columns = {name: block[name] if name in kept else pa.nulls(len(block)) for name in names}
        blocks_by_part[part].append(pa.table(columns))
        n_bytes += block.nbytes
        limits.check_bytes(n_bytes, lake.root)
    if not blocks_by_part:
        return {}
    with _refuse_damaged_lake(lake.root):
        # A part's metadata tells of a saved frame's index and categories.
        metadata = pq.read_schema(min(blocks_by_part)).metadata
    return {
        part: pa.concat_tables(blocks).replace_schema_metadata(metadata)
        for part, blocks in blocks_by_part.items()
    }


def read_lake_blocks(
    lake: Lake, names: Sequence[str] = ()
) -> Iterator[tuple[pathlib.Path, pa.Table]]:
    """Yields the rows of `lake.parts` in blocks, each with its part, in these columns or in all.

    A query gives the whole table's rows without their parts, so they are dealt out by `lake.sizes`.
    The blocks of one part come in order, but the parts need not come in the order of their paths.
    """
    wanted = set(lake.parts)
    # The parts that still lack rows, and how many.
    unfilled = collections.deque((part, size) for part, size in lake.sizes.items() if size)
    with _refuse_damaged_lake(lake.root):
        for block in _query_lake(lake, names or _list_lake_columns(lake)):
            while len(block):
                part, n_lacking = unfilled.popleft()
                n_taken = min(n_lacking, len(block))
                if n_taken < n_lacking:
                    unfilled.appendleft((part, n_lacking - n_taken))
                if part in wanted:
                    yield part, block.slice(0, n_taken)
                block = block.slice(n_taken)
        if unfilled:
            raise ValueError("it gives fewer rows than its parts have")


def _list_lake_columns(lake: Lake) -> list[str]:
    """Lists the table's columns, without those by which the user has picked a partition."""
    names = [field.name for field in lake.log.schema().fields]
    return [name for name in names if name not in lake.fixed_columns]


def _count_rows_by_part(log: "deltalake.DeltaTable", root: pathlib.Path) -> dict[pathlib.Path, int]:
    """Counts the rows of each current part, the deleted ones too, in the order of the log."""
    counts = {}
    # `file_uris` would look for an absolute path within the table's folder.
    for uri in log.get_add_actions().column("path").to_pylist():
        path = _resolve_part_uri(uri, root)
        with open(path, "rb") as file:
            counts[path] = pq.read_metadata(file).num_rows
    return counts


def _count_deleted_rows(log: "deltalake.DeltaTable", root: pathlib.Path) -> dict[pathlib.Path, int]:
    """Counts, for each part that has a deletion vector, the rows that it marks."""
    vectors = pa.table(log.deletion_vectors().read_all())
    counts = {}
    for uri, are_kept in zip(vectors["filepath"], vectors["selection_vector"], strict=True):
        counts[_resolve_part_uri(uri.as_py(), root)] = are_kept.values.false_count
    return counts


def _resolve_part_uri(uri: str, root: pathlib.Path) -> pathlib.Path:
    """Turns a part's address in the log, which may be relative to `root`, into a local path."""
    address = urllib.parse.urlsplit(urllib.parse.urljoin(f"{root.as_uri()}/", uri))
    if address.scheme != "file":
        raise ValueError("it has parts that are not on this machine")
    return pathlib.Path(urllib.request.url2pathname(address.path))


def _query_lake(lake: Lake, names: Sequence[str]) -> Iterator[pa.Table]:
    """Yields these columns of the whole table in blocks, in the same order every time."""
    import deltalake

    partition_columns = lake.log.metadata().partition_columns
    statement = f"select {_quote_for_sql(names)} from lake"
    if lake.has_deleted_rows:
        statement += f" order by {_quote_for_sql(_list_lake_columns(lake))}"
    query = deltalake.QueryBuilder(_ONE_PART_AT_A_TIME).register("lake", lake.log)
    for batch in pa.RecordBatchReader.from_stream(query.execute(statement)):
        columns = {}
        for name, column in zip(names, batch.columns, strict=True):
            plain = cast_views(column)
            columns[name] = _format_partition_values(plain) if name in partition_columns else plain
        yield pa.table(columns)


def _quote_for_sql(names: Sequence[str]) -> str:
    """Writes columns' names as a comma-separated list of SQL's quoted identifiers."""
    return ", ".join('"' + name.replace('"', '""') + '"' for name in names)


def _format_partition_values(column: pa.Array) -> pa.Array:
    """Casts a partition column to texts without a time zone, as folders' names would give them."""
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp(column.type.unit))
    return column.cast(pa.large_string())


def _refuse_damaged_lake(root: pathlib.Path) -> contextlib.AbstractContextManager[None]:
    """Makes a context that refuses the table on any error: deltalake's share no class."""
    problem = f"The Delta Lake log of {root} cannot be followed"
    return refuse_on((Exception,), problem, "copy the whole table again, or export it as Parquet")
