"""The metrics that can be claimed. All that is known of one is its entry in `CLAIMABLE_METRICS`."""

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from rpb_jax.certificates.confusion import UNKNOWN, Confusion


class MistakeCount(NamedTuple):
    """A rate of mistakes within a part of the examples, such as those of one class.

    Attributes:
      mistakes: The outcomes that count against a metric.
      outcomes: All outcomes that bear on it.
    """

    mistakes: int
    outcomes: int


class TableSums:
    """The sums of a confusion table that every metric is made of. `UNKNOWN` is a key like any.

    Attributes:
      total: The number of outcomes.
      errors: The number of wrong ones.
      n_classes: The number of classes.
      by_label: How many outcomes have each label.
      by_answer: How many have each answer.
      by_cell: How many have each pair of a label and an answer.
    """

    def __init__(self, table: Confusion, n_classes: int) -> None:
        """Adds up the table's cells by label, by answer and by both."""
        self.total = table.total
        self.errors = table.errors
        self.n_classes = n_classes
        self.by_label: collections.Counter[int] = collections.Counter()
        self.by_answer: collections.Counter[int] = collections.Counter()
        self.by_cell: collections.Counter[tuple[int, int]] = collections.Counter()
        for label, answer, count in table.cells:
            self.by_label[label] += count
            self.by_answer[answer] += count
            self.by_cell[label, answer] += count


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metric:
    """A rate of mistakes within a part of the examples, or the mean of several such rates.

    Attributes:
      count_rates: Counts each of those rates, from the `TableSums` and a class's index, which is
        None unless the metric is `by_class`. An output of NaN and an undeclared label must count as
        mistakes wherever they might be.
      is_lower: Whether it is stated as 1 minus that rate, and so as "at least".
      by_class: Whether it is about one class.
      depends_on_answers: Whether the answers decide which examples bear on it. A randomized
        classifier's change from draw to draw, so only one fixed network can claim it.
      heading: The heading of its bars in a report.
      sentence: Its claim in words. `claims.py` fills in the fields.
      can_be_target: Whether `thresholds.py` and `engine/offsets.py` can choose a threshold for it.
    """

    count_rates: Callable[..., list[MistakeCount]]
    is_lower: bool
    by_class: bool
    depends_on_answers: bool
    heading: str
    sentence: str
    can_be_target: bool = False


def _count_missed_cases(sums: TableSums, label: int) -> MistakeCount:
    """Counts, among the examples of a class, those that got another answer."""
    cases = sums.by_label[label]
    return MistakeCount(cases - sums.by_cell[label, label], cases)


def _count_wrong_answers(sums: TableSums, label: int) -> MistakeCount:
    """Counts, among the answers that name a class, those that are wrong."""
    # An output of NaN might be read as any class, so it counts as a wrong answer of this one.
    answers = sums.by_answer[label] + sums.by_answer[UNKNOWN]
    return MistakeCount(answers - sums.by_cell[label, label], answers)


def _count_false_positives(sums: TableSums, label: int) -> MistakeCount:
    """Counts, among the examples of other classes, those that were taken for this class.

    An output of NaN is taken for it, and an example with an undeclared label is always a mistake.
    """
    own_cases_without_answer = sums.by_cell[label, UNKNOWN]
    taken_for_it = _count_wrong_answers(sums, label).mistakes - own_cases_without_answer
    undeclared_counted_already = sums.by_cell[UNKNOWN, label] + sums.by_cell[UNKNOWN, UNKNOWN]
    other_undeclared = sums.by_label[UNKNOWN] - undeclared_counted_already
    return MistakeCount(taken_for_it + other_undeclared, sums.total - sums.by_label[label])


def _count_missed_cases_of_each_class(sums: TableSums, _: None) -> list[MistakeCount]:
    return [_count_missed_cases(sums, label) for label in range(sums.n_classes)]


CLAIMABLE_METRICS = {
    "error": Metric(
        count_rates=lambda sums, _: [MistakeCount(sums.errors, sums.total)],
        is_lower=False,
        by_class=False,
        depends_on_answers=False,
        heading="Wrong answers",
        sentence="It is wrong on {verdict} of the examples{where}",
    ),
    "balanced_error": Metric(
        count_rates=_count_missed_cases_of_each_class,
        is_lower=False,
        by_class=False,
        depends_on_answers=False,
        heading="Wrong answers, every class weighing the same (balanced error)",
        sentence="Its error, averaged over the classes{among}, is {verdict}",
    ),
    "recall": Metric(
        count_rates=lambda sums, label: [_count_missed_cases(sums, label)],
        is_lower=True,
        by_class=True,
        depends_on_answers=False,
        heading="Cases of {name} that it finds (recall)",
        sentence="It finds {verdict} of the examples of class {name}{where} (recall)",
        can_be_target=True,
    ),
    "precision": Metric(
        count_rates=lambda sums, label: [_count_wrong_answers(sums, label)],
        is_lower=True,
        by_class=True,
        depends_on_answers=True,
        heading="Answers {name} that are right (precision)",
        sentence="{verdict} of its answers {name}{among} are right (precision)",
        can_be_target=True,
    ),
    "false_positive_rate": Metric(
        count_rates=lambda sums, label: [_count_false_positives(sums, label)],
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
TARGETS = tuple(name for name, metric in CLAIMABLE_METRICS.items() if metric.can_be_target)
