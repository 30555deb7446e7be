"""How the pilot judges a recipe: by cross-validation inside the examples that it may read."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.processes import broadcast_from_first_process, suspend_users_mesh
from rpb_jax.backend.scoring import Scorer
from rpb_jax.core import Goal
from rpb_jax.networks import Network
from rpb_jax.posteriors import Gaussian
from rpb_jax.randomness.keys import fold_in_eagerly
from rpb_jax.training import loop
from rpb_jax.training.descent import Descent
from rpb_jax.training.divergence import DivergedError
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.step import RecipeStep

FOLDS = 4


class Validation(NamedTuple):
    """What networks gave on examples that they were not trained on.

    Attributes:
      outputs: Their outputs, of shape (examples, outputs).
      labels: Those examples' labels.
      error: The mean loss.
      training_error: The mean loss on the examples that they were trained on.
      score: What settings are compared by; lower is better, and infinite if training diverged.
        For the 0-1 loss it is the Brier score, which is far less noisy than the error.
      variance: The variance of the loss among those examples.
    """

    outputs: np.ndarray
    labels: np.ndarray
    error: float
    training_error: float
    score: float
    variance: float = math.nan


def count_fold_training_examples(n: int) -> int:
    """How many of n examples each fold's network is trained on."""
    return n - n // FOLDS


@suspend_users_mesh()
def cross_validate(
    key: jax.Array,
    network: Network,
    recipe: Recipe,
    loss: Loss,
    examples: DeviceExamples,
    *,
    steps: int,
    folds: int = FOLDS,
) -> Validation:
    """For each fold, trains one network on all other examples and tries it on the fold.

    Args:
      key: A JAX key.
      network: The model and its starting weights.
      recipe: How single networks are trained.
      loss: The loss that will be certified.
      examples: The examples, in random order. A fold is a stretch of them.
      steps: The length of each training.
      folds: How many of the `FOLDS` folds are used.
    """
    n = len(examples)
    fold_size = n // FOLDS
    fold_of_example = np.arange(n) // fold_size
    is_held_out = fold_of_example == np.arange(folds)[:, None]  # Shape (folds, examples).
    step = RecipeStep.of(network, recipe, loss, examples.devices, point=True)
    start = Gaussian.around(network.mean, 0)
    goal = Goal(n, steps, regularizers=recipe.regularizers)

    def start_descent(fold: int) -> Descent:
        positions = np.flatnonzero(~is_held_out[fold])
        return Descent(fold_in_eagerly(key, fold), step, start, examples, positions, goal)

    scorer = Scorer(network, examples.devices)
    try:
        results = [
            scorer.score_fixed_network(point.mean, examples, range(n), _OutputsAndLoss(loss))
            for point in loop.finish_each(map(start_descent, range(folds)))
        ]
    except DivergedError:  # Another setting may still do.
        return Validation(
            outputs=np.zeros(0),
            labels=np.zeros(0),
            error=math.inf,
            training_error=math.inf,
            score=math.inf,
        )
    # All hosts must come to the same choices, whatever their rounding.
    results = broadcast_from_first_process(results)

    all_outputs = np.stack([outputs for outputs, _ in results])
    all_losses = np.stack([losses for _, losses in results])
    outputs = all_outputs[is_held_out]
    losses = all_losses[is_held_out]
    _, labels = examples.take(np.arange(folds * fold_size))
    error = float(losses.mean())
    if not np.isfinite(outputs).all():
        score = math.inf
    elif loss.name == ZERO_ONE.name:
        score = _compute_brier_score(outputs, labels)
    else:
        score = error
    training_error = float(all_losses[~is_held_out].mean())
    return Validation(outputs, labels, error, training_error, score, float(losses.var()))


@dataclasses.dataclass(frozen=True)
class _OutputsAndLoss:
    """Gives an example's outputs and loss. Unlike closures, equal ones share a compiled program."""

    loss: Loss

    def __call__(self, outputs: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
        return outputs, self.loss(outputs, label)


def _compute_brier_score(logits: np.ndarray, labels: np.ndarray) -> float:
    """The mean squared distance between the softmax of the logits and the one-hot labels."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    one_hot = labels[:, None] == np.arange(logits.shape[1])
    return float(np.sum((probabilities - one_hot) ** 2) / len(labels))
