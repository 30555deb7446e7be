"""From a plan and its evidence to a certificate, and what its bounds are made of."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from rpb_jax.base.arguments import check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import aims, arithmetic, claims
from rpb_jax.certificates.alarms import Alarm, contradicts
from rpb_jax.certificates.arithmetic import Request
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.base_certificate import lowest_stage
from rpb_jax.certificates.bets import held_out_values, place_bets
from rpb_jax.certificates.certificate import (
    Certificate,
    MeanNetworkBound,
    StageCertificate,
    UntouchedBound,
)
from rpb_jax.certificates.claims import Claim
from rpb_jax.certificates.evidence import (
    Counts,
    Evidence,
    LossValues,
    StageEvidence,
    Tally,
    check_counts,
    check_divergence,
    check_values,
    mean_loss,
)
from rpb_jax.certificates.ledger import EVENTS, Share, total_of
from rpb_jax.certificates.plan import Plan, Stage
from rpb_jax.certificates.recursion import StageBounds, StageTerms, plain_bounds, stage_bounds
from rpb_jax.certificates.wording import UNTOUCHED

ASSUMPTIONS = (
    "The examples are independent draws from one distribution, and so are future ones.",
    "The settings and the seed were fixed before any result on these examples was seen.",
)
PARTS = ("error", "sampling of classifiers", "confidence", "KL")
# With this many examples the confidence term vanishes, and the sampling term is all that is left.
_ENDLESS = 10**15
# A stored bound and the same bound computed again may differ by this much.
_ROUNDING = 1e-9

Branch = Literal["plain", "recursive"]


class _Candidate(NamedTuple):
    """A classifier that the certificate may be about: the last stage's, or the untouched model."""

    stage: int
    terms: StageTerms
    tightest: float
    test_error: float | None
    evidence: Evidence | Tally


def certify(plan: Plan, evidence: Evidence) -> Certificate:
    """Computes all bounds, claims and alarms. A pure function: nothing from training enters it.

    Args:
      plan: What was fixed before the data were seen, from `recursive` or another method.
      evidence: The counts and divergences that `measure` found under that plan.
    """
    _check_fit(plan, evidence)
    terms = _stage_terms(plan, evidence)
    stages = tuple(
        _stage_certificate(plan, *parts)
        for parts in zip(plan.stages, evidence.stages, stage_bounds(terms), strict=True)
    )
    asked, last = plan.questions or Questions(), stages[-1]
    candidates = [_Candidate(len(stages), terms[-1], last.tightest, last.test_error, evidence)]
    untouched = None
    if plan.untouched is not None and evidence.untouched is not None:
        candidates.append(own := _untouched(plan, evidence.untouched))
        untouched = UntouchedBound(
            evaluate=plan.untouched,
            counts=own.terms.counts,
            values=own.terms.values,
            loss_bets=plan.untouched_bets,
            tightest=own.tightest,
            test_error=own.test_error,
            is_certified=own.tightest < last.tightest,
        )
    served = min(candidates, key=lambda candidate: candidate.tightest)
    confusion, tables = None, served.evidence.confusions
    if list(asked) or (asked.classes and tables):
        confusion = claims.check_tables(tables, asked, served.terms.counts.total)
    baseline = claims.baseline_of(confusion, asked.classes) if confusion else None
    made, rules = _claims(plan, evidence, served)
    return Certificate(
        method=plan.method,
        delta=plan.ledger.delta,
        delta_mc=plan.ledger.delta_mc,
        confidence=plan.confidence,
        bound=last.bound,
        tightest=served.tightest,
        train_error=served.evidence.train_error,
        test_error=served.test_error,
        loss=evidence.loss,
        n=plan.n,
        n_reserved=plan.n_reserved,
        prior_index=evidence.prior_index,
        stages=stages,
        ledger=plan.ledger.shares,
        mean_network=_mean_network_bound(plan, evidence.mean_network, evidence.mean_network_values),
        assumptions=(*ASSUMPTIONS, *evidence.assumptions),
        fingerprints=evidence.fingerprints,
        best_stage=lowest_stage(stages),
        classifier="single" if plan.is_one_network else "randomized",
        claims=made,
        alarms=tuple(_alarms(stages, untouched, evidence)),
        classes=asked.classes,
        confusion=confusion,
        baseline=baseline or served.evidence.baseline,
        unit=evidence.unit,
        best_of=plan.best_of,
        untouched=untouched,
        rules=rules,
    ).with_terms()


def parts_of_bounds(certificate: Certificate) -> dict[int, dict[str, list[float]]]:
    """For each evaluated stage, `bound` and `tightest` as running sums over `PARTS`.

    Each sum is the whole recursion again, with only the parts so far switched on. Only split-kl on
    a randomized classifier has a separate sampling step; elsewhere that part is 0.
    """
    without_kl = [dataclasses.replace(terms, divergence=0.0) for terms in _terms_of(certificate)]
    sums: dict[int, dict[str, list[float]]] = {}
    partial = zip(
        *map(stage_bounds, (list(map(_sampling_alone, without_kl)), without_kl)), strict=True
    )
    for t, (stage, pair) in enumerate(zip(certificate.stages, partial, strict=True), 1):
        if stage.counts is None:
            continue
        sums[t] = {}
        for name in ("bound", "tightest"):
            # A negative log-ratio lowers the bound, and is shown as a KL of 0.
            rises = (min(getattr(part, name), getattr(stage, name)) for part in (*pair, stage))
            sums[t][name] = [mean_loss(stage.counts, stage.values), *rises]
    return sums


def branches_of_tightest(certificate: Certificate) -> list[Branch | None]:
    """What gave each stage's `tightest`; None where that is the trivial bound 1.

    "plain" is a bound on the stage's own loss, and "recursive" one that adds a bound on its excess
    loss to that of its reference.
    """
    branches: list[Branch | None] = []
    for stage, plain in zip(certificate.stages, plain_bounds(_terms_of(certificate)), strict=True):
        if stage.tightest == 1:
            branches.append(None)
        elif stage.reference == "none" or (stage.gamma == 0 and plain == 1):
            # At γ = 0, Bernstein's bound on the excess is one on the stage's own loss.
            branches.append("plain")
        else:
            branches.append("plain" if plain <= stage.tightest + _ROUNDING else "recursive")
    return branches


def _terms_of(certificate: Certificate) -> list[StageTerms]:
    """What a certificate's bounds were computed from, but for a prior grid's cost to stage 1."""
    return [
        StageTerms(
            counts=stage.counts or Counts(),
            values=stage.values,
            n=stage.n_eval,
            divergence=(stage.kl if stage.log_ratio is None else stage.log_ratio) or 0.0,
            single=stage.log_ratio is not None or stage.kl is None,
            gamma=stage.gamma,
            reference=stage.reference,
            shares={s.claim: s for s in certificate.ledger if s.stage == t and s.index is None},
            loss_bets=stage.loss_bets,
            excess_bets=stage.excess_bets,
        )
        for t, stage in enumerate(certificate.stages, 1)
    ]


def compile_bounds(plan: Plan, *, with_mean_network: bool) -> None:
    """Compiles the bounds that `certify` will need, by computing them for made-up counts."""
    if plan.keeps_values:  # Their program depends on how many different values there will be.
        return
    counts = [Counts(len(stage.evaluate or ()) * plan.draws) for stage in plan.stages]
    stage_bounds(_stage_terms(plan, Evidence(tuple(StageEvidence(0.0, each) for each in counts))))
    _mean_network_bound(plan, Counts(1) if with_mean_network else None, None)


def _stage_terms(plan: Plan, evidence: Evidence) -> list[StageTerms]:
    """What each stage's bounds are computed from."""
    return [
        StageTerms(
            counts=measured.counts or Counts(),
            values=measured.values,
            n=len(stage.evaluate or ()),
            divergence=(measured.kl if measured.log_ratio is None else measured.log_ratio) or 0.0,
            single=plan.classifier == "single" or stage.deterministic,
            gamma=stage.gamma,
            reference=stage.reference,
            shares={
                use: _after_choosing_prior(share, plan, evidence)
                for use, share in plan.ledger.of_stage(t).items()
            },
            loss_bets=stage.loss_bets,
            excess_bets=stage.excess_bets,
        )
        for t, (stage, measured) in enumerate(zip(plan.stages, evidence.stages, strict=True), 1)
    ]


def _after_choosing_prior(share: Share, plan: Plan, evidence: Evidence) -> Share:
    """What is left of a share once stage 1 has picked its prior from the grid."""
    if share.stage != 1 or plan.prior_grid is None or evidence.prior_index is None:
        return share
    left = share.times(plan.prior_grid.weight(evidence.prior_index))
    # A separate sampling step does not involve the prior. Where δ′ joins δ, it pays too.
    first = plan.stages[0]
    joined = plan.classifier == "single" or first.loss_bets or first.excess_bets
    return left if joined else dataclasses.replace(left, delta_mc=share.delta_mc)


def _untouched(plan: Plan, measured: Tally) -> _Candidate:
    """The given weights are one network that saw no example, so theirs is a test-set bound."""
    terms = StageTerms(
        counts=measured.counts,
        values=measured.values,
        n=len(plan.untouched or ()),
        single=True,
        shares=plan.ledger.of_stage(0),
        loss_bets=plan.untouched_bets,
    )
    return _Candidate(0, terms, stage_bounds([terms])[0].tightest, measured.test_error, measured)


def _claims(
    plan: Plan, evidence: Evidence, served: _Candidate
) -> tuple[tuple[Claim, ...], tuple[aims.Rule, ...]]:
    """The certified error, the answers to the plan's questions and aims, and the aims' rules."""
    name = f"stage {served.stage}" if served.stage else UNTOUCHED
    asked, last = plan.questions or Questions(), served.terms

    def spent(index: int | None) -> float:
        """The evidence decides whom a claim is about, so it rests on the shares of both."""
        return total_of([share for share in plan.ledger.shares if share.index == index])

    error = Claim(
        metric="error",
        n=last.n,
        estimate=mean_loss(last.counts, last.values),
        upper=served.tightest,
        delta=spent(None),
        classifier=name,
    )

    def pac_bayes(mistakes: int, n: int, share: Share) -> Request:
        """The last stage's bound on a plain loss, for n of its examples."""
        share = _after_choosing_prior(share, plan, evidence)
        counts = Counts(n * plan.draws - mistakes, mistakes)
        part = dataclasses.replace(last, counts=counts, values=None, n=n)
        if last.loss_bets is None and last.excess_bets is None:
            return part.request(Share(share.stage, "posterior_errs", share.delta, share.delta_mc))
        bets = place_bets(n, draws=None if last.single else plan.draws, delta=share.total)
        share = Share(share.stage, "betting_loss", share.delta, share.delta_mc)
        return dataclasses.replace(part, loss_bets=bets).request(share)

    shares = [s for s in plan.ledger.shares if s.index is not None and s.stage == served.stage]
    saw_no_example = not served.stage or plan.stages[-1].deterministic
    others = claims.answer(
        list(zip(asked, shares, strict=False)),
        served.evidence.confusions,
        asked.classes,
        claims.exact_tail if saw_no_example else pac_bayes,
        classifier=name,
        draws=plan.draws,
    )
    rules: tuple[aims.Rule, ...] = ()
    if asked.aims:
        share = plan.ledger.of_each_claim(served.stage)
        met, rules = aims.conclude(asked, served.evidence.trials, share, last.n, name)
        others += met
    others = [msgspec.structs.replace(c, delta=spent(i)) for i, c in enumerate(others, 1)]
    return (error, *others), (*rules, *aims.missed_target(asked, others, last.n))


def _alarms(
    stages: Sequence[StageCertificate], untouched: UntouchedBound | None, evidence: Evidence
) -> Iterator[Alarm]:
    """Checks what may be deployed against the test set: the last stage, the best, and stage 0."""
    n = evidence.n_test or (evidence.mean_network or Counts()).total
    for t in dict.fromkeys([len(stages), lowest_stage(stages), 0]):
        stage = stages[t - 1] if t else untouched
        if stage and stage.test_error is not None:
            error, bound = stage.test_error, stage.tightest
            if contradicts(error, n, bound):
                yield Alarm(kind="test_error", stage=t, bound=bound, error=error, n=n)


def _stage_certificate(
    plan: Plan, stage: Stage, measured: StageEvidence, result: StageBounds
) -> StageCertificate:
    counts = measured.counts
    empirical_excess = None
    if counts is not None and counts.total and stage.reference != "none":
        empirical_excess = counts.posterior_error - stage.gamma * counts.reference_error
        empirical_excess = measured.values.mean_excess if measured.values else empirical_excess
    return StageCertificate(
        n_train=len(stage.train),
        n_eval=len(stage.evaluate or ()),
        draws=plan.draws,
        kl=measured.kl,
        gamma=stage.gamma,
        reference=stage.reference,
        train=stage.train,
        evaluate=stage.evaluate,
        counts=counts,
        empirical_excess=empirical_excess,
        test_error=measured.test_error,
        log_ratio=measured.log_ratio,
        loss_bets=stage.loss_bets,
        excess_bets=stage.excess_bets,
        values=measured.values,
        **result._asdict(),
    )


def _mean_network_bound(
    plan: Plan, counts: Counts | None, values: LossValues | None
) -> MeanNetworkBound | None:
    if counts is None:
        return None
    # A separate statement, so it has the whole budget.
    budget = Share(0, "holdout", plan.ledger.delta, plan.ledger.delta_mc)
    request = claims.exact_tail(counts.errors, counts.total, budget)
    if values is not None:
        request = held_out_values(values.loss, counts.total, budget.total)
    (bound,) = arithmetic.evaluate({0: request}).values()
    return MeanNetworkBound(counts.total, mean_loss(counts, values), bound, plan.confidence)


def _check_fit(plan: Plan, evidence: Evidence) -> None:
    check_instance("plan", plan, Plan)
    check_instance("evidence", evidence, Evidence)
    if len(evidence.stages) != len(plan.stages):
        raise RpbError(
            f"the plan has {len(plan.stages)} stages, but the evidence {len(evidence.stages)}"
        )
    if (plan.prior_grid is None) != (evidence.prior_index is None):
        raise RpbError("the evidence needs a prior index from 1 on exactly if the plan has a grid")
    for t, (stage, measured) in enumerate(zip(plan.stages, evidence.stages, strict=True), 1):
        if stage.deterministic != (measured.kl is None):
            raise RpbError(
                f"stage {t} must have a KL unless it is deterministic, and none if it is"
            )
        if measured.kl is not None:
            # A stage without a bound need not draw a network.
            is_drawn = stage.evaluate is not None or measured.log_ratio is not None
            single = plan.classifier == "single" and is_drawn
            check_divergence(t, measured.kl, measured.log_ratio, single=single)
        expected = len(stage.evaluate or ()) * plan.draws
        has_reference = stage.reference != "none"
        check_counts(t, measured.counts or Counts(), expected, has_reference=has_reference)
        are_kept, has_excess = plan.keeps_values and expected > 0, has_reference and stage.gamma > 0
        check_values(t, measured.values, expected, are_kept=are_kept, has_excess=has_excess)
    if (plan.untouched is None) != (evidence.untouched is None):
        raise RpbError("the evidence needs the untouched model's counts exactly if it has a share")
    if plan.untouched is not None and evidence.untouched is not None:
        check_counts(0, evidence.untouched.counts, len(plan.untouched), has_reference=False)
        check_values(0, evidence.untouched.values, len(plan.untouched), are_kept=plan.keeps_values)


def _sampling_alone(terms: StageTerms) -> StageTerms:
    if not terms.shares or (not terms.single and set(terms.shares) & set(EVENTS)):
        return dataclasses.replace(terms, n=_ENDLESS)
    return StageTerms(known=StageBounds(*[mean_loss(terms.counts, terms.values)] * 2))
