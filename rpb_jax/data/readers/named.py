"""Data sets that are asked for by name."""

import dataclasses
import os
import pathlib
import re
import zlib

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.dataset import Dataset, checked_dataset
from rpb_jax.data.messages import warn
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.readers import array_files, tfds


@dataclasses.dataclass(frozen=True)
class _IdxDataset:
    torchvision_folder: str
    pixel_moments: tuple[float, float]
    labels_crc: int | None


_IDX_DATASETS = {
    "mnist": _IdxDataset("MNIST", (0.1307, 0.3081), 0xBA07E8EF),
    "fashion_mnist": _IdxDataset("FashionMNIST", (0.286, 0.353), 0x2ED6E46A),
    "kmnist": _IdxDataset("KMNIST", (0.19, 0.35), None),
}
_EMBEDDED = pathlib.Path(__file__).parent.parent / "embedded" / "mnist_sample.npz"
# name[/config][:version], as in 3.*.*. TFDS would fetch and run remote code for namespace:name.
_TFDS_NAME = re.compile(r"[a-z][a-z0-9_]*(/\w[\w.+-]*)?(:(\d+|\*)(\.(\d+|\*)){2})?")

BUILT_IN = ("mnist_sample", *_IDX_DATASETS, *array_files.CIFAR)


def usable_options(name: str) -> tuple[str, ...]:
    if name == "mnist_sample":
        return ()
    return ("data_dir", "mirror") if name in BUILT_IN else ("data_dir",)


def load_named(name: str, options: ReadOptions) -> Dataset:
    if name == "mnist_sample":
        arrays = array_files.read_npz(_EMBEDDED, list(array_files.IDX_NAMES))
        return _ten_classes(name, arrays, _IDX_DATASETS["mnist"])
    root = _data_dir(options)
    if name in _IDX_DATASETS:
        return _load_idx_dataset(name, root, options)
    if name in array_files.CIFAR:
        return _load_cifar(name, root, options)
    if not _TFDS_NAME.fullmatch(name):
        raise RpbError(
            f"{name!r} is neither a file nor a data set's name: give --dataset an existing file, "
            f"{', '.join(BUILT_IN)}, or a prepared TFDS set without a namespace."
        )
    if not tfds.is_prepared(name, root):
        raise RpbError(
            f"{name!r} is no file, not one of {', '.join(BUILT_IN)}, and no TFDS set prepared in "
            f"{root}: check --dataset and --data_dir, or "
            f"{tfds.how_to_prepare(name, root)}."
        )
    return tfds.load_prepared(name, root)


def _data_dir(options: ReadOptions) -> pathlib.Path:
    # TFDS's own default, found without the seconds that importing it takes.
    folder = options.data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if "://" in folder:
        raise RpbError(f"{folder} is not a local folder: copy the data and pass --data_dir.")
    return pathlib.Path(folder).expanduser()


def _load_idx_dataset(name: str, root: pathlib.Path, options: ReadOptions) -> Dataset:
    known = _IDX_DATASETS[name]
    downloaded = root / "rpb_jax" / name
    own_folders = (known.torchvision_folder, name, name.replace("_", "-"))
    candidates = [root / own / raw for own in own_folders for raw in ("raw", "")]
    candidates += [root, root / "raw"]
    folder = next((path for path in candidates if array_files.find_idx_files(path)), downloaded)
    if folder == downloaded and len(array_files.find_idx_files(folder)) < len(
        array_files.IDX_NAMES
    ):
        if tfds.is_prepared(name, root):
            dataset = tfds.load_prepared(name, root)
            return dataclasses.replace(dataset, pixel_moments=known.pixel_moments)
        tfds.download_idx(name, folder, options.mirror)
    arrays = array_files.read_idx_folder(folder)
    # These sets use the same file names, so one is easily taken for another.
    crc = zlib.crc32(arrays["y"].tobytes())
    is_another = any(crc == other.labels_crc for other in _IDX_DATASETS.values())
    if crc != known.labels_crc and (known.labels_crc is not None or is_another):
        warn(f"The labels in {folder} are not those of the published {name}: check --data_dir.")
    return _ten_classes(name, arrays, known)


def _load_cifar(name: str, root: pathlib.Path, options: ReadOptions) -> Dataset:
    layout = array_files.CIFAR[name]
    downloaded = root / "rpb_jax" / name / layout.archive
    candidates = (downloaded, root / layout.archive, root / layout.folder)
    path = next((path for path in candidates if path.exists()), None)
    if path is None:
        if tfds.is_prepared(name, root):
            return tfds.load_prepared(name, root)
        tfds.download_cifar(name, downloaded.parent, options.mirror)
    dataset = checked_dataset(
        name, **array_files.read_cifar(path or downloaded, layout), prefix=f"{name}: "
    )
    return dataclasses.replace(dataset, classes=tuple(range(layout.n_classes)))


def _ten_classes(name: str, arrays: dict[str, np.ndarray], known: _IdxDataset) -> Dataset:
    dataset = checked_dataset(name, **arrays, prefix=f"{name}: ")
    return dataclasses.replace(dataset, classes=tuple(range(10)), pixel_moments=known.pixel_moments)
