"""Writing predicted labels and outputs."""

import csv
import io
import math
import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError, encodable
from rpb_jax.data.labels import as_labels
from rpb_jax.data.messages import quote, refusing

_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_PLAIN_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
# After the array, where NumPy ignores it. Nothing else tells predictions from a user's own labels.
_NPY_MARK = b"\nrpb_jax predictions\n"
# A cell takes about 200 bytes while it is turned into text.
_CELLS_AS_TEXT = 2**19


class Block(NamedTuple):
    """Consecutive rows of a file of predictions: their labels or outputs, and further columns."""

    values: np.ndarray
    marks: Mapping[str, np.ndarray]

    @property
    def width(self) -> int:
        """The number of columns that `values` fills."""
        return math.prod(self.values.shape[1:])


def write_predictions(
    path: str | os.PathLike[str],
    labels: Any,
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
    if not isinstance(ids, Mapping | None) or len(ids or ()) > 1:
        raise RpbError(f"ids must be a dict of one column's name and values, not {quote(ids)}.")
    has_names = classes is not None or bool(marks)
    path = check_output(path, ids or (), with_classes=has_names, overwrite=True)
    with refusing((ValueError, TypeError), "labels is not an array", "give one for each row"):
        values = np.asarray(labels)
    if values.dtype.kind not in "biuf" or values.ndim == 0:
        values = as_labels(values, "labels")
    for cells in (ids or {}).values():
        if len(cells) != len(values):
            raise RpbError(f"There are {len(cells):,} ids for {len(values):,} predictions.")
    listed = {name: list(cells) for name, cells in (ids or {}).items()}
    write_blocks(path, [Block(values, marks or {})], ids=listed, classes=classes)


def write_blocks(
    path: pathlib.Path,
    blocks: Iterable[Block],
    *,
    ids: Mapping[str, Sequence[Any]],
    classes: Sequence[Any] | None,
) -> None:
    """`write_predictions` for rows that come in blocks. Of a .csv file, one is held at a time."""
    with files.replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, np.concatenate([block.values for block in blocks]), allow_pickle=False)
            file.write(_NPY_MARK)
            return
        done = 0
        for number, block in enumerate(blocks):
            if number == 0:
                file.write(_format_header(block, ids, classes))
            for part in _split_for_text(block):
                rows = slice(done, done + len(part.values))
                file.write(_format_rows(part, [cells[rows] for cells in ids.values()]))
                done = rows.stop


def check_output(
    path: str | os.PathLike[str], id_columns: Iterable[str], *, with_classes: bool, overwrite: bool
) -> pathlib.Path:
    """Refuses a path of the wrong type and, unless `overwrite`, a file of anything else."""
    path = files.resolve_path(path, "--output")
    id_columns = list(id_columns)
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".csv"):
        raise RpbError(f"{path} cannot hold predictions: end --output in .npy or .csv.")
    if suffix == ".npy" and (id_columns or with_classes):
        raise RpbError("A .npy file has no named columns: end --output in .csv.")
    if not overwrite:
        mark = _NPY_MARK + rb"\Z" if suffix == ".npy" else _header_pattern(id_columns)
        files.check_replaceable(path, mark, "recognised as predictions", "pass --overwrite")
    return path


def _header_pattern(id_columns: list[str]) -> bytes:
    """Any other column may be the user's own work, such as the true labels."""

    def cell(pattern: str) -> str:
        plain, quoted = (pattern.replace("…", rest) for rest in ('[^",\r\n]*', '(?:[^"]|"")*'))
        return f'(?:{plain}|"{quoted}")'

    ids = "".join(cell(re.escape(inert(name).replace('"', '""'))) + "," for name in id_columns)
    prediction, mark = cell("prediction(?:_…)?"), cell("(?:answered|lower|upper|in_set_…)")
    return rf"\A(?:{ids})?{prediction}(?:,{prediction})*(?:,{mark})*(?:\r?\n|\Z)".encode()


def _format_header(
    block: Block, ids: Mapping[str, Sequence[Any]], classes: Sequence[Any] | None
) -> bytes:
    if classes is not None and len(classes) != block.width:
        raise RpbError(
            f"There are {len(classes):,} classes for {block.width:,} columns of outputs."
        )
    suffixes = range(block.width) if classes is None else classes
    predictions = [f"prediction_{name}" for name in suffixes] if block.width > 1 else ["prediction"]
    header = [inert(str(name)) for name in (*ids, *predictions, *block.marks)]
    return _format_csv([header], has_text=not all(name.isidentifier() for name in header))


def _split_for_text(block: Block) -> Iterator[Block]:
    """Parts of a block that are small enough to be held as texts."""
    size = max(1, _CELLS_AS_TEXT // max(1, block.width + len(block.marks)))
    marks = {name: np.reshape(mark, len(block.values)) for name, mark in block.marks.items()}
    for start in range(0, len(block.values), size):
        rows = slice(start, start + size)
        yield Block(block.values[rows], {name: mark[rows] for name, mark in marks.items()})


def _format_rows(block: Block, id_columns: Sequence[Sequence[Any]]) -> bytes:
    predictions = block.values.reshape(len(block.values), block.width).astype(str).T.tolist()
    are_texts = block.values.dtype.kind == "U"
    if are_texts:
        predictions = [list(map(inert, column)) for column in predictions]
    ids = [[inert(str(cell)) for cell in cells] for cells in id_columns]
    marks = [mark.astype(str).tolist() for mark in block.marks.values()]
    rows = zip(*ids, *predictions, *marks, strict=True)
    return _format_csv(rows, has_text=are_texts or bool(ids))


def _format_csv(rows: Iterable[Sequence[str]], *, has_text: bool) -> bytes:
    # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a text.
    quoting: Any = csv.QUOTE_ALL if has_text else csv.QUOTE_MINIMAL
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", quoting=quoting).writerows(rows)
    return text.getvalue().encode()


def inert(text: str) -> str:
    """The text, with an apostrophe in front if a spreadsheet would run it as a formula."""
    text = encodable(text)
    is_formula = text.lstrip().startswith(_FORMULA_STARTS) and not _PLAIN_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
