"""Which files of a folder are Parquet parts, and what speaks against their being one table."""

import filecmp
import itertools
import pathlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rpb_jax.base.errors import RpbError
from rpb_jax.data.messages import Doubt, Notes, listing, refusing
from rpb_jax.data.readers import delta_lake, kinds

# Hidden files, the folders of logs and unfinished jobs, and summaries of the parts.
_NO_PART = re.compile(r"(^|/)(\.|_[^/=]*/|_(common_)?metadata$)")
_OTHER_TABLE = re.compile(r"(?i)\.(csv|tsv|jsonl|xlsx|orc|avro|arrow|feather)(\.\w+)?$")


class Parts(NamedTuple):
    """The parts of a folder's table.

    Attributes:
      plain: Those that belong to no Delta Lake table.
      lakes: The Delta Lake tables that have the others.
      in_order: All, by their paths. Fingerprints rest on this order.
    """

    plain: list[pathlib.Path]
    lakes: list[delta_lake.Lake]
    in_order: list[pathlib.Path]


def find_parts(folder: pathlib.Path, notes: Notes) -> Parts:
    """The current parts. What speaks against their being one table is refused, or is a doubt."""
    roots = delta_lake.roots_at(folder)
    lakes = [delta_lake.open_table(root, folder) for root in roots]
    plain = _plain_parts(folder, roots, notes)
    parts = [*plain, *(part for lake in lakes for part in lake.parts)]
    # A shallow clone has parts elsewhere.
    parts.sort(key=lambda part: (not part.is_relative_to(folder), part))
    _check_one_table(folder, parts, notes)
    return Parts(plain, lakes, parts)


def _plain_parts(
    folder: pathlib.Path, lakes: Sequence[pathlib.Path], notes: Notes
) -> list[pathlib.Path]:
    """The parts that lie in none of these Delta Lake tables. Other tables there are a doubt."""
    if any(lake in folder.resolve().parents for lake in lakes):
        return []  # The folder is a partition of one.

    def is_plain(path: pathlib.Path) -> bool:
        return not any(map(path.is_relative_to, lakes))

    parts = sorted(filter(is_plain, kinds.parquet_parts(folder)))
    others = set(filter(is_plain, folder.rglob("*"))) - set(parts)
    names = (path.relative_to(folder).as_posix() for path in others)
    strays = sorted(name for name in names if _may_be_a_part(folder, name))
    if _is_iceberg_or_hudi(folder, parts):
        cause = (
            f"{folder} is an Iceberg or Hudi table, whose outdated parts cannot be told from the "
            "current ones: export the table as plain Parquet"
        )
        notes.doubts.append(Doubt(cause))
    elif strays:
        cause = (
            f"{folder} has {listing(strays, 3)} beside its Parquet parts: save that as a part if "
            "its rows belong to the table, and move it elsewhere if not"
        )
        notes.doubts.append(Doubt(cause))
    return parts


def _check_one_table(folder: pathlib.Path, parts: Sequence[pathlib.Path], notes: Notes) -> None:
    """Refuses parts of several splits. A part that was written twice is a doubt."""
    inside = [part.relative_to(folder) for part in parts if part.is_relative_to(folder)]
    splits = {kinds.split_of(name) for part in inside for name in part.parts}
    if "train" in splits and splits & {"test", "validation"}:
        raise RpbError(
            f"{folder} holds both training and test examples: name the former in --dataset and the "
            "latter in --test_file."
        )
    if splits >= {"test", "validation"}:
        cause = f"{folder} holds both test and validation examples: name the folder of one kind"
        notes.doubts.append(Doubt(cause))
    by_size = sorted(parts, key=lambda part: (part.parent, part.stat().st_size))
    twins = next(filter(_are_twins, itertools.pairwise(by_size)), None)
    if twins is not None:
        fix = "delete one if the table was written twice, or else pass --copies=independent"
        notes.doubts.append(Doubt(f"{twins[0]} and {twins[1]} are the same: {fix}", "copies"))


def _is_iceberg_or_hudi(folder: pathlib.Path, parts: Sequence[pathlib.Path]) -> bool:
    # The user may have named a partition, or Iceberg's folder of data.
    places = {place for part in parts for place in part.resolve().parents}
    near = places - set(folder.resolve().parents[3:])
    return any((p / ".hoodie").is_dir() or any(p.glob("metadata/*.metadata.json")) for p in near)


def _may_be_a_part(folder: pathlib.Path, name: str) -> bool:
    is_table = _OTHER_TABLE.search(name) or kinds.is_parquet(folder / name)
    return bool(is_table) and (folder / name).is_file() and not _NO_PART.search(name)


def _are_twins(pair: tuple[pathlib.Path, pathlib.Path]) -> bool:
    if pair[0].parent != pair[1].parent or not filecmp.cmp(*pair, shallow=False):
        return False
    problem = f"{pair[0]} is no complete Parquet file"
    with refusing((pa.ArrowException, OSError), problem, "copy or save it again"):
        return pq.read_metadata(pair[0]).num_rows > 0
