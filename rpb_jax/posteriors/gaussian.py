"""A factorized Gaussian over any PyTree of parameters, and the ways of training one."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.arrays import Array, as_float, float_type
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, by_path, merge, path_name, shaped_like
from rpb_jax.bounds._gaussian import gaussian_kl, gaussian_log_ratio
from rpb_jax.posteriors import leaves
from rpb_jax.posteriors.protocol import Parameterization, Variables
from rpb_jax.posteriors.softplus import softplus
from rpb_jax.randomness import noise
from rpb_jax.randomness.keys import host_generator, threefry_key

# Far above float64's rounding in the terms and their sum, far below anything that matters.
_MARGIN = 1e-11


class Gaussian(NamedTuple):
    """Independent normal weights. `mean` and `std` are shaped like the model's parameters.

    A weight whose σ is 0 stays as it is, and costs no KL; a single network is the Gaussian whose
    every σ is 0. A frozen leaf, whose σ is the scalar `False`, is left out of all the work too.
    """

    mean: PyTree
    std: PyTree

    @classmethod
    def around(cls, mean: PyTree, std: PyTree) -> "Gaussian":
        """A Gaussian with these means and standard deviations. Both may be traced.

        Args:
          mean: The model's parameters, a PyTree of arrays. Leaves that are no floats are frozen.
            Random leaves of 16 bits become float32.
          std: σ: one number, or a PyTree with one for each leaf or for each part of `mean`. A part
            whose σ is 0 is frozen. For a single leaf, σ may be an array that broadcasts to it.

        >>> mean = {"body": {"w": np.ones((3, 3))}, "head": np.ones(3)}
        >>> print(Gaussian.around(mean, {"body": 0, "head": 0.5}).std["head"])
        [0.5 0.5 0.5]
        """
        return cls(*leaves.read_leaves(mean, std))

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

    def split_frozen(self) -> tuple["Gaussian", PyTree]:
        """The Gaussian over the random leaves, and the frozen leaves. Each has None elsewhere."""
        stds = jax.tree.broadcast(self.std, self.mean)
        is_frozen = jax.tree.map(leaves.is_frozen, self.mean, stds)

        def select(tree: PyTree, frozen: bool) -> PyTree:
            return jax.tree.map(lambda leaf, own: leaf if own == frozen else None, tree, is_frozen)

        random = self._replace(mean=select(self.mean, False), std=select(stds, False))
        for path, weights in jax.tree.leaves_with_path(random.mean):
            leaves.check_random_leaf(path_name(path), weights)
        return random, select(self.mean, True)

    def sample(self, key: jax.Array) -> PyTree:
        """One draw of the parameters."""
        random, frozen = self.split_frozen()
        standard = noise.like(threefry_key(key), random.mean)
        return merge(jax.tree.map(shift_weights, *random, standard), frozen)

    def pure_kl(self, prior: "Gaussian") -> jax.Array:
        """`kl` for `jit`, `vmap` and `grad`: in the weights' own precision, and rounded up."""
        kl = gaussian_kl(*_moments(self, prior))
        return jnp.where(_have_same_frozen(self, prior), kl, jnp.nan)

    def pure_sample_with_log_ratio(
        self, key: jax.Array, prior: "Gaussian"
    ) -> tuple[PyTree, jax.Array]:
        """`sample(key)`, and its log-ratio of densities rounded up, for `jit`, `vmap` and `grad`.

        `sample_with_log_ratio` has finer noise, so it gives another draw for the same key.
        """
        key = threefry_key(key)
        moments = _moments(self, prior)
        log_ratio = gaussian_log_ratio(noise.like(key, moments[0]), *moments)
        return self.sample(key), jnp.where(_have_same_frozen(self, prior), log_ratio, jnp.nan)

    def kl(self, prior: "Gaussian") -> float:
        """KL(self‖prior), summed over all weights in float64 on the host and rounded up.

        It is never negative. It is NaN if a parameter is NaN, a scale is negative, or a weight has
        moved that the prior holds fixed.

        >>> prior = Gaussian.around({"w": np.zeros(100)}, 0.5)
        >>> round(Gaussian.around({"w": np.full(100, 0.5)}, 0.5).kl(prior), 6)
        50.0
        """
        sums = [_leaf_kl(*moments) for moments in _host_moments(self, prior).values()]
        return math.fsum(sums) * (1 + _MARGIN) if _have_same_frozen(self, prior) else math.nan

    def sample_with_log_ratio(self, key: jax.Array, prior: "Gaussian") -> tuple[PyTree, float]:
        """One draw, and its log-ratio of densities. Both come from float64 noise on the host.

        The ratio is that of the draw before it is rounded to float32: rounding is part of the
        classifier.
        """
        generator = host_generator(key)
        drawn = {}
        total = 0.0 if _have_same_frozen(self, prior) else math.nan
        size = 0.0
        for path, (mean, std, prior_mean, prior_std) in sorted(_host_moments(self, prior).items()):
            z = _standard_normal(generator, mean.shape)
            with np.errstate(all="ignore"):
                drawn[path] = np.asarray(mean + std * z, np.float32)
                under_prior = (mean - prior_mean + std * z) / prior_std
                terms = np.stack([np.log(prior_std / std), -(z**2) / 2, under_prior**2 / 2])
            terms = np.where(prior_std > 0, terms, np.nan)
            terms = np.where(_is_fixed(mean, std, prior_mean, prior_std), 0, terms)
            total += float(terms.sum(0).sum())
            size += float(np.abs(terms).sum())
        random, frozen = self.split_frozen()
        return merge(shaped_like(random.mean, drawn), frozen), total + _MARGIN * size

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


def shift_weights(mean: Array, std: Array, standard: Array) -> jax.Array:
    """`mean + std * standard`, in the precision of the mean and at least in float32."""
    dtype = float_type(mean)
    return jnp.asarray(mean, dtype) + jnp.asarray(std, dtype) * jnp.asarray(standard, dtype)


def _is_fixed(mean: Array, std: Array, prior_mean: Array, prior_std: Array) -> Array:
    """Where both distributions have all their mass on one value, so that there is no KL to pay."""
    return (std == 0) & (prior_std == 0) & (mean == prior_mean)


def _random_parts(posterior: Gaussian, prior: Gaussian) -> tuple[Gaussian, Gaussian]:
    """Both without their frozen leaves. The caller must also ask `_have_same_frozen`."""
    if not isinstance(prior, Gaussian):
        raise RpbError(f"a Gaussian's prior must be a Gaussian, not a {type(prior).__name__}")
    if _shapes(posterior.mean) != _shapes(prior.mean):
        raise RpbError("the posterior and the prior are not over the same parameters")
    own, _ = posterior.split_frozen()
    other, _ = prior.split_frozen()
    # If they freeze different leaves, the divergence is NaN whatever is compared here.
    return own, other if _shapes(own.mean) == _shapes(other.mean) else own


def _shapes(tree: PyTree) -> dict[str, tuple[int, ...]]:
    return {path: np.shape(leaf) for path, leaf in by_path(tree).items()}


def _have_same_frozen(posterior: Gaussian, prior: Gaussian) -> jax.Array | bool:
    own = by_path(posterior.split_frozen()[1])
    other = by_path(prior.split_frozen()[1])
    if own.keys() != other.keys():
        return False
    are_equal = [leaves.are_equal(own[path], other[path]) for path in own]
    return jnp.stack(are_equal).all() if are_equal else True


def _moments(posterior: Gaussian, prior: Gaussian) -> tuple[PyTree, ...]:
    """The four trees of a divergence, in which a fixed weight has the harmless σ = 1."""
    own, other = _random_parts(posterior, prior)

    def is_fixed(mean: Array, std: Array, prior_mean: Array, prior_std: Array) -> Array:
        dtype = np.promote_types(float_type(mean), float_type(prior_mean))
        return _is_fixed(jnp.asarray(mean, dtype), std, jnp.asarray(prior_mean, dtype), prior_std)

    fixed = jax.tree.map(is_fixed, *own, *other)

    def replace_zeros(stds: PyTree) -> PyTree:
        return jax.tree.map(lambda where, std: jnp.where(where, 1, std), fixed, stds)

    return own.mean, replace_zeros(own.std), other.mean, replace_zeros(other.std)


def _host_moments(posterior: Gaussian, prior: Gaussian) -> dict[str, list[np.ndarray]]:
    """For each random leaf: the mean, the std, the prior's mean and the prior's std, in float64."""
    own, other = _random_parts(posterior, prior)
    if not _shapes(own.mean) == _shapes(own.std) == _shapes(other.std):
        raise RpbError("the means and the deviations are not over the same parameters")
    trees = [by_path(tree) for tree in (*own, *other)]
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
    terms = np.where(prior_std > 0, terms, np.nan)
    return float(np.sum(np.where(_is_fixed(mean, std, prior_mean, prior_std), 0, terms)))


def _with_random_leaves(prior: Gaussian, mean: PyTree, std: PyTree) -> Gaussian:
    """The prior with these values for its random leaves."""

    def fill(old: PyTree, new: PyTree) -> PyTree:
        return jax.tree.map(lambda kept, own: kept if own is None else own, old, new)

    return prior._replace(mean=fill(prior.mean, mean), std=fill(prior.std, std))


def _relative_start(prior: Gaussian) -> Variables:
    random, _ = prior.split_frozen()
    return jax.tree.map(lambda leaf: jnp.zeros_like(as_float(leaf)), random._asdict())


def _relative_posterior(variables: Variables, prior: Gaussian) -> Gaussian:
    random, _ = prior.split_frozen()
    mean = jax.tree.map(shift_weights, *random, variables["mean"])
    std = jax.tree.map(lambda std, log: as_float(std) * jnp.exp(log), random.std, variables["std"])
    return _with_random_leaves(prior, mean, std)


def _relative_kl(variables: Variables, posterior: Gaussian, prior: Gaussian) -> jax.Array:
    """In the prior's own units it is standard normal, so none of its arrays need be read."""
    return gaussian_kl(variables["mean"], jax.tree.map(jnp.exp, variables["std"]), 0.0, 1.0)


def _softplus_start(prior: Gaussian) -> Variables:
    def invert(std: jax.Array) -> jax.Array:
        positive = jnp.where(std == 0, 1, std)
        # ln(e^σ − 1), without overflow or cancellation.
        return positive + jnp.log(-jnp.expm1(-positive))

    random = jax.tree.map(as_float, prior.split_frozen()[0])
    return {"mean": random.mean, "std": jax.tree.map(invert, random.std)}


def _softplus_posterior(variables: Variables, prior: Gaussian) -> Gaussian:
    def move_mean(prior_mean: jax.Array, prior_std: jax.Array, mean: jax.Array) -> jax.Array:
        return jnp.where(prior_std == 0, prior_mean, mean)

    def move_std(prior_std: jax.Array, rho: jax.Array) -> jax.Array:
        return jnp.where(prior_std == 0, 0, softplus(rho))

    random = jax.tree.map(as_float, prior.split_frozen()[0])
    mean = jax.tree.map(move_mean, *random, variables["mean"])
    std = jax.tree.map(move_std, random.std, variables["std"])
    return _with_random_leaves(prior, mean, std)


def _softplus_kl(variables: Variables, posterior: Gaussian, prior: Gaussian) -> jax.Array:
    return gaussian_kl(*_moments(posterior, prior))


PARAMETERIZATIONS = {
    # The mean's shift in units of the prior's σ, and the logarithm of the ratio of the two σ.
    "relative": Parameterization(_relative_start, _relative_posterior, _relative_kl),
    # The paper's: the mean itself, and ρ with σ = ln(1 + e^ρ).
    "softplus": Parameterization(_softplus_start, _softplus_posterior, _softplus_kl),
}
