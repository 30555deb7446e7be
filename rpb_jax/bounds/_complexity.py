"""What the bounds pay for δ, the KL and the choice of a prior. Nonsense gives NaN."""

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
from rpb_jax.bounds._elementary import divide, log
from rpb_jax.bounds._rounding import round_up, slack


def complexity(kl: jax.Array | float, delta: jax.Array, ways: jax.Array | float = 1) -> jax.Array:
    """KL + ln(ways/δ), for `ways` ≥ 1 inequalities that share δ. Infinite at δ = 0."""
    # The inner `where` keeps gradients finite at δ = 0.
    surprise = jnp.where(delta > 0, -log(jnp.where(delta > 0, delta, 1)), jnp.inf)
    total = kl + log(jnp.asarray(ways, delta.dtype)) + surprise
    # Rounding δ shifts its logarithm by an absolute amount, which matters near δ = 1.
    return nan_unless(is_probability(delta) & (kl >= 0), round_up(total, total + 1))


def per_example(total: jax.Array, n: jax.Array) -> jax.Array:
    """A `complexity` divided by n. The margin of `complexity` covers the division."""
    return nan_unless(is_size(n), divide(total, n))


def sampling_radius(n: jax.Array, delta: jax.Array, ways: jax.Array | float = 1) -> jax.Array:
    """ln(ways/δ)/n, the ε of the kl inequality."""
    return per_example(complexity(0.0, delta, ways), n)


def pac_bayes_radius(
    kl: jax.Array, n: jax.Array, delta: jax.Array, ways: jax.Array | float = 1
) -> jax.Array:
    """(KL + ln(2√n·ways/δ))/n, the ε of the PAC-Bayes-kl inequality."""
    return per_example(complexity(kl, delta, 2 * jnp.sqrt(n) * ways), n)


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
    share = divide(delta * (6 / math.pi**2 * (1 - slack(delta))), j * j)
    return nan_unless(valid, scale * jnp.exp(-j / resolution)), nan_unless(valid, share)
