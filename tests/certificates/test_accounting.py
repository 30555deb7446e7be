import dataclasses
import json
import math
import re

import jax
import mpmath
import pytest
from scipy import stats

from rpb_jax import RpbError, bounds, certificates, certify
from rpb_jax.certificates import Counts, Evidence, StageEvidence
from tests.certificates.formulas import raised, three_events, upper
from tests.helpers import ROOT

AUTHORS = json.loads((ROOT / "tests/bounds/authors_bounds.json").read_bytes())["runs"]
FIRST = StageEvidence(300.0, Counts(1600, 400))
SECOND = StageEvidence(9.0, Counts(790, 20, 110, 80))
UNSCORED = StageEvidence(300.0, None)


def close(value):
    return pytest.approx(value, abs=1e-10)


def certify_stages(plan, *stages, **more):
    return certify(plan, Evidence(stages, **more))


@pytest.mark.parametrize(("gamma", "delta", "delta_mc"), [(0.5, 0.025, 0.01), (0.8, 0.1, 0.002)])
def test_the_recursion_is_theorem_5(gamma, delta, delta_mc):
    plan = certificates.recursive(2000, stages=2, gamma=gamma, delta=delta, delta_mc=delta_mc)
    first = raised(400, kl=300, n=2000, m=2000, d=delta / 2, d_mc=delta_mc / 2)
    u = three_events(SECOND.counts, kl=9, n=1000, d=delta / 6, d_mc=delta_mc / 6)
    excess = -gamma + gamma * u[0] + (1 - gamma) * u[1] + gamma * u[2]
    certificate = certify_stages(plan, FIRST, SECOND)
    assert [stage.bound for stage in certificate.stages] == close([first, excess + gamma * first])
    assert certificate.stages[1].excess_bound == close(excess)
    assert certificate.tightest == close(min(u[1], u[0] + u[2] - 1 + first))
    assert certificate.confidence == close(1 - delta - delta_mc)
    assert not jax.config.jax_enable_x64


def test_tightest_carries_the_earlier_bound_where_that_is_better():
    plan = certificates.recursive(200_000, split=(199_000, 1000))
    same = StageEvidence(0.0, Counts(600, 0, 0, 400))
    certificate = certify_stages(plan, StageEvidence(1.0, Counts(120_000, 80_000)), same)
    sizes = {"kl": 0, "n": 1000, "m": 1000, "d": 0.025 / 6, "d_mc": 0.01 / 6}
    assert certificate.tightest == close(certificate.stages[0].bound + raised(0, **sizes))
    assert certificate.tightest < raised(400, **sizes)


def test_more_draws_shrink_only_the_sampling_term():
    plan = certificates.uninformed(2000, draws=5)
    certificate = certify_stages(plan, StageEvidence(30.0, Counts(8000, 2000)))
    assert certificate.bound == close(raised(2000, kl=30, n=2000, m=10000, d=0.025, d_mc=0.01))


def test_informed_spends_everything_on_the_second_half():
    certificate = certify_stages(
        certificates.informed(2000), UNSCORED, StageEvidence(9.0, Counts(900, 100))
    )
    assert certificate.stages[0].bound == 1
    assert certificate.stages[0].counts is None
    assert certificate.bound == close(raised(100, kl=9, n=1000, m=1000, d=0.025, d_mc=0.01))


def test_informed_excess_adds_a_test_set_bound_over_examples_not_draws():
    counts = SECOND.counts + SECOND.counts
    certificate = certify_stages(
        certificates.informed_excess(2000, draws=2), UNSCORED, StageEvidence(9.0, counts)
    )
    u = three_events(counts, kl=9, n=1000, d=0.025 / 4, d_mc=0.005)
    assert certificate.bound == close(u[0] + u[2] - 1 + upper(0.19, math.log(2 / 0.025) / 1000))
    assert certificate.tightest == close(certificate.bound)


def test_holdout_is_clopper_pearson_with_both_budgets():
    certificate = certify_stages(certificates.holdout(1000), StageEvidence(None, Counts(280, 20)))
    assert certificate.bound == pytest.approx(stats.beta.ppf(0.965, 21, 280), abs=1e-8)
    assert "the trained network" in certificate.statement()


def test_a_paid_test_set_bound_replaces_a_worse_previous_bound():
    plan = certificates.recursive(2000, stages=2, reference_share=0.25)
    stage = certify_stages(plan, FIRST, SECOND).stages[1]
    assert stage.reference_bound == close(upper(0.19, math.log(8 / 0.025) / 1000))
    assert stage.bound == close(stage.excess_bound + stage.reference_bound / 2)


def test_a_stage_without_a_share_is_carried_as_one():
    plan = certificates.recursive(2000, stages=2, shares=(0, 1))
    stage = certify_stages(plan, UNSCORED, SECOND).stages[1]
    assert stage.bound == close(stage.excess_bound + 0.5)


def test_bernstein_holds_at_the_plans_gamma_alone():
    plan = certificates.recursive(2000, stages=2, inequality="bernstein")
    certificate = certify_stages(plan, FIRST, SECOND)
    with jax.enable_x64(True):
        excess = bounds.bernstein_excess_bound(
            [790, 20, 110, 80], gamma=0.5, kl=9.0, n=1000, delta=0.0125, delta_mc=0.005
        )
    assert certificate.bound == close(float(excess) + certificate.stages[0].bound / 2)
    assert certificate.tightest == certificate.bound


def test_choosing_the_prior_from_a_grid_is_paid_for():
    plan = certificates.uninformed(2000, prior_grid=certificates.PriorGrid())
    d = 0.025 * 6 / (math.pi * 300) ** 2
    assert certify_stages(plan, FIRST, prior_index=300).bound == close(
        raised(400, kl=300, n=2000, m=2000, d=d, d_mc=0.01)
    )
    with pytest.raises(RpbError, match="prior index"):
        certify_stages(plan, FIRST)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kl": math.nan}, "KL of stage 1"),
        ({"kl": -1e-9}, "KL of stage 1"),
        ({"kl": math.inf}, "KL of stage 1"),
        ({"kl": None}, "must have a KL"),
        ({"counts": None}, "sum to 0"),
        ({"counts": Counts(1601, 400)}, "sum to 2001"),
        ({"counts": Counts(1600, 0, 400)}, "reference"),
    ],
)
def test_evidence_that_does_not_fit_gives_no_certificate(change, cause):
    with pytest.raises(RpbError, match=cause):
        certify_stages(certificates.uninformed(2000), dataclasses.replace(FIRST, **change))


def test_printed_bounds_are_rounded_up():
    certificate = certify_stages(certificates.recursive(2000, stages=2), FIRST, SECOND)

    def printed(value):
        stage = dataclasses.replace(certificate.stages[1], excess_bound=value)
        page = dataclasses.replace(certificate, stages=(stage,))._repr_html_()
        return dict(zip(*(re.findall(f"<{t}>(.*?)<", page) for t in ("th", "td")), strict=True))[
            "E_t"
        ]

    assert [printed(value) for value in (0.12341, 0.25, -0.01239)] == [
        "0.1235",
        "0.2500",
        "-0.0123",
    ]


@pytest.mark.parametrize("run", AUTHORS)
def test_certify_gives_the_values_of_the_authors_code(run):
    sizes = [n - later for n, later in zip(run["n"], [*run["n"][1:], 0], strict=True)]
    settings = {name: run[name] for name in ("gamma", "delta", "delta_mc")}
    draws = sum(run["counts"][0]) // run["n"][0]
    plan = certificates.recursive(run["n"][0], split=sizes, draws=draws, **settings)
    stages = map(StageEvidence, run["kl"], (Counts(*counts) for counts in run["counts"]))
    found = [stage.bound for stage in certify_stages(plan, *stages).stages]
    assert found == pytest.approx(run["expected"], abs=1e-8)


@pytest.mark.parametrize("n", [30, 10**7])
def test_the_quickly_compiled_programs_round_outwards_too(n):
    hits = [0, 1, n // 7, round(0.41421 * n), n - 1]
    # The reference's test-set bound gets half of δ.
    excess = certificates.informed_excess(2 * n, delta=1 / 16)
    holdout = certificates.holdout(2 * n, split="uniform", delta=1 / 64, delta_mc=1 / 64)
    with mpmath.workdps(40):
        for k in hits:
            last = certify_stages(excess, UNSCORED, StageEvidence(0.0, Counts(n - k, 0, k))).stages[
                1
            ]
            q = last.reference_bound
            p = mpmath.mpf(k) / n
            q = mpmath.mpf(q)
            kl = (p * mpmath.log(p / q) if k else 0) + (1 - p) * mpmath.log((1 - p) / (1 - q))
            assert 1 <= n * kl / mpmath.log(32) < 1 + 1e-5
    tails = {
        k: certify_stages(holdout, StageEvidence(None, Counts(n - k, k))).bound for k in hits[:4]
    }
    assert all(0.9999 < 32 * stats.binom.cdf(k, n, p) <= 1 for k, p in tails.items())


@pytest.mark.parametrize("inequality", ["split_kl", "betting"])
def test_a_stage_without_a_reference_has_the_same_bounds_with_and_without_a_recursion(inequality):
    alone = certificates.uninformed(2000, inequality=inequality, delta=1 / 64, delta_mc=1 / 64)
    two = certificates.recursive(
        2000, stages=2, inequality=inequality, delta=1 / 32, delta_mc=1 / 32
    )
    one = certify_stages(alone, FIRST).stages[0]
    other = certify_stages(two, FIRST, SECOND).stages[0]
    assert (one.bound, one.tightest) == (other.bound, other.tightest)
