from typing import NamedTuple

import jax
import numpy as np
import pytest
from scipy import stats

import rpb_jax
from rpb_jax import RpbError, bounds, certificates, core
from rpb_jax.posteriors import Gaussian, LowRank, Parameterization
from tests.core.models import KEY, TRAINING, apply, assert_same, prior, problem, stage

X, Y = problem()
ENDS = (200, 400, 800)


@jax.jit
def recursion(key, x, y, ends, gamma):
    return core.recursion(key, apply, prior(), x, y, ends=ends, gamma=gamma, **TRAINING)


def run(key=KEY, x=X, y=Y, ends=ENDS, gamma=0.5):
    return recursion(key, x, y, ends, gamma)


def true_error(posterior):
    x, y = problem(50_000, seed=10**6)
    mean = apply(posterior.mean, x)
    std = np.sqrt(apply(jax.tree.map(np.square, posterior.std), x**2).sum(1))
    return stats.norm.cdf((mean[:, 1] - mean[:, 0]) * (1 - 2 * y) / std).mean()


def test_the_bound_is_theorem_5_on_the_counts_and_never_below_float64():
    result = run()
    assert result.counts.sum(1).tolist() == [800, 600, 400] and not result.counts[0, 2:].any()
    chain = [prior(), *(stage(result.posteriors, t) for t in range(3))]
    kl = np.array([chain[t + 1].kl(chain[t]) for t in range(3)])
    assert np.all(kl <= result.kl) and np.all(result.kl <= kl * 1.0001)

    plan = certificates.recursive(800, split=[200, 200, 400], gamma=0.5)
    stages = [
        certificates.StageEvidence(kl=own, counts=certificates.Counts(*counts))
        for own, counts in zip(kl.tolist(), result.counts.tolist(), strict=True)
    ]
    certificate = rpb_jax.certify(plan, certificates.Evidence(stages=tuple(stages)))
    for name in ("bound", "tightest"):
        exact = np.array([getattr(each, name) for each in certificate.stages])
        assert np.all((exact <= getattr(result, name)) & (getattr(result, name) < exact + 1e-4))
    assert true_error(chain[-1]) < result.tightest[-1] <= result.bound[-1] < 0.4


@pytest.mark.parametrize("excess, gamma", [(False, 0.0), (True, 0.5)])
def test_a_stage_is_train_stage_on_the_shuffled_rows(excess, gamma):
    result = core.recursion(KEY, apply, prior(), X, Y, ends=ENDS, excess=excess, **TRAINING)
    assert sorted(result.order.tolist()) == list(range(800))
    x = X[result.order]
    y = Y[result.order]
    first = stage(result.posteriors, 0)
    settings = TRAINING | {"start": 200, "stop": 400, "gamma": gamma, "delta": 0.025 / 3}
    second, _ = core.train_stage(KEY, apply, first, x, y, **settings)
    assert_same(second, stage(result.posteriors, 1), 1e-3)


def test_the_shuffle_changes_with_the_key_and_with_every_bit_of_the_data():
    nudged = X.copy()
    swapped = X.copy()
    balanced = X.copy()
    relabelled = Y.copy()
    nudged.view(np.uint32)[777, 3] ^= 1
    swapped[[0, 1]] = X[[1, 0]]
    balanced.view(np.int32)[5, :2] += np.array([1, -1], np.int32)
    relabelled[-1] ^= 1
    others = [run(x=x) for x in (nudged, swapped, balanced, X[:, ::-1])]
    others += [run(y=relabelled), run(key=jax.random.key(1))]
    assert all(np.mean(other.order == run().order) < 0.02 for other in others)
    assert np.mean(run().order == jax.random.permutation(KEY, 800)) < 0.02


def test_bounds_hold_on_sorted_samples_under_one_key():
    samples = [problem(seed=seed) for seed in range(20)]
    for x, y in samples:
        order = np.argsort(y)
        result = run(x=x[order], y=y[order])
        assert 0.35 < y[order][result.order[400:]].mean() < 0.65
        for t in range(3):
            assert true_error(stage(result.posteriors, t)) < result.tightest[t]


@pytest.mark.parametrize(
    "changes",
    [
        {"ends": (400, 200, 800)},
        {"ends": (200, 400, 801)},
        {"gamma": 1.5},
        {"gamma": np.nan},
        {"x": np.where(np.arange(800)[:, None] % 9, X, np.nan).astype(np.float32)},
    ],
)
def test_nonsense_never_gives_a_low_bound(changes):
    assert np.isnan(run(**changes).bound[1:]).all()


def test_chunks_and_gammas_that_do_not_fit_are_refused():
    for changes, cause in (
        ({"ends": (400, 200)}, "rise"),
        ({"ends": ()}, "whole"),
        ({"ends": ENDS, "gamma": [0.5, 0.5]}, "one number or 3"),
    ):
        with pytest.raises(RpbError, match=cause):
            core.recursion(KEY, apply, prior(), X, Y, **TRAINING, **changes)


@pytest.mark.slow
def test_seeds_go_under_vmap():
    keys = jax.random.split(KEY, 3)
    together = jax.jit(jax.vmap(lambda key: run(key)))(keys)
    assert together.bound.shape == (3, 3) and len(set(together.bound[:, -1].tolist())) == 3
    np.testing.assert_allclose(together.bound[1], run(keys[1]).bound, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, bool, np.float64])
def test_inputs_of_any_type_also_with_64_bits(dtype):
    with jax.enable_x64(True):
        x = (X > 0).astype(dtype)
        assert run(x=x, y=Y.astype(np.int64)).tightest[-1] < 0.4


def test_a_number_for_each_of_three_stages_is_not_spread_over_the_three_events():
    three = np.array([0.01, 0.02, 0.03])
    with pytest.raises(RpbError, match=r"delta must be one number, not of shape \(3,\)"):
        core.recursion(KEY, apply, prior(), X, Y, ends=ENDS, delta=three, **TRAINING)
    with pytest.raises(RpbError, match=r"kl_weight must be one number, not of shape \(3,\)"):
        core.train_stage(KEY, apply, prior(), X, Y, start=0, stop=9, kl_weight=three, **TRAINING)


class Shifted(NamedTuple):
    """A family that knows nothing of the core, and understates its KL in training."""

    mean: dict

    def sample(self, key):
        return Gaussian.around(self.mean, 0.3).sample(key)

    def kl(self, prior):
        return Gaussian.around(self.mean, 0.3).kl(Gaussian.around(prior.mean, 0.3))

    def parameterization(self, name):
        return Parameterization(lambda prior: prior.mean, lambda m, _: Shifted(m), lambda *_: 0.0)


@pytest.mark.slow
def test_a_users_family_is_certified_by_its_own_kl():
    first = Shifted(prior().mean)

    def own(key):
        return core.recursion(key, apply, first, X, Y, ends=(400, 800), **TRAINING)

    result = own(KEY)
    assert 1 < stage(result.posteriors, 0).kl(first) <= float(result.kl[0])
    assert np.all(result.bound < 1)
    with pytest.raises(RpbError, match="Shifted has no pure_kl"):
        jax.jit(own)(KEY)


@pytest.mark.parametrize("family", [Gaussian, LowRank])
def test_the_pure_kl_and_log_ratio_agree_with_the_densities(family):
    start = Gaussian.around({"w": np.zeros((3, 20), np.float32)}, 0.5)
    first = family.start(KEY, *start)
    free = first.parameterization("relative")

    def moved(by):
        return free.posterior(jax.tree.map(lambda v: v + by, free.start(first)), first)

    def log_ratio(by, key):
        return moved(by).pure_sample_with_log_ratio(key, first)[1]

    exact = moved(0.2).kl(first)
    keys = jax.random.split(KEY, 4000)
    kl, slope = jax.jit(jax.value_and_grad(lambda by: moved(by).pure_kl(first)))(0.2)
    ratios, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_ratio), (None, 0)))(0.2, keys)
    assert exact <= kl <= exact * 1.0001
    assert slope == pytest.approx((moved(0.21).kl(first) - moved(0.19).kl(first)) * 50, rel=1e-3)
    assert ratios.mean() == pytest.approx(exact, rel=0.05)
    assert slopes.mean() == pytest.approx(float(slope), rel=0.05)
    if family is LowRank:
        assert np.isnan(moved(0.2).pure_kl(first.moved_to({"w": start.std["w"]})))


@pytest.mark.parametrize("change", [0, 1e-4, 0.12, 0.13, -0.9, 30])
def test_the_pure_log_ratio_rounds_up(change):
    zero = np.zeros(3000, np.float32)
    first = Gaussian.around(zero, 0.3)
    posterior = Gaussian.around(zero + 0.01, 0.3 + 0.3 * change)
    z = np.float64(Gaussian.around(zero, 1).sample(KEY))
    mean, std, scale = map(np.float64, (*posterior, first.std))
    exact = np.sum(np.log(scale / std) - z**2 / 2 + ((mean + std * z) / scale) ** 2 / 2)
    drawn, ratio = posterior.pure_sample_with_log_ratio(KEY, first)
    assert exact <= float(ratio) <= exact + 0.01 + 1e-4 * abs(exact)
    np.testing.assert_array_equal(drawn, posterior.sample(KEY))
    assert float(bounds.gaussian_kl(*posterior, *first)) >= posterior.kl(first)
