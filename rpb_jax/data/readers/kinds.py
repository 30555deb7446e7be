"""Telling what kind of source a name or path is, and which read options apply to it."""

import os
import pathlib
import re
from collections.abc import Iterator

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data import pictures
from rpb_jax.data.messages import refuse_on
from rpb_jax.data.options import CELL_OPTIONS
from rpb_jax.data.readers import array_files, files, named

_TABLE_SUFFIXES = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".data"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
}
_OTHER_SUFFIXES = {".npy": "npy", ".npz": "npz", ".zip": "archive"}
_TEXT_OPTIONS = ("test_file", *CELL_OPTIONS, "delimiter", "quotes", "encoding", "header_row")
_OPTIONS_BY_KIND = {
    "idx": (),
    "pictures": ("test_file", "image_size"),
    "npy": ("labels_file", "test_file", "test_labels_file"),
    "npz": ("test_file",),
    "parquet": ("test_file", *CELL_OPTIONS),
    "json": ("test_file", *CELL_OPTIONS, "encoding"),
    "workbook": ("test_file", *CELL_OPTIONS, "header_row", "sheet"),
    "text": _TEXT_OPTIONS,
    "archive": (*_TEXT_OPTIONS, "sheet"),
}
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
}
# A word of a name in snake_case, camelCase or CAPITALS.
_WORD_IN_NAME = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

DELTA_LOG = "_delta_log"
# The kinds of source that are tables.
TABLE_KINDS = frozenset({*_TABLE_SUFFIXES.values(), "archive"})


def list_usable_options(source: str | os.PathLike[str]) -> tuple[str, ...]:
    """Lists the read options that have a meaning for a source, apart from the declarations."""
    kind = detect_source_kind(source)
    if kind != "name":
        return _OPTIONS_BY_KIND[kind]
    if source == "mnist_sample":
        return ()
    if source in named.BUILT_IN_DATASETS:
        return ("data_dir", "mirror")
    return ("data_dir",)


def detect_source_kind(source: str | os.PathLike[str]) -> str:
    """Tells a source's kind, or refuses a file that is absent, empty or of an unknown type.

    Returns:
      One of `TABLE_KINDS`, or "npy", "npz", "idx" or "pictures". It is "name" for a built-in data
      set, and for any other text that neither exists as a path nor has a known suffix.
    """
    if not isinstance(source, str | os.PathLike):
        raise RpbError(f"A source is a name or a path, not {type(source)}: use from_arrays.")
    if source in named.BUILT_IN_DATASETS:
        return "name"
    errors = (OSError, RuntimeError, ValueError)
    with refuse_on(errors, f"{source} cannot be read", "check the path, or copy it again"):
        path = resolve_path(source)
        if path.is_dir():
            return _detect_folder_kind(path)
        kind = _get_kind_by_suffix(path)
        if isinstance(source, str) and kind is None and not path.exists():
            return "name"
        if not path.is_file():
            raise RpbError(f"There is no file {path}: check the path.")
        if path.stat().st_size == 0:
            raise RpbError(f"{path} is empty: copy or save it again.")
    if kind is None:
        raise RpbError(
            f"{path} is of a type that is not read: save it as .csv, .tsv, .xlsx, .jsonl, "
            ".parquet, .npz or .npy."
        )
    return kind


def _detect_folder_kind(folder: pathlib.Path) -> str:
    """Returns "idx" or "parquet" for a folder that has such files, and otherwise "pictures"."""
    if array_files.find_idx_files(folder):
        return "idx"
    if (folder / DELTA_LOG).is_dir() or any(find_parquet_files(folder)):
        return "parquet"
    return "pictures"


def _get_kind_by_suffix(path: pathlib.Path) -> str | None:
    """Returns the kind of source that a file's suffix stands for, or None for an unknown one."""
    suffix = path.suffix.lower()
    if suffix in pictures.PICTURE_SUFFIXES:
        return "pictures"
    if suffix in _OTHER_SUFFIXES:
        return _OTHER_SUFFIXES[suffix]
    return get_table_kind(path.name)


def get_table_kind(file_name: str) -> str | None:
    """Returns the kind of table that a file's suffix stands for, before any .gz, .bz2 or .xz."""
    path = pathlib.PurePath(file_name.lower())
    if path.suffix in files.COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return _TABLE_SUFFIXES.get(path.suffix)


def detect_split(name: str) -> str | None:
    """Returns "train", "test" or "validation" if a word in a file's or folder's name says so."""
    for word in _WORD_IN_NAME.findall(name):
        stem = re.sub("(set|data)$", "", word.lower())
        if stem in _SPLIT_WORDS:
            return _SPLIT_WORDS[stem]
    return None


def find_parquet_files(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields the Parquet files below a folder, without hidden ones and those of unfinished jobs."""
    for path in folder.rglob("*"):
        if not is_hidden(path.relative_to(folder)) and is_parquet(path):
            yield path


def is_hidden(path: pathlib.Path) -> bool:
    """Whether Spark would pass over a relative path: some name in it starts with a point or a _.

    The folder of a partition, such as _day=1, may start with an underscore.
    """
    for name in path.parts:
        is_partition = "=" in name
        if name.startswith(".") or (name.startswith("_") and not is_partition):
            return True
    return False


def is_parquet(path: pathlib.Path) -> bool:
    """Whether a file is Parquet: by its name or, as Hive's parts have any, by its first bytes."""
    if path.suffix.lower() in pictures.PICTURE_SUFFIXES or not path.is_file():
        return False
    if get_table_kind(path.name) == "parquet":
        return True
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"
