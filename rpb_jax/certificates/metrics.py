"""The metrics that can be claimed. All that is known of one is its entry in `METRICS`."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from rpb_jax.certificates.confusion import UNKNOWN, Confusion

# The outcomes that count against a metric, and all that bear on it.
Part = tuple[int, int]


class Margins:
    """The sums of a confusion table that every metric is made of. `UNKNOWN` is a key like any."""

    def __init__(self, table: Confusion, n_classes: int) -> None:
        self.total, self.errors, self.n_classes = table.total, table.errors, n_classes
        self.labelled: collections.Counter[int] = collections.Counter()
        self.answered: collections.Counter[int] = collections.Counter()
        self.cell: collections.Counter[tuple[int, int]] = collections.Counter()
        for label, answer, count in table.cells:
            self.labelled[label] += count
            self.answered[answer] += count
            self.cell[label, answer] += count


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metric:
    """A rate of mistakes within a part of the examples, or the mean of several such rates.

    Attributes:
      parts: `parts(margins, class)` counts each rate. An output of NaN and an undeclared label must
        count against it wherever they might.
      is_lower: Whether it is stated as 1 minus that rate, and so as "at least".
      by_class: Whether it is about one class.
      depends_on_answers: Whether the answers decide which examples bear on it. A randomized
        classifier's change from draw to draw, so only one fixed network can claim it.
      heading: That of its bars in a report.
      sentence: Its claim in words. `claims.py` fills in the fields.
      can_be_target: Whether `thresholds.py` and `engine/offsets.py` can choose a threshold for it.
    """

    parts: Callable[[Margins, Any], list[Part]]
    is_lower: bool
    by_class: bool
    depends_on_answers: bool
    heading: str
    sentence: str
    can_be_target: bool = False


def _missed(sums: Margins, c: int) -> Part:
    return sums.labelled[c] - sums.cell[c, c], sums.labelled[c]


def _wrong_answers(sums: Margins, c: int) -> Part:
    # An output of NaN might be read as any class, so it counts as a wrong answer c.
    answered = sums.answered[c] + sums.answered[UNKNOWN]
    return answered - sums.cell[c, c], answered


def _false_positives(sums: Margins, c: int) -> Part:
    false = _wrong_answers(sums, c)[0] - sums.cell[c, UNKNOWN]
    undeclared = sums.labelled[UNKNOWN] - sums.cell[UNKNOWN, c] - sums.cell[UNKNOWN, UNKNOWN]
    return false + undeclared, sums.total - sums.labelled[c]


METRICS = {
    "error": Metric(
        parts=lambda sums, _: [(sums.errors, sums.total)],
        is_lower=False,
        by_class=False,
        depends_on_answers=False,
        heading="Wrong answers",
        sentence="It is wrong on {verdict} of the examples{where}",
    ),
    "balanced_error": Metric(
        parts=lambda sums, _: [_missed(sums, c) for c in range(sums.n_classes)],
        is_lower=False,
        by_class=False,
        depends_on_answers=False,
        heading="Wrong answers, every class weighing the same (balanced error)",
        sentence="Its error, averaged over the classes{among}, is {verdict}",
    ),
    "recall": Metric(
        parts=lambda sums, c: [_missed(sums, c)],
        is_lower=True,
        by_class=True,
        depends_on_answers=False,
        heading="Cases of {name} that it finds (recall)",
        sentence="It finds {verdict} of the examples of class {name}{where} (recall)",
        can_be_target=True,
    ),
    "precision": Metric(
        parts=lambda sums, c: [_wrong_answers(sums, c)],
        is_lower=True,
        by_class=True,
        depends_on_answers=True,
        heading="Answers {name} that are right (precision)",
        sentence="{verdict} of its answers {name}{among} are right (precision)",
        can_be_target=True,
    ),
    "false_positive_rate": Metric(
        parts=lambda sums, c: [_false_positives(sums, c)],
        is_lower=False,
        by_class=True,
        depends_on_answers=False,
        heading="Other cases that it takes for {name} (false positives)",
        sentence=(
            "It answers {name} for {verdict} of the examples of other classes{where} "
            "(false positives)"
        ),
        can_be_target=True,
    ),
}
TARGETS = tuple(name for name, metric in METRICS.items() if metric.can_be_target)
