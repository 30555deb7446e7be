"""Presets: functions that return a `RunConfig` for a problem of a given size and shape.

They never look at an example. `train(preset=name)` calls the one of that name.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.data import Backbone, Encoder
from rpb_jax.engine import tuning
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.pilot import Pilot
from rpb_jax.training.recipe import Recipe

# A model with this many layers is trained in another way.
_DEEP = 4
# Inputs wider than this are more likely measurements of one kind than a table's columns.
_WIDE = 256
# Limits of work: what a pilot holds and trains, and the examples that all steps go through.
_PILOT_NUMBERS = 2**26
_PILOT_STEPS_TIMES_WIDTH = 1_000_000
_MOST_EXAMPLES_SEEN = 1_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """The size and shape of a task.

    Attributes:
      n: The number of examples.
      input_shape: The shape of one input, plainly encoded.
      name: The data set's name.
      num_classes: The number of classes; None for a regression.
      is_table: Whether the inputs are named columns.
      is_embedded: Whether the inputs are a pretrained backbone's features, and nothing else.
      is_text: Whether the inputs are columns of free text, and nothing else.
      own_model: Whether the model or its weights are the user's, and expect the inputs as they are.
      fresh_layers: How many layers of the user's own model are trained from a random start.
    """

    n: int
    input_shape: tuple[int, ...]
    name: str = "arrays"
    num_classes: int | None = 2
    is_table: bool = False
    is_embedded: bool = False
    is_text: bool = False
    own_model: bool = False
    fresh_layers: int = 0

    @classmethod
    def of(cls, encoder: Encoder, n: int, name: str, *, own_model: bool = False) -> "Problem":
        """The problem that n examples with this encoding pose."""
        mapping, columns = encoder.mapping, set(encoder.columns or ())
        is_mapped = mapping is not None and columns <= set(mapping.text_columns)
        return cls(
            n=n,
            # A table's first rows may share no category, though its first chunk will.
            input_shape=tuple(max(size, 1) for size in encoder.input_shape),
            name=name,
            num_classes=None if encoder.classes is None else len(encoder.classes),
            is_table=encoder.columns is not None,
            is_embedded=is_mapped and (encoder.feature_map or {})["kind"] == Backbone.kind,
            is_text=is_mapped and bool(columns),
            own_model=own_model,
        )

    @property
    def is_standard_regression(self) -> bool:
        """Whether a model learns a standardized target from a random start."""
        is_fresh = not self.own_model or self.fresh_layers > 0
        return self.num_classes is None and is_fresh

    @property
    def is_flat(self) -> bool:
        """Whether an input is one row of numbers."""
        return len(self.input_shape) == 1

    @property
    def is_images(self) -> bool:
        """Whether the inputs are large enough in two directions to be taken for pictures."""
        return len(self.input_shape) >= 2 and min(self.input_shape[:2]) >= 16


def fast(problem: Problem, method: str = "recursive") -> RunConfig:
    """The default: a short training, under the paper's accounting."""
    recipe = Recipe(
        epochs=4,
        min_steps=400,
        batch_size=256 if problem.n >= 5000 else 128,
        revisit=True,
        kl_discount=0.8,
        weight_decay=0.1,
    )
    # As many stages as leave the first chunk a few dozen examples, and at most the paper's 8.
    stages = max(1, min(8, round(math.log2(problem.n / 16))))
    if problem.is_flat:
        # On a few dozen rows a network narrows down on the wrong weights, and later stages must
        # pay to leave them. So the first chunk has about 200.
        stages = min(stages, max(3, 1 + round(math.log2(problem.n / 200))))
    if problem.is_standard_regression and not problem.own_model:
        recipe = dataclasses.replace(recipe, prior_scale=4.0)
    elif problem.is_standard_regression and problem.fresh_layers < _DEEP:
        # Each of so few weights must go far to give the target's whole size.
        recipe = dataclasses.replace(recipe, point_learning_rate=0.01, point_min_steps=1000)
    if problem.fresh_layers >= _DEEP or problem.is_standard_regression:
        # A deep model memorises a few dozen examples, and a regression must shed nearly all of its
        # noise. Neither has variance left to learn with later. So they start on about 600, and
        # their early stages may go far.
        stages = min(stages, max(2, 1 + round(math.log2(problem.n / 600))))
        recipe = dataclasses.replace(recipe, kl_discount=0.4, learning_rate=0.06)
    return RunConfig(
        preset="fast",
        model="edges" if problem.is_images else "linear" if problem.is_embedded else "mlp",
        bins=_bins(problem, 8),
        method=method,
        stages=stages if method == "recursive" else None,
        recipe=recipe,
    )


def tight(problem: Problem, method: str = "recursive") -> RunConfig:
    """The lowest bound: the preset for your own data.

    One network is fitted on a first chunk, with settings that a pilot chooses inside that chunk.
    The second stage trains a narrow distribution around it on the rest, and gets all of δ.
    """
    fitted = 0.7 if problem.n >= 5000 else 0.5
    model, recipe, pilot = _one_network(problem, max(1, round(fitted * problem.n)))
    plan: dict[str, Any] = {} if method == "holdout" else {"inequality": "betting"}
    if method != "uninformed":
        plan["split"] = (fitted, 1 - fitted)
    if method in ("recursive", "informed", "informed_excess"):
        # A warm start needs only a narrow prior around it.
        recipe = dataclasses.replace(
            recipe, warm_start=True, prior_scale=0.02, output_noise=0.03, epochs=2, min_steps=150
        )
        plan |= {"draws": 30} | ({"shares": (0, 1), "gamma": 0.0} if method == "recursive" else {})
    return RunConfig(
        preset="tight",
        model=model,
        bins=_bins(problem, 24),
        encode_first_chunk=True,
        label_statistics=problem.is_table and not problem.own_model,
        pilot=pilot,
        # The fewer the examples, the less likely training is to beat a model that is given.
        untouched_share=0.8 if problem.n < 200 else 0.5 if problem.n < 2000 else 0.25,
        method=method,
        recipe=recipe,
        **plan,
    )


def _bins(problem: Problem, bins: int) -> int:
    """A model of the user's own expects one input for each number."""
    return bins if problem.is_flat and not problem.own_model else 0


def _one_network(problem: Problem, examples: int) -> tuple[str, Recipe, Pilot]:
    """The model and recipe that fit one network best on so many examples, and their pilot."""
    recipe = Recipe(
        epochs=4, point_epochs=40, point_learning_rate=0.002, min_steps=500, weight_decay=0.1
    )
    recipe = dataclasses.replace(recipe, point_min_steps=500)
    width, classes = math.prod(problem.input_shape), problem.num_classes
    pilot = Pilot(most_examples=max(100, min(8000, _PILOT_NUMBERS // width)))
    glance = dataclasses.replace(pilot, effort="glance", most_steps=150)
    if problem.is_images:
        recipe = dataclasses.replace(recipe, shift=round(min(problem.input_shape[:2]) / 28))
        recipe = dataclasses.replace(recipe, label_smoothing=0.1 if classes else 0.0)
        if not problem.own_model:
            recipe = dataclasses.replace(
                recipe, point_epochs=20, point_learning_rate=0.003, batch_size=256
            )
        return "wide_edges", recipe, glance
    is_tuned = classes is not None or problem.is_standard_regression
    if problem.own_model or not is_tuned or not problem.is_flat:
        return "mlp", recipe, pilot if problem.is_flat else glance
    if classes is None:
        recipe = dataclasses.replace(
            recipe,
            point_learning_rate=0.02,
            point_epochs=max(5, min(40, _MOST_EXAMPLES_SEEN // examples)),
            point_min_steps=2000,
            weight_decay=0.0,
            **tuning.REGRESSION_PENALTIES["mlp"].usual(examples),
        )
        return "mlp", recipe, dataclasses.replace(pilot, most_steps=800)

    models = _candidates(problem)
    recipe = dataclasses.replace(
        recipe,
        point_learning_rate=0.02 if models == ("mlp",) else 0.01,
        point_epochs=max(5, min(40, _MOST_EXAMPLES_SEEN // examples)),
        point_min_steps=1000,
        weight_decay=0.0,
        **tuning.PENALTIES[models[0]].usual(examples),
    )
    steps = pilot.most_steps
    if "mlp" in models:
        steps = max(steps // 4, min(steps, _PILOT_STEPS_TIMES_WIDTH // width))
    return models[0], recipe, dataclasses.replace(pilot, models=models, most_steps=steps)


def _candidates(problem: Problem) -> tuple[str, ...]:
    """The built-in models that a pilot compares on rows of numbers. The first is the default."""
    width = math.prod(problem.input_shape)
    is_wide, has_many_classes = width > _WIDE, (problem.num_classes or 0) > 20
    is_of_one_kind = problem.is_embedded or (is_wide and (has_many_classes or not problem.is_table))
    tried = {
        "linear": is_wide or problem.is_embedded,
        # Where every input matters a little, and so many hidden units are affordable.
        "wide_mlp": is_of_one_kind and width <= 1024,
        # With its penalty on each input, where a few of them matter much.
        "mlp": not (problem.is_embedded or problem.is_text or (is_wide and has_many_classes)),
    }
    return tuple(name for name in tried if tried[name])


def paper(problem: Problem, method: str = "recursive") -> RunConfig:
    """The networks and the recipe of the paper's first version."""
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
    return RunConfig(
        preset="paper",
        model="paper_cnn" if problem.name == "fashion_mnist" else "paper_mlp",
        method=method,
        stages=min(6, problem.n) if method == "recursive" else None,
        recipe=recipe,
    )


def neurips(problem: Problem, method: str = "recursive") -> RunConfig:
    """Those of its final version, at NeurIPS 2024."""
    # The rate is that of the authors' command for their tables, and not their appendix's.
    changes = {"surrogate": "neurips", "excess": "later", "epochs": 200, "learning_rate": 0.001}
    config = paper(problem, method).with_settings(**changes)
    stages = min(8, problem.n) if method == "recursive" else None
    return dataclasses.replace(config, preset="neurips", stages=stages)


_PRESETS: dict[str, Callable[[Problem, str], RunConfig]] = {
    "fast": fast,
    "tight": tight,
    "paper": paper,
    "neurips": neurips,
}
_PAPER_MODELS = {"mlp": "paper_mlp", "cnn": "paper_cnn"}
_SIZES = {"paper": _PAPER_MODELS, "neurips": _PAPER_MODELS, "tight": {"edges": "wide_edges"}}


def preset_for(name: str, problem: Problem, method: str) -> RunConfig:
    """The named preset."""
    if not isinstance(name, str) or name not in _PRESETS:
        raise RpbError(f"preset must be one of {', '.join(_PRESETS)}, not {name!r}")
    return _PRESETS[name](problem, method)


def stream_preset_for(name: str, problem: Problem) -> RunConfig:
    """The named preset's model and recipe for one batch of a stream."""
    config = preset_for(name, problem, "recursive")
    if name in ("paper", "neurips"):
        return config
    if name == "tight" and problem.is_images and not problem.own_model:
        # So wide a network gets its bounds from later batches alone, and learns best unhindered.
        recipe = dataclasses.replace(
            config.recipe,
            ignore_kl=True,
            output_noise=0.0,
            prior_scale=0.1,
            point_epochs=10,
            point_min_steps=min(200, 10 * problem.n),
            point_learning_rate=0.002,
            batch_size=128,
        )
        return dataclasses.replace(config, recipe=recipe)
    # Later batches bound a stage without its KL, so the KL need only keep it from forgetting.
    recipe = Recipe(
        epochs=10, min_steps=min(200, 10 * problem.n), kl_weight=0.1, shift=config.recipe.shift
    )
    return dataclasses.replace(config, recipe=recipe)


def stream_budget_for(name: str) -> dict[str, Any]:
    """The named preset's defaults for what a stream declares before its first batch."""
    return {"inequality": "betting"} if name == "tight" else {}


def built_in_model_in(preset: str | None, name: str) -> str:
    """What a built-in model's short name stands for under a preset."""
    return _SIZES.get(preset or "", {}).get(name, name)
