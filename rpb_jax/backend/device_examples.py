"""Brings examples from their source to the devices."""

import functools
from collections.abc import Callable, Hashable
from typing import Protocol

import jax
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.backend.devices import Devices
from rpb_jax.base.errors import RpbError

_ROWS_PER_COPY = 8192
_SMALLEST_POOL_BYTES = 4 * 2**20

Pair = tuple[jax.Array, jax.Array]


class Source(Protocol):
    """Encoded examples that can be read by position."""

    def __len__(self) -> int: ...

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


class DeviceExamples:
    """Examples by position, on the devices: all at once if they fit, otherwise piece by piece.

    Either way the compiled programs see the same examples, and so give the same results.

    Args:
      source: The encoded examples.
      devices: Where they go; by default to all.
      resident: Whether to keep all of them there; by default, if they fit.
      part: The part of the devices' memory for data that they may take.
    """

    def __init__(
        self,
        source: Source,
        devices: Devices | None = None,
        *,
        resident: bool | None = None,
        part: float = 1,
    ) -> None:
        devices = devices or Devices.all()
        self.devices, self._copy, self._length = devices, _Copy(source, devices), len(source)
        self.row_bytes = self._copy.row_bytes
        self.budget = part * devices.resident_bytes()
        fits = self.row_bytes * self._copy.rows <= self.budget
        self.resident = fits if resident is None else resident

    def __len__(self) -> int:
        return self._length

    def are(self, source: Source) -> bool:
        """Whether these are the very examples of `source`."""
        return self._copy.source is source and len(self) == len(source)

    def first(self, n: int) -> "DeviceExamples":
        """A view that shares the copy on the devices and refuses positions from n on."""
        if not 0 <= n <= len(self):
            raise RpbError(f"there are {len(self)} examples, so no first {n}")
        view = object.__new__(DeviceExamples)
        vars(view).update(vars(self), _length=n)
        return view

    @property
    def capacity(self) -> int:
        """The rows of the copy on the devices, which all views share."""
        return bucket(len(self._copy.source))

    def mapped(
        self, name: Hashable, function: Callable[[np.ndarray], jax.Array], chunk: int
    ) -> "DeviceExamples":
        """The same examples with `function(inputs)` for their inputs, computed once and kept.

        Args:
          name: Stands for the function. Only the result for the latest name is kept.
          function: Maps each of `chunk` inputs on its own.
          chunk: How many inputs it takes.
        """
        copy = self._copy
        if name not in copy.mapped:
            source = _Mapped(copy.source, function, chunk)
            copy.mapped = {name: DeviceExamples(source, self.devices, resident=True)}
        return copy.mapped[name].first(len(self))

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and labels at `positions`, on the host."""
        return self._copy.take(self._checked(positions))

    def pool(self, positions: np.ndarray) -> tuple[Pair, np.ndarray]:
        """Inputs and labels on the devices, and where in them the `positions` are.

        The pool may hold other examples too. Read only the rows that are returned with it.
        """
        positions = self._checked(positions)
        if self.resident:
            return self._copy.on_devices, positions
        rows = np.arange(positions.size, dtype=positions.dtype).reshape(positions.shape)
        return self.devices.replicate(self.take(positions.ravel())), rows

    def batch(self, positions: np.ndarray) -> Pair:
        """The inputs and labels at `positions`, on the devices."""
        return self.devices.replicate(self.arguments(positions))

    def arguments(self, positions: np.ndarray) -> tuple[ArrayLike, ArrayLike]:
        """`batch` for a compiled function, which takes host arrays more quickly itself."""
        if self.resident:
            pool = self.pool(positions)
            if self.devices.platform != "cpu":
                return _gather(*pool)
        return self.take(positions)

    def _checked(self, positions: np.ndarray) -> np.ndarray:
        positions = np.asarray(positions)
        if positions.size and not 0 <= positions.min() <= positions.max() < len(self):
            outside = positions[(positions < 0) | (positions >= len(self))][0]
            raise RpbError(
                f"position {outside} was asked for, but only the first {len(self)} examples may "
                "be read here"
            )
        return positions


class _Copy:
    """All of a source on the devices, made when it is first needed and shared by all views."""

    def __init__(self, source: Source, devices: Devices) -> None:
        self.source, self._devices = source, devices
        self.mapped: dict[Hashable, DeviceExamples] = {}
        self._first = source.take(np.arange(1))
        self.row_bytes = sum(array.nbytes for array in self._first)
        # A compiled program knows the pool's size, so data sets of about one size get the same.
        self.rows = bucket(max(len(source), _SMALLEST_POOL_BYTES // self.row_bytes))

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._devices.platform == "cpu" and "on_devices" in vars(self):
            # A CPU's copy is host memory, and is encoded already.
            x, y = (np.asarray(array.addressable_data(0)) for array in self.on_devices)
            return x[positions], y[positions]
        return self.source.take(positions)

    @functools.cached_property
    def on_devices(self) -> Pair:
        n = len(self.source)
        x, y = (_aligned_zeros((self.rows, *a.shape[1:]), a.dtype) for a in self._first)
        for start in range(0, n, _ROWS_PER_COPY):
            stop = min(start + _ROWS_PER_COPY, n)
            x[start:stop], y[start:stop] = self.source.take(np.arange(start, stop))
        return self._devices.replicate((x, y))


class _Mapped:
    """A source whose inputs go through a compiled function, in chunks of one size."""

    def __init__(
        self, source: Source, function: Callable[[np.ndarray], jax.Array], chunk: int
    ) -> None:
        self._source, self._function, self._chunk = source, function, chunk

    def __len__(self) -> int:
        return len(self._source)

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs, labels, last = [], [], len(positions) - 1
        for start in range(0, len(positions), self._chunk):
            rows = positions[np.minimum(np.arange(start, start + self._chunk), last)]
            x, y = self._source.take(rows)
            inputs.append(self._function(x))
            labels.append(y)
            # The host encodes the next chunk meanwhile, but must not run far ahead.
            jax.block_until_ready(inputs[-3:-2])
        return np.concatenate(inputs)[: last + 1], np.concatenate(labels)[: last + 1]


def bucket(size: int) -> int:
    """The next power of two, or one and a half times one."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that a CPU device adopts without a copy. Rows never written take no memory."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


@jax.jit
def _gather(pool: Pair, rows: jax.Array) -> Pair:
    return pool[0][rows], pool[1][rows]
