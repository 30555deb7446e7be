"""The one way in which work is divided among devices, for the core and for the shell.

Every device runs the same program inside a `shard_map`, on its own rows and with all the weights.
Only JAX's own collectives join them, so derivatives of every order are right.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from rpb_jax.base import compiling, program_cache
from rpb_jax.base.arrays import is_key
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree

Result = TypeVar("Result")
# One axis of a surrounding `shard_map`, several, or none.
AxisName = Hashable | tuple[Hashable, ...] | None


@dataclasses.dataclass(frozen=True)
class Shards:
    """The named axes along which rows are divided, in equal and consecutive parts.

    Without any there is one shard, and every method does the obvious for one device.
    """

    axes: tuple[Hashable, ...] = ()

    @classmethod
    def from_axis_name(cls, axis_name: AxisName) -> "Shards":
        """The shards along a user's `axis_name`."""
        if axis_name is None:
            return cls()
        axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
        try:
            jax.lax.axis_size(axes)
        except NameError as error:
            raise RpbError(
                f"axis_name={axis_name!r} names no axis of a surrounding shard_map. Rows that are "
                "sharded on a mesh need none"
            ) from error
        return cls(axes)

    @property
    def count(self) -> int:
        """How many shards there are."""
        return jax.lax.axis_size(self.axes) if self.axes else 1

    @property
    def index(self) -> jax.Array | int:
        """The number of this device's shard."""
        return jax.lax.axis_index(self.axes) if self.axes else 0

    def find_first_row(self, rows: PyTree) -> jax.Array:
        """The position in the whole at which this shard's rows begin."""
        return self.index * jnp.asarray(count_rows(rows), np.int32)

    def sum(self, array: jax.Array) -> jax.Array:
        """The sum of all shards' arrays."""
        return jax.lax.psum(array, self.axes) if self.axes else array

    def average(self, tree: PyTree) -> PyTree:
        """The mean of all shards' trees, in one exchange."""
        if not self.axes:
            return tree
        with jax.numpy_dtype_promotion("standard"):
            flat, restore = ravel_pytree(tree)
        return restore(jax.lax.pmean(flat, self.axes))

    def gather(self, rows: PyTree) -> PyTree:
        """The rows of all shards, on every device."""
        return jax.lax.all_gather(rows, self.axes, tiled=True) if self.axes else rows

    def take_own_part(self, rows: PyTree) -> PyTree:
        """This device's part of rows that every device holds. The last row pads a short one."""
        if not self.axes:
            return rows
        n = count_rows(rows)
        size = -(-n // self.count)
        positions = self.index * size + jnp.arange(size, dtype=np.int32)
        return take_rows(rows, jnp.minimum(positions, n - 1))

    def map_rows(self, function: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
        """`function(rows)` for rows that every device holds, of which each computes a part.

        The results must be arrays of one shape and type, which go through one exchange.
        """
        if not self.axes:
            return function(rows)
        results, structure = jax.tree.flatten(function(self.take_own_part(rows)))
        gathered = self.gather(jnp.stack(results, 1))[: count_rows(rows)]
        return jax.tree.unflatten(structure, jnp.unstack(gathered, axis=1))

    def fetch(self, rows: PyTree, positions: jax.Array) -> PyTree:
        """The rows at these positions of the whole, from their shards, on every device."""
        if not self.axes:
            return take_rows(rows, positions)
        size = count_rows(rows)
        is_own = positions // size == self.index

        def fetch_leaf(leaf: jax.Array) -> jax.Array:
            """One array's rows, as a sum over shards to which all but a row's owner add 0."""
            if is_key(leaf):
                words = fetch_leaf(jax.random.key_data(leaf))
                return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
            taken = leaf[positions % size]
            if jax.dtypes.itemsize_bits(leaf.dtype) < 32:  # Not all of these can be added.
                taken = taken.astype(np.float32)
            return self.sum(select_rows(is_own, taken, jnp.zeros_like(taken))).astype(leaf.dtype)

        return jax.tree.map(fetch_leaf, rows)

    def permute(self, rows: PyTree, order: jax.Array) -> PyTree:
        """This shard's part of `whole[order]`.

        The shards go round a ring, and each device picks its new rows from the one that is passing.
        So none ever holds the whole.
        """
        if not self.axes:
            return take_rows(rows, order)
        size = count_rows(rows)
        wanted = self.take_own_part(order)
        ring = [(device, (device + 1) % self.count) for device in range(self.count)]
        # JAX wants them in the mesh's order. Any ring will do, since each shard says whose it is.
        mesh_axes = jax.sharding.get_abstract_mesh().axis_names
        of_mesh = [axis for axis in mesh_axes if axis in self.axes]
        ring_axes = tuple(dict.fromkeys((*of_mesh, *self.axes)))

        def pass_on(carry: tuple, _: None) -> tuple[tuple, None]:
            """Passes the travelling rows to the next device, and picks from those that arrive."""
            picked, passing = carry
            owner, their_rows = jax.lax.ppermute(passing, ring_axes, ring)
            is_theirs = wanted // size == owner
            picked = jax.tree.map(
                lambda new, old: select_rows(is_theirs, new, old),
                take_rows(their_rows, wanted % size),
                picked,
            )
            return (picked, (owner, their_rows)), None

        first = take_rows(rows, wanted % size), (self.index, rows)
        (picked, _), _ = jax.lax.scan(pass_on, vary_alike(first), length=self.count - 1)
        return picked


def run_on_shards(
    runs: compiling.Runs,
    function: Callable[[Shards, PyTree, PyTree], Result],
    shared: PyTree,
    rows: PyTree,
    axis_name: AxisName,
    *,
    gives_rows: bool = False,
) -> Result:
    """Runs `function(shards, shared, own_rows)` as one program, wherever the rows are.

    Args:
      runs: How much the program runs.
      function: Its result must be the same on all shards.
      shared: What every device needs in full.
      rows: Arrays with one first axis. On a mesh they are divided among its devices.
      axis_name: Inside a user's `shard_map`: the axes along which they are divided already.
      gives_rows: Whether the result is a pair, of which the first part is divided as the rows are.
    """
    mesh = find_mesh((rows, shared))
    if mesh is None or axis_name is not None:
        shards = Shards.from_axis_name(axis_name)
        _check_divided(shards, rows)
        # Whatever varies over the other axes is a problem of its own on each of their devices.
        apart = (find_varying_axes(rows) - set(shards.axes)) | find_varying_axes(shared)

        def run_here(shared: PyTree, rows: PyTree) -> Result:
            return function(shards, vary(shared, apart), vary(rows, apart | set(shards.axes)))

        return program_cache.run_as_one_program(runs, run_here, shared, rows)

    axes = _choose_axes(mesh, rows)
    by_rows = PartitionSpec(axes)
    everywhere = PartitionSpec()
    run_on_each = jax.shard_map(
        lambda shared, rows: function(Shards(axes), shared, rows),
        mesh=mesh,
        in_specs=(everywhere, by_rows),
        out_specs=(by_rows, everywhere) if gives_rows else everywhere,
        # Or a model with a loop of its own would need changes to run on a mesh.
        check_vma=False,
    )

    def run_on_mesh(shared: PyTree, rows: PyTree) -> Result:
        return run_on_each(_reshard(shared, mesh, axes=()), _reshard(rows, mesh, axes))

    try:
        return program_cache.run_as_one_program(runs, run_on_mesh, shared, rows)
    except NotImplementedError as error:
        if "Closing over" not in str(error):
            raise
        raise RpbError(
            "a function that you gave closes over an array on a mesh with explicit axes, which "
            "shard_map cannot take: keep the array in NumPy, make it a frozen leaf of the prior, "
            "or give the mesh automatic axes"
        ) from error


def count_rows(rows: PyTree) -> int:
    """The length of the leaves' first axis. Under `jax.export` it may be symbolic."""
    return jax.tree.leaves(rows)[0].shape[0]


def take_rows(rows: PyTree, positions: jax.Array) -> PyTree:
    """The rows at these positions, which may be traced even where the rows are NumPy's."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[positions], rows)


def select_rows(mask: jax.Array, one: jax.Array, other: jax.Array) -> jax.Array:
    """The rows of `one` where the mask is true, and elsewhere those of `other`."""
    return jnp.where(jnp.expand_dims(mask, range(1, one.ndim)), one, other)


def find_varying_axes(tree: PyTree) -> set[Hashable]:
    """The axes over which `shard_map` knows a leaf to differ. Empty, unless it checks types."""
    types = (jax.typeof(leaf).manual_axis_type for leaf in jax.tree.leaves(tree))
    return {axis for kind in types for axis in kind.varying}


def vary(tree: PyTree, axes: set[Hashable]) -> PyTree:
    """Tells `shard_map` that every leaf may differ over these axes. No value changes."""
    of_mesh = [axis for axis in jax.sharding.get_abstract_mesh().manual_axes if axis in axes]

    def vary_leaf(leaf: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in of_mesh if axis not in find_varying_axes(leaf))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(vary_leaf, tree) if of_mesh else tree


def vary_alike(tree: PyTree) -> PyTree:
    """Marks every leaf as varying over all the axes that any of them varies over.

    A loop's carry and a traced program's inputs need that under `shard_map`. No value changes.
    """
    return vary(tree, find_varying_axes(tree))


def find_mesh(tree: PyTree) -> AbstractMesh | None:
    """The mesh on which a leaf may be sharded, unless a `shard_map` has divided it already."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return None
    for leaf in jax.tree.leaves(tree):
        placement = jax.typeof(leaf).sharding
        # An array's type shows only how it is sharded along explicit axes.
        mesh = placement.mesh
        is_sharded = any(placement.spec)
        may_be_sharded = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
        if is_sharded or may_be_sharded:
            return mesh
    return None


def _choose_axes(mesh: AbstractMesh, rows: PyTree) -> tuple[Hashable, ...]:
    """As many of the mesh's axes as divide the rows evenly, first those that divide them now."""
    current = jax.typeof(jax.tree.leaves(rows)[0]).sharding.spec[0] or ()
    current = current if isinstance(current, tuple) else (current,)
    axes: list[Hashable] = []
    for axis in dict.fromkeys((*current, *mesh.axis_names)):
        shards = math.prod(mesh.shape[each] for each in (*axes, axis))
        if count_rows(rows) % shards == 0:
            axes.append(axis)
    return tuple(axes)


def _reshard(tree: PyTree, mesh: AbstractMesh, axes: tuple[Hashable, ...]) -> PyTree:
    """Divides the first axis along these axes. `shard_map` does that itself for automatic ones."""
    if not mesh.explicit_axes:
        return tree
    explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)
    spec = PartitionSpec(explicit) if explicit else PartitionSpec()
    return jax.sharding.reshard(tree, NamedSharding(mesh, spec))


def _check_divided(shards: Shards, rows: PyTree) -> None:
    """Refuses rows of which every shard has the same copy: they would pass for a larger sample."""
    copied = find_varying_axes(shards.index) - find_varying_axes(rows)
    if copied:
        raise RpbError(
            f"axis_name has the axis {copied.pop()!r}, but the rows are not divided along it: each "
            "would be counted once for every device"
        )
