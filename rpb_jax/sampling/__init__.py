"""The outputs of classifiers that are drawn from a posterior, as pure functions.

The core needs only `outputs.py`. The other files are what makes it fast: they read a model's traced
program, sample activations in place of weights where that is exact, and swap in better kernels.
"""

from rpb_jax.sampling.activations import Outputs
from rpb_jax.sampling.network import Apply, PerExampleModel, make_per_example_model
from rpb_jax.sampling.outputs import (
    Portion,
    choose_portion,
    compute_point_outputs,
    draw_fresh_outputs,
    draw_training_outputs,
    estimate_bytes_per_example,
    exactly_sampled,
    is_factorized,
)

__all__ = [
    "Apply",
    "Outputs",
    "PerExampleModel",
    "Portion",
    "choose_portion",
    "compute_point_outputs",
    "draw_fresh_outputs",
    "draw_training_outputs",
    "estimate_bytes_per_example",
    "exactly_sampled",
    "is_factorized",
    "make_per_example_model",
]
