"""Writing predicted labels and outputs."""

import csv
import io
import os
import pathlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError, encodable
from rpb_jax.data.labels import as_labels
from rpb_jax.data.messages import quote, refusing

_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_PLAIN_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
# After the array, where NumPy ignores it. Nothing else tells predictions from a user's own labels.
_NPY_MARK = b"\nrpb_jax predictions\n"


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
    with files.replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, values, allow_pickle=False)
            file.write(_NPY_MARK)
        else:
            file.write(_as_csv(values, ids or {}, classes, marks or {}).encode())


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


def _as_csv(
    values: np.ndarray,
    ids: Mapping[str, Sequence[Any]],
    classes: Sequence[Any] | None,
    marks: Mapping[str, np.ndarray],
) -> str:
    is_text = values.dtype.kind == "U"
    width = int(np.prod(values.shape[1:]))
    if classes is not None and len(classes) != width:
        raise RpbError(f"There are {len(classes):,} classes for {width:,} columns of outputs.")
    header = [f"prediction_{name}" for name in (range(width) if classes is None else classes)]
    columns = values.reshape(len(values), width).astype(str).T.tolist()
    if is_text:
        columns = [list(map(inert, column)) for column in columns]
    header = header if width > 1 else ["prediction"]
    header += [inert(name) for name in marks]
    columns += [np.reshape(mark, len(values)).astype(str).tolist() for mark in marks.values()]
    for name, cells in ids.items():
        if len(cells) != len(values):
            raise RpbError(f"There are {len(cells):,} ids for {len(values):,} predictions.")
        header.insert(0, inert(str(name)))
        columns.insert(0, [inert(str(cell)) for cell in cells])
    text = io.StringIO()
    # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a text.
    for rows, has_text in (
        ([header], not all(name.isidentifier() for name in header)),
        (zip(*columns, strict=True), is_text or bool(ids)),
    ):
        quoting: Any = csv.QUOTE_ALL if has_text else csv.QUOTE_MINIMAL
        csv.writer(text, lineterminator="\n", quoting=quoting).writerows(rows)
    return text.getvalue()


def inert(text: str) -> str:
    """The text, with an apostrophe in front if a spreadsheet would run it as a formula."""
    text = encodable(text)
    is_formula = text.lstrip().startswith(_FORMULA_STARTS) and not _PLAIN_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
