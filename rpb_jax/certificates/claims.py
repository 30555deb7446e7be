"""Claims: each bounds how often one kind of mistake occurs within one part of the examples."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import msgspec

from rpb_jax.base.errors import RpbError, printable
from rpb_jax.certificates import arithmetic
from rpb_jax.certificates.arithmetic import Request
from rpb_jax.certificates.asking import Question, Questions
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.ledger import Share, round_down
from rpb_jax.certificates.metrics import METRICS, Margins
from rpb_jax.certificates.wording import percent, percent_down, percent_up, quoted, terms_of

# Given the mistakes, the number of examples and a share: an upper bound on the rate of mistakes.
Inequality = Callable[[int, int, Share], Request]

# For each kind of claim, the heading of its bars in a report, and its sentence.
_WORDS = {
    **{name: (metric.heading, metric.sentence) for name, metric in METRICS.items()},
    "loss": ("Its {quantity}", "Its {quantity} is {verdict}"),
    "answered_error": (
        "Wrong answers, where it does not abstain",
        "Where it does not abstain, {verdict} of its answers are wrong",
    ),
    "wins": ("Where it or {versus} errs alone, how often that is {versus}", ""),
    "advantage": ("Its lead over {versus}", ""),
    "answered": (
        "Cases that it answers",
        "It answers {verdict} of the examples, and abstains on the others",
    ),
    "coverage": (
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
        """The side that was paid for."""
        return (self.lower or 0.0) if self.upper is None else self.upper

    def statement(self) -> str:
        """The claim in a plain sentence."""
        text = self.describe_difference() if self.versus is not None else _worded(self)[1]
        ending = "." + " No example bears on this, so it says nothing." * (self.n == 0)
        return text + terms_of(self).weighing + ending

    def describe_difference(self) -> str:
        """A comparison with `versus`, as a sentence without its end."""
        one = quoted(self.classifier)
        other = quoted(self.versus)
        lower = self.lower or 0.0
        if self.metric == "wins":
            verdict = "has" if lower > 0.5 else "is not shown to have"
            return f"{one} {verdict} a lower error than {other} (sign test)"
        if self.loss is not None:
            terms = terms_of(self)
            subject = f"The {terms.quantity} of {one} is"
            if lower > 0:
                return f"{subject} lower than that of {other} by at least {terms.at_least(lower)}"
            return f"{subject} at most {terms.figure(-lower)} above that of {other}"
        if lower > 0:
            points = percent_down(lower).removesuffix("%")
            return f"The error of {one} is lower than that of {other} by at least {points} points"
        points = percent_up(-lower).removesuffix("%")
        return f"The error of {one} is at most {points} points above that of {other}"

    def __str__(self) -> str:
        return self.statement()


def in_own_units(claim: Claim) -> Claim:
    """A claim on a loss with the metric "loss", and in that loss's units. Others stay the same."""
    if claim.loss is None or claim.metric != "error":
        return claim
    terms = terms_of(claim)
    return msgspec.structs.replace(
        claim,
        metric="loss",
        upper=terms.in_own_units(claim.upper or 0.0),
        estimate=claim.estimate and claim.estimate * terms.scale,
    )


def figure(claim: Claim) -> str:
    """The bound, rounded outwards: a percentage, or a loss in its own units."""
    claim = in_own_units(claim)
    if claim.upper is None:
        return percent_down(_as_typed(claim.lower or 0.0))
    if claim.loss is None:
        return percent_up(_as_typed(claim.upper))
    return terms_of(claim).figure(claim.upper)


def _as_typed(bound: float) -> str:
    """An aim of 0.02 is certified as that decimal, although the nearest float lies above it."""
    return repr(float(bound))


def verdict(claim: Claim) -> str:
    """The bound with its side."""
    return f"at {'least' if claim.upper is None else 'most'} {figure(claim)}"


def heading(claim: Claim) -> str:
    """What the claim bounds, in a few words."""
    return _worded(claim)[0]


def in_short(claim: Claim, *, named: bool) -> tuple[str, str, str]:
    """A claim on the overall error or loss as its figure, between the words before and after it."""
    cases = "new examples" if claim.unit is None else "new groups, one random row of each"
    before, after = "Wrong on at most", f"of {cases}"
    if claim.loss is not None:
        before, after = "Expected loss at most", f"({claim.loss}) on {cases}"
    if named:
        before = f"{quoted(claim.classifier)} is {before.lower()}"
    return before, figure(claim), after


def guarantee(
    claim: Claim, name: str, confidence: float, assumptions: Sequence[str], *, contradicted: bool
) -> str:
    """A claim on the overall error or loss in full, with its classifier's name and confidence."""
    terms = terms_of(claim)
    population = terms.population_under(assumptions)
    text = (
        f"{percent(confidence)} confidence, {name} has a true {terms.quantity} of at most "
        f"{terms.figure(in_own_units(claim).upper or 0.0)} on {population}."
    )
    if contradicted:
        return f"Do not rely on this certificate, which the alarm contradicts: with {text}"
    return f"With {text}"


def _worded(claim: Claim) -> list[str]:
    terms, subgroup = terms_of(claim), claim.subgroup or {}
    where = "".join(f" with {printable(key)} {quoted(value)}" for key, value in subgroup.items())
    words = {
        "verdict": verdict(claim),
        "quantity": terms.quantity,
        "name": quoted(claim.class_),
        "versus": quoted(claim.versus),
        "where": where,
        "among": where and f" among the examples{where}",
    }
    texts = (text.format(**words) for text in _WORDS[in_own_units(claim).metric])
    return [text[:1].upper() + text[1:] for text in texts]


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
        """The baseline of `total` examples, some of which may have no declared class."""
        if not any(class_counts.values()):
            return None
        label = max(class_counts, key=class_counts.__getitem__)
        return cls(label, 1 - class_counts[label] / total)


def counted(
    question: Question, tables: Sequence[Confusion], n_classes: int
) -> list[tuple[int, int]]:
    """The mistakes and all outcomes of each part whose rates the question's metric averages."""
    table = next((each for each in tables if each.subgroup == question.subgroup), Confusion())
    return METRICS[question.metric].parts(Margins(table, n_classes), question.label)


def answer(
    asked: Sequence[tuple[Question, Share]],
    tables: Sequence[Confusion],
    classes: Sequence[str],
    inequality: Inequality,
    *,
    classifier: str,
    draws: int = 1,
) -> list[Claim]:
    """Makes the claims. Given which examples lie in a part, they are a sample of that part.

    Args:
      asked: The questions, each with its share.
      tables: The confusion tables. A subgroup without one is empty.
      classes: The names of the classes.
      inequality: What bounds a rate of mistakes.
      classifier: The name that the claims carry.
      draws: The outcomes that the tables hold for each example.
    """
    margins = {table.subgroup: Margins(table, len(classes)) for table in tables}
    empty = Margins(Confusion(), len(classes))
    tallies, requests = [], {}
    for index, (question, share) in enumerate(asked):
        own = margins.get(question.subgroup, empty)
        tallies.append(parts := METRICS[question.metric].parts(own, question.label))
        each = share.times(Fraction(1, len(parts)))
        for part, (mistakes, outcomes) in enumerate(parts):
            if outcomes % draws:
                raise RpbError(f"a confusion table does not hold {draws} draws for each example")
            if outcomes:
                requests[index, part] = inequality(mistakes, outcomes // draws, each)
    rates = arithmetic.evaluate(requests)

    claims = []
    for index, ((question, share), parts) in enumerate(zip(asked, tallies, strict=True)):
        # A part without examples has the trivial bound.
        bound = sum(Fraction(rates.get((index, part), 1)) for part in range(len(parts)))
        bound = Fraction(bound, len(parts))
        seen = [Fraction(mistakes, outcomes) for mistakes, outcomes in parts if outcomes]
        rate = sum(seen) / len(seen) if seen else None
        is_lower = METRICS[question.metric].is_lower
        claims.append(
            Claim(
                metric=question.metric,
                class_=None if question.label is None else classes[question.label],
                subgroup=None if question.subgroup is None else dict([question.subgroup]),
                n=sum(outcomes for _, outcomes in parts) // draws,
                estimate=None if rate is None else float(1 - rate if is_lower else rate),
                lower=round_down(1 - bound) if is_lower else None,
                upper=None if is_lower else abs(round_down(-bound)),
                delta=share.total,
                classifier=classifier,
            )
        )
    return claims


def exact_tail(mistakes: int, n: int, share: Share) -> Request:
    """The `Inequality` for one classifier that never saw the examples."""
    return arithmetic.binomial_tail(mistakes, n, share.total)


def baseline_of(table: Confusion, classes: Sequence[str]) -> Baseline | None:
    """The majority-class baseline on the examples of a table."""
    labelled = Margins(table, len(classes)).labelled
    return Baseline.of({name: labelled[c] for c, name in enumerate(classes)}, table.total)


def check_tables(tables: Sequence[Confusion], asked: Questions, outcomes: int) -> Confusion:
    """Refuses tables that cannot hold these outcomes, and returns the one of all examples."""
    by_subgroup = {table.subgroup: table for table in tables}
    if None not in by_subgroup or len(by_subgroup) < len(tables):
        raise RpbError("claims need one confusion table of all examples, and one for each subgroup")
    if (total := by_subgroup[None].total) != outcomes:
        raise RpbError(f"the confusion table sums to {total}, not to {outcomes}")
    columns: collections.Counter[str] = collections.Counter()
    for table in tables:
        columns.update({table.subgroup[0]: table.total} if table.subgroup else {})
        if any(max(c + 1, answer) > len(asked.classes) for c, answer, _ in table.cells):
            raise RpbError(f"a confusion table has more than the {len(asked.classes)} classes")
    for column, total in columns.items():
        if total > outcomes:
            raise RpbError(f"the tables of {column} hold {total} outcomes, of {outcomes} in all")
    return by_subgroup[None]
