"""The rows that the core is given. What can be checked while tracing is refused with an error."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base.errors import RpbError
from rpb_jax.randomness import keys, noise


def checked(x: ArrayLike, y: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The inputs and labels as arrays, with one label, which may be an array, for each row."""
    x, y = jnp.asarray(x), jnp.asarray(y)
    if not y.ndim or x.shape[:1] != y.shape[:1] or not len(y):
        raise RpbError(
            "x and y must both have the shape (rows, ...), with at least one row, "
            f"not {x.shape} and {y.shape}"
        )
    return x, y.astype(np.int32) if y.dtype == bool else y


def in_order(n: int, /, **places: ArrayLike) -> Any:
    """Whether these row numbers rise strictly, from at least 0 to at most n.

    If none is traced and they do not, that is an error. Otherwise the caller makes its result NaN.
    """
    is_traced = any(isinstance(place, jax.core.Tracer) for place in places.values())
    xp = jnp if is_traced else np
    arrays = [xp.ravel(xp.asarray(place)) for place in places.values()]
    row = xp.concatenate(arrays)
    is_whole = all(array.size and jnp.issubdtype(array.dtype, np.integer) for array in arrays)
    rises = is_whole and (row[0] >= 0) & xp.all(row[:-1] < row[1:]) & (row[-1] <= n)
    if not is_whole or not (is_traced or rises):
        given = ", ".join(f"{name}={place}" for name, place in places.items())
        raise RpbError(f"row numbers must be whole and rise from 0 to at most {n}, unlike {given}")
    return rises


def check_sizes(**sizes: object) -> None:
    """Refuses what cannot be the length of an array's axis."""
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or int(size) < 1:
            raise RpbError(
                f"{name} must be a whole number of at least 1 that is not traced, not {size!r}"
            )


def shuffled(key: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A key that depends on every bit of the data too, and a random order of the rows from it.

    An order that came from the user's key alone would be the same for every sample: always lucky or
    always unlucky on a sorted file, and perhaps the very stream that the data were drawn from.
    """
    key = keys.with_data(key, x, y)
    first, second = jax.random.key_data(keys.labelled(key, keys.Label.SHUFFLE))
    numbers = jax.lax.iota(np.uint32, len(y))
    # Threefry is one to one, so no two rows get the same 64 bits to be sorted by.
    lots = noise.threefry(first, second, np.uint32(0), numbers)
    return key, jax.lax.sort((*lots, numbers.astype(np.int32)), num_keys=2)[2]
