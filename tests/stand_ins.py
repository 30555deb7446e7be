"""Small files in place of those that the manual's reader owns or downloads."""

import importlib.util
import struct
import types

import numpy as np
from PIL import Image

from rpb_jax import data

HAS_BACKBONES = all(map(importlib.util.find_spec, ("torch", "sentence_transformers")))
RDATASETS_WITH_PRICES = """
import numpy, pandas

def data(package, name):
    speed, noise = numpy.random.default_rng(0).normal(size=(2, 1000))
    price = 2000 + 500 * speed + 90 * noise
    return pandas.DataFrame({"rownames": 0, "speed": speed, "price": price})
"""


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_mnist(folder, n=600):
    digits = data.load("mnist_sample")
    folder.mkdir()
    for split, x, y in (("train", digits.x, digits.y), ("t10k", digits.x_test, digits.y_test)):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(idx_bytes(x[:n].reshape(n, 28, 28)))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(y[:n]))
    return folder


def write_loans(path):
    incomes = np.random.default_rng(0).integers(10_000, 90_000, 60)
    rows = [f"{i},{income},{income > 40_000}" for i, income in enumerate(incomes)]
    path.write_text("\n".join(["id,income,repaid", *rows]))


def write_reviews(path):
    lines = [f"I {verb} it {i} times,{verb}" for i in range(100) for verb in ("loved", "hated")]
    path.write_text("\n".join(["review,label", *lines]))


def write_pictures(folder, n=20, seed=0):
    """Reddish and bluish pictures of mixed sizes and formats, in subfolders `red` and `blue`."""
    rng = np.random.default_rng(seed)
    for index in range(n):
        name, channel = (("red", 0), ("blue", 2))[index % 2]
        pixels = rng.integers(0, 100, (*rng.integers(10, 50, 2), 3), np.uint8)
        pixels[..., channel] += 150
        (folder / name).mkdir(parents=True, exist_ok=True)
        suffix = ("png", "JPG", "webp", "bmp", "gif")[index % 5]
        Image.fromarray(pixels).save(folder / name / f"{index:03}.{suffix}")
    return folder


def write_pets(folder):
    write_pictures(folder / "train", 40)
    write_pictures(folder / "test", 6, seed=1)
    return folder


def rdatasets():
    """The package itself installs a top-level `tests`, which would hide this one."""
    import pandas as pd

    # The rule is hard enough for a model of more rows to be clearly the better one.
    rng = np.random.default_rng(0)
    n = 5000
    usage = rng.normal(size=(12, n))
    columns = {f"usage_{index}": column for index, column in enumerate(usage)}
    columns["rownames"] = range(n)
    columns["international_plan"] = rng.choice(["no", "yes"], n, p=[0.9, 0.1])
    columns["churn"] = np.where((usage[:6] * usage[6:]).sum(0) > 0.5, "yes", "no")
    return types.SimpleNamespace(data=lambda package, name: pd.DataFrame(columns))


def prepare_tfds(root, name, *, shape, classes, splits):
    """What `tfds build` leaves. `splits(downloader)` gives each split's images and labels."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=shape),
                "label": tfds.features.ClassLabel(num_classes=classes),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
            )

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(*xy) for split, xy in splits(dl_manager).items()}

        def _generate_examples(self, images, labels):
            for index, (image, label) in enumerate(zip(images, labels, strict=True)):
                yield index, {"image": Image.fromarray(image), "label": label}

    Builder.name = name
    gcs_utils._is_gcs_disabled = True
    Builder(data_dir=root, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
