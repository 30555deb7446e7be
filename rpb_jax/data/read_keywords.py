"""The types of the keywords that say how data are read. `ReadOptions` says what each means."""

import os
from collections.abc import Iterable
from typing import Any, TypedDict

from numpy.typing import ArrayLike

# A list, or one text with commas between the items.
TextList = str | Iterable[str]


class ReadKeywords(TypedDict, total=False):
    """The fields of `ReadOptions`, in the forms that a caller may give them. None is not given."""

    data_dir: str | os.PathLike[str] | None
    mirror: str | None
    labels_file: str | os.PathLike[str] | None
    test_file: str | os.PathLike[str] | None
    test_labels_file: str | os.PathLike[str] | None
    label_column: str | None
    ignore_columns: TextList | None
    categorical_columns: TextList | None
    text_columns: TextList | None
    public_columns: TextList | None
    group_column: str | None
    subgroup_columns: TextList | None
    missing: str | float | Iterable[str | float] | None
    delimiter: str | None
    decimal: str | None
    date_order: str | None
    quotes: str | None
    encoding: str | None
    header_row: int | str | None
    sheet: int | str | None
    image_size: int | str | None
    copies: str | None
    assume: TextList | None


class DataKeywords(ReadKeywords, total=False):
    """`ReadKeywords`, and the arrays that `from_arrays` takes in place of some columns' names."""

    groups: ArrayLike | None
    groups_test: ArrayLike | None
    subgroups: Any  # An array, a table, or a dict of arrays.
