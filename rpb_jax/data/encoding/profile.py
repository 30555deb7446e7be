"""What the columns of some examples are like, as their encoder sees them, to compare them."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.encoder import Examples
from rpb_jax.data.encoding.tables import TableEncoding

# A wider array gets no profile, and a longer one is judged by its first examples.
_MOST_ARRAY_COLUMNS = 1000
_MOST_ARRAY_NUMBERS = 2**22


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnProfile:
    """What one column is like. What does not apply to its kind is None.

    Attributes:
      gaps: The share of its cells that are empty, or that cannot be read.
      unknown: The share that hold a category which the encoder does not know.
      outside: The share that hold a number or a date outside its range, or an earlier profile's.
      low: The lowest number that five rows or groups reach; for dates, in days since 1970.
      high: The highest, likewise.
    """

    gaps: float
    unknown: float | None = None
    outside: float | None = None
    low: float | None = None
    high: float | None = None


def profile_columns(
    examples: Examples, earlier: Mapping[str, ColumnProfile] | None = None, *, n_fitted: int = 0
) -> dict[str, ColumnProfile]:
    """Profiles a table's used columns but free text, by key; or a 2-D array's, by number.

    Args:
      examples: One row of each group. Of a large array, only the first count.
      earlier: A profile whose ranges the numbers are compared with.
      n_fitted: How many first rows the encoder was fitted on. It knows their categories better
        than those of new rows, so they do not count for the unknown ones, unless they are all.
    """
    earlier = earlier or {}
    if isinstance(examples._encoding, TableEncoding):
        n_skipped = n_fitted if n_fitted < len(examples) else 0
        return _profile_table(examples, examples._encoding, earlier, n_skipped)
    x = examples._x
    if not isinstance(x, np.ndarray) or x.ndim != 2 or x.shape[1] > _MOST_ARRAY_COLUMNS:
        return {}
    rows = np.sort(examples._order[: _MOST_ARRAY_NUMBERS // x.shape[1]])
    profile = {}
    for index, numbers in enumerate(x[rows].T):
        name = str(index)
        profile[name] = _profile_numbers(numbers.astype(np.float64), earlier.get(name))
    return profile


def _profile_table(
    examples: Examples,
    encoding: TableEncoding,
    earlier: Mapping[str, ColumnProfile],
    n_skipped: int,
) -> dict[str, ColumnProfile]:
    """Profiles a table's columns. Unknown categories are counted after `n_skipped` first rows."""
    rows = examples._order
    profile = {}
    for feature, entries in zip(encoding.features, examples._x.columns, strict=True):
        is_free_text = entries.ndim > 1
        if feature.width == 0 or is_free_text:
            continue
        are_categories = entries.dtype.kind == "i"
        if are_categories:
            is_filled = examples._x.table.columns[feature.name].is_filled(rows)
            is_unknown = is_filled & (entries[rows] < 0)
            profile[feature.name] = ColumnProfile(
                gaps=_compute_true_share(~is_filled),
                unknown=_compute_true_share(is_unknown[n_skipped:]),
            )
        else:
            profile[feature.name] = _profile_numbers(entries[rows], earlier.get(feature.name))
    return profile


def _profile_numbers(numbers: np.ndarray, earlier: ColumnProfile | None) -> ColumnProfile:
    """Profiles numbers or days. They count as outside by the `earlier` range, or else their own."""
    each_row_a_unit = np.arange(len(numbers))
    low, high = anonymity.find_inner_range(numbers, each_row_a_unit) or (None, None)
    profile = ColumnProfile(gaps=_compute_true_share(np.isnan(numbers)), low=low, high=high)
    reference = earlier or profile
    if reference.low is None or reference.high is None:
        return profile
    is_outside = (numbers < reference.low) | (numbers > reference.high)
    return dataclasses.replace(profile, outside=_compute_true_share(is_outside))


def _compute_true_share(flags: np.ndarray) -> float:
    return float(np.count_nonzero(flags) / len(flags))
