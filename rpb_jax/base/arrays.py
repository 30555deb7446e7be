"""Takes arrays from users, and refuses those that JAX would silently change."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree

Array = jax.Array | np.ndarray


def read_array(name: str, value: object) -> Array:
    """`value` as an array of a type that JAX computes in. What is on the host stays there.

    Args:
      name: What to call the argument in a refusal.
      value: An array, a number, or nested lists of them. They may be traced, or be the symbolic
        sizes of `jax.export`.

    Raises:
      RpbError: If it has masked entries, holds no numbers, or overflows JAX's types.
    """
    if isinstance(value, jax.Array):
        return value
    if any(jax.export.is_symbolic_dim(leaf) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(jax.tree.map(jnp.asarray, value))
    if any(np.ma.is_masked(leaf) for leaf in jax.tree.leaves(value)):
        raise RpbError(
            f"{name} has masked entries, and JAX would drop the mask: fill them, or pass the mask "
            "as an array of its own"
        )
    try:
        array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise RpbError(f"{name} is no array: {error}") from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise RpbError(f"{name} must hold numbers, not values of type {array.dtype}")
    return _narrow_to_jax_type(name, array)


def _narrow_to_jax_type(name: str, array: Array) -> Array:
    """The array in 32 bits, unless JAX is set to 64. Floats may be rounded, but not overflow."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        overflows = narrow != array
    else:
        overflows = np.isinf(narrow) & ~np.isinf(array)
    if overflows.any():
        raise RpbError(
            f"{name} holds {array[overflows][0]}, which overflows JAX's {dtype}: change its units, "
            "or work under jax.enable_x64(True)"
        )
    return narrow


def read_number(name: str, value: object) -> Array:
    """The argument `name` as a real array without axes. It refuses all but one real number."""
    number = read_array(name, value)
    if number.size != 1:
        raise RpbError(f"{name} must be one number, not of shape {number.shape}")
    if is_complex(number):
        raise RpbError(f"{name} must be real, not complex")
    return number.reshape(())


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is a JAX tracer, whose value is only known when the program runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_complex(array: Array) -> bool:
    """Whether the array's type is complex."""
    return jnp.issubdtype(array.dtype, jnp.complexfloating)


def is_key(array: Array) -> bool:
    """Whether the array holds typed random keys."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def choose_float_type(array: ArrayLike) -> np.dtype:
    """The type to compute in: float64 for such an array if JAX allows it, and otherwise float32."""
    return np.dtype(np.float64 if jnp.result_type(array) == np.float64 else np.float32)


def as_float(array: ArrayLike) -> jax.Array:
    """The array in float32, or in float64 if it is that already and JAX has 64 bits enabled."""
    return jnp.asarray(array, choose_float_type(array))


def can_broadcast_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether an array of this shape broadcasts to `target` without making that any larger."""
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)
