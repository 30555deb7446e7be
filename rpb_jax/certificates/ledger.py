"""The ledger: which inequality spends how much of the failure probabilities δ and δ′."""

import dataclasses
import decimal
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from rpb_jax.base.arguments import (
    BelowOne,
    Between,
    Whole,
    as_number,
    check_fields,
    checked,
)
from rpb_jax.base.errors import RpbError

# What a share can be used for.
Use = Literal[
    "not_reference_only",
    "posterior_errs",
    "posterior_only",
    "bernstein_excess",
    "betting_loss",
    "betting_excess",
    "reference_test_set",
    "holdout",
    "claim",
]

DELTA = 0.025
DELTA_MC = 0.01

# The three indicators of the excess loss, by rising threshold.
EVENTS: tuple[Use, Use, Use] = ("not_reference_only", "posterior_errs", "posterior_only")


@dataclasses.dataclass(frozen=True)
class Share:
    """The probability with which one inequality of one stage may fail.

    Attributes:
      stage: The stage, counted from 1; 0 for stored predictions and for an untouched model.
      claim: What is bounded: the probability of one of the three events "not_reference_only",
        "posterior_errs" and "posterior_only"; the loss, by "betting_loss"; the excess loss, by
        "bernstein_excess" or "betting_excess"; the reference's error, by "reference_test_set"; a
        deterministic network's, by "holdout"; or one more "claim" of the certificate.
      delta: The share of δ, for the sampling of data.
      delta_mc: The share of δ′, for the sampling of classifiers.
      index: For a "claim", its position among the claims that were asked for.
    """

    stage: Whole
    claim: Use
    delta: Between
    delta_mc: BelowOne = 0.0
    index: int | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if (self.claim == "claim") != (self.index is not None):
            raise RpbError('a share has an index exactly if it is for a "claim"')

    @property
    def total(self) -> float:
        """Both shares together, for an inequality that has no separate sampling step."""
        return total_of([self])

    def times(self, factor: Fraction) -> "Share":
        """A fraction of this share, rounded down."""
        delta, delta_mc = (round_down(Fraction(d) * factor) for d in (self.delta, self.delta_mc))
        return dataclasses.replace(self, delta=delta, delta_mc=delta_mc)


@dataclasses.dataclass(frozen=True)
class Ledger:
    """Named shares that sum, in exact arithmetic, to at most `delta` and `delta_mc`."""

    delta: float
    delta_mc: float
    shares: tuple[Share, ...]

    def __post_init__(self) -> None:
        check_budget(self.delta, self.delta_mc)
        check_fields(self)
        if len({(s.stage, s.claim, s.index) for s in self.shares}) < len(self.shares):
            raise RpbError("the ledger lists the same claim of the same stage twice")
        for name in ("delta", "delta_mc"):
            spent = sum(Fraction(getattr(share, name)) for share in self.shares)
            if spent > Fraction(getattr(self, name)):
                raise RpbError(
                    f"the shares of {name} sum to {float(spent)!r}, more than {name} = "
                    f"{getattr(self, name)}; Ledger.divide rounds shares so that they fit"
                )

    @classmethod
    def divide(
        cls, delta: float, delta_mc: float, weights: Sequence[tuple[int, Use, float]]
    ) -> "Ledger":
        """Divides both budgets in proportion to (stage, claim, weight), rounding down.

        A test-set bound has no sampling term, so it takes no part of `delta_mc`.
        """
        check_budget(delta, delta_mc)
        if not weights or not all(0 < weight < math.inf for _, _, weight in weights):
            raise RpbError("a ledger needs at least one claim, and positive weights")
        data = [Fraction(weight) for _, _, weight in weights]
        sampling = [
            Fraction(0 if claim == "reference_test_set" else weight) for _, claim, weight in weights
        ]
        parts = zip(weights, _parts(delta, data), _parts(delta_mc, sampling), strict=True)
        shares = tuple(Share(stage, claim, d, d_mc) for (stage, claim, _), d, d_mc in parts)
        return cls(float(delta), float(delta_mc), shares)

    @property
    def confidence(self) -> float:
        """The probability with which all of the ledger's inequalities hold together."""
        return confidence_of(self.delta, self.delta_mc)

    def of_stage(self, stage: int) -> dict[Use, Share]:
        """The shares of one stage's own bounds, by their use."""
        return {s.claim: s for s in self.shares if s.stage == stage and s.index is None}

    def of_each_claim(self, stage: int) -> float:
        """The probability with which each further claim about a stage may fail."""
        return min(s.total for s in self.shares if s.stage == stage and s.index is not None)

    def with_budget(self, delta: float, delta_mc: float) -> "Ledger":
        """The ledger in which every share has the same part of another δ and δ′."""

        def moved(share: Share) -> Share:
            data = Fraction(share.delta) * Fraction(delta) / Fraction(self.delta)
            draws = Fraction(share.delta_mc) * Fraction(delta_mc) / Fraction(self.delta_mc)
            return dataclasses.replace(share, delta=round_down(data), delta_mc=round_down(draws))

        return Ledger(delta, delta_mc, tuple(map(moved, self.shares)))

    def with_claims(self, stage: int, count: int) -> "Ledger":
        """Halves every share, and divides the other half equally among `count` more claims."""
        if not count:
            return self
        kept = [share.times(Fraction(1, 2)) for share in self.shares]
        # The margin keeps even a floating-point sum of all shares within the budget.
        part = Fraction(1, 2 * count) * (1 - Fraction(1, 10**12))
        each = Share(stage, "claim", self.delta, self.delta_mc, 0).times(part)
        first = max((share.index or 0) for share in self.shares) + 1
        added = [dataclasses.replace(each, index=first + index) for index in range(count)]
        return Ledger(self.delta, self.delta_mc, (*kept, *added))


def deltas_for(confidence: float) -> tuple[float, float]:
    """δ and δ′ in the ratio 5:2, such that 1 − δ − δ′ reads exactly as `confidence` was typed.

    >>> deltas_for(0.965)
    (0.025, 0.01)
    """
    if not 0 < as_number("confidence", confidence) < 1:
        raise RpbError(f"confidence must lie strictly between 0 and 1, as 0.95 does: {confidence}")
    # Twelve digits survive the way through a float. Rounding down only raises the confidence.
    with decimal.localcontext(prec=12, rounding=decimal.ROUND_FLOOR):
        rest = 1 - decimal.Decimal(str(confidence))
        delta = (rest * 5 / 7).quantize(decimal.Decimal(1).scaleb(rest.adjusted() - 11))
        return float(delta), float(rest - delta)


def divided(budget: float, runs: int) -> float:
    """One run's part of a δ or δ′, rounded down to six digits so that it reads well."""
    downwards = decimal.Context(prec=6, rounding=decimal.ROUND_FLOOR)
    return float(downwards.divide(decimal.Decimal(str(budget)), runs))


def total_of(shares: Sequence[Share]) -> float:
    """The sum of the shares of both δ and δ′, rounded down."""
    return round_down(sum((Fraction(s.delta) + Fraction(s.delta_mc) for s in shares), Fraction()))


def check_budget(delta: float, delta_mc: float) -> None:
    """Refuses failure probabilities that leave no confidence."""
    delta, delta_mc = checked("delta", delta, Between), checked("delta_mc", delta_mc, Between)
    if delta + delta_mc >= 1:
        raise RpbError(f"delta + delta_mc must be below 1, but it is {delta + delta_mc:g}")


def confidence_of(delta: float, delta_mc: float) -> float:
    """1 − δ − δ′ in decimal, as the budgets were typed, so that it reads 0.965."""
    return float(1 - Fraction(str(delta)) - Fraction(str(delta_mc)))


def joint_confidence(budgets: Sequence[tuple[float, float]]) -> float:
    """The probability that several runs with these δ and δ′ all hold: the best of them holds so.

    The failure is rounded up to four digits, so that three thirds of 0.035 read as 0.035 again.
    """
    failure = sum(decimal.Decimal(str(part)) for budget in budgets for part in budget)
    return float(1 - decimal.Context(prec=4, rounding=decimal.ROUND_CEILING).plus(failure))


def round_down(value: Fraction) -> float:
    """The largest float that is not above `value`."""
    nearest = float(value)
    return nearest if nearest <= value else math.nextafter(nearest, -math.inf)


def _parts(budget: float, weights: Sequence[Fraction]) -> list[float]:
    total = sum(weights) or 1
    return [round_down(Fraction(float(budget)) * weight / total) for weight in weights]
