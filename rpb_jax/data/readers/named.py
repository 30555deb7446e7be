"""Data sets that are asked for by name."""

import dataclasses
import os
import pathlib
import re
import zlib

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.messages import warn
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import array_files, tfds
from rpb_jax.data.roles import split_arrays


@dataclasses.dataclass(frozen=True)
class _IdxDataset:
    """A data set that is published as IDX files.

    Attributes:
      torchvision_folder: The folder in which torchvision keeps it.
      pixel_moments: The mean and standard deviation of its pixels, from 0 to 1.
      labels_crc: The CRC-32 of its training labels, if that is known.
    """

    torchvision_folder: str
    pixel_moments: tuple[float, float]
    labels_crc: int | None


_IDX_DATASETS = {
    "mnist": _IdxDataset("MNIST", pixel_moments=(0.1307, 0.3081), labels_crc=0xBA07E8EF),
    "fashion_mnist": _IdxDataset(
        "FashionMNIST", pixel_moments=(0.286, 0.353), labels_crc=0x2ED6E46A
    ),
    "kmnist": _IdxDataset("KMNIST", pixel_moments=(0.19, 0.35), labels_crc=None),
}
_MNIST_SAMPLE_PATH = pathlib.Path(__file__).parent.parent / "embedded" / "mnist_sample.npz"
# name[/config][:version], as in 3.*.*. TFDS would fetch and run remote code for namespace:name.
_TFDS_NAME = re.compile(r"[a-z][a-z0-9_]*(/\w[\w.+-]*)?(:(\d+|\*)(\.(\d+|\*)){2})?")

BUILT_IN_DATASETS = ("mnist_sample", *_IDX_DATASETS, *array_files.CIFAR)


def load_named(name: str, options: ReadOptions) -> Dataset:
    """Reads a built-in data set, which is downloaded if need be, or one that TFDS has prepared."""
    pixel_moments = None
    if name == "mnist_sample":
        arrays = array_files.read_npz(_MNIST_SAMPLE_PATH, list(array_files.IDX_NAMES))
        pixel_moments = _IDX_DATASETS["mnist"].pixel_moments
    elif name in _IDX_DATASETS:
        arrays = _read_idx_dataset(name, _find_data_dir(options), options.mirror)
        pixel_moments = _IDX_DATASETS[name].pixel_moments
    elif name in array_files.CIFAR:
        arrays = _read_cifar_dataset(name, _find_data_dir(options), options.mirror)
    else:
        arrays = _read_tfds_dataset(name, _find_data_dir(options))

    if "classes" in arrays:
        classes = tuple(arrays["classes"].tolist())
    else:
        classes = tuple(range(100 if name == "cifar100" else 10))
    train, test = split_arrays(arrays)
    dataset = Dataset.of(name, train, test, options, prefix=f"{name}: ")
    return dataclasses.replace(dataset, classes=classes, pixel_moments=pixel_moments)


def _find_data_dir(options: ReadOptions) -> pathlib.Path:
    # TFDS's own default, found without the seconds that importing it takes.
    folder = options.data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if "://" in folder:
        raise RpbError(f"{folder} is not a local folder: copy the data and pass --data_dir.")
    return resolve_path(folder)


def _read_tfds_dataset(name: str, root: pathlib.Path) -> dict[str, np.ndarray]:
    """Reads a set that is not built in. The name may be a mistyped path, so refusals say so."""
    built_in = ", ".join(BUILT_IN_DATASETS)
    if not _TFDS_NAME.fullmatch(name):
        raise RpbError(
            f"{name!r} is neither a file nor a data set's name: give --dataset an existing file, "
            f"{built_in}, or a prepared TFDS set without a namespace."
        )
    if not tfds.is_prepared(name, root):
        raise RpbError(
            f"{name!r} is no file, not one of {built_in}, and no TFDS set prepared in {root}: "
            f"check --dataset and --data_dir, or {tfds.explain_preparation(name, root)}."
        )
    return tfds.read_prepared(name, root)


def _read_idx_dataset(name: str, root: pathlib.Path, mirror: str | None) -> dict[str, np.ndarray]:
    """Reads the first there is of: the user's IDX files, an earlier download, and TFDS's copy.

    Without any of these, it downloads the files.
    """
    users_folders = (root / _IDX_DATASETS[name].torchvision_folder / "raw", root / name, root)
    for folder in users_folders:
        if array_files.find_idx_files(folder):
            return _read_and_check_idx_folder(name, folder)

    folder = root / "rpb_jax" / name
    is_downloaded = array_files.find_idx_files(folder).keys() == array_files.IDX_NAMES.keys()
    if not is_downloaded:
        if tfds.is_prepared(name, root):
            return tfds.read_prepared(name, root)
        tfds.download_originals(name, folder, mirror)
    return _read_and_check_idx_folder(name, folder)


def _read_and_check_idx_folder(name: str, folder: pathlib.Path) -> dict[str, np.ndarray]:
    """Reads IDX files, and warns if their labels are not those of the named set.

    These sets use the same file names, so one is easily taken for another.
    """
    arrays = array_files.read_idx_folder(folder)
    crc = zlib.crc32(arrays["y"].tobytes())
    published_crc = _IDX_DATASETS[name].labels_crc
    if published_crc is None:
        is_another_set = any(crc == other.labels_crc for other in _IDX_DATASETS.values())
    else:
        is_another_set = crc != published_crc
    if is_another_set:
        warn(f"The labels in {folder} are not those of the published {name}: check --data_dir.")
    return arrays


def _read_cifar_dataset(name: str, root: pathlib.Path, mirror: str | None) -> dict[str, np.ndarray]:
    """Reads the first there is of: an earlier download, the user's binary version, and TFDS's copy.

    Without any of these, it downloads the archive.
    """
    layout = array_files.CIFAR[name]
    downloaded = root / "rpb_jax" / name / layout.archive
    for path in (downloaded, root / layout.archive, root / layout.folder):
        if path.exists():
            return array_files.read_cifar(path, layout)
    if tfds.is_prepared(name, root):
        return tfds.read_prepared(name, root)
    tfds.download_originals(name, downloaded.parent, mirror)
    return array_files.read_cifar(downloaded, layout)
