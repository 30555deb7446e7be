"""The pilot: what the first examples decide, before a plan is made that evaluates on none of them.

Its choices can be good or bad, but they cannot make a certificate false: it is handed the first
examples alone, and every stage's evaluation starts after them.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.base.arguments import Between, Natural, check_fields
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Examples
from rpb_jax.engine import tuning
from rpb_jax.engine.offsets import (
    ClassWeights,
    parse_target,
    plain_class_weights,
    target_aim,
    target_offsets,
    too_few_examples,
    weight_offsets,
)
from rpb_jax.engine.tuning import FOLDS, LearningCurve, Validation
from rpb_jax.networks import Network
from rpb_jax.training.loop import DivergedError
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.regularizers import Regularizers

# With fewer examples cross-validation tells nothing. With more validated ones, it tells no more.
_FEWEST_EXAMPLES = 40
_ENOUGH_VALIDATED = 1000
# Label statistics gain from more rows, which the learning curve cannot see: they never overfit.
_CUT_WITH_STATISTICS = 0.7
# For each setting that the pilot may choose, the settings by which a user has decided it.
_DECIDED_BY = {
    "model": {"model"},
    "label_statistics": {"label_statistics"},
    "split": {"split", "stages", "shares", "plan"},
    "point_epochs": {"point_epochs", "epochs", "recipe", "per_stage"},
    "point_min_steps": {"point_min_steps", "min_steps", "point_epochs", "epochs", "recipe"},
    **{name: {name, "recipe"} for name in ("point_learning_rate", *Regularizers._fields)},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choices:
    """What a pilot decided. A run stores it, and a resumed run takes it as stored.

    Attributes:
      n_read: The first examples, which the pilot was shown. No stage is evaluated on them.
      settings: Changes to the run's config, such as `model`, `split` or `point_epochs`.
      error_guess: The error that the final classifier is expected to have.
      variance_guess: For a real-valued loss, its expected variance among the examples.
      offsets: Numbers that are added to the logits, to move the decision threshold.
    """

    n_read: int = 0
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    error_guess: float | None = None
    variance_guess: float | None = None
    offsets: tuple[float, ...] | None = None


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
    candidate: Callable[[tuning.Settings], tuple[Network, Examples]]
    recipe: Recipe
    loss: Loss
    tunable: bool
    keeps_values: bool
    has_statistics: bool


class _Trial(NamedTuple):
    """A candidate, by its changes to the run, at one rung of its ladder; and how it did."""

    changes: tuning.Settings
    ladder: tuning.Ladder
    strength: float
    validation: Validation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pilot:
    """Settings of the pilot.

    Attributes:
      effort: "search" cross-validates several settings, and chooses the best one, the split and
        a guess of the error. "glance" trains once, for the last two. "none" does only what
        `class_weights` or `target` need.
      models: The built-in models that a search compares; by default only the run's.
      fraction: The part of the shuffled examples that it reads.
      most_examples: It never reads more than these, or three times as many for a target.
      most_steps: The length at which it cuts a training short, unless the length is in question.
      class_weights: How much a mistake on each class counts: "balanced", or weights by class.
      target: A claim to aim at, such as "recall:Yes>=0.8".
      keeps: The settings that the user gave, which it leaves as they are.
    """

    effort: Literal["search", "glance", "none"] = "search"
    models: tuple[str, ...] = ()
    fraction: Between = 0.5
    most_examples: Natural = 8000
    most_steps: Natural = 400
    class_weights: ClassWeights | None = None
    target: str | None = None
    keeps: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "class_weights", plain_class_weights(self.class_weights))
        check_fields(self)
        if self.target is not None:
            parse_target(self.target)
            if self.class_weights is not None:
                raise RpbError("class_weights and target both set the threshold: give one of them")

    def keeping(self, names: Iterable[str]) -> "Pilot":
        """The pilot that leaves these settings alone too."""
        relevant = set(names) & set().union(*_DECIDED_BY.values())
        return dataclasses.replace(self, keeps=tuple(sorted(relevant.union(self.keeps))))

    def reads(self, plan: Plan) -> int:
        """How many of the first examples it reads, given the plan that would hold without it."""
        starts = [stage.evaluate.start for stage in plan.stages if stage.evaluate]
        spare, most = min(starts), self.most_examples
        if self.target is not None:
            # A threshold needs examples even if earlier stages' bounds must give them up.
            spare, most = max(starts[-1], plan.n // 4), 3 * most
        elif self.class_weights == "balanced":
            spare = max(starts[-1], plan.n // 10)
        return min(int(self.fraction * plan.n), spare, most)

    def choose(self, key: jax.Array, task: PilotTask) -> Choices:
        """Makes the choices."""
        n_read = len(task.examples)
        offsets, choices = None, Choices(n_read=n_read)
        if self.class_weights is not None:
            offsets = weight_offsets(self.class_weights, task.classes, task.examples.labels)
        if self.target is not None and n_read < _FEWEST_EXAMPLES:
            raise too_few_examples(f"{n_read} can be spared for it")
        tunes = self.effort != "none" and task.tunable and n_read >= _FEWEST_EXAMPLES
        if tunes or self.target is not None:
            trial = self._best_trial(key, task, self.effort == "search" and tunes)
            validation, cut = trial.validation, None
            if not math.isfinite(validation.score):
                raise DivergedError("in the pilot")
            if tunes:
                cut, choices = self._tuned(task, trial)
            if self.target is not None:
                assert task.classes is not None
                last = task.plan.stages[-1].evaluate or ()
                n_eval = len(last) if cut is None else task.plan.n - cut
                offsets = target_offsets(
                    target_aim(self.target, task.classes),
                    task.classes,
                    validation.outputs,
                    validation.labels,
                    n_eval,
                    _nats(task.plan),
                )
            if tunes and offsets is not None:
                errs = np.argmax(validation.outputs + offsets, axis=1) != validation.labels
                guess = (float(errs.sum()) + 1) / (len(errs) + 2)
                choices = dataclasses.replace(choices, error_guess=guess, variance_guess=None)
        if offsets is None:
            return choices
        return dataclasses.replace(choices, offsets=tuple(offsets.round(4).tolist()))

    def _may_choose(self, name: str) -> bool:
        return _DECIDED_BY[name].isdisjoint(self.keeps)

    def _allowed(self, settings: tuning.Settings) -> tuning.Settings:
        return {name: value for name, value in settings.items() if self._may_choose(name)}

    def _best_trial(self, key: jax.Array, task: PilotTask, searches: bool) -> _Trial:
        size = tuning.training_size(len(task.examples))
        folds = min(FOLDS, math.ceil(_ENOUGH_VALIDATED * FOLDS / len(task.examples)))
        if self.target is not None:
            folds = FOLDS
        elif not searches:
            folds = 1

        def climbed(changes: tuning.Settings, rung: float | None = None) -> _Trial:
            model = changes.get("model", task.model)
            ladder, most_steps = tuning.UNCHANGED, float(self.most_steps)
            ladders = tuning.ladders(task.loss)
            if searches and model in ladders:
                ladder = ladders[model]
            elif searches:
                ladder, most_steps = tuning.lengths(task.recipe), math.inf
            network, encoded = task.candidate(changes)
            examples = DeviceExamples(encoded)
            tried: dict[Recipe, Validation] = {}

            def validate(strength: float) -> Validation:
                recipe = task.recipe.with_settings(self._allowed(ladder.settings(strength, size)))
                if (recipe := recipe.for_stage(1)) not in tried:
                    steps = int(min(recipe.steps(size, point=True), most_steps))
                    tried[recipe] = tuning.cross_validate(
                        key, network, recipe, task.loss, examples, steps=steps, folds=folds
                    )
                return tried[recipe]

            found = ladder.climb(validate) if rung is None else (rung, validate(rung))
            return _Trial(changes, ladder, *found)

        compares = searches and self.models and task.model and self._may_choose("model")
        models = self.models if compares else [task.model]
        trials = [climbed({} if model == task.model else {"model": model}) for model in models]
        # Scores are the less noisy, but label smoothing distorts them.
        smooths = any("label_smoothing" in trial.ladder.usual(size) for trial in trials)
        best = min(trials, key=lambda t: t.validation.error if smooths else t.validation.score)
        is_open = searches and task.model and self._may_choose("label_statistics")
        if not (is_open and task.has_statistics):
            return best
        # A statistic may only repeat, with noise, what the network finds in the other columns.
        plain = climbed(best.changes | {"label_statistics": False}, best.strength)
        return min(best, plain, key=lambda trial: trial.validation.score)

    def _tuned(self, task: PilotTask, trial: _Trial) -> tuple[int | None, Choices]:
        """Where the first chunk ends if the pilot moves that, and all choices but the offsets."""
        plan, n_read, validation = task.plan, len(task.examples), trial.validation
        baseline, dispersion = validation.error, None
        if task.keeps_values:
            dispersion = validation.variance / max(baseline * (1 - baseline), 1e-12)
        elif task.loss.name == ZERO_ONE.name:
            baseline = 1 - np.unique(validation.labels, return_counts=True)[1].max() / len(
                validation.labels
            )
        curve = LearningCurve.through(
            tuning.training_size(n_read),
            validation.error,
            validation.training_error,
            baseline,
        )
        settings = dict(trial.changes)
        has_statistics = settings.get("label_statistics", task.has_statistics)
        cut, first_chunk = None, len(plan.stages[0].train)
        if self._may_choose("split") and len(plan.stages) <= 2:
            # Never before the half: a slightly lower bound is not worth a much worse model.
            earliest = _CUT_WITH_STATISTICS if has_statistics else 0.5
            cut = first_chunk = curve.best_cut(
                plan.n, max(n_read, int(earliest * plan.n)), 1 if dispersion is None else dispersion
            )
            settings["split"] = [cut, plan.n - cut]
        settings |= self._allowed(trial.ladder.settings(trial.strength, first_chunk))
        guess = round(float(curve.error(first_chunk)), 6)
        variance = None if dispersion is None else round(dispersion * guess * (1 - guess), 8)
        return cut, Choices(
            n_read=n_read, settings=settings, error_guess=guess, variance_guess=variance
        )


def _nats(plan: Plan) -> float:
    """About what a claim's bound pays, for its share of δ and its inequality."""
    ledger = plan.ledger
    claims = plan.questions.count if plan.questions else 1
    confidence = math.log(2 * claims / (ledger.delta + ledger.delta_mc))
    if plan.stages[-1].deterministic:
        return confidence - 1  # The exact binomial tail is narrower than the kl bound.
    if plan.stages[-1].loss_bets is not None:
        return confidence + 1.5
    # The kl inequality pays ln(2√n) more, and as much again for its draws and its KL.
    return 3 * (confidence + math.log(2 * math.sqrt(plan.n)))
