"""Brings examples from their source to the devices."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Protocol

import jax
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.backend.devices import Devices
from rpb_jax.base.errors import RpbError

# Examples are encoded this many at a time, as they are copied to the devices.
_ROWS_PER_COPY = 8192
# All data up to this size share one compiled step, as a pilot's examples and its run's do.
_SMALLEST_POOL_BYTES = 32 * 2**20
# A CPU device adopts an array without a copy if its address is a multiple of this.
_ALIGNMENT_BYTES = 64

InputsAndLabels = tuple[jax.Array, jax.Array]


class ExampleSource(Protocol):
    """Encoded examples that can be read by position."""

    def __len__(self) -> int: ...

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and the labels at these positions."""
        ...


class DeviceExamples:
    """Examples by position, on the devices: all at once if they fit, otherwise piece by piece.

    Either way the compiled programs see the same examples, and so give the same results.

    Args:
      source: The encoded examples.
      devices: Where they go; by default to all.
      resident: Whether to keep all of them there; by default, if they fit.
      part: The part of the devices' memory for data that they may take.

    Attributes:
      devices: Where the examples go.
      resident: Whether all of them are kept there.
      row_bytes: The size of one example with its label.
      budget: The bytes that they may take there.
    """

    def __init__(
        self,
        source: ExampleSource,
        devices: Devices | None = None,
        *,
        resident: bool | None = None,
        part: float = 1,
    ) -> None:
        self.devices = devices or Devices.all()
        self._copy = _DeviceCopy(source, self.devices)
        self._length = len(source)
        self.row_bytes = self._copy.row_bytes
        self.budget = part * self.devices.find_resident_bytes()
        fits = self.row_bytes * self._copy.n_rows <= self.budget
        self.resident = fits if resident is None else resident

    def __len__(self) -> int:
        return self._length

    def is_all_of(self, source: ExampleSource) -> bool:
        """Whether these are the examples of this very `source`, and all of them."""
        return self._copy.source is source and len(self) == len(source)

    def first(self, n: int) -> "DeviceExamples":
        """A view that shares the copy on the devices and refuses positions from n on."""
        if not 0 <= n <= len(self):
            raise RpbError(f"there are {len(self)} examples, so no first {n}")
        view = copy.copy(self)
        view._length = n
        return view

    @property
    def capacity(self) -> int:
        """The examples of the whole source, which all views share, rounded up as a pool is."""
        return _round_up_pool_size(len(self._copy.source))

    def map_inputs(
        self, name: Hashable, function: Callable[[np.ndarray], jax.Array], chunk: int
    ) -> "DeviceExamples":
        """The same examples with `function(inputs)` for their inputs, computed once and kept.

        Args:
          name: Stands for the function. Only the result for the latest name is kept.
          function: Maps each of `chunk` inputs on its own.
          chunk: How many inputs it takes.
        """
        shared = self._copy
        if name not in shared.mapped_examples:
            source = _MappedSource(shared.source, function, chunk)
            shared.mapped_examples = {name: DeviceExamples(source, self.devices, resident=True)}
        return shared.mapped_examples[name].first(len(self))

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and labels at `positions`, on the host."""
        return self._copy.take(self._check_positions(positions))

    def pool(self, positions: np.ndarray) -> tuple[InputsAndLabels, np.ndarray]:
        """Inputs and labels on the devices, and where in them the `positions` are.

        The pool may hold other examples too. Read only the rows that are returned with it.
        """
        positions = self._check_positions(positions)
        if self.resident:
            return self._copy.on_devices, positions
        rows = np.arange(positions.size, dtype=positions.dtype).reshape(positions.shape)
        return self.devices.replicate(self.take(positions.ravel())), rows

    def batch(self, positions: np.ndarray) -> InputsAndLabels:
        """The inputs and labels at `positions`, on the devices."""
        return self.devices.replicate(self.fetch_for_jit(positions))

    def fetch_for_jit(self, positions: np.ndarray) -> tuple[ArrayLike, ArrayLike]:
        """Like `batch`, but on the host where a compiled function takes that more quickly."""
        if self.resident:
            # On a CPU this only makes the copy, from which `take` then reads without encoding.
            pool, rows = self.pool(positions)
            if self.devices.platform != "cpu":
                return _gather(pool, rows)
        return self.take(positions)

    def _check_positions(self, positions: np.ndarray) -> np.ndarray:
        """The positions as an array. Refuses any outside this view, so that no later one leaks."""
        positions = np.asarray(positions)
        if positions.size and not 0 <= positions.min() <= positions.max() < len(self):
            outside = positions[(positions < 0) | (positions >= len(self))][0]
            raise RpbError(
                f"position {outside} was asked for, but only the first {len(self)} examples may "
                "be read here"
            )
        return positions


class _DeviceCopy:
    """All of a source on the devices, made when it is first needed and shared by all views.

    Attributes:
      source: The examples.
      mapped_examples: The latest result of `DeviceExamples.map_inputs`, under its name.
      row_bytes: The size of one example with its label.
      n_rows: The rows of the copy. Those after the examples are zeros.
    """

    def __init__(self, source: ExampleSource, devices: Devices) -> None:
        self.source = source
        self.mapped_examples: dict[Hashable, DeviceExamples] = {}
        self._devices = devices
        self._first_example = source.take(np.arange(1))
        self.row_bytes = sum(array.nbytes for array in self._first_example)
        # A compiled program knows the pool's size, so data sets of about one size get the same.
        self.n_rows = _round_up_pool_size(max(len(source), _SMALLEST_POOL_BYTES // self.row_bytes))

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and labels at `positions`, on the host."""
        is_copied = "on_devices" in vars(self)
        if self._devices.platform == "cpu" and is_copied:
            # A CPU's copy is host memory, and is encoded already.
            x, y = (np.asarray(array.addressable_data(0)) for array in self.on_devices)
            return x[positions], y[positions]
        return self.source.take(positions)

    @functools.cached_property
    def on_devices(self) -> InputsAndLabels:
        """All inputs and labels, on each device."""
        n = len(self.source)
        first_x, first_y = self._first_example
        x = _make_aligned_zeros((self.n_rows, *first_x.shape[1:]), first_x.dtype)
        y = _make_aligned_zeros((self.n_rows, *first_y.shape[1:]), first_y.dtype)
        for start in range(0, n, _ROWS_PER_COPY):
            stop = min(start + _ROWS_PER_COPY, n)
            x[start:stop], y[start:stop] = self.source.take(np.arange(start, stop))
        return self._devices.replicate((x, y))


@dataclasses.dataclass(frozen=True, eq=False)
class _MappedSource:
    """A source whose inputs go through a compiled `function`, always `chunk` at a time."""

    source: ExampleSource
    function: Callable[[np.ndarray], jax.Array]
    chunk: int

    def __len__(self) -> int:
        return len(self.source)

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        n = len(positions)
        inputs = []
        labels = []
        for start in range(0, n, self.chunk):
            # The last chunk is filled up by repeating the last position.
            indices = np.minimum(np.arange(start, start + self.chunk), n - 1)
            x, y = self.source.take(positions[indices])
            inputs.append(self.function(x))
            labels.append(y)
            # The host encodes the next chunk meanwhile, but must not run more than two ahead.
            if len(inputs) >= 3:
                jax.block_until_ready(inputs[-3])
        return np.concatenate(inputs)[:n], np.concatenate(labels)[:n]


def _round_up_pool_size(size: int) -> int:
    """The least number from `size` on that is a power of two, or one and a half times one."""
    power_of_two = 1 << (size - 1).bit_length()
    three_quarters = power_of_two * 3 // 4
    return three_quarters if size <= three_quarters else power_of_two


def _make_aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that a CPU device adopts without a copy. Rows never written take no memory."""
    n_bytes = int(np.prod(shape)) * dtype.itemsize
    memory = np.zeros(n_bytes + _ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[start : start + n_bytes].view(dtype).reshape(shape)


@jax.jit
def _gather(pool: InputsAndLabels, rows: jax.Array) -> InputsAndLabels:
    """The inputs and labels in these rows of the pool."""
    inputs, labels = pool
    return inputs[rows], labels[rows]
