"""Alarms: evidence that contradicts a certificate, and so shows that an assumption is false."""

import dataclasses
import math
from typing import Literal

from rpb_jax.certificates.wording import UNTOUCHED, RecordWithTerms, get_terms

# How often a test set that agrees with a true bound may raise the alarm by chance.
FALSE_ALARM_RATE = 0.001


@dataclasses.dataclass(frozen=True, kw_only=True)
class Alarm(RecordWithTerms):
    """An error on new examples that is significantly above the bound, or a doubt about the data.

    Attributes:
      kind: "test_error" if a run's test set showed it, "drift" if a stream's later batches did.
        "assumption" is for a stored run whose data would be refused today, and has only a `cause`.
      stage: The stage whose bound it contradicts; 0 for the untouched model.
      bound: That bound.
      error: The error that was observed.
      n: The number of examples that it was observed on.
      batch: For a stream, the batch that raised the alarm.
      cause: What was found, for an "assumption".
      loss: As for a `Claim`. `bound` and `error` are in [0, 1] for every loss.
      unit: As for a `Claim`.
    """

    kind: Literal["test_error", "drift", "assumption"]
    stage: int = 0
    bound: float = 0.0
    error: float = 0.0
    n: int = 0
    batch: int | None = None
    cause: str | None = None

    def statement(self) -> str:
        """Returns the alarm and what to do about it, in words."""
        if self.cause is not None:
            return f"ALARM: the certificate's assumptions are in doubt. {self.cause}"
        terms = get_terms(self)
        seen = "an error" if self.loss is None else "a mean loss"
        name = self._name_classifier()
        facts = (
            f"{name} was certified at {terms.format_bound(self.bound)}, but has {seen} of "
            f"{terms.format_mean(self.error)} on"
        )
        if self.kind == "drift":
            return (
                f"ALARM: the data may have drifted: {facts} the {self.n} examples up to batch "
                f"{self.batch}. After a drift no certificate of this stream holds: start a new one."
            )
        return (
            f"ALARM: the test set contradicts the certificate: {facts} {self.n} test "
            f"{terms.units}. Either they come from another distribution than the training "
            f"{terms.units}, or those are not independent (several rows of one person, or "
            "duplicates)."
        )

    def __str__(self) -> str:
        return self.statement()

    def _name_classifier(self) -> str:
        if self.stage == 0:
            return f"the {UNTOUCHED}"
        # The first stage may be a hold-out's only one, and its user knows of no stages.
        if self.kind == "test_error" and self.stage == 1:
            return "the classifier"
        return f"stage {self.stage}"


def is_bound_contradicted(
    error: float, n: int, bound: float, level: float = FALSE_ALARM_RATE
) -> bool:
    """Whether a true error of at most `bound` gives `error` on n examples less often than `level`.

    By Chernoff's bound that chance is at most exp(−n·kl(error‖bound)), also for losses in [0, 1]
    and several draws for each example. No guarantee rests on this test, so it needs neither outward
    rounding nor a compiled program.
    """
    if not error > bound:
        return False
    # The smallest float stands in for a bound of 0, which has no logarithm.
    of_errors = _compute_kl_term(min(error, 1), max(bound, math.ulp(0)))
    of_right_answers = _compute_kl_term(1 - error, 1 - bound)
    return n * (of_errors + of_right_answers) > -math.log(level)


def _compute_kl_term(p: float, q: float) -> float:
    """Returns p·ln(p/q), or 0 unless both are positive."""
    if p > 0 and q > 0:
        return p * (math.log(p) - math.log(q))
    return 0.0
