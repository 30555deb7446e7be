"""Data as runs of format 1 saw it, so that they still measure again, resume and predict.

Those runs took a saved frame's index for an input, dropped the spaces around a label, and read
every label in a file that looks like a number as that number.
"""

import dataclasses
import math

import numpy as np

from rpb_jax.data import labels, roles
from rpb_jax.data.dataset import Dataset, Inputs
from rpb_jax.data.table import Table, clean_text, column_key
from rpb_jax.errors import RpbError


def as_released(dataset: Dataset) -> Dataset:
    if dataset.groups is not None or dataset.subgroups:
        raise RpbError("A run of format 1 has no groups or subgroups: start a new run.")
    x_test = None if dataset.x_test is None else _inputs(dataset.x_test)
    return with_labels_by_value(dataclasses.replace(dataset, x=_inputs(dataset.x), x_test=x_test))


def _inputs(x: Inputs) -> Inputs:
    return roles.inputs_of(x.raw, x.options, format_version=1) if isinstance(x, Table) else x


def declared_classes(classes: tuple[labels.Label, ...]) -> tuple[labels.Label, ...]:
    return tuple(clean_text(label) if isinstance(label, str) else label for label in classes)


def with_labels_by_value(dataset: Dataset) -> Dataset:
    y_test = dataset.y_test
    if y_test is not None and dataset.x_test is not None:
        y_test = labels_by_value(dataset.x_test, y_test)
    return dataclasses.replace(dataset, y=labels_by_value(dataset.x, dataset.y), y_test=y_test)


def labels_by_value(x: Inputs, y: np.ndarray) -> np.ndarray:
    """Labels without their spelling, which is also how a regression wants them: 1E2 is 100."""
    if y.dtype.kind != "U":
        return y
    distinct, which = np.unique(y, return_inverse=True)
    texts = [clean_text(text) for text in distinct.tolist()]
    if not isinstance(x, Table) or x.options.label_column is None:
        return np.array(texts)[which]
    if x.format_version > 1:  # Refuses a decimal mark that is in doubt, as among inputs.
        x.raw.read_inputs(
            (*x.keys, column_key(x.options.label_column)), x.options, x.format_version
        )
    numbers = x.raw.read_numerals(texts, x.options).tolist()
    return labels.label_array(list(map(_by_value, texts, numbers)))[which]


def _by_value(text: str, number: float) -> labels.Label:
    # As digits, a long integer stays exact and a code keeps its leading zeros.
    if not math.isfinite(number) or text.lstrip("+-").isdigit():
        return labels.label_from_text(text)
    return int(number) if number.is_integer() else number
