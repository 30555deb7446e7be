"""What the columns of some examples are like, as their encoder sees them, to compare them."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.encoder import Examples
from rpb_jax.data.encoding.tables import TableEncoding

_MOST_ARRAY_COLUMNS, _MOST_ARRAY_NUMBERS = 1000, 2**22


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnProfile:
    """One column. What does not apply to its kind is None.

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


def profile_of(
    examples: Examples, earlier: Mapping[str, ColumnProfile] | None = None, *, n_fitted: int = 0
) -> dict[str, ColumnProfile]:
    """By key, the used columns of a table but its free text; or by number those of an array.

    Args:
      examples: One row of each group. Of a large array, only the first count.
      earlier: A profile whose ranges the numbers are compared with.
      n_fitted: The first rows, which the encoder was fitted on. It knows their categories better
        than those of new rows, so they do not count for the unknown ones.
    """
    profile, later = {}, slice(n_fitted if n_fitted < len(examples) else 0, None)
    for name, entries, is_filled in _columns(examples):
        if is_filled is None:
            profile[name] = _of_numbers(entries, (earlier or {}).get(name))
        else:
            unknown = _share((is_filled & (entries < 0))[later])
            profile[name] = ColumnProfile(gaps=_share(~is_filled), unknown=unknown)
    return profile


def _columns(examples: Examples) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
    """Each column's numbers; or its slots of categories, and which of its cells are filled."""
    x, rows = examples._x, examples._order
    if isinstance(examples._encoding, TableEncoding):
        for feature, entries in zip(examples._encoding.features, x.columns, strict=True):
            if feature.width and entries.ndim == 1:
                column, are_slots = x.table.columns[feature.name], entries.dtype.kind == "i"
                yield feature.name, entries[rows], column.is_filled(rows) if are_slots else None
    elif isinstance(x, np.ndarray) and x.ndim == 2 and x.shape[1] <= _MOST_ARRAY_COLUMNS:
        for index, numbers in enumerate(x[np.sort(rows[: _MOST_ARRAY_NUMBERS // x.shape[1]])].T):
            yield str(index), numbers.astype(np.float64), None


def _of_numbers(numbers: np.ndarray, earlier: ColumnProfile | None) -> ColumnProfile:
    low, high = anonymity.inner_range(numbers, np.arange(len(numbers))) or (None, None)
    ends = (low, high) if earlier is None else (earlier.low, earlier.high)
    outside = None if None in ends else _share((numbers < ends[0]) | (numbers > ends[1]))
    return ColumnProfile(gaps=_share(np.isnan(numbers)), outside=outside, low=low, high=high)


def _share(flags: np.ndarray) -> float:
    return float(np.count_nonzero(flags) / len(flags))
