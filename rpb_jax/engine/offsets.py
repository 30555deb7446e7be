"""Class weights and targets. Both become fixed offsets of the logits, which move the decisions."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax import bounds
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.asking import Aim
from rpb_jax.certificates.metrics import METRICS, TARGETS
from rpb_jax.data.labels import class_key
from rpb_jax.data.messages import listing, warn

ClassWeights = str | tuple[tuple[str, float], ...]

_RELATIONS = {name: ">=" if METRICS[name].is_lower else "<=" for name in TARGETS}
_TARGET = re.compile(r"\s*(\w+)\s*:(.+)([<>]=)\s*(\d*\.?\d+)\s*(%?)\s*", re.DOTALL)
_FEWEST_EXAMPLES = 5
# The pilot's examples may flatter a threshold, and those of the evaluation may be unkind to it.
# The margin for both together is this many standard errors. More can cost a great deal of
# error, where the last examples of a class look like all the others.
_MARGIN = 1.25
_THRESHOLDS = 400


def parse_target(text: str) -> tuple[str, str, float]:
    """The metric, the class and the level of a target such as "recall:Yes>=0.8"."""
    if match := _TARGET.fullmatch(text):
        metric, name, relation, number, percent = match.groups()
        level = float(f"{number}e-2" if percent else number)
        if _RELATIONS.get(metric) == relation and 0 < level < 1:
            return metric, name.strip(), level
    raise RpbError(
        "target must look like 'recall:CLASS>=0.8', 'precision:CLASS>=0.9' or "
        f"'false_positive_rate:CLASS<=0.05', in quotes and between 0 and 1, not {text!r}"
    )


def target_aim(text: str, classes: Sequence[Any] | None) -> Aim:
    """The aim that a target stands for among these classes."""
    metric, name, level = parse_target(text)
    return Aim(metric, level, _class_index("target", name, classes))


def target_offsets(
    aim: Aim, classes: Sequence[Any], logits: np.ndarray, labels: np.ndarray, n: int, nats: float
) -> np.ndarray:
    """The smallest move of the class's logit with which the claim is likely to meet the level.

    Args:
      aim: The target.
      classes: The classes.
      logits: Out-of-fold logits, of shape (examples, classes).
      labels: Those examples' class indices.
      n: The number of examples that the claim will be evaluated on.
      nats: What the claim's bound will pay for its confidence and its KL.
    """
    assert aim.label is not None
    index, name = aim.label, str(classes[aim.label])
    belongs = labels == index
    if min(belongs.sum(), (~belongs).sum()) < _FEWEST_EXAMPLES:
        raise too_few_examples(f"{belongs.sum()} of {len(labels)} are of class {name!r}")
    lead = logits[:, index] - np.delete(logits, index, axis=1).max(axis=1)
    # A rare class gets as many thresholds among its own examples as all the others do.
    steps = np.linspace(0, 1, _THRESHOLDS // 2)
    moves = -np.r_[0, np.quantile(lead[belongs], steps), np.quantile(lead, steps)]
    answered = lead + moves[:, None] >= 0
    right = answered == belongs
    counted = {"recall": belongs, "precision": answered, "false_positive_rate": ~belongs}
    among = np.broadcast_to(counted[aim.metric], right.shape)
    seen = np.maximum(among.sum(axis=1), 1)
    to_come = seen * n / len(labels)
    rate = (right & among).sum(axis=1) / seen
    unlucky = bounds.kl_inverse_lower(rate, _MARGIN**2 / 2 * (1 / seen + 1 / to_come))
    certified = np.asarray(bounds.kl_inverse_lower(unlucky, nats / to_come))

    meets = certified >= 1 - aim.rate
    if not meets.any():
        warn(
            f"No threshold is likely to certify the target for the {aim.metric} of "
            f"{name!r}, so the one that comes closest is used. The certificate "
            "will say whether the target is missed."
        )
        meets = certified == certified.max()
    return np.eye(len(classes))[index] * min(moves[meets], key=abs)


def plain_class_weights(given: Any) -> Any:
    """Class weights from a mapping or a text like "Yes=3,No=1", as pairs of name and weight."""
    if isinstance(given, str) and given != "balanced":
        try:
            pairs = (item.rsplit("=", 1) for item in given.split(","))
            return tuple((name.strip(), float(weight)) for name, weight in pairs)
        except ValueError:
            raise RpbError(
                f"class_weights must be balanced or look like 'Yes=3,No=1', not {given!r}"
            ) from None
    if isinstance(given, Mapping):
        return tuple((str(name), weight) for name, weight in given.items())
    return given


def weight_offsets(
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
        offsets[_class_index("class_weights", name, classes)] = math.log(weight)
    return offsets


def too_few_examples(detail: str) -> RpbError:
    """The refusal of a target that the pilot cannot find a threshold for."""
    return RpbError(
        f"a target's threshold is chosen on the first shuffled examples, but only {detail}: bring "
        "more examples, or give class_weights in its place"
    )


def _class_index(setting: str, name: str, classes: Sequence[Any] | None) -> int:
    if classes is None:
        raise RpbError(f"{setting} needs a task with classes")
    for spelling in (str, class_key):
        if spelling(name) in (names := [spelling(label) for label in classes]):
            return names.index(spelling(name))
    raise RpbError(f"{setting} names no class with {name!r}: the classes are {listing(classes)}")
