"""Finding the reader for a name, a folder or a file."""

import dataclasses
import os
import pathlib
from typing import Any

import numpy as np

from rpb_jax.data.dataset import Dataset, Inputs, as_inputs, checked_dataset
from rpb_jax.data.messages import refusing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import idx, named, numpy_files
from rpb_jax.data.table import Table
from rpb_jax.errors import RpbError

_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data")
_FORMATS = {".npy": "npy", ".npz": "npz", ".parquet": "parquet", ".pq": "parquet"}
_CELL_OPTIONS = ("label_column", "ignore_columns", "categorical_columns", "missing", "decimal")
# An option that has no effect is refused: the user would trust a test file that was never read.
_OPTIONS = {
    "idx": (),
    "npy": ("labels_file", "test_file", "test_labels_file"),
    "npz": ("test_file",),
    "parquet": ("test_file", *_CELL_OPTIONS),
    "text": ("test_file", *_CELL_OPTIONS, "delimiter", "encoding", "header_row"),
}


def load(source: str | os.PathLike[str] = "mnist_sample", **options: Any) -> Dataset:
    """Reads labelled examples.

    Args:
      source: "mnist_sample", "mnist", "fashion_mnist", the name of a prepared TFDS set, a folder
        of IDX files, or a .npz, .npy, .csv, .tsv or .parquet file.
      **options: The fields of `ReadOptions`.
    """
    settings = _read_options(options)
    kind = _kind(source)
    test_kind = None if settings.test_file is None else _kind(pathlib.Path(settings.test_file))
    usable = named.usable_options(os.fspath(source)) if kind == "name" else _OPTIONS[kind]
    if test_kind is not None and "test_file" in usable:
        usable += _OPTIONS[test_kind]
    for name, value in dataclasses.asdict(settings).items():
        if value is not None and name not in usable:
            raise RpbError(
                f"--{name} has no meaning for {source}: leave it out, or check --dataset."
            )
    if settings.test_labels_file is not None and test_kind != "npy":
        raise RpbError("--test_labels_file belongs to a .npy file: name that in --test_file.")
    if kind == "name":
        return named.load_named(os.fspath(source), settings)

    path = pathlib.Path(source).expanduser()
    arrays = _read_examples(path, kind, settings, "labels_file")
    if settings.test_file is not None and test_kind is not None:
        test_path = pathlib.Path(settings.test_file).expanduser()
        if test_path.samefile(path):
            raise RpbError(f"--test_file is the data set itself, {path}: give other examples.")
        test = _read_examples(test_path, test_kind, settings, "test_labels_file")
        arrays |= {"x_test": test["x"], "y_test": test["y"]}
    return checked_dataset(path.absolute().name, **arrays, prefix=f"{path}: ")


def load_inputs(source: str | os.PathLike[str], **options: Any) -> Inputs:
    """Reads raw inputs to predict from, for `Encoder.encode_inputs` or `Encoder.examples`.

    It takes the arguments of `load`, and ignores labels and options that do not apply. A named
    data set or a folder of IDX files gives its test inputs if it has any.
    """
    settings = _read_options(options)
    kind = _kind(source)
    path = pathlib.Path(source).expanduser()
    if kind in ("name", "idx"):
        dataset = named.load_named(os.fspath(source), settings) if kind == "name" else load(path)
        return dataset.x if dataset.x_test is None else dataset.x_test
    if kind == "npy":
        return as_inputs(numpy_files.read_npy(path), str(path))
    if kind == "npz":
        return as_inputs(numpy_files.read_npz(path, ["x"])["x"], f"{path}: x")
    return _read_table(path, kind, settings, labelled=False)[0]


def _read_options(options: dict[str, Any]) -> ReadOptions:
    names = [field.name for field in dataclasses.fields(ReadOptions)]
    if unknown := sorted(options.keys() - set(names)):
        raise RpbError(f"There is no option {unknown[0]!r}: choose from {', '.join(names)}.")

    def as_text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return ",".join('"' + str(item).replace('"', '""') + '"' for item in value)
        return str(value)

    return ReadOptions(**{name: as_text(v) for name, v in options.items() if v is not None})


def _kind(source: str | os.PathLike[str]) -> str:
    if not isinstance(source, str | os.PathLike):
        raise RpbError(f"A source is a name or a path, not {type(source)}: use from_arrays.")
    if source in named.BUILT_IN:
        return "name"
    with refusing((OSError, RuntimeError), f"{source} cannot be read", "check the path"):
        path = pathlib.Path(source).expanduser()
        suffix = pathlib.Path(path.name.lower().removesuffix(".gz")).suffix
        kind = "text" if suffix in _TEXT_SUFFIXES else _FORMATS.get(path.suffix.lower())
        if path.is_dir():
            return "idx"
        if not path.exists() and kind is None and isinstance(source, str):
            return "name"
        if not path.is_file():
            raise RpbError(f"There is no file {path}: check the path.")
        if path.stat().st_size == 0:
            raise RpbError(f"{path} is empty: copy or save it again.")
    if kind is None:
        raise RpbError(
            f"{path} is of a type that is not read: save it as .csv, .tsv, .parquet, .npz or .npy, "
            "or give a folder of IDX files."
        )
    return kind


def _read_examples(
    path: pathlib.Path, kind: str, options: ReadOptions, labels_option: str
) -> dict[str, Any]:
    if kind == "idx":
        return idx.read_folder(path)
    if kind == "npz":
        return numpy_files.read_npz(path, ["x", "y"], ["x_test", "y_test"])
    if kind == "npy":
        x = numpy_files.read_npy(path)
        labels_file = getattr(options, labels_option)
        if labels_file is None:
            raise RpbError(f"{path} holds no labels: name their .npy file in --{labels_option}.")
        return {"x": x, "y": numpy_files.read_npy(pathlib.Path(labels_file).expanduser())}
    table, y = _read_table(path, kind, options, labelled=True)
    return {"x": table, "y": y}


def _read_table(
    path: pathlib.Path, kind: str, options: ReadOptions, *, labelled: bool
) -> tuple[Table, np.ndarray | None]:
    # Imported here, as pyarrow is slow to import and arrays do not need it.
    from rpb_jax.data.readers import arrow_tables, delimited, parquet

    raw = parquet.read(path) if kind == "parquet" else delimited.read(path, options)
    return arrow_tables.interpret(raw, options, labelled=labelled)
