"""Notices a batch that was sent before, from hashes of its rows and in bounded space."""

import dataclasses
import hashlib
import math
import warnings
from typing import NamedTuple

import numpy as np

from rpb_jax import data
from rpb_jax.errors import RpbError, RpbWarning

# The row hashes that are kept: the smallest ones, which are a random sample of all.
_SKETCH = 2**14
# Refusing a batch that repeats by chance would drop it for its contents, so that must be rare.
_REFUSE_BELOW = math.log(1e-12)
_WARN_BELOW = math.log(1e-3)
_VALUES_AT_ONCE = 2**22
_FEWEST_TO_TRUST_THE_PAST = 5


class Seen(NamedTuple):
    """A digest of each batch so far, and a sample of row hashes with how often each came."""

    batches: np.ndarray = np.zeros(0, np.uint64)
    rows: np.ndarray = np.zeros(0, np.uint64)
    times: np.ndarray = np.zeros(0, np.int64)


def encoded_hashes(examples: data.Examples) -> np.ndarray:
    """A hash of each example as the model sees it: columns that it ignores hide no repeat."""
    rows = max(1, _VALUES_AT_ONCE // math.prod(examples.input_shape))
    blocks = np.array_split(np.arange(len(examples)), -(-len(examples) // rows))
    return np.concatenate(
        [data.row_hashes(data.from_arrays(*examples.take(block))) for block in blocks]
    )


def raw_hashes(encoder: data.Encoder, dataset: data.Dataset) -> np.ndarray:
    """A hash of each example before a feature map, whose rounding would hide a repeat."""
    return data.row_hashes(dataclasses.replace(dataset, x=encoder._used(dataset.x)))


def digest(hashes: np.ndarray) -> int:
    """One number for a batch, whatever the order of its rows."""
    return int.from_bytes(hashlib.sha256(np.sort(hashes).astype("<u8").tobytes()).digest()[:8])


def check(seen: Seen, hashes: np.ndarray) -> None:
    """Refuses a batch that was sent before, and warns of one that overlaps earlier ones."""
    # Good and Turing's estimate, made cautious, of the chance that a new row equals an old one.
    chance = (seen.times[seen.times > 1].sum() + 3) / (seen.times.sum() + 3)
    distinct, times = np.unique(hashes, return_counts=True)
    (earlier,) = np.nonzero(seen.batches == np.uint64(digest(hashes)))
    if len(earlier):
        log_chance = _log_chance_under_any_distribution(times)
        if len(distinct) >= _FEWEST_TO_TRUST_THE_PAST:
            log_chance = min(log_chance, len(distinct) * math.log(chance))
        repeat = f"these {len(hashes)} rows are those of batch {earlier[0] + 1}"
        if log_chance < _REFUSE_BELOW:
            raise RpbError(f"{repeat}: a batch that is sent again is no new sample")
        _warn(f"{repeat}; so few may repeat by chance, and they are counted as new")
        return
    sampled = hashes if len(seen.rows) < _SKETCH else hashes[hashes <= seen.rows[-1]]
    overlap = int(np.isin(sampled, seen.rows).sum())
    expected = chance * len(sampled)
    # Chernoff's bound on the chance of so many repeats.
    if (
        overlap > expected
        and overlap - expected - overlap * math.log(overlap / expected) < _WARN_BELOW
    ):
        _warn(f"about {overlap / len(sampled):.0%} of this batch's rows came in earlier batches")


def remember(seen: Seen, hashes: np.ndarray) -> Seen:
    """`seen` with one more batch."""
    rows, inverse = np.unique(np.concatenate([seen.rows, hashes]), return_inverse=True)
    times = np.bincount(inverse, np.concatenate([seen.times, np.ones(len(hashes))]))
    batches = np.append(seen.batches, np.uint64(digest(hashes)))
    return Seen(batches, rows[:_SKETCH], times[:_SKETCH].astype(np.int64))


def _log_chance_under_any_distribution(times: np.ndarray) -> float:
    """No distribution draws these rows more often than their own frequencies do."""
    n = int(times.sum())
    return math.lgamma(n + 1) + sum(
        k * math.log(k / n) - math.lgamma(k + 1) for k in times.tolist()
    )


def _warn(message: str) -> None:
    warnings.warn(
        f"{message}. If they are copies, the certificate is void.", RpbWarning, stacklevel=2
    )
