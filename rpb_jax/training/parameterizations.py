"""The free variables that the optimizer moves, and the posterior that they stand for."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rpb_jax.networks.gaussian import Gaussian, PyTree

Variables = dict[str, PyTree]


class Parameterization(NamedTuple):
    """`start(prior)` gives the variables at which `posterior(variables, prior)` is the prior."""

    start: Callable[[Gaussian], Variables]
    posterior: Callable[[Variables, Gaussian], Gaussian]
    kl: Callable[[Variables, Gaussian, Gaussian], jax.Array]


@jax.custom_jvp
def softplus(rho: jax.Array) -> jax.Array:
    """ln(1 + e^ρ), without overflow or underflow."""
    return jnp.maximum(rho, 0) + jnp.log1p(jnp.exp(-jnp.abs(rho)))


@softplus.defjvp
def _softplus_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    std = softplus(*primals)
    # The slope e^ρ/(1 + e^ρ), from the value that is at hand.
    return std, jnp.exp(primals[0] - std) * tangents[0]


def inverse_softplus(std: jax.Array) -> jax.Array:
    """ln(e^σ − 1), without overflow or cancellation."""
    return std + jnp.log(-jnp.expm1(-std))


def training_kl(posterior: Gaussian, prior: Gaussian) -> jax.Array:
    """KL(posterior‖prior) in float32, for gradients. Certificates use `kl_divergence`."""

    def of_leaf(mean: jax.Array, std: jax.Array, center: jax.Array, scale: jax.Array) -> jax.Array:
        shift, ratio = (mean - center) / scale, std / scale
        return jnp.sum((shift**2 + (ratio - 1) * (ratio + 1)) / 2 - jnp.log(ratio))

    return jnp.maximum(_total(jax.tree.map(of_leaf, *posterior, *prior)), 0)


def best_prior_variance(posterior: Gaussian, prior_mean: PyTree) -> jax.Array:
    """The one variance for all weights of the prior that gives the least KL."""
    squares = jax.tree.map(
        lambda mean, std, center: jnp.sum((mean - center) ** 2 + std**2), *posterior, prior_mean
    )
    return _total(squares) / sum(leaf.size for leaf in jax.tree.leaves(prior_mean))


def _total(sums: PyTree) -> jax.Array:
    return jnp.sum(jnp.stack(jax.tree.leaves(sums)))


def _relative_start(prior: Gaussian) -> Variables:
    return {
        "mean": jax.tree.map(jnp.zeros_like, prior.mean),
        "std": jax.tree.map(jnp.zeros_like, prior.std),
    }


def _relative_posterior(variables: Variables, prior: Gaussian) -> Gaussian:
    return Gaussian(
        jax.tree.map(lambda shift, mean, std: mean + std * shift, variables["mean"], *prior),
        jax.tree.map(lambda log_ratio, std: std * jnp.exp(log_ratio), variables["std"], prior.std),
    )


def _relative_kl(variables: Variables, posterior: Gaussian, prior: Gaussian) -> jax.Array:
    def of_leaf(shift: jax.Array, log_ratio: jax.Array) -> jax.Array:
        return jnp.sum((shift**2 + (jnp.exp(2 * log_ratio) - 1)) / 2 - log_ratio)

    return jnp.maximum(_total(jax.tree.map(of_leaf, variables["mean"], variables["std"])), 0)


PARAMETERIZATIONS = {
    "relative": Parameterization(_relative_start, _relative_posterior, _relative_kl),
    "softplus": Parameterization(
        lambda prior: {"mean": prior.mean, "std": jax.tree.map(inverse_softplus, prior.std)},
        lambda variables, _: Gaussian(variables["mean"], jax.tree.map(softplus, variables["std"])),
        lambda _, posterior, prior: training_kl(posterior, prior),
    ),
}

# A single network: only the mean moves, and there is no KL to pay.
POINT = Parameterization(
    lambda prior: {"mean": prior.mean},
    lambda variables, prior: Gaussian(variables["mean"], jax.tree.map(jnp.zeros_like, prior.std)),
    lambda *_: jnp.zeros((), jnp.float32),
)
