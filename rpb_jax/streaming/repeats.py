"""Notices rows that a stream was sent before, from their hashes and in bounded space.

A stream keeps no example. It keeps a digest of every batch, and a *sample* of each kind of row
hash: the smallest hashes so far, which are a random sample of all.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rpb_jax.data import Dataset, Encoder, Examples, clusters, copies, from_arrays, hashing, overlap
from rpb_jax.data.hashing import compute_unordered_digest, row_hashes
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.messages import Doubt, quote
from rpb_jax.data.repeats import select_impossible
from rpb_jax.data.spelling import MISSING_INPUTS, is_marker, make_column_key, normalize_code
from rpb_jax.data.table import Table
from rpb_jax.data.views import make_exact_view

# How many hashes of one kind are kept.
_HASH_SAMPLE_SIZE = 2**14
# Refusing a batch that repeats by chance would drop it for its contents, so that must be rare.
_LOG_CHANCE_TO_REFUSE = math.log(1e-12)
# A repeat whose chance lies between the two is refused only until the user declares its rows new.
_LOG_CHANCE_TO_DOUBT = math.log(1e-3)
# A batch is encoded and hashed in blocks of about this many numbers, to bound the memory.
_VALUES_HASHED_AT_ONCE = 2**22
# A batch needs this many different rows to be refused for good on an estimate from earlier batches.
_FEWEST_TO_TRUST_THE_PAST = 5
# A column is followed across batches once this many of its values are in the sample.
_FEWEST_KNOWN_IDENTIFIERS = 5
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
    """All hashes of one batch.

    Attributes:
      rows: One for each encoded row with its label.
      inputs: One for each row's inputs alone.
      identifiers: By the name of each column that is named like an identifier, one for each of its
        values that is not missing.
    """

    rows: np.ndarray
    inputs: np.ndarray
    identifiers: dict[str, np.ndarray]


def hash_batch(encoder: Encoder, dataset: Dataset, examples: Examples) -> BatchHashes:
    """Hashes the `examples`, which are rows of the data set."""
    rows = np.sort(examples._order)
    x = encoder.read(dataset.x)
    return BatchHashes(
        rows=_hash_encoded_examples(encoder, dataclasses.replace(dataset, x=x), examples),
        inputs=hashing.hash_input_rows(_select_used_inputs(encoder, x))[rows],
        identifiers=_hash_identifiers(x, rows) if isinstance(x, Table) else {},
    )


def _hash_encoded_examples(encoder: Encoder, as_used: Dataset, examples: Examples) -> np.ndarray:
    """Hashes each example with its label.

    An example is hashed as the model sees it, so that a column which the model ignores cannot hide
    a repeat. With a feature map the row is hashed before it, since its rounding could hide one.
    """
    if encoder.mapping is not None:
        return row_hashes(as_used)[np.sort(examples._order)]
    rows_per_block = max(1, _VALUES_HASHED_AT_ONCE // math.prod(examples.input_shape))
    n_blocks = math.ceil(len(examples) / rows_per_block)
    blocks = np.array_split(np.arange(len(examples)), n_blocks)
    return np.concatenate([row_hashes(from_arrays(*examples.take(block))) for block in blocks])


def _select_used_inputs(encoder: Encoder, x: Inputs) -> Inputs:
    """Returns the inputs without the columns that the encoder ignores."""
    return x.select_columns(encoder._kinds) if isinstance(x, Table) else x


def _hash_identifiers(table: Table, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Hashes the values, in these rows, of each column that is named like an identifier.

    Returns them by the column's name. Missing values are left out.
    """
    names = clusters.find_identifier_columns(table)
    hashes = {}
    for key, _, (texts, codes) in table.spell_columns(names, slice(None)):
        # `texts` are the column's different values, and `codes` each row's index among them.
        is_present = np.array([not is_marker(text, ("", *MISSING_INPUTS)) for text in texts])
        text_hashes = hashing.hash_texts(f"{key}:{normalize_code(text)}" for text in texts)
        text_hashes = (text_hashes & ~_COLUMN_BITS) | _hash_column_name(names[key])
        row_codes = codes[rows]
        hashes[names[key]] = text_hashes[row_codes][is_present[row_codes]]
    return hashes


def _hash_column_name(column: str) -> np.uint64:
    """Returns the byte that ends the hash of every value of this column."""
    return hashing.hash_texts([make_column_key(column)])[0] & _COLUMN_BITS


def find_repeats_of_earlier_batches(seen: RowHashes, batch: BatchHashes) -> list[Doubt]:
    """Finds the doubts about a batch whose rows, inputs or identifiers came in earlier ones.

    If its rows or inputs did, only the first such doubt is returned: the others would repeat it. A
    doubt is a reason to refuse the batch, with the option, if any, by which a user can settle it.
    """
    about_rows = [
        *_find_repeated_batch(seen, batch.rows),
        *_find_overlap(seen.rows, seen.times, batch.rows),
        *_find_overlap(seen.inputs, seen.input_times, batch.inputs),
    ]
    if about_rows:
        return about_rows[:1]
    return list(_find_known_identifiers(seen, batch))


def _find_repeated_batch(seen: RowHashes, hashes: np.ndarray) -> Iterator[Doubt]:
    """Yields a doubt if these rows are an earlier batch again, in any order, and not by chance.

    A doubt is a reason to refuse the batch. `seen` is what the stream remembers of earlier ones.
    """
    (earlier,) = np.nonzero(seen.batches == np.uint64(compute_unordered_digest(hashes)))
    if not len(earlier):
        return
    distinct, times = np.unique(hashes, return_counts=True)
    # Good and Turing's estimate, made cautious, of the chance that a new row equals an old one.
    chance_per_row = (seen.times[seen.times > 1].sum() + 3) / (seen.times.sum() + 3)
    estimated_log_chance = len(distinct) * math.log(chance_per_row)
    log_chance = _bound_log_chance_of_rows(times)
    if len(distinct) >= _FEWEST_TO_TRUST_THE_PAST:
        log_chance = min(log_chance, estimated_log_chance)

    repeat = f"These {len(hashes)} rows are those of batch {earlier[0] + 1}"
    if log_chance < _LOG_CHANCE_TO_REFUSE:
        yield Doubt(f"{repeat}: a batch that is sent again is no new sample")
    elif estimated_log_chance < _LOG_CHANCE_TO_DOUBT:
        yield Doubt(f"{repeat}, and seem to have been sent again", declaration="new_rows")


def _find_overlap(old: np.ndarray, times: np.ndarray, new: np.ndarray) -> Iterator[Doubt]:
    """Yields a doubt if more `new` hashes are in the sample of `old` ones than chance explains.

    A doubt is a reason to refuse the batch. `times` says how often each old hash came.
    """
    sampled = _select_within_sample(old, new)
    shared = overlap.count_overlap(old, times, sampled)
    if shared:
        yield Doubt(
            f"About {shared / len(sampled):.0%} of these rows came in earlier batches, an overlap "
            "that chance does not explain: give only the rows that are new",
            declaration="new_rows",
        )


def _find_known_identifiers(seen: RowHashes, batch: BatchHashes) -> Iterator[Doubt]:
    """Yields a doubt for each identifier column that shares many values with earlier batches.

    A stream keeps no rows, so it cannot see whether rows with the same value are alike. It lets a
    column pass only if its values recur as readily within the batch: then the batch's own
    inspection has seen that such rows are not alike.
    """
    for name, hashes in batch.identifiers.items():
        is_of_column = (seen.identifiers & _COLUMN_BITS) == _hash_column_name(name)
        old = seen.identifiers[is_of_column]
        sampled = _select_within_sample(seen.identifiers, hashes)
        if len(old) < _FEWEST_KNOWN_IDENTIFIERS or not len(sampled):
            continue
        known_fraction = np.isin(sampled, old).sum() / len(sampled)
        if overlap.is_handful(known_fraction * len(hashes), len(hashes)):
            continue
        repeats_in_batch = len(hashes) - len(np.unique(hashes))
        recurs_in_batch = repeats_in_batch > clusters.count_tolerated_repeats(len(hashes))
        old_times = seen.identifier_times[is_of_column]
        if recurs_in_batch and not overlap.count_overlap(old, old_times, sampled):
            continue
        yield Doubt(
            f"In about {known_fraction:.0%} of these rows, column {quote(name)} has a value that "
            "came in an earlier batch. If it says whose row it is, as a patient's number does, "
            "they are not independent: give each only once, or use `rpb train` with "
            "--group_column on all rows",
            declaration="independent",
            column=name,
        )


def _select_within_sample(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Returns the new hashes of which the sorted sample of old ones can tell if they came before.

    Once the sample is full, those are the hashes up to its largest.
    """
    if len(old) < _HASH_SAMPLE_SIZE:
        return new
    return new[new <= old[-1]]


def drop_earlier_copies(
    seen: RowHashes, encoder: Encoder, as_used: Dataset, rows: np.ndarray
) -> np.ndarray:
    """Returns these rows of a batch, without a handful whose inputs came before, not by chance.

    Args:
      seen: The hashes of the earlier batches.
      encoder: The stream's encoder.
      as_used: The batch, with its inputs as the encoder reads them. If the user has declared its
        rows new, none is dropped.
      rows: The positions of the batch's rows that count so far.
    """
    if copies.are_declared_new(as_used):
        return rows
    x = _select_used_inputs(encoder, as_used.x)
    view = make_exact_view(x)
    known = rows[np.isin(view.hashes[rows], seen.inputs)]
    copied = select_impossible(view, known, int(seen.input_times.sum()))
    # A batch cannot be empty, and one of a few rows shows too little to judge chance by.
    return np.setdiff1d(rows, copied) if overlap.is_handful(len(copied), len(rows)) else rows


def remember(seen: RowHashes, batch: BatchHashes) -> RowHashes:
    """Returns `seen` with the hashes of one more batch added."""
    identifiers = np.concatenate([_NO_HASHES, *batch.identifiers.values()])
    return RowHashes(
        np.append(seen.batches, np.uint64(compute_unordered_digest(batch.rows))),
        *_add_to_sample(seen.rows, seen.times, batch.rows),
        *_add_to_sample(seen.inputs, seen.input_times, batch.inputs),
        *_add_to_sample(seen.identifiers, seen.identifier_times, identifiers),
    )


def _add_to_sample(
    old: np.ndarray, times: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merges `new` hashes into a sample of `old` ones, each of which came `times` times.

    Returns the smallest different hashes, sorted, and how often each has come now.
    """
    hashes, indices = np.unique(np.concatenate([old, new]), return_inverse=True)
    times = np.bincount(indices, weights=np.concatenate([times, np.ones(len(new))]))
    return hashes[:_HASH_SAMPLE_SIZE], times[:_HASH_SAMPLE_SIZE].astype(np.int64)


def _bound_log_chance_of_rows(times: np.ndarray) -> float:
    """Bounds the log of the chance that a fresh sample has these rows as often as `times` says.

    It is their multinomial probability under their own frequencies, which no distribution exceeds.
    """
    n = int(times.sum())
    terms = [k * math.log(k / n) - math.lgamma(k + 1) for k in times.tolist()]
    return math.lgamma(n + 1) + sum(terms)
