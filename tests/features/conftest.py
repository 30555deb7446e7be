"""An empty feature cache for each test, and small folders of pictures."""

import json

import numpy as np
import pytest
from PIL import Image

from rpb_jax import data


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RPB_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "features"


@pytest.fixture
def restored():
    """An encoder as a stored run gives it back."""
    return lambda encoder: data.Encoder.from_json(json.loads(json.dumps(encoder.to_json())))


@pytest.fixture
def write_pictures():
    """Writes reddish and bluish pictures of mixed sizes into the subfolders `red` and `blue`."""

    def write(folder, n=20, seed=0):
        rng = np.random.default_rng(seed)
        for index in range(n):
            name, channel = (("red", 0), ("blue", 2))[index % 2]
            pixels = rng.integers(0, 100, (*rng.integers(10, 50, 2), 3), np.uint8)
            pixels[..., channel] += 150
            (folder / name).mkdir(parents=True, exist_ok=True)
            suffix = ("png", "JPG", "webp", "bmp", "gif")[index % 5]
            Image.fromarray(pixels).save(folder / name / f"{index:03}.{suffix}")
        return folder

    return write
