"""What a certificate is asked to claim, fixed before the evaluation examples are seen."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from rpb_jax.base.arguments import as_number, as_tuple, check_choice, check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.ledger import round_down
from rpb_jax.certificates.metrics import METRICS, TARGETS

MAX_CLAIMS = 2000
# A balanced error takes one inequality for each class.
MAX_INEQUALITIES = 20_000


class Question(NamedTuple):
    """One claim to make: a metric, its class by index, and its subgroup as (column, value)."""

    metric: str
    label: int | None = None
    subgroup: tuple[str, str] | None = None


@dataclasses.dataclass(frozen=True)
class Aim:
    """A level that is fixed beforehand, for which the evaluation examples choose a threshold.

    Attributes:
      metric: "answered_error", "coverage", or for a target a metric of one class.
      level: The value that the metric is to keep to.
      label: The index of a target's class.
    """

    metric: str
    level: float
    label: int | None = None

    def __post_init__(self) -> None:
        check_choice("an aim", self.metric, ("answered_error", "coverage", *TARGETS))
        if not 0 < as_number(self.metric, self.level) < 1:
            example = 0.02 if self.is_upper else 0.9
            raise RpbError(
                f"{self.metric} must lie strictly between 0 and 1, as {example} does, not "
                f"{self.level}"
            )
        object.__setattr__(self, "level", float(self.level))

    @property
    def is_upper(self) -> bool:
        """Whether the level is one not to exceed."""
        if self.metric in TARGETS:
            return not METRICS[self.metric].is_lower
        return self.metric == "answered_error"

    @property
    def rate(self) -> float:
        """The rate of mistakes that is allowed, rounded down."""
        # The level is stated as it was typed, and stored as the nearest float.
        levels = Fraction(self.level), Fraction(str(self.level))
        return round_down(min(levels) if self.is_upper else 1 - max(levels))

    def is_met_by(self, bound: float) -> bool:
        """Whether a bound on its metric, from the side that matters, keeps to the level."""
        return bound <= self.level if self.is_upper else bound >= self.level

    @property
    def claims(self) -> int:
        """The answered error comes with a claim on the share that is answered."""
        return 1 + (self.metric == "answered_error")


@dataclasses.dataclass(frozen=True)
class Questions:
    """The claims that are asked for. Iterating gives all but the overall error. See `questions`.

    Attributes:
      metrics: Pairs of a metric and the index of its class, or None if it has none.
      classes: The names of the classes, by index.
      subgroups: For each column, its values. Every metric is claimed within each of them too.
      aims: Those that choose a threshold, any target first. Iterating leaves their claims out.
      target: A run's target, whose threshold comes from its first examples. One of `metrics` shows
        whether it is met.
    """

    metrics: tuple[tuple[str, int | None], ...] = (("error", None),)
    classes: tuple[str, ...] = ()
    subgroups: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    aims: tuple[Aim, ...] = ()
    target: Aim | None = None

    def __post_init__(self) -> None:
        for index, aim in enumerate(self.aims):
            if aim.metric != "coverage" and not self.classes:
                raise RpbError(f"{aim.metric} needs classes: a regression can have a coverage")
            is_target = aim.metric in TARGETS
            if aim.label not in (range(len(self.classes) * (not index)) if is_target else [None]):
                raise RpbError(f"aim number {index} cannot be about class number {aim.label}")
        for metric, label in self.metrics:
            check_choice("a metric", metric, tuple(METRICS))
            if label not in (range(len(self.classes)) if METRICS[metric].by_class else [None]):
                raise RpbError(f"{metric} cannot be asked of class number {label}")
        parts = 1 + sum(map(len, self.subgroups.values()))
        claims = parts * len(self.metrics)
        by_class = parts * len(self.classes) * (("balanced_error", None) in self.metrics)
        if claims > MAX_CLAIMS or by_class > MAX_INEQUALITIES:
            size, limit, what = claims, MAX_CLAIMS, "claims"
            if claims <= MAX_CLAIMS:
                size, limit, what = by_class, MAX_INEQUALITIES, "class errors for balanced_error"
            columns = "".join(f"; {c} has {len(v)} values" for c, v in self.subgroups.items())
            raise RpbError(
                f"that makes {size} {what}, and the limit is {limit}{columns}: use subgroup "
                "columns with fewer values, fewer metrics, or one class, as in recall:CLASS"
            )

    def __iter__(self) -> Iterator[Question]:
        parts = [(column, value) for column, values in self.subgroups.items() for value in values]
        for subgroup in (None, *parts):
            for metric, label in self.metrics:
                if (metric, subgroup) != ("error", None):
                    yield Question(metric, label, subgroup)

    @property
    def count(self) -> int:
        """The number of claims beside the overall error."""
        return sum(1 for _ in self) + sum(aim.claims for aim in self.aims)

    @property
    def has_target(self) -> bool:
        """Whether a threshold changes the answers themselves, on which all other claims depend."""
        return any(aim.label is not None for aim in self.aims)


def questions(
    metrics: str | Sequence[str] = ("error",),
    classes: Sequence[Any] = (),
    subgroups: Mapping[str, Sequence[Any]] | None = None,
    *,
    answered_error: float | None = None,
    coverage: float | None = None,
) -> Questions:
    """Lists the claims to make. The error is always among them.

    Args:
      metrics: Any of "error", "balanced_error", "recall", "precision" and "false_positive_rate",
        as a list or joined by commas. The last three are claimed for every class, or for one if it
        is named, as in "recall:Yes".
      classes: The classes, in the order of their indices.
      subgroups: For each subgroup column, its values.
      answered_error: The most error among the answers of a model that may abstain.
      coverage: How often a set of classes, or a regression's interval, is to hold the truth.

    >>> questions("recall:Yes", ["No", "Yes"], {"sex": ["F", "M"]}).count
    5
    """
    names = tuple(map(str, as_tuple("classes", classes)))
    subgroups = {} if subgroups is None else subgroups
    check_instance("subgroups", subgroups, Mapping)
    asked: list[tuple[str, int | None]] = [("error", None)]
    texts = metrics.split(",") if isinstance(metrics, str) else metrics
    for text in as_tuple("metrics", texts, str):
        asked += _parsed(text, names)
    values = {
        str(column): tuple(dict.fromkeys(map(str, as_tuple(f"subgroup {column}", items))))
        for column, items in subgroups.items()
    }
    if values and not names:
        raise RpbError("claims about subgroups need a task with classes")
    levels = {"answered_error": answered_error, "coverage": coverage}
    aims = tuple(Aim(metric, level) for metric, level in levels.items() if level is not None)
    return Questions(tuple(dict.fromkeys(asked)), names, values, aims)


def _parsed(text: str, classes: tuple[str, ...]) -> list[tuple[str, int | None]]:
    metric, colon, name = text.partition(":")
    metric = metric.strip()
    check_choice("a metric", metric, tuple(METRICS))
    if metric != "error" and not classes:
        raise RpbError(f"{metric} needs a task with classes")
    if not METRICS[metric].by_class:
        if colon:
            raise RpbError(f"{metric} is about all classes: write it without ':{name}'")
        return [(metric, None)]
    if not colon:
        return [(metric, label) for label in range(len(classes))]
    if name not in classes:
        shown = ", ".join(map(repr, classes[:10])) + ", …" * (len(classes) > 10)
        raise RpbError(f"{text} names no class: the classes are {shown}")
    return [(metric, classes.index(name))]
