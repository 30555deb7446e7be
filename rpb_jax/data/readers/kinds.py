"""Telling what kind of source a name or path is, and which read options apply to it."""

import os
import pathlib
import re
import zipfile

from rpb_jax.base.errors import RpbError
from rpb_jax.data import pictures
from rpb_jax.data.messages import listing, quote, refusing
from rpb_jax.data.options import CELL_OPTIONS
from rpb_jax.data.readers import array_files, files, named

_TABLE_SUFFIXES = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".data"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
}
_ARRAY_SUFFIXES = {".npy": "npy", ".npz": "npz"}
_OPTIONS = {
    "idx": (),
    "pictures": ("test_file", "image_size"),
    "npy": ("labels_file", "test_file", "test_labels_file"),
    "npz": ("test_file",),
    "parquet": ("test_file", *CELL_OPTIONS),
    "json": ("test_file", *CELL_OPTIONS, "encoding"),
    "workbook": ("test_file", *CELL_OPTIONS, "header_row", "sheet"),
    "text": ("test_file", *CELL_OPTIONS, "delimiter", "quotes", "encoding", "header_row"),
}
_READABLE = "save it as .csv, .tsv, .xlsx, .jsonl, .parquet, .npz or .npy"

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
}

TABLES = frozenset(_TABLE_SUFFIXES.values())


def usable_options(source: str | os.PathLike[str]) -> tuple[str, ...]:
    kind = kind_of(source)
    return named.usable_options(os.fspath(source)) if kind == "name" else _OPTIONS[kind]


def kind_of(source: str | os.PathLike[str]) -> str:
    """One of `TABLES`, or "npy", "npz", "idx", "pictures", or "name" for a named data set."""
    if not isinstance(source, str | os.PathLike):
        raise RpbError(f"A source is a name or a path, not {type(source)}: use from_arrays.")
    if source in named.BUILT_IN:
        return "name"
    errors = (OSError, RuntimeError, ValueError, zipfile.BadZipFile)
    with refusing(errors, f"{source} cannot be read", "check the path, or copy it again"):
        path = pathlib.Path(source).expanduser()
        if path.is_dir():
            return _folder_kind(path)
        is_archive = path.suffix.lower() == ".zip"
        kind = _table_kind(path.name) or _ARRAY_SUFFIXES.get(path.suffix.lower())
        if path.suffix.lower() in pictures.SUFFIXES:
            kind = "pictures"
        if not (path.exists() or kind or is_archive) and isinstance(source, str):
            return "name"
        if not path.is_file():
            raise RpbError(f"There is no file {path}: check the path.")
        if path.stat().st_size == 0:
            raise RpbError(f"{path} is empty: copy or save it again.")
        if is_archive:
            with zipfile.ZipFile(path) as archive:
                member = files.only_member(archive)
            if (kind := _table_kind(member)) is None:
                raise RpbError(f"{path} holds {quote(member)}, which is no table: unpack it.")
    if kind is None:
        raise RpbError(f"{path} is of a type that is not read: {_READABLE}.")
    return kind


def _table_kind(name: str) -> str | None:
    path = pathlib.PurePath(name.lower())
    if path.suffix in files.COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return _TABLE_SUFFIXES.get(path.suffix)


def _folder_kind(folder: pathlib.Path) -> str:
    if array_files.find_idx_files(folder):
        return "idx"
    if parquet_parts(folder):
        return "parquet"
    below = os.walk(folder, followlinks=True)
    if any(name.lower().endswith(pictures.SUFFIXES) for _, _, names in below for name in names):
        return "pictures"
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    if not names:
        raise RpbError(f"The folder {folder} is empty: check --dataset.")
    raise RpbError(
        f"The folder {folder} holds {listing(names, 4)}, and no pictures, Parquet parts or IDX "
        "files under MNIST's names: name one file in --dataset."
    )


def split_of(name: str) -> str | None:
    """ "train", "test" or "validation", if a word in the name of a file or folder says so."""
    words = (word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return next(filter(None, (_SPLITS.get(re.sub("(set|data)$", "", w)) for w in words)), None)


def parquet_parts(folder: pathlib.Path) -> list[pathlib.Path]:
    """The Parquet files below a folder, without the hidden ones and those of unfinished jobs."""
    return sorted(
        path
        for path in folder.rglob("*")
        if not any(name.startswith((".", "_")) for name in path.relative_to(folder).parts)
        and is_parquet(path)
    )


def is_parquet(path: pathlib.Path) -> bool:
    """By its name or, since Hive and others name their parts as they like, by its first bytes."""
    if path.suffix.lower() in pictures.SUFFIXES or not path.is_file():
        return False
    with open(path, "rb") as file:
        return _table_kind(path.name) == "parquet" or file.read(4) == b"PAR1"
