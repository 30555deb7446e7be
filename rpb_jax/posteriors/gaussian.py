"""A factorized Gaussian over any PyTree of parameters, and the ways of training one."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, by_path, shaped_like
from rpb_jax.bounds._gaussian import gaussian_kl, gaussian_log_ratio
from rpb_jax.posteriors.protocol import Parameterization, Variables
from rpb_jax.posteriors.softplus import softplus
from rpb_jax.randomness import noise
from rpb_jax.randomness.keys import host_generator, threefry_key

# Far above float64's rounding in the terms and their sum, far below anything that matters.
_MARGIN = 1e-11


class Gaussian(NamedTuple):
    """Independent normal weights. `mean` and `std` are shaped like the model's parameters.

    A single network is the Gaussian whose `std` is zero.
    """

    mean: PyTree
    std: PyTree

    @classmethod
    def around(cls, mean: PyTree, std: ArrayLike) -> "Gaussian":
        """The same standard deviation for every weight. Both arguments may be traced."""
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((mean, std)))
        full: Callable = jnp.full if is_traced else np.full
        return cls(mean, jax.tree.map(lambda leaf: full(leaf.shape, std, np.float32), mean))

    @classmethod
    def start(cls, key: jax.Array, mean: PyTree, std: PyTree) -> "Gaussian":
        """See `TrainablePosterior`."""
        return cls(mean, std)

    def moved_to(self, mean: PyTree) -> "Gaussian":
        """See `TrainablePosterior`."""
        return self._replace(mean=mean)

    def parameterization(self, name: str) -> Parameterization:
        """See `TrainablePosterior`."""
        if name not in PARAMETERIZATIONS:
            raise RpbError(f"parameterization must be relative or softplus, not {name!r}")
        return PARAMETERIZATIONS[name]

    def factorized(self) -> tuple[PyTree, PyTree]:
        """The means and standard deviations, which allow sampling activations exactly."""
        return self.mean, self.std

    def sample(self, key: jax.Array) -> PyTree:
        """One draw of the parameters."""
        standard = noise.like(threefry_key(key), self.mean)
        return jax.tree.map(lambda mean, std, z: mean + std * z, *self, standard)

    def pure_kl(self, prior: "Gaussian") -> jax.Array:
        """`kl` for `jit`, `vmap` and `grad`: in the weights' own precision, and rounded up."""
        return gaussian_kl(*self, *prior)

    def pure_sample_with_log_ratio(
        self, key: jax.Array, prior: "Gaussian"
    ) -> tuple[PyTree, jax.Array]:
        """`sample(key)`, and its log-ratio of densities rounded up, for `jit`, `vmap` and `grad`.

        `sample_with_log_ratio` has finer noise, so it gives another draw for the same key.
        """
        standard = noise.like(threefry_key(key), self.mean)
        return self.sample(key), gaussian_log_ratio(standard, *self, *prior)

    def kl(self, prior: "Gaussian") -> float:
        """KL(self‖prior), summed over all weights in float64 on the host and rounded up.

        It is NaN if a parameter is NaN or a scale is negative, and never negative.

        >>> prior = Gaussian.around({"w": np.zeros(100)}, 0.5)
        >>> round(Gaussian.around({"w": np.full(100, 0.5)}, 0.5).kl(prior), 6)
        50.0
        """
        sums = [_leaf_kl(*leaves) for leaves in _leaves(self, prior).values()]
        return math.fsum(sums) * (1 + _MARGIN)

    def sample_with_log_ratio(self, key: jax.Array, prior: "Gaussian") -> tuple[PyTree, float]:
        """One draw, and its log-ratio of densities. Both come from float64 noise on the host.

        The ratio is that of the draw before it is rounded to float32: rounding is part of the
        classifier.
        """
        generator, drawn, sums, sizes = host_generator(key), {}, [], []
        for path, (mean, std, prior_mean, prior_std) in sorted(_leaves(self, prior).items()):
            z = _standard_normal(generator, mean.shape)
            with np.errstate(all="ignore"):
                drawn[path] = np.asarray(mean + std * z, np.float32)
                under_prior = (mean - prior_mean + std * z) / prior_std
                terms = np.stack([np.log(prior_std / std), -(z**2) / 2, under_prior**2 / 2])
            sums.append(float(np.sum(np.where(prior_std > 0, terms.sum(0), np.nan))))
            sizes.append(float(np.abs(terms).sum()))
        return shaped_like(self.mean, drawn), sum(sums) + _MARGIN * sum(sizes)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The arrays `mean/<path>` and `std/<path>`."""
        return by_path(self)

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, np.ndarray], like: PyTree | None = None
    ) -> "Gaussian":
        """Undoes `to_arrays`."""
        parts: dict[str, dict[str, np.ndarray]] = {"mean": {}, "std": {}}
        for name, array in arrays.items():
            part, _, path = name.partition("/")
            if part not in parts or array.dtype.kind != "f":
                raise RpbError(f"a Gaussian has no array {name} of type {array.dtype}")
            # Parameters that are one bare array have no path of their own.
            parts[part] |= {path: array} if path else by_path(array)
        return cls(*(part if like is None else shaped_like(like, part) for part in parts.values()))


def _leaves(posterior: Gaussian, prior: Gaussian) -> dict[str, list[np.ndarray]]:
    """For each path: the mean, the std, the prior's mean and the prior's std, in float64."""
    trees = [by_path(tree) for tree in (*posterior, *prior)]
    shapes = [{path: np.shape(leaf) for path, leaf in tree.items()} for tree in trees]
    if len(trees) != 4 or any(shape != shapes[0] for shape in shapes):
        raise RpbError("the posterior and the prior are not over the same parameters")
    return {path: [np.asarray(tree[path], np.float64) for tree in trees] for path in trees[0]}


def _standard_normal(generator: np.random.PCG64, shape: tuple[int, ...]) -> np.ndarray:
    """Box and Muller's method on the raw stream, which NumPy keeps the same in every version."""
    radius, angle = ((generator.random_raw((2, *shape)) >> 12) + 0.5) * 2.0**-52
    return np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)


def _leaf_kl(
    mean: np.ndarray, std: np.ndarray, prior_mean: np.ndarray, prior_std: np.ndarray
) -> float:
    with np.errstate(all="ignore"):
        change = (std - prior_std) / prior_std
        # change - ln(1 + change) cancels near 0; its series does not.
        series = change**2 * np.polyval([1 / power for power in range(8, 1, -1)], -change)
        spread = np.where(np.abs(change) < 0.01, series, change - np.log(std / prior_std))
        terms = spread + (change**2 + ((mean - prior_mean) / prior_std) ** 2) / 2
        return float(np.sum(np.where(prior_std > 0, terms, np.nan)))


def _relative_start(prior: Gaussian) -> Variables:
    return jax.tree.map(jnp.zeros_like, prior._asdict())


def _relative_posterior(variables: Variables, prior: Gaussian) -> Gaussian:
    return prior._replace(
        mean=jax.tree.map(lambda shift, mean, std: mean + std * shift, variables["mean"], *prior),
        std=jax.tree.map(lambda log, std: std * jnp.exp(log), variables["std"], prior.std),
    )


def _relative_kl(variables: Variables, posterior: Gaussian, prior: Gaussian) -> jax.Array:
    """In the prior's own units it is standard normal, so none of its arrays need be read."""
    return gaussian_kl(variables["mean"], jax.tree.map(jnp.exp, variables["std"]), 0.0, 1.0)


def _softplus_start(prior: Gaussian) -> Variables:
    # ln(e^σ − 1), without overflow or cancellation.
    rho = jax.tree.map(lambda std: std + jnp.log(-jnp.expm1(-std)), prior.std)
    return {"mean": prior.mean, "std": rho}


def _softplus_posterior(variables: Variables, prior: Gaussian) -> Gaussian:
    std = jax.tree.map(softplus, variables["std"])
    return prior._replace(mean=variables["mean"], std=std)


def _softplus_kl(variables: Variables, posterior: Gaussian, prior: Gaussian) -> jax.Array:
    return posterior.pure_kl(prior)


PARAMETERIZATIONS = {
    # The mean's shift in units of the prior's σ, and the logarithm of the ratio of the two σ.
    "relative": Parameterization(_relative_start, _relative_posterior, _relative_kl),
    # The paper's: the mean itself, and ρ with σ = ln(1 + e^ρ).
    "softplus": Parameterization(_softplus_start, _softplus_posterior, _softplus_kl),
}
