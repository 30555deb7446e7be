"""The certificate of a comparison: by how much new models may be worse than an old one."""

import dataclasses
import decimal
import functools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.bounds._values import VALUE_GRID_STEPS
from rpb_jax.certificates import verdicts
from rpb_jax.certificates.alarms import Alarm
from rpb_jax.certificates.base_certificate import BaseCertificate, CertificateKind, Rows
from rpb_jax.certificates.bets import Bets
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.ledger import JUST_BELOW_ONE, Ledger, Share, round_fraction_down
from rpb_jax.certificates.replacement import Disagreements, bound_excess_or_fall_back
from rpb_jax.certificates.verdicts import Verdict
from rpb_jax.certificates.wording import format_percent, get_terms, quote_name

# The part of δ for "not worse". A model that is falsely called worse costs far less.
_PART_FOR_UPPER = Fraction(19, 20)


@dataclasses.dataclass(frozen=True)
class OldBound:
    """What an earlier certificate says of the old model.

    Attributes:
      source: The name of that certificate's directory, or words for it.
      fingerprint: A hash of what that certificate was made from.
      bound: Its bound on the error, or on the expected loss as a part of 1.
      confidence: The probability with which that holds.
    """

    source: str
    fingerprint: str
    bound: float
    confidence: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Candidate:
    """One new model beside the old one.

    The pool is the set of examples on which both answered.

    Attributes:
      name: Its column, its directory, or the name that it was given.
      disagreements: On how many of the pool's examples the two answer differently.
      labels: How many of those have a label.
      counts: Who erred on those, with the candidate as "posterior"; None for another loss than 0-1.
      upper: Its true error, or expected loss, less the old model's is at most this.
      lower: That difference is at least this.
      verdict: "not_worse" if `upper` is within the margin, "worse" if `lower` is beyond it, and
        otherwise "undecided".
      own_bound: Its own true error, or expected loss as a part of 1, is at most this, with the
        certificate's `joint_confidence`. None unless the old model has a certificate.
    """

    name: str
    disagreements: int
    labels: int
    counts: Counts | None
    upper: float
    lower: float
    verdict: Verdict
    own_bound: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparisonCertificate(BaseCertificate):
    """With probability `confidence`, `upper` and `lower` hold for all candidates together.

    The pool is the set of examples on which all models answered. A candidate is a new model.

    Attributes:
      old: The old model's name.
      new: The name of the best candidate: the one with the lowest `upper` of those that are not
        shown to be worse. `upper`, `lower`, `verdict` and `own_bound` repeat its own.
      margin: By how much a candidate may be worse, in the loss's own units.
      n: The size of the pool, in examples or groups.
      candidates: The result for each new model.
      old_bound: The old model's own certificate, if it has one.
      joint_confidence: The probability that this certificate and that one both hold.
      claims: For each candidate, its advantage over the old model, and the reverse.
      bets: The bets of all its bounds.
    """

    format_version: int = FORMAT_VERSION
    kind: CertificateKind = "comparison"
    old: str
    new: str
    verdict: Verdict
    margin: float
    upper: float
    lower: float
    confidence: float
    own_bound: float | None
    joint_confidence: float | None
    old_bound: OldBound | None
    loss: str
    unit: str | None
    n: int
    candidates: tuple[Candidate, ...]
    claims: tuple[Claim, ...]
    alarms: tuple[Alarm, ...] = ()
    delta: float
    delta_mc: float
    ledger: tuple[Share, ...]
    bets: Bets
    assumptions: tuple[str, ...]
    fingerprints: dict[str, str]
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    files: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def baseline(self) -> Baseline | None:  # type: ignore[override]
        """None: the labels of the disagreements say nothing of how frequent a class is."""
        return None

    @property
    def stages(self) -> tuple[()]:  # type: ignore[override]
        """Empty, since nothing was trained."""
        return ()

    def guarantee(self, stage: int | None = None) -> str:
        """States the verdict on the best candidate, in one sentence."""
        lead_of_new, lead_of_old = self.claims[:2]
        sentence = verdicts.state_verdict(self, lead_of_new, lead_of_old, self.margin)
        if self.alarms:
            return f"Do not rely on this certificate, which the alarm contradicts. {sentence}"
        return sentence

    def state_own_bounds(self) -> list[str]:
        """Returns a sentence on each candidate's own bound, if the old model's is carried over."""
        if self.old_bound is None or self.joint_confidence is None:
            return []
        terms = get_terms(self)
        return [
            f"With the certificate of {quote_name(self.old)} (at most "
            f"{terms.format_bound(self.old_bound.bound)}), {quote_name(candidate.name)} has a true "
            f"{terms.quantity} of at most {terms.format_bound(candidate.own_bound)} at a joint "
            f"confidence of {format_percent(self.joint_confidence)}, if the data have not drifted "
            "since."
            for candidate in self.candidates
            if candidate.own_bound is not None
        ]

    def describe_evidence(self) -> list[str]:
        """Returns a sentence on what was counted of each candidate."""
        return [self._describe_candidate(candidate) for candidate in self.candidates]

    def _describe_candidate(self, candidate: Candidate) -> str:
        """Says how often it disagrees with the old model, and who was right where that is known."""
        old = quote_name(self.old)
        new = quote_name(candidate.name)
        text = (
            f"{new} and {old} disagree on {candidate.disagreements:,} of {self.n:,} "
            f"{get_terms(self).units} ({candidate.disagreements / self.n:.2%})."
        )
        if not candidate.disagreements:
            return text
        if not candidate.labels:
            return f"{text} None of these has a label, so each counts against the claim."
        verb = "has" if candidate.labels == 1 else "have"
        text += f" Of these, {candidate.labels:,} {verb} a label"
        counts = candidate.counts
        if counts is None:
            return f"{text}."
        return (
            f"{text}: {new} is right on {counts.reference_only:,}, {old} on "
            f"{counts.posterior_only:,}, and neither on {counts.both:,}."
        )

    def _give_advice(self) -> Iterator[str]:
        yield from self.describe_evidence()
        yield from self.state_own_bounds()

    def _tabulate_own_columns(self) -> Rows:
        """Returns no columns: a comparison has no table of stages."""
        return []


class CandidateShares(NamedTuple):
    """The shares of one candidate's upper and lower bound on its loss less the old model's."""

    upper: Share
    lower: Share


@functools.lru_cache
def _divide_among_candidates(delta: float, delta_mc: float, candidates: int) -> CandidateShares:
    """Divides δ + δ′ equally among the candidates, and gives nearly all to the upper bounds."""
    (whole_budget,) = Ledger.divide(delta, delta_mc, [(0, "betting_excess", 1)]).shares
    per_candidate = Fraction(1, candidates) * JUST_BELOW_ONE
    return CandidateShares(
        upper=whole_budget.times(per_candidate * _PART_FOR_UPPER),
        lower=whole_budget.times(per_candidate * (1 - _PART_FOR_UPPER)),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparisonPlan:
    """All that is fixed before any label is seen.

    The pool is the set of examples on which all models answer.

    Attributes:
      old: The old model's name.
      candidates: The new models' names.
      n: The size of the pool, in examples or groups.
      loss: The name of the loss.
      unit: The group column, if each example is one random row of a group.
      delta: δ.
      delta_mc: δ′, which joins δ.
      bets: The bets of every bound.
      assumptions: What is taken on trust, in sentences.
    """

    old: str
    candidates: tuple[str, ...]
    n: int
    loss: str
    unit: str | None
    delta: float
    delta_mc: float
    bets: Bets
    assumptions: tuple[str, ...]

    @property
    def shares(self) -> CandidateShares:
        """The shares that each candidate gets."""
        return _divide_among_candidates(self.delta, self.delta_mc, len(self.candidates))


def certify_comparison(
    plan: ComparisonPlan,
    evidence: Sequence[Disagreements],
    *,
    margin: float,
    old_bound: OldBound | None,
    fingerprints: Mapping[str, str],
) -> ComparisonCertificate:
    """Bounds each candidate's difference to the old model, and gives its verdict. A pure function.

    Args:
      plan: What was fixed before any label was seen.
      evidence: For each of its candidates, the disagreements with the old model.
      margin: By how much a candidate may be worse, in the loss's own units.
      old_bound: The old model's own certificate, which then gives each candidate a bound too.
      fingerprints: Hashes of the data.
    """
    results = [
        _certify_candidate(plan, name, own, margin, old_bound)
        for name, own in zip(plan.candidates, evidence, strict=True)
    ]
    ranked = sorted(results, key=_rank_candidate)
    best = ranked[0].candidate
    ledger = _build_comparison_ledger(plan)
    assumptions = plan.assumptions
    joint_confidence = None
    if old_bound is not None:
        assumptions += (_state_no_drift_assumption(plan.old, old_bound),)
        joint_confidence = _join_confidences(ledger.confidence, old_bound.confidence)
    return ComparisonCertificate(
        old=plan.old,
        new=best.name,
        verdict=best.verdict,
        margin=margin,
        upper=best.upper,
        lower=best.lower,
        confidence=ledger.confidence,
        own_bound=best.own_bound,
        joint_confidence=joint_confidence,
        old_bound=old_bound,
        loss=plan.loss,
        unit=plan.unit,
        n=plan.n,
        candidates=tuple(result.candidate for result in results),
        claims=tuple(claim for result in ranked for claim in result.claims),
        delta=ledger.delta,
        delta_mc=ledger.delta_mc,
        ledger=ledger.shares,
        bets=plan.bets,
        assumptions=assumptions,
        fingerprints=dict(fingerprints),
    )


class _CandidateResult(NamedTuple):
    """A candidate's record, with its claim on its lead over the old model, and the reverse."""

    candidate: Candidate
    claims: tuple[Claim, Claim]


def _rank_candidate(result: _CandidateResult) -> tuple[bool, float]:
    """Returns a key that sorts by `upper`, but puts those that are shown to be worse last."""
    return result.candidate.verdict == "worse", result.candidate.upper


def _certify_candidate(
    plan: ComparisonPlan,
    name: str,
    evidence: Disagreements,
    margin: float,
    old_bound: OldBound | None,
) -> _CandidateResult:
    """Bounds the candidate's loss less the old model's from both sides, each with its share of δ.

    A model's lead is the other's loss less its own, and a claim bounds it from below. So the upper
    bound on the difference is minus the candidate's lead, and the lower is the old model's lead.
    """
    shares = plan.shares
    swapped = evidence.swap_models()
    excess = bound_excess_or_fall_back(evidence, plan.n, shares.upper.total, plan.bets)
    saving = bound_excess_or_fall_back(swapped, plan.n, shares.lower.total, plan.bets)
    lead_of_new = _claim_advantage(plan, (name, plan.old), evidence, excess, shares.upper)
    lead_of_old = _claim_advantage(plan, (plan.old, name), swapped, saving, shares.lower)
    own_bound = None
    if old_bound is not None:
        # The paper's decomposition (2) at γ = 1: L(new) = [L(new) − L(old)] + L(old).
        total = Fraction(old_bound.bound) + Fraction(excess)
        rounded_up = -round_fraction_down(-total)
        own_bound = min(max(rounded_up, 0.0), 1.0)
    candidate = Candidate(
        name=name,
        disagreements=len(evidence.positions),
        labels=int(evidence.labelled.sum()),
        counts=evidence.counts if get_terms(plan).loss is None else None,
        upper=-lead_of_new.bound,
        lower=lead_of_old.bound,
        verdict=verdicts.decide(lead_of_new, lead_of_old, margin),
        own_bound=own_bound,
    )
    return _CandidateResult(candidate, (lead_of_new, lead_of_old))


def _claim_advantage(
    plan: ComparisonPlan,
    names: tuple[str, str],
    evidence: Disagreements,
    excess: float,
    share: Share,
) -> Claim:
    """Claims by at least how much the first of two named models is better than the second.

    `excess` bounds the first one's loss less the second's, as a part of 1. The claim is its
    negative, in the loss's own units. Its estimate takes the disagreements without a label to be
    like those with one.
    """
    terms = get_terms(plan)
    estimate = None
    if evidence.labelled.any():
        mean = float(evidence.excess[evidence.labelled].mean()) / VALUE_GRID_STEPS
        estimate = -mean * terms.scale * len(evidence.positions) / plan.n
    return Claim(
        metric="advantage",
        n=plan.n,
        estimate=estimate,
        lower=round_fraction_down(-Fraction(excess) * Fraction(terms.scale)),
        delta=share.total,
        classifier=names[0],
        versus=names[1],
        loss=terms.loss,
        unit=terms.unit,
    )


def _build_comparison_ledger(plan: ComparisonPlan) -> Ledger:
    """Builds the ledger with a share for each claim, which checks that they fit into δ and δ′."""
    shares: list[Share] = []
    for _ in plan.candidates:
        for share in (plan.shares.upper, plan.shares.lower):
            shares.append(dataclasses.replace(share, claim="claim", index=len(shares)))
    return Ledger(plan.delta, plan.delta_mc, tuple(shares))


def _join_confidences(one: float, other: float) -> float:
    """Returns the probability that two certificates both hold, by the union bound.

    It is computed in decimal, so that 96.5% and 96.5% read as 93%.
    """
    return max(0.0, float(decimal.Decimal(str(one)) + decimal.Decimal(str(other)) - 1))


def _state_no_drift_assumption(old: str, old_bound: OldBound) -> str:
    """States what must be true for the old model's bound to carry over to a new one."""
    return (
        f"Only for a new model's own bound: the certificate of {old_bound.source} is about the "
        f"model behind {quote_name(old)}, its assumptions hold, and the pool comes from the same "
        "distribution as its data, with no drift."
    )
