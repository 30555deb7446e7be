"""Guesses from their values whether weights were just initialised, or have been trained.

The guess only sets the width of the first prior. It is no check that weights never saw the data.
"""

import collections
import math

import numpy as np

from rpb_jax.base.trees import PyTree, flatten_by_path

# A test's statistic must be this many of its standard deviations under independent draws.
_SIGNIFICANT_DEVIATIONS = 6
# At most this many columns of a matrix are compared with each other.
_MOST_COMPARED_COLUMNS = 256
# An array with a larger share of exact zeros was not drawn by one of the usual initialisers.
_LARGEST_SHARE_OF_ZEROS = 0.1


def are_weights_untrained(params: PyTree) -> bool:
    """Whether every layer looks as Flax's, Haiku's or Equinox's initialisers leave it."""
    arrays_by_layer = collections.defaultdict(list)
    for path, leaf in flatten_by_path(params).items():
        is_varied = np.size(leaf) > 1 and np.ptp(leaf) > 0
        if is_varied:
            layer, _, _ = path.rpartition("/")
            arrays_by_layer[layer].append(np.squeeze(np.asarray(leaf, np.float64)))
    return all(_is_layer_untrained(arrays) for arrays in arrays_by_layer.values())


def _is_layer_untrained(arrays: list[np.ndarray]) -> bool:
    """Whether one layer looks just initialised. `arrays` are those of it that are not constant."""
    if not all(_could_be_independent_draws(array) for array in arrays):
        return False
    has_varied_bias = len(arrays) > 1 and any(array.ndim == 1 for array in arrays)
    if not has_varied_bias:
        return True
    # Biases start constant, unless the whole layer is uniform. Training blurs its sharp edge.
    return all(_could_be_uniform(array) for array in arrays)


def _could_be_independent_draws(array: np.ndarray) -> bool:
    """Whether the entries could be independent draws around zero, at an initialiser's scale."""
    has_many_zeros = np.mean(array == 0) > _LARGEST_SHARE_OF_ZEROS
    # With random signs, the sum's standard deviation is the norm.
    is_off_centre = abs(array.sum()) > _SIGNIFICANT_DEVIATIONS * np.linalg.norm(array)
    # Embeddings have the widest of the usual distributions, the standard normal.
    is_too_wide = _compute_root_mean_square(array) > 1.1 + 2 / math.sqrt(array.size)
    if has_many_zeros or is_off_centre or is_too_wide:
        return False
    if array.ndim == 1:
        return True
    # Libraries differ in whether a layer's outputs are the first axis or the last.
    outputs_first = array.reshape(len(array), -1)
    outputs_last = array.reshape(-1, array.shape[-1])
    return not (_is_matrix_correlated(outputs_first) or _is_matrix_correlated(outputs_last))


def _is_matrix_correlated(matrix: np.ndarray) -> bool:
    """Whether its columns, or its rows if they are fewer, overlap more than with random signs."""
    tall = matrix if len(matrix) >= matrix.shape[1] else matrix.T
    columns = tall[:, :_MOST_COMPARED_COLUMNS]
    pairs = np.triu_indices(columns.shape[1], 1)
    squared_overlaps = (columns.T @ columns)[pairs] ** 2
    expected = (columns.T**2 @ columns**2)[pairs]
    # With random signs, the standard deviation of the sum is √2 times the norm of these means.
    threshold = _SIGNIFICANT_DEVIATIONS * math.sqrt(2) * np.linalg.norm(expected)
    return squared_overlaps.sum() - expected.sum() > threshold


def _could_be_uniform(array: np.ndarray) -> bool:
    """Whether no entry lies beyond the edge of a uniform distribution of the array's own spread."""
    edge = math.sqrt(3) * _compute_root_mean_square(array)
    # In a small array the spread, and so the edge, is known less well.
    return np.abs(array).max() <= edge * (1 + 2.5 / math.sqrt(array.size))


def _compute_root_mean_square(array: np.ndarray) -> float:
    return math.sqrt(np.mean(array**2))
