"""Finding the reader for a name, a folder or a file."""

import dataclasses
import os
import pathlib
from typing import Any

from rpb_jax.data import roles
from rpb_jax.data.dataset import Dataset, Inputs, as_inputs, from_parts
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions
from rpb_jax.data.readers import formats, idx, named, numpy_files, pictures, table_files
from rpb_jax.errors import RpbError


def load(source: str | os.PathLike[str] = "mnist_sample", **options: Any) -> Dataset:
    """Reads labelled examples.

    Args:
      source: "mnist_sample", "mnist", "fashion_mnist", "kmnist", "cifar10", "cifar100" or the name
        of a prepared TFDS set; a .npz or .npy file; a table (.csv, .tsv, .xlsx, .jsonl or .parquet,
        zipped or not); or a folder of Parquet parts, of IDX files, or of pictures with a subfolder
        for each class.
      **options: The fields of `ReadOptions`.
    """
    settings = ReadOptions.parse(options)
    kind = formats.kind_of(source)
    _refuse_unusable_options(source, settings)
    if kind == "name":
        dataset = named.load_named(os.fspath(source), settings)
        return dataclasses.replace(dataset, read_options=settings.given())

    path = pathlib.Path(source).expanduser()
    if kind in formats.TABLES:
        settings = _with_label_column(settings)
    train, test = _read_examples(path, settings, "labels_file")
    if settings.test_file is not None:
        test_path = pathlib.Path(settings.test_file).expanduser()
        if test_path.samefile(path):
            raise RpbError(f"--test_file is the data set itself, {path}: give other examples.")
        test, _ = _read_examples(test_path, settings, "test_labels_file")
    return from_parts(path.absolute().name, train, test, settings, prefix=f"{path}: ")


def load_inputs(source: str | os.PathLike[str], **options: Any) -> Inputs:
    """Reads raw inputs to predict from, for `Encoder.encode_inputs` or `Encoder.examples`.

    It takes the arguments of `load`, and ignores labels and options that do not apply. Every row of
    a table is kept, even one whose cells are all empty. A named data set or a folder of IDX files
    gives its test inputs if it has any. A folder of pictures gives all of them, in the order of
    their paths.
    """
    settings = ReadOptions.parse(options)
    kind = formats.kind_of(source)
    path = pathlib.Path(source).expanduser()
    if kind in ("name", "idx"):
        dataset = named.load_named(os.fspath(source), settings) if kind == "name" else load(path)
        return dataset.x if dataset.x_test is None else dataset.x_test
    if kind == "pictures":
        return pictures.read_inputs(path)
    if kind == "npy":
        return as_inputs(numpy_files.read_npy(path), str(path))
    if kind == "npz":
        return as_inputs(numpy_files.read_npz(path, ["x"])["x"], f"{path}: x")
    return roles.inputs_of(table_files.read(path, settings, keep_blank_rows=True), settings)


def _with_label_column(options: ReadOptions) -> ReadOptions:
    return dataclasses.replace(options, label_column=options.label_column or DEFAULT_LABEL_COLUMN)


def _refuse_unusable_options(source: str | os.PathLike[str], options: ReadOptions) -> None:
    """An option without effect is refused: the user would trust a test file that was never read."""
    usable, test_kind = formats.usable_options(source), None
    if options.test_file is not None and "test_file" in usable:
        test_path = pathlib.Path(options.test_file)
        usable, test_kind = usable + formats.usable_options(test_path), formats.kind_of(test_path)
    for name in options.given():
        if name not in usable:
            raise RpbError(
                f"--{name} has no meaning for {source}: leave it out, or check --dataset."
            )
    if options.test_labels_file is not None and test_kind != "npy":
        raise RpbError("--test_labels_file belongs to a .npy file: name that in --test_file.")


def _read_examples(
    path: pathlib.Path, options: ReadOptions, labels_option: str
) -> tuple[roles.Parts, roles.Parts]:
    """A file's examples, and the test examples that it holds beside them."""
    kind = formats.kind_of(path)
    if kind in formats.TABLES:
        return roles.split(
            table_files.read(path, options), _with_label_column(options)
        ), roles.Parts()
    if kind == "idx":
        arrays = idx.read_folder(path)
    elif kind == "pictures":
        arrays = pictures.read_folder(path)
    elif kind == "npz":
        arrays = numpy_files.read_npz(path, ["x", "y"], ["x_test", "y_test"])
    else:
        x = numpy_files.read_npy(path)
        labels_file = getattr(options, labels_option)
        if labels_file is None:
            raise RpbError(f"{path} holds no labels: name their .npy file in --{labels_option}.")
        arrays = {"x": x, "y": numpy_files.read_npy(pathlib.Path(labels_file).expanduser())}
    test = roles.Parts(arrays.get("x_test"), arrays.get("y_test"))
    return roles.Parts(arrays["x"], arrays["y"]), test
