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
from rpb_jax.certificates.ledger import round_fraction_down
from rpb_jax.certificates.thresholds import Trial
from rpb_jax.certificates.wording import format_percent, quote_name

_AIMS_IN_WORDS = {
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
    """One aim, and the threshold that its claims are about. Deploy that threshold unchanged.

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
        """Says in words how to apply the threshold, or that the aim was missed."""
        if self.is_met:
            return self._describe_decision()
        template = _AIMS_IN_WORDS[self.metric]
        aim = template.format(level=format_percent(self.level), name=quote_name(self.class_name))
        if self.rows_needed is None:
            hope = "What was seen gives no reason to expect it of more rows either."
        else:
            hope = (
                f"A fresh sample of about {self.rows_needed:,} examples that the model never saw "
                "might meet it. Adding rows to these until it is met would void the certificate."
            )
        missed = f"The aim of {aim} was missed on {self.n:,} examples, and is not claimed. {hope}"
        if self.threshold is None:
            return missed
        return f"{missed} The other claims are about this rule: {self._describe_decision()}"

    def _describe_decision(self) -> str:
        """Says in a sentence how the threshold turns scores into an answer, set or interval."""
        if self.metric == "answered_error":
            return f"Answer only if the answer's score is at least {self.threshold!r}."
        if self.class_name is not None:
            return (
                f"Answer {quote_name(self.class_name)} if its score is at least "
                f"{self.threshold!r}, and otherwise the best other class."
            )
        is_regression = self.mean_size is None
        if is_regression:
            return f"An interval is the prediction ± {self.threshold!r}."
        return (
            f"A set holds every class whose score is at least {self.threshold!r}. On these "
            f"examples, that was {self.mean_size:.2f} classes on average."
        )

    def __str__(self) -> str:
        return self.statement()


def build_decision(
    rules: Sequence[Rule], classes: Sequence[str], needed: str | None = None
) -> Decision:
    """Builds the decision that applies the thresholds of these rules.

    A rule holds the threshold that was chosen for one aim, such as a coverage of 90%. A decision
    turns a model's scores into answers, abstentions, sets or intervals.

    Args:
      rules: Those of a certificate.
      classes: The names of the classes, by index.
      needed: The metric of an aim that the caller relies on. It is refused unless that was met.
    """
    if needed is not None:
        matching = [rule for rule in rules if rule.metric == needed]
        if not matching:
            raise RpbError(f"no {needed} was asked for: certify a hold-out with --{needed}")
        if not any(rule.is_met for rule in matching):
            raise RpbError(str(matching[0]))
    aims = []
    for rule in rules:
        label = None if rule.class_name is None else classes.index(rule.class_name)
        aims.append((rule.metric, label, rule.threshold))
    return Decision.of(aims)


def conclude_aims(
    asked: Questions, trials: Sequence[Trial], share: float, rows: int, classifier: str
) -> tuple[list[Claim], tuple[Rule, ...]]:
    """Returns the claims of the aims that were met, and a rule for every aim.

    It does not trust a trial's choice: every threshold up to the chosen one is tested again. An aim
    is a level to certify, such as a coverage of 90%. Its trial holds the mistakes that were counted
    at each candidate threshold, and its rule what came of it.

    Args:
      asked: Holds the aims.
      trials: One for each of them.
      share: The probability with which each claim may fail.
      rows: The examples that the trials had, with those that they set aside.
      classifier: The name that the claims carry.
    """
    if len(trials) != len(asked.aims):
        raise RpbError(f"there are {len(asked.aims)} aims, but evidence for {len(trials)}")
    claims = []
    rules = []
    # A target changes the answers, so the answered error depends on its threshold, and pays for it.
    share_for_answers = share
    for aim, trial in zip(asked.aims, trials, strict=True):
        if trial.n_aside + trial.n != rows:
            raise RpbError(f"the evidence for {aim.metric} is not that of {rows} examples")
        own_share = share_for_answers if aim.metric == "answered_error" else share
        rule = _build_rule(aim, trial, own_share, asked.classes)
        rules.append(rule)
        if rule.is_met:
            claims += _claim_met_aim(aim, trial, own_share, rule.class_name, classifier)
        if aim.label is not None:
            share_for_answers = thresholds.divide_among_thresholds(share, trial)
    return claims, tuple(rules)


def _build_rule(aim: Aim, trial: Trial, share: float, classes: Sequence[str]) -> Rule:
    """Tests whether the trial's chosen threshold meets the aim at this share, and records that.

    The aim is the level to certify, and the trial holds the mistakes at each candidate threshold.
    `share` is the probability with which the aim's claim may fail.
    """
    n_passed = trial.count_passed(aim.rate, share)
    is_met = trial.chosen is not None and trial.chosen < n_passed
    is_target = aim.label is not None
    has_sets = is_met and aim.metric == "coverage" and bool(classes)

    rows_needed = None
    if not is_met:
        rows_needed = _forecast_rows_needed(aim, trial.curve, share, trial.n_aside + trial.n)
    curve = []
    if aim.metric == "answered_error":
        for answered, wrong in trial.curve:
            curve.append((round(answered / trial.n, 4), round(wrong / answered, 5)))
    return Rule(
        metric=aim.metric,
        level=aim.level,
        class_name=None if aim.label is None else classes[aim.label],
        is_met=is_met,
        threshold=trial.deployed_threshold if is_met or is_target else None,
        n=trial.n,
        mean_size=trial.sizes[0] / trial.n if has_sets else None,
        rows_needed=rows_needed,
        curve=tuple(curve),
    )


def _claim_met_aim(
    aim: Aim, trial: Trial, share: float, class_name: str | None, classifier: str
) -> list[Claim]:
    """Makes the claim of an aim that was met, and for an answered error that on the share answered.

    What is certified is the aim's level itself: a bound at the chosen threshold would not hold.
    `trial` holds the counts at each candidate threshold, and `share` is the probability with which
    each claim may fail.
    """
    chosen = trial.chosen
    assert chosen is not None
    observed_rate = trial.wrong[chosen] / trial.counted[chosen]
    on_level = Claim(
        metric=aim.metric,
        class_=class_name,
        n=trial.counted[chosen],
        estimate=observed_rate if aim.is_upper else 1 - observed_rate,
        lower=None if aim.is_upper else aim.level,
        upper=aim.level if aim.is_upper else None,
        delta=share,
        classifier=classifier,
    )
    if aim.metric != "answered_error":
        return [on_level]

    abstentions = trial.n - trial.sizes[chosen]
    share_of_threshold = thresholds.divide_among_thresholds(share, trial)
    request = arithmetic.request_binomial_tail(abstentions, trial.n, share_of_threshold)
    on_share_answered = Claim(
        metric="answered",
        n=trial.n,
        estimate=trial.sizes[chosen] / trial.n,
        lower=round_fraction_down(1 - Fraction(arithmetic.evaluate_one(request))),
        delta=share,
        classifier=classifier,
    )
    return [on_level, on_share_answered]


def report_missed_target(asked: Questions, claims: Sequence[Claim], rows: int) -> tuple[Rule, ...]:
    """Returns a rule that says so if the claim on a run's target falls short; otherwise none.

    A run's target has its threshold from the first examples, and an ordinary claim among `claims`.
    `rows` is the number of evaluation examples. A target is a level for a metric of one class, such
    as its recall.
    """
    aim = asked.target
    if aim is None or aim.label is None:
        return ()
    class_name = asked.classes[aim.label]
    overall = [claim for claim in claims if claim.subgroup is None]
    claim = next(each for each in overall if (each.metric, each.class_) == (aim.metric, class_name))
    if aim.is_met_by(claim.bound):
        return ()
    estimate = claim.estimate or 0
    observed_rate = estimate if aim.is_upper else 1 - estimate
    mistakes = round(claim.n * observed_rate)
    rule = Rule(
        metric=aim.metric,
        level=aim.level,
        class_name=claim.class_,
        is_met=False,
        threshold=None,
        n=rows,
        rows_needed=_forecast_rows_needed(aim, [(claim.n, mistakes)], claim.delta, rows),
    )
    return (rule,)


def _forecast_rows_needed(
    aim: Aim, curve: Sequence[tuple[int, int]], share: float, rows: int
) -> int | None:
    """Estimates to two digits how large a fresh sample would meet a missed aim; None if none would.

    Args:
      aim: The aim that was missed.
      curve: At several thresholds, the rows that bore on it and the mistakes among them. The most
        promising one decides.
      share: The probability with which its claim may fail.
      rows: The size of the sample on which it was missed.
    """
    forecasts = [
        _forecast_rows_at_threshold(aim, counted, wrong, share, rows)
        for counted, wrong in curve
        if counted
    ]
    fewest = min(forecasts, default=math.inf)
    if fewest == math.inf:
        return None
    needed = max(fewest, _LEAST_GROWTH * rows)
    return int(float(f"{needed:.2g}"))


def _forecast_rows_at_threshold(
    aim: Aim, counted: int, wrong: int, share: float, rows: int
) -> float:
    """Returns the sample size at which Chernoff's bound on the rate wrong/counted meets the aim.

    `counted` of the `rows` bore on the aim, and that proportion is taken to stay. The result is
    infinite if the rate is not below the aim's. The aim allows a rate of mistakes, and `share` is
    the probability with which its claim may fail.
    """
    # Half a mistake more keeps a few lucky rows from promising much. Coverage cannot be lucky.
    may_be_lucky = aim.metric != "coverage" and counted * aim.rate > 1
    mistakes = wrong + 0.5 if may_be_lucky else wrong
    observed = mistakes / counted
    if observed >= aim.rate:
        return math.inf
    divergence = (1 - observed) * math.log((1 - observed) / (1 - aim.rate))
    if observed:
        divergence += observed * math.log(observed / aim.rate)
    return -math.log(share) / divergence * rows / counted
