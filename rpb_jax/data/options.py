"""The settings that say where data is and how a file is read."""

import csv
import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.messages import listing, quote

DEFAULT_LABEL_COLUMN = "label"

# The options that apply to every table, in a file or in memory.
CELL_OPTIONS = (
    "label_column",
    "ignore_columns",
    "categorical_columns",
    "text_columns",
    "public_columns",
    "group_column",
    "subgroup_columns",
    "missing",
    "decimal",
    "date_order",
)
_LISTS = (*(name for name in CELL_OPTIONS if name.endswith("columns")), "missing", "assume")


def _option(help_text: str, choices: tuple[str, ...] = ()) -> Any:
    return dataclasses.field(default=None, metadata={"help": help_text, "choices": choices})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The keyword arguments of `load` and `load_inputs`; each is also a command-line flag."""

    data_dir: str | None = _option("Folder of a named data set: its own files, or TFDS's folder.")
    mirror: str | None = _option("URL of a folder to download a named data set from.")
    labels_file: str | None = _option("The .npy file with the labels of a .npy data set.")
    test_file: str | None = _option("File with test examples, in the data set's format.")
    test_labels_file: str | None = _option("The .npy file with the labels of a .npy test file.")
    label_column: str | None = _option("A table's column of labels (default: label).")
    ignore_columns: str | None = _option("Comma-separated columns that the model must not see.")
    categorical_columns: str | None = _option("Comma-separated columns whose numbers are codes.")
    text_columns: str | None = _option("Comma-separated columns of sentences or other free text.")
    public_columns: str | None = _option(
        "Comma-separated columns that name no people, whose values may be stored however rare."
    )
    group_column: str | None = _option("The column of the patient or customer, if rows share one.")
    subgroup_columns: str | None = _option("Comma-separated columns whose values get own claims.")
    missing: str | None = _option(
        "Comma-separated texts that mark a missing value (default: NA, ?, ...)."
    )
    delimiter: str | None = _option("The character between cells, or 'tab' (default: detected).")
    decimal: str | None = _option(
        "The decimal mark, '.' or ',' (default: read from each cell).", (".", ",")
    )
    date_order: str | None = _option(
        "dmy if 01/02/2024 is in February, mdy if it is in January.", ("dmy", "mdy")
    )
    quotes: str | None = _option(
        "csv if double quotes enclose cells, backslash if those within a cell then have one before "
        "them, literal if they are ordinary characters.",
        ("csv", "backslash", "literal"),
    )
    encoding: str | None = _option("A text file's encoding (default: detected).")
    header_row: str | None = _option("The header's line number; 0 for none (default: detected).")
    sheet: str | None = _option("A workbook's sheet (default: the first with the label column).")
    image_size: str | None = _option("The side in pixels of a folder's pictures (default: 32).")
    copies: str | None = _option(
        "once if equal inputs are copies of one example, independent if each was drawn by itself.",
        ("once", "independent"),
    )
    assume: str | None = _option("Comma-separated declarations, each of which a refusal names.")

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Checks keyword arguments, which may also be numbers, paths and lists."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        if unknown := sorted(options.keys() - fields.keys()):
            raise RpbError(f"There is no option {unknown[0]!r}: choose from {', '.join(fields)}.")
        texts = {name: _as_text(name, v) for name, v in options.items() if v is not None}
        for name, text in texts.items():
            if (choices := fields[name].metadata["choices"]) and text not in choices:
                raise RpbError(f"--{name} must be one of {listing(choices)}, not {quote(text)}.")
        return cls(**texts)

    def named_columns(self) -> list[str]:
        """The columns that any option names."""
        names = []
        for option, value in self.given().items():
            if option.endswith("_columns"):
                names += items_of(value)
            elif option.endswith("_column"):
                names.append(value)
        return names

    def given(self) -> dict[str, str]:
        """The options that have a value."""
        return {name: v for name, v in vars(self).items() if v is not None}


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, str | int | float | np.number | os.PathLike):
        return str(value)
    if name in _LISTS and isinstance(value, Iterable) and not isinstance(value, bytes | Mapping):
        return joined(_as_text(f"{name}'s item", item) for item in value)
    wanted = "a text or a list of texts" if name in _LISTS else "a text"
    raise RpbError(f"--{name} must be {wanted}, not {quote(value)}.")


def joined(items: Iterable[str]) -> str:
    """The inverse of `items_of`."""
    return ",".join('"' + item.replace('"', '""') + '"' for item in items)


def items_of(option: str | None) -> list[str]:
    """The items of a comma-separated option, in which quotes protect a comma."""
    return next(csv.reader([" ".join(option.split())], skipinitialspace=True)) if option else []
