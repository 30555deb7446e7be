"""Standard scores that stay tame for values that the reserved rows gave no hint of."""

from collections.abc import Callable, Iterable

import numpy as np

# Stored encoders rely on this value: it cannot change.
CLIP = 10.0


def fit_moments(blocks: Callable[[], Iterable[np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and scale of each column, ignoring NaN. `blocks()` gives the rows anew."""
    count = np.maximum(sum(np.sum(~np.isnan(block), axis=0) for block in blocks()), 1)
    mean = sum(np.nansum(block, axis=0) for block in blocks()) / count
    std = np.sqrt(sum(np.nansum((block - mean) ** 2, axis=0) for block in blocks()) / count)
    # A constant column's deviation is zero or rounding noise, and useless as a unit.
    constant = std <= 1e-12 * np.abs(mean)
    return mean, np.where(constant, np.where(mean == 0, 1.0, np.abs(mean)), std)


def standardize(
    values: np.ndarray, mean: np.ndarray | float, scale: np.ndarray | float
) -> np.ndarray:
    """Clipped standard scores, with 0 (the mean) at gaps."""
    # Float64 first: a timestamp loses its variation in float32.
    with np.errstate(over="ignore"):
        scores = (values.astype(np.float64) - mean) / scale
    scores[np.isnan(scores)] = 0.0
    return scores.clip(-CLIP, CLIP).astype(np.float32)
