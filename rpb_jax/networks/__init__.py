"""A user's model as a pure function of one example, and the built-in models."""

from rpb_jax.networks.building import build_network
from rpb_jax.networks.built_in_models import CNN, MLP, EdgeMLP
from rpb_jax.networks.network import Network
from rpb_jax.sampling import exactly_sampled

__all__ = ["CNN", "MLP", "EdgeMLP", "Network", "build_network", "exactly_sampled"]
