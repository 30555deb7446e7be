"""The settings that say where data is and how a file is read."""

import csv
import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.messages import itemize, quote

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
_LIST_OPTIONS = (
    "ignore_columns",
    "categorical_columns",
    "text_columns",
    "public_columns",
    "subgroup_columns",
    "missing",
    "assume",
)


def _declare_option(help_text: str, choices: tuple[str, ...] = ()) -> Any:
    """Declares a field of `ReadOptions`, with the help of its flag and any fixed choices."""
    return dataclasses.field(default=None, metadata={"help": help_text, "choices": choices})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The keyword arguments of `load` and `load_inputs`; each is also a command-line flag.

    Every option is held as the text that its flag would have, or as None if it is not given, and
    the help of each field says what it means. Lists are comma-separated, and quotes protect a comma
    within an item. Column names match in any case, and an underscore equals a space.

    Some need more words:

    - `missing`: by default NA, N/A, #N/A, <NA>, NaN, null, \\N and ?, and among inputs also None,
      NaT, a point and dashes. An empty cell is always missing; give "" for nothing else.
    - `decimal`: without it, 1.234 and 1,234 are both fractions, except that 1,234 in a
      comma-separated file is 1234. A file that puts this in doubt is refused.
    - `delimiter`: one character, or "tab", "space", "comma" or "semicolon".
    - `quotes`: without it a file is read as with "csv", but a quote that seems to swallow rows, or
      a cell that goes on after its closing quote, is refused.
    - `encoding`: any codec of Python's. "unicode,cp1250" means that code page for a file that is
      not in Unicode. Without it, UTF-8, UTF-16 and UTF-32 are recognised and a code page is
      guessed; one that is easily mistaken for another is refused.
    - `header_row`: by default the first full row that names the label column. With 0 the columns
      are called 1, 2 and so on.
    """

    data_dir: str | None = _declare_option(
        "Names the folder of a named data set: one with its own files, or TFDS's folder."
    )
    mirror: str | None = _declare_option(
        "Gives the URL of a folder from which to download a named data set."
    )
    labels_file: str | None = _declare_option(
        "Names the .npy file with the labels of a .npy data set."
    )
    test_file: str | None = _declare_option(
        "Names a file of test examples, in the same format as the data."
    )
    test_labels_file: str | None = _declare_option(
        "Names the .npy file with the labels of a .npy test file."
    )
    label_column: str | None = _declare_option(
        "Names a table's column of labels. The default is label."
    )
    ignore_columns: str | None = _declare_option(
        "Lists the columns that the model must not see, such as identifiers, with commas."
    )
    categorical_columns: str | None = _declare_option(
        "Lists the columns whose numbers or dates are codes, with commas."
    )
    text_columns: str | None = _declare_option(
        "Lists the columns that hold sentences or other free text, with commas."
    )
    public_columns: str | None = _declare_option(
        "Lists the columns that name no people, with commas. Their values may be stored however "
        "rare they are."
    )
    group_column: str | None = _declare_option(
        "Names the column of the patient or customer, if several rows share one. The certificate "
        "is then about new groups."
    )
    subgroup_columns: str | None = _declare_option(
        "Lists the columns, with commas, for each of whose values every metric is also certified."
    )
    missing: str | None = _declare_option(
        "Lists the texts that mark a missing value, with commas. By default they are NA, N/A, "
        "NaN, null, ? and the like; an empty cell always is one."
    )
    delimiter: str | None = _declare_option(
        "Gives the character between cells, or tab or space. By default it is detected."
    )
    decimal: str | None = _declare_option(
        "Gives the decimal mark, '.' or ','. By default it is read from each cell.", (".", ",")
    )
    date_order: str | None = _declare_option(
        "Says how to read a date such as 01/02/2024: dmy if it is in February, and mdy if it is "
        "in January.",
        ("dmy", "mdy"),
    )
    quotes: str | None = _declare_option(
        "Says what double quotes mean: csv if they enclose cells, backslash if those within a "
        "cell then have one before them, and literal if they are ordinary characters.",
        ("csv", "backslash", "literal"),
    )
    encoding: str | None = _declare_option(
        "Names a text file's encoding, such as cp1250. By default it is detected."
    )
    header_row: str | None = _declare_option(
        "Gives the header's line number, or 0 if there is none. By default it is detected."
    )
    sheet: str | None = _declare_option(
        "Names a workbook's sheet. The default is the first that has the label column."
    )
    image_size: str | None = _declare_option(
        "Sets the side, in pixels, to which a folder's pictures are resized. The default is 32."
    )
    copies: str | None = _declare_option(
        "Says what rows with equal inputs are: once if they are copies of one example, and "
        "independent if each was drawn by itself.",
        ("once", "independent"),
    )
    assume: str | None = _declare_option(
        "Lists declarations about the data, with commas. A refusal names the one that would "
        "settle it."
    )

    @classmethod
    def parse(cls, options: Mapping[str, object]) -> Self:
        """Checks keyword arguments, which may also be numbers, paths and lists."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        unknown = sorted(options.keys() - fields.keys())
        if unknown:
            raise RpbError(f"There is no option {unknown[0]!r}: choose from {', '.join(fields)}.")
        texts = {}
        for name, value in options.items():
            if value is not None:
                texts[name] = _format_option(name, value)
        for name, text in texts.items():
            choices = fields[name].metadata["choices"]
            if choices and text not in choices:
                raise RpbError(f"--{name} must be one of {itemize(choices)}, not {quote(text)}.")
        return cls(**texts)

    def named_columns(self) -> list[str]:
        """Lists the columns that any option names."""
        names = []
        for option, value in self.given().items():
            if option.endswith("_columns"):
                names += split_items(value)
            elif option.endswith("_column"):
                names.append(value)
        return names

    def given(self) -> dict[str, str]:
        """Returns the options that have a value, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}


def _format_option(name: str, value: object) -> str:
    """Turns a keyword argument into the text that its flag would have."""
    if isinstance(value, str | int | float | np.number | os.PathLike):
        return str(value)
    if name not in _LIST_OPTIONS:
        raise RpbError(f"--{name} must be a text, not {quote(value)}.")
    if not isinstance(value, Iterable) or isinstance(value, bytes | Mapping):
        raise RpbError(f"--{name} must be a text or a list of texts, not {quote(value)}.")
    return join_items(_format_option(f"{name}'s item", item) for item in value)


def join_items(items: Iterable[str]) -> str:
    """Joins items into a comma-separated option. Each is quoted, so that it may hold commas."""
    return ",".join('"' + item.replace('"', '""') + '"' for item in items)


def split_items(option: str | None) -> list[str]:
    """Splits a comma-separated option into its items. Quotes protect a comma."""
    if not option:
        return []
    one_line = " ".join(option.split())
    return next(csv.reader([one_line], skipinitialspace=True))
