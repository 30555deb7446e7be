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
from typing import Any

import numpy as np

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import refusing
from rpb_jax.data.readers import array_files

_PROBE_SECONDS = 4
_BUILDERS = {
    "mnist": "MNIST",
    "fashion_mnist": "FashionMNIST",
    "kmnist": "KMNIST",
    "cifar10": "Cifar10",
    "cifar100": "Cifar100",
}


def download(name: str, folder: pathlib.Path, mirror: str | None) -> None:
    """Puts a built-in set's IDX files or archive into `folder`, but only if each can be read."""
    import tensorflow_datasets as tfds

    # The class alone: making an instance would look it up in the cloud.
    builder = getattr(tfds.image_classification, _BUILDERS[name])
    if layout := array_files.CIFAR.get(name):
        urls = [url for url in builder.url_infos if url.endswith(layout.archive)][:1]
    else:
        urls = [f"{builder.URL.rstrip('/')}/{file}.gz" for file in array_files.IDX_NAMES.values()]
    content = layout.archive if layout else "IDX files"
    base = mirror.rstrip("/") if mirror else urls[0].rpartition("/")[0]
    sources = {file: f"{base}/{file}" for file in (url.rpartition("/")[2] for url in urls)}
    problem = f"{name} is not on this machine and cannot be downloaded from {base}"
    fix = f"pass --data_dir with its {content}, another --mirror, or use --dataset=mnist_sample"
    _probe(next(iter(sources.values())), problem, fix)
    # TFDS raises plain `Exception`s of its own, besides those of requests and the file system.
    with refusing((Exception,), problem, fix):
        folder.mkdir(parents=True, exist_ok=True)
        # After one download fails, the others may still write here. That must not hide the cause.
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
            manager = tfds.download.DownloadManager(
                download_dir=scratch, url_infos=builder.url_infos, dataset_name=name
            )
            paths = manager.download(sources)
            # A mirror has no checksums, and an error page must not settle in the cache.
            for path in map(pathlib.Path, paths.values()):
                try:
                    array_files.read_cifar(path, layout) if layout else array_files.read_idx(path)
                except RpbError as error:
                    raise RpbError(f"{problem} (it sends no complete {content}): {fix}.") from error
            for file_name, path in paths.items():
                with open(path, "rb") as source, files.replacing(folder / file_name) as target:
                    shutil.copyfileobj(source, target)


def _probe(url: str, problem: str, fix: str) -> None:
    """Fails within seconds where TFDS would retry for minutes, or wait for ever."""
    import requests

    try:
        with requests.get(url, stream=True, timeout=_PROBE_SECONDS) as response:
            status = response.status_code
    except requests.RequestException as error:
        raise RpbError(f"{problem} ({type(error).__name__}): {fix}.") from error
    if status != 200:
        raise RpbError(f"{problem} (HTTP status {status}): {fix}.")


def is_prepared(name: str, root: pathlib.Path) -> bool:
    folder = root / name.partition(":")[0]
    return any(folder.glob("*/dataset_info.json")) or any(folder.glob("*/*/dataset_info.json"))


def how_to_prepare(name: str, root: pathlib.Path) -> str:
    """The way out for a set that is not prepared. `tfds build` needs more packages to start."""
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
    """The arrays x, y and classes, and x_test and y_test if there is a labelled test split."""
    cache = _cache_path(name, root)
    try:
        return array_files.read_npz(cache, ["x", "y", "classes"], ["x_test", "y_test"])
    except RpbError:  # absent or damaged
        fix = f"delete it and {how_to_prepare(name, root)}"
        # TFDS and its readers raise exceptions of many kinds.
        with refusing((Exception,), f"The TFDS set {name} in {root} cannot be read", fix):
            arrays = _from_records(name, root, fix)
        # Shared data folders are often read-only; then every run reads the records.
        with contextlib.suppress(RpbError), files.replacing(cache) as file:
            np.savez(file, **arrays)
        return arrays


def _cache_path(name: str, root: pathlib.Path) -> pathlib.Path:
    """A name that changes when the set is prepared again, or in another version."""
    folder = root / name.partition(":")[0]
    infos = sorted(folder.rglob("dataset_info.json"))
    state = [name, *((str(p.relative_to(root)), p.stat().st_mtime_ns) for p in infos)]
    digest = hashlib.sha256(repr(state).encode()).hexdigest()[:16]
    return root / "rpb_jax" / f"{folder.relative_to(root).parts[0]}-{digest}.npz"


def _from_records(name: str, root: pathlib.Path, fix: str) -> dict[str, Any]:
    import tensorflow_datasets as tfds

    # From files alone: `tfds.builder` may look a name up in the cloud.
    builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=root)
    info = builder.info
    keys = info.supervised_keys
    if not (
        keys
        and len(keys) == 2
        and all(isinstance(key, str) for key in keys)
        and isinstance(info.features[keys[1]], tfds.features.ClassLabel)
        and "train" in info.splits
    ):
        raise RpbError(
            f"The TFDS set {name} has no train split with one input and one class label: save the "
            "part that you need as .npz."
        )
    inputs = info.features[keys[0]]
    if (
        not isinstance(inputs.shape, tuple)
        or None in inputs.shape
        or np.dtype(inputs.np_dtype).kind not in "biuf"
    ):
        raise RpbError(
            f"The inputs of the TFDS set {name} are not numbers of one fixed shape: convert them "
            "and save them as .npz."
        )
    file_format = tfds.core.FileFormat
    random_access = info.file_format in (file_format.ARRAY_RECORD, file_format.PARQUET)
    if not random_access and importlib.util.find_spec("tensorflow") is None:
        raise RpbError(f"The TFDS set {name} is stored in a format that needs TensorFlow: {fix}.")

    arrays = {"classes": np.arange(info.features[keys[1]].num_classes)}
    for split, suffix in (("train", ""), ("test", "_test")):
        if split not in info.splits:
            continue
        shape = (info.splits[split].num_examples, *inputs.shape)
        size = math.prod(shape) * np.dtype(inputs.np_dtype).itemsize
        limits.check_bytes(size, f"The {split} split of {name}")
        if random_access:
            examples = builder.as_data_source(split=split)
        else:
            examples = tfds.as_numpy(builder.as_dataset(split=split))
        x, y = np.empty(shape, inputs.np_dtype), np.empty(shape[0], np.int64)
        for row, example in zip(range(shape[0]), examples, strict=True):
            x[row], y[row] = example[keys[0]], example[keys[1]]
        # TFDS marks a label that is withheld with -1.
        if (y >= 0).all():
            arrays |= {f"x{suffix}": x, f"y{suffix}": y}
        elif split == "train":
            raise RpbError(
                f"The TFDS set {name} has examples without a label: save the rest as .npz."
            )
    return arrays
