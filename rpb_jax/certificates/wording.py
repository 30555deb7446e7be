"""Bounds in words. A printed bound is rounded so that it claims no more than was shown."""

import decimal


def classifier_name(t: int, classifier: str) -> str:
    """Names stage t's classifier in a sentence."""
    if classifier == "single":
        return f"the fixed network of stage {t}"
    return f"the randomized classifier of stage {t} (fresh weights for every prediction)"


def guarantee(
    name: str, bound: float, confidence: float, loss: str, unit: str | None, contradicted: bool
) -> str:
    """The sentence that states a certified error. `unit` is the group column, if there is one."""
    risk = "error rate" if loss == "zero_one" else f"expected loss ({loss})"
    examples = "new examples from the same distribution"
    if unit is not None:
        examples = (
            f"a random row of a new group ({unit}) from the same distribution, every group "
            "weighing the same"
        )
    claim = (
        f"{percent(confidence)} confidence, {name} has a true {risk} of at most "
        f"{rounded_up(bound)} on {examples}."
    )
    if contradicted:
        return f"Do not rely on this certificate, which the alarm contradicts: with {claim}"
    return f"With {claim}"


def rounded_up(bound: float) -> str:
    """An upper bound to four decimals."""
    return str(_rounded(bound, decimal.ROUND_CEILING))


def rounded_down(bound: float) -> str:
    """A lower bound to four decimals."""
    return str(_rounded(bound, decimal.ROUND_FLOOR))


def percent_up(bound: float) -> str:
    """An upper bound in percent, to two decimals."""
    return f"{_rounded(bound, decimal.ROUND_CEILING):.2%}"


def percent_down(bound: float) -> str:
    """A lower bound in percent, to two decimals."""
    return f"{_rounded(bound, decimal.ROUND_FLOOR):.2%}"


def percent(confidence: float) -> str:
    """A confidence in percent, with all of its digits."""
    return f"{(decimal.Decimal(str(confidence)) * 100).normalize():f}%"


def _rounded(bound: float, direction: str) -> decimal.Decimal:
    return decimal.Decimal(bound).quantize(decimal.Decimal("0.0001"), direction)
