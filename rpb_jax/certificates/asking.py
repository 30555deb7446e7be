"""What a certificate is asked to claim, fixed before the evaluation examples are seen."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rpb_jax.arguments import (
    as_tuple,
    check_choice,
    check_instance,
)
from rpb_jax.errors import RpbError

METRICS = ("error", "balanced_error", "recall", "precision", "false_positive_rate")
BY_CLASS = METRICS[2:]
MAX_CLAIMS = 2000
# A balanced error takes one inequality for each class.
MAX_INEQUALITIES = 20_000


class Question(NamedTuple):
    """One claim to make: a metric, its class by index, and its subgroup as (column, value)."""

    metric: str
    label: int | None = None
    subgroup: tuple[str, str] | None = None


@dataclasses.dataclass(frozen=True)
class Questions:
    """The claims that are asked for. Iterating gives all but the overall error. See `questions`.

    Attributes:
      metrics: Pairs of a metric and the index of its class, or None if it has none.
      classes: The names of the classes, by index.
      subgroups: For each column, its values. Every metric is claimed within each of them too.
    """

    metrics: tuple[tuple[str, int | None], ...] = (("error", None),)
    classes: tuple[str, ...] = ()
    subgroups: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for metric, label in self.metrics:
            check_choice("a metric", metric, METRICS)
            if label not in (range(len(self.classes)) if metric in BY_CLASS else [None]):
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
        return sum(1 for _ in self)


def questions(
    metrics: str | Sequence[str] = ("error",),
    classes: Sequence[Any] = (),
    subgroups: Mapping[str, Sequence[Any]] | None = None,
) -> Questions:
    """Lists the claims to make. The error is always among them.

    Args:
      metrics: Any of "error", "balanced_error", "recall", "precision" and "false_positive_rate",
        as a list or joined by commas. The last three are claimed for every class, or for one if it
        is named, as in "recall:Yes".
      classes: The classes, in the order of their indices.
      subgroups: For each subgroup column, its values.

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
    return Questions(tuple(dict.fromkeys(asked)), names, values)


def _parsed(text: str, classes: tuple[str, ...]) -> list[tuple[str, int | None]]:
    metric, colon, name = text.partition(":")
    metric = metric.strip()
    check_choice("a metric", metric, METRICS)
    if metric != "error" and not classes:
        raise RpbError(f"{metric} needs a task with classes")
    if metric not in BY_CLASS:
        if colon:
            raise RpbError(f"{metric} is about all classes: write it without ':{name}'")
        return [(metric, None)]
    if not colon:
        return [(metric, label) for label in range(len(classes))]
    if name not in classes:
        shown = ", ".join(map(repr, classes[:10])) + ", …" * (len(classes) > 10)
        raise RpbError(f"{text} names no class: the classes are {shown}")
    return [(metric, classes.index(name))]
