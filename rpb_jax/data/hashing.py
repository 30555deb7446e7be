"""Hashes of parsed content. Runs and streams store them, so their definitions cannot change."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping

import numpy as np

from rpb_jax.data import limits
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.inputs import Inputs, Several
from rpb_jax.data.labels import Coded, label_key
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.table import Table


def fingerprint(x: Inputs, y: np.ndarray) -> str:
    """The SHA-256 of examples in their order, read a block at a time."""
    whole = hashlib.sha256(json.dumps([len(x), _layout(x)]).encode())
    if isinstance(x, Pictures):
        whole.update(b"".join(x.digests))
    elif isinstance(x, Table):
        for column in x.columns.values():
            whole.update(_cell_words(column.numbers, column.codes, column.texts).tobytes())
    else:
        for array in _arrays(x):
            dtype = array.dtype.newbyteorder("<")
            for rows in limits.row_blocks(len(array), math.prod(array.shape[1:])):
                whole.update(np.ascontiguousarray(array[rows], dtype).data)
    whole.update(_label_words(y).tobytes())
    return whole.hexdigest()


def _layout(x: Inputs) -> object:
    if isinstance(x, Pictures):
        return "pictures"
    if isinstance(x, Several):
        return [x.names, *map(_layout, x.arrays)]
    return list(x.columns) if isinstance(x, Table) else [x.dtype.name, *x.shape[1:]]


def _arrays(x: np.ndarray | Several) -> tuple[np.ndarray, ...]:
    return x.arrays if isinstance(x, Several) else (x,)


def with_columns(start: str, columns: Mapping[str, Coded]) -> str:
    """A fingerprint that also covers columns that are no inputs, such as the groups."""
    for name, column in sorted(columns.items()):
        words = _text_words(map(label_key, column.values))[column.codes]
        start = hashlib.sha256(json.dumps([start, name]).encode() + words.tobytes()).hexdigest()
    return start


def row_hashes(dataset: Dataset) -> np.ndarray:
    """A uint64 for each training row and its label, whatever its file format, dtype or shape.

    Numbers are compared at float32's precision, except that whole numbers stay exact.
    """
    x = dataset.x
    if isinstance(x, Pictures):
        inputs = _hash_words(x.digests)
    elif isinstance(x, Table):
        cells = [_cell_words(rounded(c.numbers), c.codes, c.texts) for c in x.columns.values()]
        inputs = _hash_words(row.tobytes() for row in np.stack(cells, axis=1))
    else:
        inputs = np.zeros(len(x), np.uint64)
        for array in _arrays(x):
            blocks = limits.row_blocks(len(array), math.prod(array.shape[1:]))
            words = np.concatenate([_array_row_words(np.asarray(array[rows])) for rows in blocks])
            inputs = inputs * np.uint64(3) + words
    y = rounded(dataset.y) if dataset.y.dtype.kind == "f" else dataset.y
    # The product keeps a row that equals its label from cancelling out.
    return (inputs * np.uint64(0x9E3779B97F4A7C15) + _label_words(y)).astype(np.uint64)


def digest(hashes: np.ndarray) -> int:
    """One number for the `row_hashes` of some rows, whatever their order."""
    return int.from_bytes(hashlib.sha256(np.sort(hashes).astype("<u8").tobytes()).digest()[:8])


def _hash_words(items: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(item).digest()[:8] for item in items), "<u8")


def _text_words(texts: Iterable[str]) -> np.ndarray:
    return _hash_words(text.encode("utf-8", "surrogatepass") for text in texts)


def _canonical(values: np.ndarray) -> np.ndarray:
    """Float64 with one bit pattern for zero and one for NaN."""
    return np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0).astype("<f8")


def rounded(values: np.ndarray) -> np.ndarray:
    """Numbers at float32's precision, except that those too large to have a fraction stay exact."""
    values = values.astype(np.float64)
    small = np.abs(values) < 2**24
    values[small] = values[small].astype(np.float32)
    return _canonical(values)


def _array_row_words(block: np.ndarray) -> np.ndarray:
    rows = block.reshape(len(block), -1)
    # Rows of bytes are hashed as bytes, in any dtype: images are the common case, and large.
    if rows.dtype == np.uint8:
        return _hash_words(b"b" + row.tobytes() for row in rows)
    numbers = rounded(rows)
    as_bytes = np.clip(np.nan_to_num(numbers), 0, 255).astype(np.uint8)
    return _hash_words(
        b"b" + as_bytes[i].tobytes() if is_bytes else b"f" + numbers[i].tobytes()
        for i, is_bytes in enumerate(np.all(as_bytes == numbers, axis=1))
    )


def _cell_words(numbers: np.ndarray, codes: np.ndarray, texts: tuple[str, ...]) -> np.ndarray:
    words = _canonical(numbers).view("<u8")
    words[codes >= 0] = _text_words(texts)[codes[codes >= 0]]
    return words


def _label_words(y: np.ndarray) -> np.ndarray:
    if y.ndim > 1:
        return _hash_words(row.tobytes() for row in _canonical(y))
    distinct, which = np.unique(y, return_inverse=True)
    return _text_words(map(label_key, distinct.tolist()))[which]
