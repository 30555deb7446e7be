"""What a stage minimizes: its own bound, with a differentiable stand-in for the loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax import sampling
from rpb_jax.base import compiling
from rpb_jax.base.arrays import as_float, choose_float_type, read_array
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.core import inputs, losses, sharding, surrogates
from rpb_jax.core.losses import PerExample, zero_one
from rpb_jax.core.sharding import Shards
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness import keys, noise
from rpb_jax.sampling import Outputs

# The rows' own keys are numbered from 0, and no batch has so many.
_REFERENCE_KEY = np.uint32(2**31 - 1)
_NEWTON_STEPS = 6


class Goal(NamedTuple):
    """All that differs between stages. These may be traced, so one compiled step serves them all.

    Attributes:
      n_eval: The size of the stage's evaluation set, n_t, which divides the KL.
      steps: The stage's length, for a schedule.
      gamma: The weight of the reference's loss; 0 trains on the plain loss.
      kl_weight: A factor on the KL.
      delta: The δ in the objective's confidence term.
      regularizers: Further numbers for another objective, such as that of a single network.
    """

    n_eval: ArrayLike
    steps: ArrayLike
    gamma: ArrayLike = 0.0
    kl_weight: ArrayLike = 1.0
    delta: ArrayLike = 0.025
    regularizers: PyTree = None


class Batch(NamedTuple):
    """The rows of one step.

    Attributes:
      x: The inputs: an array of shape (rows, ...), or a PyTree of such arrays.
      y: Their labels, likewise.
      weight: Shape (rows,). Each row's weight in the risk: 1 by default, and 0 for padding.
      reference: Shape (rows,). The reference's loss on each row, if that was drawn ahead.
    """

    x: PyTree
    y: PyTree
    weight: jax.Array | None = None
    reference: jax.Array | None = None

    def shares(self) -> jax.Array:
        """The weights, scaled to a sum of 1."""
        ones = jnp.ones(sharding.count_rows(self.y), jnp.float32)
        weight = ones if self.weight is None else as_float(self.weight)
        return weight / jnp.sum(weight)


class Info(NamedTuple):
    """Diagnostics of a step, in float32 and before its update. No certificate reads them.

    Attributes:
      objective: The estimate of the bound.
      risk: The surrogate's excess loss on the batch, or its plain loss if γ is 0.
      kl: KL(π_t‖π_{t−1}), as training computes it.
      error: The mean on the batch of the loss that will be certified.
    """

    objective: jax.Array
    risk: jax.Array
    kl: jax.Array
    error: jax.Array


@dataclasses.dataclass(frozen=True)
class DividedApply:
    """`apply`, for an objective on several devices. `draw_outputs` divides the batch among them."""

    apply: sampling.Apply
    shards: Shards

    def __call__(self, params: PyTree, x: PyTree) -> jax.Array:
        return self.apply(params, x)  # type: ignore[operator]


def divide_among(shards: Shards, apply: sampling.Apply) -> sampling.Apply:
    """The `apply` that an objective gets on these shards."""
    return DividedApply(apply, shards) if shards.axes else apply


def read_batch(batch: Batch) -> Batch:
    """The batch as arrays that all have the same rows."""
    if not isinstance(batch, Batch):
        raise RpbError(f"batch must be a core.Batch(x, y), not a {type(batch).__name__}")
    x, y = inputs.read_inputs_and_labels(batch.x, batch.y)
    shape = (sharding.count_rows(y),)

    def read_column(name: str, column: ArrayLike | None) -> PyTree:
        """An optional field of the batch as an array with one number for each row, or None."""
        if column is None:
            return None
        array = read_array(f"batch.{name}", column)
        if array.shape != shape:
            raise RpbError(f"batch.{name} must have the shape {shape}, not {array.shape}")
        return array

    weight = read_column("weight", batch.weight)
    return Batch(x, y, weight, read_column("reference", batch.reference))


def read_goal(goal: Goal) -> Goal:
    """Checks that each setting is one number in its range.

    An array of three would silently be spread over the three events.
    """
    if not isinstance(goal, Goal):
        raise RpbError(f"goal must be a core.Goal(n_eval, steps), not a {type(goal).__name__}")
    return goal._replace(
        n_eval=inputs.read_setting("n_eval", goal.n_eval, inputs.POSITIVE),
        steps=inputs.read_setting("steps", goal.steps, inputs.NOT_NEGATIVE),
        gamma=inputs.read_setting("gamma", goal.gamma, inputs.FROM_ZERO_TO_ONE),
        kl_weight=inputs.read_setting("kl_weight", goal.kl_weight, inputs.NOT_NEGATIVE),
        delta=inputs.read_setting("delta", goal.delta, inputs.POSITIVE),
    )


def draw_outputs(key: jax.Array, apply: sampling.Apply, posterior: Posterior, x: PyTree) -> Outputs:
    """The outputs that `objective` trains on, of shape (rows, ...).

    A dense layer's activations are sampled for each row, and all other weights are drawn once for
    the batch. That is fine for a gradient, and never for a certificate.
    """
    shards = Shards()
    if isinstance(apply, DividedApply):
        shards = apply.shards
        apply = apply.apply
    key = keys.convert_to_threefry_key(key)

    def draw(rows: tuple[PyTree, jax.Array]) -> Outputs:
        (x, numbers), own_posterior = sharding.vary_alike((rows, posterior))
        network, random = sampling.make_per_example_model(apply, own_posterior, x)
        platform = jax.default_backend()
        return sampling.draw_training_outputs(key, network, random, x, numbers, platform=platform)

    return shards.map_rows(draw, (x, jnp.arange(sharding.count_rows(x), dtype=np.uint32)))


def objective(
    key: jax.Array,
    apply: sampling.Apply,
    posterior: Posterior,
    prior: Posterior,
    batch: Batch,
    goal: Goal,
    *,
    kl: jax.Array | None = None,
    surrogate: str | PerExample = "margin",
    bound: str | Callable = "kl",
    loss: PerExample = zero_one,
    class_weights: jax.Array | None = None,
    outputs: Callable[..., Outputs | jax.Array] = draw_outputs,
) -> tuple[jax.Array, Info]:
    """An estimate of the stage's bound E_t from one batch, which can be differentiated.

        E_t = −γ + γ·U(p₁) + (1 − γ)·U(p₂) + γ·U(p₃),   U(p) = bound(p, (KL + ln(2√n/δ))/n)

    A 0-1 loss has no gradient, so smooth stand-ins take the place of the three events'
    frequencies p. With γ = 0 this is the PAC-Bayes bound on the plain loss. It certifies nothing.

    Source: Wu et al., Recursive PAC-Bayes (2024), equation (4), which estimates the E_t of
    Theorem 5 on the stage's chunk.

    Args:
      key: Decides the noise.
      apply: `apply(params, x)`, the model's outputs for a batch.
      posterior: The distribution that is trained.
      prior: What the KL is measured from. Unless `batch.reference` holds losses that were drawn
        ahead, it is also the reference.
      batch: Inputs and labels, as for `train_stage`.
      goal: n, γ and δ.
      kl: The KL, if it is not `posterior.pure_kl(prior)`.
      surrogate: "margin", "paper", "neurips", or a function of one example's (outputs, label).
        The named ones need scores of classes on the outputs' last axis. With a label for each
        position before it, as in a sequence, they average over those that are not negative.
      bound: "kl", "mcallester", "quadratic", "lambda", "bbb", or a function of (risk, ε).
      loss: The loss that will be certified. It is only reported, as `error`.
      class_weights: Shape (classes,). Factors on each class's part in the risk.
      outputs: `outputs(key, apply, posterior, x)` draws the outputs, as `draw_outputs` does.
        Yours may give a plain array with a row for each row of `x`.

    Returns:
      The value, and diagnostics for `jax.grad(..., has_aux=True)`.
    """
    key = keys.convert_to_threefry_key(key)
    batch = jax.tree.map(jnp.asarray, read_batch(batch))
    posterior = inputs.read_posterior("posterior", posterior)
    prior = inputs.read_posterior("prior", prior)
    if sharding.find_mesh(batch) is not None:
        with_options = functools.partial(
            objective, surrogate=surrogate, bound=bound, loss=loss, outputs=outputs
        )
        numbers = {"goal": read_goal(goal), "kl": kl, "class_weights": class_weights}
        return _divide_objective(with_options, key, apply, posterior, prior, batch, numbers)
    stand_in = surrogates.get_surrogate(surrogate)
    reference_key = noise.fold_in_for_training(key, _REFERENCE_KEY)

    drawn = _read_outputs(outputs(key, apply, posterior, batch.x), batch)
    if callable(surrogate):
        surrogates.warn_without_gradient(surrogate, drawn.values, batch.y)
    own_losses = jax.vmap(stand_in.loss)(drawn, batch.y)
    reference = batch.reference
    if reference is None:
        other = _read_outputs(outputs(reference_key, apply, prior, batch.x), batch)
        reference = jax.vmap(stand_in.loss)(Outputs(other.values), batch.y)
    if kl is None:
        kl = posterior.pure_kl(prior)  # type: ignore[attr-defined]

    def cast(number: ArrayLike) -> jax.Array:
        return jnp.asarray(number, choose_float_type(own_losses))

    shares = cast(batch.shares())
    error = jnp.sum(shares * cast(_report_losses(loss, drawn.values, batch.y, own_losses)))
    if class_weights is not None:
        weight = shares * cast(_weigh_classes(class_weights, drawn.values, batch.y))
        shares = weight / jnp.sum(weight)

    goal = read_goal(goal)
    n_eval = cast(goal.n_eval)
    gamma = cast(goal.gamma)
    kl_weight = cast(goal.kl_weight)
    delta = cast(goal.delta)
    # With γ = 0 only the middle event has weight, and the plain loss takes its place.
    events = jnp.where(
        gamma > 0,
        jax.vmap(stand_in.events, (0, 0, None))(own_losses, cast(reference), gamma),
        stand_in.plain(own_losses, drawn.values.shape[-1])[:, None],
    )
    risks = jnp.sum(shares[:, None] * events, axis=0)
    epsilon = (kl_weight * cast(kl) + jnp.log(2 * jnp.sqrt(n_eval) / delta)) / n_eval
    weights = jnp.stack([gamma, 1 - gamma, gamma])
    value = jnp.sum(weights * _get_training_bound(bound)(risks, epsilon)) - gamma
    return value, Info(value, jnp.sum(weights * risks) - gamma, cast(kl), error)


def _divide_objective(
    with_options: Callable[..., tuple[jax.Array, Info]],
    key: jax.Array,
    apply: sampling.Apply,
    posterior: Posterior,
    prior: Posterior,
    batch: Batch,
    numbers: dict[str, PyTree],
) -> tuple[jax.Array, Info]:
    """Computes `objective` for a batch on a mesh, whose devices share the work.

    `with_options` is `objective` with its static keywords set. `numbers` are its other keywords,
    which may be traced.
    """

    def run(shards: Shards, shared: tuple, batch: Batch) -> tuple[jax.Array, Info]:
        key, posterior, prior, numbers = shared
        divided = divide_among(shards, apply)
        return with_options(key, divided, posterior, prior, shards.gather(batch), **numbers)

    shared = key, posterior, prior, numbers
    return sharding.run_on_shards(compiling.Runs.LONG, run, shared, batch, axis_name=None)


def _read_outputs(drawn: Outputs | jax.Array, batch: Batch) -> Outputs:
    """What an `outputs` function gave, with the outputs of each row on the axes after the first."""
    if not isinstance(drawn, Outputs):
        drawn = Outputs(read_array("the result of outputs", drawn))  # type: ignore[arg-type]
    rows = sharding.count_rows(batch.y)
    if drawn.values.shape[:1] != (rows,):
        raise RpbError(
            f"outputs must give a row for each of the batch's {rows}, not the shape "
            f"{drawn.values.shape}"
        )
    shape = (rows, *(drawn.values.shape[1:] or (1,)))
    return jax.tree.map(lambda leaf: as_float(leaf).reshape(shape), drawn)


def _report_losses(
    loss: PerExample, outputs: jax.Array, y: PyTree, surrogate_losses: jax.Array
) -> jax.Array:
    """The losses for `Info.error`. Where the default, 0-1, has no meaning, the surrogate's."""

    def report(outputs: jax.Array, label: PyTree, surrogate_loss: jax.Array) -> jax.Array:
        has_one_class = outputs.ndim == 1 and losses.has_class_labels(outputs, label)
        if loss is zero_one and not has_one_class:
            return surrogate_loss
        return losses.evaluate_loss("loss", loss, outputs, label)

    return jax.vmap(report)(outputs, y, surrogate_losses)


def _weigh_classes(class_weights: ArrayLike, outputs: jax.Array, y: PyTree) -> jax.Array:
    """The weight of each row's class."""
    weights = jnp.asarray(read_array("class_weights", class_weights))
    if weights.shape != outputs.shape[1:] or jnp.shape(y) != outputs.shape[:1]:
        raise RpbError(
            "class_weights needs one class a row and one weight for each class, not the shape "
            f"{weights.shape} for outputs of shape {outputs.shape[1:]}"
        )
    return weights[y.astype(np.int32)]


def _get_training_bound(bound: str | Callable) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """The function from the three events' risks and ε to their bounds: built-in, or a user's."""
    if callable(bound):
        return jax.vmap(bound, (0, None))
    if bound not in OBJECTIVES:
        raise RpbError(f"bound must be one of {', '.join(OBJECTIVES)}, not {bound!r}")
    return OBJECTIVES[bound]


# Each function below estimates a bound from an empirical risk and ε = (KL + ln(2√n/δ))/n. Unlike
# those of `rpb_jax.bounds` they are not clipped at 1 and take risks above it, so that they keep a
# gradient while the bound is still vacuous.


def _estimate_mcallester(risk: jax.Array, epsilon: jax.Array) -> jax.Array:
    """McAllester's bound, which relaxes the kl by Pinsker's inequality."""
    return risk + jnp.sqrt(epsilon / 2)


def _estimate_quadratic(risk: jax.Array, epsilon: jax.Array) -> jax.Array:
    """The quadratic bound, which relaxes the kl by the refined Pinsker inequality."""
    return (jnp.sqrt(risk + epsilon / 2) + jnp.sqrt(epsilon / 2)) ** 2


def _estimate_lambda(risk: jax.Array, epsilon: jax.Array) -> jax.Array:
    """The PAC-Bayes-λ bound, at its best λ."""
    best = 2 / (jnp.sqrt(2 * risk / epsilon + 1) + 1)
    return (risk + epsilon / best) / (1 - best / 2)


def _estimate_bayes_by_backprop(risk: jax.Array, epsilon: jax.Array) -> jax.Array:
    """The risk plus ε, as in variational inference. It is no bound."""
    return risk + epsilon


def _estimate_kl_inverse(risk: jax.Array, epsilon: jax.Array) -> jax.Array:
    """kl⁺(risk, ε), the upper inverse of the binary kl, as in the paper's equation (4)."""
    # Where the inverse is undefined or flat, the objective goes on with slope 1.
    inner_risk = jnp.clip(risk, 1e-4, 1 - 1e-4)
    inner_epsilon = jnp.clip(epsilon, 1e-12, 1)
    inverse = inner_risk + _solve_kl_gap(inner_risk, inner_epsilon)
    return inverse + (risk - inner_risk) + (epsilon - inner_epsilon)


@jax.custom_jvp
def _solve_kl_gap(p: jax.Array, e: jax.Array) -> jax.Array:
    """kl⁺(p, e) − p by Newton's method.

    `bounds.kl_inverse_upper` proves its rounding, and for that would be a third of all that is
    compiled for a small network's step. An objective needs no proof.

    JAX drops the rule below inside a loop that it has differentiated. The steps are smooth at the
    root, so that their own derivatives are right then.
    """
    widest = (1 - p) * (1 - 1e-5)

    def improve(_: int, gap: jax.Array) -> jax.Array:
        excess = -p * jnp.log1p(gap / p) - (1 - p) * jnp.log1p(-gap / (1 - p)) - e
        return jnp.minimum(gap - excess * (p + gap) * (1 - p - gap) / gap, widest)

    # Both lie above the root, from where the steps fall towards it, since the kl is convex.
    near = jnp.sqrt(2 * p * (1 - p) * e) + 2 * e
    far = jnp.minimum((1 - p) * (1 - jnp.exp((p * jnp.log(p) - e) / (1 - p))), widest)
    # On a GPU the loop would be a fifth of a small step's kernels. A CPU compiles it sooner.
    unroll = jax.default_backend() != "cpu"
    return jax.lax.fori_loop(0, _NEWTON_STEPS, improve, jnp.minimum(near, far), unroll=unroll)


@_solve_kl_gap.defjvp
def _solve_kl_gap_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """By implicit differentiation. It calls `_solve_kl_gap` again, so that all orders are right."""
    p, e = primals
    p_tangent, e_tangent = tangents
    gap = _solve_kl_gap(p, e)
    by_epsilon = (p + gap) * (1 - p - gap) / gap
    by_risk = by_epsilon * (jnp.log1p(gap / p) - jnp.log1p(-gap / (1 - p)))
    return gap, (by_risk - 1) * p_tangent + by_epsilon * e_tangent


OBJECTIVES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "kl": _estimate_kl_inverse,
    "mcallester": _estimate_mcallester,
    "quadratic": _estimate_quadratic,
    "lambda": _estimate_lambda,
    "bbb": _estimate_bayes_by_backprop,
}
