"""Paths that users give, and files that are written whole or not at all."""

import contextlib
import glob
import os
import pathlib
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from typing import IO

from rpb_jax.base.errors import RpbError

# The version of the stored format that is written. `store/upgrade.py` reads the earlier ones.
FORMAT_VERSION = 5

# How much of a file's start, and of its end, is searched for the mark of a command's own output.
_BYTES_SEARCHED_AT_START = 2**24
_BYTES_SEARCHED_AT_END = 2**10

# The temporary files that this process is writing right now.
_unfinished_files: set[pathlib.Path] = set()


def resolve_path(path: object, argument: str = "a path") -> pathlib.Path:
    """The file or folder that a user means by a path. Every given path goes through here.

    A leading `~` is the home folder, since a shell does not expand it in `--flag=~/file`.

    Args:
      path: What the user gave.
      argument: What to call it if it is no path, and is refused.
    """
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or "\0" in text:
        raise RpbError(f"{argument} must be a path, not {path!r}")
    resolved = pathlib.Path(os.path.expanduser(text))
    # pathlib writes ./~ as ~, which would be the home folder if it came here again.
    return resolved.absolute() if str(resolved).startswith("~") else resolved


def check_not_an_input(output: pathlib.Path, inputs: Iterable[object]) -> None:
    """Refuses an output that is a file which the command reads, under whatever name or link.

    Args:
      output: The file to be written.
      inputs: The command's other arguments. Those that are not paths are skipped.
    """
    paths = [resolve_path(given) for given in inputs if isinstance(given, str | os.PathLike)]
    for path in paths:
        with contextlib.suppress(OSError):  # One of the two does not exist.
            if path.samefile(output):
                raise RpbError(
                    f"--output is the file of inputs {path}, which would be lost: choose another"
                )


@contextlib.contextmanager
def open_replacement(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` once it is complete and on the disk.

    Missing folders are created, and a file that is replaced keeps its permissions. The bytes go to
    a temporary file beside it, whose name no user's file has, nor any other writer's. Temporary
    files that other writers left for this path are removed. If one of those writers is still at
    work, it then fails, and says so.

    Raises:
      RpbError: If the file cannot be written. What was at `path` is then still there.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.rpb_jax.partial")
    _unfinished_files.add(partial)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_temporary_files_for(path)
        # Whoever opened the new file before it gets the old one's permissions could go on reading.
        opener = _open_for_owner_only if path.exists() else None
        with open(partial, "wb", opener=opener) as file:
            _copy_permissions(path, partial)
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
        _remove_temporary_file(partial)


def write_text(path: pathlib.Path, text: str) -> None:
    """Replaces `path` with this text, in UTF-8."""
    with open_replacement(path) as file:
        file.write(text.encode())


def remove(path: pathlib.Path) -> None:
    """Removes a file if it exists, and any half-written successor that a killed process left."""
    try:
        path.unlink(missing_ok=True)
        _remove_temporary_files_for(path)
    except OSError as error:
        raise RpbError(f"cannot remove {path} ({error.strerror})") from error


def has_mark(path: pathlib.Path, mark: bytes) -> bool:
    """Whether a file is empty, or matches the regular expression `mark` near its start or end.

    The mark is text that a command always writes, by which it knows its own earlier output. The
    result is False if the path is no file or cannot be read.
    """
    try:
        if not path.is_file():
            return False
        with open(path, "rb") as file:
            start = file.read(_BYTES_SEARCHED_AT_START)
            if not start:
                return True
            file.seek(max(file.tell(), path.stat().st_size - _BYTES_SEARCHED_AT_END))
            end = file.read()
    except OSError:
        return False
    return re.search(mark, start + end, re.DOTALL) is not None


def check_replaceable(path: pathlib.Path, mark: bytes, what: str, fix: str) -> None:
    """Refuses to let a command replace anything but an empty file or its own earlier output.

    Args:
      path: The file that the command is about to write.
      mark: A regular expression that the command's own output matches near its start or end.
      what: What that output is called in the refusal, such as "an earlier report".
      fix: What else the user can do, such as "pass --overwrite".
    """
    if os.path.lexists(path) and not has_mark(path, mark):
        raise RpbError(
            f"{path} exists and is not {what}, so replacing it may lose data: choose another "
            f"--output, or {fix}"
        )


def remove_unfinished() -> None:
    """Removes the temporary files of all writes in progress, for a process about to exit."""
    for partial in list(_unfinished_files):
        _remove_temporary_file(partial)


def _open_for_owner_only(path: str, flags: int) -> int:
    """An opener for `open`, which creates a file that only its owner may read and write."""
    return os.open(path, flags, mode=0o600)


def _copy_permissions(source: pathlib.Path, target: pathlib.Path) -> None:
    """Gives `target` the group and mode of `source`, if that exists and the file system can."""
    # Windows has no `chown`.
    with contextlib.suppress(OSError, LookupError, AttributeError):
        shutil.chown(target, group=source.stat().st_gid)
    with contextlib.suppress(OSError):
        shutil.copymode(source, target)


def _remove_temporary_files_for(path: pathlib.Path) -> None:
    """Removes the half-written files that any process meant to put in the place of `path`."""
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.*rpb_jax.partial"):
        _remove_temporary_file(abandoned)


def _remove_temporary_file(partial: pathlib.Path) -> None:
    """Removes the file if it can, and forgets that it is being written."""
    _unfinished_files.discard(partial)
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
