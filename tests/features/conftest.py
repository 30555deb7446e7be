"""An empty feature cache for each test, and encoders as they are stored."""

import json

import pytest

from rpb_jax import data


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RPB_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "features"


@pytest.fixture
def restored():
    """An encoder as a stored run gives it back."""
    return lambda encoder: data.Encoder.from_json(json.loads(json.dumps(encoder.to_json())))
