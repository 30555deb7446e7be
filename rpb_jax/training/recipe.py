"""How posteriors are trained. Fixed beforehand, no choice here can make a certificate false."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from rpb_jax.base.arguments import BelowOne, Natural, NotNegative, Positive, Whole, check_fields
from rpb_jax.base.errors import RpbError
from rpb_jax.networks import Network
from rpb_jax.networks.prior_std import prior_std
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.training.regularizers import Regularizers

_SAME_IN_ALL_STAGES = ("prior_std", "prior_scale", "posterior", "per_stage")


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
        those that bring their own weights get a part of it.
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
    epochs: Natural = 10
    point_epochs: Natural = 20
    min_steps: Whole = 0
    point_min_steps: Whole | None = None
    batch_size: Natural = 128
    sample_activations: bool = True
    revisit: bool = False
    kl_weight: Positive = 1.0
    kl_discount: Positive = 1.0
    warm_start: bool = False
    output_noise: NotNegative = 0.0
    ignore_kl: bool = False
    bfloat16: bool = False
    shift: Whole = 0
    augment: Callable | None = None
    posterior: str | Callable = "gaussian"
    per_stage: Any = ()

    def __post_init__(self) -> None:
        check_fields(self)
        if self.optimizer not in ("adam", "sgd") and not (
            hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")
        ):
            raise RpbError(f"optimizer must be adam, sgd or from optax, not {self.optimizer!r}")
        object.__setattr__(self, "per_stage", _hashable(self.per_stage))
        for t, _ in self.per_stage:
            self.for_stage(t)

    def with_settings(self, settings: Mapping[str, Any]) -> "Recipe":
        """A copy with these fields changed. `epochs` alone means exactly that many passes."""
        if "epochs" in settings:
            settings = {"min_steps": 0, "point_epochs": settings["epochs"], **settings}
        if settings.keys() & {"min_steps", "point_epochs"}:
            settings = {"point_min_steps": None, **settings}
        if settings.get("prior_std") or "prior_scale" in settings:  # A given σ₀ is meant as it is.
            settings = {"output_noise": 0.0, **settings}
        return dataclasses.replace(self, **settings)

    @property
    def regularizers(self) -> Regularizers | None:
        """Those of single networks, if there are any."""
        strengths = Regularizers(*(getattr(self, name) for name in Regularizers._fields))
        return strengths if any(strengths) else None

    def for_stage(self, t: int) -> "Recipe":
        """The recipe of stage t, with its entry of `per_stage` applied."""
        if not self.per_stage:
            return self
        return self.with_settings({**dict(dict(self.per_stage).get(t, ())), "per_stage": ()})

    def first_prior(self, network: Network) -> Gaussian:
        """π_0. It depends on the model's starting values alone."""
        if self.prior_std is not None:
            prior = Gaussian.around(network.mean, self.prior_std)
            return (
                prior
                if network.units is None
                else prior._replace(std=network.units.widened(prior.std))
            )
        return Gaussian(network.mean, prior_std(network, self.prior_scale))

    def steps(self, examples: int, *, point: bool = False) -> int:
        """The steps of a stage with this many training examples: always whole passes."""
        per_epoch = -(-examples // self.batch_size)
        epochs = self.point_epochs if point else self.epochs
        return per_epoch * max(epochs, -(-self.fewest_steps(point=point) // per_epoch))

    def fewest_steps(self, *, point: bool) -> int:
        """The steps that even the smallest chunk gets."""
        return self.min_steps if self.point_min_steps is None or not point else self.point_min_steps

    def make_optimizer(self, *, point: bool, **numbers: Any) -> optax.GradientTransformation:
        """The optimizer for a distribution, or for a single network.

        `numbers`, which may be traced, take the place of its rates and its decay of those names.
        """
        given = vars(self) | numbers
        rate, decay = (
            given["point_learning_rate" if point else "learning_rate"],
            given["weight_decay"],
        )
        if self.optimizer == "adam":
            return optax.adamw(rate, weight_decay=decay) if point else optax.adam(rate)
        return optax.sgd(rate, momentum=0.95) if self.optimizer == "sgd" else self.optimizer

    def step_factor(self, step: jax.Array, steps: ArrayLike, *, point: bool) -> jax.Array | None:
        """What multiplies the optimizer's update at this step of the stage, if anything."""
        if callable(self.schedule):
            return self.schedule(step)
        rate = self.point_learning_rate if point else self.learning_rate
        if self.schedule == "constant" or callable(rate):
            return None
        return (1 + jnp.cos(math.pi * step / steps)) / 2


def _hashable(per_stage: Any) -> tuple[tuple[int, tuple[tuple[str, Any], ...]], ...]:
    """Settings by stage as nested tuples, since `jit` keys its programs by the recipe."""
    try:
        by_stage = {t: dict(settings) for t, settings in dict(per_stage).items()}
    except (TypeError, ValueError):
        by_stage = {None: {}}
    if not all(isinstance(t, int) and t >= 1 for t in by_stage):
        raise RpbError(f"per_stage must look like {{1: {{'epochs': 50}}}}, not {per_stage!r}")
    allowed = {field.name for field in dataclasses.fields(Recipe)} - set(_SAME_IN_ALL_STAGES)
    for name in {name for settings in by_stage.values() for name in settings} - allowed:
        raise RpbError(f"{name} is no setting that one stage can have for itself")
    return tuple((t, tuple(sorted(by_stage[t].items()))) for t in sorted(by_stage))
