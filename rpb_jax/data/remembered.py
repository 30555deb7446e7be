"""Reading a later file as a run read its training data."""

import contextlib
import os
import pathlib
from collections.abc import Mapping
from typing import Any

from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.options import ReadOptions, items_of, joined
from rpb_jax.data.readers import formats, table_files
from rpb_jax.data.spelling import column_key
from rpb_jax.errors import RpbError

_COMPANION_FILES = ("labels_file", "test_file", "test_labels_file")
_LAYOUT = ("delimiter", "header_row", "sheet", "encoding")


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
    usable = set(formats.usable_options(source))
    remembered = {
        name: value
        for name, value in encoder.read_options.items()
        if name not in _COMPANION_FILES or (same_data and pathlib.Path(value).expanduser().exists())
    }
    if test_file := (remembered | now).get("test_file"):
        usable.update(formats.usable_options(pathlib.Path(test_file)))
    if "test_file" in now or not test_file:
        remembered.pop("test_labels_file", None)
    options = {name: value for name, value in remembered.items() if name in usable}
    if encoder.columns is not None and formats.kind_of(source) in formats.TABLES:
        options = _fitted_to_table(pathlib.Path(source).expanduser(), encoder, options, now)
    return options | now


def _fitted_to_table(
    path: pathlib.Path, encoder: Encoder, remembered: dict[str, str], now: dict[str, str]
) -> dict[str, str]:
    """The remembered options, with the first layout in which the file has the run's columns."""
    others = {name: value for name, value in remembered.items() if name not in _LAYOUT}
    encoding = {name: value for name, value in remembered.items() if name == "encoding"}
    candidates = [remembered, others | encoding, others]
    if formats.kind_of(path) == "text":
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
