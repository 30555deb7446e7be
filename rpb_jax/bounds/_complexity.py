"""The logarithmic terms that the bounds share: rounded up, and NaN for nonsense."""

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import is_probability, is_size, nan_unless
from rpb_jax.bounds._rounding import round_up


def complexity(kl: jax.Array | float, delta: jax.Array, ways: jax.Array | float = 1) -> jax.Array:
    """KL + ln(ways/δ), for `ways` ≥ 1 inequalities that share δ. Infinite at δ = 0."""
    # The inner `where` keeps gradients finite at δ = 0.
    surprise = jnp.where(delta > 0, -jnp.log(jnp.where(delta > 0, delta, 1)), jnp.inf)
    total = kl + jnp.log(jnp.asarray(ways, delta.dtype)) + surprise
    # Rounding δ shifts its logarithm by an absolute amount, which matters near δ = 1.
    return nan_unless(is_probability(delta) & (kl >= 0), round_up(total, total + 1))


def per_example(total: jax.Array, n: jax.Array) -> jax.Array:
    """A `complexity` divided by n. The margin of `complexity` covers the division."""
    return nan_unless(is_size(n), total / n)


def sampling_radius(n: jax.Array, delta: jax.Array, ways: jax.Array | float = 1) -> jax.Array:
    """ln(ways/δ)/n, the ε of the kl inequality."""
    return per_example(complexity(0.0, delta, ways), n)


def pac_bayes_radius(
    kl: jax.Array, n: jax.Array, delta: jax.Array, ways: jax.Array | float = 1
) -> jax.Array:
    """(KL + ln(2√n·ways/δ))/n, the ε of the PAC-Bayes-kl inequality."""
    return per_example(complexity(kl, delta, 2 * jnp.sqrt(n) * ways), n)
