"""The KL divergence between factorized Gaussians over PyTrees."""

from typing import Any

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import Numbers, as_floats, compiled, nan_unless
from rpb_jax.bounds._divergence import deviance
from rpb_jax.bounds._rounding import blocked_sum, slack


@compiled
def _leaf_kl(mean: Numbers, std: Numbers, prior_mean: Numbers, prior_std: Numbers) -> jax.Array:
    mean, std, prior_mean, prior_std = as_floats(mean, std, prior_mean, prior_std)
    shapes = mean.shape, std.shape, prior_mean.shape, prior_std.shape
    if jnp.broadcast_shapes(*shapes) != mean.shape:
        raise ValueError(f"every leaf must broadcast to the mean's, but the shapes are {shapes}.")
    change, shift = (std - prior_std) / prior_std, (mean - prior_mean) / prior_std
    # The textbook's ln(σ₀/σ) + σ²/(2σ₀²) − ½ cancels near σ = σ₀. These terms are never negative.
    terms = deviance(jnp.ones_like(change), std / prior_std, change) + (change**2 + shift**2) / 2
    return blocked_sum(nan_unless((std >= 0) & (prior_std > 0), terms).ravel())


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
    trees = [jax.tree.broadcast(tree, mean) for tree in (mean, std, prior_mean, prior_std)]
    sums = [_leaf_kl(*leaves) for leaves in zip(*map(jax.tree.leaves, trees), strict=True)]
    total = blocked_sum(jnp.stack(sums or as_floats(0.0)))
    return total * (1 + 3 * slack(total))
