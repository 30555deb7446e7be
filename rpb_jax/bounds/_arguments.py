"""What every bound does with its arguments: check and cast them, compile, pick a side."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.errors import RpbError

Numbers: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
Side: TypeAlias = Literal["upper", "lower", "both"]

_STATIC = ("side", "chunks", "inequality", "single")
# NumPy's kinds for truth values, integers, and objects such as Python's fractions.
_REAL_KINDS = ("b", "i", "u", "O")

_P = ParamSpec("_P")
_R = TypeVar("_R")


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Lets the bounds broadcast as they promise, even where the caller has made JAX strict.

    `compiled` applies it. A rule of `jax.custom_jvp` is traced later, and needs it again.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def check_real(value: Numbers | None) -> None:
    """Refuses what a cast to floats would silently change, such as complex or masked numbers."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, int | float):
            continue
        _check_unmasked(leaf)
        dtype = leaf.dtype if isinstance(leaf, jax.Array) else np.asarray(leaf).dtype
        if not (jnp.issubdtype(dtype, jnp.floating) or getattr(dtype, "kind", "") in _REAL_KINDS):
            raise RpbError(f"bounds take real numbers, not values of type {dtype}.")


def check_transferable(name: str, tree: Any) -> None:
    """Refuses arrays that JAX would silently change: masked ones, and integers that it wraps."""
    for leaf in jax.tree.leaves(tree):
        _check_unmasked(leaf)
        if isinstance(leaf, jax.Array):
            continue
        array = np.asarray(leaf)
        is_integer = array.dtype.kind in "iu"
        if is_integer and np.any(array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) != array):
            raise RpbError(
                f"{name} has integers beyond 32 bits, which JAX would wrap around: "
                "convert them to floats, or use jax.enable_x64(True)."
            )


def _check_unmasked(leaf: object) -> None:
    if np.ma.is_masked(leaf):
        raise RpbError(
            "an array has masked entries, which would count as numbers: leave them out, "
            "or use its filled(np.nan) to get NaN for them."
        )


def as_floats(*values: Numbers) -> list[jax.Array]:
    """Casts to one type: that of the widest float array, at least float32, else JAX's default."""
    return [jnp.asarray(value) for value in _cast(values)]


def _cast(values: Sequence[Any]) -> list[Any]:
    check_real(values)
    strong = [
        leaf.dtype
        for leaf in jax.tree.leaves(values)
        if isinstance(leaf, jax.Array | np.ndarray | np.generic)
        and jnp.issubdtype(leaf.dtype, jnp.floating)
        and not getattr(leaf, "weak_type", False)
    ]
    narrow = strong and all(dtype.itemsize <= 4 for dtype in strong)
    dtype = jax.dtypes.canonicalize_dtype(np.float32 if narrow else np.float64)

    def cast(value: Any) -> Any:
        if value is None:
            return None
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            return jnp.asarray(jax.tree.map(cast_leaf, value))
        # NumPy is quicker for host values, and takes integers beyond 32 bits.
        return np.asarray(value, dtype)

    def cast_leaf(leaf: Any) -> Any:
        return jnp.asarray(leaf, dtype) if isinstance(leaf, jax.Array) else np.asarray(leaf, dtype)

    return [cast(value) for value in values]


def _make_hashable(value: Any) -> Any:
    return value if np.ndim(value) == 0 else tuple(np.asarray(value).tolist())


def compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Jits a function of numbers, which are checked and cast first.

    So it compiles once for each shape and precision. The keyword arguments in `_STATIC` are static.
    """

    @functools.partial(jax.jit, static_argnums=0)
    def run(static: tuple[tuple[str, Any], ...], args: Any, kwargs: Any) -> _R:
        with standard_promotion():
            return function(*args, **kwargs, **dict(static))

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        names = [name for name in _STATIC if name in kwargs]
        static = tuple((name, _make_hashable(kwargs.pop(name))) for name in names)
        values = _cast([*args, *kwargs.values()])
        return run(static, values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True)))

    return wrapper


def is_probability(*values: jax.Array) -> jax.Array:
    """Whether every argument lies in [0, 1]. NaN does not."""
    return functools.reduce(jnp.logical_and, [(value >= 0) & (value <= 1) for value in values])


def is_size(n: jax.Array) -> jax.Array:
    """Whether n can be the size of a sample."""
    return (n >= 1) & jnp.isfinite(n)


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


def size_as_float(values: jax.Array, axis: int) -> jax.Array:
    """The length of an axis, which may be symbolic, in the type of the values."""
    return jnp.ones((), values.dtype) * values.shape[axis]


def tails(side: Side) -> int:
    """The number of one-sided statements that `side` asks for."""
    return 2 if side == "both" else 1


def on_side(side: Side, bound: Callable[[bool], jax.Array]) -> jax.Array:
    """Calls `bound(upper)`. For "both", stacks lower and upper on a new first axis."""
    if side == "both":
        return jnp.stack([bound(False), bound(True)])
    if side not in ("upper", "lower"):
        raise RpbError(f"side must be 'upper', 'lower' or 'both', not {side!r}.")
    return bound(side == "upper")
