"""Reads the arguments of `recursion`: one value for all stages, or one for each."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from rpb_jax import bounds, sampling
from rpb_jax.base.arrays import (
    Array,
    as_float,
    choose_float_type,
    is_complex,
    is_traced,
    read_array,
)
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.bounds._stages import INEQUALITIES
from rpb_jax.core import inputs, losses, objectives, sharding
from rpb_jax.core.losses import PerExample, zero_one
from rpb_jax.core.objectives import Batch, Goal, Info
from rpb_jax.core.training import Objective, StageProgram, read_stage_program
from rpb_jax.posteriors import Parameterization, Posterior

_CLASSIFIERS = ("randomized", "single")
_BETTING_DRAWS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecursionSettings:
    """The arguments of `recursion`, checked. Arrays that were not traced are NumPy's.

    Attributes:
      ends: Shape (T,), as are `gamma`, `shares` and `kl_weight`.
      programs: For each stage, what shapes its program.
      loss: The loss in [0, 1], which is the user's after clipping.
    """

    prior: Posterior
    x: PyTree
    y: PyTree
    ends: Array
    programs: tuple[StageProgram, ...]
    kl_weight: Array
    excess: bool
    gamma: Array
    delta: Array
    delta_mc: Array
    shares: Array
    inequality: str | Callable
    classifier: str
    draws: int
    loss: PerExample
    clip_at: Array | None

    @property
    def stage_gammas(self) -> Array:
        """Each stage's γ. The first has no reference."""
        xp = jnp if is_traced(self.gamma) else np
        return xp.where(np.arange(len(self.ends)) == 0, 0, self.gamma)

    @property
    def training_gammas(self) -> Array:
        """The γ in each stage's objective."""
        return self.stage_gammas if self.excess else np.zeros(len(self.ends), np.float32)

    @property
    def training_deltas(self) -> Array:
        """The δ in each stage's objective: its share, or an equal one if it has none."""
        xp = jnp if is_traced((self.shares, self.delta)) else np
        shares = self.shares.astype(np.float32)
        parts = xp.where(shares > 0, shares / shares.sum(), 1 / len(shares))
        return self.delta.astype(np.float32) * parts

    def get_training_keywords(self, stage: int) -> dict[str, Any]:
        """The keywords with which `train_stage` trains this stage, counted from 0, but its rows."""
        return self.programs[stage]._asdict() | {
            "gamma": self.training_gammas[stage],
            "delta": self.training_deltas[stage],
            "kl_weight": self.kl_weight[stage],
        }


def read_settings(
    apply: sampling.Apply,
    prior: Posterior,
    x: PyTree,
    y: PyTree,
    *,
    ends: Sequence[int] | ArrayLike,
    optimizer: optax.GradientTransformation | Sequence[optax.GradientTransformation],
    steps: int | Sequence[int],
    batch_size: int | Sequence[int],
    kl_weight: ArrayLike | Sequence[float],
    parameterization: str | Parameterization | Sequence[str | Parameterization],
    objective: Objective | Sequence[Objective | None] | None,
    excess: bool,
    gamma: ArrayLike | Sequence[float],
    delta: ArrayLike,
    delta_mc: ArrayLike,
    shares: ArrayLike | Sequence[float] | None,
    inequality: str | Callable,
    classifier: str,
    draws: int | None,
    loss: PerExample,
    clip_at: ArrayLike | None,
    shard_count: int = 1,
) -> RecursionSettings:
    """Checks the arguments of `recursion`. `x` and `y` are one of `shard_count` equal parts."""
    prior = inputs.read_prior(prior)
    x, y = inputs.read_inputs_and_labels(x, y)
    if not (callable(apply) or hasattr(apply, "apply_parts")):
        raise RpbError(f"apply must be a function of (params, x), not a {type(apply).__name__}")
    if not callable(loss):
        raise RpbError(f"loss must be a function of (outputs, label), not {loss!r:.80}")
    if read_array("ends", ends).ndim > 1:
        raise RpbError(f"ends must list one row number for each stage, not {ends}")
    ends = inputs.read_row_numbers(shard_count * sharding.count_rows(y), start=0, ends=ends)[1:]
    stages = len(ends)
    _check_inequality_and_classifier(prior, inequality, classifier)

    if clip_at is not None:
        clip_at = inputs.read_setting("clip_at", clip_at, inputs.POSITIVE)
    default_objective = _make_objective(loss, clip_at)
    objectives_given = _list_for_stages("objective", objective, stages)
    programs = map(
        StageProgram,
        _list_for_stages("optimizer", optimizer, stages),
        _list_for_stages("steps", steps, stages),
        _list_for_stages("batch_size", batch_size, stages),
        _list_for_stages("parameterization", parameterization, stages),
        [default_objective if own is None else own for own in objectives_given],
    )

    # Elsewhere δ′ joins δ, so that it may be 0.
    samples_classifiers = classifier == "randomized" and inequality in ("split_kl", "bernstein")
    delta_mc_range = inputs.BETWEEN_ZERO_AND_ONE if samples_classifiers else inputs.BELOW_ONE
    delta = inputs.read_setting("delta", delta, inputs.BETWEEN_ZERO_AND_ONE)
    delta_mc = inputs.read_setting("delta_mc", delta_mc, delta_mc_range)
    return RecursionSettings(
        prior=prior,
        x=x,
        y=y,
        ends=ends,
        programs=tuple(map(read_stage_program, programs)),
        kl_weight=_read_for_stages("kl_weight", kl_weight, stages, inputs.NOT_NEGATIVE),
        excess=_read_flag("excess", excess),
        gamma=_read_for_stages("gamma", gamma, stages, inputs.FROM_ZERO_TO_ONE),
        delta=delta,
        delta_mc=delta_mc,
        shares=_read_shares(shares, stages),
        inequality=inequality,
        classifier=classifier,
        draws=_read_draws(draws, inequality, classifier),
        loss=_clip_loss(loss, clip_at),
        clip_at=clip_at,
    )


def _list_for_stages(name: str, value: object, stages: int) -> list[Any]:
    """One value for each stage. An optimizer is a named tuple, and so counts as one value."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if type(value) is not list and type(value) is not tuple:
        return [value] * stages
    if len(value) != stages:
        raise RpbError(f"{name} must be one value or {stages}, not {len(value)}")
    return list(value)


def _read_for_stages(
    name: str, value: ArrayLike | Sequence[float], stages: int, allowed: inputs.AllowedRange
) -> Array:
    """One float for each stage."""
    numbers = read_array(name, value)
    if numbers.shape not in ((), (stages,)):
        raise RpbError(f"{name} must be one number or {stages}, not of shape {numbers.shape}")
    if is_complex(numbers):
        raise RpbError(f"{name} must be real, not complex")
    inputs.check_range(name, numbers, allowed)
    if is_traced(numbers):
        return jnp.broadcast_to(as_float(numbers), (stages,))
    return np.broadcast_to(np.asarray(numbers, choose_float_type(numbers)), (stages,))


def _read_flag(name: str, value: bool) -> bool:
    if is_traced(value) or np.ndim(value) or value not in (True, False):
        raise RpbError(f"{name} must be True or False for all stages, not {value!r:.80}")
    return bool(value)


def _read_shares(shares: ArrayLike | Sequence[float] | None, stages: int) -> Array:
    """Each stage's weight in δ and δ′. They are equal by default, and cannot all be 0."""
    if shares is None:
        return np.ones(stages, np.float32)
    weights = _read_for_stages("shares", shares, stages, inputs.NOT_NEGATIVE)
    if not is_traced(weights) and not weights.any():
        raise RpbError("shares are all 0, so no stage would get a bound")
    return weights


def _check_inequality_and_classifier(
    prior: Posterior, inequality: str | Callable, classifier: str
) -> None:
    """Refuses an unknown inequality or classifier, and a single network that cannot be drawn."""
    if not callable(inequality) and inequality not in INEQUALITIES:
        raise RpbError(
            f"inequality must be {', '.join(INEQUALITIES)} or a function, not {inequality!r}"
        )
    if classifier not in _CLASSIFIERS:
        raise RpbError(f"classifier must be {' or '.join(_CLASSIFIERS)}, not {classifier!r}")
    if classifier == "single" and not hasattr(prior, "pure_sample_with_log_ratio"):
        raise RpbError(
            f"a single network needs pure_sample_with_log_ratio(key, prior), which "
            f"{type(prior).__name__} lacks"
        )


def _read_draws(draws: int | None, inequality: str | Callable, classifier: str) -> int:
    """The number of classifiers that are drawn for each row."""
    if draws is None:
        return _BETTING_DRAWS if inequality == "betting" and classifier == "randomized" else 1
    draws = inputs.read_size("draws", draws)
    if classifier == "single" and draws != 1:
        raise RpbError(f"a single network is scored once on each row, so draws cannot be {draws}")
    return draws


def _clip_loss(loss: PerExample, clip_at: Array | None) -> PerExample:
    """The loss that is certified: min(loss, clip_at) / clip_at, or without a limit the loss."""
    if clip_at is None:
        return loss

    def compute_clipped_loss(outputs: jax.Array, label: PyTree) -> jax.Array:
        value = as_float(losses.evaluate_loss("loss", loss, outputs, label))
        return bounds.clipped_loss(value, jnp.asarray(clip_at, value.dtype))  # type: ignore[arg-type]

    return compute_clipped_loss


def _make_objective(loss: PerExample, clip_at: Array | None) -> Objective:
    """The default objective for this loss.

    Classes are learnt by the usual surrogate. Any other loss is trained on as it is.
    """
    if loss is zero_one:
        return objectives.objective

    # Not clipped, or far-off outputs would have no gradient.
    def compute_scaled_loss(outputs: jax.Array, label: PyTree) -> jax.Array:
        value = as_float(losses.evaluate_loss("loss", loss, outputs, label))
        return value if clip_at is None else value / jnp.asarray(clip_at, value.dtype)

    def compute_reported_loss(outputs: jax.Array, label: PyTree) -> jax.Array:
        """For a loss that is not trained on, and that JAX may be unable to differentiate."""
        return loss(jax.lax.stop_gradient(outputs), label)

    def objective(
        key: jax.Array,
        apply: sampling.Apply,
        posterior: Posterior,
        prior: Posterior,
        batch: Batch,
        goal: Goal,
        *,
        kl: jax.Array,
    ) -> tuple[jax.Array, Info]:
        """`core.objective`, with the usual surrogate for classes and else the loss itself."""
        evaluate = functools.partial(
            objectives.objective, key, apply, posterior, prior, batch, goal, kl=kl
        )
        if clip_at is None and _are_labels_classes(apply, posterior, batch):
            return evaluate(loss=compute_reported_loss)
        return evaluate(surrogate=compute_scaled_loss, loss=_clip_loss(loss, clip_at))

    return objective


def _are_labels_classes(apply: sampling.Apply, posterior: Posterior, batch: Batch) -> bool:
    """Whether the labels are whole numbers, and the model gives scores of classes for them."""
    if not jax.tree_util.all_leaves([batch.y]) or not jnp.issubdtype(batch.y.dtype, jnp.integer):
        return False
    network, random = sampling.make_per_example_model(apply, posterior, batch.x)
    outputs = jax.eval_shape(
        lambda: network.apply_parts(random.mean, network.frozen, network.example)
    )
    return losses.has_class_labels(outputs, batch.y[0])
