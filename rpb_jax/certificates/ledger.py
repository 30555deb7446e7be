"""The ledger: which inequality spends how much of the failure probabilities δ and δ′."""

import dataclasses
import math
import typing
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from rpb_jax.errors import RpbError

Claim = Literal[
    "not_reference_only",
    "posterior_errs",
    "posterior_only",
    "bernstein_excess",
    "reference_test_set",
    "holdout",
]

# The three indicators of the excess loss, by rising threshold.
EVENTS: tuple[Claim, Claim, Claim] = ("not_reference_only", "posterior_errs", "posterior_only")


@dataclasses.dataclass(frozen=True)
class Share:
    """The probability with which one inequality of one stage may fail.

    Attributes:
      stage: The stage, counted from 1.
      claim: What is bounded: the probability of one of the three events "not_reference_only",
        "posterior_errs" and "posterior_only"; the excess loss, by "bernstein_excess"; the
        reference's error, by "reference_test_set"; a deterministic network's, by "holdout".
      delta: The share of δ, for the sampling of data.
      delta_mc: The share of δ′, for the sampling of classifiers.
    """

    stage: int
    claim: Claim
    delta: float
    delta_mc: float = 0.0

    def __post_init__(self) -> None:
        if self.claim not in typing.get_args(Claim):
            raise RpbError(f"a share is for one of {typing.get_args(Claim)}, not {self.claim!r}")
        if not (0 < self.delta < 1 and 0 <= self.delta_mc < 1):
            raise RpbError(
                f"the share of stage {self.stage} for {self.claim} must lie between 0 and 1, "
                f"but it is {self.delta} of delta and {self.delta_mc} of delta_mc"
            )


@dataclasses.dataclass(frozen=True)
class Ledger:
    """Named shares that sum, in exact arithmetic, to at most `delta` and `delta_mc`."""

    delta: float
    delta_mc: float
    shares: tuple[Share, ...]

    def __post_init__(self) -> None:
        check_budget(self.delta, self.delta_mc)
        object.__setattr__(self, "shares", tuple(self.shares))
        if len({(share.stage, share.claim) for share in self.shares}) < len(self.shares):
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
        cls, delta: float, delta_mc: float, weights: Sequence[tuple[int, Claim, float]]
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

    def of_stage(self, stage: int) -> dict[Claim, Share]:
        """The shares of one stage, by claim."""
        return {share.claim: share for share in self.shares if share.stage == stage}


def check_budget(delta: float, delta_mc: float) -> None:
    """Refuses failure probabilities that leave no confidence."""
    for name, value in (("delta", delta), ("delta_mc", delta_mc)):
        if not 0 < value < 1:
            raise RpbError(f"{name} must lie strictly between 0 and 1, not {value}")
    if delta + delta_mc >= 1:
        raise RpbError(f"delta + delta_mc must be below 1, but it is {delta + delta_mc:g}")


def confidence_of(delta: float, delta_mc: float) -> float:
    """1 − δ − δ′ in decimal, as the budgets were typed, so that it reads 0.965."""
    return float(1 - Fraction(str(delta)) - Fraction(str(delta_mc)))


def round_down(value: Fraction) -> float:
    """The largest float that is not above `value`."""
    nearest = float(value)
    return nearest if nearest <= value else math.nextafter(nearest, -math.inf)


def _parts(budget: float, weights: Sequence[Fraction]) -> list[float]:
    total = sum(weights) or 1
    return [round_down(Fraction(float(budget)) * weight / total) for weight in weights]
