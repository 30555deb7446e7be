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

_PART_SET_ASIDE, _MOST_SET_ASIDE = 5, 5000
_MOST_THRESHOLDS = 60
# The neighbours of the nth threshold lie within n divided by this.
_NEIGHBOURS = 6
# A list ends where the rows set aside are this many standard errors above the aim.
_CLEAR_FAILURE = 3.0
# Many scores may sit at an order statistic, and another runtime rounds them all another way.
_MARGIN = 1e-4
_FLOAT32_STEPS = 4 * 2.0**-23
_CURVE_POINTS = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
    """The evidence for one aim.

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
        lengths = {*map(len, (self.thresholds, self.counted, self.wrong, self.sizes))}
        pairs = zip(self.wrong, self.counted, strict=False)
        if len(lengths) > 1 or not all(0 <= wrong <= counted <= self.n for wrong, counted in pairs):
            raise RpbError("a trial needs counts of its own rows for each of its thresholds")
        if self.chosen is not None and self.chosen not in range(len(self.thresholds)):
            raise RpbError(f"a trial has no threshold number {self.chosen}")

    @property
    def deployed(self) -> float | None:
        """The chosen threshold, or else the fallback."""
        return self.fallback if self.chosen is None else self.thresholds[self.chosen]

    @property
    def candidates(self) -> int:
        """How many thresholds might have been deployed. A claim that depends on it pays for all."""
        return max(1, len(self.thresholds) + (self.fallback is not None))

    def passed(self, rate: float, share: float) -> int:
        """How many first thresholds have a rate of mistakes of at most `rate`, at this share."""
        pairs = enumerate(zip(self.wrong, self.counted, strict=True))
        tails = {j: arithmetic.binomial_tail(e, m, share) for j, (e, m) in pairs if m}
        upper, walk = arithmetic.evaluate(tails), range(len(self.thresholds))
        return next((j for j in walk if not upper.get(j, 1.0) <= rate), len(walk))


def set_aside(n: int) -> int:
    """How many of n rows make the lists of thresholds."""
    return min(n // _PART_SET_ASIDE, _MOST_SET_ASIDE)


def try_aims(
    aims: Sequence[Aim], share: float, scores: np.ndarray, labels: np.ndarray
) -> tuple[Trial, ...]:
    """Chooses and tests the thresholds.

    Args:
      aims: As a `Questions` holds them: any target first.
      share: The probability with which each claim may fail.
      scores: Shape (n, classes), or a regression's outputs (n, 1). The rows are in random order.
      labels: Shape (n,). Class indices, −1 for no class; or a regression's floats.
    """
    trials, decision, dependent_share = [], Decision(), share
    for aim in aims:
        if aim.metric == "coverage":
            trials.append(_covering(aim, share, scores, labels))
        elif aim.label is None:
            trials.append(_walked(aim, dependent_share, _of_answers(decision, scores, labels)))
        else:
            trials.append(target := _for_target(aim, aim.label, share, scores, labels))
            decision, dependent_share = chosen_decision([aim], [target]), divided(share, target)
    return tuple(trials)


def chosen_decision(aims: Sequence[Aim], trials: Sequence[Trial]) -> Decision:
    """The decision that is deployed."""
    return Decision.of((a.metric, a.label, t.deployed) for a, t in zip(aims, trials, strict=True))


def divided(share: float, trial: Trial) -> float:
    """The share of a claim that depends on the trial's threshold, rounded down."""
    return math.nextafter(share / trial.candidates, 0)


def most_mistakes(n: int, rate: float, share: float) -> int | None:
    """The largest k with P(Binomial(n, rate) ≤ k) ≤ share, if there is one.

    >>> most_mistakes(300, 0.1, 0.035), most_mistakes(31, 0.1, 0.035)
    (20, None)
    """

    def fails(k: int) -> bool:
        return not arithmetic.evaluate({0: arithmetic.binomial_tail(k, n, share)})[0] <= rate

    passing = bisect.bisect_left(range(n), True, key=fails)
    return passing - 1 if passing else None


def _covering(aim: Aim, share: float, scores: np.ndarray, labels: np.ndarray) -> Trial:
    n, is_number = len(labels), labels.dtype.kind == "f"
    if is_number:
        misfits = np.abs(labels.astype(np.float64) - scores[:, 0])
    else:
        misfits = np.where(labels < 0, np.nan, -scores[np.arange(n), labels])
    misfits = np.sort(np.where(np.isnan(misfits), np.inf, misfits))
    k = most_mistakes(n, aim.rate, share)
    if k is None or not math.isfinite(worst := float(misfits[n - 1 - k])):
        return Trial(n=n, curve=((n, int(np.sum(misfits == np.inf))),))
    worst += _MARGIN * abs(worst)
    threshold = worst + _FLOAT32_STEPS * float(np.abs(labels).max()) if is_number else 0.0 - worst
    decision = Decision(covering=threshold)
    wrong = n - int(decision.covers(scores, labels).sum())
    size = n if is_number else int(decision.sets(scores).sum())
    return Trial(
        n=n, thresholds=(threshold,), counted=(n,), wrong=(wrong,), sizes=(size,), chosen=0
    )


class _Rows(NamedTuple):
    """Each row's score, NaN if it has none, and whether the answer that it stands for is right."""

    scores: np.ndarray
    are_right: np.ndarray

    def part(self, rows: slice) -> "_Rows":
        return _Rows(self.scores[rows], self.are_right[rows])

    def reaching(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At each threshold, the right rows and the other rows whose score reaches it."""
        known = ~np.isnan(self.scores)
        parts = (np.sort(self.scores[known & kind]) for kind in (self.are_right, ~self.are_right))
        right, other = (len(part) - np.searchsorted(part, thresholds) for part in parts)
        return right, other

    def tally(self, metric: str, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`counted` and `wrong` at each threshold. A row without a score is always a mistake."""
        (right, other), lost = self.reaching(thresholds), np.isnan(self.scores)
        if metric == "recall":
            return np.full_like(right, total := self.are_right.sum()), total - right
        if metric == "false_positive_rate":
            return np.full_like(right, np.sum(~self.are_right)), other + np.sum(
                lost & ~self.are_right
            )
        assert metric in ("precision", "answered_error")
        return right + other + lost.sum(), other + lost.sum()

    def between(self) -> np.ndarray:
        """Rising thresholds: one below all scores, those between them, and one above all."""
        seen = np.unique(self.scores[np.isfinite(self.scores)])
        if not len(seen):
            return np.zeros(1)
        step = np.ptp(seen) / len(seen) or 1.0
        return np.r_[seen[0] - step, seen[:-1] / 2 + seen[1:] / 2, seen[-1] + step]


def _of_answers(decision: Decision, scores: np.ndarray, labels: np.ndarray) -> _Rows:
    answers = decision.answers(scores)
    return _Rows(decision.confidence(scores), (answers == labels) & (answers != UNKNOWN))


def _listed(aim: Aim, aside: _Rows, n: int) -> np.ndarray:
    """The list for a walk on n other rows, from the safest threshold to the boldest."""
    thresholds = aside.between() if aim.metric == "recall" else aside.between()[::-1]
    counted, wrong = aside.tally(aim.metric, thresholds)
    deviation = math.sqrt(aim.rate * (1 - aim.rate))
    to_come = counted * n / max(len(aside.scores), 1)
    # By how many standard errors each threshold should pass. A few lucky rows must not decide the
    # start, so that is averaged over its neighbours, and the start is amid the best.
    lead = (aim.rate - (wrong + 1) / (counted + 1)) * np.sqrt(to_come) / deviation
    places, sums = np.arange(len(lead)), np.r_[0, lead.cumsum()]
    low, high = (
        places - places // _NEIGHBOURS,
        np.minimum(places + places // _NEIGHBOURS + 1, len(lead)),
    )
    lead = np.where(counted > 0, (sums[high] - sums[low]) / (high - low), -np.inf)
    best = np.flatnonzero(lead >= lead.max() - 1)
    start = int(best[len(best) // 2])
    is_hopeful = wrong <= aim.rate * counted + _CLEAR_FAILURE * deviation * np.sqrt(counted)
    stop = min(int(np.flatnonzero(is_hopeful).max(initial=0)) + 1, len(thresholds) - 1)
    return thresholds[np.unique(np.linspace(start, max(start, stop), _MOST_THRESHOLDS).astype(int))]


def _walked(aim: Aim, share: float, rows: _Rows) -> Trial:
    """The trial in which the last threshold that passed is chosen."""
    cut = set_aside(len(rows.scores))
    aside, tested = rows.part(slice(cut)), rows.part(slice(cut, None))
    thresholds = _listed(aim, aside, len(tested.scores))
    counted, wrong = tested.tally(aim.metric, thresholds)
    others = tested.between()
    others = others[np.unique(np.linspace(0, len(others) - 1, _CURVE_POINTS).astype(int))]
    curve = zip(*(counts.tolist() for counts in tested.tally(aim.metric, others)), strict=True)
    trial = Trial(
        n=len(tested.scores),
        n_aside=cut,
        thresholds=tuple(thresholds.tolist()),
        counted=tuple(counted.tolist()),
        wrong=tuple(wrong.tolist()),
        sizes=tuple(np.add(*tested.reaching(thresholds)).tolist()),
        curve=tuple(pair for pair in curve if pair[0]),
    )
    passed = trial.passed(aim.rate, share)
    return dataclasses.replace(trial, chosen=passed - 1 if passed else None)


def _for_target(
    aim: Aim, label: int, share: float, scores: np.ndarray, labels: np.ndarray
) -> Trial:
    """Of the thresholds that passed, the one with the fewest errors is chosen."""
    own = np.where(np.isnan(scores).any(axis=1), np.nan, scores[:, label])
    others_are_right = Decision((label, np.inf)).answers(scores) == labels

    def best(part: slice, thresholds: np.ndarray) -> int:
        gained = _Rows(own, labels == label).part(part).reaching(thresholds)[0]
        lost = _Rows(own, others_are_right).part(part).reaching(thresholds)[0]
        return int(np.argmax(gained - lost))

    trial, cut = _walked(aim, share, _Rows(own, labels == label)), set_aside(len(labels))
    usual = _Rows(own, labels == label).part(slice(cut)).between()
    trial = dataclasses.replace(trial, fallback=float(usual[best(slice(cut), usual)]))
    if trial.chosen is None:
        return trial
    passed = np.array(trial.thresholds[: trial.chosen + 1])
    return dataclasses.replace(trial, chosen=best(slice(cut, None), passed))
