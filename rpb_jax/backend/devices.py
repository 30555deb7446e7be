"""Where arrays live: weights on every device, batches divided among them."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.core.sharding import Shards

_AMPERE = 8  # The major compute capability of the first NVIDIA GPUs with bfloat16.
_AXIS = "examples"
_RESIDENT_BYTES_ON_CPU = 2**30


@dataclasses.dataclass(frozen=True)
class Devices:
    """A mesh with one axis, along which the examples of a batch are divided."""

    mesh: Mesh

    @classmethod
    def all(cls) -> "Devices":
        """Every device of every process."""
        mesh = Mesh(np.array(jax.devices()), (_AXIS,), axis_types=(jax.sharding.AxisType.Auto,))
        return cls(mesh)

    @property
    def platform(self) -> str:
        """The kind of device: "cpu", "gpu" or "tpu"."""
        return jax.default_backend()

    @property
    def shards(self) -> Shards:
        """How the devices divide a batch, for code that each of them runs on its own copy."""
        return Shards((_AXIS,) if self.mesh.size > 1 else ())

    def check_bfloat16(self) -> None:
        """Refuses NVIDIA's GPUs from before Ampere, which cannot multiply in bfloat16."""
        for device in self.mesh.local_devices:
            major, dot, _ = str(getattr(device, "compute_capability", "")).partition(".")
            if dot and int(major) < _AMPERE:
                raise RpbError(
                    f"bfloat16 needs a GPU of compute capability {_AMPERE}.0 (Ampere) or later, "
                    f"and this {device.device_kind} is older: leave it out"
                )

    def round_up(self, examples: int) -> int:
        """The next number of examples that the devices divide evenly."""
        return -(-examples // self.mesh.size) * self.mesh.size

    def replicate(self, tree: PyTree) -> PyTree:
        """Copies host arrays, which every process holds alike, to every device."""
        sharding = NamedSharding(self.mesh, PartitionSpec())
        if jax.process_count() == 1:
            return jax.device_put(tree, sharding)

        def put(leaf: ArrayLike) -> jax.Array:
            if isinstance(leaf, jax.Array) and leaf.sharding == sharding:
                return leaf
            host = np.asarray(leaf)
            return jax.make_array_from_callback(host.shape, sharding, lambda _: host)

        return jax.tree.map(put, tree)

    def run_on_each(self, function: Callable, *arguments: PyTree) -> PyTree:
        """Inside `jit`: every device runs `function` on its own copy of the arguments."""
        if self.mesh.size == 1:
            return function(*arguments)
        whole = PartitionSpec()
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False
        )(*arguments)

    def map_examples(self, function: Callable, shared: PyTree, examples: PyTree) -> PyTree:
        """Inside `jit`: `function(shared, examples)`, each device taking some examples."""

        def on_device(shared: PyTree, examples: PyTree) -> PyTree:
            return self.shards.map_rows(functools.partial(function, shared), examples)

        return self.run_on_each(on_device, shared, examples)

    def gather_everywhere(self, tree: PyTree) -> PyTree:
        """Inside `jit`: has every device hold all of `tree`, so that every process can read it."""
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, PartitionSpec()))

    def find_resident_bytes(self) -> int:
        """How many bytes of data may stay on each device: a third of an accelerator's memory."""
        memory = self.mesh.local_devices[0].memory_stats() or {}
        limit = memory.get("bytes_limit")
        return _RESIDENT_BYTES_ON_CPU if limit is None else limit // 3
