"""Claims and their words. Each bounds how often one kind of mistake occurs in a part of the data.

`answering.py` makes them. Pickles name `Claim` and `Baseline` by this module.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from rpb_jax.base.errors import make_printable
from rpb_jax.certificates.metrics import CLAIMABLE_METRICS
from rpb_jax.certificates.wording import (
    format_percent,
    format_percent_down,
    format_percent_up,
    get_terms,
    quote_name,
)


class _Templates(NamedTuple):
    """The words for one kind of claim, with fields for `_fill_template`.

    Attributes:
      heading: The heading of its bars in a report.
      sentence: The claim itself. A comparison has none: see `Claim.describe_difference`.
    """

    heading: str
    sentence: str = ""


_TEMPLATES_BY_METRIC = {
    **{
        name: _Templates(metric.heading, metric.sentence)
        for name, metric in CLAIMABLE_METRICS.items()
    },
    "loss": _Templates("Its {quantity}", "Its {quantity} is {verdict}"),
    "answered_error": _Templates(
        "Wrong answers, where it does not abstain",
        "Where it does not abstain, {verdict} of its answers are wrong",
    ),
    "wins": _Templates("Where it or {versus} errs alone, how often that is {versus}"),
    "advantage": _Templates("Its lead over {versus}"),
    "answered": _Templates(
        "Cases that it answers",
        "It answers {verdict} of the examples, and abstains on the others",
    ),
    "coverage": _Templates(
        "Sets or intervals that hold the truth (coverage)",
        "Its set or interval holds the truth for {verdict} of all examples together (coverage)",
    ),
}


class Claim(msgspec.Struct, frozen=True, kw_only=True):
    """One guarantee. All claims of a certificate hold together, at its confidence.

    Attributes:
      metric: What is bounded: a metric of `questions`, "loss" for the mean of another loss than
        0-1 in its own units, or one of two comparisons with `versus`.
        An aim adds "answered_error" with "answered", the share that is answered, or "coverage".
        "wins" is the fraction that it gets right of the examples on which just one of the two errs,
        and "advantage" is the other's error, or loss, less its own.
      class_: The class that it is about, if any. In JSON the field is "class".
      subgroup: The column and value that it is about; None for all examples.
      n: The number of examples, or of groups, that it rests on.
      estimate: The value on those examples; None if there are none. It is no guarantee.
      lower: The true value is at least this. None if that side was not paid for.
      upper: The true value is at most this. None likewise.
      delta: The probability with which the claim may fail.
      classifier: Which classifier it is about: "stage t", "untouched model", or the name of stored
        predictions.
      versus: The classifier that it is compared with, if any.
      loss: The name of the loss whose mean it bounds; None if it is about wrong answers.
      unit: The group column, if it is about one random row of each group.
    """

    metric: str
    class_: str | None = msgspec.field(default=None, name="class")
    subgroup: dict[str, str] | None = None
    n: int
    estimate: float | None
    lower: float | None = None
    upper: float | None = None
    delta: float
    classifier: str
    versus: str | None = None
    loss: str | None = None
    unit: str | None = None

    @property
    def bound(self) -> float:
        """The side that was paid for: `upper` if there is one, and otherwise `lower`."""
        if self.upper is not None:
            return self.upper
        return self.lower or 0.0

    def statement(self) -> str:
        """Returns the claim in a plain sentence."""
        if self.versus is None:
            text = _fill_template(_find_templates(self).sentence, self)
        else:
            text = self.describe_difference()
        sentence = f"{text}{get_terms(self).weighing}."
        if self.n == 0:
            return f"{sentence} No example bears on this, so it says nothing."
        return sentence

    def describe_difference(self) -> str:
        """States the comparison with the classifier `versus`, in a sentence without a full stop."""
        one = quote_name(self.classifier)
        other = quote_name(self.versus)
        lower = self.lower or 0.0
        if self.metric == "wins":
            verb = "has" if lower > 0.5 else "is not shown to have"
            return f"{one} {verb} a lower error than {other} (sign test)"
        if self.loss is not None:
            terms = get_terms(self)
            subject = f"The {terms.quantity} of {one} is"
            if lower > 0:
                gain = terms.format_own_lower(lower)
                return f"{subject} lower than that of {other} by at least {gain}"
            return f"{subject} at most {terms.format_own_upper(-lower)} above that of {other}"
        if lower > 0:
            points = format_percent_down(lower).removesuffix("%")
            return f"The error of {one} is lower than that of {other} by at least {points} points"
        points = format_percent_up(-lower).removesuffix("%")
        return f"The error of {one} is at most {points} points above that of {other}"

    def __str__(self) -> str:
        return self.statement()


@dataclasses.dataclass(frozen=True)
class Baseline:
    """The best answer that is always the same, and how it does on the examples.

    Attributes:
      label: The most frequent class; for a regression, a number.
      error: The error of always answering it; for a regression, the mean loss as a part of 1.
      loss: The name of that loss; None for an error.
    """

    label: str
    error: float
    loss: str | None = None

    @classmethod
    def of(cls, class_counts: Mapping[str, int], total: int) -> "Baseline | None":
        """Finds the most frequent class of `total` examples; None if none has a declared class."""
        if not any(class_counts.values()):
            return None
        label = max(class_counts, key=lambda name: class_counts[name])
        return cls(label, 1 - class_counts[label] / total)


def convert_claim_to_own_units(claim: Claim) -> Claim:
    """Converts a claim on a loss from a part of 1 to the loss's own units.

    Until then such a claim has the metric "error", and afterwards "loss". Any other claim, and one
    that is converted already, is returned as it is.
    """
    if claim.loss is None or claim.metric != "error":
        return claim
    terms = get_terms(claim)
    return msgspec.structs.replace(
        claim,
        metric="loss",
        upper=terms.to_own_units(claim.upper or 0.0),
        estimate=None if claim.estimate is None else claim.estimate * terms.scale,
    )


def format_claim_bound(claim: Claim) -> str:
    """Formats the claim's bound, rounded outwards: a percentage, or a loss in its own units."""
    claim = convert_claim_to_own_units(claim)
    if claim.upper is None:
        return format_percent_down(_format_as_typed(claim.lower or 0.0))
    if claim.loss is None:
        return format_percent_up(_format_as_typed(claim.upper))
    return get_terms(claim).format_own_upper(claim.upper)


def _format_as_typed(bound: float) -> str:
    """Returns the shortest decimal that reads as this float.

    An aim of 0.02 is certified as that decimal. Its float lies just above it, and would be rounded
    up to 2.01%.
    """
    return repr(float(bound))


def format_claim_with_side(claim: Claim) -> str:
    """Formats the claim's bound with its side, such as "at most 3.20%"."""
    side = "at least" if claim.upper is None else "at most"
    return f"{side} {format_claim_bound(claim)}"


def write_claim_heading(claim: Claim) -> str:
    """Says in a few words what the claim bounds, such as "Wrong answers"."""
    return _fill_template(_find_templates(claim).heading, claim)


def abbreviate_claim(claim: Claim, *, named: bool) -> tuple[str, str, str]:
    """Puts a claim on the overall error or loss in three phrases. The second is its figure.

    For example: "Wrong on at most", "3.20%", "of new examples". If `named`, the first part begins
    with the classifier's name.
    """
    cases = "new examples" if claim.unit is None else "new groups, one random row of each"
    if claim.loss is None:
        before = "Wrong on at most"
        after = f"of {cases}"
    else:
        before = "Expected loss at most"
        after = f"({claim.loss}) on {cases}"
    if named:
        before = f"{quote_name(claim.classifier)} is {before.lower()}"
    return before, format_claim_bound(claim), after


def state_claim_as_guarantee(
    claim: Claim, name: str, confidence: float, assumptions: Sequence[str], *, contradicted: bool
) -> str:
    """States a claim on the overall error or loss in full, as a certificate's main sentence.

    Args:
      claim: The claim.
      name: Words for its classifier.
      confidence: That of the certificate.
      assumptions: Those of the certificate, which may narrow the population that it is about.
      contradicted: Whether there is an alarm. The sentence then begins with a warning.
    """
    terms = get_terms(claim)
    population = terms.describe_population(assumptions)
    text = (
        f"{format_percent(confidence)} confidence, {name} has a true {terms.quantity} of at most "
        f"{terms.format_own_upper(convert_claim_to_own_units(claim).upper or 0.0)} on {population}."
    )
    if contradicted:
        return f"Do not rely on this certificate, which the alarm contradicts: with {text}"
    return f"With {text}"


def _find_templates(claim: Claim) -> _Templates:
    return _TEMPLATES_BY_METRIC[convert_claim_to_own_units(claim).metric]


def _fill_template(template: str, claim: Claim) -> str:
    """Puts the claim's bound, class and subgroup into a template, and capitalizes the result."""
    subgroup = claim.subgroup or {}
    where = "".join(
        f" with {make_printable(column)} {quote_name(value)}" for column, value in subgroup.items()
    )
    text = template.format(
        verdict=format_claim_with_side(claim),
        quantity=get_terms(claim).quantity,
        name=quote_name(claim.class_),
        versus=quote_name(claim.versus),
        where=where,
        among=f" among the examples{where}" if where else "",
    )
    return text[:1].upper() + text[1:]
