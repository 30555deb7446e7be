"""Bayesian networks: a factorized Gaussian over the parameters of any Flax model."""

from rpb_jax.networks.building import build_network
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.networks.stock import CNN, MLP, EdgeMLP
from rpb_jax.posteriors.gaussian import Gaussian, kl_divergence
from rpb_jax.sampling import exactly_sampled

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
