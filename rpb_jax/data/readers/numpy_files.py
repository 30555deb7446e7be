"""Reading .npy and .npz files, without pickle and without trusting their headers."""

import math
import pathlib
import tokenize
import zipfile
from collections.abc import Sequence
from typing import IO

import numpy as np

from rpb_jax.data import limits
from rpb_jax.data.messages import listing, refusing
from rpb_jax.data.readers import files
from rpb_jax.errors import RpbError

_ERRORS = (
    *files.READ_ERRORS,
    ValueError,
    TypeError,
    SyntaxError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
)


def read_npy(path: pathlib.Path) -> np.ndarray:
    """The array as a read-only memory map."""
    with refusing(_ERRORS, f"{path} is no complete .npy file", "save it again with numpy.save"):
        with open(path, "rb") as file:
            _check_header(file, path.stat().st_size, str(path))
        return np.load(path, mmap_mode="r", allow_pickle=False)


def read_npz(
    path: pathlib.Path, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """The named arrays. `X` and Keras's `x_train` are accepted for `x`, and so on."""
    with (
        refusing(_ERRORS, f"{path} is no complete .npz file", "save it again with numpy.savez"),
        zipfile.ZipFile(path) as archive,
    ):
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        arrays = {}
        for name in (*required, *optional):
            matches = [key for key in members if key.lower().removesuffix("_train") == name]
            if name not in members and len(matches) != 1:
                if name in optional and not matches:
                    continue
                raise RpbError(
                    f"{path} needs one array named {name} and has {listing(members) or 'none'}: "
                    "save it with numpy.savez(file, x=..., y=...)."
                )
            member = members[name if name in members else matches[0]]
            where = f"{path}: {name}"
            limits.check_array_bytes(member.file_size, where)
            with archive.open(member) as file:
                _check_header(file, member.file_size, where)
                file.seek(0)
                arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
        return arrays


def _check_header(file: IO[bytes], file_size: int, where: str) -> None:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise RpbError(
            f"{where} holds pickled objects, which are never loaded: convert it with "
            "astype(float) or astype(str) before saving."
        )
    claimed, held = math.prod(shape) * max(dtype.itemsize, 1), file_size - file.tell()
    if claimed > held:
        raise RpbError(
            f"{where} is truncated or damaged: its header claims {claimed:,} bytes and it holds "
            f"{held:,}; copy or save it again."
        )
