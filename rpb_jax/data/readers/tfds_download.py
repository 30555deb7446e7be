"""Downloading the built-in data sets through tensorflow-datasets (TFDS), without TensorFlow.

TFDS supplies the addresses, the checksums and the downloader. Its builders are not run: they need
TensorFlow and reorder the examples, so that a run would not verify against the original files.
"""

import functools
import pathlib
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

from rpb_jax import files
from rpb_jax.data.messages import refusing
from rpb_jax.data.readers import cifar, idx
from rpb_jax.errors import RpbError

_PROBE_SECONDS = 4
_BUILDERS = {
    "mnist": "MNIST",
    "fashion_mnist": "FashionMNIST",
    "kmnist": "KMNIST",
    "cifar10": "Cifar10",
    "cifar100": "Cifar100",
}


def download_idx(name: str, folder: pathlib.Path, mirror: str | None) -> None:
    """Puts the four IDX files of mnist, fashion_mnist or kmnist into `folder`."""
    builder = _builder(name)
    urls = [f"{builder.URL.rstrip('/')}/{file}.gz" for file in idx.FILE_NAMES.values()]
    _download(name, urls, folder, mirror, content="IDX files", check=idx.read_file)


def download_cifar(name: str, folder: pathlib.Path, mirror: str | None) -> None:
    """Puts the archive of cifar10 or cifar100 into `folder`."""
    layout = cifar.LAYOUTS[name]
    urls = [url for url in _builder(name).url_infos if url.endswith(layout.archive)][:1]
    check = functools.partial(cifar.read, layout=layout)
    _download(name, urls, folder, mirror, content=layout.archive, check=check)


def _builder(name: str) -> Any:
    """TFDS's class for the data set. Making an instance would look it up in the cloud."""
    import tensorflow_datasets as tfds

    return getattr(tfds.image_classification, _BUILDERS[name])


def _download(
    name: str,
    urls: list[str],
    folder: pathlib.Path,
    mirror: str | None,
    *,
    content: str,
    check: Callable[[pathlib.Path], object],
) -> None:
    """Downloads files that share a folder URL, and keeps them only if `check` can read each."""
    import tensorflow_datasets as tfds

    base = mirror.rstrip("/") if mirror else urls[0].rpartition("/")[0]
    sources = {file: f"{base}/{file}" for file in (url.rpartition("/")[2] for url in urls)}
    problem = f"{name} is not on this machine and cannot be downloaded from {base}"
    fix = f"pass --data_dir with its {content}, another --mirror, or use --dataset=mnist_sample"
    _probe(next(iter(sources.values())), problem, fix)
    # TFDS raises plain `Exception`s of its own, besides those of requests and the file system.
    with refusing((Exception,), problem, fix):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            manager = tfds.download.DownloadManager(
                download_dir=scratch, url_infos=_builder(name).url_infos, dataset_name=name
            )
            paths = manager.download(sources)
            # A mirror has no checksums, and an error page must not settle in the cache.
            for path in paths.values():
                try:
                    check(pathlib.Path(path))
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
