"""Presets: a model, a plan and a recipe that go together.

They may depend on the data's size and shape, and on the name of a published data set. They never
look at an example.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rpb_jax.certificates import methods
from rpb_jax.certificates.plan import Plan
from rpb_jax.errors import RpbError
from rpb_jax.training.recipe import Recipe

METHODS: dict[str, Callable[..., Plan]] = {
    "recursive": methods.recursive,
    "uninformed": methods.uninformed,
    "informed": methods.informed,
    "informed_excess": methods.informed_excess,
    "holdout": methods.holdout,
}


class Task(NamedTuple):
    """All that a preset may know of the data."""

    name: str
    n: int
    n_reserved: int
    input_shape: tuple[int, ...]

    @property
    def is_images(self) -> bool:
        return len(self.input_shape) >= 2 and min(self.input_shape[:2]) >= 16


class Preset(NamedTuple):
    """Defaults. `plans` has arguments by method; `models` says what a stock name stands for."""

    model: str
    recipe: Recipe
    plans: Mapping[str, Mapping[str, Any]]
    models: Mapping[str, str] = {}


def _paper(task: Task, method: str) -> Preset:
    recipe = Recipe(
        surrogate="paper",
        objective="mcallester",
        excess="always",
        optimizer="sgd",
        learning_rate=0.005,
        point_learning_rate=0.005,
        schedule="constant",
        parameterization="softplus",
        prior_std=0.03,
        epochs=50,
        point_epochs=50,
        batch_size=250,
        sample_activations=False,
    )
    model = "cnn" if task.name == "fashion_mnist" else "mlp"
    plans = {"recursive": {"stages": min(6, task.n)}}
    return Preset(model, recipe, plans, {"mlp": "paper_mlp", "cnn": "paper_cnn"})


def _neurips(task: Task, method: str) -> Preset:
    paper = _paper(task, method)
    recipe = dataclasses.replace(
        paper.recipe, surrogate="neurips", excess="later", epochs=200, point_epochs=200
    )
    return paper._replace(recipe=recipe, plans={"recursive": {"stages": min(8, task.n)}})


def _fast(task: Task, method: str) -> Preset:
    recipe = Recipe(
        epochs=4,
        min_steps=400,
        batch_size=256 if task.n >= 5000 else 128,
        revisit=True,
        kl_discount=0.8,
        weight_decay=0.1,
    )
    # As many stages as leave the first chunk a few dozen examples, and at most the paper's 8.
    stages = max(1, min(8, round(math.log2(task.n / 16))))
    return Preset("edges" if task.is_images else "mlp", recipe, {"recursive": {"stages": stages}})


def _tight(task: Task, method: str) -> Preset:
    recipe = Recipe(
        epochs=4, point_epochs=40, point_learning_rate=0.002, min_steps=500, weight_decay=0.1
    )
    if task.is_images:
        recipe = dataclasses.replace(recipe, shift=round(min(task.input_shape[:2]) / 14))
    # A warm start needs only a narrow prior around it; without one the prior must reach far.
    if method in ("recursive", "informed", "informed_excess"):
        recipe = dataclasses.replace(recipe, warm_start=True, prior_scale=0.02)
    # A small data set keeps more of itself for evaluation, where it is short of examples.
    fitted = 0.7 if task.n >= 5000 else 0.5
    split = {"split": (fitted, 1 - fitted)}
    plans = {name: {**split, "draws": 30} for name in ("informed", "informed_excess")}
    plans["recursive"] = {**plans["informed"], "shares": (0, 1), "gamma": 0.0}
    plans["holdout"] = dict(split)
    return Preset("wide_edges" if task.is_images else "mlp", recipe, plans, {"edges": "wide_edges"})


PRESETS = {"fast": _fast, "tight": _tight, "paper": _paper, "neurips": _neurips}


def preset_for(name: str, task: Task, method: str) -> Preset:
    """The preset's defaults for this task and method."""
    for what, value, known in (("preset", name, PRESETS), ("method", method, METHODS)):
        if value not in known:
            raise RpbError(f"{what} must be one of {', '.join(known)}, not {value!r}")
    return PRESETS[name](task, method)


def stream_preset_for(name: str, task: Task) -> Preset:
    """The preset's defaults for one batch of a stream."""
    preset = preset_for(name, task, "recursive")
    if name in ("paper", "neurips"):
        return preset
    # Later batches bound a stage without its KL, so the KL need only keep it from forgetting.
    recipe = Recipe(
        epochs=10, min_steps=min(200, 10 * task.n), kl_weight=0.1, shift=preset.recipe.shift
    )
    return preset._replace(recipe=recipe)


def recipe_with(preset: Preset, settings: Mapping[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """The preset's recipe with the settings that belong to it, and the other settings."""
    names = {field.name for field in dataclasses.fields(Recipe)}
    own = {name: value for name, value in settings.items() if name in names}
    if "epochs" in own:
        # The passes that were asked for are the passes made.
        own = {"min_steps": 0, "point_epochs": own["epochs"], **own}
    rest = {name: value for name, value in settings.items() if name not in names}
    return dataclasses.replace(preset.recipe, **own), rest


def plan_with(preset: Preset, task: Task, method: str, settings: Mapping[str, Any]) -> Plan:
    """The preset's plan with these settings. One that the method would ignore is refused."""
    accepted = set(inspect.signature(METHODS[method]).parameters) - {"n", "n_reserved"}
    for name in settings:
        if name not in accepted:
            raise RpbError(
                f"the method {method} has no setting {name}; it takes {', '.join(sorted(accepted))}"
            )
    defaults = dict(preset.plans.get(method, {}))
    # Defaults that are tied to a number of stages give way when the user sets another.
    if not isinstance(settings.get("split", ""), str):
        defaults.pop("stages", None)
    if "stages" in settings and "split" not in settings and settings["stages"] != 2:
        defaults.pop("split", None)
    if "shares" in defaults and settings.keys() & {"stages", "split"}:
        split = settings.get("split", "")
        stages = settings.get("stages", 2) if isinstance(split, str) else len(split)
        defaults["shares"] = (0,) * (stages - 1) + (1,)
        if isinstance(split, str):
            defaults["stages"] = stages
    return METHODS[method](task.n, n_reserved=task.n_reserved, **{**defaults, **settings})
