"""What a certificate is asked to claim, fixed before the evaluation examples are seen."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from rpb_jax.base.arguments import as_number, as_tuple, check_choice, check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.ledger import round_fraction_down
from rpb_jax.certificates.metrics import CLAIMABLE_METRICS, TARGETS

MAX_CLAIMS = 2000
# A balanced error takes one inequality for each class.
MAX_INEQUALITIES = 20_000
_CLASSES_IN_A_MESSAGE = 10


class Question(NamedTuple):
    """One claim to make.

    Attributes:
      metric: A key of `CLAIMABLE_METRICS`.
      label: The index of its class; None for a metric that is about all classes.
      subgroup: The column and the value that it is about; None for all examples.
    """

    metric: str
    label: int | None = None
    subgroup: tuple[str, str] | None = None


@dataclasses.dataclass(frozen=True)
class Aim:
    """A level that is fixed beforehand, for which the evaluation examples choose a threshold.

    An aim about one class, such as its recall, is called a *target*.

    Attributes:
      metric: "answered_error", "coverage", or for a target a metric of one class.
      level: The value that the metric is to keep to.
      label: The index of a target's class.
    """

    metric: str
    level: float
    label: int | None = None

    def __post_init__(self) -> None:
        """Refuses an unknown metric, and a level that is not strictly between 0 and 1."""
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
        """Whether the level is one not to exceed, and not one to reach."""
        if self.metric in TARGETS:
            return not CLAIMABLE_METRICS[self.metric].is_lower
        return self.metric == "answered_error"

    @property
    def rate(self) -> float:
        """The rate of mistakes that is allowed, rounded down."""
        # The level is stated as it was typed, and stored as the nearest float. Both must hold.
        as_stored = Fraction(self.level)
        as_typed = Fraction(str(self.level))
        if self.is_upper:
            return round_fraction_down(min(as_stored, as_typed))
        return round_fraction_down(1 - max(as_stored, as_typed))

    def is_met_by(self, bound: float) -> bool:
        """Whether a bound on its metric, from the side that matters, keeps to the level."""
        return bound <= self.level if self.is_upper else bound >= self.level

    @property
    def n_claims(self) -> int:
        """The number of its claims. The answered error comes with one on the share answered."""
        return 2 if self.metric == "answered_error" else 1


@dataclasses.dataclass(frozen=True)
class Questions:
    """The claims that are asked for. Make one with `questions`.

    Iterating gives a `Question` for each claim, except the overall error and those of the aims.

    Attributes:
      metrics: Pairs of a metric and the index of its class, or None if it has none.
      classes: The names of the classes, by index.
      subgroups: For each column, its values. Every metric is claimed within each of them too.
      aims: Those for which the evaluation examples choose a threshold, any target first.
      target: A run's target, whose threshold comes from its first examples. One of `metrics` shows
        whether it is met.
    """

    metrics: tuple[tuple[str, int | None], ...] = (("error", None),)
    classes: tuple[str, ...] = ()
    subgroups: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    aims: tuple[Aim, ...] = ()
    target: Aim | None = None

    def __post_init__(self) -> None:
        self._check_aims()
        self._check_metrics()
        self._check_limits()

    def __iter__(self) -> Iterator[Question]:
        """Yields each metric for all examples and then for each subgroup, but the overall error."""
        populations: list[tuple[str, str] | None] = [None]
        for column, values in self.subgroups.items():
            populations += [(column, value) for value in values]
        for subgroup in populations:
            for metric, label in self.metrics:
                is_overall_error = metric == "error" and subgroup is None
                if not is_overall_error:
                    yield Question(metric, label, subgroup)

    @property
    def count(self) -> int:
        """The number of claims beside the overall error."""
        return len(list(self)) + sum(aim.n_claims for aim in self.aims)

    @property
    def has_target(self) -> bool:
        """Whether a threshold changes the answers themselves, on which all other claims depend."""
        return any(aim.label is not None for aim in self.aims)

    def _is_class(self, label: int | None) -> bool:
        return label in range(len(self.classes))

    def _check_aims(self) -> None:
        """Refuses an aim whose class does not fit its metric, and a target that is not first.

        A target is an aim about one class. Only it has a class, and the others must have none.
        """
        for index, aim in enumerate(self.aims):
            if aim.metric != "coverage" and not self.classes:
                raise RpbError(f"{aim.metric} needs classes: a regression can have a coverage")
            if aim.metric in TARGETS:
                is_valid = index == 0 and self._is_class(aim.label)
            else:
                is_valid = aim.label is None
            if not is_valid:
                raise RpbError(f"aim number {index} cannot be about class number {aim.label}")

    def _check_metrics(self) -> None:
        """Refuses an unknown metric, and one whose class does not fit it."""
        for metric, label in self.metrics:
            check_choice("a metric", metric, tuple(CLAIMABLE_METRICS))
            is_valid = (
                self._is_class(label) if CLAIMABLE_METRICS[metric].by_class else label is None
            )
            if not is_valid:
                raise RpbError(f"{metric} cannot be asked of class number {label}")

    def _check_limits(self) -> None:
        """Refuses too many claims, and balanced errors that need too many inequalities."""
        # All examples together, and each subgroup.
        populations = 1 + sum(len(values) for values in self.subgroups.values())
        claims = populations * len(self.metrics)
        if claims > MAX_CLAIMS:
            raise RpbError(self._describe_limit(f"{claims} claims", MAX_CLAIMS))
        class_errors = populations * len(self.classes)
        if ("balanced_error", None) in self.metrics and class_errors > MAX_INEQUALITIES:
            amount = f"{class_errors} class errors for balanced_error"
            raise RpbError(self._describe_limit(amount, MAX_INEQUALITIES))

    def _describe_limit(self, amount: str, limit: int) -> str:
        """Returns the message for an `amount`, in words, that is above its limit."""
        columns = "".join(
            f"; {column} has {len(values)} values" for column, values in self.subgroups.items()
        )
        return (
            f"that makes {amount}, and the limit is {limit}{columns}: use subgroup "
            "columns with fewer values, fewer metrics, or one class, as in recall:CLASS"
        )


def questions(
    metrics: str | Sequence[str] = ("error",),
    classes: Sequence[object] = (),
    subgroups: Mapping[str, Sequence[object]] | None = None,
    *,
    answered_error: float | None = None,
    coverage: float | None = None,
) -> Questions:
    """Lists the claims to make, for `Plan.asking` or `certify_tables`.

    The error is always among them. They must be fixed without the evaluation examples. All claims
    share δ, so each loosens the others a little, and at most 2,000 are allowed.

    Args:
      metrics: Any of "error", "balanced_error", "recall", "precision" and "false_positive_rate",
        as a list or joined by commas. The last three are claimed for every class, or for one if it
        is named, as in "recall:Yes". Only one fixed network can claim a precision.
      classes: The classes, in the order of their indices.
      subgroups: For each subgroup column, its values. Every metric is claimed within each too.
      answered_error: The most error among the answers of a model that may abstain.
      coverage: How often a set of classes, or a regression's interval, is to hold the truth.

    >>> questions("recall:Yes", ["No", "Yes"], {"sex": ["F", "M"]}).count
    5
    """
    class_names = tuple(str(label) for label in as_tuple("classes", classes))
    if subgroups is None:
        subgroups = {}
    check_instance("subgroups", subgroups, Mapping)

    asked: list[tuple[str, int | None]] = [("error", None)]
    texts = metrics.split(",") if isinstance(metrics, str) else metrics
    for text in as_tuple("metrics", texts, str):
        asked += _parse_metric(text, class_names)

    values_by_column = {}
    for column, values in subgroups.items():
        value_names = [str(value) for value in as_tuple(f"subgroup {column}", values)]
        values_by_column[str(column)] = tuple(dict.fromkeys(value_names))
    if values_by_column and not class_names:
        raise RpbError("claims about subgroups need a task with classes")

    levels = {"answered_error": answered_error, "coverage": coverage}
    aims = tuple(Aim(metric, level) for metric, level in levels.items() if level is not None)
    return Questions(tuple(dict.fromkeys(asked)), class_names, values_by_column, aims)


def _parse_metric(text: str, classes: tuple[str, ...]) -> list[tuple[str, int | None]]:
    """Reads "METRIC" or "METRIC:CLASS" as pairs of the metric and a class's index, or None.

    A metric of one class that names none stands for every class.
    """
    metric, colon, name = text.partition(":")
    metric = metric.strip()
    check_choice("a metric", metric, tuple(CLAIMABLE_METRICS))
    if metric != "error" and not classes:
        raise RpbError(f"{metric} needs a task with classes")
    if not CLAIMABLE_METRICS[metric].by_class:
        if colon:
            raise RpbError(f"{metric} is about all classes: write it without ':{name}'")
        return [(metric, None)]
    if not colon:
        return [(metric, label) for label in range(len(classes))]
    if name not in classes:
        shown = ", ".join(repr(known) for known in classes[:_CLASSES_IN_A_MESSAGE])
        if len(classes) > _CLASSES_IN_A_MESSAGE:
            shown += ", …"
        raise RpbError(f"{text} names no class: the classes are {shown}")
    return [(metric, classes.index(name))]
