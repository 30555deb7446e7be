"""A factorized Gaussian over any PyTree of parameters, and the ways of training one."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.arrays import Array, as_float, choose_float_type
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import (
    PyTree,
    flatten_by_path,
    format_leaf_path,
    merge_trees,
    unflatten_like,
)
from rpb_jax.bounds._gaussian import compute_gaussian_log_ratio, gaussian_kl
from rpb_jax.posteriors import leaves
from rpb_jax.posteriors.host_divergences import (
    HostMoments,
    draw_with_log_ratio,
    is_fixed_in_both,
    sum_kl_on_host,
)
from rpb_jax.posteriors.protocol import Parameterization, Variables
from rpb_jax.posteriors.softplus import softplus
from rpb_jax.randomness import noise
from rpb_jax.randomness.keys import convert_to_threefry_key, make_host_generator


class Gaussian(NamedTuple):
    """Independent normal weights: the family of the paper's priors and posteriors.

    Make one with `around`. A weight whose σ is 0 stays as it is, and costs no KL; a single network
    is the Gaussian whose every σ is 0. A frozen leaf is left out of all the work too.

    Attributes:
      mean: The means, shaped like the model's parameters.
      std: The standard deviations σ, likewise. A frozen leaf has the scalar `False`.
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

        Raises:
          RpbError: If a leaf is no array, a random leaf is complex, or `std` does not fit `mean`.

        >>> mean = {"body": {"w": np.ones((3, 3))}, "head": np.ones(3)}
        >>> print(Gaussian.around(mean, {"body": 0, "head": 0.5}).std["head"])
        [0.5 0.5 0.5]
        """
        return cls(*leaves.read_leaves(mean, std))

    @classmethod
    def start(cls, key: jax.Array, mean: PyTree, std: PyTree) -> "Gaussian":
        """The first prior of a run. `std` has a σ₀ for each weight, and the key is not used."""
        return cls(mean, std)

    def moved_to(self, mean: PyTree) -> "Gaussian":
        """The Gaussian with these means and the same standard deviations."""
        return self._replace(mean=mean)

    def parameterization(self, name: str) -> Parameterization:
        """The variables by which gradient descent moves a Gaussian away from its prior.

        Args:
          name: "relative" trains the shift of the mean in units of the prior's σ, and the logarithm
            of the ratio of the two σ. "softplus" is the paper's: it trains the mean itself, and ρ
            with σ = ln(1 + e^ρ). Either way the variables are a dict of "mean" and "std".
        """
        if name not in _GAUSSIAN_PARAMETERIZATIONS:
            raise RpbError(f"parameterization must be relative or softplus, not {name!r}")
        return _GAUSSIAN_PARAMETERIZATIONS[name]

    def factorized(self) -> tuple[PyTree, PyTree]:
        """The means and standard deviations, which allow sampling activations exactly."""
        return self.mean, self.std

    def split_frozen(self) -> tuple["Gaussian", PyTree]:
        """The Gaussian over the random leaves, and the frozen leaves. Each has None elsewhere."""
        stds = jax.tree.broadcast(self.std, self.mean)
        are_frozen = jax.tree.map(leaves.is_frozen, self.mean, stds)

        def keep_if_random(leaf: Array, is_frozen: bool) -> Array | None:
            return None if is_frozen else leaf

        def keep_if_frozen(leaf: Array, is_frozen: bool) -> Array | None:
            return leaf if is_frozen else None

        random = self._replace(
            mean=jax.tree.map(keep_if_random, self.mean, are_frozen),
            std=jax.tree.map(keep_if_random, stds, are_frozen),
        )
        for path, weights in jax.tree.leaves_with_path(random.mean):
            leaves.check_random_leaf(format_leaf_path(path), weights)
        return random, jax.tree.map(keep_if_frozen, self.mean, are_frozen)

    def sample(self, key: jax.Array) -> PyTree:
        """One draw of the parameters, shaped like `mean`. It works under `jit` and `grad`."""
        random, frozen = self.split_frozen()
        standard = noise.draw_normal_like(convert_to_threefry_key(key), random.mean)
        drawn = jax.tree.map(shift_weights, random.mean, random.std, standard)
        return merge_trees(drawn, frozen)

    def pure_kl(self, prior: "Gaussian") -> jax.Array:
        """`kl` for `jit`, `vmap` and `grad`: in the weights' own precision, and rounded up."""
        kl = gaussian_kl(*_gather_moment_trees(self, prior))
        return jnp.where(_have_same_frozen_leaves(self, prior), kl, jnp.nan)

    def pure_sample_with_log_ratio(
        self, key: jax.Array, prior: "Gaussian"
    ) -> tuple[PyTree, jax.Array]:
        """`sample(key)`, and its log-ratio of densities rounded up, for `jit`, `vmap` and `grad`.

        `sample_with_log_ratio` has finer noise, so it gives another draw for the same key.
        """
        key = convert_to_threefry_key(key)
        moments = _gather_moment_trees(self, prior)
        # The same noise as `sample` draws from this key.
        standard = noise.draw_normal_like(key, moments.mean)
        log_ratio = compute_gaussian_log_ratio(standard, *moments)
        drawn = self.sample(key)
        return drawn, jnp.where(_have_same_frozen_leaves(self, prior), log_ratio, jnp.nan)

    def kl(self, prior: "Gaussian") -> float:
        """KL(self‖prior), summed over all weights in float64 on the host and rounded up.

        This is the KL of the paper's Theorem 5, as a certificate needs it. It is never negative.
        It is NaN if a parameter is NaN, a σ is negative, or a weight has moved that the prior holds
        fixed. Under `jit`, use `pure_kl`.

        Raises:
          RpbError: If the prior is no Gaussian over the same parameters.

        >>> prior = Gaussian.around({"w": np.zeros(100)}, 0.5)
        >>> round(Gaussian.around({"w": np.full(100, 0.5)}, 0.5).kl(prior), 6)
        50.0
        """
        moments = _gather_host_moments(self, prior)
        if not _have_same_frozen_leaves(self, prior):
            return math.nan
        return sum_kl_on_host(moments)

    def sample_with_log_ratio(self, key: jax.Array, prior: "Gaussian") -> tuple[PyTree, float]:
        """One draw, and ln(d self/d prior) at it, rounded up: what certifying that network costs.

        Both come from float64 noise on the host. The log-ratio's mean is the KL, but it may be
        negative. It is NaN if the prior has other frozen weights. It is taken at the float64 draw:
        the cast to float32 counts as part of the classifier.

        Draw once: a second draw that is kept because it is better voids the bound.
        """
        generator = make_host_generator(key)
        have_same_frozen = _have_same_frozen_leaves(self, prior)
        drawn, log_ratio = draw_with_log_ratio(generator, _gather_host_moments(self, prior))
        random, frozen = self.split_frozen()
        params = merge_trees(unflatten_like(random.mean, drawn), frozen)
        return params, log_ratio if have_same_frozen else math.nan

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The arrays `mean/<path>` and `std/<path>`, for storing."""
        return flatten_by_path(self)

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, np.ndarray], like: PyTree | None = None
    ) -> "Gaussian":
        """The Gaussian that `to_arrays` gave these arrays for.

        Args:
          arrays: `mean/<path>` and `std/<path>`, all of floats.
          like: The model's parameters, whose structure the result takes. Without them, the means
            and the deviations are flat dicts by path.
        """
        fields: dict[str, dict[str, np.ndarray]] = {"mean": {}, "std": {}}
        for name, array in arrays.items():
            field, _, path = name.partition("/")
            if field not in fields or array.dtype.kind != "f":
                raise RpbError(f"a Gaussian has no array {name} of type {array.dtype}")
            # Parameters that are one bare array are stored without a path.
            fields[field][path or format_leaf_path(path=())] = array
        if like is None:
            return cls(fields["mean"], fields["std"])
        return cls(unflatten_like(like, fields["mean"]), unflatten_like(like, fields["std"]))


class _MomentTrees(NamedTuple):
    """The arguments of `gaussian_kl`: four trees over the random leaves."""

    mean: PyTree
    std: PyTree
    prior_mean: PyTree
    prior_std: PyTree


def shift_weights(mean: Array, std: Array, standard: Array) -> jax.Array:
    """`mean + std * standard`, in the precision of the mean and at least in float32."""
    dtype = choose_float_type(mean)
    return jnp.asarray(mean, dtype) + jnp.asarray(std, dtype) * jnp.asarray(standard, dtype)


def _drop_frozen_leaves(posterior: Gaussian, prior: Gaussian) -> tuple[Gaussian, Gaussian]:
    """Posterior and prior without their frozen leaves, once both are known to fit one model.

    A divergence between the results is only valid if `_have_same_frozen_leaves` holds too.
    """
    if not isinstance(prior, Gaussian):
        raise RpbError(f"a Gaussian's prior must be a Gaussian, not a {type(prior).__name__}")
    if _list_leaf_shapes(posterior.mean) != _list_leaf_shapes(prior.mean):
        raise RpbError("the posterior and the prior are not over the same parameters")
    random_posterior, _ = posterior.split_frozen()
    random_prior, _ = prior.split_frozen()
    if _list_leaf_shapes(random_posterior.mean) != _list_leaf_shapes(random_prior.mean):
        # They freeze different leaves, so the caller's result is NaN whatever is compared here.
        return random_posterior, random_posterior
    return random_posterior, random_prior


def _list_leaf_shapes(tree: PyTree) -> dict[str, tuple[int, ...]]:
    return {path: np.shape(leaf) for path, leaf in flatten_by_path(tree).items()}


def _have_same_frozen_leaves(posterior: Gaussian, prior: Gaussian) -> jax.Array | bool:
    """Whether both freeze the same leaves, at the same values. Otherwise they have no finite KL."""
    _, frozen_in_posterior = posterior.split_frozen()
    _, frozen_in_prior = prior.split_frozen()
    own = flatten_by_path(frozen_in_posterior)
    other = flatten_by_path(frozen_in_prior)
    if own.keys() != other.keys():
        return False
    if not own:
        return True
    return jnp.stack([leaves.are_equal(own[path], other[path]) for path in own]).all()


def _gather_moment_trees(posterior: Gaussian, prior: Gaussian) -> _MomentTrees:
    """The means and deviations of the random leaves, for a divergence under `jit`.

    A weight that both fix at one value gets σ = 1 in both. That costs nothing, while 0 gives NaN.
    """
    posterior, prior = _drop_frozen_leaves(posterior, prior)

    def is_fixed(mean: Array, std: Array, prior_mean: Array, prior_std: Array) -> Array:
        dtype = np.promote_types(choose_float_type(mean), choose_float_type(prior_mean))
        mean = jnp.asarray(mean, dtype)
        prior_mean = jnp.asarray(prior_mean, dtype)
        return is_fixed_in_both(mean, std, prior_mean, prior_std)

    def set_one_if_fixed(is_fixed: Array, std: Array) -> jax.Array:
        return jnp.where(is_fixed, 1, std)

    are_fixed = jax.tree.map(is_fixed, posterior.mean, posterior.std, prior.mean, prior.std)
    return _MomentTrees(
        mean=posterior.mean,
        std=jax.tree.map(set_one_if_fixed, are_fixed, posterior.std),
        prior_mean=prior.mean,
        prior_std=jax.tree.map(set_one_if_fixed, are_fixed, prior.std),
    )


def _gather_host_moments(posterior: Gaussian, prior: Gaussian) -> dict[str, HostMoments]:
    """The means and deviations of each random leaf, by path, in float64 on the host."""
    posterior, prior = _drop_frozen_leaves(posterior, prior)
    shapes = _list_leaf_shapes(posterior.mean)
    if _list_leaf_shapes(posterior.std) != shapes or _list_leaf_shapes(prior.std) != shapes:
        raise RpbError("the means and the deviations are not over the same parameters")
    trees = [
        flatten_by_path(tree) for tree in (posterior.mean, posterior.std, prior.mean, prior.std)
    ]
    moments = {}
    for path in shapes:
        arrays = [np.asarray(tree[path], np.float64) for tree in trees]
        moments[path] = HostMoments(*arrays)
    return moments


def _replace_random_leaves(prior: Gaussian, mean: PyTree, std: PyTree) -> Gaussian:
    """The prior with new values for its random leaves. `mean` and `std` have None elsewhere."""

    def choose(old: Array, new: Array | None) -> Array:
        return old if new is None else new

    return prior._replace(
        mean=jax.tree.map(choose, prior.mean, mean), std=jax.tree.map(choose, prior.std, std)
    )


def _start_relative_variables(prior: Gaussian) -> Variables:
    """The relative variables that stand for the prior itself: zeros for each random leaf."""
    random, _ = prior.split_frozen()
    variables = {"mean": random.mean, "std": random.std}
    return jax.tree.map(lambda leaf: jnp.zeros_like(as_float(leaf)), variables)


def _build_relative_posterior(variables: Variables, prior: Gaussian) -> Gaussian:
    """The Gaussian with μ = μ₀ + σ₀·variables["mean"] and σ = σ₀·exp(variables["std"])."""

    def scale_std(prior_std: Array, log_ratio: jax.Array) -> jax.Array:
        return as_float(prior_std) * jnp.exp(log_ratio)

    random, _ = prior.split_frozen()
    mean = jax.tree.map(shift_weights, random.mean, random.std, variables["mean"])
    std = jax.tree.map(scale_std, random.std, variables["std"])
    return _replace_random_leaves(prior, mean, std)


def _compute_relative_kl(variables: Variables, posterior: Gaussian, prior: Gaussian) -> jax.Array:
    """The KL from the relative variables alone: in their units the prior is standard normal.

    It only steers training. `gaussian_kl` proves its rounding, and for that would be a quarter of
    all that is traced and compiled for a small network's step.
    """

    def sum_leaf_kl(shift: jax.Array, log_ratio: jax.Array) -> jax.Array:
        return jnp.sum(shift**2 + jnp.expm1(2 * log_ratio) - 2 * log_ratio) / 2

    with jax.numpy_dtype_promotion("standard"):  # The leaves may differ in their precision.
        by_leaf = jax.tree.map(sum_leaf_kl, variables["mean"], variables["std"])
        return sum(jax.tree.leaves(by_leaf), jnp.zeros((), jnp.float32))


def _read_random_leaves_as_floats(prior: Gaussian) -> Gaussian:
    """The prior without its frozen leaves, in at least float32."""
    random, _ = prior.split_frozen()
    return jax.tree.map(as_float, random)


def _start_softplus_variables(prior: Gaussian) -> Variables:
    """The softplus variables that stand for the prior itself: its means, and the ρ of its σ."""

    def invert_softplus(std: jax.Array) -> jax.Array:
        # A weight with σ = 0 is not trained, and needs only some finite ρ.
        positive = jnp.where(std == 0, 1, std)
        # ln(e^σ − 1), without overflow or cancellation.
        return positive + jnp.log(-jnp.expm1(-positive))

    random = _read_random_leaves_as_floats(prior)
    return {"mean": random.mean, "std": jax.tree.map(invert_softplus, random.std)}


def _build_softplus_posterior(variables: Variables, prior: Gaussian) -> Gaussian:
    """The Gaussian with μ = variables["mean"] and σ = softplus(variables["std"]).

    A weight whose σ is 0 under the prior stays as it is, since moving it would cost an infinite KL.
    """

    def move_mean(prior_mean: jax.Array, prior_std: jax.Array, mean: jax.Array) -> jax.Array:
        return jnp.where(prior_std == 0, prior_mean, mean)

    def move_std(prior_std: jax.Array, rho: jax.Array) -> jax.Array:
        return jnp.where(prior_std == 0, 0, softplus(rho))

    random = _read_random_leaves_as_floats(prior)
    mean = jax.tree.map(move_mean, random.mean, random.std, variables["mean"])
    std = jax.tree.map(move_std, random.std, variables["std"])
    return _replace_random_leaves(prior, mean, std)


def _compute_softplus_kl(variables: Variables, posterior: Gaussian, prior: Gaussian) -> jax.Array:
    """The KL of a posterior that was built from this prior, and so has its frozen leaves."""
    return gaussian_kl(*_gather_moment_trees(posterior, prior))


_GAUSSIAN_PARAMETERIZATIONS = {
    "relative": Parameterization(
        _start_relative_variables, _build_relative_posterior, _compute_relative_kl
    ),
    "softplus": Parameterization(
        _start_softplus_variables, _build_softplus_posterior, _compute_softplus_kl
    ),
}
