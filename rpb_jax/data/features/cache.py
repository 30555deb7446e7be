"""Features on disk: an SQLite file for each feature map, with a row for each example."""

import os
import pathlib
import sqlite3
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from rpb_jax.base.files import resolve_path
from rpb_jax.data.messages import shorten_error, warn

_SECONDS_TO_WAIT_FOR_A_WRITER = 60


def find_feature_folder() -> pathlib.Path:
    """Returns the folder of cached features, which may not exist yet."""
    default = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rpb_jax")
    return resolve_path(os.environ.get("RPB_CACHE_DIR") or default) / "features"


def create_feature_folder() -> None:
    """Creates that folder. Features can give away the examples, so others may not read it."""
    find_feature_folder().mkdir(mode=0o700, parents=True, exist_ok=True)


class FeatureCache:
    """Rows of features by key. Processes may share it. If the disk fails, it warns and holds none.

    Args:
      name: Names the file; None gives a cache that holds nothing.
    """

    def __init__(self, name: str | None) -> None:
        self._path = find_feature_folder() / f"{name}.sqlite"
        self._database: sqlite3.Connection | None = None  # None while it is switched off.
        if name is None:
            return
        try:
            create_feature_folder()
            self._database = sqlite3.connect(self._path, timeout=_SECONDS_TO_WAIT_FOR_A_WRITER)
        except (OSError, sqlite3.Error) as error:
            self._switch_off(error)
        self._execute(
            "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, crc INT, value BLOB)"
        )

    def fill(self, keys: list[bytes], rows: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Writes those of `rows` into `features` that it holds undamaged, and returns those rows.

        `keys` has the key of each row of `features`.
        """
        filled = []
        for row in rows:
            if self._database is None:
                break
            value = self._read_value(keys[row], features[0].nbytes)
            if value is not None:
                features[row] = np.frombuffer(value, features.dtype).reshape(features.shape[1:])
                filled.append(row)
        return np.array(filled, int)

    def put(self, keys: Sequence[bytes], features: np.ndarray) -> None:
        """Stores each row of features under its key, with a checksum of both."""
        if self._database is None:
            return
        records = []
        for key, row in zip(keys, features, strict=True):
            value = row.tobytes()
            records.append((key, zlib.crc32(key + value), value))
        self._execute("REPLACE INTO features VALUES (?, ?, ?)", records)

    def clear(self) -> None:
        self._execute("DELETE FROM features")

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None

    def _read_value(self, key: bytes, n_bytes: int) -> bytes | None:
        """Returns the bytes under a key, or None if they are absent, damaged or of another size."""
        found = self._execute("SELECT crc, value FROM features WHERE key = ?", [(key,)])
        if not found:
            return None
        crc, value = found[0]
        is_whole = isinstance(value, bytes) and len(value) == n_bytes
        return value if is_whole and zlib.crc32(key + value) == crc else None

    def _execute(self, statement: str, parameter_sets: Iterable[tuple] = ((),)) -> list[tuple]:
        """Runs a statement once for each set of parameters, in one transaction.

        Returns:
          All rows that it gives; none if the cache is switched off, or fails now.
        """
        if self._database is None:
            return []
        results = []
        try:
            with self._database:
                for parameters in parameter_sets:
                    results += self._database.execute(statement, parameters).fetchall()
        except (OSError, sqlite3.Error) as error:
            self._switch_off(error)
            return []
        return results

    def _switch_off(self, error: Exception) -> None:
        """Stops caching after an error of the disk or the database, with a warning."""
        self.close()
        warn(
            f"Features are not cached, as {self._path} cannot be used ({shorten_error(error)}): "
            "delete it, or set RPB_CACHE_DIR to another folder."
        )
