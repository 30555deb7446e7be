"""Keeps JAX's compiled programs between commands. The Python API leaves JAX's settings alone."""

import contextlib
import glob
import os
import pathlib
import re

_FOLDER_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_DAMAGED_PROGRAM = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")


def enable_compilation_cache() -> None:
    """Gives JAX a folder in the user's cache, unless they have named one or it cannot be written.

    It must be called before JAX is imported.
    """
    if _FOLDER_VARIABLE in os.environ:
        return
    try:
        user_cache = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
        folder = pathlib.Path(user_cache, "rpb_jax", "compiled")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    if os.access(folder, os.W_OK):
        os.environ[_FOLDER_VARIABLE] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.02")


def remove_damaged_program(warning: str) -> None:
    """If this is JAX's warning of a damaged program, deletes that. JAX would never replace it."""
    damaged = _DAMAGED_PROGRAM.match(warning)
    if damaged is None or _FOLDER_VARIABLE not in os.environ:
        return
    folder = pathlib.Path(os.environ[_FOLDER_VARIABLE])
    for entry in folder.glob(f"{glob.escape(damaged[1])}-*-cache"):
        with contextlib.suppress(OSError):
            entry.unlink()
