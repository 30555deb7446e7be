"""Notices rows that were sent before, from hashes of its rows and in bounded space."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rpb_jax.data import Dataset, Encoder, Examples, clusters, copies, from_arrays, hashing, overlap
from rpb_jax.data.hashing import digest, row_hashes
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.messages import Doubt, quote
from rpb_jax.data.repeats import select_impossible
from rpb_jax.data.spelling import MISSING_INPUTS, code_text, column_key, is_marker
from rpb_jax.data.table import Table
from rpb_jax.data.views import exact_view_of

# The hashes of one kind that are kept: the smallest ones, which are a random sample of all.
_SKETCH = 2**14
# Refusing a batch that repeats by chance would drop it for its contents, so that must be rare.
_REFUSE_BELOW = math.log(1e-12)
_DOUBT_BELOW = math.log(1e-3)
_VALUES_AT_ONCE = 2**22
_FEWEST_TO_TRUST_THE_PAST = 5
_FEWEST_IDENTIFIERS = 5
# The last byte of an identifier's hash stands for its column.
_COLUMN_BITS = np.uint64(0xFF)
_NO_HASHES = np.zeros(0, np.uint64)
_NO_TIMES = np.zeros(0, np.int64)


class RowHashes(NamedTuple):
    """What a stream remembers of its batches.

    Attributes:
      batches: A digest of each batch.
      rows: A sample of the hashes of encoded rows with their labels.
      times: How often each of them came.
      inputs: A sample of the hashes of inputs alone.
      input_times: How often each of them came.
      identifiers: A sample of the hashes of the values of named identifiers.
      identifier_times: How often each of them came.
    """

    batches: np.ndarray = _NO_HASHES
    rows: np.ndarray = _NO_HASHES
    times: np.ndarray = _NO_TIMES
    inputs: np.ndarray = _NO_HASHES
    input_times: np.ndarray = _NO_TIMES
    identifiers: np.ndarray = _NO_HASHES
    identifier_times: np.ndarray = _NO_TIMES


class BatchHashes(NamedTuple):
    """The hashes of one batch, as in `RowHashes`. The identifiers are by their column's name."""

    rows: np.ndarray
    inputs: np.ndarray
    identifiers: dict[str, np.ndarray]


def hashes_of(encoder: Encoder, dataset: Dataset, examples: Examples) -> BatchHashes:
    """The hashes of the `examples`, which are rows of the data set."""
    rows = np.sort(examples._order)
    x = encoder.read(dataset.x)
    return BatchHashes(
        rows=_hash_encoded(encoder, dataclasses.replace(dataset, x=x), examples),
        inputs=hashing.input_hashes(_used_by(encoder, x))[rows],
        identifiers=_hash_identifiers(x, rows) if isinstance(x, Table) else {},
    )


def _hash_encoded(encoder: Encoder, as_used: Dataset, examples: Examples) -> np.ndarray:
    """A hash of each example with its label.

    It is taken as the model sees them, so that columns which it ignores hide no repeat; but before
    a feature map, whose rounding would.
    """
    if encoder.mapping is not None:
        return row_hashes(as_used)[np.sort(examples._order)]
    rows = max(1, _VALUES_AT_ONCE // math.prod(examples.input_shape))
    blocks = np.array_split(np.arange(len(examples)), -(-len(examples) // rows))
    return np.concatenate([row_hashes(from_arrays(*examples.take(block))) for block in blocks])


def _used_by(encoder: Encoder, x: Inputs) -> Inputs:
    """The inputs without the columns of which the encoder makes nothing."""
    return x.only(encoder._kinds) if isinstance(x, Table) else x


def _hash_identifiers(table: Table, rows: np.ndarray) -> dict[str, np.ndarray]:
    """By name, the hashes of the filled cells of each column that is named like an identifier."""
    names = clusters.identifier_columns(table)
    hashes = {}
    for key, _, (texts, codes) in table.spelled(names, slice(None)):
        is_filled = np.array([not is_marker(text, ("", *MISSING_INPUTS)) for text in texts])
        words = hashing.text_words(f"{key}:{code_text(text)}" for text in texts)
        words = (words & ~_COLUMN_BITS) | _mark_of(names[key])
        hashes[names[key]] = words[codes[rows]][is_filled[codes[rows]]]
    return hashes


def _mark_of(column: str) -> np.uint64:
    return hashing.text_words([column_key(column)])[0] & _COLUMN_BITS


def came_before(seen: RowHashes, batch: BatchHashes) -> list[Doubt]:
    """The doubts about a batch whose rows, inputs or identifiers came in earlier ones."""
    about_rows = [
        *_find_repeated_batch(seen, batch.rows),
        *_find_overlap(seen.rows, seen.times, batch.rows),
        *_find_overlap(seen.inputs, seen.input_times, batch.inputs),
    ]
    return about_rows[:1] or list(_find_known_identifiers(seen, batch))


def _find_repeated_batch(seen: RowHashes, hashes: np.ndarray) -> Iterator[Doubt]:
    """A batch that was sent before, in any order."""
    # Good and Turing's estimate, made cautious, of the chance that a new row equals an old one.
    chance = (seen.times[seen.times > 1].sum() + 3) / (seen.times.sum() + 3)
    distinct, times = np.unique(hashes, return_counts=True)
    (earlier,) = np.nonzero(seen.batches == np.uint64(digest(hashes)))
    if len(earlier):
        log_chance = _log_chance_under_any_distribution(times)
        if len(distinct) >= _FEWEST_TO_TRUST_THE_PAST:
            log_chance = min(log_chance, len(distinct) * math.log(chance))
        repeat = f"These {len(hashes)} rows are those of batch {earlier[0] + 1}"
        if log_chance < _REFUSE_BELOW:
            yield Doubt(f"{repeat}: a batch that is sent again is no new sample")
        elif len(distinct) * math.log(chance) < _DOUBT_BELOW:
            yield Doubt(f"{repeat}, and seem to have been sent again", "new_rows")


def _find_overlap(old: np.ndarray, times: np.ndarray, new: np.ndarray) -> Iterator[Doubt]:
    sampled = _within_sample(old, new)
    shared = overlap.count_overlap(old, times, sampled)
    if shared:
        yield Doubt(
            f"About {shared / len(sampled):.0%} of these rows came in earlier batches, an overlap "
            "that chance does not explain: give only the rows that are new",
            "new_rows",
        )


def _find_known_identifiers(seen: RowHashes, batch: BatchHashes) -> Iterator[Doubt]:
    """Identifiers whose values came in earlier batches.

    Whether such rows are alike cannot be seen, since a stream keeps none. Only where values recur
    within the batch as readily has its inspection seen that they are not.
    """
    for name, hashes in batch.identifiers.items():
        is_own = (seen.identifiers & _COLUMN_BITS) == _mark_of(name)
        old = seen.identifiers[is_own]
        sampled = _within_sample(seen.identifiers, hashes)
        if len(old) < _FEWEST_IDENTIFIERS or not len(sampled):
            continue
        shared = np.isin(sampled, old).sum()
        share = shared / len(sampled)
        if overlap.is_handful(share * len(hashes), len(hashes)):
            continue
        recur_within = len(hashes) - len(np.unique(hashes)) > clusters.handful(len(hashes))
        if recur_within and not overlap.count_overlap(old, seen.identifier_times[is_own], sampled):
            continue
        yield Doubt(
            f"In about {share:.0%} of these rows, column {quote(name)} has a value that came in an "
            "earlier batch. If it says whose row it is, as a patient's number does, they are not "
            "independent: give each only once, or use `rpb train` with --group_column on all rows",
            "independent",
            name,
        )


def _within_sample(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The new hashes of which the sample of old ones can tell whether they came before."""
    return new if len(old) < _SKETCH else new[new <= old[-1]]


def drop_earlier_copies(
    seen: RowHashes, encoder: Encoder, as_used: Dataset, rows: np.ndarray
) -> np.ndarray:
    """These rows of a batch, without the handful whose inputs came before and not by chance."""
    if copies.are_declared_new(as_used):
        return rows
    x = _used_by(encoder, as_used.x)
    view = exact_view_of(x)
    known = rows[np.isin(view.hashes[rows], seen.inputs)]
    copied = select_impossible(view, known, int(seen.input_times.sum()))
    # A batch cannot be empty, and one of a few rows shows too little to judge chance by.
    return np.setdiff1d(rows, copied) if overlap.is_handful(len(copied), len(rows)) else rows


def remember(seen: RowHashes, batch: BatchHashes) -> RowHashes:
    """`seen` with one more batch."""
    identifiers = np.concatenate([_NO_HASHES, *batch.identifiers.values()])
    return RowHashes(
        np.append(seen.batches, np.uint64(digest(batch.rows))),
        *_add_to_sample(seen.rows, seen.times, batch.rows),
        *_add_to_sample(seen.inputs, seen.input_times, batch.inputs),
        *_add_to_sample(seen.identifiers, seen.identifier_times, identifiers),
    )


def _add_to_sample(
    old: np.ndarray, times: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    hashes, which = np.unique(np.concatenate([old, new]), return_inverse=True)
    times = np.bincount(which, np.concatenate([times, np.ones(len(new))]))
    return hashes[:_SKETCH], times[:_SKETCH].astype(np.int64)


def _log_chance_under_any_distribution(times: np.ndarray) -> float:
    """No distribution draws these rows more often than their own frequencies do."""
    n = int(times.sum())
    return math.lgamma(n + 1) + sum(
        k * math.log(k / n) - math.lgamma(k + 1) for k in times.tolist()
    )
