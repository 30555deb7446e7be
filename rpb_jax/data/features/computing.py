"""Computing a feature map for many examples: once each, resumably and in bounded memory.

Features are kept on disk, in an SQLite file for each feature map with a row for each example.
"""

import contextlib
import math
import os
import pathlib
import sqlite3
import sys
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data.features.feature_map import FeatureMap, Raw, batch_of, nearly_equal
from rpb_jax.data.messages import first_line, refusing, warn
from rpb_jax.data.pictures import Pictures

_SECONDS_TO_WAIT_FOR_A_WRITER = 60

_MOST_BYTES_IN_MEMORY = 2**26
# A batch of photographs is cut short at this many pixels, some 400 MB when decoded.
_MOST_PIXELS_AT_ONCE = 10**8


def _cache_folder() -> pathlib.Path:
    general = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rpb_jax")
    return resolve_path(os.environ.get("RPB_CACHE_DIR") or general) / "features"


class _FeatureCache:
    """Rows of features by key. Processes may share it. If the disk fails, it warns and holds none.

    Args:
      name: Names the file; None gives a cache that holds nothing.
    """

    def __init__(self, name: str | None) -> None:
        self._path, self._is_on = _cache_folder() / f"{name}.sqlite", name is not None
        self._database: sqlite3.Connection | None = None
        self.run("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, crc INT, value BLOB)")

    def run(self, statement: str, rows: Iterable[tuple] = ((),)) -> list[tuple]:
        """The results of a statement for each row of values, in one transaction."""
        try:
            if self._is_on and self._database is None:
                # Features can give away the examples, so others may not read them.
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._database = sqlite3.connect(self._path, timeout=_SECONDS_TO_WAIT_FOR_A_WRITER)
            if self._is_on and self._database:
                with self._database:
                    return [
                        found for row in rows for found in self._database.execute(statement, row)
                    ]
        except (OSError, sqlite3.Error) as error:
            self._is_on = False
            warn(
                f"Features are not cached, as {self._path} cannot be used ({first_line(error)}): "
                "delete it, or set RPB_CACHE_DIR to another folder."
            )
        return []

    def fill(self, keys: list[bytes], rows: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Fills in those of `rows` that it holds undamaged, and returns them."""
        found = []
        for row in rows if self._is_on else ():
            for crc, value in self.run(
                "SELECT crc, value FROM features WHERE key = ?", [(keys[row],)]
            ):
                is_whole = isinstance(value, bytes) and len(value) == features[0].nbytes
                if is_whole and zlib.crc32(keys[row] + value) == crc:
                    features[row] = np.frombuffer(value, features.dtype).reshape(features.shape[1:])
                    found.append(row)
        return np.array(found, int)

    def put(self, keys: Sequence[bytes], features: np.ndarray) -> None:
        pairs = zip(keys, (row.tobytes() for row in features), strict=True)
        records = ((key, zlib.crc32(key + value), value) for key, value in pairs)
        self.run("REPLACE INTO features VALUES (?, ?, ?)", records)

    def close(self) -> None:
        if self._database is not None:
            self._database.close()


def compute_features(
    feature_map: FeatureMap, probe_outputs: np.ndarray, x: Raw, keys: list[bytes]
) -> np.ndarray:
    """The features of all examples, memory-mapped if they are large.

    Args:
      feature_map: The function.
      probe_outputs: The function's outputs for its probes, which every row must match in shape
        and dtype.
      x: The raw inputs.
      keys: Their `content_keys`.
    """
    first_rows: dict[bytes, int] = {}
    twins = np.array([first_rows.setdefault(key, row) for row, key in enumerate(keys)])
    distinct = np.array(list(first_rows.values()))
    features = _empty((len(x), *probe_outputs.shape[1:]), probe_outputs.dtype)
    # A few examples would all be computed again anyway, and a single prediction must be quick.
    are_few = len(distinct) <= feature_map.n_rechecked
    name = feature_map.cache_name(probe_outputs) if feature_map.is_cached and not are_few else None
    with contextlib.closing(_FeatureCache(name)) as cache:
        cached = cache.fill(keys, distinct, features)
        if len(cached) and _is_stale(feature_map, x, cached, features):
            warn(f"The feature map {feature_map.name!r} has changed: its cache is made anew.")
            cache.run("DELETE FROM features")
            cached = cached[:0]
        missing = np.setdiff1d(distinct, cached)
        if isinstance(x, list):  # Texts of similar length need the least padding.
            missing = missing[np.argsort([len(x[row]) for row in missing], kind="stable")]
        is_checked = are_few
        with _progress_bar(feature_map.name, done=len(cached), total=len(distinct)) as bar:
            while len(missing):
                computed = _next_batch(feature_map, x, missing, features)
                rows, missing = np.split(missing, [len(computed)])
                if not is_checked:
                    feature_map.check_rows_alone(x, rows[:2], computed[:2])
                    is_checked = True
                features[rows] = computed
                cache.put([keys[row] for row in rows], computed)
                bar.update(len(rows))
    for row in np.flatnonzero(twins != np.arange(len(x))):
        features[row] = features[twins[row]]
    return features


def _is_stale(feature_map: FeatureMap, x: Raw, rows: np.ndarray, features: np.ndarray) -> bool:
    rows = np.random.default_rng(0).permutation(rows)[: feature_map.n_rechecked]
    fresh: list[np.ndarray] = []
    while len(fresh) < len(rows):
        fresh.extend(_next_batch(feature_map, x, rows[len(fresh) :], features))
    return not nearly_equal(features[rows], np.array(fresh))


def _next_batch(
    feature_map: FeatureMap, x: Raw, rows: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """The features of as many of the first `rows` as make one batch."""
    rows = rows[: feature_map.batch_size]
    if isinstance(x, Pictures):
        batch, pixels = [], 0
        for row in rows:
            batch.append(x.open(row))
            if (pixels := pixels + math.prod(batch[-1].size)) > _MOST_PIXELS_AT_ONCE:
                break
    else:
        batch = batch_of(x, rows)
    computed = feature_map(batch)
    if (computed.dtype, computed.shape[1:]) != (features.dtype, features.shape[1:]):
        raise RpbError(
            f"The feature map {feature_map.name!r} returned rows of {features.dtype} "
            f"{features.shape[1:]} and then of {computed.dtype} {computed.shape[1:]}: give every "
            "input features of the same shape and type."
        )
    return computed


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size <= _MOST_BYTES_IN_MEMORY:
        return np.empty(shape, dtype)
    # Beside the cache if possible, because the folder of temporary files is often in memory.
    folder = _cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    problem = f"There is no room on disk for {size / 2**30:.1f} GiB of features"
    with (
        refusing((OSError,), problem, "free some, or set RPB_CACHE_DIR to another folder"),
        tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None) as file,
    ):
        # Writing to a mapped file on a full disk would kill the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        return np.memmap(file, dtype, "w+", shape=shape)


def _progress_bar(name: str, *, done: int, total: int) -> Any:
    import tqdm

    seconds = 0.2 if sys.stderr.isatty() else 30
    return tqdm.tqdm(
        desc=f"features ({name})",
        initial=done,
        total=total,
        unit=" examples",
        delay=2,
        mininterval=seconds,
        maxinterval=seconds,
        leave=False,
    )
