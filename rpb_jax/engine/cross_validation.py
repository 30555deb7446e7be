"""Cross-validation of single networks, inside the examples that the pilot may read."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.backend.feed import Feed
from rpb_jax.backend.processes import from_first_process, without_users_mesh
from rpb_jax.backend.scoring import Scorer
from rpb_jax.core import Goal
from rpb_jax.keys import fold_in
from rpb_jax.networks import Network
from rpb_jax.posteriors import Gaussian
from rpb_jax.training import Loss, Recipe, loop
from rpb_jax.training.gradient_learner import trainer_for
from rpb_jax.training.losses import ZERO_ONE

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
    examples: Feed,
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
      examples: The examples, in random order.
      steps: The length of each training.
      folds: How many of the `FOLDS` folds are used.
    """
    n, size = len(examples), len(examples) // FOLDS
    trainer = trainer_for(network, recipe, loss, point=True)
    start, goal = Gaussian.around(network.mean, 0), Goal(n, steps, regularizers=recipe.regularizers)
    held_out = np.arange(n) // size == np.arange(folds)[:, None]
    jobs = [
        loop.Job(fold_in(key, fold), trainer, start, examples, np.flatnonzero(~is_held), goal)
        for fold, is_held in enumerate(held_out)
    ]
    scorer, results = Scorer(network, examples.devices), []
    for job in jobs:
        try:
            (point,) = loop.train([job])
        except loop.DivergedError:  # Another setting may still do.
            return Validation(np.zeros(0), np.zeros(0), math.inf, math.inf, math.inf)
        results.append(scorer.fixed_scores(point.mean, examples, range(n), _WithLoss(loss)))
    # All hosts must come to the same choices, whatever their rounding.
    results = from_first_process(results, results) or results
    outputs, losses = (np.stack(part) for part in zip(*results, strict=True))
    outputs, labels = outputs[held_out], examples.take(np.arange(folds * size))[1]
    error = float(losses[held_out].mean())
    score = error
    if not np.isfinite(outputs).all():
        score = math.inf
    elif loss.name == ZERO_ONE.name:
        score = _brier_score(outputs, labels)
    return Validation(outputs, labels, error, float(losses[~held_out].mean()), score)


@dataclasses.dataclass(frozen=True)
class _WithLoss:
    """Equal for equal losses, so that `jit` compiles it once."""

    loss: Loss

    def __call__(self, outputs: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
        return outputs, self.loss(outputs, label)


def _brier_score(logits: np.ndarray, labels: np.ndarray) -> float:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    truth = labels[:, None] == np.arange(logits.shape[1])
    return float(np.sum((odds / odds.sum(axis=1, keepdims=True) - truth) ** 2) / len(labels))
