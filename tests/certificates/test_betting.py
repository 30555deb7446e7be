"""Betting and the single network, in runs and streams."""

import dataclasses
import math

import pytest

from rpb_jax import RpbError, certificates, certify
from rpb_jax.certificates import (
    BatchEvidence,
    Bets,
    Counts,
    Evidence,
    StageEvidence,
    StreamBudget,
    StreamCertificate,
    certify_update,
)
from tests.certificates.formulas import betting, upper

FIRST = Counts(1600, 400)
SECOND = Counts(790, 20, 110, 80)
UNSCORED = StageEvidence(300.0, None)


def close(value):
    return pytest.approx(value, abs=1e-9)


def times(k, counts):
    return Counts(*(k * count for count in dataclasses.astuple(counts)))


@pytest.mark.parametrize("gamma", [0, 0.5, 1])
def test_a_stage_bets_on_its_loss_its_excess_or_both(gamma):
    plan = certificates.recursive(2000, stages=2, gamma=gamma, inequality="betting", draws=10)
    counts = times(10, FIRST), times(10, SECOND)
    evidence = Evidence((StageEvidence(30.0, counts[0]), StageEvidence(2.0, counts[1])))
    one, two = certify(plan, evidence).stages
    assert one.bound == close(betting(counts[0], one.loss_bets, kl=30, d=0.0175, draws=10))
    given = {"kl": 2, "d": 0.0175 / (2 if gamma == 0.5 else 1), "draws": 10}
    plain = 1 if gamma == 1 else betting(counts[1], two.loss_bets, **given)
    excess = betting(counts[1], two.excess_bets, gamma=gamma, **given) if gamma else plain
    assert two.bound == close(excess + gamma * one.bound)
    assert two.tightest == close(min(plain, two.bound))


@pytest.mark.parametrize("log_ratio", [-1.5, 4.0])
def test_a_single_network_pays_its_log_ratio_and_no_sampling(log_ratio):
    evidence = Evidence((StageEvidence(99.0, FIRST, log_ratio=log_ratio),))
    by_kl, by_bets = (
        certify(certificates.uninformed(2000, classifier="single", inequality=i, draws=9), evidence)
        for i in ("split_kl", "betting")
    )
    radius = (max(log_ratio, 0) + math.log(2 * math.sqrt(2000) / 0.035)) / 2000
    assert by_kl.tightest == close(upper(0.2, radius))
    (stage,) = by_bets.stages
    assert stage.tightest == close(betting(FIRST, stage.loss_bets, kl=log_ratio, d=0.035))
    assert (stage.draws, stage.kl) == (1, 99) and "the fixed network of stage 1" in str(by_bets)


@pytest.mark.parametrize("inequality", ["split_kl", "bernstein", "betting"])
def test_every_excess_of_a_single_network_rises_with_its_log_ratio(inequality):
    plan = certificates.informed_excess(2000, classifier="single", inequality=inequality)
    low, high = (
        certify(plan, Evidence((UNSCORED, StageEvidence(5.0, SECOND, log_ratio=r)))).stages[1]
        for r in (0.0, 20.0)
    )
    assert -0.09 < low.excess_bound < high.excess_bound - 0.01 < 0.1
    assert low.reference_bound == close(upper(0.19, math.log(2 / 0.025) / 1000))


@pytest.mark.parametrize(
    ("classifier", "log_ratio"), [("single", None), ("single", math.nan), ("randomized", 1.0)]
)
def test_a_log_ratio_is_due_exactly_for_a_single_network(classifier, log_ratio):
    plan = certificates.uninformed(2000, classifier=classifier)
    with pytest.raises(RpbError, match="log-ratio"):
        certify(plan, Evidence((StageEvidence(1.0, FIRST, log_ratio=log_ratio),)))


def test_a_joined_share_pays_for_the_prior_grid_in_full():
    plan = certificates.uninformed(2000, inequality="betting", prior_grid=certificates.PriorGrid())
    (stage,) = certify(plan, Evidence((StageEvidence(3.0, FIRST),), prior_index=30)).stages
    d = 0.035 * 6 / (math.pi * 30) ** 2
    assert stage.bound == close(betting(FIRST, stage.loss_bets, kl=3, d=d, draws=1))


@pytest.mark.parametrize(("n", "errors"), [(150, 30), (1500, 30), (18_000, 96)])
@pytest.mark.parametrize("off", [1 / 1.5, 1, 1.5])
def test_a_fair_guess_loses_a_third_of_a_nat_at_most(n, errors, off):
    plan = certificates.informed(
        2 * n, inequality="betting", classifier="single", error_guess=off * errors / n
    )
    last = StageEvidence(0.0, Counts(n - errors, errors), log_ratio=0.0)
    found = certify(plan, Evidence((UNSCORED, last))).tightest
    best, allowed = (upper(errors / n, (math.log(1 / 0.035) + lost) / n) for lost in (0, 1 / 3))
    assert best < found < allowed


def test_a_guess_needs_examples_that_no_bound_uses():
    with pytest.raises(RpbError, match="error_guess must come from"):
        certificates.recursive(100, inequality="betting", error_guess=0.1)
    plan = certificates.recursive(100, inequality="betting", error_guess=0.1, n_reserved=30)
    assert min(stage.evaluate.start for stage in plan.stages) == 30


@pytest.mark.parametrize("n", [1, 7, 10**7])
@pytest.mark.parametrize("draws", [1, 3])
def test_every_placed_bet_can_bear_an_error(n, draws):
    plan = certificates.informed(2 * n, inequality="betting", draws=draws, error_guess=0)
    bets = plan.stages[1].loss_bets
    assert -math.log1p(-max(bets.sizes)) < draws and 0.9999 < sum(bets.weights) <= 1


def test_bets_that_would_overspend_are_refused():
    with pytest.raises(RpbError, match="at most 1"):
        Bets((0.1, 0.2), (0.6, 0.6))
    plan = certificates.uninformed(10, inequality="betting")
    with pytest.raises(RpbError, match="and bets"):
        dataclasses.replace(plan, stages=[dataclasses.replace(plan.stages[0], loss_bets=None)])


@pytest.mark.parametrize(("classifier", "k"), [("randomized", 10), ("single", 1)])
def test_a_stream_keeps_the_bets_that_it_placed_first(classifier, k):
    budget = StreamBudget(horizon=4, inequality="betting", classifier=classifier, draws=10)
    log_ratio = 40.0 if classifier == "single" else None

    def start(counts):
        batch = BatchEvidence(n=2000, kl=50.0, log_ratio=log_ratio, counts={1: times(k, counts)})
        return certify_update(StreamCertificate.empty(budget), batch)

    before = start(FIRST)
    later = Counts(410, 90)
    assert before.stages[0].loss_bets == start(Counts(2000)).stages[0].loss_bets
    after = certify_update(before, BatchEvidence(n=500, kl=None, counts={1: times(k, later)}))
    (old,) = before.stages
    (new,) = after.stages
    given = {"kl": log_ratio or 50, "d": 0.035 / 40, "draws": None if log_ratio else k}
    assert new.bound == close(betting(times(k, FIRST + later), old.loss_bets, **given))
    assert new.held_out_bound == close(betting(later, old.held_out_bets, kl=0, d=0.035 * 0.9 / 4))


def test_a_single_network_in_a_kl_stream_has_the_whole_budget_for_its_data():
    batch = BatchEvidence(n=2000, kl=50.0, log_ratio=-3.0, counts={1: FIRST})
    certificate = certify_update(StreamCertificate.empty(StreamBudget(classifier="single")), batch)
    assert certificate.bound == close(upper(0.2, math.log(2 * 2000**0.5 * 4 / 0.035) / 2000))
