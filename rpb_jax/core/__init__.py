"""Recursive PAC-Bayes as pure JAX functions: arrays and PyTrees in, arrays and PyTrees out.

A stage is a stateless step, and the posterior that it returns is the next stage's prior. All of
this works under `jit`, `vmap` and `scan`, for any `apply(params, x)`, optax optimizer and family of
posteriors. It reads no file and keeps no state. All other parts train and measure with it.
"""

from rpb_jax.core.measuring import measure_stage, measure_values, zero_one
from rpb_jax.core.objectives import Batch, Goal, Info, objective
from rpb_jax.core.recursive import Recursion, recursion
from rpb_jax.core.training import State, init, posterior_of, step, train_stage

__all__ = [
    "Batch",
    "Goal",
    "Info",
    "Recursion",
    "State",
    "init",
    "measure_stage",
    "measure_values",
    "objective",
    "posterior_of",
    "recursion",
    "step",
    "train_stage",
    "zero_one",
]
