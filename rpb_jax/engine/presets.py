"""Presets: functions that return a `RunConfig` for a problem of a given size and shape.

They never look at an example. `train(preset=name)` calls the one of that name.

The numbers of `fast` and `tight` were tuned on the training examples of MNIST and Fashion-MNIST,
and on the tuning half of the benchmark's tables. Those of `paper` and `neurips` are the authors'.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from rpb_jax.base.errors import RpbError
from rpb_jax.data import Backbone, Encoder
from rpb_jax.engine import tuning
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.pilot import Pilot
from rpb_jax.training.recipe import Recipe

# A model with this many fresh layers counts as deep, and is trained in another way.
_DEEP_LAYERS = 4
# Inputs wider than this are more likely measurements of one kind than a table's columns.
_WIDE_INPUTS = 256
# Wide data with more classes than this count as such measurements even in a table.
_MANY_CLASSES = 20
# With more inputs than this, a wide hidden layer is too slow to try.
_MOST_INPUTS_OF_WIDE_MLP = 1024
# Inputs count as images if their first two axes have at least this many entries.
_SMALLEST_IMAGE_SIDE = 16
# From this many examples on, `fast` takes larger batches and `tight` a larger first chunk.
_LARGE_SAMPLE = 5000

# The most stages of `fast`, as in the paper. Each chunk is twice as large as the one before.
_MOST_FAST_STAGES = 8
# On a few dozen rows a network narrows down on the wrong weights, and later stages must pay to
# leave them. So with rows of numbers, the first chunk has about this many.
_FIRST_CHUNK_OF_ROWS = 200
# A deep model memorises a few dozen examples, and a regression must shed nearly all of its noise.
# Neither has variance left to learn with later, so they start on about this many.
_FIRST_CHUNK_OF_DEEP_MODELS = 600

# Limits of a pilot's work: the numbers that it holds, and its steps times the inputs of a row.
_PILOT_NUMBERS = 2**26
_PILOT_STEPS_TIMES_WIDTH = 1_000_000
# Limits of the examples that all steps of `tight`'s network go through. On large tables more
# passes gave a classifier no lower bound.
_MOST_EXAMPLES_SEEN = 300_000
_MOST_EXAMPLES_SEEN_IN_REGRESSION = 1_000_000
_FEWEST_PASSES = 5
_MOST_PASSES = 40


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
        mapping = encoder.mapping
        columns = set(encoder.columns or ())
        # A feature map makes all inputs if there are no columns, or only columns of free text.
        is_all_mapped = mapping is not None and columns <= set(mapping.text_columns)
        feature_map = encoder.feature_map or {}
        return cls(
            n=n,
            # A table's first rows may share no category, though its first chunk will.
            input_shape=tuple(max(size, 1) for size in encoder.input_shape),
            name=name,
            num_classes=None if encoder.classes is None else len(encoder.classes),
            is_table=encoder.columns is not None,
            is_embedded=is_all_mapped and feature_map["kind"] == Backbone.kind,
            is_text=is_all_mapped and bool(columns),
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
        return len(self.input_shape) >= 2 and min(self.input_shape[:2]) >= _SMALLEST_IMAGE_SIDE


def fast(problem: Problem, method: str = "recursive") -> RunConfig:
    """A short training, with the paper's bound for every stage. It is the default but for tables.

    It has up to eight stages that double in size, with equal shares of δ, split-kl and γ = ½. A
    regression, or a model of four layers or more, gets fewer stages and longer steps. The model is
    "edges" for images, whose first two axes each have at least 16 entries; "linear" for a
    backbone's features; and otherwise "mlp", with up to 8 bins for each number.
    """
    if problem.is_images:
        model = "edges"
    elif problem.is_embedded:
        model = "linear"
    else:
        model = "mlp"
    return RunConfig(
        preset="fast",
        model=model,
        bins=8 if _can_have_bins(problem) else 0,
        method=method,
        stages=_count_fast_stages(problem) if method == "recursive" else None,
        recipe=_make_fast_recipe(problem, method),
    )


def _can_have_bins(problem: Problem) -> bool:
    """Whether numbers may be spread over bins. A user's own model expects one input for each."""
    return problem.is_flat and not problem.own_model


def _loses_variance_early(problem: Problem) -> bool:
    """Whether the first stages leave the weights little variance: in deep models, or regression."""
    return problem.fresh_layers >= _DEEP_LAYERS or problem.is_standard_regression


def _count_fast_stages(problem: Problem) -> int:
    """As many stages of doubling size as leave the first chunk enough examples."""

    def count_stages_from(first_chunk: int) -> int:
        return 1 + round(math.log2(problem.n / first_chunk))

    # This leaves the first chunk a few dozen examples.
    stages = max(1, min(_MOST_FAST_STAGES, round(math.log2(problem.n / 16))))
    if problem.is_flat:
        stages = min(stages, max(3, count_stages_from(_FIRST_CHUNK_OF_ROWS)))
    if _loses_variance_early(problem):
        stages = min(stages, max(2, count_stages_from(_FIRST_CHUNK_OF_DEEP_MODELS)))
    return stages


def _make_fast_recipe(problem: Problem, method: str) -> Recipe:
    """A few passes for each stage, over its own chunk and the earlier ones."""
    recipe = Recipe(
        epochs=4,
        min_steps=400,
        batch_size=256 if problem.n >= _LARGE_SAMPLE else 128,
        revisit=True,
        kl_discount=0.8,
        weight_decay=0.1,
    )
    is_built_in_classifier = problem.num_classes is not None and not problem.own_model
    is_narrow_table = problem.is_table and math.prod(problem.input_shape) <= _WIDE_INPUTS
    # In a recursion each stage goes on from the last, so each can be shorter.
    may_be_short = is_built_in_classifier and method == "recursive"
    if may_be_short and problem.is_images:
        recipe = dataclasses.replace(recipe, epochs=3)
    elif may_be_short and is_narrow_table:
        # So few inputs are learnt in half the steps, for a bound that is under 1% higher.
        recipe = dataclasses.replace(recipe, min_steps=200, point_min_steps=400, learning_rate=0.04)
    if problem.is_standard_regression and not problem.own_model:
        recipe = dataclasses.replace(recipe, prior_scale=4.0)
    elif problem.is_standard_regression and problem.fresh_layers < _DEEP_LAYERS:
        # Each of so few weights must go far to give the target's whole size.
        recipe = dataclasses.replace(recipe, point_learning_rate=0.01, point_min_steps=1000)
    if _loses_variance_early(problem):
        # So the early stages may go far. Steps are in units of the prior's σ, which is small in a
        # deep model's hidden layers.
        recipe = dataclasses.replace(recipe, kl_discount=0.4, learning_rate=0.06)
    return recipe


def tight(problem: Problem, method: str = "recursive") -> RunConfig:
    """The lowest bound: the preset for your own data.

    One network is fitted on a first chunk, with settings that a pilot chooses inside that chunk.
    The second stage trains a narrow distribution around it on the rest, and gets all of δ.
    It uses the betting inequality with γ = 0. With one stage, or a share for the first, give a
    wider `prior_std`. The method "holdout" certifies the first network instead.

    The pilot cross-validates in the first half of the shuffled examples, 8,000 at most. It leaves
    the settings that you give alone, and needs at least 40 examples. It chooses:

    - the model, among "linear", "mlp" and "wide_mlp", its penalty, and whether it does better
      without label statistics; or, for your own model or loss, how long to train;
    - where the first chunk ends, between 50% and 85%: late if more examples seem to help;
    - a guess of the error, on which the bets are centred.

    For images the model is "wide_edges", and the pilot makes only the last two choices. Images are
    shifted at random in training, and their labels are smoothed. A table's numbers get up to 24
    bins, and a penalty on each input's weights (the group lasso) switches off those that do not
    help. Your own model gets no bins and no label statistics.
    """
    # The pilot may move this split.
    first_part = 0.7 if problem.n >= _LARGE_SAMPLE else 0.5
    model, recipe, pilot = _choose_first_network(problem, max(1, round(first_part * problem.n)))
    accounting: tuning.Settings = {}
    if method != "holdout":
        accounting["inequality"] = "betting"
    if method != "uninformed":
        accounting["split"] = (first_part, 1 - first_part)
    if method in ("recursive", "informed", "informed_excess"):
        # A warm start needs only a narrow prior around it, from which the last stage hardly moves.
        recipe = dataclasses.replace(
            recipe, warm_start=True, prior_scale=0.02, output_noise=0.03, epochs=2, min_steps=150
        )
        accounting["draws"] = 30
    if method == "recursive":
        # A bound on the first stage would take examples and δ, which γ > 0 does not make up for.
        accounting["shares"] = (0, 1)
        accounting["gamma"] = 0.0
    return RunConfig(
        preset="tight",
        model=model,
        bins=24 if _can_have_bins(problem) else 0,
        encode_first_chunk=True,
        label_statistics=problem.is_table and not problem.own_model,
        pilot=pilot,
        untouched_share=_choose_untouched_share(problem.n),
        method=method,
        recipe=recipe,
        **accounting,
    )


def _choose_untouched_share(n: int) -> float:
    """The share of δ for testing a pretrained model just as it was given.

    The fewer the examples, the less likely training is to beat that model.
    """
    if n < 200:
        return 0.8
    if n < 2000:
        return 0.5
    return 0.25


class _FirstNetwork(NamedTuple):
    """How `tight` fits its first network: the built-in model, the recipe, and their pilot."""

    model: str
    recipe: Recipe
    pilot: Pilot


def _choose_first_network(problem: Problem, n_train: int) -> _FirstNetwork:
    """The settings that fit one network best on `n_train` examples of this problem."""
    recipe = Recipe(
        epochs=4,
        point_epochs=_MOST_PASSES,
        point_learning_rate=0.002,
        min_steps=500,
        point_min_steps=500,
        weight_decay=0.1,
    )
    examples_that_fit = _PILOT_NUMBERS // math.prod(problem.input_shape)
    pilot = Pilot(most_examples=max(100, min(8000, examples_that_fit)))
    # For inputs with several axes the pilot trains once, briefly, for the split and its guess.
    brief_pilot = dataclasses.replace(pilot, effort="glance", most_steps=150)
    if problem.is_images:
        return _FirstNetwork("wide_edges", _adapt_to_images(recipe, problem), brief_pilot)
    if not problem.is_flat:
        return _FirstNetwork("mlp", recipe, brief_pilot)
    if problem.own_model:
        return _FirstNetwork("mlp", recipe, pilot)
    if problem.num_classes is None:
        return _choose_regressor_of_rows(n_train, recipe, pilot)
    return _choose_classifier_of_rows(problem, n_train, recipe, pilot)


def _adapt_to_images(recipe: Recipe, problem: Problem) -> Recipe:
    """Shifts images by a 28th of their side, one pixel for MNIST's, and smooths their labels."""
    recipe = dataclasses.replace(
        recipe,
        shift=round(min(problem.input_shape[:2]) / 28),
        label_smoothing=0.1 if problem.num_classes else 0.0,
    )
    if problem.own_model:
        return recipe
    return dataclasses.replace(recipe, point_epochs=20, point_learning_rate=0.003, batch_size=256)


def _count_passes(n_train: int, most_examples_seen: int) -> int:
    """The passes over `n_train` examples: as many as that limit allows, within a fixed range."""
    return max(_FEWEST_PASSES, min(_MOST_PASSES, most_examples_seen // n_train))


def _choose_regressor_of_rows(n_train: int, recipe: Recipe, pilot: Pilot) -> _FirstNetwork:
    """Adapts the recipe and the pilot to the built-in regression on rows of numbers."""
    recipe = dataclasses.replace(
        recipe,
        point_learning_rate=0.02,
        point_epochs=_count_passes(n_train, _MOST_EXAMPLES_SEEN_IN_REGRESSION),
        point_min_steps=2000,
        weight_decay=0.0,  # The ladder's penalties take its place.
        **tuning.REGRESSION_LADDERS["mlp"].make_default_settings(n_train),
    )
    return _FirstNetwork("mlp", recipe, dataclasses.replace(pilot, most_steps=800))


def _choose_classifier_of_rows(
    problem: Problem, n_train: int, recipe: Recipe, pilot: Pilot
) -> _FirstNetwork:
    """Adapts the recipe and the pilot to the built-in classifiers of rows of numbers."""
    models = _list_candidate_models(problem)
    default_model = models[0]
    recipe = dataclasses.replace(
        recipe,
        point_learning_rate=0.02 if models == ("mlp",) else 0.01,
        point_epochs=_count_passes(n_train, _MOST_EXAMPLES_SEEN),
        point_min_steps=1000,
        weight_decay=0.0,  # The ladder's penalties take its place.
        **tuning.CLASSIFIER_LADDERS[default_model].make_default_settings(n_train),
    )
    trial_steps = pilot.most_steps
    if "mlp" in models:
        # Shorter trials on wide rows save time, and raised no bound in tuning.
        affordable_steps = _PILOT_STEPS_TIMES_WIDTH // math.prod(problem.input_shape)
        trial_steps = max(trial_steps // 4, min(trial_steps, affordable_steps))
    pilot = dataclasses.replace(pilot, models=models, most_steps=trial_steps)
    return _FirstNetwork(default_model, recipe, pilot)


def _list_candidate_models(problem: Problem) -> tuple[str, ...]:
    """The built-in models that the pilot cross-validates on flat inputs. The first is the default.

    The pilot is the search for settings that `tight` makes on the first examples.
    """
    width = math.prod(problem.input_shape)
    is_wide = width > _WIDE_INPUTS
    is_wide_array = is_wide and not problem.is_table
    is_wide_with_many_classes = is_wide and (problem.num_classes or 0) > _MANY_CLASSES
    models = []
    if is_wide or problem.is_embedded or problem.is_text:
        models.append("linear")
    # Where every input matters a little. On sentence embeddings with many classes, a wide hidden
    # layer errs less than any linear model.
    are_inputs_alike = problem.is_embedded or is_wide_array or is_wide_with_many_classes
    if are_inputs_alike and width <= _MOST_INPUTS_OF_WIDE_MLP:
        models.append("wide_mlp")
    # This model has a penalty on each input, which suits data of which a few inputs matter much.
    if not (problem.is_embedded or problem.is_text or is_wide_with_many_classes):
        models.append("mlp")
    return tuple(models)


def paper(problem: Problem, method: str = "recursive") -> RunConfig:
    """The networks and the recipe of the paper's first version.

    There are 6 stages of 50 epochs, each trained on the excess loss by McAllester's form of
    equation (4). It uses SGD with the rate 0.005 and the momentum 0.95, batches of 250 with one
    draw of the weights each, σ₀ = 0.03, c₁ = c₂ = 3 and p_min = 10⁻⁵. Fashion-MNIST gets the
    convolutional network, and other data the dense one, of 784-600-600-600-10 units on MNIST.

    Details that the paper leaves out are from the authors' code, github.com/pyijiezhang/rpb.
    Four things differ from that code:

    - The reference's surrogate loss is drawn ahead, four times for each example, and not once for
      each batch. Its expectation is the same.
    - Every layer is sampled in measuring. Their later code leaves out the dense network's last
      layer, which lowers the bound but measures another classifier than the one whose KL is paid.
    - The method "informed_excess" spends δ, where theirs spends 1.5δ.
    - Under that method the rate falls to 0 along a cosine. At their constant rate the error swings
      by three points from one epoch to the next, and the last step is what is certified.
    """
    recipe = Recipe(
        surrogate="paper",
        objective="mcallester",
        excess="always",
        optimizer="sgd",
        learning_rate=0.005,
        point_learning_rate=0.005,
        schedule="cosine" if method == "informed_excess" else "constant",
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
    """The recipe of the paper's final version, at NeurIPS 2024.

    It differs from `paper` in having 8 stages of 200 epochs, the rate 0.001, c₁ = c₂ = 5, a first
    stage that trains on the plain loss, and a cross-entropy that mixes p_min into the softmax in
    place of clamping at it.
    """
    # The rate is that of the authors' command for their tables, and not their appendix's.
    config = paper(problem, method).with_settings(
        surrogate="neurips", excess="later", epochs=200, learning_rate=0.001
    )
    stages = min(8, problem.n) if method == "recursive" else None
    return dataclasses.replace(config, preset="neurips", stages=stages)


_PRESETS: dict[str, Callable[[Problem, str], RunConfig]] = {
    "fast": fast,
    "tight": tight,
    "paper": paper,
    "neurips": neurips,
}
# For each preset, the built-in models that it has in a size of its own, by their short names.
_PAPER_MODELS = {"mlp": "paper_mlp", "cnn": "paper_cnn"}
_MODELS_BY_PRESET = {
    "paper": _PAPER_MODELS,
    "neurips": _PAPER_MODELS,
    "tight": {"edges": "wide_edges"},
}


def make_preset_config(name: str, problem: Problem, method: str) -> RunConfig:
    """The config that the named preset gives this problem. An unknown name is refused."""
    if not isinstance(name, str) or name not in _PRESETS:
        raise RpbError(f"preset must be one of {', '.join(_PRESETS)}, not {name!r}")
    return _PRESETS[name](problem, method)


def make_stream_config(name: str, problem: Problem) -> RunConfig:
    """The named preset's model and recipe for one batch of a stream, of `problem.n` examples."""
    config = make_preset_config(name, problem, "recursive")
    if name in ("paper", "neurips"):
        return config
    min_steps = min(200, 10 * problem.n)
    if name == "tight" and problem.is_images and not problem.own_model:
        # So wide a network gets its bounds from later batches alone, and learns best unhindered.
        recipe = dataclasses.replace(
            config.recipe,
            ignore_kl=True,
            output_noise=0.0,
            prior_scale=0.1,
            point_epochs=10,
            point_min_steps=min_steps,
            point_learning_rate=0.002,
            batch_size=128,
        )
    else:
        # Later batches bound a stage without its KL, so the KL need only keep it from forgetting.
        recipe = Recipe(epochs=10, min_steps=min_steps, kl_weight=0.1, shift=config.recipe.shift)
    return dataclasses.replace(config, recipe=recipe)


def get_stream_budget_defaults(name: str) -> tuning.Settings:
    """The named preset's defaults for what a stream declares before its first batch."""
    return {"inequality": "betting"} if name == "tight" else {}


def expand_model_name(preset: str | None, name: str) -> str:
    """What a built-in model's short name stands for under a preset, as "paper_mlp" for "mlp"."""
    if preset not in _MODELS_BY_PRESET:
        return name
    return _MODELS_BY_PRESET[preset].get(name, name)
