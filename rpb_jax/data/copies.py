"""Tells rows that are copies of each other from rows that are equal by chance.

Rows of a few common values repeat in any large sample, and are independent all the same. So each
repeated row is compared with how often it would occur if its columns were drawn independently.
"""

import dataclasses
import math
from collections.abc import Container, Iterator

import numpy as np

from rpb_jax.data import hashing
from rpb_jax.data.cells import Column
from rpb_jax.data.dataset import Dataset, Inputs
from rpb_jax.data.messages import listing
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.several import Several
from rpb_jax.data.table import Table

# Real columns depend on each other, so a row must be this many times more frequent than chance.
_UNLIKELY, _IMPOSSIBLE = 30, 1e6
# Copies are worth a warning from these shares of the rows on: unlikely ones, and pairs of
# impossible ones. Twice the share of pairs is what they add to the variance of an error rate.
_MANY, _FEW = 0.1, 0.005
_ROWS_SAMPLED, _COLUMNS_SAMPLED, _MOST_OWN_NUMBERS = 4096, 1024, 3
_MOST_CELLS = 2**26  # in which such numbers are looked for


def doubts(dataset: Dataset, hashes: np.ndarray) -> Iterator[str]:
    """Warns of copies, exact or under numbers of their own. `hashes` are the `row_hashes`."""
    x, but_for = dataset.x, "exactly"
    if own := _own_numbers(x):
        if isinstance(x, Table):
            x = x.only(tuple(key for key in x.keys if key not in own))
        elif isinstance(x, np.ndarray):
            x = np.delete(x, list(map(int, own)), axis=1)
        hashes = hashing.row_hashes(dataclasses.replace(dataset, x=x))
        but_for = f"but for column {listing(own.values())}"
    rows = np.arange(len(hashes))
    if dataset.groups is not None:  # Within a group, rows may be alike.
        rows = np.unique(hashes + dataset.groups.codes.astype(np.uint64), return_index=True)[1]
    _, first, times = np.unique(hashes[rows], return_index=True, return_counts=True)
    n, repeats = len(rows), len(rows) - len(first)
    if repeats <= 2:
        return
    is_written_twice = len(times) == 1 or (len(times) >= 20 and np.gcd.reduce(times) > 1)
    rng, repeated = np.random.default_rng(0), np.flatnonzero(times > 1)
    judged = rng.permutation(repeated)[:_ROWS_SAMPLED]
    others = rng.permutation(rows)[:_ROWS_SAMPLED]
    expected = n * _chances(x, hashes, rows[first[judged]], others)
    copies, share = times[judged] - 1, len(repeated) / len(judged) / n
    many = np.maximum(copies - _UNLIKELY * expected, 0).sum() * share
    pairs = (copies * (copies + 1) / 2)[copies > _IMPOSSIBLE * expected].sum() * share
    # Without its own number, a row may well be the second one about a place or a product.
    if is_written_twice or (many > _MANY and not own) or pairs > max(_FEW, 2 / n):
        where = "another one" if dataset.groups is None else "one of another group"
        yield (
            f"{repeats:,} of {len(hashes):,} examples repeat {where} {but_for}. If they are copies "
            "(from oversampling, a join or writing twice, say), the examples are not independent "
            "and the certificate is void."
        )


def columns_of(
    x: Inputs, rows: np.ndarray | slice, keys: Container[str] | None = None
) -> Iterator[tuple[str, Column]]:
    """These rows of a table's columns, or of some entries of an array, by key; or of `keys`."""
    if isinstance(x, Table):
        for key, c in x.columns.items():
            if keys is None or key in keys:
                yield key, dataclasses.replace(c, numbers=c.numbers[rows], codes=c.codes[rows])
    elif not isinstance(x, Pictures):
        for array in x.arrays if isinstance(x, Several) else [x]:
            flat = array.reshape(len(array), -1)
            step = math.ceil(flat.shape[1] / _COLUMNS_SAMPLED)
            for index, entries in enumerate(flat[:, ::step][rows].T):
                name = str(index * step)
                if keys is None or name in keys:
                    yield name, Column.of_numbers(name, entries.astype(np.float64))


def _own_numbers(x: Inputs) -> dict[str, str]:
    """The names, by key, of the few columns in which every row has a value of its own."""
    if not (isinstance(x, Table) or (isinstance(x, np.ndarray) and x.ndim == 2)):
        return {}

    def own_among(rows: slice, keys: Container[str] | None = None) -> Iterator[tuple[str, Column]]:
        columns = columns_of(x, rows, keys)
        return ((key, c) for key, c in columns if len(np.unique(_values(c))) == len(c.codes))

    width = len(x.keys) if isinstance(x, Table) else x.shape[1]
    if len(x) * width > _MOST_CELLS or width > _COLUMNS_SAMPLED:
        return {}
    # The first rows rule out most columns. Of many that remain, whole numbers and texts go first.
    likely = sorted(own_among(slice(_ROWS_SAMPLED)), key=lambda own: np.any(own[1].numbers % 1 > 0))
    found = {key: column.name for key, column in own_among(slice(None), dict(likely[:16]))}
    return found if len(found) <= min(_MOST_OWN_NUMBERS, width - 2, width // 2) else {}


def _chances(x: Inputs, hashes: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of `rows`, the chance that a new row has its inputs, judged from the `others`."""
    if isinstance(x, Pictures):
        return np.zeros(len(rows))
    chances, own_copies = np.ones(len(rows)), _occurrences(hashes[rows], hashes[others])
    for _, column in columns_of(x, np.concatenate([rows, others])):
        values, sample = np.split(_values(column), [len(rows)])
        seen, codes = _occurrences(values, sample), column.codes[: len(rows)]
        # A value that only its copies have is as rare as its digits or letters make it.
        lengths = np.array([len(column.texts[code]) if code >= 0 else 0 for code in codes])
        rarest = np.where(codes >= 0, 0.5**lengths, _resolution(column.numbers[len(rows) :]))
        is_category = (codes >= 0) & (not column.declared_text) & (lengths < 40)
        seen = seen - own_copies * ~is_category
        chances *= np.maximum(seen / len(others), np.where(is_category, 1 / len(hashes), rarest))
    return chances


def _resolution(numbers: np.ndarray) -> float:
    """The step between a column's values, as a part of the range that most of them lie in."""
    if not (numbers := numbers[np.isfinite(numbers)]).size:
        return 1.0
    fits = (np.allclose(numbers.round(digits), numbers, 1e-7, 0) for digits in range(8))
    unit = 0.1 ** next((digits for digits, does in enumerate(fits) if does), 8)
    step = unit * max(
        1, np.gcd.reduce((numbers / unit).round().clip(-(2**62), 2**62).astype(np.int64))
    )
    return step / (step + 2 * np.subtract(*np.quantile(numbers, [0.75, 0.25])))


def _values(column: Column) -> np.ndarray:
    """A number for each cell, equal only where the cells are. No number is as large as a text's."""
    return np.where(
        column.codes >= 0, (column.codes + 1) * 2.0**200, np.nan_to_num(column.numbers, nan=np.inf)
    )


def _occurrences(values: np.ndarray, sample: np.ndarray) -> np.ndarray:
    sample = np.sort(sample)
    return np.searchsorted(sample, values, "right") - np.searchsorted(sample, values)
