"""Small files for the tests of readers, and encoders as they are stored."""

import gzip
import json

import numpy as np
import pytest

from rpb_jax import data
from tests.helpers import hold_shuffle
from tests.stand_ins import idx_bytes


@pytest.fixture
def encoded():
    """All of a sample's training examples, encoded."""
    return lambda sample: sample.train.take(np.arange(len(sample.train)))


@pytest.fixture
def shuffle(monkeypatch):
    """Holds the shuffle fixed whatever the data, and gives the source row at each position."""

    def order(n):
        return np.random.default_rng(1).permutation(n)

    hold_shuffle(monkeypatch, order)
    return order


@pytest.fixture
def save(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def digits():
    rng = np.random.default_rng(0)
    return {
        "train-images-idx3-ubyte": rng.integers(0, 256, (20, 28, 28), np.uint8),
        "train-labels-idx1-ubyte": np.arange(20, dtype=np.uint8) % 10,
        "t10k-images-idx3-ubyte": rng.integers(0, 256, (5, 28, 28), np.uint8),
        "t10k-labels-idx1-ubyte": np.arange(5, dtype=np.uint8),
    }


@pytest.fixture
def write_idx(digits):
    def write(folder, zipped=True):
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in digits.items():
            content = idx_bytes(array)
            if zipped:
                name = f"{name}.gz"
                content = gzip.compress(content)
            (folder / name).write_bytes(content)
        return folder

    return write


@pytest.fixture
def restored():
    """An encoder as a stored run gives it back."""
    return lambda encoder: data.Encoder.from_json(json.loads(json.dumps(encoder.to_json())))
