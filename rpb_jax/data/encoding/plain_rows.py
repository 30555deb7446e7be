"""A short cut for a few rows of a table, such as a service is asked about.

Reading a table's columns takes a millisecond each, however short they are. Cells that need no
reading, since they are numbers already or spell a category exactly, are encoded here directly. Any
other cell sends all rows the usual way, with its warnings and refusals.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rpb_jax.data.encoding.arrays import ArrayEncoding
from rpb_jax.data.encoding.categories import CategoricalFeature
from rpb_jax.data.encoding.numbers import NumericBlock, NumericFeature
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.table import FLOAT32_MAX, column_key

_MOST_ROWS = 64
_key = functools.lru_cache(maxsize=4096)(column_key)


class PlainRows:
    """Gives what the encoding would for plain cells, and None for all else.

    Attributes:
      as_they_are: The encoding that leaves its results unchanged.
    """

    def __init__(self, encoding: TableEncoding) -> None:
        self._width = encoding.shape[0]
        self.as_they_are = ArrayEncoding.unscaled(np.zeros((1, self._width), np.float32))
        self._numeric: list[NumericFeature] = []
        self._slots: dict[str, dict[str, int]] = {}
        places: list[int] = []
        start = 0
        for feature in encoding.features:
            if isinstance(feature, NumericFeature):
                self._numeric.append(feature)
                places += range(start, start + feature.width)
            elif isinstance(feature, CategoricalFeature) and feature.unknown_share is not None:
                self._slots[feature.name] = {c: start + i for i, c in enumerate(feature.categories)}
            start += feature.width
        is_complete = len(self._numeric) + len(self._slots) == len(encoding.features)
        # A declared marker of gaps may be a number.
        self._applies = is_complete and encoding.missing is None
        self._places = np.array(places, int)
        self._block = NumericBlock(self._numeric) if self._numeric else None

    def encode(self, x: Any) -> np.ndarray | None:
        """The inputs for a pandas frame or a dict of lists."""
        if not self._applies or (columns := _columns(x)) is None:
            return None
        out = np.zeros((len(next(iter(columns.values()))), self._width), np.float32)
        for name, slots in self._slots.items():
            for row, cell in enumerate(columns.get(name, [None])):
                if type(cell) is not str or cell not in slots:
                    return None
                out[row, slots[cell]] = 1
        if self._block is not None:
            numbers = [columns.get(feature.name, [None]) for feature in self._numeric]
            if not all(_is_number(cell) for cells in numbers for cell in cells):
                return None
            out[:, self._places] = self._block.encode(np.array(numbers, np.float64).T)
        return out


def _columns(x: Any) -> dict[str, Sequence[Any]] | None:
    """The cells as Python values, by their column's key."""
    if type(x) is dict and all(type(cells) is list for cells in x.values()):
        names, columns = list(x), list(x.values())
    elif type(x) is getattr(sys.modules.get("pandas"), "DataFrame", None) and len(x) <= _MOST_ROWS:
        names, columns = x.columns.tolist(), x.to_numpy(object).T.tolist()
        # A narrow float is read as the decimal that it prints as, and not as its exact value.
        for index, dtype in enumerate(x.dtypes.tolist()):
            if dtype.kind not in "iu" and dtype != np.float64:
                columns[index] = [cell if type(cell) is str else None for cell in columns[index]]
    else:
        return None
    lengths = set(map(len, columns))
    if len(lengths) != 1 or not 1 <= lengths.pop() <= _MOST_ROWS:
        return None
    by_key = {_key(str(name)): cells for name, cells in zip(names, columns, strict=True)}
    return by_key if len(by_key) == len(names) else None


def _is_number(cell: Any) -> bool:
    """NaN, a gap, counts as one."""
    if type(cell) is int:
        return abs(cell) <= 2**53
    return type(cell) is float and not abs(cell) >= FLOAT32_MAX
