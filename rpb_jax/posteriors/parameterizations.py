"""The free variables that an optimizer moves, and the Gaussian that they stand for."""

import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from rpb_jax.backend.noise import horner
from rpb_jax.backend.trees import PyTree
from rpb_jax.posteriors.protocol import Parameterization, Variables

if TYPE_CHECKING:
    from rpb_jax.posteriors.gaussian import Gaussian

# A rational fit of ln(1 + e)/e on [0, 1], with a relative error of about 1e-9.
_LOG1P_NUMERATOR = (0.00342781197, 0.23854507, 1.06692508, 1.0)
_LOG1P_DENOMINATOR = (0.0754337863, 0.688676871, 1.56692498, 1.0)


@jax.custom_jvp
def softplus(rho: jax.Array) -> jax.Array:
    """ln(1 + e^ρ), without overflow or underflow."""
    e = _exp_of_negative(-jnp.abs(rho))
    below = horner(_LOG1P_DENOMINATOR, e)
    return (jnp.maximum(rho, 0) * below + e * horner(_LOG1P_NUMERATOR, e)) / below


def _exp_of_negative(x: jax.Array) -> jax.Array:
    """e^x. XLA would store the results of its own `exp` before it went on with them."""
    twos = jnp.floor(jnp.maximum(x, -88) * math.log2(math.e) + 0.5)
    # ln 2 in two parts, of which the first has an exact product.
    rest = jnp.maximum(x, -88) - twos * 0.693359375 - twos * (math.log(2) - 0.693359375)
    power = jax.lax.bitcast_convert_type((twos.astype(jnp.int32) + 127) << 23, jnp.float32)
    return power * horner([1 / math.factorial(k) for k in range(6, -1, -1)], rest)


@softplus.defjvp
def _softplus_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    std = softplus(*primals)
    # The slope e^ρ/(1 + e^ρ), from the value that is at hand.
    return std, jnp.exp(primals[0] - std) * tangents[0]


def inverse_softplus(std: jax.Array) -> jax.Array:
    """ln(e^σ − 1), without overflow or cancellation."""
    return std + jnp.log(-jnp.expm1(-std))


def training_kl(posterior: "Gaussian", prior: "Gaussian") -> jax.Array:
    """KL(posterior‖prior) in float32, for gradients. Certificates use `kl_divergence`."""
    return jnp.maximum(_total(jax.tree.map(_leaf_kl, *posterior, *prior)), 0)


@jax.custom_vjp
def _leaf_kl(mean: jax.Array, std: jax.Array, center: jax.Array, scale: jax.Array) -> jax.Array:
    # XLA computes the inverse once for all steps, and would store the result of each division.
    inverse = 1 / scale
    shift, ratio = (mean - center) * inverse, std * inverse
    terms = (shift**2 + (ratio - 1) * (ratio + 1)) / 2 - jnp.log(ratio)
    # As a product with ones: XLA's sum on a CPU would first store every intermediate array.
    rows = jnp.atleast_1d(terms)
    return jnp.sum(jnp.dot(rows, jnp.ones(rows.shape[-1], rows.dtype), precision="highest"))


def _leaf_kl_backward(saved: tuple, cotangent: jax.Array) -> tuple:
    """The closed form. The prior is fixed, or at its optimum, and needs no gradient."""
    mean, std, center, scale = saved
    precision = (1 / scale) ** 2
    by_mean, by_std = precision * (mean - center), precision * std - 1 / std
    return cotangent * by_mean, cotangent * by_std, None, None


_leaf_kl.defvjp(lambda *leaves: (_leaf_kl(*leaves), leaves), _leaf_kl_backward)


def best_prior_variance(posterior: "Gaussian", prior_mean: PyTree) -> jax.Array:
    """The one variance for all weights of the prior that gives the least KL."""
    squares = jax.tree.map(
        lambda mean, std, center: jnp.sum((mean - center) ** 2 + std**2), *posterior, prior_mean
    )
    return _total(squares) / sum(leaf.size for leaf in jax.tree.leaves(prior_mean))


def _total(sums: PyTree) -> jax.Array:
    return jnp.sum(jnp.stack(jax.tree.leaves(sums)))


def _relative_start(prior: "Gaussian") -> Variables:
    return {
        "mean": jax.tree.map(jnp.zeros_like, prior.mean),
        "std": jax.tree.map(jnp.zeros_like, prior.std),
    }


def _relative_posterior(variables: Variables, prior: "Gaussian") -> "Gaussian":
    return prior._replace(
        mean=jax.tree.map(lambda shift, mean, std: mean + std * shift, variables["mean"], *prior),
        std=jax.tree.map(lambda log, std: std * jnp.exp(log), variables["std"], prior.std),
    )


def _relative_kl(variables: Variables, posterior: "Gaussian", prior: "Gaussian") -> jax.Array:
    def of_leaf(shift: jax.Array, log_ratio: jax.Array) -> jax.Array:
        return jnp.sum((shift**2 + (jnp.exp(2 * log_ratio) - 1)) / 2 - log_ratio)

    return jnp.maximum(_total(jax.tree.map(of_leaf, variables["mean"], variables["std"])), 0)


PARAMETERIZATIONS = {
    "relative": Parameterization(_relative_start, _relative_posterior, _relative_kl),
    "softplus": Parameterization(
        lambda prior: {"mean": prior.mean, "std": jax.tree.map(inverse_softplus, prior.std)},
        lambda variables, prior: prior._replace(
            mean=variables["mean"], std=jax.tree.map(softplus, variables["std"])
        ),
        lambda _, posterior, prior: training_kl(posterior, prior),
    ),
}

# A single network: only the mean moves, and there is no KL to pay.
POINT = Parameterization(
    lambda prior: {"mean": prior.mean},
    lambda variables, prior: prior._replace(
        mean=variables["mean"], std=jax.tree.map(jnp.zeros_like, prior.std)
    ),
    lambda *_: jnp.zeros((), jnp.float32),
)
