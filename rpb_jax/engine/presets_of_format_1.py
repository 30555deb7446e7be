"""The presets that runs and streams of format 1 were started with. Resuming one needs them."""

import dataclasses
import math
from typing import Any

from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.problem import Problem
from rpb_jax.training.recipe import Recipe


def fast(problem: Problem, method: str) -> RunConfig:
    size = 256 if problem.n >= 5000 else 128
    recipe = Recipe(
        epochs=4, min_steps=400, batch_size=size, revisit=True, kl_discount=0.8, weight_decay=0.1
    )
    stages = max(1, min(8, round(math.log2(problem.n / 16)))) if method == "recursive" else None
    model = "edges" if problem.is_images else "mlp"
    return RunConfig(preset="fast", model=model, method=method, stages=stages, recipe=recipe)


def tight(problem: Problem, method: str) -> RunConfig:
    shift = round(min(problem.input_shape[:2]) / 14) if problem.is_images else 0
    recipe = Recipe(
        epochs=4,
        point_epochs=40,
        point_learning_rate=0.002,
        min_steps=500,
        weight_decay=0.1,
        shift=shift,
    )
    fitted = 0.7 if problem.n >= 5000 else 0.5
    plan: dict[str, Any] = {} if method == "uninformed" else {"split": (fitted, 1 - fitted)}
    if method in ("recursive", "informed", "informed_excess"):
        recipe = dataclasses.replace(recipe, warm_start=True, prior_scale=0.02)
        plan |= {"draws": 30} | ({"shares": (0, 1), "gamma": 0.0} if method == "recursive" else {})
    model = "wide_edges" if problem.is_images else "mlp"
    return RunConfig(preset="tight", model=model, method=method, recipe=recipe, **plan)


def for_stream(config: RunConfig, problem: Problem) -> RunConfig:
    steps = min(200, 10 * problem.n)
    recipe = Recipe(epochs=10, min_steps=steps, kl_weight=0.1, shift=config.recipe.shift)
    return dataclasses.replace(config, recipe=recipe)


PRESETS = {"fast": fast, "tight": tight}
