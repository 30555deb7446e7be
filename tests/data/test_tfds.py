"""The real tensorflow-datasets code, against a loopback mirror with tiny files."""

import functools
import gzip
import http.server
import importlib.util
import pathlib
import socket
import threading

import numpy as np
import pytest

from rpb_jax import data
from rpb_jax.errors import RpbError
from tests.stand_ins import prepare_tfds

pytestmark = pytest.mark.filterwarnings("ignore:The labels in .* are not those of the published")


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fails a test whose code looks up any other host, before it can connect."""
    from tensorflow_datasets.core.utils import gcs_utils

    resolve, others = socket.getaddrinfo, []

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror(f"{host} is not the loopback address")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield
    assert not others


@pytest.fixture
def mirror(tmp_path, write_idx):
    folder = write_idx(tmp_path / "mirror")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_download_equals_the_idx_files_and_is_cached(tmp_path, mirror, closed_port, name):
    expected = data.prepare(data.load(tmp_path / "mirror"))
    for address in (mirror, closed_port):
        sample = data.prepare(data.load(name, data_dir=tmp_path / "tfds", mirror=address))
        assert sample.fingerprint == expected.fingerprint
        assert sample.test_fingerprint == expected.test_fingerprint


def test_default_address_is_held_to_its_checksums(tmp_path, mirror, monkeypatch):
    import tensorflow_datasets as tfds

    builder = tfds.image_classification.MNIST
    infos = {url.replace(builder.URL, f"{mirror}/"): i for url, i in builder.url_infos.items()}
    stand_in = type("MNIST", (), {"URL": f"{mirror}/", "url_infos": infos})
    monkeypatch.setattr(tfds.image_classification, "MNIST", stand_in)
    with pytest.raises(RpbError, match=r"cannot be downloaded.*Artifact"):
        data.load("mnist", data_dir=tmp_path / "tfds")


def test_offline_says_what_to_do_without_retrying(tmp_path, closed_port, monkeypatch):
    import tensorflow_datasets as tfds

    # Its downloader would retry for minutes.
    monkeypatch.setattr(tfds.download, "DownloadManager", None)
    with pytest.raises(RpbError, match=r"ConnectionError.*--data_dir.*mnist_sample"):
        data.load("mnist", data_dir=tmp_path, mirror=closed_port)


def test_bad_download_is_not_cached(tmp_path, mirror, write_idx):
    with pytest.raises(RpbError, match="HTTP status 404"):
        data.load("mnist", data_dir=tmp_path / "tfds", mirror=f"{mirror}/elsewhere")
    (tmp_path / "mirror" / "t10k-labels-idx1-ubyte.gz").write_text("<html>Log in</html>")
    with pytest.raises(RpbError, match="no complete IDX"):
        data.load("mnist", data_dir=tmp_path / "tfds", mirror=mirror)
    write_idx(tmp_path / "mirror")
    assert len(data.load("mnist", data_dir=tmp_path / "tfds", mirror=mirror).y_test) == 5


@pytest.mark.parametrize(
    ("name", "message"), [("cifar10", "tfds build cifar10"), ("kaggle:cats", "namespace")]
)
def test_absent_names(tmp_path, name, message):
    with pytest.raises(RpbError, match=message):
        data.load(name, data_dir=tmp_path)


def prepare_tiny_set(root, mirror):
    def numbered_images(path):
        pixels = np.frombuffer(gzip.decompress(pathlib.Path(path).read_bytes())[16:], np.uint8)
        images = pixels.reshape(-1, 28, 28)
        return images, range(len(images))

    def splits(downloader):
        urls = {"train": "train-images-idx3-ubyte.gz", "test": "t10k-images-idx3-ubyte.gz"}
        paths = downloader.download({split: f"{mirror}/{url}" for split, url in urls.items()})
        return {split: numbered_images(path) for split, path in paths.items()}

    prepare_tfds(root, "tiny_digits", shape=(28, 28, 1), classes=21, splits=splits)


def test_prepared_set_is_read_and_cached(tmp_path, mirror, digits):
    root = tmp_path / "tfds"
    prepare_tiny_set(root, mirror)
    dataset = data.load("tiny_digits", data_dir=root)
    assert sorted(dataset.y) == list(range(20)) and len(dataset.y_test) == 5
    np.testing.assert_array_equal(dataset.x[..., 0], digits["train-images-idx3-ubyte"][dataset.y])
    assert data.prepare(dataset).encoder.classes == tuple(range(21))

    [cache] = (root / "rpb_jax").iterdir()
    cache.write_bytes(cache.read_bytes()[:100])
    np.testing.assert_array_equal(data.load("tiny_digits", data_dir=root).x, dataset.x)
    for records in root.glob("tiny_digits/*/*.array_record*"):
        records.unlink()
    np.testing.assert_array_equal(data.load("tiny_digits", data_dir=root).x, dataset.x)
    with pytest.raises(RpbError, match="cannot be read"):
        data.load("tiny_digits:1.0.0", data_dir=root)


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="has TensorFlow")
def test_tfrecords_name_the_fix(tmp_path, mirror):
    prepare_tiny_set(tmp_path, mirror)
    info = tmp_path / "tiny_digits" / "1.0.0" / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(RpbError, match=r"needs TensorFlow.*--file_format=array_record"):
        data.load("tiny_digits", data_dir=tmp_path)
