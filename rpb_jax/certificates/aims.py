"""What came of each aim: its claims and the threshold to deploy, or why it was missed."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction

from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import arithmetic, thresholds
from rpb_jax.certificates.asking import Aim, Questions
from rpb_jax.certificates.claims import Claim
from rpb_jax.certificates.decisions import Decision
from rpb_jax.certificates.ledger import round_down
from rpb_jax.certificates.thresholds import Trial
from rpb_jax.certificates.wording import percent, quoted

_AIMS = {
    "answered_error": "at most {level} wrong answers",
    "coverage": "a coverage of {level}",
    "recall": "a recall of {level} for {name}",
    "precision": "a precision of {level} for {name}",
    "false_positive_rate": "at most {level} false positives for {name}",
}
# A miss on n rows shows that about n are not enough.
_LEAST_GROWTH = 1.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    """One aim, and the threshold that its claims are about.

    Attributes:
      metric: "answered_error", "coverage", or that of a target.
      level: What was asked for.
      class_name: A target's class.
      is_met: Whether the aim is certified. If not, nothing is claimed of it.
      threshold: The score that an answer, a class in a set or the target's class needs; or half the
        width of an interval. A missed aim has none, but for a target's fallback.
      n: The examples that it was tested on.
      mean_size: The mean number of classes in a set on those examples. It is no guarantee.
      rows_needed: For a missed aim, about how many a fresh sample would need; None if no number
        looks enough.
      curve: For the answered error, the share answered and the error that were seen at other
        thresholds. They are no guarantee.
    """

    metric: str
    level: float
    class_name: str | None = None
    is_met: bool
    threshold: float | None
    n: int
    mean_size: float | None = None
    rows_needed: int | None = None
    curve: tuple[tuple[float, float], ...] = ()

    def statement(self) -> str:
        """How to decide, or that the aim was missed."""
        if self.is_met:
            return self._how()
        aim = _AIMS[self.metric].format(level=percent(self.level), name=quoted(self.class_name))
        hope = "What was seen gives no reason to expect it of more rows either."
        if self.rows_needed is not None:
            hope = (
                f"A fresh sample of about {self.rows_needed:,} examples that the model never saw "
                "might meet it. Adding rows to these until it is met would void the certificate."
            )
        missed = f"The aim of {aim} was missed on {self.n:,} examples, and is not claimed. {hope}"
        if self.threshold is None:
            return missed
        return f"{missed} The other claims are about this rule: {self._how()}"

    def _how(self) -> str:
        if self.metric == "answered_error":
            return f"Answer only if the answer's score is at least {self.threshold!r}."
        if self.class_name is not None:
            return (
                f"Answer {quoted(self.class_name)} if its score is at least {self.threshold!r}, "
                "and otherwise the best other class."
            )
        if self.mean_size is None:
            return f"An interval is the prediction ± {self.threshold!r}."
        return (
            f"A set holds every class whose score is at least {self.threshold!r}. On these "
            f"examples, that was {self.mean_size:.2f} classes on average."
        )

    def __str__(self) -> str:
        return self.statement()


def decision_of(
    rules: Sequence[Rule], classes: Sequence[str], needed: str | None = None
) -> Decision:
    """The decision that these rules stand for. Refuses if the aim `needed` was not met."""
    if needed is not None and not any(rule.metric == needed and rule.is_met for rule in rules):
        absent = f"no {needed} was asked for: certify a hold-out with --{needed}"
        raise RpbError(next((str(rule) for rule in rules if rule.metric == needed), absent))
    labels = (None if r.class_name is None else classes.index(r.class_name) for r in rules)
    return Decision.of((r.metric, c, r.threshold) for r, c in zip(rules, labels, strict=True))


def conclude(
    asked: Questions, trials: Sequence[Trial], share: float, rows: int, classifier: str
) -> tuple[list[Claim], tuple[Rule, ...]]:
    """The claims and rules of the aims. It tests every threshold on the way to a chosen one again.

    Args:
      asked: Holds the aims.
      trials: One for each of them.
      share: The probability with which each claim may fail.
      rows: The examples that the trials had, with those that they set aside.
      classifier: The name that the claims carry.
    """
    if len(trials) != len(asked.aims):
        raise RpbError(f"there are {len(asked.aims)} aims, but evidence for {len(trials)}")
    claims, rules, dependent_share = [], [], share
    for aim, trial in zip(asked.aims, trials, strict=True):
        if trial.n_aside + trial.n != rows:
            raise RpbError(f"the evidence for {aim.metric} is not that of {rows} examples")
        own = dependent_share if aim.metric == "answered_error" else share
        name = None if aim.label is None else asked.classes[aim.label]
        j = trial.chosen if trial.chosen in range(trial.passed(aim.rate, own)) else None
        if j is not None:
            claims += _claims(aim, trial, j, own, name, classifier)
        is_set = j is not None and aim.metric == "coverage" and bool(asked.classes)
        curve = trial.curve if aim.metric == "answered_error" else ()
        rules.append(
            Rule(
                metric=aim.metric,
                level=aim.level,
                class_name=name,
                is_met=j is not None,
                threshold=None if j is None and name is None else trial.deployed,
                n=trial.n,
                mean_size=trial.sizes[0] / trial.n if is_set else None,
                rows_needed=None if j is not None else _rows_needed(aim, trial, own, rows),
                curve=tuple((round(m / trial.n, 4), round(e / m, 5)) for m, e in curve),
            )
        )
        if name is not None:
            dependent_share = thresholds.divided(share, trial)
    return claims, tuple(rules)


def missed_target(asked: Questions, claims: Sequence[Claim], rows: int) -> tuple[Rule, ...]:
    """The rule that says so, if the claim on a run's target falls short of its level."""
    if (aim := asked.target) is None or aim.label is None:
        return ()
    about = aim.metric, asked.classes[aim.label], None
    claim = next(c for c in claims if (c.metric, c.class_, c.subgroup) == about)
    if aim.is_met_by(claim.bound):
        return ()
    wrong = claim.n * ((claim.estimate or 0) if aim.is_upper else 1 - (claim.estimate or 0))
    needed = _rows_needed(aim, Trial(n=rows, curve=((claim.n, round(wrong)),)), claim.delta, rows)
    rule = Rule(
        metric=aim.metric,
        level=aim.level,
        class_name=claim.class_,
        is_met=False,
        threshold=None,
        n=rows,
        rows_needed=needed,
    )
    return (rule,)


def _claims(
    aim: Aim, trial: Trial, j: int, share: float, name: str | None, classifier: str
) -> list[Claim]:
    """What is certified is the level itself: a bound at the chosen threshold would not hold."""
    seen = trial.wrong[j] / trial.counted[j]
    own = Claim(
        metric=aim.metric,
        class_=name,
        n=trial.counted[j],
        estimate=seen if aim.is_upper else 1 - seen,
        lower=None if aim.is_upper else aim.level,
        upper=aim.level if aim.is_upper else None,
        delta=share,
        classifier=classifier,
    )
    if aim.metric != "answered_error":
        return [own]
    silent = trial.n - trial.sizes[j]
    tail = arithmetic.binomial_tail(silent, trial.n, thresholds.divided(share, trial))
    answered = Claim(
        metric="answered",
        n=trial.n,
        estimate=trial.sizes[j] / trial.n,
        lower=round_down(1 - Fraction(arithmetic.evaluate({0: tail})[0])),
        delta=share,
        classifier=classifier,
    )
    return [own, answered]


def _rows_needed(aim: Aim, trial: Trial, share: float, rows: int) -> int | None:
    """By Chernoff's bound at the most promising threshold that was seen, to two digits."""

    def needed(counted: int, wrong: int) -> float:
        # Half a mistake more keeps a few lucky rows from promising much. Coverage cannot be lucky.
        seen = (wrong + 0.5 * (aim.metric != "coverage" and counted * aim.rate > 1)) / counted
        if seen >= aim.rate:
            return math.inf
        pairs = (seen, aim.rate), (1 - seen, 1 - aim.rate)
        divergence = sum(p * math.log(p / q) for p, q in pairs if p)
        return -math.log(share) / divergence * rows / counted

    least = min((needed(*pair) for pair in trial.curve if pair[0]), default=math.inf)
    return None if least == math.inf else int(float(f"{max(least, _LEAST_GROWTH * rows):.2g}"))
