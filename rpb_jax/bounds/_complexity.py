"""What the bounds pay for δ, the KL and the choice of a prior. Invalid arguments give NaN.

A *radius* is the ε in kl(p̂‖p) ≤ ε: how far, in kl, the truth may be from what was observed.
"""

import math

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    has_no_fraction,
    is_probability,
    is_size,
    jit_with_floats,
    nan_unless,
)
from rpb_jax.bounds._elementary import divide, log
from rpb_jax.bounds._rounding import get_relative_margin, round_up


def compute_complexity(
    kl: jax.Array | float, delta: jax.Array, inequalities: jax.Array | float = 1
) -> jax.Array:
    """KL + ln(inequalities/δ), rounded up, for one of several inequalities that share δ equally.

    It is infinite at δ = 0, and NaN for a negative KL or a δ outside [0, 1].
    """
    # The inner `where` keeps gradients finite at δ = 0.
    log_inverse_delta = jnp.where(delta > 0, -log(jnp.where(delta > 0, delta, 1)), jnp.inf)
    total = kl + log(jnp.asarray(inequalities, delta.dtype)) + log_inverse_delta
    valid = is_probability(delta) & (kl >= 0)
    # Rounding δ shifts its logarithm by an absolute amount, which matters near δ = 1.
    return nan_unless(valid, round_up(total, scale=total + 1))


def divide_by_examples(complexity: jax.Array, n: jax.Array) -> jax.Array:
    """A result of `compute_complexity` divided by n. That result's margin covers the division."""
    return nan_unless(is_size(n), divide(complexity, n))


def compute_sampling_radius(
    n: jax.Array, delta: jax.Array, inequalities: jax.Array | float = 1
) -> jax.Array:
    """ln(inequalities/δ)/n: the radius of the kl inequality (the paper's Theorem 2)."""
    return divide_by_examples(compute_complexity(kl=0.0, delta=delta, inequalities=inequalities), n)


def compute_pac_bayes_radius(
    kl: jax.Array, n: jax.Array, delta: jax.Array, inequalities: jax.Array | float = 1
) -> jax.Array:
    """(KL + ln(2√n·inequalities/δ))/n: the radius of PAC-Bayes-kl (the paper's Theorem 1)."""
    return divide_by_examples(compute_complexity(kl, delta, 2 * jnp.sqrt(n) * inequalities), n)


@jit_with_floats
def prior_variance_grid(
    index: Numbers, *, delta: Numbers, scale: Numbers = 0.1, resolution: Numbers = 100.0
) -> tuple[jax.Array, jax.Array]:
    """A prior variance that may be chosen after seeing the data, and the part of δ that it gets.

    The shares of j = 1, 2, … sum to at most δ. So if each bound uses its share and the KL to its
    prior, all hold together. In a recursion, choose j from the first chunk alone, since every
    later prior depends on it.

    Source: Dziugaite and Roy (2017).

    Args:
      index: j, a whole number of at least 1. It may be chosen afterwards.
      delta: The probability of failure that all j share.
      scale: The variance that the grid falls from. It is positive, and fixed beforehand.
      resolution: In how many steps the variance falls by the factor e. Likewise.

    Returns:
      The variance scale·exp(−j/resolution), and its share δ·6/(π²j²).

    >>> variance, share = prior_variance_grid(100, delta=0.025)
    >>> print(f"{variance:.4f} {share:.2e}")
    0.0368 1.52e-06
    """
    j, delta, scale, resolution = jnp.broadcast_arrays(*as_floats(index, delta, scale, resolution))
    valid = is_size(j) & has_no_fraction(j) & is_probability(delta)
    valid &= (scale > 0) & (resolution > 0) & jnp.isfinite(scale + resolution)
    first_part = 6 / math.pi**2 * (1 - get_relative_margin(delta))
    share = divide(delta * first_part, j * j)
    variance = scale * jnp.exp(-j / resolution)
    return nan_unless(valid, variance), nan_unless(valid, share)
