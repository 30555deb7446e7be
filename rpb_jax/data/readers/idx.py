"""Reading folders of IDX files, MNIST's format."""

import math
import pathlib
import struct

import numpy as np

from rpb_jax.data import limits
from rpb_jax.data.messages import refusing
from rpb_jax.data.readers import files
from rpb_jax.errors import RpbError

FILE_NAMES = {
    "x": "train-images-idx3-ubyte",
    "y": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}
_DTYPES = {8: ">u1", 9: ">i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_FIX = "download or copy it again"


def find_files(folder: pathlib.Path) -> dict[str, pathlib.Path]:
    """The IDX files that a folder has, by the names of their arrays."""
    found = {}
    for array, name in FILE_NAMES.items():
        spellings = (name, name.replace("-idx", ".idx"), f"{name}.gz", f"{name}/{name}")
        if paths := [folder / s for s in spellings if (folder / s).is_file()]:
            found[array] = paths[0]
    return found


def read_folder(folder: pathlib.Path) -> dict[str, np.ndarray]:
    """The training pair and, if there is one, the test pair. Images get a channel axis."""
    paths = find_files(folder)
    needed = FILE_NAMES if paths.keys() & {"x_test", "y_test"} else ("x", "y")
    if absent := [FILE_NAMES[array] for array in needed if array not in paths]:
        raise RpbError(f"{folder} lacks {' and '.join(absent)}: add them, gzipped or not.")
    arrays = {array: read_file(path) for array, path in paths.items()}
    return {name: x[..., None] if x.ndim == 3 else x for name, x in arrays.items()}


def read_file(path: pathlib.Path) -> np.ndarray:
    errors = (*files.READ_ERRORS, struct.error, ValueError)
    with (
        refusing(errors, f"{path} is no complete IDX file", _FIX),
        files.open_unzipped(path) as file,
    ):
        zero, type_code, ndim = struct.unpack(">HBB", file.read(4))
        if zero != 0 or type_code not in _DTYPES or ndim == 0:
            raise RpbError(f"{path} does not start like an IDX file: {_FIX}.")
        shape = struct.unpack(f">{ndim}I", file.read(4 * ndim))
        dtype = np.dtype(_DTYPES[type_code])
        size = math.prod(shape) * dtype.itemsize
        limits.check_array_bytes(size, path)
        # In pieces, so that a false header reserves no memory; to the end, where gzip's CRC is.
        content = bytearray()
        while len(content) <= size and (piece := file.read(2**22)):
            content += piece
        if len(content) != size:
            fault = "is truncated" if len(content) < size else "is too long"
            raise RpbError(f"{path} {fault} for the shape {shape} in its header: {_FIX}.")
        values = np.frombuffer(content, dtype).reshape(shape)
        return values.astype(dtype.newbyteorder("="), copy=False)
