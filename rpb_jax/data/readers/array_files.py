"""Files of arrays: .npy, .npz, MNIST's IDX and CIFAR's, read without pickle or trust in headers."""

import dataclasses
import math
import pathlib
import struct
import tarfile
import tokenize
import zipfile
from collections.abc import Collection, Sequence
from typing import IO

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import itemize, refuse_on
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
# By the type code in an IDX file's header.
_IDX_DTYPES = {8: ">u1", 9: ">i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_FIX = "download or copy it again"
_IDX_PIECE_BYTES = 2**22

_CIFAR_PIXELS = (3, 32, 32)
_CIFAR_FIX = "download it again"


def read_npy(path: pathlib.Path) -> np.ndarray:
    """Opens a .npy file as a read-only memory map."""
    problem = f"{path} is no complete .npy file"
    with refuse_on(_NUMPY_ERRORS, problem, "save it again with numpy.save"):
        with open(path, "rb") as file:
            _check_npy_header(file, path.stat().st_size, str(path))
        return np.load(path, mmap_mode="r", allow_pickle=False)


def read_npz(
    path: pathlib.Path, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Reads the named arrays of a .npz file. `X` and Keras's `x_train` serve as `x`, and so on."""
    problem = f"{path} is no complete .npz file"
    with (
        refuse_on(_NUMPY_ERRORS, problem, "save it again with numpy.savez"),
        zipfile.ZipFile(path) as archive,
    ):
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        arrays = {}
        for name in (*required, *optional):
            matches = _match_array_name(name, members)
            if not matches and name in optional:
                continue
            if len(matches) != 1:
                raise RpbError(
                    f"{path} needs one array named {name} and has {itemize(members) or 'none'}: "
                    "save it with numpy.savez(file, x=..., y=...)."
                )
            arrays[name] = _read_npz_member(archive, members[matches[0]], f"{path}: {name}")
        return arrays


def _match_array_name(name: str, stored_names: Collection[str]) -> list[str]:
    """Returns the name itself if it is stored, or else those that differ by case or by _train."""
    if name in stored_names:
        return [name]
    return [stored for stored in stored_names if stored.lower().removesuffix("_train") == name]


def _read_npz_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, where: str) -> np.ndarray:
    """Reads one array of a .npz file, after checking its size and its header."""
    limits.check_bytes(member.file_size, where)
    with archive.open(member) as file:
        _check_npy_header(file, member.file_size, where)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _check_npy_header(file: IO[bytes], file_size: int, where: str) -> None:
    """Refuses an array of pickled objects, and a header that claims more than the file holds."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise RpbError(
            f"{where} holds pickled objects, which are never loaded: convert it with "
            "astype(float) or astype(str) before saving."
        )
    claimed = math.prod(shape) * max(dtype.itemsize, 1)
    held = file_size - file.tell()
    if claimed > held:
        raise RpbError(
            f"{where} is truncated or damaged: its header claims {claimed:,} bytes and it holds "
            f"{held:,}; copy or save it again."
        )


def find_idx_files(folder: pathlib.Path) -> dict[str, pathlib.Path]:
    """Finds the IDX files that a folder has, by the names of their arrays."""
    found = {}
    for array, name in IDX_NAMES.items():
        for spelling in (name, name.replace("-idx", ".idx"), f"{name}.gz"):
            if (folder / spelling).is_file():
                found[array] = folder / spelling
                break
    return found


def read_idx_folder(folder: pathlib.Path) -> dict[str, np.ndarray]:
    """Reads x and y, and x_test and y_test if either is there. Images get a channel axis."""
    paths = find_idx_files(folder)
    has_test_files = "x_test" in paths or "y_test" in paths
    needed = list(IDX_NAMES) if has_test_files else ["x", "y"]
    absent = [IDX_NAMES[array] for array in needed if array not in paths]
    if absent:
        raise RpbError(f"{folder} lacks {' and '.join(absent)}: add them, gzipped or not.")
    arrays = {}
    for array, path in paths.items():
        values = read_idx(path)
        arrays[array] = values[..., None] if values.ndim == 3 else values
    return arrays


def read_idx(path: pathlib.Path) -> np.ndarray:
    """Reads one IDX file, compressed or not, and refuses one that does not fit its header."""
    errors = (*files.READ_ERRORS, struct.error, ValueError)
    with (
        refuse_on(errors, f"{path} is no complete IDX file", _IDX_FIX),
        files.open_unpacked(path) as file,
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
        while len(content) <= size:
            piece = file.read(_IDX_PIECE_BYTES)
            if not piece:
                break
            content += piece
        if len(content) != size:
            fault = "is truncated" if len(content) < size else "is too long"
            raise RpbError(f"{path} {fault} for the shape {shape} in its header: {_IDX_FIX}.")
        values = np.frombuffer(content, dtype).reshape(shape)
        return values.astype(dtype.newbyteorder("="), copy=False)


@dataclasses.dataclass(frozen=True)
class CifarLayout:
    """Where the binary version of a CIFAR set keeps its examples.

    Attributes:
      archive: The name of the published file.
      folder: The folder that it unpacks to.
      train_files: The files of training examples in it, in their order.
      test_file: That of the test examples.
      label_bytes: A record has this many labels, the finest last, and then its pixels.
      n_classes: The number of the finest classes.
    """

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
    """Reads x, y, x_test and y_test from CIFAR's archive or folder. Images are (32, 32, 3)."""
    names = (*layout.train_files, layout.test_file)
    errors = (*files.READ_ERRORS, tarfile.TarError)
    with refuse_on(errors, f"{path} is no complete copy of {layout.archive}", _CIFAR_FIX):
        if path.is_dir():
            contents = {name: (path / name).read_bytes() for name in names}
        else:
            contents = _read_tar_members(path, names)

    def take_split(file_names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the images and labels in these files, and frees the files' bytes."""
        records = np.concatenate(
            [_parse_cifar_file(contents.pop(name, b""), layout, path, name) for name in file_names]
        )
        channels_last = records["pixels"].transpose(0, 2, 3, 1)
        return np.ascontiguousarray(channels_last), records["labels"][:, -1].copy()

    x, y = take_split(layout.train_files)
    x_test, y_test = take_split([layout.test_file])
    return {"x": x, "y": y, "x_test": x_test, "y_test": y_test}


def _read_tar_members(path: pathlib.Path, names: tuple[str, ...]) -> dict[str, bytes]:
    """Reads an archive's files of these names into memory. Nothing is unpacked onto the disk."""
    contents = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name not in names or not member.isfile():
                continue
            file = archive.extractfile(member)
            if file is not None:
                limits.check_bytes(member.size, f"{path}: {name}")
                contents[name] = file.read()
    return contents


def _parse_cifar_file(
    content: bytes, layout: CifarLayout, path: pathlib.Path, name: str
) -> np.ndarray:
    """Returns a file's records, with the fields "labels" and "pixels", or refuses a damaged one."""
    record = np.dtype(
        [("labels", np.uint8, (layout.label_bytes,)), ("pixels", np.uint8, _CIFAR_PIXELS)]
    )
    if content and len(content) % record.itemsize == 0:
        records = np.frombuffer(content, record)
        if records["labels"].max() < layout.n_classes:
            return records
    raise RpbError(f"In {path}, {name} is missing or damaged: {_CIFAR_FIX}.")
