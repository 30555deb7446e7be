"""`stage_bounds` with each inequality, with shares and for one network; and the mark on counts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rpb_jax
from rpb_jax import bounds, certificates

COUNTS = np.array([[7000, 1000, 0, 0], [5300, 200, 250, 250], [3640, 60, 80, 220]])
GIVEN = {
    "kl": [12.0, 3.0, 1.0],
    "n": [8000, 6000, 4000],
    "gamma": [0.5, 0.5, 0.3],
    "delta": 0.025,
    "delta_mc": 0.01,
}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("inequality", ["split_kl", "bernstein", "betting"])
def test_it_gives_the_bounds_of_a_certificate(inequality, single):
    shares = [1, 2, 5]
    draws = 1 if single else 10
    divergences = [12.0, -0.4, 1.0] if single else GIVEN["kl"]
    plan = certificates.recursive(
        8000,
        split=(2000, 2000, 4000),
        gamma=GIVEN["gamma"],
        shares=shares,
        inequality=inequality,
        classifier="single" if single else "randomized",
        draws=draws,
    )
    stages = [
        certificates.StageEvidence(kl, certificates.Counts(*counts))
        for kl, counts in zip(GIVEN["kl"], draws * COUNTS, strict=True)
    ]
    if single:
        pairs = zip(stages, divergences, strict=True)
        stages = [dataclasses.replace(stage, log_ratio=ratio) for stage, ratio in pairs]
    expected = rpb_jax.certify(plan, certificates.Evidence(tuple(stages))).stages
    settings = {"kl": divergences, "shares": shares, "inequality": inequality, "single": single}
    found = bounds.stage_bounds(draws * COUNTS, **GIVEN | settings)
    # A plan's bets are rounded to six digits.
    tolerance = 1e-6 if inequality == "betting" else 1e-11
    np.testing.assert_allclose(found.bound, [s.bound for s in expected], 0, tolerance)
    np.testing.assert_allclose(found.tightest, [s.tightest for s in expected], 0, tolerance)
    excess = [stage.excess_bound for stage in expected[1:]]
    np.testing.assert_allclose(found.excess_bound[1:], excess, 0, tolerance)


def test_a_function_gets_each_stages_share_and_never_chooses_gamma():
    def hoeffding(counts, *, gamma, kl, n, delta, delta_mc):
        mean = counts @ jnp.array([0, 1, -gamma, 1 - gamma]) / counts.sum()
        return mean + jnp.sqrt((kl - jnp.log(delta * delta_mc)) / n)

    found = bounds.stage_bounds(COUNTS, **GIVEN, shares=[1, 1, 2], inequality=hoeffding)
    bound = 0
    for t, (gamma, part) in enumerate([(0, 0.25), (0.5, 0.25), (0.3, 0.5)]):
        stage = {"kl": GIVEN["kl"][t], "n": GIVEN["n"][t], "gamma": gamma}
        excess = hoeffding(COUNTS[t], **stage, delta=0.025 * part, delta_mc=0.01 * part)
        bound = excess + gamma * bound
        assert found.bound[t] == pytest.approx(bound) == found.tightest[t]
    with pytest.raises(ValueError, match="one number"):
        bounds.stage_bounds(COUNTS, **GIVEN, inequality=lambda counts, **_: counts)
    with pytest.raises(ValueError, match="split_kl, bernstein, betting"):
        bounds.stage_bounds(COUNTS, **GIVEN, inequality="kl")


def test_split_kl_as_a_function_has_the_papers_bound_at_a_fixed_gamma():
    named = bounds.stage_bounds(COUNTS, **GIVEN)
    fixed = bounds.stage_bounds(COUNTS, **GIVEN, inequality=bounds.split_kl_excess_bound)
    np.testing.assert_allclose(fixed.bound, named.bound, 1e-10)
    np.testing.assert_allclose(fixed.tightest, fixed.bound, 1e-10)
    assert named.tightest[-1] < named.bound[-1] - 0.01


def test_a_stage_without_a_share_is_not_read_and_leaves_all_to_the_others():
    counts = np.array([[0, 0, 0, 0], [-1, 0, 0, 0], COUNTS[2]])
    found = bounds.stage_bounds(counts, **GIVEN | {"kl": [np.nan, 0, 1]}, shares=[0, 0, 3])
    plain = bounds.sampled_pac_bayes_kl_bound(
        0.07, kl=1, n=4000, m=4000, delta=0.025 / 3, delta_mc=0.01 / 3
    )
    np.testing.assert_allclose(found.tightest, [1, 1, plain], 1e-10)


@pytest.mark.parametrize(
    "changed",
    [
        {"shares": [1, -1, 1]},
        {"shares": [0, 0, 0]},
        {"shares": [np.inf, 1, 1]},
        {"shares": [1, 1, 1], "delta": 1.5},
        {"shares": [1, 1, 1], "draws": 2},
        {"shares": [1, 1, 1], "single": True, "n": [4000, 3000, 2000]},
    ],
)
def test_nonsense_gives_no_bound(changed):
    assert np.isnan(bounds.stage_bounds(COUNTS, **GIVEN | changed).tightest).all()


def test_a_column_of_kls_is_not_crossed_with_the_stages():
    with pytest.raises(ValueError, match="kl needs shape"):
        bounds.stage_bounds(COUNTS, **GIVEN | {"kl": np.ones((3, 1))})


def test_the_mark_survives_sums_that_overflow():
    mark = np.asarray(bounds.excess_counts([0.5], False)).astype(np.int32)
    batches = np.arange(1, 2**20 + 1, dtype=np.int32)[:, None]
    assert ((batches * mark).min(-1) < -1.7e9 / np.sqrt(batches[:, 0])).all()
    # These totals are multiples of n, so nothing but the mark shows that rows were lost.
    totals = batches[[0, 1, 3, 255, 65535]] * mark + np.int32([900_000, 50_000, 25_000, 25_000])
    stage = {"kl": 0, "n": 1000, "gamma": 0.5, "delta": 0.1, "delta_mc": 0.1}
    assert np.isnan(bounds.recursive_bound(totals[:, None], **stage)).all()
