"""A prior variance chosen after seeing the data, paid for by a union bound."""

import math

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    compiled,
    is_probability,
    is_size,
    nan_unless,
)
from rpb_jax.bounds._rounding import slack


@compiled
def prior_variance_grid(
    index: Numbers, *, delta: Numbers, scale: Numbers = 0.1, resolution: Numbers = 100.0
) -> tuple[jax.Array, jax.Array]:
    """The j-th prior variance, scale·exp(−j/resolution), and its share δ·6/(π²j²) of δ.

    The shares of j = 1, 2, … sum to at most δ. So if each bound uses its share and the KL to its
    prior, all hold together, and the whole number j = `index` may be chosen afterwards. `scale`
    and `resolution` are fixed beforehand. In a recursion, choose j from the first chunk alone,
    since every later prior depends on it.

    Source: Dziugaite and Roy (2017).

    >>> variance, share = prior_variance_grid(100, delta=0.025)
    >>> print(f"{variance:.4f} {share:.2e}")
    0.0368 1.52e-06
    """
    j, delta, scale, resolution = jnp.broadcast_arrays(*as_floats(index, delta, scale, resolution))
    valid = is_size(j) & (j == jnp.floor(j)) & is_probability(delta)
    valid &= (scale > 0) & (resolution > 0) & jnp.isfinite(scale + resolution)
    share = delta * (6 / math.pi**2 * (1 - slack(delta))) / (j * j)
    return nan_unless(valid, scale * jnp.exp(-j / resolution)), nan_unless(valid, share)
