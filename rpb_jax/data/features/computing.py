"""Computing a feature map for many examples: once each, resumably and in bounded memory."""

import contextlib
import hashlib
import math
import os
import sys
import tempfile
from typing import TYPE_CHECKING

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.features.cache import FeatureCache, create_feature_folder, find_feature_folder
from rpb_jax.data.features.feature_map import (
    FeatureMap,
    RawBatch,
    RawInputs,
    are_nearly_equal,
    take_raw_batch,
)
from rpb_jax.data.messages import refuse_on, warn
from rpb_jax.data.pictures import Pictures

if TYPE_CHECKING:
    import tqdm

_MOST_BYTES_IN_MEMORY = 2**26
# A batch of photographs is cut short at this many pixels, some 400 MB when decoded.
_MOST_PIXELS_AT_ONCE = 10**8
# This many rows of the first batch are computed alone too, to see that their batch has no effect.
_ROWS_CHECKED_ALONE = 2


def hash_raw_inputs(x: RawInputs) -> list[bytes]:
    """Computes a SHA-256 for each example, which depends on that example alone."""
    if isinstance(x, Pictures):
        return x.digests
    if isinstance(x, list):
        return [hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest() for text in x]
    layout = f"{x.dtype.str}{x.shape[1:]}".encode()
    return [hashlib.sha256(layout + row.tobytes()).digest() for row in x]


def compute_features(
    feature_map: FeatureMap, probe_outputs: np.ndarray, x: RawInputs, keys: list[bytes]
) -> np.ndarray:
    """Returns the features of all examples, memory-mapped if they are large.

    Equal examples are computed once, and those in the cache are not computed again.

    Args:
      feature_map: The function.
      probe_outputs: The function's outputs for the few fixed inputs by which it is recognised.
        Every row must match them in shape and dtype.
      x: The raw inputs.
      keys: Their hashes, from `hash_raw_inputs`.
    """
    first_row_by_key: dict[bytes, int] = {}
    for row, key in enumerate(keys):
        first_row_by_key.setdefault(key, row)
    distinct = np.array(list(first_row_by_key.values()))
    features = _allocate_features((len(x), *probe_outputs.shape[1:]), probe_outputs.dtype)

    # A few examples would all be computed again anyway, and a single prediction must be quick.
    are_few = len(distinct) <= feature_map.n_rechecked
    uses_cache = feature_map.is_cached and not are_few
    cache_name = feature_map.cache_name(probe_outputs) if uses_cache else None
    with contextlib.closing(FeatureCache(cache_name)) as cache:
        cached = cache.fill(keys, distinct, features)
        if len(cached) and _is_cache_stale(feature_map, x, cached, features):
            warn(f"The feature map {feature_map.name!r} has changed: its cache is made anew.")
            cache.clear()
            cached = cached[:0]
        pending = np.setdiff1d(distinct, cached)
        if isinstance(x, list):  # Texts of similar length need the least padding.
            pending = pending[np.argsort([len(x[row]) for row in pending], kind="stable")]

        needs_check = not are_few
        with _make_feature_bar(feature_map.name, done=len(cached), total=len(distinct)) as bar:
            while len(pending):
                computed = _compute_next_batch(feature_map, x, pending, features)
                rows = pending[: len(computed)]
                pending = pending[len(computed) :]
                if needs_check:
                    checked = slice(_ROWS_CHECKED_ALONE)
                    feature_map.check_rows_alone(x, rows[checked], computed[checked])
                    needs_check = False
                features[rows] = computed
                cache.put([keys[row] for row in rows], computed)
                bar.update(len(rows))

    for row, key in enumerate(keys):
        first_row = first_row_by_key[key]
        if row != first_row:
            features[row] = features[first_row]
    return features


def _is_cache_stale(
    feature_map: FeatureMap, x: RawInputs, cached_rows: np.ndarray, features: np.ndarray
) -> bool:
    """Whether a few of the cached rows of `features` come out otherwise when computed again."""
    rows = np.random.default_rng(0).permutation(cached_rows)[: feature_map.n_rechecked]
    fresh: list[np.ndarray] = []
    while len(fresh) < len(rows):
        fresh.extend(_compute_next_batch(feature_map, x, rows[len(fresh) :], features))
    return not are_nearly_equal(features[rows], np.array(fresh))


def _compute_next_batch(
    feature_map: FeatureMap, x: RawInputs, rows: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """Computes as many of the first `rows` as make one batch. They must fit into `features`."""
    computed = feature_map(_take_within_memory(x, rows[: feature_map.batch_size]))
    if computed.dtype != features.dtype or computed.shape[1:] != features.shape[1:]:
        raise RpbError(
            f"The feature map {feature_map.name!r} returned rows of {features.dtype} "
            f"{features.shape[1:]} and then of {computed.dtype} {computed.shape[1:]}: give every "
            "input features of the same shape and type."
        )
    return computed


def _take_within_memory(x: RawInputs, rows: np.ndarray) -> RawBatch:
    """Takes these rows as a batch, but of large pictures only the first, and at least one."""
    if not isinstance(x, Pictures):
        return take_raw_batch(x, rows)
    pictures = []
    n_pixels = 0
    for row in rows:
        picture = x.open(row)
        pictures.append(picture)
        n_pixels += picture.width * picture.height
        if n_pixels > _MOST_PIXELS_AT_ONCE:
            break
    return pictures


def _allocate_features(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Makes an array that is not filled yet: in memory if it is small, or in a temporary file."""
    size = math.prod(shape) * dtype.itemsize
    if size <= _MOST_BYTES_IN_MEMORY:
        return np.empty(shape, dtype)
    # Beside the cache if possible, because the folder of temporary files is often in memory.
    folder = find_feature_folder()
    with contextlib.suppress(OSError):
        create_feature_folder()
    problem = f"There is no room on disk for {size / 2**30:.1f} GiB of features"
    with (
        refuse_on((OSError,), problem, "free some, or set RPB_CACHE_DIR to another folder"),
        tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None) as file,
    ):
        # Writing to a mapped file on a full disk would kill the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        return np.memmap(file, dtype, "w+", shape=shape)


def _make_feature_bar(name: str, *, done: int, total: int) -> "tqdm.tqdm":
    """Makes a progress bar that shows after two seconds, and seldom moves outside a terminal."""
    import tqdm

    seconds_between_updates = 0.2 if sys.stderr.isatty() else 30
    return tqdm.tqdm(
        desc=f"features ({name})",
        initial=done,
        total=total,
        unit=" examples",
        delay=2,
        mininterval=seconds_between_updates,
        maxinterval=seconds_between_updates,
        leave=False,
    )
