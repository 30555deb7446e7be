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

# The paper's floor under a class's probability, which keeps its cross-entropy bounded.
P_MIN = 1e-5
# The margin alone has no gradient on examples that are far on the wrong side.
_CROSS_ENTROPY_WEIGHT = 0.02


class Surrogate(NamedTuple):
    """Stand-ins for one example.

    Attributes:
      loss: `loss(outputs, label)`, which can be differentiated.
      plain: `plain(loss, num_classes)` scales that to stand in for the 0-1 loss.
      events: `events(loss, reference_loss, gamma)`, stand-ins for the indicators that the excess
        loss is at least 0, 1 − γ and 1. Their means are the empirical terms of equation (4) in
        Wu et al., Recursive PAC-Bayes (2024).
    """

    loss: Callable[[Outputs, jax.Array], jax.Array]
    plain: Callable[[jax.Array, int], jax.Array]
    events: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def get_surrogate(surrogate: str | Callable) -> Surrogate:
    """A built-in surrogate by its name, or the one made of a function of (outputs, label)."""
    if callable(surrogate):
        return Surrogate(
            functools.partial(_evaluate_surrogate, surrogate), _leave_unscaled, _compute_coin_events
        )
    if not isinstance(surrogate, str) or surrogate not in SURROGATES:
        raise RpbError(f"surrogate must be one of {', '.join(SURROGATES)}, not {surrogate!r}")
    built_in = SURROGATES[surrogate]
    return built_in._replace(loss=functools.partial(_average_over_positions, built_in.loss))


def warn_without_gradient(surrogate: losses.PerExample, outputs: jax.Array, y: PyTree) -> None:
    """Warns if the traced program shows that this function's gradient is 0 for all outputs."""

    def slope(direction: jax.Array, outputs: jax.Array, label: PyTree) -> jax.Array:
        def value(outputs: jax.Array) -> jax.Array:
            return _evaluate_surrogate(surrogate, Outputs(outputs), label)

        return jax.vjp(value, outputs)[1](direction)[0]

    first_outputs, first_label = jax.tree.map(lambda leaf: leaf[0], (outputs, y))
    direction = _evaluate_surrogate(surrogate, Outputs(first_outputs), first_label)
    program = programs.trace(slope, direction, first_outputs, first_label)
    # The gradient is linear in the direction. If it does not depend on that, it is 0.
    moved = programs.find_dependents(program.operations, program.inputs[:1])
    if programs.is_literal(program.output) or program.output not in moved:
        warnings.warn(
            "the loss that is trained on has a gradient of 0 everywhere, so the posterior will "
            "learn nothing. Train on a smooth stand-in: "
            "objective=functools.partial(core.objective, surrogate=...)",
            RpbWarning,
            stacklevel=3,
        )


def _evaluate_surrogate(surrogate: losses.PerExample, outputs: Outputs, label: PyTree) -> jax.Array:
    """A user's surrogate on one example's sampled outputs, as a float."""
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
    plain = -_pick_at_label(log_probabilities, label)
    if isinstance(smoothing, float) and smoothing == 0:
        return plain
    return (1 - smoothing) * plain - smoothing * jnp.mean(log_probabilities)


def _pick_at_label(values: jax.Array, label: jax.Array) -> jax.Array:
    """`values[label]`, and a constant for an undeclared label, which then has no gradient."""
    return jnp.sum(jnp.where(_is_class(len(values), label), values, 0))


def _is_class(num_classes: int, label: jax.Array) -> jax.Array:
    """A mask over the classes that is true at the label. A label that is no class matches none."""
    label = losses.widen_label(label)
    return jnp.arange(num_classes, dtype=label.dtype) == label


def _compute_paper_loss(outputs: Outputs, label: jax.Array) -> jax.Array:
    """The surrogate "paper": the cross-entropy of floored, then sharpened, probabilities."""
    clamped = jnp.maximum(jax.nn.log_softmax(outputs.values), math.log(P_MIN))
    return cross_entropy(3 * clamped, label)


def _compute_neurips_loss(outputs: Outputs, label: jax.Array) -> jax.Array:
    """The surrogate "neurips": a cross-entropy of a sharpened softmax, mixed with a little noise.

    The noise is `P_MIN` of the uniform distribution, which bounds the loss.
    """
    probability = _pick_at_label(jax.nn.softmax(5 * outputs.values), label)
    return -jnp.log((1 - P_MIN) * probability + P_MIN / len(outputs.values))


def _compute_margin_loss(outputs: Outputs, label: jax.Array) -> jax.Array:
    """The surrogate "margin": about the chance that another class's output beats the label's.

    A little cross-entropy is added. A negative label, which is no class, has the loss 1.
    """
    logits = outputs.values
    is_true = _is_class(len(logits), label)
    rival = jnp.max(jnp.where(is_true, -1e30, logits))
    if outputs.mean is None or outputs.std is None:
        error = jax.nn.sigmoid(2 * (rival - _pick_at_label(logits, label)))
    else:
        # Given the hidden units the true logit is Gaussian: its noise is integrated out.
        deviations = (rival - _pick_at_label(outputs.mean, label)) / (
            _pick_at_label(outputs.std, label) + 1e-3
        )
        error = (1 + jax.lax.erf(deviations / math.sqrt(2))) / 2
    return jnp.where(label < 0, 1, error + _CROSS_ENTROPY_WEIGHT * cross_entropy(logits, label))


def _leave_unscaled(loss: jax.Array, num_classes: int) -> jax.Array:
    """A `Surrogate.plain` for a loss that needs no scaling."""
    return loss


def _make_sigmoid_events(slope: float) -> Callable[[jax.Array, jax.Array, jax.Array], jax.Array]:
    """The paper's `Surrogate.events`: a sigmoid of this slope at each threshold of the excess loss.

    The excess is that of the unscaled cross-entropies.
    """

    def events(loss: jax.Array, reference: jax.Array, gamma: jax.Array) -> jax.Array:
        thresholds = jnp.stack([0 * gamma, 1 - gamma, 1 + 0 * gamma])
        return jax.nn.sigmoid(slope * (loss - gamma * reference - thresholds))

    return events


def _compute_coin_events(loss: jax.Array, reference: jax.Array, gamma: jax.Array) -> jax.Array:
    """The events' probabilities if the two losses are the chances of independent errors."""
    reference = jnp.clip(reference, 0, 1)
    return jnp.stack([1 - reference * (1 - loss), loss, loss * (1 - reference)])


def _scale_paper_loss(loss: jax.Array, num_classes: int) -> jax.Array:
    return loss / math.log(1 / P_MIN)


def _scale_neurips_loss(loss: jax.Array, num_classes: int) -> jax.Array:
    return loss / math.log(num_classes / P_MIN)


SURROGATES = {
    "margin": Surrogate(_compute_margin_loss, _leave_unscaled, _compute_coin_events),
    "paper": Surrogate(_compute_paper_loss, _scale_paper_loss, _make_sigmoid_events(slope=3)),
    "neurips": Surrogate(_compute_neurips_loss, _scale_neurips_loss, _make_sigmoid_events(slope=5)),
}
