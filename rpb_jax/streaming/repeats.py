"""Notices rows that were sent before, from hashes of its rows and in bounded space."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rpb_jax.data import Dataset, Encoder, Examples, copies, from_arrays
from rpb_jax.data.hashing import digest, row_hashes
from rpb_jax.data.messages import Doubt

# The row hashes that are kept: the smallest ones, which are a random sample of all.
_SKETCH = 2**14
# Refusing a batch that repeats by chance would drop it for its contents, so that must be rare.
_REFUSE_BELOW = math.log(1e-12)
_DOUBT_BELOW = math.log(1e-3)
_VALUES_AT_ONCE = 2**22
_FEWEST_TO_TRUST_THE_PAST = 5


class RowHashes(NamedTuple):
    """A digest of each batch so far, and a sample of row hashes with how often each came."""

    batches: np.ndarray = np.zeros(0, np.uint64)
    rows: np.ndarray = np.zeros(0, np.uint64)
    times: np.ndarray = np.zeros(0, np.int64)


def hashes_of(encoder: Encoder, dataset: Dataset, examples: Examples) -> np.ndarray:
    """A hash of each of the `examples`, which are rows of the data set.

    It is taken as the model sees them, so that columns which it ignores hide no repeat; but before
    a feature map, whose rounding would.
    """
    if encoder.mapping is not None:
        as_used = dataclasses.replace(dataset, x=encoder.read(dataset.x))
        return row_hashes(as_used)[np.sort(examples._order)]
    rows = max(1, _VALUES_AT_ONCE // math.prod(examples.input_shape))
    blocks = np.array_split(np.arange(len(examples)), -(-len(examples) // rows))
    return np.concatenate([row_hashes(from_arrays(*examples.take(block))) for block in blocks])


def came_before(seen: RowHashes, hashes: np.ndarray) -> Iterator[Doubt]:
    """A batch that was sent before, or that overlaps earlier ones more than chance explains."""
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
        return
    sampled = hashes if len(seen.rows) < _SKETCH else hashes[hashes <= seen.rows[-1]]
    if shared := copies.overlap(seen.rows, seen.times, sampled):
        yield Doubt(
            f"About {shared / len(sampled):.0%} of these rows came in earlier batches, an overlap "
            "that chance does not explain: give only the rows that are new",
            "new_rows",
        )


def remember(seen: RowHashes, hashes: np.ndarray) -> RowHashes:
    """`seen` with one more batch."""
    rows, inverse = np.unique(np.concatenate([seen.rows, hashes]), return_inverse=True)
    times = np.bincount(inverse, np.concatenate([seen.times, np.ones(len(hashes))]))
    batches = np.append(seen.batches, np.uint64(digest(hashes)))
    return RowHashes(batches, rows[:_SKETCH], times[:_SKETCH].astype(np.int64))


def _log_chance_under_any_distribution(times: np.ndarray) -> float:
    """No distribution draws these rows more often than their own frequencies do."""
    n = int(times.sum())
    return math.lgamma(n + 1) + sum(
        k * math.log(k / n) - math.lgamma(k + 1) for k in times.tolist()
    )
