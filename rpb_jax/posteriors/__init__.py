"""Distributions over a model's parameters: what a family must offer, and the built-in families."""

from rpb_jax.posteriors.families import register
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.posteriors.low_rank import LowRank
from rpb_jax.posteriors.protocol import Parameterization, Posterior, TrainablePosterior

__all__ = ["Gaussian", "LowRank", "Parameterization", "Posterior", "TrainablePosterior", "register"]
