"""Class weights and targets. Both become fixed offsets of the logits, which move the decisions."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax import bounds
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.asking import Aim
from rpb_jax.certificates.metrics import CLAIMABLE_METRICS, TARGETS
from rpb_jax.data.labels import make_class_key
from rpb_jax.data.messages import itemize, warn

# Pairs of a class's name and its weight, or "balanced".
ClassWeights = str | tuple[tuple[str, float], ...]

# A target asks for a high value of a metric that is bounded from below, and the other way round.
_RELATIONS = {name: ">=" if CLAIMABLE_METRICS[name].is_lower else "<=" for name in TARGETS}
_TARGET_PATTERN = re.compile(
    r"""
    \s* (?P<metric>\w+) \s* :
    (?P<class_name>.+)
    (?P<relation>[<>]=) \s*
    (?P<number>\d*\.?\d+) \s* (?P<percent>%?) \s*
    """,
    re.DOTALL | re.VERBOSE,
)
# A threshold needs this many examples of the class, and this many of the others.
_FEWEST_ON_EACH_SIDE = 5
# The pilot's examples may flatter a threshold, and those of the evaluation may be unkind to it.
# The margin for both together is this many standard errors. More can cost a great deal of
# error, where the last examples of a class look like all the others.
_MARGIN_IN_STANDARD_ERRORS = 1.25
_THRESHOLDS_TRIED = 400


class ParsedTarget(NamedTuple):
    """The parts of a target such as "recall:Yes>=0.8": "recall", "Yes" and 0.8."""

    metric: str
    class_name: str
    level: float


def parse_target(text: str) -> ParsedTarget:
    """Reads a target such as "recall:Yes>=0.8" or "false_positive_rate:Yes<=5%"."""
    match = _TARGET_PATTERN.fullmatch(text)
    if match:
        number = match["number"]
        level = float(f"{number}e-2" if match["percent"] else number)
        if _RELATIONS.get(match["metric"]) == match["relation"] and 0 < level < 1:
            return ParsedTarget(match["metric"], match["class_name"].strip(), level)
    raise RpbError(
        "target must look like 'recall:CLASS>=0.8', 'precision:CLASS>=0.9' or "
        f"'false_positive_rate:CLASS<=0.05', in quotes and between 0 and 1, not {text!r}"
    )


def parse_target_aim(text: str, classes: Sequence[Any] | None) -> Aim:
    """Reads a target such as "recall:Yes>=0.8" as an `Aim` about one of these classes."""
    target = parse_target(text)
    return Aim(target.metric, target.level, _find_class("target", target.class_name, classes))


def choose_target_offsets(
    aim: Aim, classes: Sequence[Any], logits: np.ndarray, labels: np.ndarray, n: int, nats: float
) -> np.ndarray:
    """Chooses offsets of the logits, one for each class, with which a target is likely to be met.

    Only the logit of the target's class is moved, and by as little as will do.

    Args:
      aim: The target.
      classes: The classes.
      logits: Out-of-fold logits, of shape (examples, classes).
      labels: Those examples' class indices.
      n: The number of examples that the claim will be evaluated on.
      nats: What the claim's bound will pay for its confidence and its KL.
    """
    assert aim.label is not None
    index = aim.label
    name = str(classes[index])
    in_class = labels == index
    if min(in_class.sum(), (~in_class).sum()) < _FEWEST_ON_EACH_SIDE:
        raise make_too_few_error(f"{in_class.sum()} of {len(labels)} are of class {name!r}")
    # How far the class's logit is above the best other one. The class is predicted from 0 up.
    lead = logits[:, index] - np.delete(logits, index, axis=1).max(axis=1)
    # A rare class gets as many thresholds among its own examples as all the others do.
    levels = np.linspace(0, 1, _THRESHOLDS_TRIED // 2)
    moves = -np.r_[0, np.quantile(lead[in_class], levels), np.quantile(lead, levels)]
    is_predicted = lead + moves[:, None] >= 0
    likely_bounds = _forecast_bounds(aim.metric, is_predicted, in_class, n, nats)

    meets_target = likely_bounds >= 1 - aim.rate
    if not meets_target.any():
        warn(
            f"No threshold is likely to certify the target for the {aim.metric} of "
            f"{name!r}, so the one that comes closest is used. The certificate "
            "will say whether the target is missed."
        )
        meets_target = likely_bounds == likely_bounds.max()
    smallest_move = min(moves[meets_target], key=abs)
    return np.eye(len(classes))[index] * smallest_move


def _forecast_bounds(
    metric: str, is_predicted: np.ndarray, in_class: np.ndarray, n: int, nats: float
) -> np.ndarray:
    """For each threshold, the lower bound that the metric's rate of right answers is likely to get.

    Args:
      metric: Says among which examples the right answers are counted.
      is_predicted: Whether the class is predicted, in shape (thresholds, examples).
      in_class: Whether each example is of the class.
      n: The number of examples that the claim will be evaluated on.
      nats: What the claim's bound will pay for its confidence and its KL.
    """
    is_right = is_predicted == in_class
    counted = {"recall": in_class, "precision": is_predicted, "false_positive_rate": ~in_class}
    is_counted = np.broadcast_to(counted[metric], is_right.shape)
    n_seen = np.maximum(is_counted.sum(axis=1), 1)
    n_to_come = n_seen * n / len(in_class)
    rate = (is_right & is_counted).sum(axis=1) / n_seen
    margin = _MARGIN_IN_STANDARD_ERRORS**2 / 2 * (1 / n_seen + 1 / n_to_come)
    unlucky_rate = bounds.kl_inverse_lower(rate, margin)
    return np.asarray(bounds.kl_inverse_lower(unlucky_rate, nats / n_to_come))


def parse_class_weights(given: Any) -> Any:
    """Turns a mapping, or a text like "Yes=3,No=1", into pairs of a class's name and its weight.

    Anything else, such as "balanced", is returned as it is, for the caller to check.
    """
    if isinstance(given, Mapping):
        return tuple((str(name), weight) for name, weight in given.items())
    if not isinstance(given, str) or given == "balanced":
        return given
    pairs = [item.rsplit("=", 1) for item in given.split(",")]
    try:
        return tuple((name.strip(), float(weight)) for name, weight in pairs)
    except ValueError:
        raise RpbError(
            f"class_weights must be balanced or look like 'Yes=3,No=1', not {given!r}"
        ) from None


def compute_weight_offsets(
    weights: ClassWeights, classes: Sequence[Any] | None, labels: np.ndarray
) -> np.ndarray:
    """The offsets that make a mistake on each class count by its weight: the weights' logarithms.

    Args:
      weights: Pairs of a class's name and its weight, which is 1 for the others; or "balanced",
        the inverse of each class's frequency.
      classes: The classes.
      labels: The class indices of the examples that the frequencies may come from.
    """
    if classes is None:
        raise RpbError("class_weights needs a task with classes")
    if isinstance(weights, str):
        # Half an example more for each class keeps the weight of an unseen one finite.
        offsets = -np.log(np.bincount(labels[labels >= 0], minlength=len(classes)) + 0.5)
        return offsets - offsets.min()
    offsets = np.zeros(len(classes))
    for name, weight in weights:
        if not 0 < weight < math.inf:
            raise RpbError(f"the weight of class {name!r} must be positive, not {weight}")
        offsets[_find_class("class_weights", name, classes)] = math.log(weight)
    return offsets


def make_too_few_error(detail: str) -> RpbError:
    """Makes the error for a target that has too few examples to choose a threshold on."""
    return RpbError(
        f"a target's threshold is chosen on the first shuffled examples, but only {detail}: bring "
        "more examples, or give class_weights in its place"
    )


def _find_class(setting: str, name: str, classes: Sequence[Any] | None) -> int:
    """The index of the class that a setting names: by its exact text, or else another spelling."""
    if classes is None:
        raise RpbError(f"{setting} needs a task with classes")
    for spell in (str, make_class_key):
        names = [spell(label) for label in classes]
        if spell(name) in names:
            return names.index(spell(name))
    raise RpbError(f"{setting} names no class with {name!r}: the classes are {itemize(classes)}")
