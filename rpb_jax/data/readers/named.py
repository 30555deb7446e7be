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
from rpb_jax.data.roles import Parts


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


def load_named(name: str, options: ReadOptions) -> Dataset:
    known = _IDX_DATASETS.get(name.removesuffix("_sample") if name in BUILT_IN else name)
    if name == "mnist_sample":
        arrays = array_files.read_npz(_EMBEDDED, list(array_files.IDX_NAMES))
    elif known:
        arrays = _idx_arrays(name, _data_dir(options), options.mirror)
    elif name in array_files.CIFAR:
        arrays = _cifar_arrays(name, _data_dir(options), options.mirror)
    else:
        arrays = _prepared_arrays(name, _data_dir(options))
    dataset = Dataset.of(name, *Parts.of(arrays), options, prefix=f"{name}: ")
    classes = tuple(arrays.get("classes", np.arange(100 if name == "cifar100" else 10)).tolist())
    return dataclasses.replace(
        dataset, classes=classes, pixel_moments=known.pixel_moments if known else None
    )


def _data_dir(options: ReadOptions) -> pathlib.Path:
    # TFDS's own default, found without the seconds that importing it takes.
    folder = options.data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if "://" in folder:
        raise RpbError(f"{folder} is not a local folder: copy the data and pass --data_dir.")
    return resolve_path(folder)


def _prepared_arrays(name: str, root: pathlib.Path) -> dict[str, np.ndarray]:
    if not _TFDS_NAME.fullmatch(name):
        raise RpbError(
            f"{name!r} is neither a file nor a data set's name: give --dataset an existing file, "
            f"{', '.join(BUILT_IN)}, or a prepared TFDS set without a namespace."
        )
    if not tfds.is_prepared(name, root):
        raise RpbError(
            f"{name!r} is no file, not one of {', '.join(BUILT_IN)}, and no TFDS set prepared in "
            f"{root}: check --dataset and --data_dir, or {tfds.how_to_prepare(name, root)}."
        )
    return tfds.read_prepared(name, root)


def _idx_arrays(name: str, root: pathlib.Path, mirror: str | None) -> dict[str, np.ndarray]:
    known, downloaded = _IDX_DATASETS[name], root / "rpb_jax" / name
    own = (root / known.torchvision_folder / "raw", root / name, root)
    folder = next(filter(array_files.find_idx_files, own), downloaded)
    if folder == downloaded and array_files.IDX_NAMES.keys() - array_files.find_idx_files(folder):
        if tfds.is_prepared(name, root):
            return tfds.read_prepared(name, root)
        tfds.download(name, folder, mirror)
    arrays = array_files.read_idx_folder(folder)
    # These sets use the same file names, so one is easily taken for another.
    crc = zlib.crc32(arrays["y"].tobytes())
    is_another = any(crc == other.labels_crc for other in _IDX_DATASETS.values())
    if crc != known.labels_crc and (known.labels_crc is not None or is_another):
        warn(f"The labels in {folder} are not those of the published {name}: check --data_dir.")
    return arrays


def _cifar_arrays(name: str, root: pathlib.Path, mirror: str | None) -> dict[str, np.ndarray]:
    layout = array_files.CIFAR[name]
    downloaded = root / "rpb_jax" / name / layout.archive
    candidates = (downloaded, root / layout.archive, root / layout.folder)
    if not (path := next((path for path in candidates if path.exists()), None)):
        if tfds.is_prepared(name, root):
            return tfds.read_prepared(name, root)
        tfds.download(name, downloaded.parent, mirror)
    return array_files.read_cifar(path or downloaded, layout)
