"""The argument `side`, by which a caller asks for an upper bound, a lower one, or both."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbError

Side: TypeAlias = Literal["upper", "lower", "both"]


def count_sides(side: Side) -> int:
    """The number of one-sided statements that `side` asks for."""
    return 2 if side == "both" else 1


def bound_sides(side: Side, bound_one_side: Callable[[bool], jax.Array]) -> jax.Array:
    """The bound that `side` asks for. For "both", the lower and the upper one on a new first axis.

    `bound_one_side(upper)` gives the upper bound for True, and the lower one for False.
    """
    if side == "both":
        return jnp.stack([bound_one_side(False), bound_one_side(True)])
    if side not in ("upper", "lower"):
        raise RpbError(f"side must be 'upper', 'lower' or 'both', not {side!r}.")
    return bound_one_side(side == "upper")
