"""Training objectives: bounds as functions of a risk and ε = (KL + ln(2√n/δ))/n.

Unlike the functions of `rpb_jax.bounds` they are not clipped at 1 and take surrogate risks above
it, so that they keep a gradient while the bound is still vacuous.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from rpb_jax import bounds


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
    inverse = bounds.kl_inverse_upper(inner_risk, inner_epsilon)
    return inverse + (risk - inner_risk) + (epsilon - inner_epsilon)


OBJECTIVES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "mcallester": _mcallester,
    "quadratic": _quadratic,
    "lambda": _lambda,
    "bbb": _bayes_by_backprop,
    "kl": _kl,
}
