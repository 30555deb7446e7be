"""Reading a name, a folder or a file: for a new run, or with what an existing one remembers."""

import dataclasses
import os
import pathlib
from collections.abc import Mapping
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data import doubts, inspection, roles
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.inputs import Inputs, as_inputs
from rpb_jax.data.messages import warn
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions, items_of, joined
from rpb_jax.data.readers import array_files, encodings, frames, kinds, named, pictures, table_files
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import NoLabelsError, RawTable

Source = str | os.PathLike[str]

_COMPANION_FILES = ("labels_file", "test_file", "test_labels_file")
_LAYOUT = ("delimiter", "header_row", "sheet")


def load(source: str | os.PathLike[str] = "mnist_sample", **options: Any) -> Dataset:
    """Reads labelled examples.

    Args:
      source: "mnist_sample", "mnist", "fashion_mnist", "kmnist", "cifar10", "cifar100" or the name
        of a prepared TFDS set; a .npz or .npy file; a table (.csv, .tsv, .xlsx, .jsonl or .parquet,
        zipped or not); or a folder of Parquet parts, of IDX files, or of pictures with a subfolder
        for each class.
      **options: The fields of `ReadOptions`.
    """
    dataset = read(source, options)
    # Only a doubt about the source is refused now, but the refusal lists the others too.
    if doubts.unsettled(dataset.doubts, dataset.read_options, has_classes=True):
        doubts.refuse(inspection.inspect(dataset).doubts, dataset.read_options, has_classes=True)
    return dataset


def read(
    source: Source,
    given: Mapping[str, Any],
    earlier: Encoder | None = None,
    same_data: bool = False,
) -> Dataset:
    """`load`, which leaves its doubts to the inspection. See `options_for` for the last two."""
    options = _with_remembered(source, given, earlier, same_data)
    _refuse_unusable_options(source, options)
    if (kind := kinds.kind_of(source)) == "name":
        return named.load_named(os.fspath(source), options)
    path = resolve_path(source)
    if kind in kinds.TABLES:
        raw = _table(path, _with_label_column(options), given, earlier)
        options, train, test = raw.options, roles.split(raw), roles.Parts()
    else:
        train, test = _examples(path, options, "labels_file")
    if options.test_file is not None:
        test_path = resolve_path(options.test_file)
        if test_path.samefile(path):
            raise RpbError(f"--test_file is the data set itself, {path}: give other examples.")
        test, _ = _examples(test_path, options, "test_labels_file")
    return Dataset.of(path.absolute().name, train, test, options, prefix=f"{path}: ")


def load_inputs(source: Source, **options: Any) -> Inputs | RawTable:
    """Reads raw inputs to predict from, for `Encoder.encode_inputs` or `Encoder.examples`.

    It takes the arguments of `load`, and ignores labels and options that do not apply. Every row of
    a table is kept, even one whose cells are all empty. A named data set or a folder of IDX files
    gives its test inputs if it has any. A folder of pictures gives all of them, in the order of
    their paths. A frame is taken too, for the sake of the options.
    """
    return read_inputs(source, options)


def read_inputs(
    source: Source, given: Mapping[str, Any], earlier: Encoder | None = None
) -> Inputs | RawTable:
    """`load_inputs`. A table is not parsed yet, since the encoder says which columns, and how."""
    if frames.is_frame(source):
        return frames.read(source, "x", ReadOptions.parse(given))
    options, kind = _with_remembered(source, given, earlier, False), kinds.kind_of(source)
    path = resolve_path(source)
    if kind in ("name", "idx"):
        dataset = named.load_named(os.fspath(source), options) if kind == "name" else load(path)
        return dataset.x if dataset.x_test is None else dataset.x_test
    if kind == "pictures":
        return pictures.read_unlabelled(path)
    if kind == "npy":
        return as_inputs(array_files.read_npy(path), str(path))
    if kind == "npz":
        return as_inputs(array_files.read_npz(path, ["x"])["x"], f"{path}: x")
    raw = _table(path, options, given, earlier, keep_blank_rows=True)
    if blank := raw.notes.blank_rows:
        warn(f"{path} has rows of empty cells ({blank:,}), and each gets an output.")
    # Rows to predict for may repeat.
    doubts.refuse(raw.notes.doubts, options.given() | {"copies": "independent"})
    return raw


def options_for(
    source: Source,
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
    options = _with_remembered(source, given or {}, encoder, same_data)
    if kinds.kind_of(source) in kinds.TABLES:
        path = resolve_path(source)
        options = _table(path, options, given or {}, encoder, keep_blank_rows=True).options
    return options.given()


def _with_remembered(
    source: Source, given: Mapping[str, Any], earlier: Encoder | None, same_data: bool
) -> ReadOptions:
    """The given options, and those of the encoder that fit the source's format."""
    now = ReadOptions.parse(given)
    if earlier is None:
        return now
    remembered = {
        name: value
        for name, value in earlier.read_options.items()
        if name not in _COMPANION_FILES or (same_data and resolve_path(value).exists())
    }
    if "encoding" in remembered and not same_data:
        remembered["encoding"] = encodings.unless_unicode(remembered["encoding"])
    usable = _usable_options(source, test_file := now.test_file or remembered.get("test_file"))
    if now.test_file or not test_file:
        remembered.pop("test_labels_file", None)
    reused = set(usable) - set(doubts.OPTIONS)
    options = {name: value for name, value in remembered.items() if name in reused}
    declared = doubts.remembered(earlier.read_options, same_data=same_data)
    return ReadOptions(**options | declared | now.given())


def _table(
    path: pathlib.Path,
    options: ReadOptions,
    given: Mapping[str, Any],
    earlier: Encoder | None,
    *,
    keep_blank_rows: bool = False,
) -> RawTable:
    """The table, under those of the remembered options with which it has the encoder's columns."""
    if not (expected := earlier and earlier.columns):
        return table_files.read(path, [options], keep_blank_rows=keep_blank_rows)
    own, plain = ReadOptions.parse(given).given(), dict[str, Any].fromkeys(_LAYOUT)
    changes, usable = [{}, plain, plain | {"encoding": None}], kinds.usable_options(path)
    # Without the label column's name to go by, these two delimiters and a sheet are not found.
    if "delimiter" in usable:
        changes += [plain | {"delimiter": name} for name in ("space", "tab")]
    if "sheet" in usable:
        changes.append(plain | {"label_column": expected[0]})
    layouts = list(dict.fromkeys(dataclasses.replace(options, **each | own) for each in changes))
    raw = table_files.read(path, layouts, expected=expected, keep_blank_rows=keep_blank_rows)
    fitted = dataclasses.replace(raw.options, label_column=options.label_column)
    # New data need not have the columns that were left out.
    ignored = items_of(options.ignore_columns)
    present = [name for name in ignored if column_key(name) in raw.by_key]
    if present != ignored and "ignore_columns" not in own:
        fitted = dataclasses.replace(fitted, ignore_columns=joined(present))
    return dataclasses.replace(raw, options=fitted)


def _with_label_column(options: ReadOptions) -> ReadOptions:
    return dataclasses.replace(options, label_column=options.label_column or DEFAULT_LABEL_COLUMN)


def _usable_options(source: Source, test_file: str | None) -> tuple[str, ...]:
    usable = kinds.usable_options(source)
    if test_file is not None and "test_file" in usable:
        usable += kinds.usable_options(resolve_path(test_file))
    return (*usable, *doubts.OPTIONS)


def _refuse_unusable_options(source: Source, options: ReadOptions) -> None:
    """An option without effect is refused: the user would trust a test file that was never read."""
    for name in sorted(options.given().keys() - _usable_options(source, options.test_file)):
        raise RpbError(f"--{name} has no meaning for {source}: leave it out, or check --dataset.")
    if options.test_labels_file and not (options.test_file or "").lower().endswith(".npy"):
        raise RpbError("--test_labels_file belongs to a .npy file: name that in --test_file.")


def _examples(
    path: pathlib.Path, options: ReadOptions, labels_option: str
) -> tuple[roles.Parts, roles.Parts]:
    """A file's examples, and the test examples that it holds beside them."""
    if (kind := kinds.kind_of(path)) in kinds.TABLES:
        raw = table_files.read(path, [_with_label_column(options)])
        return roles.split(raw), roles.Parts()
    if kind == "idx":
        arrays = array_files.read_idx_folder(path)
    elif kind == "pictures":
        arrays = pictures.read_folder(path)
    elif kind == "npz":
        arrays = array_files.read_npz(path, ["x", "y"], ["x_test", "y_test"])
    else:
        x, labels = array_files.read_npy(path), getattr(options, labels_option)
        if labels is None:
            raise NoLabelsError(
                f"{path} holds no labels: name their .npy file in --{labels_option}."
            )
        arrays = {"x": x, "y": array_files.read_npy(resolve_path(labels))}
    return roles.Parts.of(arrays)
