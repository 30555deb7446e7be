"""What may be stored of a column: only what several rows, or groups, have in common.

This keeps names and single cells out of directories and exports. It is no differential privacy:
weights and means still depend on every row. The user may exempt the categories and codes of some
columns, by declaring them public.
"""

from typing import NamedTuple

import numpy as np

FEWEST_HOLDERS = 5


class Reserved(NamedTuple):
    """The rows that an encoder is fitted on, and the number of each one's row or group."""

    rows: np.ndarray
    units: np.ndarray


def fewest_holders(is_public: bool) -> int:
    """How many units must have a category or a code of a column for it to be stored."""
    return 1 if is_public else FEWEST_HOLDERS


def common(values: np.ndarray, units: np.ndarray, fewest: int = FEWEST_HOLDERS) -> np.ndarray:
    """The different values, rising, that `fewest` units have. `units` has an entry for each."""
    distinct, which = np.unique(values, return_inverse=True)
    # With the counts NumPy sorts. Its hashing slows down as the values outgrow the cache.
    pairs, _ = np.unique_counts(units.astype(np.int64) * len(distinct) + which)
    holders = np.bincount(pairs % max(len(distinct), 1), minlength=len(distinct))
    return distinct[holders >= fewest]


def inner_range(numbers: np.ndarray, units: np.ndarray) -> tuple[float, float] | None:
    """The lowest and the highest number that enough units reach, `blurred`, if there are any."""
    numbers, units = numbers[~np.isnan(numbers)], units[~np.isnan(numbers)]
    order, ends = np.argsort(numbers), []
    for rows in (order, order[::-1]):
        firsts = np.sort(np.unique(units[rows], return_index=True)[1])
        if len(firsts) < FEWEST_HOLDERS:
            return None
        ends.append(numbers[rows[firsts[FEWEST_HOLDERS - 1]]])
    if ends[0] > ends[1]:
        return None
    low, high = blurred(np.array(ends), numbers, units).tolist()
    return low, high


def blurred(points: np.ndarray, numbers: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Some of the numbers. One that few units have moves halfway to the next towards the middle."""
    values, is_point = np.unique(numbers), np.isin(numbers, points)
    places = np.searchsorted(values, points)
    inner = (places + np.where(2 * places < len(values), 1, -1)).clip(0, len(values) - 1)
    is_common = np.isin(points, common(numbers[is_point], units[is_point]))
    return np.where(is_common, points, points / 2 + values[inner] / 2)


def coarse_moments(
    mean: np.ndarray, scale: np.ndarray, holders: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Means and scales, but only an order of magnitude where few units have a number besides 0."""
    is_rare = holders < FEWEST_HOLDERS
    size = 2.0 ** np.round(np.log2(np.maximum(scale, np.abs(mean))))
    return np.where(is_rare, 0, mean), np.where(is_rare, size, scale)
