"""Files of arrays: .npy, .npz, MNIST's IDX and CIFAR's, read without pickle or trust in headers."""

import dataclasses
import math
import pathlib
import struct
import tarfile
import tokenize
import zipfile
from collections.abc import Sequence
from typing import IO

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import listing, refusing
from rpb_jax.data.readers import files

_NUMPY_ERRORS = (
    *files.READ_ERRORS,
    ValueError,
    TypeError,
    SyntaxError,
    tokenize.TokenError,
)

IDX_NAMES = {
    "x": "train-images-idx3-ubyte",
    "y": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}
_IDX_DTYPES = {8: ">u1", 9: ">i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_FIX = "download or copy it again"

_CIFAR_PIXELS = (3, 32, 32)
_CIFAR_FIX = "download it again"


def read_npy(path: pathlib.Path) -> np.ndarray:
    """The array as a read-only memory map."""
    with refusing(
        _NUMPY_ERRORS, f"{path} is no complete .npy file", "save it again with numpy.save"
    ):
        with open(path, "rb") as file:
            _check_header(file, path.stat().st_size, str(path))
        return np.load(path, mmap_mode="r", allow_pickle=False)


def read_npz(
    path: pathlib.Path, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """The named arrays. `X` and Keras's `x_train` are accepted for `x`, and so on."""
    with (
        refusing(
            _NUMPY_ERRORS, f"{path} is no complete .npz file", "save it again with numpy.savez"
        ),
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
            limits.check_bytes(member.file_size, where)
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


def find_idx_files(folder: pathlib.Path) -> dict[str, pathlib.Path]:
    """The IDX files that a folder has, by the names of their arrays."""
    found = {}
    for array, name in IDX_NAMES.items():
        spellings = (name, name.replace("-idx", ".idx"), f"{name}.gz")
        if paths := [folder / s for s in spellings if (folder / s).is_file()]:
            found[array] = paths[0]
    return found


def read_idx_folder(folder: pathlib.Path) -> dict[str, np.ndarray]:
    """The training pair and, if there is one, the test pair. Images get a channel axis."""
    paths = find_idx_files(folder)
    needed = IDX_NAMES if paths.keys() & {"x_test", "y_test"} else ("x", "y")
    if absent := [IDX_NAMES[array] for array in needed if array not in paths]:
        raise RpbError(f"{folder} lacks {' and '.join(absent)}: add them, gzipped or not.")
    arrays = {array: read_idx(path) for array, path in paths.items()}
    return {name: x[..., None] if x.ndim == 3 else x for name, x in arrays.items()}


def read_idx(path: pathlib.Path) -> np.ndarray:
    errors = (*files.READ_ERRORS, struct.error, ValueError)
    with (
        refusing(errors, f"{path} is no complete IDX file", _IDX_FIX),
        files.opened(path) as file,
    ):
        zero, type_code, ndim = struct.unpack(">HBB", file.read(4))
        if zero != 0 or type_code not in _IDX_DTYPES or ndim == 0:
            raise RpbError(f"{path} does not start like an IDX file: {_IDX_FIX}.")
        shape = struct.unpack(f">{ndim}I", file.read(4 * ndim))
        dtype = np.dtype(_IDX_DTYPES[type_code])
        size = math.prod(shape) * dtype.itemsize
        limits.check_bytes(size, path)
        # In pieces, so that a false header reserves no memory; to the end, where gzip's CRC is.
        content = bytearray()
        while len(content) <= size and (piece := file.read(2**22)):
            content += piece
        if len(content) != size:
            fault = "is truncated" if len(content) < size else "is too long"
            raise RpbError(f"{path} {fault} for the shape {shape} in its header: {_IDX_FIX}.")
        values = np.frombuffer(content, dtype).reshape(shape)
        return values.astype(dtype.newbyteorder("="), copy=False)


@dataclasses.dataclass(frozen=True)
class CifarLayout:
    """A record is `label_bytes` labels, of which the last is the finest, and then the pixels."""

    archive: str
    folder: str
    train_files: tuple[str, ...]
    test_file: str
    label_bytes: int
    n_classes: int


CIFAR = {
    "cifar10": CifarLayout(
        archive="cifar-10-binary.tar.gz",
        folder="cifar-10-batches-bin",
        train_files=tuple(f"data_batch_{i}.bin" for i in range(1, 6)),
        test_file="test_batch.bin",
        label_bytes=1,
        n_classes=10,
    ),
    "cifar100": CifarLayout(
        archive="cifar-100-binary.tar.gz",
        folder="cifar-100-binary",
        train_files=("train.bin",),
        test_file="test.bin",
        label_bytes=2,
        n_classes=100,
    ),
}


def read_cifar(path: pathlib.Path, layout: CifarLayout) -> dict[str, np.ndarray]:
    """The arrays x, y, x_test and y_test. The images have the shape (32, 32, 3)."""
    names = (*layout.train_files, layout.test_file)
    errors = (*files.READ_ERRORS, tarfile.TarError)
    with refusing(errors, f"{path} is no complete copy of {layout.archive}", _CIFAR_FIX):
        if path.is_dir():
            contents = {name: (path / name).read_bytes() for name in names}
        else:
            contents = _archive_members(path, names)
    arrays = {}
    for suffix, parts in (("", layout.train_files), ("_test", (layout.test_file,))):
        records = np.concatenate(
            [_cifar_records(contents.pop(p, b""), layout, path, p) for p in parts]
        )
        arrays[f"x{suffix}"] = np.ascontiguousarray(records["pixels"].transpose(0, 2, 3, 1))
        arrays[f"y{suffix}"] = records["labels"][:, -1].copy()
    return arrays


def _archive_members(path: pathlib.Path, names: tuple[str, ...]) -> dict[str, bytes]:
    """Reads files of these names into memory. Nothing is unpacked onto the disk."""
    contents = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name in names and member.isfile() and (file := archive.extractfile(member)):
                limits.check_bytes(member.size, f"{path}: {name}")
                contents[name] = file.read()
    return contents


def _cifar_records(
    content: bytes, layout: CifarLayout, path: pathlib.Path, name: str
) -> np.ndarray:
    record = np.dtype(
        [("labels", np.uint8, (layout.label_bytes,)), ("pixels", np.uint8, _CIFAR_PIXELS)]
    )
    if content and len(content) % record.itemsize == 0:
        records = np.frombuffer(content, record)
        if records["labels"].max() < layout.n_classes:
            return records
    raise RpbError(f"In {path}, {name} is missing or damaged: {_CIFAR_FIX}.")
