"""The leaves of a PyTree by name, and other small tools for PyTrees of arrays."""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base.errors import RpbError

# Nested containers of arrays, which Python's types cannot describe.
PyTree = Any
_Cached = TypeVar("_Cached")


def flatten_by_path(tree: PyTree) -> dict[str, Any]:
    """The leaves of a PyTree, in their order, by paths such as "Dense_0/kernel"."""
    leaves = jax.tree.leaves_with_path(tree)
    named = {format_leaf_path(path): leaf for path, leaf in leaves}
    if len(named) < len(leaves):
        raise RpbError("two of the model's parameters have the same path: rename one")
    return named


def format_leaf_path(path: jax.tree_util.KeyPath) -> str:
    """A leaf's path as text, such as "Dense_0/kernel"; "parameters" if the tree is one array."""
    return jax.tree_util.keystr(path, simple=True, separator="/") or "parameters"


def unflatten_like(template: PyTree, named: Mapping[str, ArrayLike]) -> PyTree:
    """A PyTree of the template's structure, from its leaves by path.

    Raises:
      RpbError: If the paths or the shapes of the leaves are not the template's.
    """
    expected = {path: jnp.shape(leaf) for path, leaf in flatten_by_path(template).items()}
    found = {path: jnp.shape(leaf) for path, leaf in named.items()}
    all_paths = expected.keys() | found.keys()
    misfits = [path for path in all_paths if expected.get(path) != found.get(path)]
    if misfits:
        path = min(misfits)
        raise RpbError(
            f"the model does not fit the stored weights: {path} is "
            f"{expected.get(path, 'absent')} in the model and {found.get(path, 'absent')} there"
        )
    return jax.tree.unflatten(jax.tree.structure(template), [named[path] for path in expected])


def merge_trees(one: PyTree, other: PyTree) -> PyTree:
    """Joins two trees of one structure, each of which has None where the other has a leaf."""
    return jax.tree.map(
        lambda leaf, other_leaf: other_leaf if leaf is None else leaf,
        one,
        other,
        is_leaf=lambda node: node is None,
    )


def cache_per_structure(function: Callable[..., _Cached]) -> Callable[..., _Cached]:
    """A decorator that caches `function(tree, *hashable)` as `jit` would.

    The cache's key is the tree's structure, shapes and types, the other arguments, and whether JAX
    computes in 64 bits. The function never sees the tree's values: it is given a
    `jax.ShapeDtypeStruct` for each leaf. Threads that ask at once get the same object, since
    results serve as keys themselves.
    """
    lock = threading.RLock()

    @functools.lru_cache(maxsize=16)
    def compute(
        structure: jax.tree_util.PyTreeDef,
        shapes: tuple[jax.ShapeDtypeStruct, ...],
        is_x64: bool,  # Only a part of the cache's key.
        *hashable: Hashable,
    ) -> _Cached:
        return function(jax.tree.unflatten(structure, shapes), *hashable)

    @functools.wraps(function)
    def look_up(tree: PyTree, *hashable: Hashable) -> _Cached:
        leaves, structure = jax.tree.flatten(tree)
        shapes = [jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]
        with lock:
            return compute(structure, tuple(shapes), jax.enable_x64.value, *hashable)

    return look_up


def are_within_tolerance(stored: ArrayLike, now: ArrayLike, tolerance: float) -> bool:
    """Whether two arrays have one shape and nearly the same entries. NaN equals NaN.

    An entry may differ by `tolerance` times the largest finite entry of `now`, in absolute value.
    """
    stored = np.asarray(stored, np.float64)
    now = np.asarray(now, np.float64)
    if stored.shape != now.shape:
        return False
    largest = np.max(np.abs(now), where=np.isfinite(now), initial=0)
    return np.allclose(stored, now, rtol=0, atol=tolerance * largest, equal_nan=True)
