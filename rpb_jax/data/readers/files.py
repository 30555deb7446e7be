"""Opening files that may be gzipped, and writing files atomically."""

import contextlib
import gzip
import os
import pathlib
import uuid
import zlib
from collections.abc import Iterator
from typing import IO, cast

READ_ERRORS = (OSError, EOFError, zlib.error)


def open_unzipped(path: pathlib.Path) -> IO[bytes]:
    # Browsers unzip a download and keep its name, so the content decides.
    with open(path, "rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else open(path, "rb")


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """Yields a file that takes the place of `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
