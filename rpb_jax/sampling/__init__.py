"""The outputs of classifiers that are drawn from a posterior, as pure functions.

The core needs only `outputs.py`. The other files are what makes it fast: they read a model's traced
program, sample activations in place of weights where that is exact, and swap in better kernels.
"""

from rpb_jax.sampling.activations import Outputs
from rpb_jax.sampling.network import Apply, PerExampleModel, as_network
from rpb_jax.sampling.outputs import (
    at_once,
    bytes_per_example,
    exactly_sampled,
    fresh_outputs,
    is_factorized,
    point_outputs,
    training_outputs,
)

__all__ = [
    "Apply",
    "Outputs",
    "PerExampleModel",
    "as_network",
    "at_once",
    "bytes_per_example",
    "exactly_sampled",
    "fresh_outputs",
    "is_factorized",
    "point_outputs",
    "training_outputs",
]
