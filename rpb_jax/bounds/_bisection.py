"""A bisection that errs outwards, by which the bounds solve their inequalities for the risk."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

# The loop ends after a step for each bit of the mantissa and this many more, even if a bracket is
# still open. Its outer end is valid all the same.
_SPARE_BISECTION_STEPS = 40


class _Bracket(NamedTuple):
    """The state of `bisect_outwards`: the number of steps taken, and the ends of all brackets."""

    step: jax.Array
    inner: jax.Array
    outer: jax.Array


def bisect_outwards(
    is_beyond: Callable[[jax.Array], jax.Array],
    inner: jax.Array,
    outer: jax.Array,
    tolerance: jax.Array,
    first_probes: tuple[jax.Array, ...] = (),
) -> jax.Array:
    """Narrows a bracket around a root for each element, and returns the outer ends.

    An outer end moves only to points where `is_beyond` holds, so it is a valid bound at every step.

    Args:
      is_beyond: Elementwise, whether a point is certainly on the outer side of the root.
      inner: The ends on the side of what was observed. They may be above or below `outer`.
      outer: The ends that are known to be valid bounds, such as 1 for an upper bound.
      tolerance: The width at which a bracket counts as closed.
      first_probes: Points that are tried before the midpoints. Good ones close the bracket at once,
        and bad ones cost time but never validity.
    """
    max_steps = len(first_probes) + jnp.finfo(outer.dtype).nmant + _SPARE_BISECTION_STEPS

    def is_open(bracket: _Bracket) -> jax.Array:
        return jnp.abs(bracket.outer - bracket.inner) > tolerance

    def is_unfinished(bracket: _Bracket) -> jax.Array:
        return (bracket.step < max_steps) & jnp.any(is_open(bracket))

    def narrow(bracket: _Bracket) -> _Bracket:
        """Tests one point in each open bracket, and moves the end on its side to it."""
        step, inner, outer = bracket
        probe = (inner + outer) / 2
        for index, point in enumerate(first_probes):
            is_inside = (point > jnp.minimum(inner, outer)) & (point < jnp.maximum(inner, outer))
            probe = jnp.where((step == index) & is_inside, point, probe)
        # Closed brackets stay put, so that a result does not depend on the rest of its batch.
        may_move = is_open(bracket)
        is_probe_beyond = is_beyond(probe)
        return _Bracket(
            step=step + 1,
            inner=jnp.where(may_move & ~is_probe_beyond, probe, inner),
            outer=jnp.where(may_move & is_probe_beyond, probe, outer),
        )

    start = _Bracket(jnp.int32(0), inner, outer)
    return jax.lax.while_loop(is_unfinished, narrow, start).outer


def refuse_derivative(x: jax.Array) -> jax.Array:
    """x itself, through an operation that JAX cannot differentiate.

    The derivative of a bisection's steps is meaningless, so each bisection has a rule of its own.
    But JAX drops such rules inside a `scan` that it has differentiated once. With this, the next
    derivative raises an error instead of being wrong.
    """
    return jax.lax.nextafter(x, x)
