"""How posteriors are trained. Fixed beforehand, no choice here can make a certificate false."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from rpb_jax.base.arguments import (
    BelowOne,
    NaturalNumber,
    NotNegative,
    Positive,
    WholeNumber,
    check_fields,
)
from rpb_jax.base.errors import RpbError
from rpb_jax.networks import Network
from rpb_jax.networks.prior_std import choose_prior_std
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.training.regularizers import Regularizers

# These settings make the first prior or span the stages, so `per_stage` cannot hold them.
_SAME_IN_ALL_STAGES = ("prior_std", "prior_scale", "posterior", "per_stage")
# The momentum of the paper's optimizer.
_SGD_MOMENTUM = 0.95

# Pairs of a stage's number and its own settings, which are pairs of a name and a value.
_SettingsByStage = tuple[tuple[int, tuple[tuple[str, Any], ...]], ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of training.

    Attributes:
      surrogate: What stands in for the 0-1 loss: "margin", the probability that the true class's
        logit falls below the best other one; or the bounded cross-entropy of the "paper" or of
        its "neurips" version; or your own `surrogate(outputs, label)` of one example.
      objective: The bound that is minimised: "kl", "mcallester", "quadratic", "lambda", or "bbb"
        (Bayes by backprop: risk + KL/n); or your own `objective(risk, epsilon)`, where epsilon is
        (KL + ln(2√n/δ))/n.
      excess: Which stages are trained on the excess over their reference instead of the plain
        loss: "never"; "later", those with a reference; "always", stage 1 too, against π_0.
      optimizer: "adam", "sgd" (with momentum 0.95), or any optax optimizer, which then brings its
        own learning rate.
      learning_rate: The step size for distributions, in the units of `parameterization`. It may
        be an optax schedule, which starts anew in each stage and takes the place of `schedule`.
      point_learning_rate: The same for single networks: h*, hold-out and warm starts.
      weight_decay: AdamW's decay for single networks. Distributions have the KL instead.
      sparsity: For single networks, a penalty on the length of each input's weights in the first
        layer (the group lasso). It switches off the inputs that do not help.
      ridge: For single networks, a penalty on half the sum of the squared weights.
      dropout: For single networks, the part of the last hidden layer that each step leaves out.
      label_smoothing: For single networks, the part of each label that is spread over all classes.
      schedule: Whether updates shrink to zero over a stage ("cosine") or stay "constant"; or a
        function of the step's number, such as an optax schedule, that multiplies them.
      parameterization: "relative" trains the mean's shift in units of the prior's σ and the log
        of σ's ratio; "softplus" trains the mean and ρ, with σ = softplus(ρ).
      prior_std: σ₀, the standard deviation of every weight under π_0. By default each array of
        weights gets its own, from `prior_scale`.
      prior_scale: σ₀ as a multiple of the spread of an array's starting values. Deep models and
        those that bring their own weights get a part of it. The last layer of a deep model gets
        more than the others, and an array that starts near constant gets a size that suits it.
      epochs: The passes over a stage's training examples.
      point_epochs: Those for a single network.
      min_steps: Small chunks get more passes, until they have had this many steps.
      point_min_steps: The same for a single network, if it differs.
      batch_size: The examples of a step.
      sample_activations: Whether dense layers get fresh noise for each example, instead of one
        draw of the weights for each batch.
      revisit: Whether a stage trains on the earlier chunks as well as on its own.
      kl_weight: A factor on the KL in the objective.
      kl_discount: A further factor for each stage that follows, since early stages matter less
        to the last bound.
      warm_start: Whether a first stage without a bound fits one network, and puts σ₀ around it.
      output_noise: If not 0, that σ₀ is narrowed until its noise moves the network's outputs by no
        more than this part of their spread among the stage's examples.
      ignore_kl: Whether every stage is trained in that way, from the mean of the one before. Its
        own bound is then vacuous. This suits a stream, whose later batches bound it without its KL.
      bfloat16: Whether the matrix products of training round their operands to bfloat16, which is
        faster on accelerators. Measuring stays in float32.
      shift: Images are moved at random by up to this many pixels, in training only.
      augment: `augment(key, example)` changes one encoded example at random, in training only.
      posterior: The family of the posteriors: "gaussian", "low_rank", a name given to
        `posteriors.register`, or a function `(key, mean, std)` that returns the first prior.
      per_stage: Other settings for some stages, such as `{1: {"epochs": 50}}`.
    """

    surrogate: Literal["margin", "paper", "neurips"] | Callable = "margin"
    objective: Literal["kl", "mcallester", "quadratic", "lambda", "bbb"] | Callable = "kl"
    excess: Literal["never", "later", "always"] = "never"
    optimizer: Any = "adam"
    learning_rate: Positive | Callable = 0.03
    point_learning_rate: Positive | Callable = 0.003
    weight_decay: NotNegative = 0.0
    sparsity: NotNegative = 0.0
    ridge: NotNegative = 0.0
    dropout: BelowOne = 0.0
    label_smoothing: BelowOne = 0.0
    schedule: Literal["cosine", "constant"] | Callable = "cosine"
    parameterization: Literal["relative", "softplus"] = "relative"
    prior_std: Positive | None = None
    prior_scale: Positive = 2.0
    epochs: NaturalNumber = 10
    point_epochs: NaturalNumber = 20
    min_steps: WholeNumber = 0
    point_min_steps: WholeNumber | None = None
    batch_size: NaturalNumber = 128
    sample_activations: bool = True
    revisit: bool = False
    kl_weight: Positive = 1.0
    kl_discount: Positive = 1.0
    warm_start: bool = False
    output_noise: NotNegative = 0.0
    ignore_kl: bool = False
    bfloat16: bool = False
    shift: WholeNumber = 0
    augment: Callable | None = None
    posterior: str | Callable = "gaussian"
    per_stage: Any = ()

    def __post_init__(self) -> None:
        check_fields(self)
        is_from_optax = hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")
        if self.optimizer not in ("adam", "sgd") and not is_from_optax:
            raise RpbError(f"optimizer must be adam, sgd or from optax, not {self.optimizer!r}")
        object.__setattr__(self, "per_stage", _freeze_per_stage(self.per_stage))
        for t, _ in self.per_stage:
            self.for_stage(t)  # Making a stage's recipe checks its settings.

    def with_settings(self, settings: Mapping[str, Any]) -> "Recipe":
        """A copy with these fields changed, and those reset that would override them.

        Unless they are given too: `epochs` sets `point_epochs` and clears the minimum of steps, so
        that it means exactly that many passes; `min_steps` and `point_epochs` clear
        `point_min_steps`; and a given σ₀ clears `output_noise`, so that it is not narrowed.
        """
        changes = dict(settings)
        if "epochs" in changes:
            changes.setdefault("min_steps", 0)
            changes.setdefault("point_epochs", changes["epochs"])
        if "min_steps" in changes or "point_epochs" in changes:
            changes.setdefault("point_min_steps", None)
        if changes.get("prior_std") or "prior_scale" in changes:
            changes.setdefault("output_noise", 0.0)
        return dataclasses.replace(self, **changes)

    @property
    def regularizers(self) -> Regularizers | None:
        """The strengths of a single network's regularizers, or None if all are 0."""
        strengths = Regularizers(self.sparsity, self.ridge, self.dropout, self.label_smoothing)
        return strengths if any(strengths) else None

    def for_stage(self, t: int) -> "Recipe":
        """The recipe of stage t, counted from 1, with its entry of `per_stage` applied."""
        if not self.per_stage:
            return self
        settings_by_stage = dict(self.per_stage)
        own_settings = dict(settings_by_stage.get(t, ()))
        return self.with_settings(own_settings | {"per_stage": ()})

    def first_prior(self, network: Network) -> Gaussian:
        """π_0: a Gaussian with σ₀ around the model's starting values. It depends on them alone."""
        if self.prior_std is None:
            return Gaussian(network.mean, choose_prior_std(network, self.prior_scale))
        prior = Gaussian.around(network.mean, self.prior_std)
        if network.units is None:
            return prior
        return prior._replace(std=network.units.convert_std_to_target(prior.std))

    def steps(self, examples: int, *, point: bool = False) -> int:
        """The steps of a stage with this many training examples: always whole passes.

        With `point` they are those of a single network, and otherwise those of a distribution.
        """
        steps_per_epoch = math.ceil(examples / self.batch_size)
        epochs = self.point_epochs if point else self.epochs
        fewest_epochs = math.ceil(self.fewest_steps(point=point) / steps_per_epoch)
        return steps_per_epoch * max(epochs, fewest_epochs)

    def fewest_steps(self, *, point: bool) -> int:
        """The steps that even the smallest chunk gets; with `point`, for a single network."""
        if point and self.point_min_steps is not None:
            return self.point_min_steps
        return self.min_steps

    def make_optimizer(self, *, point: bool, **numbers: ArrayLike) -> optax.GradientTransformation:
        """The optimizer for a distribution, or with `point` for a single network.

        `numbers` may hold a `learning_rate`, a `point_learning_rate` and a `weight_decay`, which
        take the place of the recipe's and may be traced.
        """
        settings = vars(self) | numbers
        rate = settings["point_learning_rate" if point else "learning_rate"]
        if self.optimizer == "adam" and point:
            return optax.adamw(rate, weight_decay=settings["weight_decay"])
        if self.optimizer == "adam":
            return optax.adam(rate)
        if self.optimizer == "sgd":
            return optax.sgd(rate, momentum=_SGD_MOMENTUM)
        return self.optimizer

    def step_factor(self, step: jax.Array, steps: ArrayLike, *, point: bool) -> jax.Array | None:
        """What `schedule` multiplies the update by at this step of a stage of `steps` steps.

        It is None if the schedule is constant, or if the learning rate is a schedule itself.
        """
        if callable(self.schedule):
            return self.schedule(step)
        rate = self.point_learning_rate if point else self.learning_rate
        if self.schedule == "constant" or callable(rate):
            return None
        # XLA would take a cosine into the loops over the weights, which it then cannot vectorize.
        # It never does that with a division, so the factor ends in one.
        return steps * (1 + jnp.cos(math.pi * step / steps)) / (2 * steps)


def _freeze_per_stage(per_stage: Any) -> _SettingsByStage:
    """Checks a user's `per_stage`, and makes it sorted, nested tuples.

    A recipe must be hashable, since `jit` looks up its programs by it.
    """
    try:
        by_stage = {t: dict(settings) for t, settings in dict(per_stage).items()}
    except (TypeError, ValueError):
        by_stage = None
    if by_stage is None or not all(isinstance(t, int) and t >= 1 for t in by_stage):
        raise RpbError(f"per_stage must look like {{1: {{'epochs': 50}}}}, not {per_stage!r}")

    allowed = {field.name for field in dataclasses.fields(Recipe)} - set(_SAME_IN_ALL_STAGES)
    for settings in by_stage.values():
        refused = [name for name in settings if name not in allowed]
        if refused:
            raise RpbError(f"{refused[0]} is no setting that one stage can have for itself")
    return tuple((t, tuple(sorted(by_stage[t].items()))) for t in sorted(by_stage))
