"""An empty feature cache for each test."""

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RPB_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "features"
