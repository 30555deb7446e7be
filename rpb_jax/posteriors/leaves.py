"""The leaves of a Gaussian's two trees: which are frozen, and what users may give for them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.arrays import Array, is_complex, is_key, is_traced, read_array
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, path_name

# The σ of a frozen leaf. It equals 0, and unlike a float's value its type is known under `jit`.
FROZEN = np.False_


def is_frozen(mean: Array, std: Array) -> bool:
    """Whether this leaf is neither drawn nor trained."""
    is_marked = jnp.issubdtype(jnp.result_type(std), np.bool_)
    return is_marked or not jnp.issubdtype(jnp.result_type(mean), jnp.inexact)


def read_leaves(mean: PyTree, std: PyTree) -> tuple[PyTree, PyTree]:
    """Two trees like `mean`, from the arguments of `Gaussian.around`."""
    is_one_number = jax.tree_util.all_leaves([std]) and np.ndim(std) == 0
    stds = _std_of_each_leaf(mean, std)
    leaves, structure = jax.tree.flatten_with_path(mean)
    full: Callable = jnp.full if is_traced((mean, stds)) else np.full
    means = []
    deviations = []
    for (path, leaf), own_std in zip(leaves, stds, strict=True):
        name = path_name(path)
        weights = _read_weights(name, leaf)
        # One 0 for all weights is a single network, which has nothing to set apart.
        is_zero = not is_one_number and not is_traced(own_std) and not np.any(own_std)
        if is_zero or is_frozen(weights, own_std):
            means.append(weights)
            deviations.append(FROZEN)
            continue
        check_random_leaf(name, weights)
        if not _broadcasts(own_std.shape, weights.shape):
            raise RpbError(
                f"the std of {name} has shape {own_std.shape}, but its weights {weights.shape}"
            )
        means.append(widen(weights))
        deviations.append(full(weights.shape, own_std, np.float32))
    return jax.tree.unflatten(structure, means), jax.tree.unflatten(structure, deviations)


def check_random_leaf(name: str, weights: Array) -> None:
    """Refuses weights of which the KL would pay for only a part."""
    if jnp.iscomplexobj(weights):
        raise RpbError(
            f"{name} is complex, but a Gaussian is over real weights: keep the real and the "
            "imaginary part in an array each, or freeze it"
        )


def widen(weights: Array) -> Array:
    """Floats of fewer than 32 bits as float32. Small steps and noise would be rounded away."""
    return weights.astype(np.float32) if weights.dtype.itemsize < 4 else weights


def are_equal(one: Array, other: Array) -> jax.Array:
    """Whether two frozen leaves hold the same values."""
    if is_key(one) and is_key(other):
        return jnp.array_equal(jax.random.key_data(one), jax.random.key_data(other))
    if jnp.result_type(one) != jnp.result_type(other):
        return jnp.array(False)
    return jnp.array_equal(one, other, equal_nan=True)


def _read_weights(name: str, leaf: Any) -> Array:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        raise RpbError(
            f"the parameter {name} is a {type(leaf).__name__}, not an array: keep such leaves out "
            "of the parameters, as eqx.partition(model, eqx.is_array) and nnx.split(model) do"
        )
    weights = read_array(name, leaf)
    # The host computes the KL in float64, and need not lose digits for JAX's sake.
    is_on_host = isinstance(leaf, np.ndarray | np.generic)
    return np.asarray(leaf) if is_on_host and leaf.dtype == np.float64 else weights


def _std_of_each_leaf(mean: PyTree, std: PyTree) -> list[Array]:
    entries = jax.tree.leaves(std)
    structure: Any = jax.tree.structure(std)
    try:
        parts = structure.flatten_up_to(mean)
    except (TypeError, ValueError) as error:
        raise RpbError(
            "std must be one number, or a PyTree with a number for each leaf or each part of the "
            f"mean: {error!s:.200}"
        ) from error
    stds = []
    for entry, part in zip(entries, parts, strict=True):
        own_std = read_array("std", entry)
        count = len(jax.tree.leaves(part))
        if is_complex(own_std):
            raise RpbError("std must be real, not complex")
        if own_std.ndim and count > 1:
            raise RpbError(
                f"one std of shape {own_std.shape} is given for {count} arrays: for a deviation "
                "for each array, give a PyTree of numbers that is shaped like the mean"
            )
        stds += [own_std] * count
    return stds


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)
