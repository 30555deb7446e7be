"""Differentiable stand-ins for the loss and for the three events of the excess loss.

They only steer training. None of them is ever certified.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbError
from rpb_jax.sampling import Outputs

P_MIN = 1e-5
# The margin alone has no gradient on examples that are far on the wrong side.
_CROSS_ENTROPY_WEIGHT = 0.02


class Surrogate(NamedTuple):
    """Stand-ins for one example.

    Attributes:
      loss: `loss(outputs, label)`.
      plain: Maps that loss to the stand-in for the 0-1 loss.
      events: `events(loss, reference_loss, gamma)`, stand-ins for the three indicators.
    """

    loss: Callable[[Outputs, jax.Array], jax.Array]
    plain: Callable[[jax.Array, int], jax.Array]
    events: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def named(surrogate: str | Callable) -> Surrogate:
    """A built-in surrogate by its name, or the one made of a function of (outputs, label)."""
    if callable(surrogate):
        return Surrogate(
            lambda outputs, label: surrogate(outputs.values, label).reshape(()),
            _as_it_is,
            _coin_events,
        )
    if surrogate not in SURROGATES:
        raise RpbError(f"surrogate must be one of {', '.join(SURROGATES)}, not {surrogate!r}")
    return SURROGATES[surrogate]


def cross_entropy(logits: jax.Array, label: jax.Array, smoothing: float = 0.0) -> jax.Array:
    """The cross-entropy of one example, with the part `smoothing` of its label spread evenly."""
    log_probabilities = jax.nn.log_softmax(logits)
    plain = -_at(log_probabilities, label)
    if isinstance(smoothing, float) and smoothing == 0:
        return plain
    return (1 - smoothing) * plain - smoothing * jnp.mean(log_probabilities)


def _at(values: jax.Array, label: jax.Array) -> jax.Array:
    """`values[label]`, and a constant for an undeclared label, which then has no gradient."""
    return jnp.sum(jnp.where(jnp.arange(len(values), dtype=label.dtype) == label, values, 0))


def _paper_loss(outputs: Outputs, label: jax.Array) -> jax.Array:
    clamped = jnp.maximum(jax.nn.log_softmax(outputs.values), math.log(P_MIN))
    return cross_entropy(3 * clamped, label)


def _neurips_loss(outputs: Outputs, label: jax.Array) -> jax.Array:
    probability = _at(jax.nn.softmax(5 * outputs.values), label)
    return -jnp.log((1 - P_MIN) * probability + P_MIN / len(outputs.values))


def _margin_loss(outputs: Outputs, label: jax.Array) -> jax.Array:
    logits = outputs.values
    is_true = jnp.arange(len(logits), dtype=label.dtype) == label
    rival = jnp.max(jnp.where(is_true, -1e30, logits))
    if outputs.mean is None or outputs.std is None:
        error = jax.nn.sigmoid(2 * (rival - _at(logits, label)))
    else:
        # Given the hidden units the true logit is Gaussian: its noise is integrated out.
        gap = (rival - _at(outputs.mean, label)) / (_at(outputs.std, label) + 1e-3)
        error = (1 + jax.lax.erf(gap / math.sqrt(2))) / 2
    return jnp.where(label < 0, 1, error + _CROSS_ENTROPY_WEIGHT * cross_entropy(logits, label))


def _as_it_is(loss: jax.Array, num_classes: int) -> jax.Array:
    return loss


def _sigmoid_events(slope: float) -> Callable[[jax.Array, jax.Array, jax.Array], jax.Array]:
    """The paper's: a rising sigmoid at each threshold of the unscaled excess cross-entropy."""

    def events(loss: jax.Array, reference: jax.Array, gamma: jax.Array) -> jax.Array:
        thresholds = jnp.stack([0 * gamma, 1 - gamma, 1 + 0 * gamma])
        return jax.nn.sigmoid(slope * (loss - gamma * reference - thresholds))

    return events


def _coin_events(loss: jax.Array, reference: jax.Array, gamma: jax.Array) -> jax.Array:
    """The events' probabilities if the two losses are the chances of independent errors."""
    reference = jnp.clip(reference, 0, 1)
    return jnp.stack([1 - reference * (1 - loss), loss, loss * (1 - reference)])


SURROGATES = {
    "margin": Surrogate(_margin_loss, _as_it_is, _coin_events),
    "paper": Surrogate(_paper_loss, lambda ce, _: ce / math.log(1 / P_MIN), _sigmoid_events(3)),
    "neurips": Surrogate(_neurips_loss, lambda ce, k: ce / math.log(k / P_MIN), _sigmoid_events(5)),
}
