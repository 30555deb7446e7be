"""The types of the arguments that `train` and its like take.

They are for editors and type checkers. What a setting means is said by `RunConfig`, `Recipe`,
`Pilot` or `ReadOptions`, which also check its value. A value of None counts as not given.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import optax

from rpb_jax.certificates.plan import Plan, PriorGrid
from rpb_jax.data import Backbone, Dataset
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.data.read_keywords import DataKeywords
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.pilot import Pilot
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.training.learner import Learner
from rpb_jax.training.losses import Loss
from rpb_jax.training.recipe import Recipe

# A data set's name, a file, a `Dataset`, `(x, y)` or `(x, y, x_test, y_test)`.
DataLike = str | os.PathLike[str] | Dataset | Sequence[Any]
# A built-in model's name, "package.module:factory", a `Model`, or a Flax module, function or
# factory, all of which are callable.
ModelLike = str | Model | Callable[..., Any]
# A learner, or a class or function that makes one of the network.
LearnerLike = Learner | Callable[[Network], Learner]
FeatureMapLike = FeatureMap | Callable[..., Any]
# A backbone, or its name or folder.
BackboneLike = Backbone | str | os.PathLike[str]


class RecipeKeywords(TypedDict, total=False):
    """A whole `Recipe`, and each of its fields. A field wins over the recipe."""

    recipe: Recipe | None
    surrogate: str | Callable[..., Any] | None
    objective: str | Callable[..., Any] | None
    excess: str | None
    optimizer: str | optax.GradientTransformation | None
    learning_rate: float | optax.Schedule | None
    point_learning_rate: float | optax.Schedule | None
    weight_decay: float | None
    sparsity: float | None
    ridge: float | None
    dropout: float | None
    label_smoothing: float | None
    schedule: str | optax.Schedule | None
    parameterization: str | None
    prior_std: float | None  # Here None is a value: each array gets a σ₀ of its own.
    prior_scale: float | None
    epochs: int | None
    point_epochs: int | None
    min_steps: int | None
    point_min_steps: int | None
    batch_size: int | None
    sample_activations: bool | None
    revisit: bool | None
    kl_weight: float | None
    kl_discount: float | None
    warm_start: bool | None
    output_noise: float | None
    ignore_kl: bool | None
    bfloat16: bool | None
    shift: int | None
    augment: Callable[..., Any] | None
    posterior: str | Callable[..., Any] | None
    per_stage: Mapping[int, Mapping[str, Any]] | None


class BoundKeywords(TypedDict, total=False):
    """What runs and streams both say of their bounds. `confidence` stands for both deltas."""

    confidence: float | None
    delta: float | None
    delta_mc: float | None
    draws: int | None
    gamma: float | Sequence[float] | None
    inequality: str | None
    classifier: str | None


class ModelKeywords(TypedDict, total=False):
    """The fields of `Model` that may be given beside it, and a backbone in front of it."""

    frozen: str | Sequence[str] | None
    never_saw_data: bool | None
    backbone: BackboneLike | None


class ProcessKeywords(TypedDict, total=False):
    """How the processes of one run find each other. See `backend.processes.join`."""

    coordinator: str | None
    num_processes: int | None
    process_id: int | None
    cluster: str | None


class TrainSettings(
    RecipeKeywords, BoundKeywords, ModelKeywords, ProcessKeywords, DataKeywords, total=False
):
    """The `**settings` of `train`: all its keywords but those that its signature names."""

    dataset: DataLike | None  # The flag's name for `data`.
    sample_size: int | None
    bins: int | None
    encode_first_chunk: bool | None
    label_statistics: bool | None
    pilot: Pilot | None
    stages: int | None
    split: str | Sequence[float] | None
    shares: Sequence[float] | None
    reference_share: float | None
    prior_grid: PriorGrid | bool | None
    best_of: int | None
    untouched_share: float | None
    metrics: str | Sequence[str] | None
    answered_error: float | None
    coverage: float | None
    class_weights: str | Mapping[Any, float] | None
    target: str | None


class ChoiceKeywords(TypedDict, total=False):
    """The keywords that the signature of `train` names and that a stream takes too."""

    preset: str | None
    seed: int | None
    classes: Sequence[Any] | None
    scaling: str | None
    feature_map: FeatureMapLike | None


class TrainKeywords(TrainSettings, ChoiceKeywords, total=False):
    """Every keyword of `train` but `workdir` and `progress`, for functions that pass them on."""

    method: str | None
    plan: Callable[..., Plan] | None
    loss: Loss | str
    config: RunConfig | None
    learner: LearnerLike | None


class UpdateKeywords(
    RecipeKeywords, BoundKeywords, ModelKeywords, ChoiceKeywords, DataKeywords, total=False
):
    """The `**settings` of `update_stored`."""

    horizon: int | None
