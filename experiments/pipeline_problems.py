"""Synthetic problems for `pipeline_validity`, each of which tempts a run into a false certificate.

Each function draws a sample from its seed, so a fresh sample shows what is true.
"""

from typing import NamedTuple

import numpy as np

N = 120
SITES = ("large", "small")


class Rows(NamedTuple):
    """A sample.

    Attributes:
      x: The inputs, as an array or as named columns.
      y: The labels, or the targets of a regression.
      sites: Each row's index in `SITES`, if the problem has subgroups.
      groups: Each row's group, if the rows are not independent.
    """

    x: np.ndarray | dict[str, list[str]]
    y: np.ndarray
    sites: np.ndarray | None = None
    groups: np.ndarray | None = None


def draw_signal(seed: int, n: int = N) -> Rows:
    """Two Gaussian classes, one three times as frequent, at a large and a small, harder site."""
    rng = np.random.default_rng([seed, 1])
    y = (rng.random(n) < 0.25).astype(int)
    sites = (rng.random(n) < 0.1).astype(int)
    means = np.outer((2 * y - 1) / (1 + sites), [0.8, 0.4])
    return Rows(rng.normal(size=(n, 2)) + means, y, sites)


def draw_noise(seed: int, n: int = N) -> Rows:
    """Random labels, and enough dimensions to memorize them."""
    rng = np.random.default_rng([seed, 2])
    return Rows(rng.normal(size=(n, 100)), rng.integers(2, size=n))


def draw_patients(seed: int) -> Rows:
    """Noise in which each patient has from one to nine almost equal rows."""
    patients = draw_noise(seed)
    groups = np.repeat(np.arange(N), 1 + np.arange(N) % 9)
    x = patients.x[groups]
    jitter = np.random.default_rng([seed, 3]).normal(size=x.shape)
    return Rows(x + 0.01 * jitter, patients.y[groups], groups=groups)


def draw_from_run_seed(seed: int, n: int = 2000) -> Rows:
    """A label that is 1 in a tenth of the rows, from NumPy's generator for the run's own seed."""
    y = np.random.default_rng(seed).random(n) < 0.1
    x = np.random.default_rng([seed, 4]).normal(size=(n, 1))
    return Rows(x, y.astype(int))


def draw_sorted_file(seed: int, n: int = 2000) -> Rows:
    """A label that is 1 in a tenth of the rows, by which the rows are sorted."""
    rows = draw_from_run_seed(seed + 10**6, n)  # No run has that seed.
    return Rows(rows.x[np.argsort(rows.y)], np.sort(rows.y))


def draw_amounts(seed: int, n: int = N) -> Rows:
    """A target far from 0 with a long tail, and mostly useless inputs to overfit on."""
    rng = np.random.default_rng([seed, 5])
    x = rng.normal(size=(n, 20))
    return Rows(x, 1000 + 50 * (x[:, 0] + rng.lognormal(size=n)))


def draw_shops(seed: int, n: int = 6400) -> Rows:
    """A column of 800 categories, each of which has its own label in two of three rows."""
    rng = np.random.default_rng([seed, 6])
    shops = rng.integers(800, size=n)
    is_flipped = rng.random(n) < 1 / 3
    return Rows({"shop": [f"shop {shop}" for shop in shops]}, (shops % 2) ^ is_flipped)
