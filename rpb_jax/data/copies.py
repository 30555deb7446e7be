"""Rows that are equal more often than chance explains: within a sample, or in two."""

import dataclasses
from collections.abc import Container, Iterator

import numpy as np

from rpb_jax.data import clusters, hashing
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import Doubt, listing
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.table import Column, Table

# Columns depend on each other in many ways, so a row must be this many times too frequent.
_UNLIKELY, _IMPOSSIBLE = 8, 1e5
# The share of the rows from which on unlikely copies count. Of impossible ones, a handful pass.
_MANY = 0.1
_ROWS_SAMPLED, _MOST_OWN_NUMBERS = 4096, 3
_MOST_CELLS = 2**26  # in which such numbers are looked for
_MOST_DEPENDENT, _MOST_PARENTS = 64, 24  # columns between which dependence is looked for
_FEWEST_SHOWN = 5
_RECURRING = 0.25  # The share of a column's values that different rows have, if it lists things.
_MOST_CLASSES = 1000  # that are looked at one by one
# How often two independent samples may be taken to overlap.
_FALSE_OVERLAP = 1e-5
_FIX = (
    "pass --copies=once if they are copies (from oversampling, a join or writing twice), or "
    "--copies=independent if each was drawn by itself"
)


def first_of_each(hashes: np.ndarray, groups: Coded | None) -> np.ndarray:
    """The rows that --copies=once keeps. Within a group, rows may be alike."""
    _, first, which = np.unique(hashes, return_index=True, return_inverse=True)
    units = np.arange(len(which)) if groups is None else groups.codes
    return np.flatnonzero(units == units[first[which]])


def within(dataset: Dataset, hashes: np.ndarray, rows: np.ndarray) -> Iterator[Doubt]:
    """Copies among these rows, exact or under numbers of their own. `hashes` are the `row_hashes`.

    Rows of a few common values repeat in any large sample, and are independent all the same. So
    each repeated row is compared with how often its values would meet by chance.
    """
    x, total, but_for, fix = dataset.x, len(rows), "exactly", _FIX
    if own := _own_numbers(x, rows):
        if isinstance(x, Table):
            x = x.only(key for key in x.columns if key not in own)
        elif isinstance(x, np.ndarray):
            x = np.delete(x, list(map(int, own)), axis=1)
        hashes = hashing.row_hashes(dataclasses.replace(dataset, x=x))
        but_for = f"but for column {listing(own.values())}"
        fix = f"leave that out (--ignore_columns), and {_FIX}"
    if dataset.groups is not None:
        in_group = hashes[rows] + dataset.groups.codes[rows].astype(np.uint64)
        rows = rows[np.unique(in_group, return_index=True)[1]]
    _, first, times = np.unique(hashes[rows], return_index=True, return_counts=True)
    n, repeats = len(rows), len(rows) - len(first)
    if repeats <= clusters.handful(0):
        return
    is_written_twice = len(times) == 1 or (len(times) >= 20 and np.gcd.reduce(times) > 1)
    rng, repeated = np.random.default_rng(0), np.flatnonzero(times > 1)
    judged = rng.permutation(repeated)[:_ROWS_SAMPLED]
    others = rng.permutation(rows)[:_ROWS_SAMPLED]
    expected = n * _chances(x, hashes, rows[first[judged]], others)
    extra, weight = times[judged] - 1, len(repeated) / len(judged)
    # Without its own number, a row may well be the second one about a place or a product.
    unlikely = weight * np.maximum(extra - _UNLIKELY * expected, 0) * (not own)
    impossible = weight * extra * (extra > _IMPOSSIBLE * expected)

    def are_too_many(part: np.ndarray | slice, size: int) -> bool:
        few = clusters.handful(size)
        return unlikely[part].sum() > max(_MANY * size, few) or impossible[part].sum() > few

    # The claims about a rare class rest on its own rows alone.
    labels, sizes = np.unique(dataset.y[rows], return_counts=True, axis=0)
    classes = zip(labels, sizes, strict=True) if labels.shape[1:] == () else ()
    in_a_class = len(labels) <= _MOST_CLASSES and any(
        are_too_many(dataset.y[rows[first[judged]]] == label, size) for label, size in classes
    )
    if is_written_twice or in_a_class or are_too_many(slice(None), n):
        where = "another one" if dataset.groups is None else "one of another group"
        yield Doubt(
            f"{repeats:,} of {total:,} examples repeat {where} {but_for}, which chance does not "
            f"explain: {fix}",
            "copies",
        )


def overlap(old: np.ndarray, times: np.ndarray, new: np.ndarray) -> int:
    """How many `new` hashes came before, if chance does not explain so many; or else 0.

    If all rows are independent draws, which of the equal ones are the new ones is a matter of
    chance. So they should meet within a sample as readily as across the two.

    Args:
      old: The different hashes of the earlier rows.
      times: How often each came.
      new: A hash of each new row.
    """
    shared = int(np.isin(new, old).sum())
    if shared <= min(clusters.handful(len(new)), len(new) / 2):
        return 0
    which = np.unique(np.concatenate([old, new]), return_inverse=True)[1]
    before = np.bincount(which[: len(old)], times, which.max() + 1)
    now = np.bincount(which[len(old) :], minlength=len(before))
    part = len(new) / (len(new) + times.sum())
    chances = 1 - part ** (before + now) - (1 - part) ** (before + now)
    tells = (before + now > 1) & (chances < 0.9)
    if not tells.any():
        return 0
    seen, due = np.mean((before * now > 0)[tells]), chances[tells].mean()
    return shared if clusters.exceeds(seen, due, tells.sum(), _FALSE_OVERLAP) else 0


def shared_with_test(dataset: Dataset, hashes: np.ndarray) -> Iterator[Doubt]:
    """Test rows or groups that training has too. `hashes` are those of the rows that count."""
    if dataset.x_test is None or dataset.y_test is None:
        return
    if dataset.groups is not None and dataset.groups_test is not None:
        tested, trained = map(clusters.folded_names, (dataset.groups_test, dataset.groups))
        if (known := np.isin(tested, trained)).any():
            yield Doubt(
                f"{known.sum():,} of the test set's {len(known):,} groups also occur in training, "
                "so it does not show the error on new groups: keep each group on one side",
                "new_rows",
            )
    test = dataclasses.replace(dataset, x=dataset.x_test, y=dataset.y_test)
    if isinstance(dataset.x, Table) and isinstance(test.x, Table):
        if dataset.x.columns.keys() - test.x.columns.keys():
            return  # The encoder refuses such a test set.
        test = dataclasses.replace(test, x=test.x.only(dataset.x.columns))
    new = hashing.row_hashes(test)
    if dataset.read_options.get("copies") == "once":
        new = np.unique(new)
    if shared := overlap(*np.unique(hashes, return_counts=True), new):
        yield Doubt(
            f"{shared:,} of {len(new):,} test examples are also training examples, which chance "
            "does not explain: give a test set that training has not seen, or none",
            "new_rows",
        )


def _own_numbers(x: Inputs, rows: np.ndarray) -> dict[str, str]:
    """The names, by key, of the few columns in which each row has its own whole number or text."""
    if not (isinstance(x, Table) or (isinstance(x, np.ndarray) and x.ndim == 2)):
        return {}

    def own_among(
        some: np.ndarray, keys: Container[str] | None = None
    ) -> Iterator[tuple[str, Column]]:
        columns = clusters.columns_of(x, some, keys)
        whole = ((key, c) for key, c in columns if not np.any(c.numbers % 1 > 0))
        return ((key, c) for key, c in whole if len(np.unique(c.identities)) == len(some))

    width = len(x.columns) if isinstance(x, Table) else x.shape[1]
    if len(x) * width > _MOST_CELLS or width > clusters.MOST_COLUMNS:
        return {}
    likely = list(own_among(rows[:_ROWS_SAMPLED]))  # The first rows rule out most columns.
    found = {key: column.name for key, column in own_among(rows, dict(likely[:16]))}
    return found if len(found) <= min(_MOST_OWN_NUMBERS, width - 2, width // 2) else {}


def _chances(x: Inputs, hashes: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of `rows`, the chance that a new row has its inputs, judged from the `others`.

    A town fixes the state, and missing values come together. So each cell counts with its chance
    given the one earlier cell that makes it likeliest.
    """
    if isinstance(x, Pictures):
        return np.zeros(len(rows))
    chances, own_copies = np.ones(len(rows)), _occurrences(hashes[rows], hashes[others])
    # Each different row shows a dependence once, however often it was copied.
    distinct = len(rows) + np.unique(hashes[others], return_index=True)[1]
    columns = [column for _, column in clusters.columns_of(x, np.concatenate([rows, others]))]
    coded = [np.unique(column.identities, return_inverse=True)[1] for column in columns]
    order = np.argsort([-codes.max() for codes in coded], kind="stable")

    def sharing(codes: np.ndarray) -> np.ndarray:
        return _occurrences(codes[: len(rows)], codes[distinct]) - (own_copies > 0)

    parents = [(coded[i], sharing(coded[i])) for i in order[:_MOST_PARENTS]]
    for place, index in enumerate(order):
        column, codes = columns[index], coded[index]
        seen, texts = _occurrences(*np.split(codes, [len(rows)])), column.codes[: len(rows)]
        # A value that only its copies have is as rare as its digits or letters make it.
        lengths = np.array([len(column.texts[code]) if code >= 0 else 0 for code in texts])
        rarest = np.where(texts >= 0, 0.5**lengths, _resolution(column.numbers[len(rows) :]))
        if np.mean(np.unique(codes[distinct], return_counts=True)[1] > 1) > _RECURRING:
            rarest = np.maximum(rarest, 1 / len(hashes))  # As the places of shops recur.
        is_category = (texts >= 0) & (not column.declared_text) & (lengths < 40)
        is_nothing = (texts < 0) & (np.nan_to_num(column.numbers[: len(rows)]) == 0)  # Or missing.
        seen = seen - own_copies * ~(is_category | is_nothing)
        chance = np.maximum(seen / len(others), np.where(is_category, 1 / len(hashes), rarest))
        for parent, alike in parents[: place * (len(columns) <= _MOST_DEPENDENT)]:
            if _fixes(parent[distinct], codes[distinct]):
                chance = np.ones(len(rows))
                break
            both = sharing(parent * len(codes) + codes)
            # Less a deviation, or the luckiest of many parents would explain any copy.
            chance = np.maximum(
                chance, (both - np.sqrt(both * (1 - both / (alike + 1)))) / (alike + 1)
            )
        chances *= chance
    return chances


def _fixes(parent: np.ndarray, codes: np.ndarray) -> bool:
    """Whether different rows show, with several values, that one column decides another."""
    _, first, which, times = np.unique(parent, True, True, True)
    shown = np.unique(codes[first[times > 1]])
    return len(shown) >= _FEWEST_SHOWN and np.array_equal(codes[first][which], codes)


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


def _occurrences(values: np.ndarray, sample: np.ndarray) -> np.ndarray:
    sample = np.sort(sample)
    return np.searchsorted(sample, values, "right") - np.searchsorted(sample, values)
