"""Quick hashes of the cells of a large table, as its source holds them."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from rpb_jax.data import hashing
from rpb_jax.data.cells import as_arrow, as_numpy

if TYPE_CHECKING:
    import pyarrow as pa

_SHORT_BYTES = 48


def hash_rows(block: "pa.Table") -> np.ndarray:
    """A hash of each row, by its numbers and by the spelling of its other cells."""
    import pyarrow as pa
    import pyarrow.compute as pc

    hashes = np.zeros(len(block), np.uint64)
    texts = []
    for column in block.columns:
        if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
            hashes = hashing.with_numbers(hashes, column.to_numpy())
        else:
            texts.append(column.cast(pa.large_string()))
    if not texts:
        return hashes
    joint = pa.scalar("\x1f", pa.large_string())
    joined = pc.binary_join_element_wise(*texts, joint, null_handling="replace")
    return hashing.with_words(hashes, _hash_texts(joined.combine_chunks()))


def _hash_texts(texts: "pa.LargeStringArray") -> np.ndarray:
    """A hash of each text. Short ones are hashed all at once, since there may be many millions."""
    import pyarrow as pa
    import pyarrow.compute as pc

    lengths = as_numpy(pc.binary_length(texts))
    is_short = lengths <= _SHORT_BYTES
    hashes = lengths.astype(np.uint64)
    if is_short.any():
        padded = pc.ascii_rpad(texts.filter(as_arrow(is_short)), _SHORT_BYTES)
        count = len(padded) * _SHORT_BYTES // 8
        words = np.frombuffer(padded.buffers()[2], "<u8", count).reshape(len(padded), -1)
        start = hashing.with_words(hashes[is_short], np.zeros(len(padded), np.uint64))
        hashes[is_short] = functools.reduce(hashing.with_words, words.T, start)
    long = texts.filter(as_arrow(~is_short)).cast(pa.large_binary())
    hashes[~is_short] = hashing.hash_words(long.to_pylist())
    return hashes
