"""How the pilot judges settings: cross-validation, a search among them, and a learning curve.

All of it stays inside the examples that the pilot may read.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.processes import from_first_process, without_users_mesh
from rpb_jax.backend.scoring import Scorer
from rpb_jax.core import Goal
from rpb_jax.networks import Network
from rpb_jax.posteriors import Gaussian
from rpb_jax.randomness.keys import fold_in
from rpb_jax.training import loop
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.step import RecipeStep

Settings = dict[str, Any]

FOLDS = 4
# A bound lies about this many standard errors above the observed error: fewer with an exact
# binomial tail, more with betting. One value serves both, so that they train the same network.
_STANDARD_ERRORS = 2.3
_LARGEST_FIRST_CHUNK = 0.85


class Validation(NamedTuple):
    """What networks gave on examples that they were not trained on.

    Attributes:
      outputs: Their outputs, of shape (examples, outputs).
      labels: Those examples' labels.
      error: The mean loss.
      training_error: The mean loss on the examples that they were trained on.
      score: What settings are compared by; lower is better. For the 0-1 loss it is the Brier
        score, which is far less noisy than the error.
      variance: The variance of the loss among those examples.
    """

    outputs: np.ndarray
    labels: np.ndarray
    error: float
    training_error: float
    score: float
    variance: float = math.nan


def training_size(n: int) -> int:
    """How many of n examples each fold trains on."""
    return n - n // FOLDS


@without_users_mesh()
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
    step = RecipeStep.of(network, recipe, loss, examples.devices, point=True)
    start, goal = Gaussian.around(network.mean, 0), Goal(n, steps, regularizers=recipe.regularizers)
    held_out = np.arange(n) // size == np.arange(folds)[:, None]
    descents = (
        loop.Descent(fold_in(key, fold), step, start, examples, np.flatnonzero(~is_held), goal)
        for fold, is_held in enumerate(held_out)
    )
    scorer = Scorer(network, examples.devices)
    try:
        results = [
            scorer.fixed_scores(point.mean, examples, range(n), _WithLoss(loss))
            for point in loop.finish_each(descents)
        ]
    except loop.DivergedError:  # Another setting may still do.
        return Validation(np.zeros(0), np.zeros(0), math.inf, math.inf, math.inf)
    # All hosts must come to the same choices, whatever their rounding.
    results = from_first_process(results)
    outputs, losses = (np.stack(part) for part in zip(*results, strict=True))
    outputs, labels = outputs[held_out], examples.take(np.arange(folds * size))[1]
    error = float(losses[held_out].mean())
    score = error
    if not np.isfinite(outputs).all():
        score = math.inf
    elif loss.name == ZERO_ONE.name:
        score = _brier_score(outputs, labels)
    training_error, variance = float(losses[~held_out].mean()), float(losses[held_out].var())
    return Validation(outputs, labels, error, training_error, score, variance)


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


class Ladder(NamedTuple):
    """Settings in order of one strength.

    Attributes:
      rungs: The strengths, rising.
      start: The index of the strength that is tried first.
      settings: `settings(strength, examples)` gives the recipe's changes for so many examples.
    """

    rungs: Sequence[float]
    start: int
    settings: Callable[[float, int], Settings]

    def usual(self, examples: int) -> Settings:
        """The settings of the first rung to try, for a run that tries none."""
        return self.settings(self.rungs[self.start], examples)

    def climb(self, validate: Callable[[float], Validation]) -> tuple[float, Validation]:
        """The best strength that is reached by stepping down, or else up, while the score falls."""
        index, best = self.start, validate(self.rungs[self.start])
        for direction in (-1, 1):
            while 0 <= index + direction < len(self.rungs):
                tried = validate(self.rungs[index + direction])
                if not tried.score < best.score:
                    break
                index, best = index + direction, tried
            if index != self.start:
                break
        return self.rungs[index], best


def _sparse_network(strength: float, examples: int) -> Settings:
    # A fixed prior's penalty would fall as 1/n, and the noise that it must outweigh as 1/√n.
    unit = (examples / 1000) ** -0.85 / 1000
    # Dropout stands in for an ensemble where examples are few. With many it only slows learning.
    dropout = min(0.25, 700 / examples)
    return {"sparsity": strength * unit, "ridge": 0.3 * unit, "dropout": dropout}


def _ridge(strength: float, examples: int) -> Settings:
    return {"sparsity": 0.0, "ridge": strength / examples, "dropout": 0.0}


def _smooth_network(strength: float, examples: int) -> Settings:
    gentle = {"label_smoothing": 0.1, "point_learning_rate": 0.003, "point_epochs": 20}
    return _ridge(strength, examples) | {"dropout": 0.25} | gentle


# The ladder of each built-in model that has one.
PENALTIES = {
    "mlp": Ladder((1, 2, 4, 8, 16, 32), 3, _sparse_network),
    "wide_mlp": Ladder((1,), 0, _smooth_network),
    "linear": Ladder((0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000), 4, _ridge),
}


def _regression_network(strength: float, examples: int) -> Settings:
    unit = (examples / 1000) ** -0.85 / 1000
    return {"sparsity": strength * unit, "ridge": 0.3 * unit, "dropout": 0.0}


REGRESSION_PENALTIES = {"mlp": Ladder((0.25, 1, 4, 16, 64), 2, _regression_network)}


def ladders(loss: Loss) -> dict[str, Ladder]:
    """The ladders of the built-in models that have one for this loss."""
    if loss.regression:
        return REGRESSION_PENALTIES
    return PENALTIES if loss.name == ZERO_ONE.name else {}


def lengths(recipe: Recipe) -> Ladder:
    """For a model that we know nothing about: less and more training than the recipe's.

    Beyond four times the length, the steps grow in size and no longer in number.
    """

    def settings(factor: float, examples: int) -> Settings:
        longer, rate = min(factor, 4), recipe.point_learning_rate
        changes: Settings = {
            "point_epochs": max(1, round(longer * recipe.point_epochs)),
            "point_min_steps": round(longer * recipe.fewest_steps(point=True)),
        }
        if factor > longer and not callable(rate):
            changes["point_learning_rate"] = rate * factor / longer
        return changes

    return Ladder((1 / 16, 1 / 4, 1, 4, 32), 2, settings)


UNCHANGED = Ladder((1,), 0, lambda strength, examples: {})


class LearningCurve(NamedTuple):
    """The error after m training examples, as `floor + reducible/√m`."""

    floor: float
    reducible: float

    @classmethod
    def through(
        cls, examples: int, error: float, training_error: float, baseline: float
    ) -> "LearningCurve":
        """The curve through one measured point.

        Args:
          examples: The number of training examples.
          error: The error on other examples.
          training_error: The error on the training examples.
          baseline: The error of always giving the same answer.
        """
        # No error in a few hundred examples does not mean that there is none.
        error = min(max(error, 1 / examples), 1 - 1 / examples)
        # More examples close the gap to the training error from both sides. And a task that is
        # nearly solved has little label noise, so most of its error can still be learnt away.
        overfitted = 0.6 * (error - training_error) / error
        solved = (1 - error / max(baseline, error)) ** 4
        share = max(overfitted, solved)
        return cls(error * (1 - share), error * share * examples**0.5)

    def error(self, examples: np.ndarray | int) -> np.ndarray:
        """The expected error after training on so many examples."""
        return self.floor + self.reducible / np.sqrt(examples)

    def best_cut(self, n: int, earliest: int, dispersion: float = 1.0) -> int:
        """Where the first chunk of n examples should end, for the lowest bound on the rest.

        `dispersion` is the loss's variance, as a part of that of a 0-1 loss with its mean.
        """
        cuts = np.linspace(earliest, max(earliest, _LARGEST_FIRST_CHUNK * n), 50).astype(int)
        error, rest = self.error(cuts), n - cuts
        width = _STANDARD_ERRORS * np.sqrt(dispersion * error * (1 - error) / rest)
        return int(cuts[np.argmin(error + width + _STANDARD_ERRORS**2 / (3 * rest))])
