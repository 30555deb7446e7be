"""Writing predicted labels."""

import csv
import io
import os
import pathlib
from typing import Any

import numpy as np

from rpb_jax.data.labels import as_labels
from rpb_jax.data.messages import refusing
from rpb_jax.data.readers import files
from rpb_jax.errors import RpbError

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def write_predictions(path: str | os.PathLike[str], labels: Any) -> None:
    """Writes labels atomically, as a .npy array or as a .csv file with the column `prediction`.

    In a .csv file, a text that a spreadsheet would run as a formula gets an apostrophe in front.
    """
    path = pathlib.Path(path)
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".csv"):
        raise RpbError(f"Predictions cannot be written to {path}: end --output in .npy or .csv.")
    values = np.asarray(labels)
    if values.dtype.kind not in "biuf" or values.ndim == 0:
        values = as_labels(values, "labels")
    with (
        refusing((OSError,), f"{path} cannot be written", "choose another --output"),
        files.replacing(path) as file,
    ):
        if suffix == ".npy":
            np.save(file, values, allow_pickle=False)
        else:
            file.write(_as_csv(values).encode())


def _as_csv(values: np.ndarray) -> str:
    is_text = values.dtype.kind == "U"
    if is_text:
        values = np.array([f"'{v}" if v.startswith(_FORMULA_STARTS) else v for v in values], str)
    width = int(np.prod(values.shape[1:]))
    text = io.StringIO()
    header = ["prediction"] if width == 1 else [f"prediction_{i}" for i in range(width)]
    csv.writer(text, lineterminator="\n").writerow(header)
    # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a label.
    writer = csv.writer(
        text, lineterminator="\n", quoting=csv.QUOTE_ALL if is_text else csv.QUOTE_MINIMAL
    )
    writer.writerows(values.reshape(len(values), width).astype(str).tolist())
    return text.getvalue()
