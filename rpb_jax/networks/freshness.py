"""Tells weights that an initialiser has just drawn from weights that were trained.

It is a guess, which only chooses σ₀. It never replaces the declaration `never_saw_data`.
"""

import collections
import math

import numpy as np

from rpb_jax.trees import PyTree, by_path

# In standard deviations of a test's statistic under independent draws.
_SIGNIFICANT = 6
_LARGEST_SIDE = 256


def look_fresh(params: PyTree) -> bool:
    """Whether every layer looks as Flax's, Haiku's or Equinox's initialisers leave it."""
    layers = collections.defaultdict(list)
    for path, leaf in by_path(params).items():
        if np.size(leaf) > 1 and np.ptp(leaf) > 0:
            layers[path.rpartition("/")[0]].append(np.squeeze(np.asarray(leaf, np.float64)))
    return all(map(_layer_looks_fresh, layers.values()))


def _layer_looks_fresh(arrays: list[np.ndarray]) -> bool:
    """`arrays` are those of one layer that are not constant."""
    if not all(map(_looks_independent, arrays)):
        return False
    if len(arrays) == 1 or all(array.ndim > 1 for array in arrays):
        return True
    # Biases start constant, unless the whole layer is uniform. Training blurs its sharp edge.
    return all(map(_looks_uniform, arrays))


def _looks_independent(array: np.ndarray) -> bool:
    """Whether the entries could be independent draws around zero, at an initialiser's scale."""
    if np.mean(array == 0) > 0.1 or abs(array.sum()) > _SIGNIFICANT * np.linalg.norm(array):
        return False
    # Embeddings have the widest of the usual distributions, the standard normal.
    if _root_mean_square(array) > 1.1 + 2 / math.sqrt(array.size):
        return False
    if array.ndim == 1:
        return True
    # Libraries differ in whether a layer's outputs are the first axis or the last.
    views = array.reshape(len(array), -1), array.reshape(-1, array.shape[-1])
    return not any(map(_is_correlated, views))


def _is_correlated(matrix: np.ndarray) -> bool:
    """Whether its columns overlap more than they would with random signs."""
    matrix = (matrix if len(matrix) >= matrix.shape[1] else matrix.T)[:, :_LARGEST_SIDE]
    pairs = np.triu_indices(matrix.shape[1], 1)
    overlaps = (matrix.T @ matrix)[pairs] ** 2
    expected = (matrix.T**2 @ matrix**2)[pairs]
    return overlaps.sum() - expected.sum() > _SIGNIFICANT * math.sqrt(2) * np.linalg.norm(expected)


def _looks_uniform(array: np.ndarray) -> bool:
    edge = math.sqrt(3) * _root_mean_square(array)
    return np.abs(array).max() <= edge * (1 + 2.5 / math.sqrt(array.size))


def _root_mean_square(array: np.ndarray) -> float:
    return math.sqrt(np.mean(array**2))
