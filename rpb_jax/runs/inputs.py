"""The many forms in which data and a model may be given, each brought to one."""

import dataclasses
import os
from typing import Any

import numpy as np

from rpb_jax import data as data_sets
from rpb_jax.data import Dataset
from rpb_jax.errors import RpbError
from rpb_jax.networks.network import Model
from rpb_jax.runs import presets


def as_dataset(data: Any) -> Dataset:
    """A `Dataset` from anything that `train` takes as `data`."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, str | os.PathLike):
        return data_sets.load(data)
    if isinstance(data, tuple | list) and len(data) in (2, 4):
        return data_sets.from_arrays(*data)
    raise RpbError(
        "data must be a name, a file, a Dataset, (x, y) or (x, y, x_test, y_test), "
        f"not a {type(data).__name__}"
    )


def default_scaling(model: Model, dataset: Dataset) -> str:
    """See `train`."""
    is_own = not isinstance(model.definition, str | None)
    x = dataset.x
    indices = isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.dtype != np.uint8
    return "none" if is_own and (indices or model.never_saw_data) else "auto"


def with_default(model: Model, preset: presets.Preset) -> Model:
    """The preset's model if none is named, and the preset's size of a stock model."""
    name = preset.model if model.definition is None else model.definition
    if not isinstance(name, str):
        return model
    return dataclasses.replace(model, definition=preset.models.get(name, name))
