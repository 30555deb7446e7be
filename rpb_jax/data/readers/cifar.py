"""Reading the binary version of CIFAR-10 and CIFAR-100, from its archive or its unpacked folder."""

import dataclasses
import pathlib
import tarfile

import numpy as np

from rpb_jax.data import limits
from rpb_jax.data.messages import refusing
from rpb_jax.data.readers import files
from rpb_jax.errors import RpbError

_PIXELS = (3, 32, 32)
_FIX = "download it again"


@dataclasses.dataclass(frozen=True)
class Layout:
    """A record is `label_bytes` labels, of which the last is the finest, and then the pixels."""

    archive: str
    folder: str
    train_files: tuple[str, ...]
    test_file: str
    label_bytes: int
    n_classes: int


LAYOUTS = {
    "cifar10": Layout(
        archive="cifar-10-binary.tar.gz",
        folder="cifar-10-batches-bin",
        train_files=tuple(f"data_batch_{i}.bin" for i in range(1, 6)),
        test_file="test_batch.bin",
        label_bytes=1,
        n_classes=10,
    ),
    "cifar100": Layout(
        archive="cifar-100-binary.tar.gz",
        folder="cifar-100-binary",
        train_files=("train.bin",),
        test_file="test.bin",
        label_bytes=2,
        n_classes=100,
    ),
}


def read(path: pathlib.Path, layout: Layout) -> dict[str, np.ndarray]:
    """The arrays x, y, x_test and y_test. The images have the shape (32, 32, 3)."""
    names = (*layout.train_files, layout.test_file)
    errors = (*files.READ_ERRORS, tarfile.TarError)
    with refusing(errors, f"{path} is no complete copy of {layout.archive}", _FIX):
        if path.is_dir():
            contents = {name: (path / name).read_bytes() for name in names}
        else:
            contents = _members(path, names)
    arrays = {}
    for suffix, parts in (("", layout.train_files), ("_test", (layout.test_file,))):
        records = np.concatenate([_records(contents.pop(p, b""), layout, path, p) for p in parts])
        arrays[f"x{suffix}"] = np.ascontiguousarray(records["pixels"].transpose(0, 2, 3, 1))
        arrays[f"y{suffix}"] = records["labels"][:, -1].copy()
    return arrays


def _members(path: pathlib.Path, names: tuple[str, ...]) -> dict[str, bytes]:
    """Reads files of these names into memory. Nothing is unpacked onto the disk."""
    contents = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name in names and member.isfile() and (file := archive.extractfile(member)):
                limits.check_array_bytes(member.size, f"{path}: {name}")
                contents[name] = file.read()
    return contents


def _records(content: bytes, layout: Layout, path: pathlib.Path, name: str) -> np.ndarray:
    record = np.dtype([("labels", np.uint8, (layout.label_bytes,)), ("pixels", np.uint8, _PIXELS)])
    if content and len(content) % record.itemsize == 0:
        records = np.frombuffer(content, record)
        if records["labels"].max() < layout.n_classes:
            return records
    raise RpbError(f"In {path}, {name} is missing or damaged: {_FIX}.")
