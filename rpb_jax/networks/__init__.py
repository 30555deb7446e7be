"""Bayesian networks: a factorized Gaussian over the parameters of any Flax model."""

from rpb_jax.networks.gaussian import Gaussian, kl_divergence
from rpb_jax.networks.network import Model, Network, build_network
from rpb_jax.networks.sampling import exactly_sampled
from rpb_jax.networks.stock import CNN, MLP, EdgeMLP

__all__ = [
    "CNN",
    "MLP",
    "EdgeMLP",
    "Gaussian",
    "Model",
    "Network",
    "build_network",
    "exactly_sampled",
    "kl_divergence",
]
