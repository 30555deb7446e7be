"""Hashes of parsed content. Runs and streams store them, so their definitions cannot change.

A fingerprint is the SHA-256 of a whole data set in its order. A row's hash is one uint64, by which
copies of the row are found.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping

import numpy as np

from rpb_jax.data import limits
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.inputs import Inputs, SeveralInputs
from rpb_jax.data.labels import Coded, make_label_key
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.table import Table

# 2**64 divided by the golden ratio. Multiplying by an odd number loses no bits.
_ODD_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def compute_fingerprint(x: Inputs, y: np.ndarray) -> str:
    """Computes the SHA-256 of examples in their order, read a block at a time."""
    whole = hashlib.sha256(json.dumps([len(x), _describe_layout(x)]).encode())
    if isinstance(x, Pictures):
        whole.update(b"".join(x.digests))
    elif isinstance(x, Table):
        for column in x.columns.values():
            words = _hash_cells(column.numbers, column.codes, hash_texts(column.texts))
            whole.update(words.tobytes())
    else:
        for array in _list_arrays(x):
            dtype = array.dtype.newbyteorder("<")
            for rows in limits.make_row_blocks(len(array), math.prod(array.shape[1:])):
                whole.update(np.ascontiguousarray(array[rows], dtype).data)
    whole.update(_hash_labels(y).tobytes())
    return whole.hexdigest()


def _describe_layout(x: Inputs) -> object:
    """JSON data that tell inputs with the same bytes apart: by their columns, dtypes or shapes."""
    if isinstance(x, Pictures):
        return "pictures"
    if isinstance(x, SeveralInputs):
        return [x.names, *map(_describe_layout, x.arrays)]
    if isinstance(x, Table):
        return list(x.columns)
    return [x.dtype.name, *x.shape[1:]]


def _list_arrays(x: np.ndarray | SeveralInputs) -> tuple[np.ndarray, ...]:
    return x.arrays if isinstance(x, SeveralInputs) else (x,)


def extend_fingerprint(start: str, columns: Mapping[str, Coded]) -> str:
    """Extends the fingerprint `start` to cover columns that are no inputs, such as the groups."""
    extended = start
    for name, column in sorted(columns.items()):
        cell_hashes = hash_texts(map(make_label_key, column.values))[column.codes]
        header = json.dumps([extended, name]).encode()
        extended = hashlib.sha256(header + cell_hashes.tobytes()).hexdigest()
    return extended


def row_hashes(dataset: Dataset) -> np.ndarray:
    """Computes a uint64 for each training row and label, whatever its format, dtype or shape.

    Numbers are compared at float32's precision, except that whole numbers stay exact.
    """
    return mix_in_labels(hash_input_rows(dataset.x), dataset.y)


def hash_input_rows(x: Inputs, entries: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Computes a uint64 for each row's inputs. Of an array's flattened rows, `entries` count."""
    if isinstance(x, Pictures):
        return hash_byte_strings(x.digests)
    if isinstance(x, Table):
        return _hash_table_rows(x)
    hashes = np.zeros(len(x), np.uint64)
    for array in _list_arrays(x):
        for rows in limits.make_row_blocks(len(array), math.prod(array.shape[1:])):
            block = np.asarray(array[rows])
            words = _hash_array_rows(block.reshape(len(block), -1)[:, entries])
            hashes[rows] = hashes[rows] * np.uint64(3) + words
    return hashes


def mix_in_labels(hashes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Computes the `row_hashes` of rows, given the hashes of their inputs and their labels."""
    labels = round_to_float32(y) if y.dtype.kind == "f" else y
    # The product keeps a row that equals its label from cancelling out.
    return hashes * _ODD_FACTOR + _hash_labels(labels)


def mix_in_numbers(hashes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Makes hashes also tell rows apart by one more number each, at its full precision."""
    return mix_in_hashes(hashes, _canonicalize(numbers).view("<u8"))


def mix_in_hashes(hashes: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Makes hashes also tell rows apart by one more uint64 each."""
    mixed = hashes ^ words
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(32))) * _ODD_FACTOR
    return mixed


def compute_unordered_digest(hashes: np.ndarray) -> int:
    """Computes one 64-bit number for the hashes of some rows, whatever their order."""
    in_order = np.sort(hashes).astype("<u8")
    return int.from_bytes(hashlib.sha256(in_order.tobytes()).digest()[:8])


def compute_hex_digest(hashes: np.ndarray) -> str:
    """Computes one hash of the hashes of some rows, whatever their order, as 16 hex digits."""
    return f"{compute_unordered_digest(hashes):016x}"


def hash_byte_strings(items: Iterable[bytes]) -> np.ndarray:
    """Computes a uint64 for each item: the first 8 bytes of its SHA-256."""
    return np.frombuffer(b"".join(hashlib.sha256(item).digest()[:8] for item in items), "<u8")


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """Computes a uint64 for each text."""
    return hash_byte_strings(text.encode("utf-8", "surrogatepass") for text in texts)


def _canonicalize(values: np.ndarray) -> np.ndarray:
    """Converts to float64 with one bit pattern for zero and one for NaN."""
    without_negative_zero = values.astype(np.float64) + 0.0
    return np.where(np.isnan(values), np.nan, without_negative_zero).astype("<f8")


def round_to_float32(values: np.ndarray) -> np.ndarray:
    """Rounds to float32's precision, in float64. Numbers too large for a fraction stay exact."""
    values = values.astype(np.float64)
    is_small = np.abs(values) < 2**24
    values[is_small] = values[is_small].astype(np.float32)
    return _canonicalize(values)


def _hash_table_rows(table: Table) -> np.ndarray:
    """A uint64 for each row's parsed cells; 0 if the table has no columns."""
    hashes = np.zeros(len(table), np.uint64)
    columns = table.columns.values()
    if not columns:
        return hashes
    text_hashes_by_column = [hash_texts(column.texts) for column in columns]
    for rows in limits.make_row_blocks(len(table), len(columns)):
        cells = [
            _hash_cells(round_to_float32(column.numbers[rows]), column.codes[rows], text_hashes)
            for column, text_hashes in zip(columns, text_hashes_by_column, strict=True)
        ]
        hashes[rows] = hash_byte_strings(row.tobytes() for row in np.stack(cells, axis=1))
    return hashes


def _hash_array_rows(rows: np.ndarray) -> np.ndarray:
    """A uint64 for each row of a matrix, which depends on its values and not on its dtype."""
    # Rows of bytes are hashed as bytes, in any dtype: images are the common case, and large.
    if rows.dtype == np.uint8:
        return hash_byte_strings(b"b" + row.tobytes() for row in rows)
    numbers = round_to_float32(rows)
    as_bytes = np.clip(np.nan_to_num(numbers), 0, 255).astype(np.uint8)
    holds_bytes = np.all(as_bytes == numbers, axis=1)
    return hash_byte_strings(
        b"b" + as_bytes[row].tobytes() if holds_bytes[row] else b"f" + numbers[row].tobytes()
        for row in range(len(rows))
    )


def _hash_cells(numbers: np.ndarray, codes: np.ndarray, text_hashes: np.ndarray) -> np.ndarray:
    """A uint64 for each cell of a `Column`: the bits of its number, or the hash of its text."""
    hashes = _canonicalize(numbers).view("<u8")
    is_text = codes >= 0
    hashes[is_text] = text_hashes[codes[is_text]]
    return hashes


def _hash_labels(y: np.ndarray) -> np.ndarray:
    """A uint64 for each row's label, which is the same in every file format."""
    if y.ndim > 1:
        return hash_byte_strings(row.tobytes() for row in _canonicalize(y))
    distinct, label_index_of_row = np.unique(y, return_inverse=True)
    return hash_texts(map(make_label_key, distinct.tolist()))[label_index_of_row]
