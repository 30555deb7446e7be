"""Differentiable stand-ins for the loss and for the three events of the excess loss.

They only steer training. None of them is ever certified.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rpb_jax.base.arrays import as_float
from rpb_jax.base.errors import RpbError, RpbWarning
from rpb_jax.base.trees import PyTree
from rpb_jax.core import losses
from rpb_jax.sampling import Outputs
from rpb_jax.sampling import program as programs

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
        return Surrogate(functools.partial(_own_loss, surrogate), _as_it_is, _coin_events)
    if not isinstance(surrogate, str) or surrogate not in SURROGATES:
        raise RpbError(f"surrogate must be one of {', '.join(SURROGATES)}, not {surrogate!r}")
    built_in = SURROGATES[surrogate]
    return built_in._replace(loss=functools.partial(_average_over_positions, built_in.loss))


def warn_without_gradient(surrogate: losses.PerExample, outputs: jax.Array, y: PyTree) -> None:
    """Warns if the traced program shows that this function's gradient is 0 for all outputs."""

    def slope(direction: jax.Array, outputs: jax.Array, label: PyTree) -> jax.Array:
        def value(outputs: jax.Array) -> jax.Array:
            return _own_loss(surrogate, Outputs(outputs), label)

        return jax.vjp(value, outputs)[1](direction)[0]

    example = jax.tree.map(lambda leaf: leaf[0], (outputs, y))
    direction = _own_loss(surrogate, Outputs(example[0]), example[1])
    program = programs.trace(slope, direction, *example)
    moved = programs.dependents(program.operations, program.inputs[:1])
    if programs.is_literal(program.output) or program.output not in moved:
        warnings.warn(
            "the loss that is trained on has a gradient of 0 everywhere, so the posterior will "
            "learn nothing. Train on a smooth stand-in: "
            "objective=functools.partial(core.objective, surrogate=...)",
            RpbWarning,
            stacklevel=3,
        )


def _own_loss(surrogate: losses.PerExample, outputs: Outputs, label: PyTree) -> jax.Array:
    return as_float(losses.evaluate_loss("surrogate", surrogate, outputs.values, label))


def _average_over_positions(
    loss: Callable[[Outputs, jax.Array], jax.Array], outputs: Outputs, label: PyTree
) -> jax.Array:
    """A loss of one class, for an example that may have several. A negative label is padding."""
    shape = outputs.values.shape
    if not losses.has_class_labels(outputs.values, label):
        raise RpbError(
            "a named surrogate needs an output for each class and one class a row, or one for each "
            f"position, not outputs of shape {shape} and labels of shape "
            f"{jax.tree.map(jnp.shape, label)}: give core.objective a function as its surrogate"
        )
    if len(shape) == 1:
        return loss(outputs, label)
    labels = label.ravel()
    each = jax.vmap(loss)(jax.tree.map(lambda leaf: leaf.reshape(-1, shape[-1]), outputs), labels)
    is_labelled = labels >= 0
    count = jnp.maximum(is_labelled.sum(), 1).astype(each.dtype)
    return jnp.where(is_labelled, each, 0).sum() / count


def cross_entropy(logits: jax.Array, label: jax.Array, smoothing: float = 0.0) -> jax.Array:
    """The cross-entropy of one example, with the part `smoothing` of its label spread evenly."""
    log_probabilities = jax.nn.log_softmax(logits)
    plain = -_at(log_probabilities, label)
    if isinstance(smoothing, float) and smoothing == 0:
        return plain
    return (1 - smoothing) * plain - smoothing * jnp.mean(log_probabilities)


def _at(values: jax.Array, label: jax.Array) -> jax.Array:
    """`values[label]`, and a constant for an undeclared label, which then has no gradient."""
    return jnp.sum(jnp.where(_is_class(len(values), label), values, 0))


def _is_class(num_classes: int, label: jax.Array) -> jax.Array:
    label = losses.widen_label(label)
    return jnp.arange(num_classes, dtype=label.dtype) == label


def _paper_loss(outputs: Outputs, label: jax.Array) -> jax.Array:
    clamped = jnp.maximum(jax.nn.log_softmax(outputs.values), math.log(P_MIN))
    return cross_entropy(3 * clamped, label)


def _neurips_loss(outputs: Outputs, label: jax.Array) -> jax.Array:
    probability = _at(jax.nn.softmax(5 * outputs.values), label)
    return -jnp.log((1 - P_MIN) * probability + P_MIN / len(outputs.values))


def _margin_loss(outputs: Outputs, label: jax.Array) -> jax.Array:
    logits = outputs.values
    is_true = _is_class(len(logits), label)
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
