"""Features on disk: an SQLite file for each feature map, with a row for each example."""

import contextlib
import os
import pathlib
import sqlite3
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from rpb_jax.data.messages import first_line, warn

_SECONDS_TO_WAIT_FOR_A_WRITER = 60


def cache_folder() -> pathlib.Path:
    general = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rpb_jax")
    return pathlib.Path(os.path.expanduser(os.environ.get("RPB_CACHE_DIR") or general), "features")


class FeatureCache:
    """Bytes by key. Processes may share it. If the disk fails, it warns once and holds nothing.

    Args:
      name: Names the file; None gives a cache that holds nothing.
    """

    def __init__(self, name: str | None) -> None:
        self._database: sqlite3.Connection | None = None
        self._path = cache_folder() / f"{name}.sqlite"
        if name is None:
            return
        with self._optional():
            # Features can give away the examples, so others may not read them.
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=_SECONDS_TO_WAIT_FOR_A_WRITER)
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, crc INT, value BLOB)"
            )

    def get(self, key: bytes) -> bytes | None:
        """The bytes that were put under the key; None if they are absent or damaged."""
        if self._database is not None:
            with self._optional():
                query = "SELECT crc, value FROM features WHERE key = ?"
                for crc, value in self._database.execute(query, (key,)).fetchall():
                    if isinstance(value, bytes) and zlib.crc32(key + value) == crc:
                        return value
        return None

    def put(self, keys: Sequence[bytes], features: np.ndarray) -> None:
        """Stores a row of features under each key, all or none."""
        if self._database is not None:
            pairs = zip(keys, (row.tobytes() for row in features), strict=True)
            records = ((key, zlib.crc32(key + value), value) for key, value in pairs)
            with self._optional(), self._database:
                self._database.executemany("REPLACE INTO features VALUES (?, ?, ?)", records)

    def clear(self) -> None:
        if self._database is not None:
            with self._optional(), self._database:
                self._database.execute("DELETE FROM features")

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None

    @contextlib.contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self.close()
            warn(
                f"Features are not cached, as {self._path} cannot be used ({first_line(error)}): "
                "delete it, or set RPB_CACHE_DIR to another folder."
            )
