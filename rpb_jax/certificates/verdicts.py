"""Whether a new model may replace an old one: bounds on their difference, held against a margin."""

import decimal
from typing import Literal

from rpb_jax.base.arguments import as_number
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.certificates.claims import Claim
from rpb_jax.certificates.wording import Terms, percent, terms_of

Verdict = Literal["not_worse", "worse", "undecided"]

HEADINGS: dict[Verdict, str] = {
    "not_worse": "Not worse",
    "worse": "Worse",
    "undecided": "Undecided",
}


def check_margin(margin: object, terms: Terms) -> float:
    """The margin as a number, if a difference of two such losses can be so large."""
    number = as_number("margin", margin)
    if not abs(number) < terms.scale:
        example = "half a point is 0.005" if terms.loss is None else "it is in the loss's units"
        raise RpbError(
            f"margin must lie between -{terms.scale:g} and {terms.scale:g}, not {margin}: {example}"
        )
    return number


def decide(lead_of_new: Claim, lead_of_old: Claim, margin: float) -> Verdict:
    """The verdict, from each model's claim on its "advantage" over the other."""
    if -lead_of_new.bound <= margin:
        return "not_worse"
    if lead_of_old.bound > margin:
        return "worse"
    return "undecided"


def state_verdict(
    certificate: BaseCertificate, lead_of_new: Claim, lead_of_old: Claim, margin: float
) -> str:
    """The verdict in one sentence, with the claim that it rests on."""
    verdict = decide(lead_of_new, lead_of_old, margin)
    terms = terms_of(lead_of_new)
    claim = lead_of_old if verdict == "worse" else lead_of_new
    finding = claim.describe_difference().removeprefix("The ")
    relation = {"not_worse": "within", "worse": "beyond", "undecided": "not within"}[verdict]
    population = terms.population_under(certificate.assumptions)
    return (
        f"{HEADINGS[verdict]}: with {percent(certificate.confidence)} confidence, the {finding} on "
        f"{population}, which is {relation} the margin of {format_margin(margin, terms)}."
    )


def format_margin(margin: float, terms: Terms) -> str:
    """A margin with all of its digits: in percentage points, or in a loss's own units."""
    typed = decimal.Decimal(str(margin))
    if terms.loss is not None:
        return f"{typed.normalize():f}"
    points = (typed * 100).normalize()
    return "1 point" if points == 1 else f"{points:f} points"
