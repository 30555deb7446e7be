"""A first prior whose variance is chosen from the plan's grid."""

import math

import jax
import numpy as np

from rpb_jax.certificates.plan import PriorGrid
from rpb_jax.errors import RpbError
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.posteriors.parameterizations import best_prior_variance


def best_prior(grid: PriorGrid, prior: Posterior, posterior: Posterior) -> Gaussian:
    """The grid's prior that is closest to π_1, which depends on the first chunk alone."""
    if not isinstance(posterior, Gaussian):
        raise RpbError("a prior grid needs the posterior family gaussian")
    index = _nearest_index(grid, float(best_prior_variance(posterior, prior.mean)))
    return Gaussian.around(prior.mean, _std(grid, index))


def prior_index(grid: PriorGrid | None, prior: Posterior) -> int | None:
    """π_0's place j in the grid, if there is one. Refuses a π_0 that is not on it."""
    if grid is None:
        return None
    if isinstance(prior, Gaussian):
        stds = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(prior.std)])
        if 0 < stds[0] < math.inf:
            index = _nearest_index(grid, float(stds[0]) ** 2)
            if np.all(stds == np.float32(_std(grid, index))):
                return index
    raise RpbError("the standard deviation of stage 0 is not on the plan's prior grid")


def _std(grid: PriorGrid, index: int) -> float:
    return math.sqrt(grid.variance(index))


def _nearest_index(grid: PriorGrid, variance: float) -> int:
    return max(1, round(grid.resolution * math.log(grid.largest / variance)))
