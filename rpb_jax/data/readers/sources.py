"""Reading a name, a folder or a file: for a new run, or with what an existing one remembers."""

import dataclasses
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data import doubts, inspection, roles
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.inputs import Inputs, as_inputs
from rpb_jax.data.messages import warn
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions, join_items, split_items
from rpb_jax.data.read_keywords import ReadKeywords
from rpb_jax.data.readers import array_files, encodings, frames, kinds, named, pictures, table_files
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import NoLabelsError, RawTable

NameOrPath = str | os.PathLike[str]

# The options that name other files, which belong to the training data alone.
_COMPANION_FILES = ("labels_file", "test_file", "test_labels_file")


def load(source: NameOrPath = "mnist_sample", **options: Unpack[ReadKeywords]) -> Dataset:
    """Reads labelled examples, in the source's order. Nothing is fitted or shuffled yet.

    The source is one of these:

    - "mnist_sample": 10,000 training and 2,000 test digits, which come with the package.
    - "mnist", "fashion_mnist", "kmnist", "cifar10" or "cifar100". They are looked for in `data_dir`
      (by default $TFDS_DATA_DIR or ~/tensorflow_datasets), as the original files or as torchvision
      or TFDS keeps them, and are otherwise downloaded into its folder rpb_jax.
    - Any other `name[/config][:version]` that TFDS has prepared there. It needs a train split,
      inputs of one shape and a class label.
    - A .npz file with the arrays x and y, and optionally x_test and y_test.
    - A .npy file of inputs, which is memory-mapped, with `labels_file`.
    - A table: text (.csv, .tsv, .tab, .txt, .data), a workbook (.xlsx, .xlsm, .xls, .ods), JSON
      records (.jsonl, .ndjson, .json) or Parquet (.parquet, .pq); also as .gz, .bz2 or .xz, or
      alone in a .zip.
    - A folder of Parquet parts, which are read in the order of their paths, or a Delta Lake table.
    - A folder of IDX files under MNIST's names, gzipped or not.
    - A folder of pictures with a subfolder for each class, perhaps inside train and test.

    Of a table, the titles above the header, repeated headers, blank rows and comments are left out.
    So are unnamed columns, R's rownames and a saved pandas index, which in a sorted file give the
    label away. A workbook gives the values that its cells hold, and not what a number format makes
    of them, so store codes as text to keep their leading zeros. Its hidden rows are read, its
    errors are missing values, and formulas without saved results are refused in .xlsx. Cells that
    are merged downwards all have their value, except in .ods. Pickles are never loaded.

    Numbers may have thousands separators, a currency sign, a percent sign, or brackets for a
    minus. Dates may look like 2024-12-31, 31.12.2024, 31/12/24 or Dec 31, 2024, with or without a
    time, and zones become UTC. Durations and times of day become seconds. Labels and categories
    keep their spelling, but 1, 1.0 and "1" are one.

    A row with too few or too many cells is refused. So are joined files whose second header has
    the names in another order, or most of them beside new ones. Two faults can go unseen: a second
    header that shares half of the names or fewer, and a text file that is cut off in a row's last
    cell.

    Parquet parts must have the same columns, and a folder named as in year=2024 adds one. A folder
    is refused if its names show several splits, or if two parts are the same. Of a Delta Lake
    table the current version is read; compacting it changes the order of its rows, and so its
    fingerprint. Iceberg and Hudi tables are refused, because their outdated parts cannot be told
    from the current ones.

    Pictures may be JPEG, PNG, WebP, AVIF, GIF, BMP, TIFF or PPM. Each is turned as its EXIF tag
    says, and converted to RGB on white. One of 16 bits or of floats that comes out nearly black or
    clipped gets a warning. Hidden files are passed over, and a broken picture is refused.

    What is read into memory may take 16 GiB, or 1 GiB for an unpacked workbook. A table may have
    200 million cells and 100,000 columns. A text file may have 16 MiB a line and 131,072 characters
    a cell, and JSON 512 MiB a line. There may be 200 million examples and 100,000 classes.

    Args:
      source: The name or path.
      **options: The fields of `ReadOptions`. One that has no meaning for the source is refused.

    Raises:
      RpbError: If the source is damaged, ambiguous or over a limit.
    """
    dataset = read_labelled_source(source, options)
    # Only a doubt about the source is refused now, but the refusal lists the others too.
    if doubts.describe_open_doubts(dataset.doubts, dataset.read_options, has_classes=True):
        doubts.refuse_open_doubts(
            inspection.inspect_dataset(dataset).doubts, dataset.read_options, has_classes=True
        )
    return dataset


def read_labelled_source(
    source: NameOrPath,
    given: Mapping[str, Any],
    earlier: Encoder | None = None,
    same_data: bool = False,
) -> Dataset:
    """Reads labelled examples as `load` does, but does not refuse an ambiguous source yet.

    The reasons to do so are kept in its `doubts`, so that one later error can list them together
    with those that the inspection finds.

    Args:
      source: The name or path.
      given: The read options given now, which take precedence.
      earlier: The encoder of an existing run, whose options are used again where they fit.
      same_data: The source is that run's training data, so its other files belong to it.
    """
    options = _add_remembered_options(source, given, earlier, same_data=same_data)
    _refuse_options_without_effect(source, options)
    kind = kinds.detect_source_kind(source)
    if kind == "name":
        return named.load_named(os.fspath(source), options)

    path = resolve_path(source)
    if kind in kinds.TABLE_KINDS:
        raw = _read_table_for_encoder(path, _fill_in_label_column(options), given, earlier)
        options = raw.options
        train = roles.split_by_roles(raw)
        test = roles.Parts()
    else:
        train, test = _read_examples_at(path, options, "labels_file")
    if options.test_file is not None:
        test_path = resolve_path(options.test_file)
        if test_path.samefile(path):
            raise RpbError(f"--test_file is the data set itself, {path}: give other examples.")
        test, _ = _read_examples_at(test_path, options, "test_labels_file")
    return Dataset.of(path.absolute().name, train, test, options, prefix=f"{path}: ")


def load_inputs(source: NameOrPath, **options: Unpack[ReadKeywords]) -> Inputs | RawTable:
    """Reads raw inputs to predict from, for `Encoder.encode_inputs` or `Encoder.examples`.

    It takes the arguments of `load`, and ignores labels and options that do not apply. Every row of
    a table is kept, even one whose cells are all empty. A named data set or a folder of IDX files
    gives its test inputs if it has any. A folder of pictures gives all of them, in the order of
    their paths. A frame is taken too, for the sake of the options.
    """
    return read_source_inputs(source, options)


def read_source_inputs(
    source: NameOrPath, given: Mapping[str, Any], earlier: Encoder | None = None
) -> Inputs | RawTable:
    """Reads raw inputs as `load_inputs` does, with the options that an encoder remembers.

    A table is not parsed yet, since the encoder says which columns to parse, and how.
    """
    if frames.is_frame(source):
        return frames.read_frame(source, "x", ReadOptions.parse(given))
    options = _add_remembered_options(source, given, earlier, same_data=False)
    kind = kinds.detect_source_kind(source)
    path = resolve_path(source)
    if kind in ("name", "idx"):
        dataset = named.load_named(os.fspath(source), options) if kind == "name" else load(path)
        return dataset.x if dataset.x_test is None else dataset.x_test
    if kind == "pictures":
        return pictures.read_unlabelled_pictures(path)
    if kind == "npy":
        return as_inputs(array_files.read_npy(path), str(path))
    if kind == "npz":
        return as_inputs(array_files.read_npz(path, ["x"])["x"], f"{path}: x")

    raw = _read_table_for_encoder(path, options, given, earlier, keep_blank_rows=True)
    if raw.notes.blank_rows:
        warn(f"{path} has rows of empty cells ({raw.notes.blank_rows:,}), and each gets an output.")
    # Rows to predict for may repeat.
    doubts.refuse_open_doubts(raw.notes.doubts, options.given() | {"copies": "independent"})
    return raw


def options_for(
    source: NameOrPath,
    encoder: Encoder,
    given: Mapping[str, Any] | None = None,
    *,
    same_data: bool = False,
) -> dict[str, str]:
    """Returns the keyword arguments of `load` or `load_inputs` that read a source for a run.

    A table is read for this. If it lacks the run's columns under the remembered delimiter, header
    row, sheet or encoding, these are detected anew. A file that is not in Unicode is taken to have
    the code page of the training data.

    Args:
      source: The file, folder or name to be read.
      encoder: The run's. It remembers the options that the training data was read with, and those
        that fit the source's format are used again.
      given: The options given now, which take precedence.
      same_data: The source is the training data, so its files of labels and of test examples
        belong to it, if they are still there.
    """
    given = given or {}
    options = _add_remembered_options(source, given, encoder, same_data=same_data)
    if kinds.detect_source_kind(source) in kinds.TABLE_KINDS:
        path = resolve_path(source)
        raw = _read_table_for_encoder(path, options, given, encoder, keep_blank_rows=True)
        options = raw.options
    return options.given()


def _add_remembered_options(
    source: NameOrPath, given: Mapping[str, Any], earlier: Encoder | None, *, same_data: bool
) -> ReadOptions:
    """Parses the given options, and adds those of the encoder that fit the source's format."""
    now = ReadOptions.parse(given)
    if earlier is None:
        return now

    remembered = {}
    for name, value in earlier.read_options.items():
        if name not in _COMPANION_FILES or (same_data and resolve_path(value).exists()):
            remembered[name] = value
    if "encoding" in remembered and not same_data:
        remembered["encoding"] = encodings.prefer_unicode(remembered["encoding"])
    # Remembered test labels belong to the remembered test file, and to no other.
    if now.test_file or not remembered.get("test_file"):
        remembered.pop("test_labels_file", None)

    test_file = now.test_file or remembered.get("test_file")
    # Declarations have their own rule for being used again.
    reusable = set(_list_options_with_effect(source, test_file)) - set(doubts.DECLARATION_OPTIONS)
    reused = {name: value for name, value in remembered.items() if name in reusable}
    declared = doubts.select_lasting_declarations(earlier.read_options, same_data=same_data)
    return ReadOptions(**(reused | declared | now.given()))


def _read_table_for_encoder(
    path: pathlib.Path,
    options: ReadOptions,
    given: Mapping[str, Any],
    earlier: Encoder | None,
    *,
    keep_blank_rows: bool = False,
) -> RawTable:
    """Reads a table so that it shows the encoder's columns, or plainly if no columns are expected.

    `options` are the remembered and the `given` ones together. The remembered ones that do not fit
    this file are dropped from the table's options, and the given ones always hold.
    """
    expected = earlier.columns if earlier is not None else ()
    if not expected:
        return table_files.read_table_file(path, [options], keep_blank_rows=keep_blank_rows)
    given_now = ReadOptions.parse(given).given()
    layouts = _list_layouts_to_try(path, options, given_now, expected)
    raw = table_files.read_table_file(
        path, layouts, expected=expected, keep_blank_rows=keep_blank_rows
    )

    # A layout may have named an input as the label column, to find its sheet.
    fitted = dataclasses.replace(raw.options, label_column=options.label_column)
    # New data need not have the columns that were left out.
    ignored = split_items(options.ignore_columns)
    present = [name for name in ignored if make_column_key(name) in raw.by_key]
    if present != ignored and "ignore_columns" not in given_now:
        fitted = dataclasses.replace(fitted, ignore_columns=join_items(present))
    return dataclasses.replace(raw, options=fitted)


def _list_layouts_to_try(
    path: pathlib.Path, options: ReadOptions, given_now: dict[str, str], expected: Sequence[str]
) -> list[ReadOptions]:
    """Lists `options`, and then variants that detect anew what was remembered but not given now.

    A layout is a set of read options: the delimiter, the header's row, the sheet and the encoding.
    """
    detected = dataclasses.replace(options, delimiter=None, header_row=None, sheet=None)
    variants = [options, detected, dataclasses.replace(detected, encoding=None)]
    # Without the label column's name to go by, these two delimiters and a sheet are not found.
    usable = kinds.list_usable_options(path)
    if "delimiter" in usable:
        variants.append(dataclasses.replace(detected, delimiter="space"))
        variants.append(dataclasses.replace(detected, delimiter="tab"))
    if "sheet" in usable:
        variants.append(dataclasses.replace(detected, label_column=expected[0]))
    layouts = [dataclasses.replace(variant, **given_now) for variant in variants]
    return list(dict.fromkeys(layouts))


def _fill_in_label_column(options: ReadOptions) -> ReadOptions:
    """Sets the label column to the default, unless the options name one."""
    return dataclasses.replace(options, label_column=options.label_column or DEFAULT_LABEL_COLUMN)


def _list_options_with_effect(source: NameOrPath, test_file: str | None) -> tuple[str, ...]:
    """Lists the options that apply to the source or to its test file, and the declarations."""
    usable = kinds.list_usable_options(source)
    if test_file is not None and "test_file" in usable:
        usable += kinds.list_usable_options(resolve_path(test_file))
    return (*usable, *doubts.DECLARATION_OPTIONS)


def _refuse_options_without_effect(source: NameOrPath, options: ReadOptions) -> None:
    """Refuses a read option that applies neither to this kind of source nor to its test file.

    Ignoring it would let the user believe that it had been followed. For the same reason,
    --test_labels_file is refused unless the test file is a .npy file.
    """
    unusable = options.given().keys() - _list_options_with_effect(source, options.test_file)
    if unusable:
        name = min(unusable)
        raise RpbError(f"--{name} has no meaning for {source}: leave it out, or check --dataset.")
    has_npy_test_file = (options.test_file or "").lower().endswith(".npy")
    if options.test_labels_file and not has_npy_test_file:
        raise RpbError("--test_labels_file belongs to a .npy file: name that in --test_file.")


def _read_examples_at(
    path: pathlib.Path, options: ReadOptions, labels_option: str
) -> tuple[roles.Parts, roles.Parts]:
    """Reads the examples in a file or folder, and any test examples that it holds beside them.

    `labels_option` is the option that names the labels if the file is a .npy file.
    """
    kind = kinds.detect_source_kind(path)
    if kind in kinds.TABLE_KINDS:
        raw = table_files.read_table_file(path, [_fill_in_label_column(options)])
        return roles.split_by_roles(raw), roles.Parts()
    if kind == "pictures":
        return pictures.read_picture_folder(path)
    if kind == "idx":
        return roles.split_arrays(array_files.read_idx_folder(path))
    if kind == "npz":
        return roles.split_arrays(array_files.read_npz(path, ["x", "y"], ["x_test", "y_test"]))

    x = array_files.read_npy(path)
    labels_file = getattr(options, labels_option)
    if labels_file is None:
        raise NoLabelsError(f"{path} holds no labels: name their .npy file in --{labels_option}.")
    y = array_files.read_npy(resolve_path(labels_file))
    return roles.Parts(x, y), roles.Parts()
