"""Thresholds that are chosen on the evaluation rows, for a fixed model that never saw them.

Coverage takes an order statistic (Wilks, 1941; Vovk, 2012). Every other aim walks along a list of
thresholds and stops at the first that fails its test (Angelopoulos et al., 2021). The list and its
start come from a first part of the rows, which is set aside and tests nothing.
"""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import arithmetic
from rpb_jax.certificates.asking import Aim
from rpb_jax.certificates.confusion import UNKNOWN
from rpb_jax.certificates.decisions import Decision

# One row in this many is set aside to make the list, up to the limit.
_SET_ASIDE_ONE_IN = 5
_MOST_SET_ASIDE = 5000
# A claim that depends on the chosen threshold divides its share by the length of the list.
_MOST_THRESHOLDS = 60
# The neighbours of the nth threshold lie within n divided by this.
_NEIGHBOURHOOD_DIVISOR = 6
# A list ends where the rows set aside are this many standard errors above the aim.
_CLEAR_FAILURE = 3.0
# Many scores may sit at an order statistic, and another runtime rounds them all another way. So it
# is raised by this fraction, and an interval also by four float32 steps of the largest target.
_ORDER_STATISTIC_MARGIN = 1e-4
_FOUR_FLOAT32_STEPS = 4 * 2.0**-23
_TRIAL_CURVE_POINTS = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
    """The evidence for one aim: what was counted at each threshold that it might choose.

    An aim is a level to certify, such as a coverage of 90%. The walk tests the thresholds in order,
    and stops at the first that fails.

    Attributes:
      n: The rows that tested it.
      n_aside: The rows before them, which made the list.
      thresholds: The list, in the order of the walk. For coverage, the order statistic if any.
      counted: At each threshold, the rows that bear on the aim, such as those that are answered.
      wrong: How many of those count against it.
      sizes: At each threshold, the rows whose score reaches it; for coverage, the sets' labels.
      chosen: The position of the threshold that is deployed; None if none passed.
      fallback: For a target, the threshold that is deployed if none passed.
      curve: Pairs of `counted` and `wrong` at other thresholds. No claim rests on them.
    """

    n: int
    n_aside: int = 0
    thresholds: tuple[float, ...] = ()
    counted: tuple[int, ...] = ()
    wrong: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    chosen: int | None = None
    fallback: float | None = None
    curve: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        """Refuses counts that its rows cannot have given, and a choice that is not listed."""
        columns = (self.counted, self.wrong, self.sizes)
        are_complete = all(len(column) == len(self.thresholds) for column in columns)
        pairs = zip(self.wrong, self.counted, strict=False)
        are_possible = all(0 <= wrong <= counted <= self.n for wrong, counted in pairs)
        if not (are_complete and are_possible):
            raise RpbError("a trial needs counts of its own rows for each of its thresholds")
        if self.chosen is not None and self.chosen not in range(len(self.thresholds)):
            raise RpbError(f"a trial has no threshold number {self.chosen}")

    @property
    def deployed_threshold(self) -> float | None:
        """The threshold to predict with: the chosen one, or if none passed a target's fallback.

        It is None if none passed and the aim is not about one class, and so has no fallback.
        """
        return self.fallback if self.chosen is None else self.thresholds[self.chosen]

    @property
    def candidates(self) -> int:
        """How many thresholds might have been deployed. A claim that depends on it pays for all."""
        fallbacks = 0 if self.fallback is None else 1
        return max(1, len(self.thresholds) + fallbacks)

    def count_passed(self, rate: float, share: float) -> int:
        """Walks along the thresholds, and counts those that pass before the first that fails.

        One passes if the exact binomial bound on its rate of mistakes, at the level `share`, is at
        most `rate`. One without any rows fails.
        """
        requests = {
            position: arithmetic.request_binomial_tail(self.wrong[position], counted, share)
            for position, counted in enumerate(self.counted)
            if counted
        }
        upper_bounds = arithmetic.evaluate(requests)
        for position in range(len(self.thresholds)):
            if not upper_bounds.get(position, 1.0) <= rate:
                return position
        return len(self.thresholds)


def try_aims(
    aims: Sequence[Aim], share: float, scores: np.ndarray, labels: np.ndarray
) -> tuple[Trial, ...]:
    """Chooses and tests a threshold for each aim, and returns the evidence.

    An aim is a level to certify, such as a coverage of 90%. Its evidence is a `Trial`: the mistakes
    at each candidate threshold, and which was chosen.

    Args:
      aims: As a `Questions` holds them: any target first.
      share: The probability with which each claim may fail.
      scores: Shape (n, classes), or a regression's outputs (n, 1). The rows are in random order.
      labels: Shape (n,). Class indices, −1 for no class; or a regression's floats.
    """
    # A target changes the answers, so the answered error depends on its threshold, and pays for it.
    decision = Decision()
    share_for_answers = share
    trials = []
    for aim in aims:
        if aim.metric == "coverage":
            trial = _try_coverage(aim, share, scores, labels)
        elif aim.label is None:
            answers = _judge_answers(decision, scores, labels)
            trial = _walk_thresholds(aim, share_for_answers, answers)
        else:
            trial = _try_target(aim, aim.label, share, scores, labels)
            decision = build_chosen_decision([aim], [trial])
            share_for_answers = divide_among_thresholds(share, trial)
        trials.append(trial)
    return tuple(trials)


def build_chosen_decision(aims: Sequence[Aim], trials: Sequence[Trial]) -> Decision:
    """Builds the `Decision`, which turns scores into answers, from the thresholds found for aims.

    An aim is a level to certify, such as a coverage of 90%, and its trial is the test of its
    candidate thresholds. The threshold that the trial chose is used. If none passed, an aim about
    one class uses its trial's fallback, and any other aim has no threshold.
    """
    return Decision.of(
        (aim.metric, aim.label, trial.deployed_threshold)
        for aim, trial in zip(aims, trials, strict=True)
    )


def divide_among_thresholds(share: float, trial: Trial) -> float:
    """Divides a probability of failure among a trial's candidate thresholds, rounding down.

    Any of them, the fallback included, might have been the one to predict with. So a claim that
    depends on the threshold must hold at each of them.
    """
    return math.nextafter(share / trial.candidates, 0)


def find_most_mistakes(n: int, rate: float, share: float) -> int | None:
    """Finds the most mistakes among n rows that still certify `rate`; None if even 0 are too many.

    That is the largest k with P(Binomial(n, rate) ≤ k) ≤ share.

    >>> find_most_mistakes(300, 0.1, 0.035), find_most_mistakes(31, 0.1, 0.035)
    (20, None)
    """

    def is_too_many(mistakes: int) -> bool:
        return (
            not arithmetic.evaluate_one(arithmetic.request_binomial_tail(mistakes, n, share))
            <= rate
        )

    fewest_that_fail = bisect.bisect_left(range(n), True, key=is_too_many)
    return fewest_that_fail - 1 if fewest_that_fail else None


def _try_coverage(aim: Aim, share: float, scores: np.ndarray, labels: np.ndarray) -> Trial:
    """Finds the smallest sets or intervals that leave out no more rows than the aim allows.

    The trial has no threshold if the rows are too few, or too many of them have no score.
    """
    n = len(labels)
    is_regression = labels.dtype.kind == "f"
    # A row's misfit says how badly its truth fits. Without a score or a class, it is infinite.
    if is_regression:
        misfits = np.abs(labels.astype(np.float64) - scores[:, 0])
    else:
        misfits = np.where(labels < 0, np.nan, -scores[np.arange(n), labels])
    misfits = np.sort(np.where(np.isnan(misfits), np.inf, misfits))

    allowed = find_most_mistakes(n, aim.rate, share)
    worst_covered = math.inf if allowed is None else float(misfits[n - 1 - allowed])
    if not math.isfinite(worst_covered):
        never_covered = int(np.sum(misfits == np.inf))
        return Trial(n=n, curve=((n, never_covered),))

    worst_covered += _ORDER_STATISTIC_MARGIN * abs(worst_covered)
    if is_regression:
        threshold = worst_covered + _FOUR_FLOAT32_STEPS * float(np.abs(labels).max())
    else:
        threshold = 0.0 - worst_covered  # A minus sign alone would turn 0 into -0.0.
    decision = Decision(covering=threshold)
    wrong = n - int(decision.covers(scores, labels).sum())
    size = n if is_regression else int(decision.build_sets(scores).sum())
    return Trial(
        n=n, thresholds=(threshold,), counted=(n,), wrong=(wrong,), sizes=(size,), chosen=0
    )


class _ScoredRows(NamedTuple):
    """Rows on which a threshold decides whether an answer is given.

    Attributes:
      scores: Each row's score for that answer; NaN if it has none.
      are_right: Whether the answer would be right.
    """

    scores: np.ndarray
    are_right: np.ndarray

    def select(self, rows: slice) -> "_ScoredRows":
        return _ScoredRows(self.scores[rows], self.are_right[rows])

    def count_right_reaching(self, thresholds: np.ndarray) -> np.ndarray:
        """Counts at each threshold the rows whose score reaches it and whose answer is right."""
        return _count_scores_reaching(self.scores[self.are_right], thresholds)

    def count_wrong_reaching(self, thresholds: np.ndarray) -> np.ndarray:
        """Counts at each threshold the rows whose score reaches it and whose answer is wrong."""
        return _count_scores_reaching(self.scores[~self.are_right], thresholds)

    def tally(self, metric: str, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Counts at each threshold the rows that bear on the metric, and the mistakes among them.

        A row without a score is a mistake wherever it might bear on the metric.
        """
        right = self.count_right_reaching(thresholds)
        wrong = self.count_wrong_reaching(thresholds)
        lacks_score = np.isnan(self.scores)
        if metric == "recall":
            positives = self.are_right.sum()
            return np.full_like(right, positives), positives - right
        if metric == "false_positive_rate":
            are_negative = ~self.are_right
            false_positives = wrong + np.sum(lacks_score & are_negative)
            return np.full_like(right, np.sum(are_negative)), false_positives
        assert metric in ("precision", "answered_error")
        mistakes = wrong + lacks_score.sum()
        return right + mistakes, mistakes

    def list_thresholds(self) -> np.ndarray:
        """Lists rising thresholds: one below all scores, those between them, and one above all."""
        distinct = np.unique(self.scores[np.isfinite(self.scores)])
        if not len(distinct):
            return np.zeros(1)
        spacing = np.ptp(distinct) / len(distinct)
        if spacing == 0:
            spacing = 1.0
        midpoints = distinct[:-1] / 2 + distinct[1:] / 2
        return np.r_[distinct[0] - spacing, midpoints, distinct[-1] + spacing]


def _count_scores_reaching(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Counts for each threshold the scores that are at least as high. NaN reaches none."""
    rising = np.sort(scores[~np.isnan(scores)])
    return len(rising) - np.searchsorted(rising, thresholds)


def _judge_answers(decision: Decision, scores: np.ndarray, labels: np.ndarray) -> _ScoredRows:
    """Returns the score of the answer that `decision` gives each row, and whether that is right."""
    answers = decision.choose_answers(scores)
    are_right = (answers == labels) & (answers != UNKNOWN)
    return _ScoredRows(decision.score_answers(scores), are_right)


def _count_set_aside(n: int) -> int:
    """Returns how many of n rows, the first ones, make the list of thresholds."""
    return min(n // _SET_ASIDE_ONE_IN, _MOST_SET_ASIDE)


def _space_indices_evenly(first: int, last: int, most: int) -> np.ndarray:
    """Returns up to `most` different whole numbers, evenly spaced from `first` to `last`."""
    return np.unique(np.linspace(first, last, most).astype(int))


def _plan_walk(aim: Aim, aside: _ScoredRows, n: int) -> np.ndarray:
    """Lists the thresholds for a walk on n other rows, from the safest to the boldest.

    It starts where the rows set aside predict the clearest pass, and ends just after the last
    threshold at which they do not clearly fail. The walk will test them in this order against the
    aim's allowed rate of mistakes, and stop at the first that fails. `aside` are the rows that are
    set aside for making this list.
    """
    thresholds = aside.list_thresholds()
    if aim.metric != "recall":  # Only for recall is a low threshold the safe one.
        thresholds = thresholds[::-1]
    counted, wrong = aside.tally(aim.metric, thresholds)
    deviation = math.sqrt(aim.rate * (1 - aim.rate))

    # By how many standard errors each threshold should pass on the n rows. A few lucky rows must
    # not decide the start, so that is averaged over its neighbours, and the start is amid the best.
    expected_counted = counted * n / max(len(aside.scores), 1)
    cautious_rate = (wrong + 1) / (counted + 1)
    lead = (aim.rate - cautious_rate) * np.sqrt(expected_counted) / deviation
    lead = np.where(counted > 0, _average_over_neighbours(lead), -np.inf)
    nearly_best = np.flatnonzero(lead >= lead.max() - 1)
    first = int(nearly_best[len(nearly_best) // 2])

    is_hopeful = wrong <= aim.rate * counted + _CLEAR_FAILURE * deviation * np.sqrt(counted)
    last_hopeful = int(np.flatnonzero(is_hopeful).max(initial=0))
    last = min(last_hopeful + 1, len(thresholds) - 1)
    return thresholds[_space_indices_evenly(first, max(first, last), _MOST_THRESHOLDS)]


def _average_over_neighbours(values: np.ndarray) -> np.ndarray:
    """Replaces each value by the mean of a window around it, whose width grows with its index."""
    indices = np.arange(len(values))
    reach = indices // _NEIGHBOURHOOD_DIVISOR
    starts = indices - reach
    stops = np.minimum(indices + reach + 1, len(values))
    sums_before = np.r_[0, values.cumsum()]
    return (sums_before[stops] - sums_before[starts]) / (stops - starts)


def _walk_thresholds(aim: Aim, share: float, rows: _ScoredRows) -> Trial:
    """Lists thresholds from the first rows, tests them on the others, and chooses the boldest.

    That is the last one to pass before the first failure. A threshold passes if its rate of
    mistakes is certified to be within what the aim allows. `share` is the probability with which
    that may fail.
    """
    n_aside = _count_set_aside(len(rows.scores))
    aside = rows.select(slice(n_aside))
    tested = rows.select(slice(n_aside, None))
    thresholds = _plan_walk(aim, aside, len(tested.scores))
    counted, wrong = tested.tally(aim.metric, thresholds)
    sizes = tested.count_right_reaching(thresholds) + tested.count_wrong_reaching(thresholds)
    trial = Trial(
        n=len(tested.scores),
        n_aside=n_aside,
        thresholds=tuple(thresholds.tolist()),
        counted=tuple(counted.tolist()),
        wrong=tuple(wrong.tolist()),
        sizes=tuple(sizes.tolist()),
        curve=_sample_trial_curve(aim, tested),
    )
    n_passed = trial.count_passed(aim.rate, share)
    return dataclasses.replace(trial, chosen=n_passed - 1 if n_passed else None)


def _sample_trial_curve(aim: Aim, rows: _ScoredRows) -> tuple[tuple[int, int], ...]:
    """Returns pairs of the rows that bear on the aim and their mistakes, across all thresholds."""
    thresholds = rows.list_thresholds()
    spread = thresholds[
        _space_indices_evenly(first=0, last=len(thresholds) - 1, most=_TRIAL_CURVE_POINTS)
    ]
    counted, wrong = rows.tally(aim.metric, spread)
    pairs = zip(counted.tolist(), wrong.tolist(), strict=True)
    return tuple((n, mistakes) for n, mistakes in pairs if n)


def _try_target(
    aim: Aim, label: int, share: float, scores: np.ndarray, labels: np.ndarray
) -> Trial:
    """Walks along thresholds on the score of one class, and chooses the best that passed.

    The best is the one with the fewest errors over all classes. The fallback, in case none passes,
    has the fewest errors among the rows set aside. A target is a level for a metric of one class,
    such as its recall. A threshold passes if it certifies that level, with `share` as the
    probability of failure.
    """
    class_scores = np.where(np.isnan(scores).any(axis=1), np.nan, scores[:, label])
    best_other_class = Decision(target=(label, np.inf)).choose_answers(scores)
    answering_class = _ScoredRows(class_scores, labels == label)
    answering_other = _ScoredRows(class_scores, best_other_class == labels)

    def find_fewest_errors(rows: slice, thresholds: np.ndarray) -> int:
        # A row that reaches the threshold gets the class as its answer, in place of the best other.
        gained = answering_class.select(rows).count_right_reaching(thresholds)
        lost = answering_other.select(rows).count_right_reaching(thresholds)
        return int(np.argmax(gained - lost))

    trial = _walk_thresholds(aim, share, answering_class)
    aside = slice(trial.n_aside)
    fallbacks = answering_class.select(aside).list_thresholds()
    fallback = float(fallbacks[find_fewest_errors(aside, fallbacks)])
    trial = dataclasses.replace(trial, fallback=fallback)
    if trial.chosen is None:
        return trial
    tested = slice(trial.n_aside, None)
    passed = np.array(trial.thresholds[: trial.chosen + 1])
    return dataclasses.replace(trial, chosen=find_fewest_errors(tested, passed))
