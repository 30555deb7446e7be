"""The KL divergence and the log-ratio of densities between factorized Gaussians over PyTrees.

μ and σ are a weight's mean and standard deviation under the posterior, μ₀ and σ₀ under the prior.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.bounds._arguments import allow_promotion, as_floats
from rpb_jax.bounds._elementary import compute_log_shortfall, divide, log, log1p
from rpb_jax.bounds._rounding import get_relative_margin, round_up, sum_accurately

# Below this relative change of σ, its logarithm is taken from the change, which has more digits.
_SMALL_STD_CHANGE = 1 / 4
# Up to this many terms are added in any order at first, for a sixth of the margin for rounding.
_MOST_TERMS_IN_ANY_ORDER = 32


class _LeafMoments(NamedTuple):
    """μ, σ, μ₀ and σ₀ for one array of weights. The last three broadcast to the first."""

    mean: jax.Array
    std: jax.Array
    prior_mean: jax.Array
    prior_std: jax.Array


@allow_promotion()
def gaussian_kl(mean: PyTree, std: PyTree, prior_mean: PyTree, prior_std: PyTree) -> jax.Array:
    """KL(ρ‖π) of independent normal weights, summed over all of them and rounded up.

    Unlike the textbook's formula in float32, it is never negative. It is NaN unless all of the
    prior's standard deviations are positive.

    Args:
      mean: A PyTree of the posterior's means.
      std: Its standard deviations: a PyTree like `mean`, or one number for all weights.
      prior_mean: The prior's means, likewise.
      prior_std: The prior's standard deviations, likewise.

    >>> print(f"{gaussian_kl({'w': jnp.full(100, 0.5)}, 0.5, 0.0, 0.5):.2f}")
    50.00
    """
    leaves = _align_leaves(mean, std, prior_mean, prior_std)
    return _sum_gaussian_kl([_LeafMoments(*arrays) for arrays in leaves])


@allow_promotion()
def compute_gaussian_log_ratio(
    noise: PyTree, mean: PyTree, std: PyTree, prior_mean: PyTree, prior_std: PyTree
) -> jax.Array:
    """ln(dρ/dπ) at the draw `mean + std * noise`, summed over all weights and rounded up.

    `noise` is shaped like `mean`. The other arguments are those of `gaussian_kl`.
    """
    leaves = _align_leaves(noise, mean, std, prior_mean, prior_std)
    sums = [_sum_leaf_log_ratio(z, _LeafMoments(*moments)) for z, *moments in leaves]
    total, size_of_terms = sum_accurately(jnp.stack(sums, -1))
    return round_up(total, scale=3 * size_of_terms)


def _align_leaves(*trees: PyTree) -> list[list[jax.Array]]:
    """For each leaf of the first tree, the float arrays that all of the trees have there.

    The other trees may have one array or number for a whole part of the first. It must broadcast to
    each leaf of that part.
    """
    leaves_of_trees = [jax.tree.leaves(jax.tree.broadcast(tree, trees[0])) for tree in trees]
    aligned = [as_floats(*arrays) for arrays in zip(*leaves_of_trees, strict=True)]
    for arrays in aligned:
        shapes = [array.shape for array in arrays]
        if jnp.broadcast_shapes(*shapes) != shapes[0]:
            raise RpbError(f"every leaf must broadcast to the mean's, but the shapes are {shapes}.")
    return aligned


@jax.custom_jvp
@jax.jit
@allow_promotion()
def _sum_gaussian_kl(leaves: list[_LeafMoments]) -> jax.Array:
    """`gaussian_kl` of aligned leaves."""
    partial_sums = [_sum_leaf_kl_in_groups(leaf) for leaf in leaves]
    if not partial_sums:
        partial_sums = as_floats([0.0])
    total = sum_accurately(jnp.concatenate(partial_sums))
    return total * (1 + 3 * get_relative_margin(total))


def _sum_leaf_kl_in_groups(leaf: _LeafMoments) -> jax.Array:
    """The KL of one array's weights, as a vector of sums over a few weights each."""
    # In a training loop XLA computes the inverse once, and would store each division's result.
    inverse = _invert_std(leaf.prior_std)
    std_change = (leaf.std - leaf.prior_std) * inverse
    shift = (leaf.mean - leaf.prior_mean) * inverse
    # The textbook's ln(σ₀/σ) + σ²/(2σ₀²) − ½ cancels near σ = σ₀. No term here is negative.
    shortfall = compute_log_shortfall(leaf.std * inverse, std_change)
    terms = (shortfall + (std_change**2 + shift**2) / 2).ravel()
    divisors = [size for size in range(1, _MOST_TERMS_IN_ANY_ORDER + 1) if terms.size % size == 0]
    group_size = max(divisors)
    groups = terms.reshape(-1, group_size)
    # As a product with ones: a CPU's sum would compute the terms one operation at a time.
    return jnp.dot(groups, jnp.ones(group_size, terms.dtype), precision="highest")


@_sum_gaussian_kl.defjvp
@allow_promotion()
def _differentiate_gaussian_kl(
    primals: tuple[list[_LeafMoments]], tangents: tuple[list[_LeafMoments]]
) -> tuple[jax.Array, jax.Array]:
    """The KL and its tangent in closed form, which is far cheaper than that of the series."""
    (leaves,) = primals
    (leaf_tangents,) = tangents
    kl = _sum_gaussian_kl(leaves)
    kl_tangent = jnp.zeros_like(kl)
    for leaf, tangent in zip(leaves, leaf_tangents, strict=True):
        inverse = _invert_std(leaf.prior_std)
        shift = (leaf.mean - leaf.prior_mean) * inverse
        std_ratio = leaf.std * inverse
        kl_tangent += jnp.sum(
            shift * inverse * (tangent.mean - tangent.prior_mean)
            + (std_ratio * inverse - 1 / leaf.std) * tangent.std
            + (1 - std_ratio**2 - shift**2) * inverse * tangent.prior_std
        )
    return kl, kl_tangent


@jax.jit
@allow_promotion()
def _sum_leaf_log_ratio(z: jax.Array, leaf: _LeafMoments) -> jax.Array:
    """Two sums over one array's weights, at the draw μ + σz.

    The first is the log-ratio. The second is the size of its terms, on which its rounding depends.
    """
    inverse = _invert_std(leaf.prior_std)
    std_change = (leaf.std - leaf.prior_std) * inverse
    shift = (leaf.mean - leaf.prior_mean) * inverse
    is_small_change = jnp.abs(std_change) < _SMALL_STD_CHANGE
    log_std_ratio = jnp.where(is_small_change, log1p(std_change), log(leaf.std * inverse))
    # Under the prior the draw's noise is z + offset. This way z²/2 cancels on paper.
    offset = shift + std_change * z
    offset_size = jnp.abs(shift) + jnp.abs(std_change * z)
    terms = offset * (offset / 2 + z) - log_std_ratio
    sizes = offset_size * (offset_size / 2 + jnp.abs(z)) + jnp.abs(log_std_ratio)
    return sum_accurately(jnp.stack([terms.ravel(), sizes.ravel()]))


def _invert_std(std: jax.Array) -> jax.Array:
    """1/σ, or NaN unless both σ and 1/σ are positive normal numbers."""
    inverse = divide(1, std)
    return jnp.where((std > 0) & (inverse > 0), inverse, jnp.nan)
