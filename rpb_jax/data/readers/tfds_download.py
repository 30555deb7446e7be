"""Downloading MNIST and Fashion-MNIST through tensorflow-datasets, without TensorFlow."""

import pathlib
import shutil
import tempfile

from rpb_jax.data.messages import refusing
from rpb_jax.data.readers import files, idx
from rpb_jax.errors import RpbError

_PROBE_SECONDS = 4


def download(name: str, folder: pathlib.Path, mirror: str | None) -> None:
    """Puts the four IDX files into `folder`.

    TFDS supplies the address, the checksums and the downloader. Its builders are not run: they
    need TensorFlow and reorder the examples, so that a run would not verify against IDX files.
    """
    import tensorflow_datasets as tfds

    builder = {
        "mnist": tfds.image_classification.MNIST,
        "fashion_mnist": tfds.image_classification.FashionMNIST,
    }[name]
    base = (mirror or builder.URL).rstrip("/")
    urls = {f"{file}.gz": f"{base}/{file}.gz" for file in idx.FILE_NAMES.values()}
    problem = f"{name} is not on this machine and cannot be downloaded from {base}"
    fix = "pass --data_dir with its four IDX files, another --mirror, or use --dataset=mnist_sample"
    _probe(next(iter(urls.values())), problem, fix)
    # TFDS raises plain `Exception`s of its own, besides those of requests and the file system.
    with refusing((Exception,), problem, fix):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            manager = tfds.download.DownloadManager(
                download_dir=scratch, url_infos=builder.url_infos, dataset_name=name
            )
            paths = manager.download(urls)
            # A mirror has no checksums, and an error page must not settle in the cache.
            for path in paths.values():
                try:
                    idx.read_file(pathlib.Path(path))
                except RpbError as error:
                    raise RpbError(f"{problem} (it sends no complete IDX files): {fix}.") from error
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
