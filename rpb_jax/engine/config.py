"""All settings of a run, in one frozen value. Flags, keywords and `run.json` are views of it."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rpb_jax.base.arguments import (
    BelowOne,
    NaturalNumber,
    check_fields,
    check_instance,
    convert_argument,
)
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import methods
from rpb_jax.certificates.ledger import deltas_for
from rpb_jax.certificates.plan import Plan, PriorGrid
from rpb_jax.engine.pilot import Pilot
from rpb_jax.training.recipe import Recipe

METHODS: dict[str, Callable[..., Plan]] = {
    "recursive": methods.recursive,
    "uninformed": methods.uninformed,
    "informed": methods.informed,
    "informed_excess": methods.informed_excess,
    "holdout": methods.holdout,
}
# The fields that are arguments of the method.
PLAN_SETTINGS = (
    "stages",
    "split",
    "gamma",
    "shares",
    "reference_share",
    "inequality",
    "classifier",
    "prior_grid",
    "draws",
    "delta",
    "delta_mc",
)
RECIPE_SETTINGS = tuple(field.name for field in dataclasses.fields(Recipe))
# The fields of `Pilot` that may be given as settings.
PILOT_SETTINGS = ("class_weights", "target")
# The fields that ask for a threshold with a guarantee of its own.
AIM_SETTINGS = ("answered_error", "coverage")
# With fewer draws for each example, betting pays more for them than the kl inequality does.
_DRAWS_FOR_BETTING = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings of a run. A preset returns one, and `with_settings` changes it.

    A setting of the plan that is None takes the method's own default.

    Attributes:
      preset: The name of the preset that it came from, which says what size a built-in model has.
      model: A built-in model's name. A model that is passed to `train` takes its place.
      seed: Decides the shuffle and every draw, together with the data.
      sample_size: Uses only this many examples, or groups: the first of the shuffle.
      classes: The possible labels; by default those that occur.
      scaling: "auto" or "none", as for `data.prepare`. By default inputs are scaled, unless they
        are integer indices or the model brings weights that expect their own scale.
      bins: Numbers are encoded piece by piece over this many bins; 0 only scales them.
      encode_first_chunk: Whether the encoding is fitted on all the examples that no bound uses,
        instead of a small first slice.
      label_statistics: Whether a table's columns with many values also become the mean label of
        each value. They are fitted with the encoding, and so need `encode_first_chunk`.
      pilot: What the first examples may decide, such as the model and the length of training.
      method: "recursive", "uninformed", "informed", "informed_excess" or "holdout".
      stages: The number of stages T.
      split: "geometric", "uniform", or the chunks' sizes or fractions.
      gamma: The weight of the previous stage, in [0, 1]; or one for each stage.
      shares: Each stage's weight in the failure probability; 0 skips its bound.
      reference_share: The part of a stage's share that pays for a test-set bound on its reference.
      inequality: "split_kl", "bernstein" or "betting".
      classifier: "randomized", with fresh weights for each prediction; or "single", one network
        that is drawn once.
      prior_grid: Lets stage 1 choose the first prior's variance from this grid.
      draws: The classifiers drawn for each example in measuring.
      delta: The probability δ that the data mislead.
      delta_mc: The probability δ′ that the draws of classifiers mislead.
      best_of: The number of runs, all fixed beforehand and each with this δ and δ′, of which the
        best may be used. The certificate states the confidence with which all of them hold.
      untouched_share: The part of δ and δ′ that tests the model's given weights as they are. It
        applies where one fixed network is certified and the model brings all its weights.
        Under "tight" it is 0.8 below 200 examples, 0.5 below 2,000, and 0.25 above. Both bounds
        hold together, so either model may be used: the untouched one is stage 0.
      metrics: What is claimed beside the error, such as "recall" or "precision:Yes".
      answered_error: The most error among the answers, for a hold-out's model that may abstain.
      coverage: How often a hold-out's label sets, or its intervals, are to hold the truth.
      recipe: How the built-in learner trains.
    """

    preset: str | None = None
    model: str = "mlp"
    seed: int = 0
    sample_size: NaturalNumber | None = None
    classes: tuple[Any, ...] | None = None
    scaling: str | None = None
    bins: int = 0
    encode_first_chunk: bool = False
    label_statistics: bool = False
    pilot: Pilot | None = None
    method: str = "recursive"
    stages: int | None = None
    split: str | tuple[float, ...] | None = None
    gamma: float | tuple[float, ...] | None = None
    shares: tuple[float, ...] | None = None
    reference_share: float | None = None
    inequality: str | None = None
    classifier: str | None = None
    prior_grid: PriorGrid | None = None
    draws: int | None = None
    delta: float | None = None
    delta_mc: float | None = None
    best_of: int = 1
    untouched_share: BelowOne = 0.0
    metrics: tuple[str, ...] = ("error",)
    answered_error: float | None = None
    coverage: float | None = None
    recipe: Recipe = dataclasses.field(default_factory=Recipe)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.method not in METHODS:
            raise RpbError(f"method must be one of {', '.join(METHODS)}, not {self.method!r}")

    def with_settings(self, **settings: Any) -> "RunConfig":
        """Returns a copy with these settings changed.

        Other settings that would contradict them are adjusted: a number of `stages` replaces a
        list of chunks, for example. The pilot leaves the given settings alone.

        Args:
          **settings: Fields of `RunConfig`, fields of `Recipe`, `class_weights` and `target` (see
            `Pilot`), or `confidence`, which stands for `delta` and `delta_mc` together.
            None leaves a setting as it is.
        """
        settings = normalize_settings(settings)
        _check_setting_names(settings)
        recipe_changes = {}
        pilot_changes = {}
        own_changes = {}
        for name, value in settings.items():
            if name in RECIPE_SETTINGS:
                recipe_changes[name] = value
            elif name in PILOT_SETTINGS:
                pilot_changes[name] = value
            else:
                own_changes[name] = value

        recipe = own_changes.get("recipe", self.recipe)
        check_instance("recipe", recipe, Recipe)
        own_changes["recipe"] = recipe.with_settings(recipe_changes)
        changed = dataclasses.replace(self, **own_changes)

        pilot = changed.pilot
        if pilot_changes:
            pilot = dataclasses.replace(pilot or Pilot(effort="none"), **pilot_changes)
        if pilot is not None:
            changed = dataclasses.replace(changed, pilot=pilot.keeping(settings))
        return dataclasses.replace(changed, **changed._resolve_conflicts(settings))

    def plan(self, n: int, n_reserved: int = 0, error_guess: float | None = None) -> Plan:
        """Makes the method's plan. A setting that the method would ignore is refused.

        Args:
          n: The number of examples.
          n_reserved: The first examples, which no stage may be evaluated on.
          error_guess: A guess of the error from those examples alone, which centres the bets.
        """
        method = METHODS[self.method]
        accepted = inspect.signature(method).parameters
        arguments = {}
        for name in PLAN_SETTINGS:
            value = getattr(self, name)
            if not is_taken_by_method(self.method, name, value):
                takes = ", ".join(sorted(accepted.keys() & PLAN_SETTINGS))
                raise RpbError(f"the method {self.method} has no setting {name}; it takes {takes}")
            if value is not None and name in accepted:
                arguments[name] = value
        if self.inequality == "betting":
            arguments["error_guess"] = error_guess
            arguments.setdefault("draws", 1 if self.classifier == "single" else _DRAWS_FOR_BETTING)
        plan = method(n, n_reserved=n_reserved, **arguments)
        return dataclasses.replace(plan, best_of=self.best_of)

    def _resolve_conflicts(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """New values for the settings that were not given, where the given ones contradict them.

        The config must have the given values already.
        """
        changes: dict[str, Any] = {}
        # A list of chunks says how many stages there are. Of the two, the given one counts.
        chunks = self.split if isinstance(self.split, tuple) else None
        if chunks and "split" in given:
            changes["stages"] = None
        elif chunks and self.stages not in (None, len(chunks)):
            changes["split"] = None
            chunks = None

        # If all of δ went to the last stage, it goes to the new last stage.
        shares = self.shares or ()
        bounds_last_stage_only = bool(shares) and not any(shares[:-1])
        if bounds_last_stage_only and ("stages" in given or "split" in given):
            if chunks:
                n_stages = len(chunks)
                changes["stages"] = None
            else:
                n_stages = self.stages or len(shares)
                changes["stages"] = n_stages
            changes["shares"] = (0,) * (n_stages - 1) + (1,)

        if given.get("label_statistics"):
            changes["encode_first_chunk"] = True
        if given.get("classifier") == "single":
            changes["draws"] = None
        return {name: value for name, value in changes.items() if name not in given}


# Every name that `RunConfig.with_settings` takes, once the shorthands are written out.
SETTINGS = (
    *(field.name for field in dataclasses.fields(RunConfig)),
    *RECIPE_SETTINGS,
    *PILOT_SETTINGS,
)


def is_taken_by_method(method: object, name: str, value: object) -> bool:
    """Whether a method can take a setting at this value.

    It cannot if it is built in, and the setting is one of the plan that it would have to ignore.
    """
    if not isinstance(method, str) or method not in METHODS:
        return True
    if name not in PLAN_SETTINGS or value is None:
        return True
    if method == "holdout" and name == "classifier":
        return value == "single"  # That is what hold-out certifies anyway.
    return name in inspect.signature(METHODS[method]).parameters


def normalize_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings without those that are None, and with the shorthands written out.

    The shorthands are `confidence`, `prior_grid=True`, and `metrics` as one text with commas.
    """
    # For prior_std, None is a value: a σ₀ of its own for each array.
    given = {
        name: value for name, value in settings.items() if value is not None or name == "prior_std"
    }
    if "confidence" in given:
        if "delta" in given or "delta_mc" in given:
            raise RpbError("confidence stands for delta and delta_mc: give either it or them")
        confidence = convert_argument("confidence", given.pop("confidence"), float)
        given["delta"], given["delta_mc"] = deltas_for(confidence)
    if isinstance(given.get("prior_grid"), bool):
        wants_grid = given.pop("prior_grid")
        if wants_grid:
            given["prior_grid"] = PriorGrid()
    if isinstance(given.get("metrics"), str):
        given["metrics"] = given["metrics"].split(",")
    return given


def _check_setting_names(settings: Mapping[str, Any]) -> None:
    """Refuses a name that is no setting, and suggests the closest one that is."""
    unknown = [name for name in settings if name not in SETTINGS]
    if not unknown:
        return
    message = f"there is no setting {unknown[0]}"
    closest = difflib.get_close_matches(unknown[0], SETTINGS, n=1)
    if closest:
        message += f": try {closest[0]}"
    raise RpbError(message)
