"""Bisection that only ever returns a point known to lie beyond the root."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

_State = tuple[jax.Array, jax.Array, jax.Array]


def bisect(
    is_beyond: Callable[[jax.Array], jax.Array],
    inner: jax.Array,
    outer: jax.Array,
    tolerance: jax.Array,
    first_probes: tuple[jax.Array, ...] = (),
) -> jax.Array:
    """Narrows brackets within [0, 1] to `tolerance`, elementwise, and returns their outer ends.

    `outer` moves only to points where `is_beyond` holds. `first_probes` are tried before the
    midpoints: good ones close the bracket at once, and bad ones cost time but never validity.
    """
    max_steps = len(first_probes) + jnp.finfo(outer.dtype).nmant + 40

    def is_open(inner: jax.Array, outer: jax.Array) -> jax.Array:
        return jnp.abs(outer - inner) > tolerance

    def unfinished(state: _State) -> jax.Array:
        step, inner, outer = state
        return (step < max_steps) & jnp.any(is_open(inner, outer))

    def narrow(state: _State) -> _State:
        step, inner, outer = state
        probe = (inner + outer) / 2
        for index, point in enumerate(first_probes):
            inside = (point > jnp.minimum(inner, outer)) & (point < jnp.maximum(inner, outer))
            probe = jnp.where((step == index) & inside, point, probe)
        # Closed brackets stay put, so that a result does not depend on the rest of its batch.
        moving, beyond = is_open(inner, outer), is_beyond(probe)
        return (
            step + 1,
            jnp.where(moving & ~beyond, probe, inner),
            jnp.where(moving & beyond, probe, outer),
        )

    return jax.lax.while_loop(unfinished, narrow, (jnp.int32(0), inner, outer))[2]
