"""Telling what kind of source a name or path is, and which read options apply to it."""

import os
import pathlib
import re
from collections.abc import Iterator

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data import pictures
from rpb_jax.data.messages import refusing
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
_OPTIONS = {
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
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
}

DELTA_LOG = "_delta_log"
TABLES = frozenset({*_TABLE_SUFFIXES.values(), "archive"})


def usable_options(source: str | os.PathLike[str]) -> tuple[str, ...]:
    if (kind := kind_of(source)) != "name":
        return _OPTIONS[kind]
    if source == "mnist_sample":
        return ()
    return ("data_dir", "mirror") if source in named.BUILT_IN else ("data_dir",)


def kind_of(source: str | os.PathLike[str]) -> str:
    """One of `TABLES`, or "npy", "npz", "idx", "pictures", or "name" for a named data set."""
    if not isinstance(source, str | os.PathLike):
        raise RpbError(f"A source is a name or a path, not {type(source)}: use from_arrays.")
    if source in named.BUILT_IN:
        return "name"
    errors = (OSError, RuntimeError, ValueError)
    with refusing(errors, f"{source} cannot be read", "check the path, or copy it again"):
        path = resolve_path(source)
        if path.is_dir() and array_files.find_idx_files(path):
            return "idx"
        if path.is_dir():
            is_table = (path / DELTA_LOG).is_dir() or any(parquet_parts(path))
            return "parquet" if is_table else "pictures"
        suffix = path.suffix.lower()
        kind = "pictures" if suffix in pictures.SUFFIXES else _OTHER_SUFFIXES.get(suffix)
        kind = kind or table_kind(path.name)
        if isinstance(source, str) and not (kind or path.exists()):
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


def table_kind(name: str) -> str | None:
    path = pathlib.PurePath(name.lower())
    if path.suffix in files.COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return _TABLE_SUFFIXES.get(path.suffix)


def split_of(name: str) -> str | None:
    """The split that a word in the name of a file or folder stands for, if any."""
    words = (word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return next(filter(None, (_SPLITS.get(re.sub("(set|data)$", "", w)) for w in words)), None)


def parquet_parts(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """The Parquet files below a folder, without the hidden ones and those of unfinished jobs."""
    for path in folder.rglob("*"):
        if not is_hidden(path.relative_to(folder)) and is_parquet(path):
            yield path


def is_hidden(path: pathlib.Path) -> bool:
    """As for Spark: a name may start with an underscore only in a partition, such as _day=1."""
    return any(name[0] == "." or (name[0] == "_" and "=" not in name) for name in path.parts)


def is_parquet(path: pathlib.Path) -> bool:
    """By its name or, since Hive and others name their parts as they like, by its first bytes."""
    if path.suffix.lower() in pictures.SUFFIXES or not path.is_file():
        return False
    if table_kind(path.name) == "parquet":
        return True
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"
