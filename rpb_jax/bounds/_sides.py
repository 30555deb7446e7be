"""Upper, lower and two-sided forms of a bound."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

Side: TypeAlias = Literal["upper", "lower", "both"]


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
