"""Rows that are alike for sharing an identifier, or for their place in a sorted file."""

import dataclasses
import math
import re
import statistics
from collections.abc import Collection, Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.data.inputs import Inputs, Several
from rpb_jax.data.labels import Coded, label_key
from rpb_jax.data.messages import Doubt, quote
from rpb_jax.data.options import items_of
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.spelling import MISSING_INPUTS, column_key, is_marker
from rpb_jax.data.table import Column, Table

MOST_COLUMNS = 1024  # of an array that are looked at
_MOST_ROWS, _MOST_CELLS, _COLUMNS_COMPARED = 200_000, 2**23, 32
_FEWEST_ROWS, _FEWEST_IDENTIFIERS, _FEWEST_PEOPLE = 20, 20, 5
_MOST_CODES = 10  # More different numbers are compared by their ranks.
# In standard errors. So many columns are tried that luck must be out of the question.
_SIGNIFICANT = 4.5
# The correlations that count: within what is called an identifier, within any other column, and
# between the labels of successive rows.
_WEAK, _STRONG, _SORTED = 0.1, 0.5, 0.25

_IDENTIFIER = re.compile(r"\b(id|uuid|guid)\b")
_PERSON = re.compile(
    r"(patient|subject|participant|respondent|person|customer|client|user|member|account|"
    r"household|student|employee|speaker) ?(id|no|nr|num|number|code|name)?|pid|uid|mrn|ssn"
)
# New rows come from the same places, and are about the same kinds of things.
_PLACE_OR_KIND = re.compile(
    r"\b(zip|post(al|code)?|zipcode|store|shop|branch|outlet|site|region|district|area|zone|city|"
    r"town|county|state|country|location|product|item|brand|category|type|class|status|species)"
)


def handful(n: int) -> float:
    """How many of n rows may repeat others. So few move a rate by a small part of its deviation."""
    return max(2, min(6, n / 20), math.sqrt(n) / 2)


def exceeds(seen: float, due: float, n: int, level: float) -> bool:
    """Whether n trials give the share `seen`, or more, less often than `level` (by Chernoff)."""
    pairs = ((p, q) for p, q in ((seen, due), (1 - seen, 1 - due)) if p > 0)
    return seen > due and n * sum(p * math.log(p / q) for p, q in pairs) > -math.log(level)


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
            step = math.ceil(flat.shape[1] / MOST_COLUMNS)
            for index, entries in enumerate(flat[:, ::step][rows].T):
                name = str(index * step)
                if keys is None or name in keys:
                    yield name, Column.of_numbers(name, entries.astype(np.float64))


def looks_like_identifier(name: str) -> bool:
    words = _words(name)
    is_named = _IDENTIFIER.search(words) and not _PLACE_OR_KIND.search(words)
    return bool(is_named or _PERSON.fullmatch(words))


def identifier_columns(table: Table) -> dict[str, str]:
    """By key, the names of the inputs and ignored columns that are named like identifiers."""
    raw = table.raw
    roles = (raw.options.label_column or "", raw.options.group_column or "")
    keys = sorted(raw.by_key.keys() - set(map(column_key, roles)))
    names = {key: raw.names[raw.by_key[key][0]] for key in keys}
    return {
        key: name
        for key, name in names.items()
        if looks_like_identifier(name) and raw.is_readable(key)
    }


def repeated_identifiers(
    x: Inputs, outcomes: Sequence[np.ndarray], rows: np.ndarray, roles: Collection[str]
) -> Iterator[Doubt]:
    """Columns that seem to say whose row it is, since rows that share a value are alike.

    Shops and postcodes make rows alike too. So unless its name says that it is an identifier, the
    labels must agree within it; and if it is an input, most other columns too.

    Args:
      x: The inputs. A table's ignored columns are looked at too.
      outcomes: The labels, and any other vector that a certificate counts.
      rows: Those that count.
      roles: The keys of columns that are not looked at.
    """
    total, rows = len(rows), _looked_at(x, rows)
    inputs = dict(columns_of(x, rows))
    candidates = [*inputs.items(), *_ignored(x, rows, roles)]
    measured = [_Scale.of(each[rows].reshape(len(rows), -1)[:, 0]) for each in outcomes]
    scales: dict[str, _Scale] = {}
    mixed = np.random.default_rng(0).permutation(len(rows))  # Neighbours in a file are alike too.

    def others(key: str) -> list[_Scale]:
        varied = (k for k, c in inputs.items() if k != key and not c.declared_text)
        keys = [*varied][:: math.ceil(len(inputs) / _COLUMNS_COMPARED) or 1]
        scales.update({k: _Scale.of_column(inputs[k]) for k in keys if k not in scales})
        return [scales[k] for k in keys if scales[k].variance > 0]

    for key, column in candidates:
        words, is_named = _words(column.name), looks_like_identifier(column.name)
        is_measurement = np.any(column.numbers % 1 > 0) and not is_named
        if (
            column.declared_text
            or is_measurement
            or (_PLACE_OR_KIND.search(words) and not is_named)
        ):
            continue
        filled = mixed[column.is_filled(mixed)]
        order = filled[np.argsort(column.identities[filled], kind="stable")]
        is_same = np.diff(column.identities[order]) == 0
        distinct = len(order) - is_same.sum()
        # A few people are numbered. A few subjects or accounts with names are categories.
        are_people = _PERSON.fullmatch(words) and all(
            re.search(r"\d", text) for text in column.texts[:_FEWEST_IDENTIFIERS]
        )
        # A part of a long table shows only a part of its repeats.
        repeats = is_same.sum() * (total / len(rows)) ** 2
        fewest = _FEWEST_PEOPLE if are_people else _FEWEST_IDENTIFIERS
        if distinct < fewest or repeats <= handful(total):
            continue
        sharing, adjacent = ((order[:-1][at], order[1:][at]) for at in (is_same, ~is_same))
        are_alike = any(s.likeness(*sharing) > _STRONG for s in measured)
        if is_named:
            are_alike = any(s.likeness(*sharing) > _WEAK for s in (*measured, *others(key)))
        elif are_alike and key in inputs:
            # Rows with the same age are alike too, but no more than those a year apart.
            gains = [s.likeness(*sharing) - max(s.likeness(*adjacent), 0) for s in others(key)]
            are_alike = len(gains) > 2 and statistics.median(gains) > _STRONG
        if are_alike and (is_named or not _is_date(column)):
            fix = "name it in --group_column" if isinstance(x, Table) else "pass it as `groups`"
            yield Doubt(
                f"Column {quote(column.name)} has {distinct:,} different values in "
                f"{len(order):,} rows, and rows that share one are alike. If it says whose row it "
                f"is, as a patient's number does, they are not independent: {fix}",
                "independent",
                column.name,
            )


def counters(x: Inputs, y: np.ndarray, rows: np.ndarray) -> Iterator[Doubt]:
    """Inputs that number the rows of a file in which the labels are, or once were, in order."""
    if len(rows := _looked_at(x, rows)) < _FEWEST_ROWS:
        return
    labels = _Scale.of(y[rows].reshape(len(rows), -1)[:, 0])
    changes = np.count_nonzero(np.diff(labels.values))
    is_sorted = not labels.are_ranks and 0 < changes < min(3 * len(labels.shares), len(rows) / 10)
    fix = "name it in --ignore_columns" if isinstance(x, Table) else "leave it out"
    for _, column in columns_of(x, rows):
        values = column.numbers
        if is_sorted and _is_date(column):
            values = column.dates(np.arange(len(rows)))[:, 0]
        if np.isnan(values).mean() > 0.05:
            continue
        order, steps = np.argsort(values, kind="stable"), np.diff(np.sort(values))
        is_even = np.median(steps) > 0 and np.mean(steps == np.median(steps)) > 0.75
        is_own = np.mean(steps > 0) > 0.95 and looks_like_identifier(column.name)
        counts = (is_even or is_own) and not np.any(values % 1 > 0)
        if (is_sorted and _keeps_one_direction(values)) or (
            counts and labels.likeness(order[:-1], order[1:]) > _SORTED
        ):
            yield Doubt(
                f"Column {quote(column.name)} numbers the rows, and the labels are sorted by it. "
                f"So it gives them away, which it will not do for new examples: {fix}",
                "known",
                column.name,
            )


def folded_names(groups: Coded) -> np.ndarray:
    """For each group, its name without what case, spaces and leading zeros make different."""
    if all(type(value) is int for value in groups.values):
        return np.array(groups.values).astype(str)
    import pyarrow as pa
    import pyarrow.compute as pc

    folded = pc.utf8_lower(pa.array(map(label_key, groups.values), pa.large_string()))
    for pattern, kept in ((r"(^|[^\d.])0+(\d)", r"\1\2"), (r"(\pL)[ _-]+(\d)|\s+(\D)", r"\1\2\3")):
        folded = pc.replace_substring_regex(folded, pattern, kept)
    return np.array(folded.to_pylist(), str)


def groups_spelled_twice(groups: Coded) -> Iterator[Doubt]:
    """Groups whose names differ only in case, spaces or leading zeros."""
    if not any(isinstance(value, str) for value in groups.values):
        return
    _, codes, times = np.unique(folded_names(groups), return_inverse=True, return_counts=True)
    if times.max() > 1:
        pair = np.flatnonzero(codes == times.argmax())[:2]
        one, other = sorted(int(np.argmax(groups.codes == group)) + 1 for group in pair)
        yield Doubt(
            f"{np.sum(times > 1):,} groups have a second spelling, which differs in case, spaces "
            f"or leading zeros, as in examples {one:,} and {other:,} (counted from 1). Each would "
            "count as two independent ones: spell it in one way",
            "distinct_groups",
        )


class _Scale(NamedTuple):
    """A column whose rows can be compared: centred ranks, or codes with their shares."""

    values: np.ndarray
    shares: np.ndarray
    are_ranks: bool

    @classmethod
    def of(cls, values: np.ndarray, is_ordered: bool | None = None) -> "_Scale":
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        shares = counts / len(codes)
        is_ordered = values.dtype.kind == "f" if is_ordered is None else is_ordered
        if is_ordered and len(counts) > _MOST_CODES:
            return cls((shares.cumsum() - shares / 2 - 0.5)[codes], shares, True)
        return cls(codes, shares, False)

    @classmethod
    def of_column(cls, column: Column) -> "_Scale":
        return cls.of(column.identities, is_ordered=bool(np.mean(column.codes < 0) > 0.5))

    @property
    def variance(self) -> float:
        return float(np.mean(self.values**2) if self.are_ranks else 1 - np.sum(self.shares**2))

    def likeness(self, first: np.ndarray, second: np.ndarray) -> float:
        """The correlation within these pairs of rows, or 0 if it may be luck."""
        one, other = self.values[first], self.values[second]
        if self.are_ranks:
            products = one * other
        else:
            by_chance = self.shares[one] + self.shares[other] - np.sum(self.shares**2)
            products = (one == other) - by_chance
        if products.sum() <= _SIGNIFICANT * math.sqrt(np.sum(products**2)) or self.variance <= 0:
            return 0.0
        return float(products.mean() / self.variance)


def _words(name: str) -> str:
    """A column's name in lower case, with spaces between its words: patientID is patient id."""
    return re.sub(r"[\W_]+", " ", re.sub(r"([a-z])([A-Z])", r"\1 \2", name)).strip().lower()


def _looked_at(x: Inputs, rows: np.ndarray) -> np.ndarray:
    """The first of these rows, as many as are quick to look at."""
    return rows[: min(_MOST_ROWS, _MOST_CELLS // min(max(_width(x), 1), MOST_COLUMNS))]


def _width(x: Inputs) -> int:
    return len(x.columns) if isinstance(x, Table) else getattr(x, "shape", (0, 1))[1]


def _ignored(x: Inputs, rows: np.ndarray, roles: Collection[str]) -> Iterator[tuple[str, Column]]:
    """A table's columns that are no inputs and have no other role, as texts."""
    if not isinstance(x, Table):
        return
    named = (x.raw.options.label_column or "", *items_of(x.raw.options.subgroup_columns))
    keys = x.raw.by_key.keys() - {*x.columns, *map(column_key, named), *roles}
    for key, name, (texts, codes) in x.spelled(sorted(keys), slice(rows[-1] + 1)):
        are_fractions = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", text) for text in texts[:20])
        if looks_like_identifier(name) or not are_fractions:
            is_missing = np.array([is_marker(text, ("", *MISSING_INPUTS)) for text in texts])
            codes = np.where(is_missing[codes], -1, codes)[rows]
            yield key, Column(name, np.full(len(rows), np.nan), codes, texts)


def _is_date(column: Column) -> bool:
    return bool(np.mean(np.isnan(column.dates(np.arange(_FEWEST_ROWS))).all(axis=1)) < 0.5)


def _keeps_one_direction(values: np.ndarray) -> bool:
    steps = np.diff(values[~np.isnan(values)])
    # A few steps may go the other way, where files were joined.
    against, along = sorted([np.sum(steps > 0), np.sum(steps < 0)])
    return bool(along > 0.95 * len(values) - 2 and against <= 3 + len(values) / 200)
