"""The few inputs by whose features a feature map is recognised later.

Stored runs hold their map's outputs for the made-up inputs, so nothing here may change its result.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.features.feature_map import (
    FeatureMap,
    RawInputs,
    RawKind,
    get_raw_kind,
    take_raw_batch,
)
from rpb_jax.data.pictures import Pictures, as_pictures

_MOST_SUMS = 251
_N_PROBE_ROWS = 4
_PROBE_TEXTS = (
    "Hello.",
    "I did not like it at all: the service was slow, and my order never arrived!",
    "How much does a transfer of $1,250.50 to Zürich cost? See https://example.org/FAQ #help",
    "The new study, published on 3 May, found that children who sleep well are happy and good "
    "at school. Very GOOD news, thank you :)",
)
# A made-up picture is a grid of squares in random colours: its rows and columns, and their side.
_PROBE_GRIDS = ((6, 6), (8, 5), (7, 12), (16, 16))
_SQUARE_PIXELS = 16


class Probing(NamedTuple):
    """The probe inputs, and a feature map's outputs for them."""

    inputs: RawInputs
    outputs: np.ndarray


def run_probes(feature_map: FeatureMap, kind: RawKind, shape: Sequence[int], dtype: str) -> Probing:
    """Calls a feature map on its own probe inputs, or else on made-up ones.

    Probes are a few fixed inputs. A run stores the map's outputs for them, to notice a change.

    Args:
      feature_map: The map.
      kind: That of the inputs that it takes.
      shape: If those are arrays, the shape of one example.
      dtype: If those are arrays, the name of their dtype.
    """
    if feature_map.probe is not None:
        return _apply_to_probes(feature_map, _read_given_probes(feature_map.probe, kind))
    inputs = _make_up_probes(kind, shape, dtype)
    try:
        return _apply_to_probes(feature_map, inputs)
    except RpbError as error:
        if feature_map.kind != "function":
            raise
        raise RpbError(
            f"{error} These were made-up {kind}; if it cannot take such, give it a few real ones, "
            "as FeatureMap(function, probe=...)."
        ) from error


def fold_into_sums(outputs: np.ndarray) -> np.ndarray:
    """Folds each row into a few sums, so that wide features do not swell the run's files.

    Sum i takes every `_MOST_SUMS`-th feature from the i-th on. What is not finite counts as 0.
    """
    rows = outputs.reshape(len(outputs), -1).astype(np.float64)
    rows = np.nan_to_num(rows, posinf=0, neginf=0)
    n_sums = min(_MOST_SUMS, rows.shape[1])
    sums = [rows[:, first::_MOST_SUMS].sum(axis=1) for first in range(n_sums)]
    return np.stack(sums, axis=1)


def _apply_to_probes(feature_map: FeatureMap, inputs: RawInputs) -> Probing:
    batch = take_raw_batch(inputs, range(len(inputs)))
    return Probing(inputs, feature_map(batch))


def _read_given_probes(probe: object, kind: RawKind) -> RawInputs:
    """Converts the user's own probe inputs, which must be two or more of this kind."""
    inputs: RawInputs | None = as_pictures(probe)
    if isinstance(probe, list | tuple) and all(isinstance(item, str) for item in probe):
        inputs = list(probe)
    elif hasattr(probe, "__array__") and np.ndim(probe) > 0:
        inputs = np.asarray(probe)
    if inputs is None or get_raw_kind(inputs) != kind or len(inputs) < 2:
        form = "an array with two or more rows" if kind == "arrays" else f"a list of some {kind}"
        raise RpbError(f"A feature map's probe must be like its inputs: give {form}.")
    return inputs


def _make_up_probes(kind: RawKind, shape: Sequence[int], dtype: str) -> RawInputs:
    """Makes four inputs, the same on every machine. Only arrays need a shape and a dtype."""
    if kind == "texts":
        return list(_PROBE_TEXTS)
    if kind == "arrays":
        return _make_fixed_noise((_N_PROBE_ROWS, *shape), dtype)

    from PIL import Image

    pictures = []
    for height, width in _PROBE_GRIDS:
        grid = Image.fromarray(_make_fixed_noise((height, width, 3), "uint8"))
        size = (_SQUARE_PIXELS * width, _SQUARE_PIXELS * height)
        pictures.append(grid.resize(size, Image.Resampling.NEAREST))
    return Pictures(tuple(pictures))


def _make_fixed_noise(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Makes values that most functions take: any byte, integers 0 and 1, or floats in (0, 1)."""
    # NumPy keeps the raw stream the same in every version. The top byte of each word is taken.
    words = np.random.PCG64(0).random_raw(math.prod(shape))
    values = (words >> 56).reshape(shape)
    if np.dtype(dtype).kind == "f":
        return ((values + 1) / 257).astype(dtype)
    if dtype == "uint8":
        return values.astype(dtype)
    return (values % 2).astype(dtype)
