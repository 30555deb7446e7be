"""The embedded sample, IDX folders, .npz and .npy files."""

import gzip
import io
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest

from rpb_jax import RpbError, RpbWarning, data

X = np.random.default_rng(0).normal(size=(40, 3))
Y = np.arange(40) % 2


def test_embedded_sample_is_standardised_digits(encoded):
    sample = data.prepare(data.load())
    x, y = encoded(sample)
    assert (x.shape, len(sample.test), sample.n_reserved) == ((10_000, 28, 28, 1), 2_000, 0)
    assert (x.dtype, y.dtype) == (np.float32, np.int32)
    assert x.min() == pytest.approx(-0.1307 / 0.3081)
    assert x.std() == pytest.approx(1, abs=0.01)
    # A one takes less ink than a zero: the shuffle kept images and labels together.
    assert x[y == 1].mean() < x[y == 0].mean() - 0.2
    # Stored runs hold this fingerprint.
    assert sample.fingerprint == "118eacbc87844dac46a2fcf4d2f40129613e02fc431ac60b2e9eb840c1cc2c61"


def test_arrays_need_no_heavy_imports():
    code = (
        "import sys; from rpb_jax import data; data.load();"
        "print({'jax', 'pyarrow', 'tensorflow_datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_csv_file_needs_no_library_of_another_format(save):
    path = save("a,b,label\n" + "".join(f"{i % 7}.5,{'x' * (i % 3)},{i % 2}\n" for i in range(99)))
    code = (
        f"import sys; from rpb_jax import data; data.prepare(data.load({str(path)!r}));"
        "print({'jax', 'pandas', 'pyarrow.parquet', 'python_calamine'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("zipped", [True, False])
def test_idx_folder(tmp_path, write_idx, digits, zipped):
    dataset = data.load(write_idx(tmp_path, zipped))
    np.testing.assert_array_equal(dataset.x, digits["train-images-idx3-ubyte"][..., None])
    np.testing.assert_array_equal(dataset.y_test, range(5))
    np.testing.assert_array_equal(data.load_inputs(tmp_path), dataset.x_test)


@pytest.mark.parametrize("folder", ["", "FashionMNIST/raw", "fashion_mnist"])
def test_named_idx_folder_has_constants_and_notices_other_data(tmp_path, write_idx, folder):
    write_idx(tmp_path / folder)
    with pytest.warns(RpbWarning, match="not those of the published fashion_mnist"):
        dataset = data.load("fashion_mnist", data_dir=tmp_path, mirror="http://127.0.0.1:0")
    black = data.prepare(dataset).encoder.encode_inputs(np.zeros((1, 784), np.uint8))
    np.testing.assert_allclose(black, -0.286 / 0.353, rtol=1e-6)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: content + b"x", "too long"),
        (lambda content: b"", "no complete IDX"),
        (lambda content: b"<html>" + content, "does not start like"),
        (lambda content: gzip.compress(content)[:-6], "no complete IDX"),
        (lambda content: struct.pack(">HBB3I", 0, 8, 3, 2**31, 28, 28), "over the limit"),
    ],
)
def test_damaged_idx_file(tmp_path, write_idx, damage, message):
    path = write_idx(tmp_path, zipped=False) / "train-images-idx3-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RpbError, match=message):
        data.load(tmp_path)


def test_incomplete_idx_folder(tmp_path, write_idx):
    (write_idx(tmp_path) / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(RpbError, match="lacks t10k-labels"):
        data.load(tmp_path)


def test_npz_and_npy_hold_the_same_examples(tmp_path):
    np.savez(tmp_path / "all.npz", X_train=X[:30], y_train=Y[:30], x_test=X[30:], y_test=Y[30:])
    parts = {"x": np.asfortranarray(X[:30]), "y": Y[:30], "xt": X[30:].astype(">f8"), "yt": Y[30:]}
    for name, array in parts.items():
        np.save(tmp_path / name, array)
    mapped = data.load(
        tmp_path / "x.npy",
        labels_file=tmp_path / "y.npy",
        test_file=tmp_path / "xt.npy",
        test_labels_file=tmp_path / "yt.npy",
    )
    assert isinstance(mapped.x, np.memmap)
    one = data.prepare(mapped)
    other = data.prepare(data.load(tmp_path / "all.npz"))
    assert (one.fingerprint, one.test_fingerprint) == (other.fingerprint, other.test_fingerprint)
    assert one.encoder == other.encoder


def test_memory_map_is_never_copied_whole(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (128, 512, 512))
    x[:, 0, 0] = np.arange(128)
    tracemalloc.start()
    try:
        data.prepare(data.from_arrays(x, np.arange(128) % 2)).train.take(np.arange(2))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_inputs_need_no_labels(tmp_path):
    np.savez(tmp_path / "new.npz", x=X[:1], y=np.array([None]))
    np.save(tmp_path / "new.npy", X[:1])
    for name in ("new.npz", "new.npy"):
        np.testing.assert_array_equal(data.load_inputs(tmp_path / name), X[:1])


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y.astype(object))
    np.save(tmp_path / "a.npy", X.astype(object))
    for name in ("a.npz", "a.npy"):
        with pytest.raises(RpbError, match="pickled"):
            data.load(tmp_path / name)


def test_headers_that_claim_terabytes_are_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, claim)
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    for name in ("a.npz", "a.npy"):
        with pytest.raises(RpbError, match="claims 8,000,000,000,000 bytes"):
            data.load(tmp_path / name)


def test_damaged_npz_is_refused(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=X, y=Y)
    whole = path.read_bytes()
    for content in (b"", whole[:500], whole[:400] + bytes([whole[400] ^ 1]) + whole[401:]):
        path.write_bytes(content)
        with pytest.raises(RpbError, match=r"empty|no complete \.npz"):
            data.load(path)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent.csv", {}, "no file absent.csv"),
        ("a.sav", {}, "save it as .csv"),
        ("a.npy", {}, "--labels_file"),
        ("other.npz", {}, "needs one array named x and has 'arr_0'"),
        ("a.npz", {"label_column": "y"}, "--label_column has no meaning"),
        ("mnist_sample", {"test_file": "a.npz"}, "--test_file has no meaning"),
        ("mnist_sample", {"data_dir": "."}, "--data_dir has no meaning"),
        ("a.npz", {"test_file": "a.npz"}, "the data set itself"),
        ("a.npz", {"lable_column": "y"}, "no option 'lable_column'"),
    ],
)
def test_wrong_sources_and_options(tmp_path, monkeypatch, source, options, message):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", x=X, y=Y)
    np.savez("other.npz", X)
    np.save("a.npy", X)
    (tmp_path / "a.sav").write_text("PK")
    with pytest.raises(RpbError, match=message):
        data.load(source, **options)
