"""The ledger: which inequality spends how much of the failure probabilities δ and δ′.

All bounds of a certificate hold together by the union bound over its shares. So shares are computed
as exact fractions and rounded down, and never sum to more than was declared.
"""

import dataclasses
import decimal
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from rpb_jax.base.arguments import (
    BelowOne,
    StrictlyBetweenZeroAndOne,
    WholeNumber,
    as_number,
    check_fields,
    convert_argument,
)
from rpb_jax.base.errors import RpbError

# What a share can be used for. `Share` explains each.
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
# A stage, the use of one of its shares, and that share's weight among all shares.
WeightedUse = tuple[int, Use, float]

DELTA = 0.025
DELTA_MC = 0.01

# The three indicators of the excess loss in the paper's Theorem 5, by rising threshold.
EVENTS: tuple[Use, Use, Use] = ("not_reference_only", "posterior_errs", "posterior_only")

# Shares that are scaled by this stay within their budget even if they are summed in floating point.
JUST_BELOW_ONE = 1 - Fraction(1, 10**12)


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

    stage: WholeNumber
    claim: Use
    delta: StrictlyBetweenZeroAndOne
    delta_mc: BelowOne = 0.0
    index: int | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if (self.claim == "claim") != (self.index is not None):
            raise RpbError('a share has an index exactly if it is for a "claim"')

    @property
    def total(self) -> float:
        """The shares of δ and δ′ together, for an inequality without a separate sampling step."""
        return add_shares([self])

    def times(self, factor: Fraction) -> "Share":
        """Returns this share with both its δ and its δ′ multiplied by `factor`, rounded down."""
        return dataclasses.replace(
            self,
            delta=round_fraction_down(Fraction(self.delta) * factor),
            delta_mc=round_fraction_down(Fraction(self.delta_mc) * factor),
        )


@dataclasses.dataclass(frozen=True)
class Ledger:
    """The division of a certificate's failure probabilities among its inequalities.

    Attributes:
      delta: δ, the probability with which the sampling of examples may mislead.
      delta_mc: δ′, likewise for the sampling of classifiers.
      shares: One for each inequality. In exact arithmetic they sum to at most δ and δ′.
    """

    delta: float
    delta_mc: float
    shares: tuple[Share, ...]

    def __post_init__(self) -> None:
        """Refuses two shares for one purpose, and shares that sum to more than δ or δ′."""
        check_budget(self.delta, self.delta_mc)
        check_fields(self)
        purposes = {(share.stage, share.claim, share.index) for share in self.shares}
        if len(purposes) < len(self.shares):
            raise RpbError("the ledger lists the same claim of the same stage twice")
        _check_spending("delta", self.delta, [share.delta for share in self.shares])
        _check_spending("delta_mc", self.delta_mc, [share.delta_mc for share in self.shares])

    @classmethod
    def divide(cls, delta: float, delta_mc: float, weights: Sequence[WeightedUse]) -> "Ledger":
        """Divides δ and δ′ in proportion to the weights, rounding every share down.

        A reference's test-set bound has no sampling term, so it takes no part of δ′.

        Args:
          delta: δ.
          delta_mc: δ′.
          weights: For each share: its stage, its `claim` as in `Share`, and a positive weight.
        """
        check_budget(delta, delta_mc)
        if not weights or not all(0 < weight < math.inf for _, _, weight in weights):
            raise RpbError("a ledger needs at least one claim, and positive weights")
        data_weights = [Fraction(weight) for _, _, weight in weights]
        sampling_weights = [
            Fraction(0 if use == "reference_test_set" else weight) for _, use, weight in weights
        ]
        deltas = _divide_in_proportion(delta, data_weights)
        deltas_mc = _divide_in_proportion(delta_mc, sampling_weights)
        shares = tuple(
            Share(stage, use, deltas[position], deltas_mc[position])
            for position, (stage, use, _) in enumerate(weights)
        )
        return cls(float(delta), float(delta_mc), shares)

    @property
    def confidence(self) -> float:
        """The probability with which all of the ledger's inequalities hold together."""
        return compute_confidence(self.delta, self.delta_mc)

    def of_stage(self, stage: int) -> dict[Use, Share]:
        """Returns the shares of a stage's own bounds by their use, without those of its claims.

        A share's use is its `claim`: the name of what it bounds.
        """
        return select_stage_shares(self.shares, stage)

    def of_each_claim(self, stage: int) -> float:
        """Returns the probability with which each claim that was asked of a stage may fail."""
        return min(share.total for share in select_claim_shares(self.shares, stage))

    def with_budget(self, delta: float, delta_mc: float) -> "Ledger":
        """Returns the ledger in which every share has the same fraction of another δ and δ′."""

        def rescale(share: Share) -> Share:
            """The share's same fraction of the new δ and δ′, rounded down."""
            for_data = Fraction(share.delta) * Fraction(delta) / Fraction(self.delta)
            for_draws = Fraction(share.delta_mc) * Fraction(delta_mc) / Fraction(self.delta_mc)
            return dataclasses.replace(
                share, delta=round_fraction_down(for_data), delta_mc=round_fraction_down(for_draws)
            )

        return Ledger(delta, delta_mc, tuple(rescale(share) for share in self.shares))

    def with_claims(self, stage: int, count: int) -> "Ledger":
        """Halves every share, and divides the other half equally among `count` more claims.

        The new shares belong to `stage`. Their indices go on from the highest so far, or from 1.
        """
        if not count:
            return self
        halved = [share.times(Fraction(1, 2)) for share in self.shares]
        whole_budget = Share(stage, "claim", self.delta, self.delta_mc, index=0)
        per_claim = whole_budget.times(Fraction(1, 2 * count) * JUST_BELOW_ONE)
        first = max((share.index or 0) for share in self.shares) + 1
        added = [dataclasses.replace(per_claim, index=first + offset) for offset in range(count)]
        return Ledger(self.delta, self.delta_mc, (*halved, *added))


def select_stage_shares(shares: Sequence[Share], stage: int) -> dict[Use, Share]:
    """Returns the shares of a stage's own bounds by their use, without those of its claims.

    A share is a part of δ and δ′, and its use is its `claim`: the name of what it bounds.
    """
    return {share.claim: share for share in shares if share.stage == stage and share.index is None}


def select_claim_shares(shares: Sequence[Share], stage: int) -> list[Share]:
    """Returns the shares of the claims that were asked of a stage, beside its overall error."""
    return [share for share in shares if share.stage == stage and share.index is not None]


def deltas_for(confidence: float) -> tuple[float, float]:
    """Returns δ and δ′ in the ratio 5:2, such that 1 − δ − δ′ reads as `confidence` was typed.

    Args:
      confidence: Strictly between 0 and 1.

    >>> deltas_for(0.965)
    (0.025, 0.01)
    """
    if not 0 < as_number("confidence", confidence) < 1:
        raise RpbError(f"confidence must lie strictly between 0 and 1, as 0.95 does: {confidence}")
    # Twelve digits survive the way through a float. Rounding down only raises the confidence.
    digits = 12
    with decimal.localcontext(prec=digits, rounding=decimal.ROUND_FLOOR):
        failure = 1 - decimal.Decimal(str(confidence))
        last_place = decimal.Decimal(1).scaleb(failure.adjusted() - (digits - 1))
        delta = (failure * 5 / 7).quantize(last_place)
        return float(delta), float(failure - delta)


def divide_among_runs(budget: float, runs: int) -> float:
    """Returns one run's equal part of a δ or δ′, rounded down to six digits to read well."""
    downwards = decimal.Context(prec=6, rounding=decimal.ROUND_FLOOR)
    return float(downwards.divide(decimal.Decimal(str(budget)), runs))


def add_shares(shares: Sequence[Share]) -> float:
    """Returns the sum of these shares of both δ and δ′, rounded down."""
    total = Fraction(0)
    for share in shares:
        total += Fraction(share.delta) + Fraction(share.delta_mc)
    return round_fraction_down(total)


def check_budget(delta: float, delta_mc: float) -> None:
    """Refuses a δ or δ′ that is not strictly between 0 and 1, or two that leave no confidence."""
    delta = convert_argument("delta", delta, StrictlyBetweenZeroAndOne)
    delta_mc = convert_argument("delta_mc", delta_mc, StrictlyBetweenZeroAndOne)
    if delta + delta_mc >= 1:
        raise RpbError(f"delta + delta_mc must be below 1, but it is {delta + delta_mc:g}")


def compute_confidence(delta: float, delta_mc: float) -> float:
    """Computes 1 − δ − δ′ from the decimals that were typed, so that it reads as 0.965 does."""
    return float(1 - Fraction(str(delta)) - Fraction(str(delta_mc)))


def compute_joint_confidence(budgets: Sequence[tuple[float, float]]) -> float:
    """Computes the probability that several runs, each with its pair of δ and δ′, all hold.

    This is the confidence of whichever of them is picked as the best. The probability of failure is
    rounded up to four digits, so that three thirds of 0.035 read as 0.035 again.
    """
    failure = decimal.Decimal(0)
    for delta, delta_mc in budgets:
        failure += decimal.Decimal(str(delta))
        failure += decimal.Decimal(str(delta_mc))
    upwards = decimal.Context(prec=4, rounding=decimal.ROUND_CEILING)
    return float(1 - upwards.plus(failure))


def round_fraction_down(value: Fraction) -> float:
    """Returns the largest float that is not above `value`."""
    nearest = float(value)
    return nearest if nearest <= value else math.nextafter(nearest, -math.inf)


def round_fraction_up(value: Fraction) -> float:
    """Returns the smallest float that is not below `value`."""
    # A minus sign alone would turn 0 into -0.0.
    return 0.0 - round_fraction_down(-value)


def _check_spending(name: str, budget: float, shares: Sequence[float]) -> None:
    """Refuses shares whose exact sum is above `budget`, the δ or δ′ that is called `name`."""
    spent = sum(Fraction(share) for share in shares)
    if spent > Fraction(budget):
        raise RpbError(
            f"the shares of {name} sum to {float(spent)!r}, more than {name} = "
            f"{budget}; Ledger.divide rounds shares so that they fit"
        )


def _divide_in_proportion(budget: float, weights: Sequence[Fraction]) -> list[float]:
    """Returns each weight's part of `budget`, a δ or δ′, rounded down; zeros if all are 0."""
    total = sum(weights)
    if total == 0:
        return [0.0] * len(weights)
    return [round_fraction_down(Fraction(float(budget)) * weight / total) for weight in weights]
