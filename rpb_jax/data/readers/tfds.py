"""Data sets from tensorflow-datasets (TFDS), without TensorFlow: downloads, and prepared sets.

For the built-in sets, TFDS supplies the addresses, the checksums and the downloader. Its builders
are not run: they need TensorFlow and reorder the examples, so that a run would not verify against
the original files. Any other set is read as TFDS has prepared it, and cached as arrays.
"""

import contextlib
import hashlib
import importlib.util
import math
import pathlib
import shutil
import tempfile
from typing import TYPE_CHECKING, Any

import numpy as np

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import refuse_on
from rpb_jax.data.readers import array_files

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo

_SECONDS_TO_REACH_A_SERVER = 4
_TFDS_BUILDERS = {
    "mnist": "MNIST",
    "fashion_mnist": "FashionMNIST",
    "kmnist": "KMNIST",
    "cifar10": "Cifar10",
    "cifar100": "Cifar100",
}


def download_originals(name: str, folder: pathlib.Path, mirror: str | None) -> None:
    """Puts a built-in set's IDX files or archive into `folder`, but only if each can be read."""
    import tensorflow_datasets as tfds

    # The class alone: making an instance would look it up in the cloud.
    builder = getattr(tfds.image_classification, _TFDS_BUILDERS[name])
    cifar = array_files.CIFAR.get(name)
    if cifar is None:
        content = "IDX files"
        file_names = [f"{file_name}.gz" for file_name in array_files.IDX_NAMES.values()]
        home = builder.URL.rstrip("/")
    else:
        content = cifar.archive
        archive_url = next(url for url in builder.url_infos if url.endswith(cifar.archive))
        home, _, archive_name = archive_url.rpartition("/")
        file_names = [archive_name]
    base = mirror.rstrip("/") if mirror else home
    urls = {file_name: f"{base}/{file_name}" for file_name in file_names}

    problem = f"{name} is not on this machine and cannot be downloaded from {base}"
    fix = f"pass --data_dir with its {content}, another --mirror, or use --dataset=mnist_sample"
    _check_reachable(urls[file_names[0]], problem, fix)
    # TFDS raises plain `Exception`s of its own, besides those of requests and the file system.
    with refuse_on((Exception,), problem, fix):
        folder.mkdir(parents=True, exist_ok=True)
        # After one download fails, the others may still write here. That must not hide the cause.
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
            manager = tfds.download.DownloadManager(
                download_dir=scratch, url_infos=builder.url_infos, dataset_name=name
            )
            paths = manager.download(urls)
            # A mirror has no checksums, and an error page must not settle in the cache.
            try:
                for path in paths.values():
                    _check_readable(pathlib.Path(path), cifar)
            except RpbError as error:
                raise RpbError(f"{problem} (it sends no complete {content}): {fix}.") from error
            for file_name, path in paths.items():
                with (
                    open(path, "rb") as source,
                    files.open_replacement(folder / file_name) as target,
                ):
                    shutil.copyfileobj(source, target)


def _check_reachable(url: str, problem: str, fix: str) -> None:
    """Refuses an address within seconds, where TFDS would retry for minutes or wait for ever."""
    import requests

    try:
        with requests.get(url, stream=True, timeout=_SECONDS_TO_REACH_A_SERVER) as response:
            status = response.status_code
    except requests.RequestException as error:
        raise RpbError(f"{problem} ({type(error).__name__}): {fix}.") from error
    if status != 200:
        raise RpbError(f"{problem} (HTTP status {status}): {fix}.")


def _check_readable(path: pathlib.Path, cifar: array_files.CifarLayout | None) -> None:
    """Refuses a file that is no complete archive of this CIFAR set or, without one, no IDX file."""
    if cifar is None:
        array_files.read_idx(path)
    else:
        array_files.read_cifar(path, cifar)


def is_prepared(name: str, root: pathlib.Path) -> bool:
    """Whether TFDS has prepared any version of a set in its folder `root`."""
    folder = _get_set_folder(name, root)
    return any(folder.glob("*/dataset_info.json")) or any(folder.glob("*/*/dataset_info.json"))


def explain_preparation(name: str, root: pathlib.Path) -> str:
    """Gives the commands that prepare a set. They avoid `tfds build`, which needs more packages."""
    # Parquet, because TFDS installs the reader of its other such format only on Linux.
    builder = f"t.builder({name!r}, data_dir={root.as_posix()!r}, file_format='parquet')"
    # A copy in TFDS's cloud bucket would come in a format that needs TensorFlow.
    config = "download_config=t.download.DownloadConfig(try_download_gcs=False)"
    return (
        "prepare it in another environment, with `pip install tensorflow tensorflow-datasets "
        'importlib_resources pillow scipy` and then `python -c "import tensorflow_datasets as t; '
        f'{builder}.download_and_prepare({config})"`'
    )


def read_prepared(name: str, root: pathlib.Path) -> dict[str, np.ndarray]:
    """Reads a prepared set from its cache, or else from TFDS's records, which it then caches.

    Returns:
      The arrays x, y and classes, and x_test and y_test if there is a labelled test split.
    """
    cache = _make_cache_path(name, root)
    with contextlib.suppress(RpbError):  # The cache may be absent or damaged.
        return array_files.read_npz(cache, ["x", "y", "classes"], ["x_test", "y_test"])

    fix = f"delete it and {explain_preparation(name, root)}"
    # TFDS and its readers raise exceptions of many kinds.
    with refuse_on((Exception,), f"The TFDS set {name} in {root} cannot be read", fix):
        arrays = _read_tfds_records(name, root, fix)
    # Shared data folders are often read-only; then every run reads the records.
    with contextlib.suppress(RpbError), files.open_replacement(cache) as file:
        np.savez(file, **arrays)
    return arrays


def _get_set_folder(name: str, root: pathlib.Path) -> pathlib.Path:
    name_without_version, _, _ = name.partition(":")
    return root / name_without_version


def _make_cache_path(name: str, root: pathlib.Path) -> pathlib.Path:
    """Makes a path that changes when the set is prepared again, or in another version."""
    folder = _get_set_folder(name, root)
    state: list[object] = [name]
    for info in sorted(folder.rglob("dataset_info.json")):
        state.append((str(info.relative_to(root)), info.stat().st_mtime_ns))
    digest = hashlib.sha256(repr(state).encode()).hexdigest()[:16]
    name_without_config = folder.relative_to(root).parts[0]
    return root / "rpb_jax" / f"{name_without_config}-{digest}.npz"


def _read_tfds_records(name: str, root: pathlib.Path, fix: str) -> dict[str, Any]:
    """Reads a prepared set's arrays with TFDS, or refuses a set that is no plain classification."""
    import tensorflow_datasets as tfds

    # From files alone: `tfds.builder` may look a name up in the cloud.
    builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=root)
    info = builder.info
    _check_classification_set(name, info)
    if not _has_random_access(info) and importlib.util.find_spec("tensorflow") is None:
        raise RpbError(f"The TFDS set {name} is stored in a format that needs TensorFlow: {fix}.")

    _, label_key = info.supervised_keys
    x, y = _read_tfds_split(builder, name, "train")
    # TFDS marks a label that is withheld with -1.
    if (y < 0).any():
        raise RpbError(f"The TFDS set {name} has examples without a label: save the rest as .npz.")
    arrays = {"classes": np.arange(info.features[label_key].num_classes), "x": x, "y": y}
    if "test" in info.splits:
        x_test, y_test = _read_tfds_split(builder, name, "test")
        if (y_test >= 0).all():
            arrays |= {"x_test": x_test, "y_test": y_test}
    return arrays


def _check_classification_set(name: str, info: "DatasetInfo") -> None:
    """Refuses a set without a train split of numbers in one fixed shape, and class labels."""
    import tensorflow_datasets as tfds

    keys = info.supervised_keys or []
    is_one_pair = len(keys) == 2 and all(isinstance(key, str) for key in keys)
    has_classes = is_one_pair and isinstance(info.features[keys[1]], tfds.features.ClassLabel)
    if not has_classes or "train" not in info.splits:
        raise RpbError(
            f"The TFDS set {name} has no train split with one input and one class label: save the "
            "part that you need as .npz."
        )
    inputs = info.features[keys[0]]
    has_fixed_shape = isinstance(inputs.shape, tuple) and None not in inputs.shape
    if not has_fixed_shape or np.dtype(inputs.np_dtype).kind not in "biuf":
        raise RpbError(
            f"The inputs of the TFDS set {name} are not numbers of one fixed shape: convert them "
            "and save them as .npz."
        )


def _has_random_access(info: "DatasetInfo") -> bool:
    """Whether a set is stored in one of the formats that TFDS reads without TensorFlow."""
    import tensorflow_datasets as tfds

    formats = tfds.core.FileFormat
    return info.file_format in (formats.ARRAY_RECORD, formats.PARQUET)


def _read_tfds_split(
    builder: "DatasetBuilder", name: str, split: str
) -> tuple[np.ndarray, np.ndarray]:
    """Reads the inputs and the labels of one split into memory, if they are within the limit."""
    import tensorflow_datasets as tfds

    info = builder.info
    input_key, label_key = info.supervised_keys
    inputs = info.features[input_key]
    n_examples = info.splits[split].num_examples
    shape = (n_examples, *inputs.shape)
    size = math.prod(shape) * np.dtype(inputs.np_dtype).itemsize
    limits.check_bytes(size, f"The {split} split of {name}")

    if _has_random_access(info):
        examples = builder.as_data_source(split=split)
    else:
        examples = tfds.as_numpy(builder.as_dataset(split=split))
    x = np.empty(shape, inputs.np_dtype)
    y = np.empty(n_examples, np.int64)
    for row, example in zip(range(n_examples), examples, strict=True):
        x[row] = example[input_key]
        y[row] = example[label_key]
    return x, y
