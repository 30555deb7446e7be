"""A first prior whose variance is chosen from the plan's grid."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.certificates.plan import PriorGrid
from rpb_jax.posteriors import Gaussian, Posterior


def compute_widest_std(grid: PriorGrid) -> float:
    """The grid's largest σ."""
    return _compute_grid_std(grid, index=1)


def compute_least_kl(
    widest: float, variables: PyTree, posterior: Gaussian, prior: Gaussian
) -> jax.Array:
    """For training: the KL from the prior whose one σ, up to `widest`, suits the posterior best.

    `variables` is not used. It is there so that this can take the place of `Parameterization.kl`.
    """
    std = jnp.minimum(jnp.sqrt(_compute_best_variance(posterior, prior.mean)), widest)
    # At the optimum, and at the limit too, the KL's slope through σ is zero.
    return posterior.pure_kl(Gaussian(prior.mean, jax.lax.stop_gradient(std)))


def choose_grid_prior(grid: PriorGrid, prior: Posterior, posterior: Posterior) -> Gaussian:
    """The grid's prior that is closest to π_1, which depends on the first chunk alone."""
    if not isinstance(posterior, Gaussian):
        raise RpbError("a prior grid needs the posterior family gaussian")
    index = _find_nearest_index(grid, float(_compute_best_variance(posterior, prior.mean)))
    return Gaussian.around(prior.mean, _compute_grid_std(grid, index))


def find_prior_index(grid: PriorGrid | None, prior: Posterior) -> int | None:
    """π_0's place j in the grid, if there is one. Refuses a π_0 that is not on it."""
    if grid is None:
        return None
    if isinstance(prior, Gaussian):
        stds = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(prior.std)])
        if 0 < stds[0] < math.inf:
            index = _find_nearest_index(grid, float(stds[0]) ** 2)
            if np.all(stds == np.float32(_compute_grid_std(grid, index))):
                return index
    raise RpbError("the standard deviation of stage 0 is not on the plan's prior grid")


def _compute_best_variance(posterior: Gaussian, prior_mean: PyTree) -> jax.Array:
    """The one variance for all weights of the prior that gives the least KL."""

    def sum_squares(mean: jax.Array, std: jax.Array, centre: jax.Array) -> jax.Array:
        return jnp.sum((mean - centre) ** 2 + std**2)

    squares = jax.tree.map(sum_squares, posterior.mean, posterior.std, prior_mean)
    weights = sum(leaf.size for leaf in jax.tree.leaves(prior_mean))
    return jnp.stack(jax.tree.leaves(squares)).sum() / weights


def _compute_grid_std(grid: PriorGrid, index: int) -> float:
    return math.sqrt(grid.variance(index))


def _find_nearest_index(grid: PriorGrid, variance: float) -> int:
    """The place j ≥ 1 in the grid whose variance is nearest to this one, on a log scale."""
    return max(1, round(grid.resolution * math.log(grid.largest / variance)))
