"""Writes the file that `rpb predict` gives: predicted labels or outputs, as .csv or .npy."""

import csv
import io
import math
import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError, make_encodable
from rpb_jax.data.labels import as_labels
from rpb_jax.data.messages import quote, refuse_on

_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_SIGNED_DECIMAL = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
# Written after the array, where NumPy ignores it. Nothing else tells a file of predictions, which
# may be replaced, from one of the user's own labels.
_NPY_MARK = b"\nrpb_jax predictions\n"
# A cell takes about 200 bytes while it is turned into text.
_MOST_CELLS_AS_TEXT = 2**19


class PredictionBlock(NamedTuple):
    """Consecutive rows of a file of predictions.

    Attributes:
      values: Their labels, of shape (n,), or their outputs, of shape (n, k).
      marks: By name, further columns to put last, such as `answered`.
    """

    values: np.ndarray
    marks: Mapping[str, np.ndarray]

    @property
    def width(self) -> int:
        """The number of columns that `values` fills."""
        return math.prod(self.values.shape[1:])


def write_predictions(
    path: str | os.PathLike[str],
    labels: ArrayLike,
    *,
    ids: Mapping[str, Sequence[Any]] | None = None,
    classes: Sequence[Any] | None = None,
    marks: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Writes labels atomically, as a .npy array or as a .csv file with the column `prediction`.

    In a .csv file, a text that a spreadsheet would run as a formula gets an apostrophe in front.

    Args:
      path: The file. One that exists is replaced.
      labels: Shape (n,); or outputs of shape (n, k), whose columns are `prediction_0` and so on.
      ids: For a .csv file, the name of a column to put first, and its n values.
      classes: For a .csv file, k classes that name the columns, as in `prediction_yes`.
      marks: For a .csv file, columns of n truth values or numbers to put last, such as `answered`.
    """
    ids = {} if ids is None else ids
    if not isinstance(ids, Mapping) or len(ids) > 1:
        raise RpbError(f"ids must be a dict of one column's name and values, not {quote(ids)}.")
    has_named_columns = classes is not None or bool(marks)
    path = check_prediction_path(path, ids, has_named_columns=has_named_columns, overwrite=True)
    with refuse_on((ValueError, TypeError), "labels is not an array", "give one for each row"):
        values = np.asarray(labels)
    if values.dtype.kind not in "biuf" or values.ndim == 0:
        values = as_labels(values, "labels")
    for cells in ids.values():
        if len(cells) != len(values):
            raise RpbError(f"There are {len(cells):,} ids for {len(values):,} predictions.")
    listed = {name: list(cells) for name, cells in ids.items()}
    write_prediction_blocks(
        path, [PredictionBlock(values, marks or {})], ids=listed, classes=classes
    )


def write_prediction_blocks(
    path: pathlib.Path,
    blocks: Iterable[PredictionBlock],
    *,
    ids: Mapping[str, Sequence[Any]],
    classes: Sequence[Any] | None,
) -> None:
    """Does what `write_predictions` does, for rows that come in blocks and a path that is checked.

    For a .csv file only one block is in memory at a time.
    """
    with files.open_replacement(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, np.concatenate([block.values for block in blocks]), allow_pickle=False)
            file.write(_NPY_MARK)
            return
        start = 0
        for number, block in enumerate(blocks):
            if number == 0:
                file.write(_format_prediction_header(block, ids, classes))
            for part in _split_for_text(block):
                rows = slice(start, start + len(part.values))
                file.write(_format_prediction_rows(part, [cells[rows] for cells in ids.values()]))
                start = rows.stop


def check_prediction_path(
    path: str | os.PathLike[str],
    id_columns: Iterable[str],
    *,
    has_named_columns: bool,
    overwrite: bool,
) -> pathlib.Path:
    """Returns the path if predictions may be written to it, and otherwise raises `RpbError`.

    Args:
      path: A .csv or .npy file.
      id_columns: The names of the columns that will stand in front of the predictions.
      has_named_columns: Whether other columns need their names too, which only a .csv file holds.
      overwrite: Whether any file may be replaced. Otherwise only earlier predictions are.
    """
    path = files.resolve_path(path, "--output")
    id_columns = list(id_columns)
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".csv"):
        raise RpbError(f"{path} cannot hold predictions: end --output in .npy or .csv.")
    if suffix == ".npy" and (id_columns or has_named_columns):
        raise RpbError("A .npy file has no named columns: end --output in .csv.")
    if not overwrite:
        pattern = _NPY_MARK + rb"\Z" if suffix == ".npy" else _build_header_pattern(id_columns)
        files.check_replaceable(path, pattern, "recognised as predictions", "pass --overwrite")
    return path


def _build_header_pattern(id_columns: list[str]) -> bytes:
    """Builds a regular expression for the first line of a .csv file that this module wrote.

    It allows no other columns, since those may be the user's own work, such as the true labels.
    """
    ids = ""
    for name in id_columns:
        written = escape_formula(name).replace('"', '""')
        ids += _build_cell_pattern(re.escape(written)) + ","
    prediction = _build_cell_pattern("prediction(?:_…)?")
    mark = _build_cell_pattern("(?:answered|lower|upper|in_set_…)")
    return rf"\A(?:{ids})?{prediction}(?:,{prediction})*(?:,{mark})*(?:\r?\n|\Z)".encode()


def _build_cell_pattern(pattern: str) -> str:
    """Makes a regular expression match a CSV cell with or without quotes. "…" is any text."""
    plain = pattern.replace("…", '[^",\r\n]*')
    quoted = pattern.replace("…", '(?:[^"]|"")*')
    return f'(?:{plain}|"{quoted}")'


def _format_prediction_header(
    block: PredictionBlock, ids: Mapping[str, Sequence[Any]], classes: Sequence[Any] | None
) -> bytes:
    """Returns the first line: the names of the ids, of the values and of any extra columns."""
    if classes is not None and len(classes) != block.width:
        raise RpbError(
            f"There are {len(classes):,} classes for {block.width:,} columns of outputs."
        )
    predictions = ["prediction"]
    if block.width > 1:
        suffixes = range(block.width) if classes is None else classes
        predictions = [f"prediction_{suffix}" for suffix in suffixes]
    header = [escape_formula(str(name)) for name in (*ids, *predictions, *block.marks)]
    return _format_csv([header], has_text=not all(name.isidentifier() for name in header))


def _split_for_text(block: PredictionBlock) -> Iterator[PredictionBlock]:
    """Splits a block by rows, so that each part fits in memory once its cells are strings.

    Its `marks`, the extra columns such as `answered`, are split along with its values.
    """
    n_columns = max(1, block.width + len(block.marks))
    size = max(1, _MOST_CELLS_AS_TEXT // n_columns)
    marks = {name: np.reshape(mark, len(block.values)) for name, mark in block.marks.items()}
    for start in range(0, len(block.values), size):
        rows = slice(start, start + size)
        yield PredictionBlock(
            block.values[rows], {name: mark[rows] for name, mark in marks.items()}
        )


def _format_prediction_rows(block: PredictionBlock, id_columns: Sequence[Sequence[Any]]) -> bytes:
    """Returns a CSV line for each row of the block: its ids, its values and any extra columns."""
    matrix = block.values.reshape(len(block.values), block.width)
    predictions = matrix.astype(str).T.tolist()
    are_texts = block.values.dtype.kind == "U"
    if are_texts:
        predictions = [list(map(escape_formula, column)) for column in predictions]
    ids = [[escape_formula(str(cell)) for cell in cells] for cells in id_columns]
    marks = [mark.astype(str).tolist() for mark in block.marks.values()]
    rows = zip(*ids, *predictions, *marks, strict=True)
    return _format_csv(rows, has_text=are_texts or bool(ids))


def _format_csv(rows: Iterable[Sequence[str]], *, has_text: bool) -> bytes:
    """Returns these rows as CSV in UTF-8. If any cell may hold free text, all are quoted.

    A spreadsheet that splits lines at semicolons then finds no formula inside a text.
    """
    quoting: Any = csv.QUOTE_ALL if has_text else csv.QUOTE_MINIMAL
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", quoting=quoting).writerows(rows)
    return text.getvalue().encode()


def escape_formula(text: str) -> str:
    """Returns the text, with an apostrophe in front if a spreadsheet would run it as a formula."""
    text = make_encodable(text)
    is_formula = text.lstrip().startswith(_FORMULA_STARTS) and not _SIGNED_DECIMAL.fullmatch(text)
    return f"'{text}" if is_formula else text
