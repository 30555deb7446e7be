"""Whether a new model may replace an old one: bounds on their difference, held against a margin."""

import decimal
from typing import Literal

from rpb_jax.base.arguments import as_number
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.certificates.claims import Claim
from rpb_jax.certificates.wording import Terms, format_percent, get_terms

Verdict = Literal["not_worse", "worse", "undecided"]

VERDICT_HEADINGS: dict[Verdict, str] = {
    "not_worse": "Not worse",
    "worse": "Worse",
    "undecided": "Undecided",
}
_RELATIONS_TO_MARGIN: dict[Verdict, str] = {
    "not_worse": "within",
    "worse": "beyond",
    "undecided": "not within",
}


def check_margin(margin: object, terms: Terms) -> float:
    """Returns the margin as a number. Refuses one that no difference of two losses can reach."""
    number = as_number("margin", margin)
    if not abs(number) < terms.scale:
        example = "half a point is 0.005" if terms.loss is None else "it is in the loss's units"
        raise RpbError(
            f"margin must lie between -{terms.scale:g} and {terms.scale:g}, not {margin}: {example}"
        )
    return number


def decide(lead_of_new: Claim, lead_of_old: Claim, margin: float) -> Verdict:
    """Gives the verdict, from each model's claim on its "advantage" over the other.

    The new model is "not_worse" if it is certified to trail the old one by at most the margin, and
    "worse" if the old one is certified to lead by more than that.
    """
    if -lead_of_new.bound <= margin:
        return "not_worse"
    if lead_of_old.bound > margin:
        return "worse"
    return "undecided"


def state_verdict(
    certificate: BaseCertificate, lead_of_new: Claim, lead_of_old: Claim, margin: float
) -> str:
    """States the verdict in one sentence, with the claim that it rests on."""
    verdict = decide(lead_of_new, lead_of_old, margin)
    terms = get_terms(lead_of_new)
    claim = lead_of_old if verdict == "worse" else lead_of_new
    finding = claim.describe_difference().removeprefix("The ")
    relation = _RELATIONS_TO_MARGIN[verdict]
    population = terms.describe_population(certificate.assumptions)
    shown_margin = format_margin(margin, terms)
    conclusion = f"which is {relation} the margin of {shown_margin}"
    if verdict == "not_worse" and lead_of_new.bound > 0 and margin >= 0:
        conclusion = f"so it is better, and does not need the margin of {shown_margin}"
    return (
        f"{VERDICT_HEADINGS[verdict]}: with {format_percent(certificate.confidence)} confidence, "
        f"the {finding} on {population}, {conclusion}."
    )


def format_margin(margin: float, terms: Terms) -> str:
    """Formats a margin with all of its digits: in percentage points, or in a loss's own units."""
    typed = decimal.Decimal(str(margin))
    if terms.loss is not None:
        return f"{typed.normalize():f}"
    points = (typed * 100).normalize()
    return "1 point" if points == 1 else f"{points:f} points"
