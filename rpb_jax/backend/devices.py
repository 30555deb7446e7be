"""Where arrays live: weights on every device, batches divided among them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rpb_jax.backend.protocols import Source
from rpb_jax.backend.trees import PyTree
from rpb_jax.errors import RpbError

_AXIS = "examples"
_RESIDENT_BYTES_ON_CPU = 2**30
_ROWS_PER_COPY = 8192
_SMALLEST_POOL_BYTES = 4 * 2**20

Pair = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Devices:
    """A mesh with one axis, along which the examples of a batch are divided."""

    mesh: Mesh

    @classmethod
    def all(cls) -> "Devices":
        """Every device of every process."""
        return cls(
            Mesh(np.array(jax.devices()), (_AXIS,), axis_types=(jax.sharding.AxisType.Auto,))
        )

    @property
    def platform(self) -> str:
        """ "cpu", "gpu" or "tpu"."""
        return self.mesh.devices.flat[0].platform

    def round_up(self, examples: int) -> int:
        """The next number of examples that the devices divide evenly."""
        return -(-examples // self.mesh.size) * self.mesh.size

    def replicate(self, tree: PyTree) -> PyTree:
        """Copies host arrays, which every process holds alike, to every device."""
        sharding = NamedSharding(self.mesh, PartitionSpec())

        def put(leaf: Any) -> jax.Array:
            if isinstance(leaf, jax.Array) and leaf.sharding == sharding:
                return leaf
            host = np.asarray(leaf)
            return jax.make_array_from_callback(host.shape, sharding, lambda _: host)

        return jax.tree.map(put, tree)

    def on_each(self, function: Callable, *arguments: PyTree) -> PyTree:
        """Inside `jit`: every device runs `function` on its own copy of the arguments."""
        if self.mesh.size == 1:
            return function(*arguments)
        whole = PartitionSpec()
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False
        )(*arguments)

    def over_examples(self, function: Callable, weights: PyTree, examples: PyTree) -> PyTree:
        """Inside `on_each`: `function(weights, examples)`, each device taking some examples.

        The devices talk once on the way forward and once on the way back; left to itself, XLA
        makes a dozen exchanges. The results must be arrays of one shape.
        """
        if self.mesh.size == 1:
            return function(weights, examples)
        results = function(_with_summed_gradient(weights), jax.tree.map(_own_part, examples))
        leaves, structure = jax.tree.flatten(results)
        return jax.tree.unflatten(structure, jnp.unstack(_gathered(jnp.stack(leaves, 1)), axis=1))

    def divided(self, function: Callable, shared: PyTree, examples: PyTree) -> PyTree:
        """Inside `jit`: `function(shared, examples)`, each device taking some examples."""
        return self.on_each(functools.partial(self.over_examples, function), shared, examples)

    def everywhere(self, tree: PyTree) -> PyTree:
        """Inside `jit`: has every device hold all of `tree`, so that every process can read it."""
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, PartitionSpec()))

    def resident_bytes(self) -> int:
        """How much data may stay on each device."""
        limit = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
        return _RESIDENT_BYTES_ON_CPU if limit is None else limit // 3


def _own_part(batch: jax.Array) -> jax.Array:
    size = len(batch) // jax.lax.axis_size(_AXIS)
    return jax.lax.dynamic_slice_in_dim(batch, size * jax.lax.axis_index(_AXIS), size)


@jax.custom_vjp
def _gathered(part: jax.Array) -> jax.Array:
    return jax.lax.all_gather(part, _AXIS, tiled=True)


_gathered.defvjp(lambda part: (_gathered(part), None), lambda _, whole: (_own_part(whole),))


@jax.custom_vjp
def _with_summed_gradient(weights: PyTree) -> PyTree:
    return weights


def _sum_over_devices(_: None, gradient: PyTree) -> tuple[PyTree]:
    flat, restore = ravel_pytree(gradient)
    return (restore(jax.lax.psum(flat, _AXIS)),)


_with_summed_gradient.defvjp(lambda weights: (weights, None), _sum_over_devices)


class Feed:
    """Examples by position, on the devices: all at once if they fit, otherwise piece by piece.

    Either way the compiled programs see the same examples, and so give the same results.

    Args:
      source: The encoded examples.
      devices: Where they go.
      resident: Whether to keep all of them there; by default, if they fit.
    """

    def __init__(self, source: Source, devices: Devices, *, resident: bool | None = None) -> None:
        self.devices, self._copy, self._length = devices, _Copy(source, devices), len(source)
        self.row_bytes = self._copy.row_bytes
        fits = self.row_bytes * self._copy.rows <= devices.resident_bytes()
        self.resident = fits if resident is None else resident

    def __len__(self) -> int:
        return self._length

    @property
    def source(self) -> Source:
        """The examples on the host, as far as this feed may read them."""
        return self

    def first(self, n: int) -> "Feed":
        """A view that shares this feed's copy on the devices and refuses positions from n on."""
        if not 0 <= n <= len(self):
            raise RpbError(f"there are {len(self)} examples, so no first {n}")
        view = object.__new__(Feed)
        vars(view).update(vars(self), _length=n)
        return view

    @property
    def capacity(self) -> int:
        """The rows of the copy on the devices, which all views share."""
        return bucket(len(self._copy.source))

    def mapped(self, name: bytes, function: Callable[[jax.Array], jax.Array], chunk: int) -> "Feed":
        """The same examples with `function(inputs)` for their inputs, computed once and kept.

        Args:
          name: Stands for the function. Only the result for the latest name is kept.
          function: Maps each of `chunk` inputs on the devices on its own.
          chunk: How many inputs it takes.
        """
        copy, devices = self._copy, self.devices
        if name not in copy.mapped:
            source = _Mapped(copy.source, lambda x: function(devices.replicate(x)), chunk)
            copy.mapped = {name: Feed(source, self.devices, resident=True)}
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
        if self.resident and self.devices.platform != "cpu":
            return _gather(*self.pool(positions))
        if self.resident:
            self.pool(positions)  # From now on `take` reads the copy.
        return self.devices.replicate(self.take(positions))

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
        self.mapped: dict[bytes, Feed] = {}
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
