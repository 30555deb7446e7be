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

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree

_AMPERE = 8
_AXIS = "examples"
_RESIDENT_BYTES_ON_CPU = 2**30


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
        """The kind of device: "cpu", "gpu" or "tpu"."""
        return self.mesh.devices.flat[0].platform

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
