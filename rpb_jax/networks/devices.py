"""Where arrays live: weights on every device, batches divided among them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rpb_jax.networks.gaussian import PyTree

_AXIS = "examples"
_RESIDENT_BYTES_ON_CPU = 2**30
_ROWS_PER_COPY = 8192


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
            host = np.asarray(leaf)
            return jax.make_array_from_callback(host.shape, sharding, lambda _: host)

        return jax.tree.map(put, tree)

    def over_examples(self, function: Callable, shared: PyTree, divided: PyTree) -> PyTree:
        """Inside `jit`: `function(shared, divided)`, with each device on its own examples."""
        if self.mesh.size == 1:
            return function(shared, divided)
        results = jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=(PartitionSpec(), PartitionSpec(_AXIS)),
            out_specs=PartitionSpec(_AXIS),
            check_vma=False,
        )(shared, divided)
        return self.everywhere(results)

    def everywhere(self, tree: PyTree) -> PyTree:
        """Inside `jit`: has every device hold all of `tree`, so that every process can read it."""
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, PartitionSpec()))

    def resident_bytes(self) -> int:
        """How much data may stay on each device."""
        limit = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
        return _RESIDENT_BYTES_ON_CPU if limit is None else limit // 3


class Source(Protocol):
    """Encoded examples that can be read by position."""

    def __len__(self) -> int: ...

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


class Feed:
    """Brings examples to the devices: all at once if they fit, otherwise piece by piece.

    Either way the compiled programs see the same examples, and so give the same results.
    """

    def __init__(self, source: Source, devices: Devices, *, resident: bool | None = None) -> None:
        self.source, self.devices = source, devices
        self.row_bytes = sum(array.nbytes for array in source.take(np.arange(1)))
        fits = self.row_bytes * len(source) <= devices.resident_bytes()
        self.resident = fits if resident is None else resident

    def pool(self, positions: np.ndarray) -> tuple[tuple[jax.Array, jax.Array], np.ndarray]:
        """Inputs and labels on the devices, and where in them the `positions` are."""
        if self.resident:
            return self._everything, positions
        rows = np.arange(positions.size, dtype=positions.dtype).reshape(positions.shape)
        return self.devices.replicate(self.source.take(positions.ravel())), rows

    def batch(self, positions: np.ndarray) -> tuple[jax.Array, jax.Array]:
        """The inputs and labels at `positions`, on the devices."""
        pool, rows = self.pool(positions)
        return _gather(pool, rows) if self.resident else pool

    @functools.cached_property
    def _everything(self) -> tuple[jax.Array, jax.Array]:
        n = len(self.source)
        x, y = (np.empty((n, *a.shape[1:]), a.dtype) for a in self.source.take(np.arange(1)))
        for start in range(0, n, _ROWS_PER_COPY):
            rows = np.arange(start, min(start + _ROWS_PER_COPY, n))
            x[rows], y[rows] = self.source.take(rows)
        return self.devices.replicate((x, y))


@jax.jit
def _gather(pool: tuple[jax.Array, jax.Array], rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    return pool[0][rows], pool[1][rows]
