"""The KL divergence and the log-ratio of densities between factorized Gaussians over PyTrees."""

from typing import Any

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import as_floats, standard_promotion
from rpb_jax.bounds._elementary import divide, log, log1p, log_shortfall
from rpb_jax.bounds._rounding import blocked_sum, round_up, slack

# Below this relative change of σ, its logarithm is taken from the change, which has more digits.
_NEAR = 1 / 4
# Up to so many terms are added in any order at first, for a sixth of the margin for rounding.
_FIRST_BLOCK = 32


@standard_promotion()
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
    return _kl(_leaves(mean, std, prior_mean, prior_std))


@standard_promotion()
def gaussian_log_ratio(
    noise: Any, mean: Any, std: Any, prior_mean: Any, prior_std: Any
) -> jax.Array:
    """ln(dρ/dπ) at the draw `mean + std * noise`, rounded up. See `gaussian_kl` for the rest."""
    leaves = _leaves(noise, mean, std, prior_mean, prior_std)
    total, size = blocked_sum(jnp.stack([_leaf_log_ratio(*leaf) for leaf in leaves], -1))
    return round_up(total, 3 * size)


def _leaves(*trees: Any) -> list[list[jax.Array]]:
    """For each leaf of the first tree, the arrays that all of the trees have there."""
    columns = (jax.tree.leaves(jax.tree.broadcast(tree, trees[0])) for tree in trees)
    leaves = [as_floats(*row) for row in zip(*columns, strict=True)]
    for shapes in ([array.shape for array in row] for row in leaves):
        if jnp.broadcast_shapes(*shapes) != shapes[0]:
            raise RpbError(f"every leaf must broadcast to the mean's, but the shapes are {shapes}.")
    return leaves


@jax.custom_jvp
@jax.jit
@standard_promotion()
def _kl(leaves: list[list[jax.Array]]) -> jax.Array:
    sums = []
    for mean, std, center, scale in leaves:
        # In a training loop XLA computes the inverse once, and would store each division's result.
        inverse = _inverse(scale)
        change, shift = (std - scale) * inverse, (mean - center) * inverse
        # The textbook's ln(σ₀/σ) + σ²/(2σ₀²) − ½ cancels near σ = σ₀. No term here is negative.
        terms = (log_shortfall(std * inverse, change) + (change**2 + shift**2) / 2).ravel()
        size = max(size for size in range(1, _FIRST_BLOCK + 1) if terms.size % size == 0)
        # As a product with ones: a CPU's sum would compute the terms one operation at a time.
        sums.append(
            jnp.dot(terms.reshape(-1, size), jnp.ones(size, terms.dtype), precision="highest")
        )
    total = blocked_sum(jnp.concatenate(sums or as_floats([0.0])))
    return total * (1 + 3 * slack(total))


@_kl.defjvp
@standard_promotion()
def _kl_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """The closed form, which is far cheaper than the derivative of the series."""
    value = _kl(*primals)
    slope = jnp.zeros_like(value)
    for (mean, std, center, scale), moves in zip(*primals, *tangents, strict=True):
        of_mean, of_std, of_center, of_scale = moves
        inverse = _inverse(scale)
        shift, ratio = (mean - center) * inverse, std * inverse
        slope += jnp.sum(
            shift * inverse * (of_mean - of_center)
            + (ratio * inverse - 1 / std) * of_std
            + (1 - ratio**2 - shift**2) * inverse * of_scale
        )
    return value, slope


@jax.jit
@standard_promotion()
def _leaf_log_ratio(*leaves: jax.Array) -> jax.Array:
    """The sum of the terms, and that of their sizes, on which its rounding depends."""
    z, mean, std, center, scale = leaves
    inverse = _inverse(scale)
    change, shift = (std - scale) * inverse, (mean - center) * inverse
    log_scale = jnp.where(jnp.abs(change) < _NEAR, log1p(change), log(std * inverse))
    # Under the prior the draw's noise is z + gap. This way z²/2 cancels on paper.
    gap = shift + change * z
    widest = jnp.abs(shift) + jnp.abs(change * z)
    terms = gap * (gap / 2 + z) - log_scale
    sizes = widest * (widest / 2 + jnp.abs(z)) + jnp.abs(log_scale)
    return blocked_sum(jnp.stack([terms.ravel(), sizes.ravel()]))


def _inverse(scale: jax.Array) -> jax.Array:
    """1/σ₀, or NaN unless both are positive normal numbers."""
    inverse = divide(1, scale)
    return jnp.where((scale > 0) & (inverse > 0), inverse, jnp.nan)
