"""Reads `--flagfile` in whatever encoding the user's editor saved it. absl knows only one."""

import os
import pathlib
from collections.abc import Iterable, Iterator

from absl import flags

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path


def expand_flag_files(arguments: Iterable[str], open_files: tuple[str, ...] = ()) -> Iterator[str]:
    """The arguments, with each `--flagfile` replaced by the flags in that file.

    Args:
      arguments: The command line, or the lines of a file.
      open_files: The files that are being expanded. One that includes itself is skipped.
    """
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals_sign, value = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        if not equals_sign:
            value = next(remaining, "")
        path = str(resolve_path(value))
        if not os.path.isfile(path):
            # Left to absl, which names an absent file, and reads a pipe only once.
            yield f"--flagfile={path}"
        elif path not in open_files:
            yield from expand_flag_files(_read_flag_file(pathlib.Path(path)), (*open_files, path))


def _read_flag_file(path: pathlib.Path) -> list[str]:
    """The lines of a file, without those that are blank or comments."""
    from rpb_jax.data import doubts, limits
    from rpb_jax.data.messages import Notes
    from rpb_jax.data.readers import files

    notes = Notes()
    try:
        with open(path, "rb") as file:
            utf8 = b"".join(
                files.read_text_blocks(
                    file, path, option=None, notes=notes, longest=limits.MAX_LINE_BYTES
                )
            )
        doubts.refuse_open_doubts(notes.doubts, {})
    except (RpbError, OSError) as error:
        raise flags.Error(f"--flagfile={path} cannot be read: save it as UTF-8") from error
    lines = utf8.decode().split("\n")
    return [line.strip() for line in lines if line.strip() and not line.startswith(("#", "//"))]
