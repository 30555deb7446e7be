"""Paths that users give, and files that are written whole or not at all."""

import contextlib
import functools
import glob
import os
import pathlib
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from rpb_jax.base.errors import RpbError

# What new files state. `store/upgrade.py` reads those of earlier versions.
FORMAT_VERSION = 5

_unfinished: set[pathlib.Path] = set()


def resolve_path(path: object, argument: str = "a path") -> pathlib.Path:
    """The file or folder that a user means by a path. Every given path goes through here.

    A leading `~` is the home folder, since a shell does not expand it in `--flag=~/file`.

    Args:
      path: What the user gave.
      argument: What to call it in a refusal.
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
def replacing(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` once it is complete and on the disk.

    Missing folders are created, and a file that is replaced keeps its permissions. The temporary
    name is one that no user's file has, nor any other writer. What those left behind is removed:
    one that is still at work then fails, and says so.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.rpb_jax.partial")
    _unfinished.add(partial)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path)
        with open(partial, "wb", opener=_private_if(path.exists())) as file:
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
        _remove(partial)


def write_text(path: pathlib.Path, text: str) -> None:
    """Replaces `path` with this text, in UTF-8."""
    with replacing(path) as file:
        file.write(text.encode())


def remove(path: pathlib.Path) -> None:
    """Removes a file if it exists, and any half-written successor that a killed process left."""
    try:
        path.unlink(missing_ok=True)
        _remove_abandoned(path)
    except OSError as error:
        raise RpbError(f"cannot remove {path} ({error.strerror})") from error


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


def _private_if(is_private: bool) -> Callable[[str, int], int]:
    """An opener for `open`. Whoever opened a new file before its `chmod` could go on reading."""
    return functools.partial(os.open, mode=0o600 if is_private else 0o666)


def _copy_permissions(source: pathlib.Path, target: pathlib.Path) -> None:
    """Gives `target` the group and mode of `source`, if that exists and the file system can."""
    with contextlib.suppress(OSError, LookupError, AttributeError):
        shutil.chown(target, group=source.stat().st_gid)
    with contextlib.suppress(OSError):
        shutil.copymode(source, target)


def _remove_abandoned(path: pathlib.Path) -> None:
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.*rpb_jax.partial"):
        _remove(abandoned)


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
