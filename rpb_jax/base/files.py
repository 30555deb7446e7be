"""Files that are written whole or not at all."""

import contextlib
import glob
import os
import pathlib
import re
import secrets
from collections.abc import Iterator
from typing import IO

from rpb_jax.base.errors import RpbError

# What new files state. `store/upgrade.py` reads those of earlier versions.
FORMAT_VERSION = 5

_unfinished: set[pathlib.Path] = set()


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` once it is complete and on the disk.

    Missing folders are created. The temporary name is one that no user's file has, nor any other
    writer. What those left behind is removed: one that is still at work then fails, and says so.
    """
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.*rpb_jax.partial"):
        _remove(abandoned)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.rpb_jax.partial")
    _unfinished.add(partial)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        _sync_directory(path.parent)
    except OSError as error:
        raise RpbError(
            f"cannot write {path} ({error.strerror or error}): mend that, then run the same "
            "command again"
        ) from error
    finally:
        _remove(partial)


def write_text(path: pathlib.Path, text: str) -> None:
    """Replaces `path` with this text, in UTF-8."""
    with replacing(path) as file:
        file.write(text.encode())


def has_mark(path: pathlib.Path, mark: bytes) -> bool:
    """Whether the pattern by which a command knows its own output is at a file's start or end."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with open(path, "rb") as file:
                start = file.read(2**24)
                file.seek(max(file.tell(), path.stat().st_size - 2**10))
                return not start or bool(re.search(mark, start + file.read(), re.DOTALL))
    return False


def check_replaceable(path: pathlib.Path, mark: bytes, what: str, fix: str) -> None:
    """Refuses to let a command replace anything but an empty file or its own earlier output."""
    if os.path.lexists(path) and not has_mark(path, mark):
        raise RpbError(
            f"{path} exists and is not {what}, so replacing it may lose data: choose another "
            f"--output, or {fix}"
        )


def remove_unfinished() -> None:
    """Removes the temporary files of all writes in progress, for a process about to exit."""
    for partial in list(_unfinished):
        _remove(partial)


def _remove(partial: pathlib.Path) -> None:
    _unfinished.discard(partial)
    with contextlib.suppress(OSError):
        partial.unlink()


def _sync_directory(directory: pathlib.Path) -> None:
    """Makes a rename last through a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
