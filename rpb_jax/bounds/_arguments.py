"""What every bound does with its arguments: cast them, compile, refuse nonsense, pick a side."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Numbers: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
Side: TypeAlias = Literal["upper", "lower", "both"]

_STATIC = ("side", "chunks")

_P = ParamSpec("_P")
_R = TypeVar("_R")


def as_floats(*values: Numbers) -> list[jax.Array]:
    """Casts to one type: that of the widest float array, at least float32, else JAX's default."""
    return [jnp.asarray(value) for value in _cast(values)]


def _cast(values: Sequence[Any]) -> list[Any]:
    strong = [
        leaf.dtype
        for leaf in jax.tree.leaves(values)
        if hasattr(leaf, "dtype")
        and jnp.issubdtype(leaf.dtype, jnp.floating)
        and not getattr(leaf, "weak_type", False)
    ]
    narrow = strong and all(dtype.itemsize <= 4 for dtype in strong)
    dtype = jax.dtypes.canonicalize_dtype(np.float32 if narrow else np.float64)

    def cast(value: Any) -> Any:
        if value is None:
            return None
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            return jnp.asarray(value, dtype)
        # NumPy is quicker for host values, and takes integers beyond 32 bits.
        return np.asarray(value, dtype)

    return [cast(value) for value in values]


def _frozen(value: Any) -> Any:
    return value if np.ndim(value) == 0 else tuple(np.asarray(value).tolist())


def compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Jits a function of numbers, cast first so that it compiles once per shape and precision.

    The keyword arguments `side` and `chunks` are static.
    """

    @functools.partial(jax.jit, static_argnums=0)
    def run(static: tuple[tuple[str, Any], ...], args: Any, kwargs: Any) -> _R:
        return function(*args, **kwargs, **dict(static))

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        static = tuple((name, _frozen(kwargs.pop(name))) for name in _STATIC if name in kwargs)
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
        raise ValueError(f"{name} needs a last axis of length {length}, not shape {value.shape}.")


def tails(side: Side) -> int:
    """The number of one-sided statements that `side` asks for."""
    return 2 if side == "both" else 1


def on_side(side: Side, bound: Callable[[bool], jax.Array]) -> jax.Array:
    """Calls `bound(upper)`. For "both", stacks lower and upper on a new first axis."""
    if side == "both":
        return jnp.stack([bound(False), bound(True)])
    if side not in ("upper", "lower"):
        raise ValueError(f"side must be 'upper', 'lower' or 'both', not {side!r}.")
    return bound(side == "upper")
