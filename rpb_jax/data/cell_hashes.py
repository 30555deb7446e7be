"""Quick hashes of the cells of a large table, as its source holds them."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from rpb_jax.data import hashing
from rpb_jax.data.cells import as_arrow, as_numpy

if TYPE_CHECKING:
    import pyarrow as pa

# A text of up to this many bytes is padded to that length, and hashed as words of eight bytes.
_SHORT_TEXT_BYTES = 48


def hash_arrow_rows(block: "pa.Table") -> np.ndarray:
    """Hashes each row to 64 bits, by its numbers and by the spelling of its other cells."""
    import pyarrow as pa
    import pyarrow.compute as pc

    hashes = np.zeros(len(block), np.uint64)
    texts = []
    for column in block.columns:
        if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
            hashes = hashing.mix_in_numbers(hashes, column.to_numpy())
        else:
            texts.append(column.cast(pa.large_string()))
    if not texts:
        return hashes
    separator = pa.scalar("\x1f", pa.large_string())
    joined = pc.binary_join_element_wise(*texts, separator, null_handling="replace")
    return hashing.mix_in_hashes(hashes, _hash_arrow_texts(joined.combine_chunks()))


def _hash_arrow_texts(texts: "pa.LargeStringArray") -> np.ndarray:
    """Hashes each text. The short ones are hashed all at once, since there may be many millions."""
    import pyarrow as pa
    import pyarrow.compute as pc

    lengths = as_numpy(pc.binary_length(texts))
    is_short = lengths <= _SHORT_TEXT_BYTES
    hashes = lengths.astype(np.uint64)
    if is_short.any():
        padded = pc.ascii_rpad(texts.filter(as_arrow(is_short)), _SHORT_TEXT_BYTES)
        _, _, content = padded.buffers()
        n_words = len(padded) * _SHORT_TEXT_BYTES // 8
        words = np.frombuffer(content, "<u8", n_words).reshape(len(padded), -1)
        # The length goes in first, since padding makes "a" and "a " the same.
        start = hashing.mix_in_hashes(hashes[is_short], np.zeros(len(padded), np.uint64))
        hashes[is_short] = functools.reduce(hashing.mix_in_hashes, words.T, start)
    long_texts = texts.filter(as_arrow(~is_short)).cast(pa.large_binary())
    hashes[~is_short] = hashing.hash_byte_strings(long_texts.to_pylist())
    return hashes
