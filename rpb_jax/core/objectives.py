"""What a stage minimizes: its own bound, with a differentiable stand-in for the loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax import sampling
from rpb_jax.base.errors import RpbError
from rpb_jax.core import surrogates
from rpb_jax.core.measuring import PerExample, zero_one
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness import keys, noise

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

    n_eval: float
    steps: float
    gamma: float = 0.0
    kl_weight: float = 1.0
    delta: float = 0.025
    regularizers: Any = None


class Batch(NamedTuple):
    """Inputs and labels; `weight` 0 marks padding; `reference` is the reference's loss."""

    x: jax.Array
    y: jax.Array
    weight: jax.Array | None = None
    reference: jax.Array | None = None

    def shares(self) -> jax.Array:
        """The weights, scaled to a sum of 1."""
        weight = jnp.ones(len(self.y), jnp.float32) if self.weight is None else self.weight
        return weight / jnp.sum(weight)


class Info(NamedTuple):
    """Diagnostics of a step, in float32 and before its update. No certificate reads them."""

    objective: jax.Array
    risk: jax.Array
    kl: jax.Array
    error: jax.Array


def _outputs(
    key: jax.Array, apply: sampling.Apply, posterior: Posterior, x: jax.Array
) -> sampling.Outputs:
    network, rows = sampling.as_network(apply, posterior.mean, x), jnp.arange(len(x), dtype="u4")
    return sampling.training_outputs(
        key, network, posterior, x, rows, platform=jax.default_backend()
    )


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
    outputs: Callable[..., sampling.Outputs] = _outputs,
) -> tuple[jax.Array, Info]:
    """An estimate of the stage's bound E_t from one batch, which can be differentiated.

        E_t = −γ + γ·U(p₁) + (1 − γ)·U(p₂) + γ·U(p₃),   U(p) = bound(p, (KL + ln(2√n/δ))/n)

    A 0-1 loss has no gradient, so smooth stand-ins take the place of the three events'
    frequencies p. With γ = 0 this is the PAC-Bayes bound on the plain loss. It certifies nothing.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 5.

    Args:
      key: Decides the noise.
      apply: `apply(params, x)`, the model's outputs for a batch.
      posterior: The distribution that is trained.
      prior: What the KL is measured from. Unless `batch.reference` holds losses that were drawn
        ahead, it is also the reference.
      batch: Inputs of shape (rows, ...) and labels of shape (rows,).
      goal: n, γ and δ.
      kl: The KL, if it is not `posterior.pure_kl(prior)`.
      surrogate: "margin", "paper", "neurips", or a function of one example's (outputs, label).
      bound: "kl", "mcallester", "quadratic", "lambda", "bbb", or a function of (risk, ε).
      loss: The loss that will be certified. It is only reported, as `error`.
      class_weights: Shape (classes,). Factors on each class's part in the risk.
      outputs: `outputs(key, apply, posterior, x)` draws the outputs; replace it to change how.

    Returns:
      The value, and diagnostics for `jax.grad(..., has_aux=True)`.
    """
    for name in ("n_eval", "gamma", "kl_weight", "delta"):
        # Three numbers would be spread over the three events without an error.
        if np.size(number := getattr(goal, name)) != 1:
            raise RpbError(
                f"{name} must be one number, not of shape {np.shape(number)}: to vary it between "
                "stages, call train_stage for each"
            )
    key, stand_in = keys.threefry_key(key), surrogates.named(surrogate)
    drawn = outputs(key, apply, posterior, batch.x)
    losses = jax.vmap(stand_in.loss)(drawn, batch.y)
    if (reference := batch.reference) is None:
        other = outputs(noise.training_fold_in(key, np.uint32(2**31 - 1)), apply, prior, batch.x)
        reference = jax.vmap(stand_in.loss)(sampling.Outputs(other.values), batch.y)
    shares = batch.shares()
    error = jnp.sum(shares * jax.vmap(loss)(drawn.values, batch.y))
    if class_weights is not None:
        shares = batch._replace(weight=shares * class_weights[batch.y]).shares()

    # With γ = 0 only the middle event has weight, and the plain loss takes its place.
    gamma = jnp.asarray(goal.gamma)
    events = jnp.where(
        gamma > 0,
        jax.vmap(stand_in.events, (0, 0, None))(losses, reference, gamma),
        stand_in.plain(losses, drawn.values.shape[-1])[:, None],
    )
    risks = jnp.sum(shares[:, None] * events, axis=0)
    kl = posterior.pure_kl(prior) if kl is None else kl  # type: ignore[attr-defined]
    epsilon = (goal.kl_weight * kl + jnp.log(2 * jnp.sqrt(goal.n_eval) / goal.delta)) / goal.n_eval
    weights = jnp.stack([gamma, 1 - gamma, gamma])
    value = jnp.sum(weights * _bound_named(bound)(risks, epsilon)) - gamma
    return value, Info(value, jnp.sum(weights * risks) - gamma, kl, error)


def _bound_named(bound: str | Callable) -> Callable[[jax.Array, jax.Array], jax.Array]:
    if callable(bound):
        return jax.vmap(bound, (0, None))
    if bound not in OBJECTIVES:
        raise RpbError(f"bound must be one of {', '.join(OBJECTIVES)}, not {bound!r}")
    return OBJECTIVES[bound]


# Unlike the functions of `rpb_jax.bounds`, those below are not clipped at 1 and take risks above
# it, so that they keep a gradient while the bound is still vacuous.


def _mcallester(risk: jax.Array, epsilon: jax.Array) -> jax.Array:
    return risk + jnp.sqrt(epsilon / 2)


def _quadratic(risk: jax.Array, epsilon: jax.Array) -> jax.Array:
    return (jnp.sqrt(risk + epsilon / 2) + jnp.sqrt(epsilon / 2)) ** 2


def _lambda(risk: jax.Array, epsilon: jax.Array) -> jax.Array:
    best = jax.lax.stop_gradient(2 / (jnp.sqrt(2 * risk / epsilon + 1) + 1))
    return (risk + epsilon / best) / (1 - best / 2)


def _bayes_by_backprop(risk: jax.Array, epsilon: jax.Array) -> jax.Array:
    return risk + epsilon


def _kl(risk: jax.Array, epsilon: jax.Array) -> jax.Array:
    # Where the inverse is undefined or flat, the objective goes on with slope 1.
    inner_risk = jnp.clip(risk, 1e-4, 1 - 1e-4)
    inner_epsilon = jnp.minimum(epsilon, 1)
    inverse = _kl_inverse(inner_risk, inner_epsilon)
    return inverse + (risk - inner_risk) + (epsilon - inner_epsilon)


def _kl_inverse(risk: jax.Array, epsilon: jax.Array) -> jax.Array:
    """kl⁺ and its gradient by Newton's method.

    `bounds.kl_inverse_upper` proves its rounding, and for that would be a third of all that is
    compiled for a small network's step. An objective needs no proof.
    """
    p, e = jax.lax.stop_gradient((risk, jnp.maximum(epsilon, 1e-12)))

    def improve(_: int, gap: jax.Array) -> jax.Array:
        excess = -p * jnp.log1p(gap / p) - (1 - p) * jnp.log1p(-gap / (1 - p)) - e
        return gap - jnp.maximum(excess, 0) * (p + gap) * (1 - p - gap) / gap

    # Both lie above the root, from where the steps fall towards it, since the kl is convex.
    near = jnp.sqrt(2 * p * (1 - p) * e) + 2 * e
    far = (1 - p) * (1 - jnp.maximum(jnp.exp((p * jnp.log(p) - e) / (1 - p)), 1e-5))
    gap = jax.lax.fori_loop(0, _NEWTON_STEPS, improve, jnp.minimum(near, far))
    by_epsilon = (p + gap) * (1 - p - gap) / gap
    by_risk = by_epsilon * (jnp.log1p(gap / p) - jnp.log1p(-gap / (1 - p)))
    return p + gap + by_risk * (risk - p) + by_epsilon * (epsilon - e)


OBJECTIVES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "kl": _kl,
    "mcallester": _mcallester,
    "quadratic": _quadratic,
    "lambda": _lambda,
    "bbb": _bayes_by_backprop,
}
