"""The KL divergence and the log-ratio of densities between factorized Gaussians over PyTrees."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import Numbers, as_floats, compiled
from rpb_jax.bounds._rounding import blocked_sum, round_up, slack

# Below this relative change of σ, a series stands in for a difference that would cancel.
_NEAR = 1 / 8


def gaussian_kl(mean: Any, std: Any, prior_mean: Any, prior_std: Any) -> jax.Array:
    """KL(ρ‖π) of independent normal weights, summed over all of them, rounded up, never negative.

    Args:
      mean: A PyTree of the posterior's means.
      std: Its standard deviations: a PyTree like `mean`, or one number for all weights.
      prior_mean: The prior's means, likewise.
      prior_std: The prior's standard deviations, likewise.

    >>> print(f"{gaussian_kl({'w': jnp.full(100, 0.5)}, 0.5, 0.0, 0.5):.2f}")
    50.00
    """
    sums = [_leaf_kl(*leaves) for leaves in _leaves(mean, std, prior_mean, prior_std)]
    total = blocked_sum(jnp.stack(sums or as_floats(0.0)))
    return total * (1 + 3 * slack(total))


def gaussian_log_ratio(
    noise: Any, mean: Any, std: Any, prior_mean: Any, prior_std: Any
) -> jax.Array:
    """ln(dρ/dπ) at the draw `mean + std * noise`, rounded up. See `gaussian_kl` for the rest."""
    leaves = _leaves(noise, mean, std, prior_mean, prior_std)
    total, size = blocked_sum(jnp.stack([_leaf_log_ratio(*leaf) for leaf in leaves], -1))
    return round_up(total, 3 * size)


def _leaves(*trees: Any) -> list[tuple]:
    like_first = (jax.tree.leaves(jax.tree.broadcast(tree, trees[0])) for tree in trees)
    return list(zip(*like_first, strict=True))


@compiled
def _leaf_kl(mean: Numbers, std: Numbers, prior_mean: Numbers, prior_std: Numbers) -> jax.Array:
    leaves = as_floats(mean, std, prior_mean, prior_std)
    if jnp.broadcast_shapes(*(shapes := [leaf.shape for leaf in leaves])) != shapes[0]:
        raise ValueError(f"every leaf must broadcast to the mean's, but the shapes are {shapes}.")
    return _summed_kl(*leaves)


@jax.custom_jvp
def _summed_kl(mean: jax.Array, std: jax.Array, center: jax.Array, scale: jax.Array) -> jax.Array:
    # In a training loop XLA computes the inverse once, and would store the result of a division.
    inverse = _inverse(scale)
    change, shift = (std - scale) * inverse, (mean - center) * inverse
    # The textbook's ln(σ₀/σ) + σ²/(2σ₀²) − ½ cancels near σ = σ₀. These terms are never negative.
    powers = range(19 if change.dtype == jnp.float64 else 9, 1, -1)
    series = functools.reduce(lambda rest, power: 1 / power - change * rest, powers, 0 * change)
    spread = jnp.where(jnp.abs(change) < _NEAR, change**2 * series, change - jnp.log(std * inverse))
    return blocked_sum((spread + (change**2 + shift**2) / 2).ravel())


@_summed_kl.defjvp
def _summed_kl_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """The closed form, which is far cheaper than the derivative of the series."""
    mean, std, center, scale = primals
    of_mean, of_std, of_center, of_scale = tangents
    inverse = _inverse(scale)
    shift, ratio = (mean - center) * inverse, std * inverse
    terms = (
        shift * inverse * (of_mean - of_center)
        + (ratio * inverse - 1 / std) * of_std
        + (1 - ratio**2 - shift**2) * inverse * of_scale
    )
    return _summed_kl(*primals), jnp.sum(terms)


@compiled
def _leaf_log_ratio(*leaves: Numbers) -> jax.Array:
    """The sum of the terms, and that of their sizes, on which its rounding depends."""
    z, mean, std, center, scale = as_floats(*leaves)
    inverse = _inverse(scale)
    change, shift = (std - scale) * inverse, (mean - center) * inverse
    log = jnp.where(jnp.abs(change) < _NEAR, jnp.log1p(change), jnp.log(std * inverse))
    # Under the prior the draw's noise is z + gap. This way z²/2 cancels on paper.
    gap, widest = shift + change * z, jnp.abs(shift) + jnp.abs(change * z)
    terms = gap * (gap / 2 + z) - log, widest * (widest / 2 + jnp.abs(z)) + jnp.abs(log)
    return blocked_sum(jnp.stack(terms).reshape(2, -1))


def _inverse(scale: jax.Array) -> jax.Array:
    """1/σ₀, or NaN unless both are positive normal numbers."""
    inverse = 1 / scale
    return jnp.where((scale > 0) & (inverse > 0), inverse, jnp.nan)
