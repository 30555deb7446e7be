"""The pilot's search: which model, which strength of its settings, and which encoding do best."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Examples
from rpb_jax.engine import tuning
from rpb_jax.engine.cross_validation import (
    Validation,
    count_fold_training_examples,
    cross_validate,
)
from rpb_jax.engine.tuning import Ladder, Settings
from rpb_jax.networks import Network
from rpb_jax.training.losses import Loss
from rpb_jax.training.recipe import Recipe


class PilotTask(NamedTuple):
    """All that a pilot may know.

    Attributes:
      examples: The examples that it may read: one for each of the first independent units.
      plan: The plan that the run would follow without it.
      classes: The classes; None for a regression.
      model: The built-in model's name, or None if the model is the user's own.
      candidate: `candidate(settings)` gives the network, and the same examples as it would get
        them, if the run's model or `label_statistics` were changed so.
      recipe: The run's recipe.
      loss: The loss that will be certified.
      tunable: Whether the run's first stage is one network from the built-in learner, as in the
        pilot's own trials. If not, they say nothing about its settings.
      keeps_values: Whether the loss is real-valued, and the bound will be on its values.
      has_statistics: Whether `examples` have label statistics.
    """

    examples: Examples
    plan: Plan
    classes: tuple[Any, ...] | None
    model: str | None
    candidate: Callable[[Settings], tuple[Network, Examples]]
    recipe: Recipe
    loss: Loss
    tunable: bool
    keeps_values: bool
    has_statistics: bool


class PilotTrial(NamedTuple):
    """Settings that the pilot tried, and how they did.

    Attributes:
      changes: The changes to the run's `model` and `label_statistics`, if any.
      ladder: The ladder of changes to the recipe.
      strength: The rung of that ladder.
      validation: What cross-validation gave.
    """

    changes: Settings
    ladder: Ladder
    strength: float
    validation: Validation


@dataclasses.dataclass(frozen=True, kw_only=True)
class PilotSearch:
    """Cross-validates settings on a pilot's examples.

    Attributes:
      key: The key of every trial, so that they differ in their settings alone.
      task: What the pilot may know.
      open_settings: The names of the settings that may be changed.
      folds: How many folds each trial uses.
      most_steps: The length at which a training is cut short, unless the length is in question.
    """

    key: jax.Array
    task: PilotTask
    open_settings: frozenset[str]
    folds: int
    most_steps: int

    def try_run_as_it_is(self) -> PilotTrial:
        """Cross-validates the run's own model and recipe."""
        return self._climb({}, tuning.LADDER_WITHOUT_CHANGES, self.most_steps)

    def find_best_trial(self, models: tuple[str, ...]) -> PilotTrial:
        """Tunes each of these built-in models, and tries the best without label statistics too.

        Only the run's own model is tuned if `models` is empty, or if the user has chosen it.
        """
        task = self.task
        is_built_in = task.model is not None
        if models and is_built_in and "model" in self.open_settings:
            candidates = [{} if model == task.model else {"model": model} for model in models]
        else:
            candidates = [{}]
        best = self._pick_best([self._tune(changes) for changes in candidates])

        may_drop_statistics = is_built_in and "label_statistics" in self.open_settings
        if not (task.has_statistics and may_drop_statistics):
            return best
        # A statistic may only repeat, with noise, what the network finds in the other columns.
        without_statistics = self._tune(best.changes | {"label_statistics": False}, best.strength)
        return min(best, without_statistics, key=lambda trial: trial.validation.score)

    def _pick_best(self, trials: list[PilotTrial]) -> PilotTrial:
        """The trial with the lowest score, or the lowest error where scores cannot be compared."""
        n_train = count_fold_training_examples(len(self.task.examples))
        settings = [trial.ladder.make_default_settings(n_train) for trial in trials]
        # Scores are the less noisy, but label smoothing distorts them.
        if any("label_smoothing" in each for each in settings):
            return min(trials, key=lambda trial: trial.validation.error)
        return min(trials, key=lambda trial: trial.validation.score)

    def _tune(self, changes: Settings, strength: float | None = None) -> PilotTrial:
        """Tunes the changed run's penalties, or its length of training if its model has none.

        A given `strength` is the only one that is tried.
        """
        model = changes.get("model", self.task.model)
        penalties = tuning.get_penalty_ladder(model, self.task.loss)
        if penalties is not None:
            return self._climb(changes, penalties, self.most_steps, strength)
        lengths = tuning.make_length_ladder(self.task.recipe)
        return self._climb(changes, lengths, math.inf, strength)

    def _climb(
        self, changes: Settings, ladder: Ladder, most_steps: float, strength: float | None = None
    ) -> PilotTrial:
        """Finds the best rung of a ladder for the changed run, or tries the given `strength`."""
        task = self.task
        n_train = count_fold_training_examples(len(task.examples))
        network, examples = _prepare_candidate(task, changes)
        # Rungs give the same recipe where the user has decided all that they differ in.
        validations: dict[Recipe, Validation] = {}

        def validate(rung: float) -> Validation:
            settings = select_settings(ladder.make_settings(rung, n_train), self.open_settings)
            recipe = task.recipe.with_settings(settings).for_stage(1)
            if recipe not in validations:
                steps = int(min(recipe.steps(n_train, point=True), most_steps))
                validations[recipe] = cross_validate(
                    self.key, network, recipe, task.loss, examples, steps=steps, folds=self.folds
                )
            return validations[recipe]

        if strength is not None:
            return PilotTrial(changes, ladder, strength, validate(strength))
        best_strength, validation = ladder.climb(validate)
        return PilotTrial(changes, ladder, best_strength, validation)


def select_settings(settings: Settings, names: frozenset[str]) -> Settings:
    """Those of the settings that have one of these names."""
    return {name: value for name, value in settings.items() if name in names}


def _prepare_candidate(task: PilotTask, changes: Settings) -> tuple[Network, DeviceExamples]:
    """The network and the examples on which these changes to the run are tried.

    Without its label statistics a row is often only a little shorter. It is then filled up with
    zeros and given to the network that is compiled already, which learns just the same from it.
    """
    network, examples = task.candidate(changes)
    keeps_statistics = changes.get("label_statistics", True)
    if keeps_statistics:
        return network, DeviceExamples(examples)
    other_changes = {name: changes[name] for name in changes if name != "label_statistics"}
    compiled_network, _ = task.candidate(other_changes)
    n_missing = compiled_network.example.size - network.example.size
    if n_missing < 0:
        return network, DeviceExamples(examples)
    return compiled_network, DeviceExamples(_PaddedExamples(examples, n_missing))


@dataclasses.dataclass(frozen=True)
class _PaddedExamples:
    """Rows of numbers with `n_zeros` zeros after each."""

    examples: Examples
    n_zeros: int

    def __len__(self) -> int:
        return len(self.examples)

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y = self.examples.take(positions)
        return np.pad(x, ((0, 0), (0, self.n_zeros))), y
