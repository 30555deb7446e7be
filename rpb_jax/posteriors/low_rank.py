"""Low-rank adapters: each matrix of weights moves, and is random, in a few directions only."""

import math
from collections.abc import Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.arrays import Array, as_float
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, flatten_by_path, unflatten_like
from rpb_jax.posteriors import leaves
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.posteriors.protocol import Parameterization, Variables
from rpb_jax.randomness.keys import convert_to_threefry_key, fold_in_eagerly


class LowRank(NamedTuple):
    """Weights `base + coordinates @ directions`, where only the coordinates are random.

    A recipe asks for it with `posterior="low_rank"`. A posterior must keep the base and the
    directions of its prior, so this family does not go with `warm_start` or `ignore_kl`.

    Attributes:
      base: Fixed parameters, shaped like the model's.
      directions: By path, fixed orthonormal rows of shape (rank, outputs). Vectors and narrow
        matrices have none: they move freely.
      coordinates: A Gaussian by path, over arrays whose last axis has `rank` entries. Frozen
        leaves have none.
    """

    base: PyTree
    directions: Mapping[str, Array]
    coordinates: Gaussian

    @classmethod
    def start(cls, key: jax.Array, mean: PyTree, std: PyTree, rank: int = 8) -> "LowRank":
        """A first prior around `mean`, with random directions for each matrix.

        Args:
          key: Draws the directions.
          mean: The model's starting parameters, which become the base.
          std: σ₀ for each weight, shaped like `mean`. On average each weight keeps this spread.
          rank: The number of directions. A matrix with no more outputs than this moves freely.
        """
        directions = {}
        stds = {}
        random, _ = Gaussian(mean, std).split_frozen()
        for index, (path, leaf_std) in enumerate(flatten_by_path(random.std).items()):
            is_wide_matrix = leaf_std.ndim > 1 and leaf_std.shape[-1] > rank
            if not is_wide_matrix:
                stds[path] = leaf_std
                continue
            outputs = leaf_std.shape[-1]
            leaf_key = fold_in_eagerly(convert_to_threefry_key(key), index)
            drawn = jax.random.normal(leaf_key, (outputs, rank), np.float32)
            orthonormal_columns, _ = jnp.linalg.qr(drawn)
            directions[path] = orthonormal_columns.T
            # Each weight keeps its variance, on average.
            stds[path] = leaf_std[..., :rank] * np.float32(math.sqrt(outputs / rank))
        origin = jax.tree.map(jnp.zeros_like, stds)
        return cls(mean, directions, Gaussian(origin, stds))

    @property
    def mean(self) -> PyTree:
        """The parameters at the mean of the coordinates."""
        return self._compute_parameters(self.coordinates.mean)

    def moved_to(self, mean: PyTree) -> "LowRank":
        """The same spread around these parameters, which become the base."""
        origin = jax.tree.map(np.zeros_like, self.coordinates.mean)
        return self._replace(base=mean, coordinates=self.coordinates.moved_to(origin))

    def parameterization(self, name: str) -> Parameterization:
        """The variables to train: those that `Gaussian.parameterization` gives the coordinates."""
        of_coordinates = self.coordinates.parameterization(name)

        def start_variables(prior: LowRank) -> Variables:
            return of_coordinates.start(prior.coordinates)

        def build_posterior(variables: Variables, prior: LowRank) -> LowRank:
            coordinates = of_coordinates.posterior(variables, prior.coordinates)
            return prior._replace(coordinates=cast(Gaussian, coordinates))

        def compute_kl(variables: Variables, posterior: LowRank, prior: LowRank) -> jax.Array:
            return of_coordinates.kl(variables, posterior.coordinates, prior.coordinates)

        return Parameterization(start_variables, build_posterior, compute_kl)

    def sample(self, key: jax.Array) -> PyTree:
        """One draw of the parameters."""
        return self._compute_parameters(self.coordinates.sample(key))

    def kl(self, prior: "LowRank") -> float:
        """KL(self‖prior) in float64, rounded up.

        It is the KL of the coordinates, since in both the parameters are the same fixed function of
        them. A prior with another base or other directions raises `RpbError`.
        """
        self._check_same_subspace(prior)
        return self.coordinates.kl(prior.coordinates)

    def sample_with_log_ratio(self, key: jax.Array, prior: "LowRank") -> tuple[PyTree, float]:
        """One draw of the parameters, and its coordinates' log-ratio. The prior is as for `kl`."""
        self._check_same_subspace(prior)
        drawn, log_ratio = self.coordinates.sample_with_log_ratio(key, prior.coordinates)
        return self._compute_parameters(drawn), log_ratio

    def pure_kl(self, prior: "LowRank") -> jax.Array:
        """`kl` for `jit`, `vmap` and `grad`. Another base or other directions give NaN."""
        kl = self.coordinates.pure_kl(prior.coordinates)
        return jnp.where(self._has_subspace_of(prior), kl, jnp.nan)

    def pure_sample_with_log_ratio(
        self, key: jax.Array, prior: "LowRank"
    ) -> tuple[PyTree, jax.Array]:
        """`sample(key)` and its log-ratio, for `jit`, `vmap` and `grad`.

        The log-ratio is NaN if the prior has another base or other directions.
        """
        drawn, log_ratio = self.coordinates.pure_sample_with_log_ratio(key, prior.coordinates)
        params = self._compute_parameters(drawn)
        return params, jnp.where(self._has_subspace_of(prior), log_ratio, jnp.nan)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The arrays `base/<path>`, `directions/<path>`, `mean/<path>` and `std/<path>`."""
        fixed = {"base": flatten_by_path(self.base), "directions": self.directions}
        return flatten_by_path(fixed) | self.coordinates.to_arrays()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], like: PyTree | None = None) -> "LowRank":
        """The distribution that `to_arrays` gave these arrays for.

        The base takes the structure of `like`, the model's parameters. Without them it is a flat
        dict by path.
        """

        def select(prefix: str) -> dict[str, np.ndarray]:
            names = [name for name in arrays if name.startswith(prefix)]
            return {name.removeprefix(prefix): arrays[name] for name in names}

        base = select("base/")
        if like is not None:
            base = unflatten_like(like, base)
        return cls(base, select("directions/"), Gaussian(select("mean/"), select("std/")))

    def _compute_parameters(self, coordinates: Mapping[str, jax.Array]) -> PyTree:
        """The model's parameters at these coordinates, which are given by path."""
        shifts = dict(coordinates)
        for path, directions in self.directions.items():
            shifts[path] = jnp.matmul(shifts[path], directions, precision="highest")
        weights = flatten_by_path(self.base)
        for path, shift in shifts.items():
            base = as_float(weights[path])
            weights[path] = base + jnp.asarray(shift, base.dtype)
        return unflatten_like(self.base, weights)

    def _has_subspace_of(self, prior: "LowRank") -> jax.Array:
        """Whether the prior, which has the same structure, has the same base and directions."""
        own = (self.base, self.directions)
        other = (prior.base, prior.directions)
        are_equal = jax.tree.map(leaves.are_equal, own, other)
        return jnp.stack(jax.tree.leaves(are_equal)).all()

    def _check_same_subspace(self, prior: "LowRank") -> None:
        """Refuses a prior with another base or other directions, to which the KL is infinite."""
        own = flatten_by_path((self.base, self.directions))
        other = flatten_by_path((prior.base, prior.directions))
        are_same = own.keys() == other.keys() and all(
            leaves.are_equal(own[path], other[path]) for path in own
        )
        if not are_same:
            raise RpbError("the posterior has another base or other directions than its prior")
