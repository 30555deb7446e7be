"""Folders of pictures as people have them."""

import numpy as np
import pytest
from PIL import Image

from rpb_jax import RpbError, RpbWarning, data
from tests.stand_ins import write_pictures


def pixels(path):
    return np.asarray(data.load_inputs(path).open(0))


def test_mixed_sizes_and_formats_become_one_shape(tmp_path, restored):
    write_pictures(tmp_path / "pets" / "Train", 40)
    write_pictures(tmp_path / "pets" / "test", 6, seed=1)
    sample = data.prepare(data.load(tmp_path / "pets", image_size=8))
    x, y = sample.train.take(np.arange(40))
    assert x.shape == (40, 8, 8, 3) and len(sample.test) == 6 and sample.n_reserved == 0
    assert sample.encoder.classes == ("blue", "red")
    np.testing.assert_array_equal(x.mean(axis=(1, 2)).argmax(axis=1), np.where(y, 0, 2))

    paths = sorted((tmp_path / "pets" / "test").glob("*/*"))
    expected = sample.test.take(np.arange(6))[0]
    for inputs in (paths, [Image.open(p) for p in paths], data.load_inputs(tmp_path / "pets/test")):
        np.testing.assert_array_equal(restored(sample.encoder).encode_inputs(inputs), expected)


def test_the_fingerprint_follows_the_pictures_and_not_the_folder(tmp_path):
    def fingerprint(folder, **options):
        return data.prepare(data.load(folder, **options)).fingerprint

    first = write_pictures(tmp_path / "a")
    second = write_pictures(tmp_path / "b")
    assert fingerprint(first) == fingerprint(second, image_size=8)
    Image.new("RGB", (9, 9), "red").save(second / "red" / "000.png")
    assert fingerprint(first) != fingerprint(second)


def test_strays_are_named_and_litter_is_not(tmp_path):
    folder = write_pictures(tmp_path / "set")
    for name in (".DS_Store", "red/._000.png", "red/Thumbs.db", "red/notes.txt", "README.md"):
        (folder / name).write_text("x")
    write_pictures(folder / ".ipynb_checkpoints", 2)
    write_pictures(folder / "blue" / "more", 1)
    (folder / "blue" / "loop").symlink_to(folder / "blue")
    with pytest.warns(RpbWarning, match=r"left out: 'README.md', 'red/notes.txt'\.$"):
        dataset = data.load(folder)
    assert dataset.y.tolist() == ["blue"] * 11 + ["red"] * 10


def test_train_may_be_a_class(tmp_path):
    folder = write_pictures(tmp_path / "vehicles")
    (folder / "red").rename(folder / "train")
    assert set(data.load(folder).y) == {"blue", "train"}


def test_test_pictures_without_labels_are_left_out(tmp_path):
    write_pictures(tmp_path / "set" / "train")
    write_pictures(tmp_path / "set" / "val", 4)
    (write_pictures(tmp_path / "other", 2) / "red").rename(tmp_path / "set" / "test")
    with pytest.warns(RpbWarning, match="'test' is left out"):
        assert len(data.load(tmp_path / "set").y_test) == 4


@pytest.mark.parametrize("keep", [0, 10, -60])
def test_a_broken_picture_is_named(tmp_path, keep):
    path = write_pictures(tmp_path / "set") / "red" / "010.png"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(RpbError, match=r"red.010\.png cannot be read"):
        data.prepare(data.load(tmp_path / "set"))


def test_a_folder_without_classes_is_refused(tmp_path):
    with pytest.raises(RpbError, match="into a subfolder"):
        data.load(write_pictures(tmp_path / "set") / "red")


def test_exif_rotation_is_applied(tmp_path):
    upright = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    Image.fromarray(np.rot90(upright)).save(tmp_path / "photo.png", exif=exif)
    np.testing.assert_array_equal(pixels(tmp_path / "photo.png"), upright)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 70, "png", (70, 70, 70)),
        ("1", 1, "png", (255, 255, 255)),
        ("I;16", 70 * 256, "png", (70, 70, 70)),
        ("F", 0.2, "tif", (51, 51, 51)),
        ("RGBA", (9, 9, 9, 0), "png", (255, 255, 255)),
        ("LA", (0, 51), "png", (204, 204, 204)),
        ("CMYK", (255, 0, 0, 0), "tif", (0, 255, 255)),
    ],
)
def test_every_mode_looks_as_in_a_viewer(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (3, 2), colour).save(tmp_path / f"picture.{suffix}")
    np.testing.assert_array_equal(pixels(tmp_path / f"picture.{suffix}"), [[expected] * 3] * 2)


def test_a_function_gets_rgb_images(tmp_path, monkeypatch):
    monkeypatch.setenv("RPB_CACHE_DIR", str(tmp_path / "cache"))

    def mean_colour(pictures):
        return np.array([np.asarray(picture).mean(axis=(0, 1)) for picture in pictures])

    dataset = data.load(write_pictures(tmp_path / "set"))
    x, y = data.prepare(dataset, feature_map=mean_colour, scaling="none").train.take(np.arange(20))
    np.testing.assert_array_equal(x.argmax(axis=1), np.where(y, 0, 2))
