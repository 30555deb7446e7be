"""Recursive PAC-Bayes as pure JAX functions: arrays and PyTrees in, arrays and PyTrees out.

A stage is a stateless step, and the posterior that it returns is the next stage's prior. All of
this works under `jit`, `vmap`, `scan` and `shard_map` and on any mesh, for any `apply(params, x)`,
optax optimizer and family of posteriors. It reads no file. All other parts train and measure with
it.
"""

from rpb_jax.core.losses import zero_one
from rpb_jax.core.measuring import measure_stage, measure_values
from rpb_jax.core.objectives import Batch, Goal, Info, draw_outputs, objective
from rpb_jax.core.recursive import Recursion, recursion
from rpb_jax.core.shuffling import Shuffled, shuffle
from rpb_jax.core.training import State, init, posterior_of, step, train_stage
from rpb_jax.sampling import Outputs

__all__ = [
    "Batch",
    "Goal",
    "Info",
    "Outputs",
    "Recursion",
    "Shuffled",
    "State",
    "draw_outputs",
    "init",
    "measure_stage",
    "measure_values",
    "objective",
    "posterior_of",
    "recursion",
    "shuffle",
    "step",
    "train_stage",
    "zero_one",
]
