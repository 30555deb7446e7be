"""The leaves of a PyTree by name."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.errors import RpbError

PyTree = Any
Result = TypeVar("Result")


def by_path(tree: PyTree) -> dict[str, Any]:
    """The leaves of a PyTree by names such as "Dense_0/kernel"."""
    leaves = jax.tree.leaves_with_path(tree)
    named = {path_name(path): leaf for path, leaf in leaves}
    if len(named) < len(leaves):
        raise RpbError("two of the model's parameters have the same path: rename one")
    return named


def path_name(path: jax.tree_util.KeyPath) -> str:
    """The name of one leaf."""
    return jax.tree_util.keystr(path, simple=True, separator="/") or "parameters"


def shaped_like(template: PyTree, named: dict[str, Any]) -> PyTree:
    """Undoes `by_path`, and refuses leaves that are not the template's."""
    expected = {path: jnp.shape(leaf) for path, leaf in by_path(template).items()}
    found = {path: jnp.shape(leaf) for path, leaf in named.items()}
    for path in sorted(expected.keys() | found.keys()):
        if expected.get(path) != found.get(path):
            raise RpbError(
                f"the model does not fit the stored weights: {path} is "
                f"{expected.get(path, 'absent')} in the model and {found.get(path, 'absent')} there"
            )
    return jax.tree.unflatten(jax.tree.structure(template), [named[path] for path in expected])


def merge(one: PyTree, other: PyTree) -> PyTree:
    """Joins two trees of one structure, each of which has None where the other has a leaf."""
    return jax.tree.map(
        lambda own, others: others if own is None else own,
        one,
        other,
        is_leaf=lambda node: node is None,
    )


def per_structure(function: Callable[..., Result]) -> Callable[..., Result]:
    """Remembers `function(tree, *hashable)` as `jit` would: by structure, shapes and types.

    The function is given the tree with a `jax.ShapeDtypeStruct` for each leaf. Threads that ask
    at once get the same object, since results serve as keys themselves.
    """
    lock = threading.RLock()

    @functools.lru_cache(maxsize=16)
    def cached(structure: Any, shapes: tuple, x64: bool, *more: Any) -> Result:
        return function(structure.unflatten(shapes), *more)

    @functools.wraps(function)
    def call(tree: PyTree, *more: Any) -> Result:
        leaves, structure = jax.tree.flatten(tree)
        shapes = tuple(jax.ShapeDtypeStruct(jnp.shape(a), jnp.result_type(a)) for a in leaves)
        with lock:
            return cached(structure, shapes, jax.enable_x64.value, *more)

    return call


def alike(stored: Any, now: Any, tolerance: float) -> bool:
    """Whether two arrays differ by at most this part of the largest entry."""
    stored, now = np.asarray(stored, np.float64), np.asarray(now, np.float64)
    slack = tolerance * np.max(np.abs(now), where=np.isfinite(now), initial=0)
    return stored.shape == now.shape and np.allclose(stored, now, 0, slack, equal_nan=True)
