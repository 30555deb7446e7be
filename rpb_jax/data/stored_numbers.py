"""The targets and predictions of a regression that was trained elsewhere, as float64 numbers."""

from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import frames, labels
from rpb_jax.data.cells import CellRules
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import listing, quote, refusing, warn
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import RawTable


def from_table(
    raw: RawTable, label: str, predictions: list[str], options: ReadOptions
) -> tuple[Coded, dict[str, Coded]]:
    """The columns of these names, read as numbers among a run's inputs are."""
    keys = {name: column_key(name) for name in (label, *predictions)}
    found = raw.read_inputs(keys.values(), options, CellRules.CURRENT)
    targets = found[keys[label]]
    if targets.texts:
        raise RpbError(
            f"{raw.source}: column {quote(label)} holds texts ({listing(targets.texts, 3)}), but a "
            "regression needs numbers."
        )
    answers = {name: found[keys[name]].numbers for name in predictions}
    return _checked(targets.numbers, label, answers)


def from_arrays(
    y: Any, name: str, predictions: Any, default: str
) -> tuple[Coded, dict[str, Coded]]:
    """Targets, and an array of predictions or a dict or frame of them. A row may be a vector."""
    if not frames.is_frame(predictions):
        predictions = {frames.name_of(predictions, default): predictions}
    with refusing((ValueError, TypeError), "The arrays are not numbers", "a regression needs them"):
        answers = {
            str(key): np.ma.filled(np.ma.asarray(predictions[key], np.float64), np.nan)
            for key in frames.column_names(predictions)
        }
        targets = labels.as_labels(y, name).astype(np.float64)
    return _checked(targets, name, answers)


def _checked(
    targets: np.ndarray, label: str, answers: dict[str, np.ndarray]
) -> tuple[Coded, dict[str, Coded]]:
    values, codes = np.unique(labels.as_labels(targets, label), return_inverse=True, axis=0)
    columns = {}
    for name, numbers in answers.items():
        if not numbers.ndim or not numbers.size:
            raise RpbError(f"{quote(name)} needs a prediction for each row.")
        outputs = np.where(np.isfinite(numbers), numbers, np.nan).reshape(len(numbers), -1)
        if (missing := np.isnan(outputs).any(1).sum()) == len(outputs):
            raise RpbError(f"No prediction in {quote(name)} is a number, as a regression needs.")
        if missing:
            warn(
                f"{missing:,} of {len(outputs):,} predictions in {quote(name)} are missing or no "
                "finite number; they count as the largest loss."
            )
        columns[name] = Coded(outputs, np.arange(len(outputs)))
    return Coded(values, codes.ravel()), columns
