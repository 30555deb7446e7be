"""Which files of a folder are Parquet parts, and what speaks against their being one table."""

import collections
import hashlib
import pathlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rpb_jax.base.errors import RpbError
from rpb_jax.data.messages import Doubt, Notes, itemize, refuse_on
from rpb_jax.data.readers import delta_lake, kinds

# Hidden files, the folders of logs and unfinished jobs, and summaries of the parts.
_NO_PART = re.compile(r"(^|/)(\.|_[^/=]*/|_(common_)?metadata$)")
_OTHER_TABLE = re.compile(r"(?i)\.(csv|tsv|jsonl|xlsx|orc|avro|arrow|feather)(\.\w+)?$")
# The user may have named a partition, or Iceberg's folder of data, so the marks of an Iceberg or
# Hudi table are looked for this many folders higher too.
_LEVELS_ABOVE = 3


class ParquetParts(NamedTuple):
    """The files that make up a folder's table.

    Attributes:
      plain: Those that belong to no Delta Lake table.
      lakes: The Delta Lake tables that have the others.
      in_order: All, by their paths. Fingerprints rest on this order.
    """

    plain: list[pathlib.Path]
    lakes: list[delta_lake.Lake]
    in_order: list[pathlib.Path]


def find_parquet_parts(folder: pathlib.Path, notes: Notes) -> ParquetParts:
    """Finds the current parts. What speaks against their being one table is refused, or noted."""
    roots = delta_lake.find_lake_roots(folder)
    lakes = [delta_lake.open_lake(root, folder) for root in roots]
    plain = _find_plain_parts(folder, roots, notes)
    parts = list(plain)
    for lake in lakes:
        parts += lake.parts
    # A shallow clone has parts outside its folder. They come last.
    parts.sort(key=lambda part: (not part.is_relative_to(folder), part))
    _check_one_split(folder, parts, notes)
    _note_twin_parts(parts, notes)
    return ParquetParts(plain, lakes, parts)


def _find_plain_parts(
    folder: pathlib.Path, lake_roots: Sequence[pathlib.Path], notes: Notes
) -> list[pathlib.Path]:
    """Finds the Parquet files that lie in no Delta Lake table.

    `notes` gets a reason to refuse the folder if other tables lie beside them, or if they belong to
    an Iceberg or Hudi table.
    """
    is_partition_of_lake = any(root in folder.resolve().parents for root in lake_roots)
    if is_partition_of_lake:
        return []

    def is_outside_lakes(path: pathlib.Path) -> bool:
        return not any(path.is_relative_to(root) for root in lake_roots)

    parts = sorted(filter(is_outside_lakes, kinds.find_parquet_files(folder)))
    others = set(filter(is_outside_lakes, folder.rglob("*"))) - set(parts)
    names = [path.relative_to(folder).as_posix() for path in others]
    strays = sorted(name for name in names if _may_hold_rows(folder, name))
    if _is_iceberg_or_hudi(folder, parts):
        cause = (
            f"{folder} is an Iceberg or Hudi table, whose outdated parts cannot be told from the "
            "current ones: export the table as plain Parquet"
        )
        notes.doubts.append(Doubt(cause))
    elif strays:
        cause = (
            f"{folder} has {itemize(strays, most=3)} beside its Parquet parts: save that as a "
            "part if its rows belong to the table, and move it elsewhere if not"
        )
        notes.doubts.append(Doubt(cause))
    return parts


def _check_one_split(folder: pathlib.Path, parts: Sequence[pathlib.Path], notes: Notes) -> None:
    """Refuses parts whose paths name both training and held-out data.

    If they name both test and validation data, `notes` gets that as a reason to refuse.
    """
    splits: set[str | None] = set()
    for part in parts:
        if part.is_relative_to(folder):
            splits.update(kinds.detect_split(name) for name in part.relative_to(folder).parts)
    if "train" in splits and splits & {"test", "validation"}:
        raise RpbError(
            f"{folder} holds both training and test examples: name the former in --dataset and the "
            "latter in --test_file."
        )
    if splits >= {"test", "validation"}:
        cause = f"{folder} holds both test and validation examples: name the folder of one kind"
        notes.doubts.append(Doubt(cause))


def _note_twin_parts(parts: Sequence[pathlib.Path], notes: Notes) -> None:
    """Notes a reason to refuse if two parts in one folder have the same bytes, and hold rows."""
    places = {part: (part.parent, part.stat().st_size) for part in parts}
    n_alike = collections.Counter(places.values())
    # Only parts that share their folder and size with another are read.
    suspects = [part for part, place in places.items() if n_alike[place] > 1]
    first_by_content: dict[tuple[pathlib.Path, bytes], pathlib.Path] = {}
    for part in suspects:
        with part.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        first = first_by_content.setdefault((part.parent, digest), part)
        if first != part and _holds_rows(part):
            fix = "delete one if the table was written twice, or else pass --copies=independent"
            notes.doubts.append(
                Doubt(f"{first} and {part} are the same: {fix}", declaration="copies")
            )
            return


def _holds_rows(part: pathlib.Path) -> bool:
    problem = f"{part} is no complete Parquet file"
    with refuse_on((pa.ArrowException, OSError), problem, "copy or save it again"):
        return pq.read_metadata(part).num_rows > 0


def _is_iceberg_or_hudi(folder: pathlib.Path, parts: Sequence[pathlib.Path]) -> bool:
    """Whether a folder around the parts, not far above `folder`, has such a table's metadata."""
    around_parts: set[pathlib.Path] = set()
    for part in parts:
        around_parts.update(part.resolve().parents)
    far_above = set(folder.resolve().parents[_LEVELS_ABOVE:])
    for place in around_parts - far_above:
        if (place / ".hoodie").is_dir() or any(place.glob("metadata/*.metadata.json")):
            return True
    return False


def _may_hold_rows(folder: pathlib.Path, name: str) -> bool:
    """Whether a file that is not taken as a part is a table all the same, and no by-product."""
    path = folder / name
    is_table = bool(_OTHER_TABLE.search(name)) or kinds.is_parquet(path)
    return is_table and path.is_file() and not _NO_PART.search(name)
