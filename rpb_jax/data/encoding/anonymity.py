"""What may be stored of a column: only what several rows, or groups, have in common.

This keeps names and single cells out of directories and exports. It is no differential privacy:
weights and means still depend on every row. The user may exempt the categories and codes of some
columns, by declaring them public.

A unit is a row or, with groups, a group. The holders of a value are the units that have it.
"""

from typing import NamedTuple

import numpy as np

FEWEST_HOLDERS = 5


class Reserved(NamedTuple):
    """The only rows that an encoder is fitted on.

    Attributes:
      rows: Their positions in the source.
      units: For each of them, a number that the rows of one group share, and no others.
    """

    rows: np.ndarray
    units: np.ndarray


def choose_fewest_holders(is_public: bool) -> int:
    """How many rows, or groups, must have a category or a code for it to be stored."""
    return 1 if is_public else FEWEST_HOLDERS


def find_common_values(
    values: np.ndarray, units: np.ndarray, fewest: int = FEWEST_HOLDERS
) -> np.ndarray:
    """Finds the different values that at least `fewest` units have, in ascending order.

    `values` and `units` have an entry for each row. The rows of a group are one unit, and any
    other row is a unit of its own.
    """
    distinct, value_index_of_row = np.unique(values, return_inverse=True)
    pair_of_row = units.astype(np.int64) * len(distinct) + value_index_of_row
    # With the counts NumPy sorts. Its hashing slows down as the values outgrow the cache.
    pairs, _ = np.unique_counts(pair_of_row)
    value_index_of_pair = pairs % max(len(distinct), 1)
    n_holders = np.bincount(value_index_of_pair, minlength=len(distinct))
    return distinct[n_holders >= fewest]


def find_inner_range(numbers: np.ndarray, units: np.ndarray) -> tuple[float, float] | None:
    """Finds a range that may be stored: from the fifth lowest row or group to the fifth highest.

    `units` numbers the row or group of each number. Missing values are ignored, and an end that
    few share is moved inwards. The range is None if there are too few rows or groups.
    """
    is_present = ~np.isnan(numbers)
    numbers = numbers[is_present]
    units = units[is_present]
    if len(numbers) == 0:
        return None
    # Each unit's lowest and highest number; NaN for a unit that has none.
    lowest = np.full(units.max() + 1, np.nan)
    highest = lowest.copy()
    np.fmin.at(lowest, units, numbers)
    np.fmax.at(highest, units, numbers)
    has_number = ~np.isnan(lowest)
    if np.count_nonzero(has_number) < FEWEST_HOLDERS:
        return None
    ends = np.array(
        [
            np.sort(lowest[has_number])[FEWEST_HOLDERS - 1],
            np.sort(highest[has_number])[-FEWEST_HOLDERS],
        ],
        numbers.dtype,
    )
    if ends[0] > ends[1]:
        return None
    low, high = blur_rare_points(ends, numbers, units).tolist()
    return low, high


def blur_rare_points(points: np.ndarray, numbers: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Moves each point that few units have halfway to the next number towards the middle.

    Args:
      points: Some of the numbers, which are to be stored.
      numbers: A column without missing values.
      units: For each number, the index of its row or, with groups, of its group.
    """
    distinct = np.unique(numbers)
    places = np.searchsorted(distinct, points)
    step_inwards = np.where(2 * places < len(distinct), 1, -1)
    neighbours = distinct[(places + step_inwards).clip(0, len(distinct) - 1)]
    is_common = [count_units(units[numbers == point]) >= FEWEST_HOLDERS for point in points]
    return np.where(is_common, points, points / 2 + neighbours / 2)


def count_units(units: np.ndarray) -> int:
    """Counts the different ones among these indices of rows or groups."""
    return int(np.count_nonzero(np.bincount(units)))


def coarsen_rare_moments(
    mean: np.ndarray, scale: np.ndarray, n_holders: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the means and scales of some columns, as far as they may be stored.

    `n_holders` counts the rows or groups with a number other than 0 in each column. Where they are
    few, the mean would give their cells away. It becomes 0, and the scale a power of two.
    """
    is_rare = n_holders < FEWEST_HOLDERS
    magnitude = 2.0 ** np.round(np.log2(np.maximum(scale, np.abs(mean))))
    return np.where(is_rare, 0, mean), np.where(is_rare, magnitude, scale)
