"""Training objectives: bounds as functions of a risk and ε = (KL + ln(2√n/δ))/n.

Unlike the functions of `rpb_jax.bounds` they are not clipped at 1 and take surrogate risks above
it, so that they keep a gradient while the bound is still vacuous.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

_NEWTON_STEPS = 6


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
    "mcallester": _mcallester,
    "quadratic": _quadratic,
    "lambda": _lambda,
    "bbb": _bayes_by_backprop,
    "kl": _kl,
}
