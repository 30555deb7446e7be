"""Finding the reader for a name, a folder or a file, and a run's options for a later file."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Mapping
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.data import doubts, frames, roles
from rpb_jax.data.dataset import Dataset, Inputs, as_inputs, from_parts, unambiguous
from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions, items_of, joined
from rpb_jax.data.readers import array_files, kinds, named, pictures, table_files
from rpb_jax.data.spelling import column_key

_COMPANION_FILES = ("labels_file", "test_file", "test_labels_file")
_LAYOUT = ("delimiter", "header_row", "sheet", "encoding")


def load(source: str | os.PathLike[str] = "mnist_sample", **options: Any) -> Dataset:
    """Reads labelled examples.

    Args:
      source: "mnist_sample", "mnist", "fashion_mnist", "kmnist", "cifar10", "cifar100" or the name
        of a prepared TFDS set; a .npz or .npy file; a table (.csv, .tsv, .xlsx, .jsonl or .parquet,
        zipped or not); or a folder of Parquet parts, of IDX files, or of pictures with a subfolder
        for each class.
      **options: The fields of `ReadOptions`.
    """
    return unambiguous(read(source, **options))


def read(source: str | os.PathLike[str], **options: Any) -> Dataset:
    """`load`, which leaves its doubts to the inspection."""
    settings = ReadOptions.parse(options)
    kind = kinds.kind_of(source)
    _refuse_unusable_options(source, settings)
    if kind == "name":
        dataset = named.load_named(os.fspath(source), settings)
        return dataclasses.replace(dataset, read_options=settings.given())

    path = pathlib.Path(source).expanduser()
    if kind in kinds.TABLES:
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
    their paths. A frame is taken too, for the sake of the options.
    """
    settings = ReadOptions.parse(options)
    if frames.is_frame(source):
        return roles.inputs_of(frames.read(source, "x"), settings)
    kind = kinds.kind_of(source)
    path = pathlib.Path(source).expanduser()
    if kind in ("name", "idx"):
        dataset = named.load_named(os.fspath(source), settings) if kind == "name" else load(path)
        return dataset.x if dataset.x_test is None else dataset.x_test
    if kind == "pictures":
        return pictures.read_inputs(path)
    if kind == "npy":
        return as_inputs(array_files.read_npy(path), str(path))
    if kind == "npz":
        return as_inputs(array_files.read_npz(path, ["x"])["x"], f"{path}: x")
    raw = table_files.read(path, settings, keep_blank_rows=True)
    # Rows to predict for may repeat.
    doubts.refuse(raw.notes.doubts, settings.given() | {"copies": "independent"})
    return roles.inputs_of(raw, settings)


def _with_label_column(options: ReadOptions) -> ReadOptions:
    return dataclasses.replace(options, label_column=options.label_column or DEFAULT_LABEL_COLUMN)


def _refuse_unusable_options(source: str | os.PathLike[str], options: ReadOptions) -> None:
    """An option without effect is refused: the user would trust a test file that was never read."""
    usable, test_kind = kinds.usable_options(source), None
    if options.test_file is not None and "test_file" in usable:
        test_path = pathlib.Path(options.test_file)
        usable, test_kind = usable + kinds.usable_options(test_path), kinds.kind_of(test_path)
    for name in options.given():
        if name not in (*usable, *doubts.OPTIONS):
            raise RpbError(
                f"--{name} has no meaning for {source}: leave it out, or check --dataset."
            )
    if options.test_labels_file is not None and test_kind != "npy":
        raise RpbError("--test_labels_file belongs to a .npy file: name that in --test_file.")


def _read_examples(
    path: pathlib.Path, options: ReadOptions, labels_option: str
) -> tuple[roles.Parts, roles.Parts]:
    """A file's examples, and the test examples that it holds beside them."""
    kind = kinds.kind_of(path)
    if kind in kinds.TABLES:
        return roles.split(
            table_files.read(path, options), _with_label_column(options)
        ), roles.Parts()
    if kind == "idx":
        arrays = array_files.read_idx_folder(path)
    elif kind == "pictures":
        arrays = pictures.read_folder(path)
    elif kind == "npz":
        arrays = array_files.read_npz(path, ["x", "y"], ["x_test", "y_test"])
    else:
        x = array_files.read_npy(path)
        labels_file = getattr(options, labels_option)
        if labels_file is None:
            raise RpbError(f"{path} holds no labels: name their .npy file in --{labels_option}.")
        arrays = {"x": x, "y": array_files.read_npy(pathlib.Path(labels_file).expanduser())}
    test = roles.Parts(arrays.get("x_test"), arrays.get("y_test"))
    return roles.Parts(arrays["x"], arrays["y"]), test


def options_for(
    source: str | os.PathLike[str],
    encoder: Encoder,
    given: Mapping[str, Any] | None = None,
    *,
    same_data: bool = False,
) -> dict[str, str]:
    """The keyword arguments of `load` or `load_inputs` that read a source for an existing run.

    Args:
      source: The file, folder or name to be read.
      encoder: The run's. It remembers the options that the training data was read with, and those
        that fit the source's format are used again.
      given: The options given now, which take precedence.
      same_data: The source is the training data, so its files of labels and of test examples
        belong to it, if they are still there.
    """
    now = ReadOptions.parse(given or {}).given()
    usable = set(kinds.usable_options(source))
    remembered = {
        name: value
        for name, value in encoder.read_options.items()
        if name not in _COMPANION_FILES or (same_data and pathlib.Path(value).expanduser().exists())
    }
    if test_file := (remembered | now).get("test_file"):
        usable.update(kinds.usable_options(pathlib.Path(test_file)))
    if "test_file" in now or not test_file:
        remembered.pop("test_labels_file", None)
    options = {name: value for name, value in remembered.items() if name in usable}
    if encoder.columns is not None and kinds.kind_of(source) in kinds.TABLES:
        options = _fitted_to_table(pathlib.Path(source).expanduser(), encoder, options, now)
    return options | doubts.remembered(encoder.read_options, same_data=same_data) | now


def _fitted_to_table(
    path: pathlib.Path, encoder: Encoder, remembered: dict[str, str], now: dict[str, str]
) -> dict[str, str]:
    """The remembered options, with the first layout in which the file has the run's columns."""
    others = {name: value for name, value in remembered.items() if name not in _LAYOUT}
    encoding = {name: value for name, value in remembered.items() if name == "encoding"}
    candidates = [remembered, others | encoding, others]
    if kinds.kind_of(path) == "text":
        # Without the label column's name to go by, these two are not detected.
        candidates += [others | encoding | {"delimiter": name} for name in ("space", "tab")]
    for options in candidates:
        with contextlib.suppress(RpbError):
            names = table_files.column_names(path, ReadOptions.parse(options | now))
            keys = set(map(column_key, names))
            if keys >= set(encoder.columns or ()):
                break
    else:
        return remembered
    # A later file need not have the columns that were left out.
    ignored = items_of(options.get("ignore_columns"))
    present = [name for name in ignored if column_key(name) in keys]
    return options if present == ignored else options | {"ignore_columns": joined(present)}
