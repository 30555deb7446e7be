"""How likely it is that an independent row has the very same inputs as a given one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.data.table import Column

# Dependence is looked for among at most this many columns, and on this many of them.
_MOST_DEPENDENT = 64
_MOST_PARENTS = 24
_FEWEST_SHOWN = 5  # values with which one column must be seen to decide another
_RECURRING_SHARE = (
    0.25  # The share of a column's values that different rows have, if it lists things.
)
_LONGEST_CATEGORY = 40  # characters
_MOST_DIGITS = 8
_NEGLIGIBLE_CHANCE = 1e-30


class _RowRoles(NamedTuple):
    """The parts that the rows of the columns play.

    Attributes:
      judged: Those whose chances are wanted.
      sample: A random sample of all rows.
      distinct: One of each different row of the sample, which shows a dependence only once.
      equals: For each judged row, how many rows of the sample are equal to it.
      total: The number of rows that the sample was drawn from.
    """

    judged: slice
    sample: slice
    distinct: np.ndarray
    equals: np.ndarray
    total: int


def estimate_chances(
    columns: Sequence[Column], hashes: np.ndarray, n_judged: int, total: int
) -> np.ndarray:
    """For each of the first rows, the chance that an independent row has its inputs.

    A town fixes the state, and missing values come together. So each cell counts with its chance
    given the one earlier cell that makes it likeliest. In doubt, the chance is taken to be high.

    Args:
      columns: The rows to judge, and below them a random sample of all rows.
      hashes: Equal where those rows are.
      n_judged: How many rows are to be judged.
      total: The number of rows that the sample was drawn from.
    """
    sampled = hashes[n_judged:]
    rows = _RowRoles(
        judged=slice(n_judged),
        sample=slice(n_judged, None),
        distinct=n_judged + np.unique(sampled, return_index=True)[1],
        equals=_count_occurrences(hashes[:n_judged], sampled),
        total=total,
    )
    coded = [np.unique(column.identities, return_inverse=True)[1] for column in columns]
    most_varied_first = np.argsort([-codes.max() for codes in coded], kind="stable")
    most_parents = _MOST_PARENTS if len(columns) <= _MOST_DEPENDENT else 0

    chances = np.ones(n_judged)
    parents: list[_ParentColumn] = []
    for index in most_varied_first:
        codes = coded[index]
        is_empty = _is_zero_or_missing(columns[index], rows)
        is_decided = any(
            _determines_column(parent.codes[rows.distinct], codes[rows.distinct])
            for parent in parents
        )
        if not is_decided:
            chance = _estimate_chance_alone(columns[index], codes, rows)
            for parent in parents:
                chance = np.maximum(chance, _estimate_chance_given(parent, codes, is_empty, rows))
            chances *= chance
        if chances.max() < _NEGLIGIBLE_CHANCE:
            break
        if len(parents) < most_parents:
            parents.append(_ParentColumn(codes, _count_sharing(codes, rows), is_empty))
    return chances


class _ParentColumn(NamedTuple):
    """A column that others may depend on.

    Attributes:
      codes: Equal where its cells are.
      sharing: For each judged row, how many other rows have its cell.
      is_empty: For each judged row, whether that is zero or missing.
    """

    codes: np.ndarray
    sharing: np.ndarray
    is_empty: np.ndarray


def _is_zero_or_missing(column: Column, rows: _RowRoles) -> np.ndarray:
    """For each judged row, whether its cell is 0 or a missing value."""
    return (column.codes[rows.judged] < 0) & (np.nan_to_num(column.numbers[rows.judged]) == 0)


def _estimate_chance_alone(column: Column, codes: np.ndarray, rows: _RowRoles) -> np.ndarray:
    """The chance of each judged row's cell, whatever the other columns hold."""
    texts = column.codes[rows.judged]
    is_text = texts >= 0
    lengths = np.zeros(len(texts))
    lengths[is_text] = [len(column.texts[code]) for code in texts[is_text].tolist()]
    is_category = is_text & (lengths < _LONGEST_CATEGORY) & (not column.declared_text)

    # A value that only the row's own copies have is as rare as its digits or letters make it.
    least = np.where(is_text, 0.5**lengths, _measure_resolution(column.numbers[rows.sample]))
    times = np.unique(codes[rows.distinct], return_counts=True)[1]
    if np.mean(times > 1) > _RECURRING_SHARE:  # As the coordinates of shops recur.
        least = np.maximum(least, 1 / rows.total)
    least = np.where(is_category, 1 / rows.total, least)

    sampled = codes[rows.sample]
    seen = _count_occurrences(codes[rows.judged], sampled)
    # The row's own copies do not make a measured value common.
    may_be_common = is_category | _is_zero_or_missing(column, rows)
    seen = np.where(may_be_common, seen, seen - rows.equals)
    return np.maximum(seen / len(sampled), least)


def _estimate_chance_given(
    parent: _ParentColumn, codes: np.ndarray, is_empty: np.ndarray, rows: _RowRoles
) -> np.ndarray:
    """The chance of each judged row's cell among the rows that share its cell of the parent.

    The parent is an earlier column, on which the column with these `codes` may depend.
    """
    both = _count_sharing(parent.codes * len(codes) + codes, rows)
    trials = parent.sharing + 1
    # Less a deviation, or the luckiest of many parents would explain any copy.
    deviation = np.sqrt(both * (1 - both / trials))
    # A new customer has no history at all: one other row shows that such cells go together.
    are_empty_together = is_empty & parent.is_empty & (both > 0) & (both == parent.sharing)
    return np.where(are_empty_together, 1, (both - deviation) / trials)


def _count_sharing(codes: np.ndarray, rows: _RowRoles) -> np.ndarray:
    """For each judged row, how many different rows of the sample have its code, beside itself."""
    sharing = _count_occurrences(codes[rows.judged], codes[rows.distinct]) - (rows.equals > 0)
    # Rows are equal in float32, so an equal one may have other digits, and so another code.
    return np.maximum(sharing, 0)


def _determines_column(parent: np.ndarray, codes: np.ndarray) -> bool:
    """Whether rows that are equal in the column `parent` are always equal in `codes` too.

    It takes evidence: several values of `codes` must belong to a parent value that recurs.
    """
    _, first, which, times = np.unique(
        parent, return_index=True, return_inverse=True, return_counts=True
    )
    shown = np.unique(codes[first[times > 1]])
    if len(shown) < _FEWEST_SHOWN:
        return False
    code_by_parent_value = codes[first]
    return np.array_equal(code_by_parent_value[which], codes)


def _measure_resolution(numbers: np.ndarray) -> float:
    """The step between a column's values, as a part of the range that most of them lie in."""
    numbers = numbers[np.isfinite(numbers)]
    if not numbers.size:
        return 1.0
    digits = 0
    while digits < _MOST_DIGITS and not np.allclose(
        numbers.round(digits), numbers, rtol=1e-7, atol=0
    ):
        digits += 1
    last_place = 0.1**digits
    multiples = (numbers / last_place).round().clip(-(2**62), 2**62).astype(np.int64)
    step = last_place * max(1, np.gcd.reduce(multiples))
    lower, upper = np.quantile(numbers, [0.25, 0.75])
    return step / (step + 2 * (upper - lower))


def _count_occurrences(values: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """How often each of the values occurs in the sample."""
    sample = np.sort(sample)
    return np.searchsorted(sample, values, "right") - np.searchsorted(sample, values)
