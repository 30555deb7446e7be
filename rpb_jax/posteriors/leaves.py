"""The leaves of a Gaussian's two trees: which are frozen, and what users may give for them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.arrays import Array, can_broadcast_to, is_complex, is_key, is_traced, read_array
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, format_leaf_path

# The σ of a frozen leaf. It equals 0, and unlike a float's value its type is known under `jit`.
FROZEN_STD = np.False_


def is_frozen(mean: Array, std: Array) -> bool:
    """Whether a leaf is neither drawn nor trained: its σ is a boolean, or it holds no floats."""
    is_marked = jnp.issubdtype(jnp.result_type(std), np.bool_)
    return is_marked or not jnp.issubdtype(jnp.result_type(mean), jnp.inexact)


def read_leaves(mean: PyTree, std: PyTree) -> tuple[PyTree, PyTree]:
    """Checks the arguments of `Gaussian.around`, and gives its means and standard deviations.

    Both results have the structure of `mean`. A random leaf has a float32 σ for each weight, and a
    frozen leaf has the scalar `False`.
    """
    is_one_number = jax.tree_util.all_leaves([std]) and np.ndim(std) == 0
    given_stds = _list_std_of_each_leaf(mean, std)
    leaves, structure = jax.tree.flatten_with_path(mean)
    fill: Callable[..., Array] = jnp.full if is_traced((mean, given_stds)) else np.full
    means = []
    stds: list[Array | np.bool_] = []
    for (path, leaf), leaf_std in zip(leaves, given_stds, strict=True):
        name = format_leaf_path(path)
        weights = _read_weight_array(name, leaf)
        # A 0 for a part freezes that part. One 0 for all weights freezes nothing: it stands for a
        # single network, which may still be trained.
        asks_to_freeze = not is_one_number and not is_traced(leaf_std) and not np.any(leaf_std)
        if asks_to_freeze or is_frozen(weights, leaf_std):
            means.append(weights)
            stds.append(FROZEN_STD)
            continue
        check_random_leaf(name, weights)
        if not can_broadcast_to(leaf_std.shape, weights.shape):
            raise RpbError(
                f"the std of {name} has shape {leaf_std.shape}, but its weights {weights.shape}"
            )
        means.append(widen_to_float32(weights))
        stds.append(fill(weights.shape, leaf_std, np.float32))
    return jax.tree.unflatten(structure, means), jax.tree.unflatten(structure, stds)


def check_random_leaf(name: str, weights: Array) -> None:
    """Refuses complex weights as a random leaf, since the KL would pay for only a part of them."""
    if jnp.iscomplexobj(weights):
        raise RpbError(
            f"{name} is complex, but a Gaussian is over real weights: keep the real and the "
            "imaginary part in an array each, or freeze it"
        )


def widen_to_float32(weights: Array) -> Array:
    """Floats of fewer than 32 bits as float32. Small steps and noise would be rounded away."""
    return weights.astype(np.float32) if weights.dtype.itemsize < 4 else weights


def are_equal(one: Array, other: Array) -> jax.Array:
    """Whether two frozen leaves have the same type and values. NaN equals NaN."""
    if is_key(one) and is_key(other):
        return jnp.array_equal(jax.random.key_data(one), jax.random.key_data(other))
    if jnp.result_type(one) != jnp.result_type(other):
        return jnp.array(False)
    return jnp.array_equal(one, other, equal_nan=True)


def _read_weight_array(name: str, leaf: object) -> Array:
    """One leaf of a model's parameters in a type of JAX's, but NumPy's float64 as it is."""
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        raise RpbError(
            f"the parameter {name} is a {type(leaf).__name__}, not an array: keep such leaves out "
            "of the parameters, as eqx.partition(model, eqx.is_array) and nnx.split(model) do"
        )
    weights = read_array(name, leaf)
    # The host computes the KL in float64, and need not lose digits for JAX's sake.
    is_float64_on_host = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype == np.float64
    return np.asarray(leaf) if is_float64_on_host else weights


def _list_std_of_each_leaf(mean: PyTree, std: PyTree) -> list[Array]:
    """The σ that the user gave for each leaf of `mean`, in the order of the leaves.

    An entry of `std` may stand for a whole part of `mean`, and must then be one number.
    """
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
        part_std = read_array("std", entry)
        count = len(jax.tree.leaves(part))
        if is_complex(part_std):
            raise RpbError("std must be real, not complex")
        if part_std.ndim > 0 and count > 1:
            raise RpbError(
                f"one std of shape {part_std.shape} is given for {count} arrays: for a deviation "
                "for each array, give a PyTree of numbers that is shaped like the mean"
            )
        stds += [part_std] * count
    return stds
