"""What every bound does with its arguments: check them, cast them to floats, and compile."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree

# A number, an array, or lists of them that are nested to any depth.
Numbers: TypeAlias = ArrayLike | Sequence["Numbers"]

# The keyword arguments of bounds that choose a program, and so are not traced.
_STATIC_KEYWORDS = ("side", "chunks", "inequality", "single")
# NumPy's kinds for truth values, integers, and objects such as Python's fractions.
_REAL_KINDS = ("b", "i", "u", "O")

_BoundArguments = ParamSpec("_BoundArguments")
_BoundResult = TypeVar("_BoundResult")


@contextlib.contextmanager
def allow_promotion() -> Iterator[None]:
    """Lets the bounds broadcast and mix types, even where the caller has made JAX strict.

    `jit_with_floats` applies it. A rule of `jax.custom_jvp` is traced later, and needs it again.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def check_real(values: Numbers | Sequence[Numbers | None]) -> None:
    """Refuses what a cast to floats would silently change, such as complex or masked numbers."""
    for leaf in jax.tree.leaves(values):
        if isinstance(leaf, int | float):
            continue
        _check_unmasked(leaf)
        dtype = leaf.dtype if isinstance(leaf, jax.Array) else np.asarray(leaf).dtype
        # The type of a random key has no kind.
        is_real = jnp.issubdtype(dtype, jnp.floating) or getattr(dtype, "kind", "") in _REAL_KINDS
        if not is_real:
            raise RpbError(f"bounds take real numbers, not values of type {dtype}.")


def check_transferable(name: str, tree: PyTree) -> None:
    """Refuses arrays that JAX would silently change: masked ones, and integers that it wraps."""
    for leaf in jax.tree.leaves(tree):
        _check_unmasked(leaf)
        if isinstance(leaf, jax.Array):
            continue
        array = np.asarray(leaf)
        if array.dtype.kind not in "iu":
            continue
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if np.any(narrowed != array):
            raise RpbError(
                f"{name} has integers beyond 32 bits, which JAX would wrap around: "
                "convert them to floats, or use jax.enable_x64(True)."
            )


def _check_unmasked(leaf: object) -> None:
    """Refuses a NumPy array with masked entries, whose hidden values JAX would read."""
    if np.ma.is_masked(leaf):
        raise RpbError(
            "an array has masked entries, which would count as numbers: leave them out, "
            "or use its filled(np.nan) to get NaN for them."
        )


def as_floats(*values: Numbers) -> list[jax.Array]:
    """The values as JAX arrays of one float type, which `_choose_precision` picks."""
    return [jnp.asarray(value) for value in _cast_to_floats(values)]


def _choose_precision(values: Sequence[Numbers | None]) -> np.dtype:
    """Float32 if there are float arrays and none is wider; otherwise the widest that JAX allows.

    Python's own numbers, and the weakly typed arrays that JAX makes of them, have no say.
    """
    float_types = [
        leaf.dtype
        for leaf in jax.tree.leaves(values)
        if isinstance(leaf, jax.Array | np.ndarray | np.generic)
        and jnp.issubdtype(leaf.dtype, jnp.floating)
        and not getattr(leaf, "weak_type", False)
    ]
    are_all_narrow = bool(float_types) and all(dtype.itemsize <= 4 for dtype in float_types)
    return jax.dtypes.canonicalize_dtype(np.float32 if are_all_narrow else np.float64)


def _cast_to_floats(values: Sequence[Numbers | None]) -> list[jax.Array | np.ndarray | None]:
    """Checks the values and casts them to one float type. What is on the host stays there."""
    check_real(values)
    dtype = _choose_precision(values)

    def cast_leaf(leaf: ArrayLike) -> jax.Array | np.ndarray:
        return jnp.asarray(leaf, dtype) if isinstance(leaf, jax.Array) else np.asarray(leaf, dtype)

    def cast(value: Numbers | None) -> jax.Array | np.ndarray | None:
        """One argument as a single array: JAX's if it holds any, else NumPy's. None stays."""
        if value is None:
            return None
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            return jnp.asarray(jax.tree.map(cast_leaf, value))
        # NumPy is quicker for host values, and takes integers beyond 32 bits.
        return np.asarray(value, dtype)

    return [cast(value) for value in values]


def _make_hashable(value: Any) -> Hashable:
    """A static argument as `jit` needs it: a list or an array becomes a tuple."""
    return value if np.ndim(value) == 0 else tuple(np.asarray(value).tolist())


def jit_with_floats(
    function: Callable[_BoundArguments, _BoundResult],
) -> Callable[_BoundArguments, _BoundResult]:
    """Jits a function of numbers, whose arguments are first checked and cast to one float type.

    So it compiles once for each shape and precision, whether it is given integers, floats or lists.
    The keyword arguments in `_STATIC_KEYWORDS` are static, and are not cast.
    """

    @functools.partial(jax.jit, static_argnums=0)
    def run(static: tuple[tuple[str, Any], ...], args: Any, kwargs: Any) -> _BoundResult:
        with allow_promotion():
            return function(*args, **kwargs, **dict(static))

    @functools.wraps(function)
    def wrapper(*args: _BoundArguments.args, **kwargs: _BoundArguments.kwargs) -> _BoundResult:
        """Sets the static keywords apart, casts all other arguments, and runs the function."""
        static = []
        for name in _STATIC_KEYWORDS:
            if name in kwargs:
                static.append((name, _make_hashable(kwargs.pop(name))))
        given: list[Any] = [*args, *kwargs.values()]
        floats = _cast_to_floats(given)
        float_args = floats[: len(args)]
        float_kwargs = dict(zip(kwargs, floats[len(args) :], strict=True))
        return run(tuple(static), float_args, float_kwargs)

    return wrapper


def is_probability(*values: jax.Array) -> jax.Array:
    """Elementwise, whether every argument lies in [0, 1]. NaN does not."""
    are_in_range = [(value >= 0) & (value <= 1) for value in values]
    return functools.reduce(jnp.logical_and, are_in_range)


def is_size(n: jax.Array) -> jax.Array:
    """Elementwise, whether n can be the size of a sample: finite and at least 1."""
    return (n >= 1) & jnp.isfinite(n)


def has_no_fraction(x: jax.Array) -> jax.Array:
    """Elementwise, whether a float is a whole number or infinite. NaN is neither."""
    return x == jnp.floor(x)


def nan_unless(valid: jax.Array, value: jax.Array) -> jax.Array:
    """`value` where valid, NaN elsewhere. A product, so that the gradient is NaN there too."""
    return value * jnp.where(valid, jnp.ones((), value.dtype), jnp.nan)


def require_last_axis(name: str, value: jax.Array, length: int) -> None:
    """Raises unless the last axis has the given length."""
    if value.shape[-1:] != (length,):
        raise RpbError(f"{name} needs a last axis of length {length}, not shape {value.shape}.")


def broadcast_together(*values: jax.Array) -> list[jax.Array]:
    """Broadcasts over the axes and, as a loop inside `shard_map` needs, over the devices too."""
    zeros = functools.reduce(jnp.add, map(jnp.zeros_like, values))
    return [value + zeros for value in values]


def count_along(values: jax.Array, axis: int) -> jax.Array:
    """The length of an axis, which may be symbolic, as a float of the values' type."""
    return jnp.ones((), values.dtype) * values.shape[axis]
