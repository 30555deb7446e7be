"""Cross-validation of single networks, inside the examples that the pilot may read."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax import compiling
from rpb_jax.backend import sampling
from rpb_jax.backend.processes import from_first_process, without_users_mesh
from rpb_jax.networks import Network
from rpb_jax.posteriors import Gaussian
from rpb_jax.training import Loss, Recipe, batch_statistics
from rpb_jax.training.losses import ZERO_ONE
from rpb_jax.training.step import Batch, Goal, State, Trainer

FOLDS = 4


class Validation(NamedTuple):
    """What networks gave on examples that they were not trained on.

    Attributes:
      outputs: Their outputs, of shape (examples, outputs).
      labels: Those examples' labels.
      error: The mean loss.
      training_error: The mean loss on the examples that they were trained on.
      score: What settings are compared by; lower is better. For the 0-1 loss it is the Brier
        score, which is far less noisy than the error.
    """

    outputs: np.ndarray
    labels: np.ndarray
    error: float
    training_error: float
    score: float


def training_size(n: int) -> int:
    """How many of n examples each fold trains on."""
    return n - n // FOLDS


@without_users_mesh()
def cross_validate(
    key: jax.Array,
    network: Network,
    recipe: Recipe,
    loss: Loss,
    examples: tuple[np.ndarray, np.ndarray],
    *,
    steps: int,
    folds: int = FOLDS,
) -> Validation:
    """Trains one network for each fold, and tries it on the fold.

    Args:
      key: A JAX key.
      network: The model and its starting weights.
      recipe: How single networks are trained.
      loss: The loss that will be certified.
      examples: Encoded inputs and labels, in random order.
      steps: The length of each training.
      folds: How many of the `FOLDS` folds are used.
    """
    x, y = examples
    size = len(y) // FOLDS
    normalizes = batch_statistics.are_used_in_training(network)
    trainer = Trainer(network, recipe.for_compiling(), loss, "point", normalizes_batches=normalizes)
    goal = Goal(len(y), steps, regularizers=recipe.regularizers)
    on_device = jax.device_put(examples)
    # One fold after another: on a CPU that is faster than `vmap`, and it needs less memory.
    results = [
        jax.device_get(_fold(key, trainer, goal, *on_device, fold * size)) for fold in range(folds)
    ]
    # All hosts must come to the same choices, whatever their rounding.
    results = from_first_process(results, results) or results
    held_out = np.arange(len(x)) // size == np.arange(folds)[:, None]
    outputs, losses = (np.stack(part) for part in zip(*results, strict=True))
    outputs, labels, error = outputs[held_out], y[: folds * size], float(losses[held_out].mean())
    score = error
    if not np.isfinite(outputs).all():
        score = math.inf
    elif loss.name == ZERO_ONE.name:
        score = _brier_score(outputs, labels)
    return Validation(outputs, labels, error, float(losses[~held_out].mean()), score)


@compiling.jit(compiling.Runs.OFTEN)
def _fold(
    key: jax.Array, trainer: Trainer, goal: Goal, x: jax.Array, y: jax.Array, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Trains on all but the fold that begins at `start`. Gives all examples' outputs and losses."""
    n, batch_size = len(y), trainer.recipe.batch_size
    prior = Gaussian(trainer.network.mean, jax.tree.map(jnp.zeros_like, trainer.network.mean))
    slots = jnp.arange(batch_size, dtype=jnp.int32)

    def step(index: jax.Array, state: State) -> State:
        # Round and round the circle of examples, from the fold's end to its start.
        rows = (start + n // FOLDS + (index * batch_size + slots) % training_size(n)) % n
        return trainer.step(jax.random.fold_in(key, index), state, prior, Batch(x[rows], y[rows]))[
            0
        ]

    state = jax.lax.fori_loop(0, goal.steps, step, trainer.init(prior, goal))
    params = trainer.posterior(state, prior).mean
    outputs_of = batch_statistics.outputs if trainer.normalizes_batches else sampling.point_outputs
    apply = functools.partial(outputs_of, trainer.network, params, platform=jax.default_backend())
    starts = jnp.arange(0, n, batch_size, dtype=jnp.int32)
    outputs = jax.lax.map(lambda first: apply(x[(first + slots) % n]), starts)
    outputs = outputs.reshape(-1, outputs.shape[-1])[:n]
    return outputs, jax.vmap(trainer.loss)(outputs, y)


def _brier_score(logits: np.ndarray, labels: np.ndarray) -> float:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    truth = labels[:, None] == np.arange(logits.shape[1])
    return float(np.sum((odds / odds.sum(axis=1, keepdims=True) - truth) ** 2) / len(labels))
