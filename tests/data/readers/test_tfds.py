"""The real tensorflow-datasets code, against a loopback mirror with tiny files."""

import functools
import gzip
import http.server
import importlib.util
import io
import pathlib
import re
import socket
import tarfile
import threading

import numpy as np
import pytest

from rpb_jax import RpbError, data
from tests.stand_ins import prepare_tfds

pytestmark = pytest.mark.filterwarnings("ignore:The labels in .* are not those of the published")


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fails a test whose code looks up any other host, before it can connect."""
    from tensorflow_datasets.core.utils import gcs_utils

    resolve = socket.getaddrinfo
    others = []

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


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "kmnist"])
def test_download_equals_the_idx_files_and_is_cached(tmp_path, mirror, closed_port, name):
    expected = data.prepare(data.load(tmp_path / "mirror"))
    for address in (mirror, closed_port):
        sample = data.prepare(data.load(name, data_dir=tmp_path / "tfds", mirror=address))
        assert sample.fingerprint == expected.fingerprint
        assert sample.test_fingerprint == expected.test_fingerprint


CIFAR = {
    "cifar10": ("cifar-10", "cifar-10-batches-bin", [f"data_batch_{i}" for i in range(1, 6)]),
    "cifar100": ("cifar-100", "cifar-100-binary", ["train"]),
}


def write_cifar(folder, name):
    """An archive in the published layout, with four images a file. Returns all of them."""
    prefix, inner, parts = CIFAR[name]
    parts = [*parts, "test_batch" if name == "cifar10" else "test"]
    images = np.random.default_rng(0).integers(0, 256, (4 * len(parts), 32, 32, 3), np.uint8)
    labels = np.arange(len(images)) * 7 % int(name[5:])
    coarse = [3] if name == "cifar100" else []
    records = [
        bytes([*coarse, label]) + b"".join(image[..., colour].tobytes() for colour in range(3))
        for image, label in zip(images, labels.tolist(), strict=True)
    ]
    with tarfile.open(folder / f"{prefix}-binary.tar.gz", "w:gz") as archive:
        for index, part in reversed(list(enumerate(parts))):
            content = b"".join(records[4 * index : 4 * index + 4])
            member = tarfile.TarInfo(f"{inner}/{part}.bin")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return images, labels


@pytest.mark.parametrize("name", CIFAR)
def test_cifar_is_downloaded_once_or_found(tmp_path, mirror, closed_port, name):
    images, labels = write_cifar(tmp_path / "mirror", name)
    with tarfile.open(tmp_path / "mirror" / f"{CIFAR[name][0]}-binary.tar.gz") as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    places = [("tfds", mirror), *((f, closed_port) for f in ("tfds", "mirror", "unpacked"))]
    for folder, address in places:
        dataset = data.load(name, data_dir=tmp_path / folder, mirror=address)
        np.testing.assert_array_equal(np.concatenate([dataset.x, dataset.x_test]), images)
        np.testing.assert_array_equal(np.concatenate([dataset.y, dataset.y_test]), labels)
        assert len(dataset.y_test) == 4 and len(dataset.classes) == int(name[5:])


def test_truncated_cifar_is_not_kept(tmp_path, mirror):
    write_cifar(tmp_path / "mirror", "cifar10")
    archive = tmp_path / "mirror" / "cifar-10-binary.tar.gz"
    archive.write_bytes(archive.read_bytes()[:30_000])
    with pytest.raises(RpbError, match="sends no complete cifar-10-binary"):
        data.load("cifar10", data_dir=tmp_path / "tfds", mirror=mirror)
    assert not list((tmp_path / "tfds").rglob("*.gz"))


@pytest.mark.parametrize("name", CIFAR)
def test_cifars_default_address_is_held_to_its_checksum(tmp_path, mirror, monkeypatch, name):
    import tensorflow_datasets as tfds

    write_cifar(tmp_path / "mirror", name)
    published = getattr(tfds.image_classification, name.capitalize()).url_infos
    infos = {re.sub(".*/", f"{mirror}/", url): info for url, info in published.items()}
    stand_in = type("Cifar", (), {"url_infos": infos})
    monkeypatch.setattr(tfds.image_classification, name.capitalize(), stand_in)
    with pytest.raises(RpbError, match=r"cannot be downloaded.*Artifact"):
        data.load(name, data_dir=tmp_path / "tfds")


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
    ("name", "message"),
    [("emnist/digits", "builder.'emnist/digits'"), ("kaggle:cats", "namespace")],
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


def test_version_patterns_and_dotted_configs(tmp_path, mirror):
    prepare_tiny_set(tmp_path, mirror)
    (tmp_path / "tiny_digits" / "v1.5").mkdir()
    (tmp_path / "tiny_digits" / "1.0.0").rename(tmp_path / "tiny_digits" / "v1.5" / "1.0.0")
    for name in ("tiny_digits/v1.5", "tiny_digits/v1.5:1.*.*", "tiny_digits/v1.5:*.*.*"):
        assert len(data.load(name, data_dir=tmp_path).y) == 20
    with pytest.raises(RpbError, match="cannot be read"):
        data.load("tiny_digits/v1.5:2.*.*", data_dir=tmp_path)


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="has TensorFlow")
def test_tfrecords_name_the_fix(tmp_path, mirror):
    prepare_tiny_set(tmp_path, mirror)
    info = tmp_path / "tiny_digits" / "1.0.0" / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(RpbError, match=r"needs TensorFlow.*file_format='parquet'"):
        data.load("tiny_digits", data_dir=tmp_path)
