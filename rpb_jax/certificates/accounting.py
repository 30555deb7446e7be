"""From a plan and its evidence to a certificate."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from rpb_jax.base.arguments import check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import aims, answering, arithmetic
from rpb_jax.certificates.alarms import Alarm, is_bound_contradicted
from rpb_jax.certificates.arithmetic import BoundRequest
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.base_certificate import find_best_stage
from rpb_jax.certificates.bets import place_bets, request_test_set_betting_bound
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
    choose_divergence,
    compute_measured_loss,
)
from rpb_jax.certificates.ledger import Share, add_shares, select_claim_shares
from rpb_jax.certificates.plan import Plan, Stage
from rpb_jax.certificates.recursion import BoundsOfStage, StageTerms, bound_each_stage
from rpb_jax.certificates.wording import UNTOUCHED

_RUN_ASSUMPTIONS = (
    "The examples are independent draws from one distribution, and so are future ones.",
    "The settings and the seed were fixed before any result on these examples was seen.",
)


class _Certifiable(NamedTuple):
    """A classifier that the certificate may be about: the last stage's, or the untouched model.

    Attributes:
      stage: The number of its stage; 0 for the untouched model.
      terms: What its bound is computed from.
      tightest: That bound.
      test_error: Its error on the test set.
      measured: Holds its confusion tables, training error, baseline and trials.
    """

    stage: int
    terms: StageTerms
    tightest: float
    test_error: float | None
    measured: Evidence | Tally


def certify(plan: Plan, evidence: Evidence) -> Certificate:
    """Computes all bounds, claims and alarms. A pure function: nothing from training enters it.

    For a plan from `recursive`, the bounds are those of the paper's Theorem 5 and equation (3),
    with a further step for the sampling of classifiers. They are computed in float64 and rounded
    outwards. Evidence that the plan's examples and draws cannot have given is refused.

    Args:
      plan: What was fixed before the data were seen, from `recursive` or another method.
      evidence: The counts and divergences that `measure` found under that plan.
    """
    _check_evidence_fits_plan(plan, evidence)
    terms = _gather_stage_terms(plan, evidence)
    bounds = bound_each_stage(terms)
    stages = tuple(
        _certify_stage(plan, stage, measured, own_bounds)
        for stage, measured, own_bounds in zip(plan.stages, evidence.stages, bounds, strict=True)
    )

    last = stages[-1]
    certified = _Certifiable(len(stages), terms[-1], last.tightest, last.test_error, evidence)
    untouched = None
    if plan.untouched is not None and evidence.untouched is not None:
        given = _bound_untouched_model(plan, evidence.untouched)
        untouched = UntouchedBound(
            evaluate=plan.untouched,
            counts=given.terms.counts,
            values=given.terms.values,
            loss_bets=plan.untouched_bets,
            tightest=given.tightest,
            test_error=given.test_error,
            is_certified=given.tightest < last.tightest,
        )
        if untouched.is_certified:
            certified = given

    asked = plan.questions or Questions()
    tables = certified.measured.confusions
    needs_tables = bool(list(asked))
    has_tables = bool(asked.classes and tables)
    confusion = None
    baseline = None
    if needs_tables or has_tables:
        confusion = answering.check_tables(tables, asked, certified.terms.counts.total)
        baseline = answering.find_majority_baseline(confusion, asked.classes)
    all_claims, rules = _make_claims_and_rules(plan, evidence, certified)
    mean_network = _bound_mean_network(plan, evidence.mean_network, evidence.mean_network_values)

    return Certificate(
        method=plan.method,
        delta=plan.ledger.delta,
        delta_mc=plan.ledger.delta_mc,
        confidence=plan.confidence,
        bound=last.bound,
        tightest=certified.tightest,
        train_error=certified.measured.train_error,
        test_error=certified.test_error,
        loss=evidence.loss,
        n=plan.n,
        n_reserved=plan.n_reserved,
        prior_index=evidence.prior_index,
        stages=stages,
        ledger=plan.ledger.shares,
        mean_network=mean_network,
        assumptions=(*_RUN_ASSUMPTIONS, *evidence.assumptions),
        fingerprints=evidence.fingerprints,
        best_stage=find_best_stage(stages),
        classifier="single" if plan.is_one_network else "randomized",
        claims=all_claims,
        alarms=tuple(_find_test_set_alarms(stages, untouched, evidence)),
        classes=asked.classes,
        confusion=confusion,
        baseline=baseline or certified.measured.baseline,
        unit=evidence.unit,
        best_of=plan.best_of,
        untouched=untouched,
        rules=rules,
    ).with_terms()


def compile_bounds(plan: Plan, *, with_mean_network: bool) -> None:
    """Compiles the bounds that `certify` will need, by computing them for made-up counts."""
    if plan.keeps_values:  # Their program depends on how many different values there will be.
        return
    made_up = tuple(
        StageEvidence(kl=0.0, counts=Counts(neither=stage.n_eval * plan.draws))
        for stage in plan.stages
    )
    bound_each_stage(_gather_stage_terms(plan, Evidence(made_up)))
    if with_mean_network:
        _bound_mean_network(plan, Counts(neither=1), values=None)


def _gather_stage_terms(plan: Plan, evidence: Evidence) -> list[StageTerms]:
    """Collects, from the plan and the evidence, what each stage's bounds are computed from."""
    terms = []
    for t, (stage, measured) in enumerate(zip(plan.stages, evidence.stages, strict=True), 1):
        shares = {
            use: _pay_for_prior_choice(share, plan, evidence)
            for use, share in plan.ledger.of_stage(t).items()
        }
        own = StageTerms(
            counts=measured.counts or Counts(),
            values=measured.values,
            n=stage.n_eval,
            divergence=choose_divergence(measured.kl, measured.log_ratio),
            is_one_network=plan.classifier == "single" or stage.deterministic,
            gamma=stage.gamma,
            reference=stage.reference,
            shares=shares,
            loss_bets=stage.loss_bets,
            excess_bets=stage.excess_bets,
        )
        terms.append(own)
    return terms


def _pay_for_prior_choice(share: Share, plan: Plan, evidence: Evidence) -> Share:
    """Returns what is left of a share of stage 1 once it has picked its prior from the plan's grid.

    The shares of other stages, and of a plan without a grid, stay as they are. A share is the part
    of δ and δ′ with which one inequality may fail.
    """
    if share.stage != 1 or plan.prior_grid is None or evidence.prior_index is None:
        return share
    reduced = share.times(plan.prior_grid.weight(evidence.prior_index))
    first = plan.stages[0]
    has_bets = first.loss_bets is not None or first.excess_bets is not None
    spends_deltas_together = plan.classifier == "single" or has_bets
    if spends_deltas_together:
        return reduced
    # A separate sampling step does not involve the prior, so δ′ pays nothing.
    return dataclasses.replace(reduced, delta_mc=share.delta_mc)


def _certify_stage(
    plan: Plan, stage: Stage, measured: StageEvidence, bounds: BoundsOfStage
) -> StageCertificate:
    """Puts a stage's part of the plan, its evidence and its bounds into one record."""
    return StageCertificate(
        n_train=len(stage.train),
        n_eval=stage.n_eval,
        draws=plan.draws,
        kl=measured.kl,
        gamma=stage.gamma,
        reference=stage.reference,
        train=stage.train,
        evaluate=stage.evaluate,
        counts=measured.counts,
        empirical_excess=_compute_empirical_excess(stage, measured),
        excess_bound=bounds.excess_bound,
        reference_bound=bounds.reference_bound,
        bound=bounds.bound,
        tightest=bounds.tightest,
        test_error=measured.test_error,
        log_ratio=measured.log_ratio,
        loss_bets=stage.loss_bets,
        excess_bets=stage.excess_bets,
        values=measured.values,
    )


def _compute_empirical_excess(stage: Stage, measured: StageEvidence) -> float | None:
    """Returns the measured mean of ℓ − γℓ′; None for a stage without a reference or counts."""
    counts = measured.counts
    if counts is None or not counts.total or stage.reference == "none":
        return None
    if measured.values is not None:
        return measured.values.mean_excess
    return counts.posterior_error - stage.gamma * counts.reference_error


def _bound_untouched_model(plan: Plan, measured: Tally) -> _Certifiable:
    """Computes a test-set bound on the given weights, which are one network that saw no example.

    The untouched model is the user's model before any training. It counts as stage 0.
    """
    assert plan.untouched is not None
    terms = StageTerms(
        counts=measured.counts,
        values=measured.values,
        n=len(plan.untouched),
        is_one_network=True,
        shares=plan.ledger.of_stage(0),
        loss_bets=plan.untouched_bets,
    )
    (bounds,) = bound_each_stage([terms])
    return _Certifiable(
        stage=0,
        terms=terms,
        tightest=bounds.tightest,
        test_error=measured.test_error,
        measured=measured,
    )


def _bound_mean_network(
    plan: Plan, counts: Counts | None, values: LossValues | None
) -> MeanNetworkBound | None:
    """Bounds the network of mean weights from its outcomes on the test set, if there are any."""
    if counts is None:
        return None
    # A separate statement, so it has the whole budget.
    budget = Share(stage=0, claim="holdout", delta=plan.ledger.delta, delta_mc=plan.ledger.delta_mc)
    if values is None:
        request = answering.request_exact_tail(counts.errors, counts.total, budget)
    else:
        request = request_test_set_betting_bound(values.loss, counts.total, budget.total)
    bound = arithmetic.evaluate_one(request)
    return MeanNetworkBound(
        counts.total, compute_measured_loss(counts, values), bound, plan.confidence
    )


def _make_claims_and_rules(
    plan: Plan, evidence: Evidence, certified: _Certifiable
) -> tuple[tuple[Claim, ...], tuple[aims.Rule, ...]]:
    """Makes all claims about the certified classifier, and a rule for each of the plan's aims.

    The overall error comes first, then the answers to the questions, then the claims of the aims.
    An aim is a level, such as a coverage of 90%, for which a threshold is chosen. Its rule records
    that threshold, or that the aim was missed.
    """
    asked = plan.questions or Questions()
    terms = certified.terms
    is_untouched = certified.stage == 0
    name = UNTOUCHED if is_untouched else f"stage {certified.stage}"
    error = Claim(
        metric="error",
        n=terms.n,
        estimate=compute_measured_loss(terms.counts, terms.values),
        upper=certified.tightest,
        delta=_add_shares_of_claim(plan, index=None),
        classifier=name,
    )

    inequality: answering.RateInequality
    saw_no_example = is_untouched or plan.stages[-1].deterministic
    if saw_no_example:
        inequality = answering.request_exact_tail
    else:
        inequality = functools.partial(_request_pac_bayes_on_part, plan, evidence, terms)
    # The shares after those of the questions are for the aims.
    shares = select_claim_shares(plan.ledger.shares, certified.stage)
    others = answering.answer_questions(
        list(zip(asked, shares, strict=False)),
        certified.measured.confusions,
        asked.classes,
        inequality,
        classifier=name,
        draws=plan.draws,
    )

    rules: tuple[aims.Rule, ...] = ()
    if asked.aims:
        share = plan.ledger.of_each_claim(certified.stage)
        of_aims, rules = aims.conclude_aims(asked, certified.measured.trials, share, terms.n, name)
        others += of_aims
    others = [
        msgspec.structs.replace(claim, delta=_add_shares_of_claim(plan, index))
        for index, claim in enumerate(others, 1)
    ]
    rules += aims.report_missed_target(asked, others, terms.n)
    return (error, *others), rules


def _add_shares_of_claim(plan: Plan, index: int | None) -> float:
    """Returns the probability with which the claim of this index fails; None is the overall error.

    The evidence decides whether a claim is about the last stage or the untouched model, so it rests
    on the shares of both.
    """
    return add_shares([share for share in plan.ledger.shares if share.index == index])


def _request_pac_bayes_on_part(
    plan: Plan, evidence: Evidence, last: StageTerms, mistakes: int, n: int, share: Share
) -> BoundRequest:
    """Requests the last stage's bound on a rate of mistakes among n of its examples.

    It pays the same KL or log-ratio as the stage's own bound. It bets if the stage does, on the
    wide grid for this n, and is otherwise PAC-Bayes-kl.
    """
    share = _pay_for_prior_choice(share, plan, evidence)
    counts = Counts(neither=n * plan.draws - mistakes, posterior_only=mistakes)
    part = dataclasses.replace(last, counts=counts, values=None, n=n)
    if last.loss_bets is None and last.excess_bets is None:
        return part.request(Share(share.stage, "posterior_errs", share.delta, share.delta_mc))
    bets = place_bets(n, draws=None if last.is_one_network else plan.draws, delta=share.total)
    part = dataclasses.replace(part, loss_bets=bets)
    return part.request(Share(share.stage, "betting_loss", share.delta, share.delta_mc))


def _find_test_set_alarms(
    stages: Sequence[StageCertificate], untouched: UntouchedBound | None, evidence: Evidence
) -> Iterator[Alarm]:
    """Yields an alarm for each classifier that may be deployed and whose test error is too high.

    Those are the last stage, the one with the lowest bound, and the untouched model.
    """
    n_test = evidence.n_test or 0
    if not n_test and evidence.mean_network is not None:
        n_test = evidence.mean_network.total
    best = find_best_stage(stages)
    deployable: dict[int, StageCertificate | UntouchedBound] = {len(stages): stages[-1]}
    deployable[best] = stages[best - 1]
    if untouched is not None:
        deployable[0] = untouched
    for t, stage in deployable.items():
        error = stage.test_error
        if error is not None and is_bound_contradicted(error, n_test, stage.tightest):
            yield Alarm(kind="test_error", stage=t, bound=stage.tightest, error=error, n=n_test)


def _check_evidence_fits_plan(plan: Plan, evidence: Evidence) -> None:
    """Refuses evidence that measuring under this plan cannot have given.

    The untouched model, which is the user's before any training, is checked as stage 0.
    """
    check_instance("plan", plan, Plan)
    check_instance("evidence", evidence, Evidence)
    if len(evidence.stages) != len(plan.stages):
        raise RpbError(
            f"the plan has {len(plan.stages)} stages, but the evidence {len(evidence.stages)}"
        )
    if (plan.prior_grid is None) != (evidence.prior_index is None):
        raise RpbError("the evidence needs a prior index from 1 on exactly if the plan has a grid")
    for t, (stage, measured) in enumerate(zip(plan.stages, evidence.stages, strict=True), 1):
        _check_stage_evidence(plan, t, stage, measured)
    if (plan.untouched is None) != (evidence.untouched is None):
        raise RpbError("the evidence needs the untouched model's counts exactly if it has a share")
    if plan.untouched is not None and evidence.untouched is not None:
        check_counts(
            t=0, counts=evidence.untouched.counts, expected=len(plan.untouched), has_reference=False
        )
        check_values(
            t=0,
            values=evidence.untouched.values,
            expected=len(plan.untouched),
            are_kept=plan.keeps_values,
        )


def _check_stage_evidence(plan: Plan, t: int, stage: Stage, measured: StageEvidence) -> None:
    """Refuses a divergence, counts or loss values that do not fit stage t of the plan."""
    if stage.deterministic != (measured.kl is None):
        raise RpbError(f"stage {t} must have a KL unless it is deterministic, and none if it is")
    if measured.kl is not None:
        # A stage without a bound need not draw a network.
        has_skipped_draw = stage.evaluate is None and measured.log_ratio is None
        is_drawn = plan.classifier == "single" and not has_skipped_draw
        check_divergence(t, measured.kl, measured.log_ratio, is_drawn=is_drawn)
    expected = stage.n_eval * plan.draws
    has_reference = stage.reference != "none"
    check_counts(t, measured.counts or Counts(), expected, has_reference=has_reference)
    check_values(
        t,
        measured.values,
        expected,
        are_kept=plan.keeps_values and expected > 0,
        has_excess=has_reference and stage.gamma > 0,
    )
