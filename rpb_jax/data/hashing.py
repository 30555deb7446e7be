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

_ODD_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def fingerprint(x: Inputs, y: np.ndarray) -> str:
    """The SHA-256 of examples in their order, read a block at a time."""
    whole = hashlib.sha256(json.dumps([len(x), _layout(x)]).encode())
    if isinstance(x, Pictures):
        whole.update(b"".join(x.digests))
    elif isinstance(x, Table):
        for column in x.columns.values():
            words = _cell_words(column.numbers, column.codes, text_words(column.texts))
            whole.update(words.tobytes())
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
        words = text_words(map(label_key, column.values))[column.codes]
        start = hashlib.sha256(json.dumps([start, name]).encode() + words.tobytes()).hexdigest()
    return start


def row_hashes(dataset: Dataset) -> np.ndarray:
    """A uint64 for each training row and its label, whatever its file format, dtype or shape.

    Numbers are compared at float32's precision, except that whole numbers stay exact.
    """
    return with_labels(input_hashes(dataset.x), dataset.y)


def input_hashes(x: Inputs, entries: np.ndarray | slice = slice(None)) -> np.ndarray:
    """As `row_hashes`, for the inputs alone. Of an array's rows, only the `entries` count."""
    if isinstance(x, Pictures):
        return hash_words(x.digests)
    if isinstance(x, Table):
        return _table_row_words(x)
    hashes = np.zeros(len(x), np.uint64)
    for array in _arrays(x):
        for rows in limits.row_blocks(len(array), math.prod(array.shape[1:])):
            block = np.asarray(array[rows])
            words = _array_row_words(block.reshape(len(block), -1)[:, entries])
            hashes[rows] = hashes[rows] * np.uint64(3) + words
    return hashes


def with_labels(hashes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The `row_hashes` of rows with these `input_hashes` and labels."""
    labels = rounded(y) if y.dtype.kind == "f" else y
    # The product keeps a row that equals its label from cancelling out.
    return hashes * _ODD_FACTOR + _label_words(labels)


def with_numbers(hashes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Hashes that also tell rows apart by one more number each, at its full precision."""
    return with_words(hashes, _canonical(numbers).view("<u8"))


def with_words(hashes: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Hashes that also tell rows apart by one more uint64 each."""
    mixed = hashes ^ words
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(32))) * _ODD_FACTOR
    return mixed


def digest(hashes: np.ndarray) -> int:
    """One number for the `row_hashes` of some rows, whatever their order."""
    return int.from_bytes(hashlib.sha256(np.sort(hashes).astype("<u8").tobytes()).digest()[:8])


def hash_words(items: Iterable[bytes]) -> np.ndarray:
    """A uint64 for each item."""
    return np.frombuffer(b"".join(hashlib.sha256(item).digest()[:8] for item in items), "<u8")


def text_words(texts: Iterable[str]) -> np.ndarray:
    """A uint64 for each text."""
    return hash_words(text.encode("utf-8", "surrogatepass") for text in texts)


def _canonical(values: np.ndarray) -> np.ndarray:
    """Float64 with one bit pattern for zero and one for NaN."""
    return np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0).astype("<f8")


def rounded(values: np.ndarray) -> np.ndarray:
    """Numbers at float32's precision, except that those too large to have a fraction stay exact."""
    values = values.astype(np.float64)
    small = np.abs(values) < 2**24
    values[small] = values[small].astype(np.float32)
    return _canonical(values)


def _table_row_words(table: Table) -> np.ndarray:
    columns = table.columns.values()
    of_texts = [text_words(column.texts) for column in columns]
    hashes = np.zeros(len(table), np.uint64)
    for rows in limits.row_blocks(len(table) if columns else 0, len(columns)):
        cells = [
            _cell_words(rounded(column.numbers[rows]), column.codes[rows], words)
            for column, words in zip(columns, of_texts, strict=True)
        ]
        hashes[rows] = hash_words(row.tobytes() for row in np.stack(cells, axis=1))
    return hashes


def _array_row_words(rows: np.ndarray) -> np.ndarray:
    # Rows of bytes are hashed as bytes, in any dtype: images are the common case, and large.
    if rows.dtype == np.uint8:
        return hash_words(b"b" + row.tobytes() for row in rows)
    numbers = rounded(rows)
    as_bytes = np.clip(np.nan_to_num(numbers), 0, 255).astype(np.uint8)
    return hash_words(
        b"b" + as_bytes[i].tobytes() if is_bytes else b"f" + numbers[i].tobytes()
        for i, is_bytes in enumerate(np.all(as_bytes == numbers, axis=1))
    )


def _cell_words(numbers: np.ndarray, codes: np.ndarray, of_texts: np.ndarray) -> np.ndarray:
    words = _canonical(numbers).view("<u8")
    words[codes >= 0] = of_texts[codes[codes >= 0]]
    return words


def _label_words(y: np.ndarray) -> np.ndarray:
    if y.ndim > 1:
        return hash_words(row.tobytes() for row in _canonical(y))
    distinct, which = np.unique(y, return_inverse=True)
    return text_words(map(label_key, distinct.tolist()))[which]
