"""Low-rank adapters: each matrix of weights moves, and is random, in a few directions only."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.arrays import as_float
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, by_path, shaped_like
from rpb_jax.posteriors import leaves
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.posteriors.protocol import Parameterization
from rpb_jax.randomness.keys import fold_in, threefry_key


class LowRank(NamedTuple):
    """Weights `base + coordinates @ directions`, where only the coordinates are random.

    Attributes:
      base: Fixed parameters, shaped like the model's.
      directions: By path, fixed orthonormal rows of shape (rank, outputs). Vectors and narrow
        matrices have none: they move freely.
      coordinates: A Gaussian by path, over arrays whose last axis has `rank` entries. Frozen
        leaves have none.
    """

    base: PyTree
    directions: dict[str, Any]
    coordinates: Gaussian

    @classmethod
    def start(cls, key: jax.Array, mean: PyTree, std: PyTree, rank: int = 8) -> "LowRank":
        """A prior around `mean` with `rank` random directions for each matrix."""
        directions = {}
        spreads = {}
        random, _ = Gaussian(mean, std).split_frozen()
        for index, (path, spread) in enumerate(by_path(random.std).items()):
            if spread.ndim > 1 and spread.shape[-1] > rank:
                drawn = jax.random.normal(
                    fold_in(threefry_key(key), index), (spread.shape[-1], rank), np.float32
                )
                directions[path] = jnp.linalg.qr(drawn)[0].T
                # Each weight keeps its variance, on average.
                spread = spread[..., :rank] * np.float32(math.sqrt(spread.shape[-1] / rank))
            spreads[path] = spread
        return cls(mean, directions, Gaussian(jax.tree.map(jnp.zeros_like, spreads), spreads))

    @property
    def mean(self) -> PyTree:
        """The parameters at the mean of the coordinates."""
        return self._parameters(self.coordinates.mean)

    def moved_to(self, mean: PyTree) -> "LowRank":
        """See `TrainablePosterior`."""
        origin = jax.tree.map(np.zeros_like, self.coordinates.mean)
        return self._replace(base=mean, coordinates=self.coordinates.moved_to(origin))

    def parameterization(self, name: str) -> Parameterization:
        """The coordinates are trained as any Gaussian is."""
        inner = self.coordinates.parameterization(name)
        return Parameterization(
            lambda prior: inner.start(prior.coordinates),
            lambda free, prior: prior._replace(
                coordinates=inner.posterior(free, prior.coordinates)
            ),
            lambda free, posterior, prior: inner.kl(free, posterior.coordinates, prior.coordinates),
        )

    def sample(self, key: jax.Array) -> PyTree:
        """One draw of the parameters."""
        return self._parameters(self.coordinates.sample(key))

    def kl(self, prior: "LowRank") -> float:
        """That of the coordinates: the parameters are the same fixed function of them in both."""
        self._check_same_subspace(prior)
        return self.coordinates.kl(prior.coordinates)

    def sample_with_log_ratio(self, key: jax.Array, prior: "LowRank") -> tuple[PyTree, float]:
        """See `Posterior`."""
        self._check_same_subspace(prior)
        drawn, log_ratio = self.coordinates.sample_with_log_ratio(key, prior.coordinates)
        return self._parameters(drawn), log_ratio

    def pure_kl(self, prior: "LowRank") -> jax.Array:
        """See `Gaussian.pure_kl`. It is NaN if the prior has another base or other directions."""
        kl = self.coordinates.pure_kl(prior.coordinates)
        return jnp.where(self._has_subspace_of(prior), kl, jnp.nan)

    def pure_sample_with_log_ratio(
        self, key: jax.Array, prior: "LowRank"
    ) -> tuple[PyTree, jax.Array]:
        """See `Gaussian.pure_sample_with_log_ratio` and `pure_kl`."""
        drawn, log_ratio = self.coordinates.pure_sample_with_log_ratio(key, prior.coordinates)
        return self._parameters(drawn), jnp.where(self._has_subspace_of(prior), log_ratio, jnp.nan)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The arrays `base/<path>`, `directions/<path>`, `mean/<path>` and `std/<path>`."""
        fixed = {"base": by_path(self.base), "directions": self.directions}
        return by_path(fixed) | self.coordinates.to_arrays()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], like: PyTree | None = None) -> "LowRank":
        """Undoes `to_arrays`."""

        def part(name: str) -> dict[str, np.ndarray]:
            own = (path for path in arrays if path.startswith(f"{name}/"))
            return {path.partition("/")[2]: arrays[path] for path in own}

        base = part("base") if like is None else shaped_like(like, part("base"))
        return cls(base, part("directions"), Gaussian(part("mean"), part("std")))

    def _parameters(self, coordinates: Mapping[str, jax.Array]) -> PyTree:
        shifts = dict(coordinates)
        for path, directions in self.directions.items():
            shifts[path] = jnp.matmul(shifts[path], directions, precision="highest")
        weights = by_path(self.base)
        for path, shift in shifts.items():
            base = as_float(weights[path])
            weights[path] = base + jnp.asarray(shift, base.dtype)
        return shaped_like(self.base, weights)

    def _has_subspace_of(self, prior: "LowRank") -> jax.Array:
        same = jax.tree.map(
            leaves.are_equal, *((one.base, one.directions) for one in (self, prior))
        )
        return jnp.stack(jax.tree.leaves(same)).all()

    def _check_same_subspace(self, prior: "LowRank") -> None:
        own, other = (by_path((one.base, one.directions)) for one in (self, prior))
        if own.keys() != other.keys() or not all(leaves.are_equal(own[p], other[p]) for p in own):
            raise RpbError("the posterior has another base or other directions than its prior")
