"""The presets, unchanged, on a small table, on few images and on wide inputs."""

import functools
from typing import Any

import numpy as np
from absl import app
from sklearn import datasets

import rpb_jax
from experiments import common

WAYS = {
    "fast": {"preset": "fast"},
    "tight": {"preset": "tight"},
    "holdout": {"preset": "tight", "method": "holdout"},
}


def wide(n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Two Gaussian classes in 5,000 dimensions, each of which says very little."""
    direction = np.random.default_rng(0).normal(size=5000) * 0.05
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n)
    return (rng.normal(size=(n, 5000)) + np.outer(2 * y - 1, direction)).astype(np.float32), y


def problems() -> dict[str, Any]:
    x, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return {
        "600 rows of 64 columns (scikit-learn's digits)": (
            x[order[:600]],
            y[order[:600]],
            x[order[600:]],
            y[order[600:]],
        ),
        "569 rows of 30 columns (breast cancer)": datasets.load_breast_cancer(return_X_y=True),
        "2,000 Fashion-MNIST images": common.rows(common.load("fashion_mnist"), 0, 2000),
        "2,000 rows of 5,000 columns (synthetic)": (*wide(2000, 1), *wide(2000, 2)),
    }


def certified(data: Any) -> dict[str, Any]:
    return {
        way: common.summary(rpb_jax.train(data, **settings).certificate)
        for way, settings in WAYS.items()
    }


def main(_: list[str]) -> None:
    results = common.Results("presets/other_data")
    for name, data in problems().items():
        results.entry(name, functools.partial(certified, data))


if __name__ == "__main__":
    app.run(main)
