"""Reads the core's arguments. What can be checked while tracing is refused with an error."""

import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base.arrays import Array, is_complex, is_traced, read_array, read_number
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, format_leaf_path
from rpb_jax.posteriors import Gaussian, Posterior, leaves


class AllowedRange(NamedTuple):
    """The values that a setting may take: in words for an error, and as an elementwise test."""

    words: str
    contains: Callable[[np.ndarray], np.ndarray]


POSITIVE = AllowedRange("positive and finite", lambda value: (value > 0) & (value < np.inf))
NOT_NEGATIVE = AllowedRange("finite and at least 0", lambda value: (value >= 0) & (value < np.inf))
FROM_ZERO_TO_ONE = AllowedRange("in [0, 1]", lambda value: (value >= 0) & (value <= 1))
BELOW_ONE = AllowedRange("in [0, 1)", lambda value: (value >= 0) & (value < 1))
BETWEEN_ZERO_AND_ONE = AllowedRange(
    "strictly between 0 and 1", lambda value: (value > 0) & (value < 1)
)


def read_inputs_and_labels(x: PyTree, y: PyTree) -> tuple[PyTree, PyTree]:
    """The inputs and the labels, each an array or a PyTree of arrays, with the same rows."""
    y = _read_tree_of_rows("y", y, rows=None)
    if jax.tree_util.all_leaves([y]) and y.dtype == bool:  # They are the classes 0 and 1.
        y = y.astype(np.int32)
    rows = {leaf.shape[:1] for leaf in jax.tree.leaves(y)}
    x = _read_tree_of_rows("x", x, rows)
    rows |= {leaf.shape[:1] for leaf in jax.tree.leaves(x)}
    has_arrays = bool(jax.tree.leaves(x) and jax.tree.leaves(y))
    have_same_rows = len(rows) == 1 and rows.isdisjoint({(), (0,)})
    if not (has_arrays and have_same_rows):
        raise RpbError(
            "every array of x and y must have the shape (rows, ...), with at least one row, not "
            f"{jax.tree.map(jnp.shape, x)} and {jax.tree.map(jnp.shape, y)}"
        )
    return x, y


def _read_tree_of_rows(name: str, tree: PyTree, rows: set[tuple[int, ...]] | None) -> PyTree:
    """Turns an argument into an array, or a PyTree of arrays.

    A list or a tuple of numbers is one array. A tuple of arrays is several. A list of arrays is
    several if each has all the rows, and else the rows of one. `rows` holds the labels' number of
    rows as a shape `(n,)`, or is None while the labels themselves are read.
    """

    def is_one_array(node: object) -> bool:
        """Whether this is a list or tuple that stands for one array, and not for several."""
        if type(node) not in (list, tuple):
            return False
        firsts = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(node)}
        if () in firsts:
            return True
        return isinstance(node, list) and firsts != rows

    def read(path: jax.tree_util.KeyPath, leaf: ArrayLike) -> Array:
        return read_array(name + jax.tree_util.keystr(path), leaf)

    return jax.tree.map_with_path(read, tree, is_leaf=is_one_array)


def read_posterior(name: str, posterior: Posterior) -> Posterior:
    """Checks a distribution, and makes its leaves JAX's or NumPy's arrays. Errors call it `name`.

    It must be a PyTree, and its random weights must be real.
    """
    if not (hasattr(posterior, "sample") and hasattr(posterior, "mean")):
        raise RpbError(
            f"{name} must be a distribution, such as Gaussian.around(params, 0.1), not a "
            f"{type(posterior).__name__}"
        )
    if jax.tree_util.all_leaves([posterior]):
        raise RpbError(f"{name} must be a PyTree, such as a NamedTuple of arrays")
    posterior = jax.tree.map_with_path(
        lambda path, leaf: read_array(f"{name}'s {format_leaf_path(path)}", leaf), posterior
    )
    if isinstance(posterior, Gaussian):
        return _read_gaussian(name, posterior)
    if any(is_complex(leaf) for leaf in jax.tree.leaves(posterior)):
        raise RpbError(f"{name} has complex weights: keep the two parts in a real array each")
    return posterior


def _read_gaussian(name: str, gaussian: Gaussian) -> Gaussian:
    """Checks that each mean has a std of its shape, and widens both to float32 at least."""
    if len({jax.tree.structure(part) for part in gaussian}) > 1:
        raise RpbError(
            f"{name}'s std must be a PyTree like its mean: Gaussian.around(mean, std) makes one"
        )

    def read_mean(path: jax.tree_util.KeyPath, mean: Array, std: Array) -> Array:
        """A random leaf's mean, checked against its std and widened; a frozen one as it is."""
        if leaves.is_frozen(mean, std):
            return mean
        where = f"{name}'s {format_leaf_path(path)}"
        leaves.check_random_leaf(where, mean)
        if std.shape != mean.shape or not jnp.issubdtype(std.dtype, jnp.floating):
            raise RpbError(
                f"{where} has the shape {mean.shape}, so its std must be floats of that shape, not "
                f"{std.dtype} of {std.shape}: Gaussian.around(mean, std) makes them"
            )
        return leaves.widen_to_float32(mean)

    def read_std(mean: Array, std: Array) -> Array:
        return std if leaves.is_frozen(mean, std) else leaves.widen_to_float32(std)

    mean = jax.tree.map_with_path(read_mean, *gaussian)
    return gaussian._replace(mean=mean, std=jax.tree.map(read_std, *gaussian))


def read_prior(prior: Posterior) -> Posterior:
    """`read_posterior` for a distribution that training starts from."""
    prior = read_posterior("prior", prior)
    if isinstance(prior, Gaussian):
        stds = jax.tree.leaves(prior.split_frozen()[0].std)
        if not stds:
            raise RpbError("every leaf of the prior is frozen, so there is nothing to train")
        for std in stds:
            check_range("the prior's std", std, NOT_NEGATIVE)
    return prior


def read_setting(name: str, value: ArrayLike, allowed: AllowedRange) -> Array:
    """Checks that a setting is one number, and in its range unless it is traced."""
    number = read_number(name, value)
    check_range(name, number, allowed)
    return number if is_traced(number) else np.asarray(number)


def check_range(name: str, values: Array, allowed: AllowedRange) -> None:
    """Refuses values outside their range, unless they are traced or on other hosts."""
    if is_traced(values) or not getattr(values, "is_fully_addressable", True):
        return
    known = np.asarray(values)
    outside = known[~allowed.contains(known)]
    if outside.size:
        raise RpbError(f"{name} must be {allowed.words}, not {outside[0]}")


def read_size(name: str, size: object) -> int:
    """Checks a number that decides a shape: it must be whole, at least 1 and not traced."""
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
        raise RpbError(
            f"{name} must be a whole number of at least 1 that is not traced, not {size!r}"
        )
    return int(size)


def read_row_numbers(n: int, /, **places: ArrayLike | Sequence[int]) -> Array:
    """Joins row numbers, such as `start=…, stop=…`, into one int32 array, in the order given.

    They must rise strictly, from 0 to at most n. Traced ones are left to `are_in_order`.
    """
    arrays = [read_array(name, place).reshape(-1) for name, place in places.items()]
    is_whole = all(array.size and jnp.issubdtype(array.dtype, np.integer) for array in arrays)
    if is_whole and (is_traced(arrays) or jax.export.is_symbolic_dim(n)):
        return jnp.concatenate([jnp.asarray(array, np.int32) for array in arrays])
    if is_whole:
        row = np.concatenate([np.asarray(array, np.int64) for array in arrays])
        if row[0] >= 0 and np.all(row[:-1] < row[1:]) and row[-1] <= n:
            return row.astype(np.int32)
    given = ", ".join(f"{name}={place}" for name, place in places.items())
    raise RpbError(f"row numbers must be whole and rise from 0 to at most {n}, unlike {given}")


def are_in_order(row_numbers: jax.Array, n: int) -> jax.Array:
    """Whether traced row numbers rise strictly, from 0 to at most n.

    No error can be raised for them, so a caller that finds this false must give no result.
    """
    rise = jnp.all(row_numbers[:-1] < row_numbers[1:])
    return rise & (row_numbers[0] >= 0) & (row_numbers[-1] <= n)
