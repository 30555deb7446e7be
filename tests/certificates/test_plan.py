import dataclasses
from fractions import Fraction

import pytest

from rpb_jax import RpbError, certificates
from rpb_jax.certificates import Ledger, Plan, Share, Span, Stage, chunk_sizes


def test_geometric_splits_are_the_papers():
    assert chunk_sizes(60000, "geometric", 2) == (30000, 30000)
    assert chunk_sizes(60000, "geometric", 6) == (1875, 1875, 3750, 7500, 15000, 30000)


@pytest.mark.parametrize("split", ["geometric", "uniform"])
def test_every_example_is_in_one_chunk_and_no_chunk_is_empty(split):
    for n in (*range(1, 70), 1001, 59999):
        for stages in range(1, min(n, 70) + 1):
            sizes = chunk_sizes(n, split, stages)
            assert (len(sizes), sum(sizes)) == (stages, n)
            assert min(sizes) >= 1
            assert split == "geometric" or max(sizes) - min(sizes) <= 1


def test_listed_splits():
    assert chunk_sizes(10, (1, 2, 7)) == (1, 2, 7)
    assert chunk_sizes(3, (0.98, 0.01, 0.01)) == (1, 1, 1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"stages": 101}, "more stages"),
        ({"stages": 0}, "at least 1"),
        ({"split": (50, 40)}, "sums to 90"),
        ({"split": (0, 100)}, "positive"),
        ({"split": (50, 50), "stages": 3}, "2 chunks"),
        ({"split": "sorted"}, "geometric, uniform"),
        ({"gamma": 1.5}, "gamma"),
        ({"gamma": float("nan")}, "gamma"),
        ({"gamma": (0.5, 0.5)}, "2 values for 6 stages"),
        ({"delta": 0.6, "delta_mc": 0.4}, "below 1"),
        ({"delta": 0.0}, "strictly between"),
        ({"delta_mc": float("nan")}, "strictly between"),
        ({"draws": 0}, "draws"),
        ({"stages": 2, "shares": (1, 0)}, "last must be positive"),
        ({"n_reserved": 100}, "none is left"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(RpbError, match=cause):
        certificates.recursive(100, **settings)


def all_plans():
    for stages in range(1, 14):
        for gamma in (0, 0.5, 1):
            yield certificates.recursive(1000, stages=stages, gamma=gamma, delta=0.1, delta_mc=0.03)
    yield certificates.recursive(1000, stages=3, shares=(0, 1, 7), reference_share=0.3)
    yield certificates.recursive(1000, inequality="bernstein")
    for method in ("uninformed", "informed", "informed_excess", "holdout"):
        yield getattr(certificates, method)(1000)


def test_shares_use_the_budget_and_never_exceed_it():
    for plan in all_plans():
        for name in ("delta", "delta_mc"):
            spent = sum(Fraction(getattr(share, name)) for share in plan.ledger.shares)
            budget = Fraction(getattr(plan.ledger, name))
            assert budget * (1 - Fraction(1, 10**14)) < spent <= budget


def test_a_ledger_that_overspends_is_refused():
    with pytest.raises(RpbError, match="more than delta ="):
        Ledger(0.1, 0.01, (Share(1, "posterior_errs", 0.06), Share(2, "posterior_errs", 0.05)))
    with pytest.raises(RpbError, match="more than delta_mc"):
        Ledger(0.1, 0.01, (Share(1, "posterior_errs", 0.1, 0.011),))
    with pytest.raises(RpbError, match="twice"):
        Ledger(0.1, 0.01, (Share(1, "posterior_errs", 0.01),) * 2)
    with pytest.raises(RpbError, match="between 0 and 1"):
        Share(1, "posterior_errs", -0.5)


def with_last_evaluated_from(plan, start):
    last = dataclasses.replace(plan.stages[-1], evaluate=Span(start, plan.n))
    return dataclasses.replace(plan, stages=(*plan.stages[:-1], last))


@pytest.mark.parametrize("method", ["recursive", "informed", "informed_excess", "holdout"])
def test_one_seen_example_in_the_evaluation_is_refused(method):
    plan = getattr(certificates, method)(100, split=(60, 40))
    assert plan.stages[-1].evaluate == Span(60, 100)
    with pytest.raises(RpbError, match="has seen the first 60"):
        with_last_evaluated_from(plan, 59)


def test_a_reference_that_saw_evaluation_data_is_refused():
    with pytest.raises(RpbError, match="has seen the first 51"):
        dataclasses.replace(certificates.informed_excess(100), reference_train=Span(0, 51))


def test_reserved_examples_train_but_are_never_evaluated():
    plan = certificates.recursive(64, stages=4, n_reserved=10)
    assert plan.stages[0].train == Span(0, 8)
    assert [stage.evaluate.start for stage in plan.stages] == [10, 10, 16, 32]
    with pytest.raises(RpbError, match="has seen the first 11"):
        dataclasses.replace(plan, n_reserved=11)


@pytest.mark.parametrize(
    ("stage", "claim", "cause"),
    [
        (Stage(Span(0, 5), Span(5, 10)), "holdout", "cannot use a share"),
        (Stage(Span(0, 5), Span(5, 10)), "posterior_only", "cannot use a share"),
        (Stage(Span(0, 5), Span(5, 11)), "posterior_errs", "needs 11 examples"),
        (Stage(Span(0, 5), Span(5, 10), "previous"), "posterior_errs", "no previous"),
        (Stage(Span(0, 5), Span(5, 10), "deterministic"), "posterior_errs", "reference_train"),
    ],
)
def test_inconsistent_plans_are_refused(stage, claim, cause):
    with pytest.raises(RpbError, match=cause):
        Plan("own", 10, (stage,), Ledger.divide(0.1, 0.1, [(1, claim, 1)]))
