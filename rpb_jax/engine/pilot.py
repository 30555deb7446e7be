"""The pilot: what the first examples decide, before a plan is made that evaluates on none of them.

Its choices can be good or bad, but they cannot make a certificate false: it is handed the first
examples alone, and every stage's evaluation starts after them.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal

import jax
import numpy as np

from rpb_jax.base.arguments import NaturalNumber, StrictlyBetweenZeroAndOne, check_fields
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.plan import Plan
from rpb_jax.engine.cross_validation import FOLDS, Validation, count_fold_training_examples
from rpb_jax.engine.learning_curve import LearningCurve
from rpb_jax.engine.offsets import (
    ClassWeights,
    choose_target_offsets,
    compute_weight_offsets,
    make_too_few_error,
    parse_class_weights,
    parse_target,
    parse_target_aim,
)
from rpb_jax.engine.pilot_search import PilotSearch, PilotTask, PilotTrial, select_settings
from rpb_jax.training.divergence import DivergedError
from rpb_jax.training.losses import ZERO_ONE
from rpb_jax.training.regularizers import Regularizers

# With fewer examples cross-validation tells nothing. With more validated ones, it tells no more.
_FEWEST_EXAMPLES = 40
_ENOUGH_VALIDATED = 1000
# The least part of the sample to train on. A slightly lower bound is not worth a much worse model.
_SMALLEST_FIRST_CHUNK = 0.5
# Label statistics gain from more rows, which the learning curve cannot see: they never overfit.
_SMALLEST_FIRST_CHUNK_WITH_STATISTICS = 0.7
# For each setting that the pilot may choose, the settings by which a user has decided it.
_DECIDED_BY = {
    "model": {"model"},
    "label_statistics": {"label_statistics"},
    "split": {"split", "stages", "shares", "plan"},
    "point_epochs": {"point_epochs", "epochs", "recipe", "per_stage"},
    "point_min_steps": {"point_min_steps", "min_steps", "point_epochs", "epochs", "recipe"},
    "point_learning_rate": {"point_learning_rate", "recipe"},
    **{name: {name, "recipe"} for name in Regularizers._fields},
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
    fraction: StrictlyBetweenZeroAndOne = 0.5
    most_examples: NaturalNumber = 8000
    most_steps: NaturalNumber = 400
    class_weights: ClassWeights | None = None
    target: str | None = None
    keeps: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "class_weights", parse_class_weights(self.class_weights))
        check_fields(self)
        if self.target is not None:
            parse_target(self.target)
            if self.class_weights is not None:
                raise RpbError("class_weights and target both set the threshold: give one of them")

    def keeping(self, names: Iterable[str]) -> "Pilot":
        """A copy that also leaves these settings alone, and all that they decide.

        Names that bear on none of its choices are ignored.
        """
        deciding_names = set().union(*_DECIDED_BY.values())
        keeps = (set(names) & deciding_names) | set(self.keeps)
        return dataclasses.replace(self, keeps=tuple(sorted(keeps)))

    def reads(self, plan: Plan) -> int:
        """How many of the first examples it reads, given the plan that would hold without it.

        As a rule it reads only examples on which that plan evaluates no stage.
        """
        evaluation_starts = [stage.evaluate.start for stage in plan.stages if stage.evaluate]
        n_spare = min(evaluation_starts)
        most_examples = self.most_examples
        # A threshold needs examples even if earlier stages' bounds must give them up.
        if self.target is not None:
            n_spare = max(evaluation_starts[-1], plan.n // 4)
            most_examples = 3 * self.most_examples
        elif self.class_weights == "balanced":
            n_spare = max(evaluation_starts[-1], plan.n // 10)
        return min(int(self.fraction * plan.n), n_spare, most_examples)

    def choose(self, key: jax.Array, task: PilotTask) -> Choices:
        """Chooses the run's settings and its decision threshold from the task's examples.

        Raises:
          RpbError: If the examples are too few for the target, or if the best trial diverged.
        """
        n_read = len(task.examples)
        has_enough_examples = n_read >= _FEWEST_EXAMPLES
        choices = Choices(n_read=n_read)
        offsets = None
        if self.class_weights is not None:
            offsets = compute_weight_offsets(self.class_weights, task.classes, task.examples.labels)
        if self.target is not None and not has_enough_examples:
            raise make_too_few_error(f"{n_read} can be spared for it")
        tunes = self.effort != "none" and task.tunable and has_enough_examples
        if not tunes and self.target is None:
            return _add_offsets(choices, offsets)

        trial = self._run_trials(key, task, searches=tunes and self.effort == "search")
        if not math.isfinite(trial.validation.score):
            raise DivergedError("in the pilot")
        if tunes:
            choices = self._choose_settings(task, trial)
        if self.target is not None:
            offsets = _aim_at_target(self.target, task, trial.validation, choices)
        if tunes and offsets is not None:
            # Another threshold has another error than the one that the learning curve gave.
            error_guess = _guess_error_with_offsets(trial.validation, offsets)
            choices = dataclasses.replace(choices, error_guess=error_guess, variance_guess=None)
        return _add_offsets(choices, offsets)

    @property
    def _open_settings(self) -> frozenset[str]:
        """The settings that it may choose, since the user has not decided them."""
        return frozenset(name for name in _DECIDED_BY if _DECIDED_BY[name].isdisjoint(self.keeps))

    def _run_trials(self, key: jax.Array, task: PilotTask, *, searches: bool) -> PilotTrial:
        """The best trial of a search, or without `searches` the one of the run as it is."""
        if self.target is not None:
            folds = FOLDS  # The threshold is chosen on the validated examples, so all are used.
        elif searches:
            folds = min(FOLDS, math.ceil(_ENOUGH_VALIDATED * FOLDS / len(task.examples)))
        else:
            folds = 1
        search = PilotSearch(
            key=key,
            task=task,
            open_settings=self._open_settings,
            folds=folds,
            most_steps=self.most_steps,
        )
        return search.find_best_trial(self.models) if searches else search.try_run_as_it_is()

    def _choose_settings(self, task: PilotTask, trial: PilotTrial) -> Choices:
        """All choices but the offsets: the trial's settings, the split, and the guesses."""
        plan = task.plan
        n_read = len(task.examples)
        validation = trial.validation
        curve = _estimate_learning_curve(task, validation)
        # The loss's variance, as a part of that of a 0-1 loss with the same mean.
        dispersion = 1.0
        if task.keeps_values:
            dispersion = validation.variance / max(validation.error * (1 - validation.error), 1e-12)

        settings = dict(trial.changes)
        first_chunk = len(plan.stages[0].train)
        if "split" in self._open_settings and len(plan.stages) <= 2:
            has_statistics = settings.get("label_statistics", task.has_statistics)
            part = (
                _SMALLEST_FIRST_CHUNK_WITH_STATISTICS if has_statistics else _SMALLEST_FIRST_CHUNK
            )
            fewest = max(n_read, int(part * plan.n))
            first_chunk = curve.choose_first_chunk(plan.n, fewest, dispersion)
            settings["split"] = [first_chunk, plan.n - first_chunk]
        recipe_settings = trial.ladder.make_settings(trial.strength, first_chunk)
        settings |= select_settings(recipe_settings, self._open_settings)

        error_guess = round(float(curve.predict_error(first_chunk)), 6)
        variance_guess = None
        if task.keeps_values:
            variance_guess = round(dispersion * error_guess * (1 - error_guess), 8)
        return Choices(
            n_read=n_read, settings=settings, error_guess=error_guess, variance_guess=variance_guess
        )


def _estimate_learning_curve(task: PilotTask, validation: Validation) -> LearningCurve:
    """The learning curve through the error that cross-validation measured."""
    if task.loss.name == ZERO_ONE.name and not task.keeps_values:
        _, class_counts = np.unique(validation.labels, return_counts=True)
        baseline = 1 - class_counts.max() / len(validation.labels)
    else:
        # The loss of a constant answer is not known, so the task never counts as nearly solved.
        baseline = validation.error
    n_train = count_fold_training_examples(len(task.examples))
    return LearningCurve.estimate(n_train, validation.error, validation.training_error, baseline)


def _aim_at_target(
    target: str, task: PilotTask, validation: Validation, choices: Choices
) -> np.ndarray:
    """Offsets of the logits with which the last stage is likely to prove the target."""
    assert task.classes is not None
    if "split" in choices.settings:
        _, n_eval = choices.settings["split"]
    else:
        n_eval = len(task.plan.stages[-1].evaluate or ())
    return choose_target_offsets(
        parse_target_aim(target, task.classes),
        task.classes,
        validation.outputs,
        validation.labels,
        n_eval,
        _estimate_claim_nats(task.plan),
    )


def _estimate_claim_nats(plan: Plan) -> float:
    """About how large n · kl(observed rate ‖ bound) will be for a claim under this plan.

    That is what the claim's bound pays for its share of δ and for its inequality.
    """
    ledger = plan.ledger
    last_stage = plan.stages[-1]
    n_claims = plan.questions.count if plan.questions else 1
    confidence_term = math.log(2 * n_claims / (ledger.delta + ledger.delta_mc))
    if last_stage.deterministic:
        return confidence_term - 1  # The exact binomial tail is narrower than the kl bound.
    if last_stage.loss_bets is not None:
        return confidence_term + 1.5
    # The kl inequality pays ln(2√n) more, and as much again for its draws and its KL.
    return 3 * (confidence_term + math.log(2 * math.sqrt(plan.n)))


def _guess_error_with_offsets(validation: Validation, offsets: np.ndarray) -> float:
    """The validated error once the logits are moved, smoothed so that it is neither 0 nor 1."""
    is_wrong = np.argmax(validation.outputs + offsets, axis=1) != validation.labels
    return (float(is_wrong.sum()) + 1) / (len(is_wrong) + 2)


def _add_offsets(choices: Choices, offsets: np.ndarray | None) -> Choices:
    """The choices with these offsets, if there are any, rounded as they will be stored."""
    if offsets is None:
        return choices
    return dataclasses.replace(choices, offsets=tuple(offsets.round(4).tolist()))
