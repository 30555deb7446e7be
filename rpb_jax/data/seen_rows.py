"""Knowing again the rows that an encoder was fitted on, so that no stage is evaluated on them."""

import dataclasses

import numpy as np

from rpb_jax.data import doubts, hashing, overlap, shuffling
from rpb_jax.data.copies import Copies
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.encoding.origin import FittedOn
from rpb_jax.data.messages import Doubt
from rpb_jax.data.shuffling import Units

_ENCODER_SAW_ROWS = Doubt(
    "The encoder was fitted on some of these rows, which would then be evaluated on: "
    "leave it out, or fit it on other data",
    declaration="fitted_elsewhere",
)


def record_seen_rows(
    encoder: Encoder, copies: Copies, units: Units, seed: int, n_reserved: int
) -> Encoder:
    """Returns the encoder with a record of the rows that it has just been fitted on.

    Args:
      encoder: It was fitted on the first `n_reserved` of `units`.
      copies: What the search for copies found, which has a hash of each row.
      units: The shuffled groups of rows. Without groups, each row is a unit.
      seed: The seed of that shuffle.
      n_reserved: How many units were set aside for fitting.
    """
    seen_rows = copies.hashes[units.take_rows_of_first(n_reserved)]
    return dataclasses.replace(
        encoder,
        fitted_on=FittedOn(seed, n_reserved, hashing.compute_hex_digest(seen_rows)),
        seen_rows=seen_rows,
        data_digest=copies.digest,
    )


def count_seen_units(
    encoder: Encoder, dataset: Dataset, copies: Copies, seed: int, fingerprint: str
) -> int:
    """How many first shuffled rows, or groups, an encoder from the user was fitted on.

    That is 0 for an encoder of other data. One that saw these rows under another shuffle cannot be
    made safe by reserving the first units, so it is refused unless the user has declared otherwise.

    Args:
      encoder: It was fitted before, on these data or on others.
      dataset: The training data.
      copies: What the search for copies found in them.
      seed: The seed of their shuffle.
      fingerprint: Their fingerprint.
    """
    origin = encoder.fitted_on
    if origin is None:
        return 0
    # If these are the encoder's data, its own seed puts its rows first again.
    units = shuffling.shuffle_units(copies.rows, dataset.groups, origin.seed, fingerprint)
    first_rows = copies.hashes[units.take_rows_of_first(origin.n_reserved)]
    saw_first_rows = hashing.compute_hex_digest(first_rows) == origin.digest
    if saw_first_rows and origin.seed == seed:
        return origin.n_reserved
    if saw_first_rows or _has_seen_any_rows(encoder, copies):
        doubts.refuse_open_doubts([_ENCODER_SAW_ROWS], dataset.read_options)
    return 0


def _has_seen_any_rows(encoder: Encoder, copies: Copies) -> bool:
    """Whether its data were these in any order, or its rows overlap these beyond chance."""
    if copies.have_digest(encoder.data_digest):
        return True
    if encoder.seen_rows is None:
        return False
    seen, times = np.unique(encoder.seen_rows, return_counts=True)
    return overlap.count_overlap(seen, times, copies.hashes[copies.rows]) > 0
