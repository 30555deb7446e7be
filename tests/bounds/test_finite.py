"""Finite classes against direct sums in NumPy."""

import jax
import numpy as np
import pytest
from scipy import special

from rpb_jax import bounds
from rpb_jax.bounds import finite

pytestmark = pytest.mark.slow  # Nearly all of its time is compiling.

CHUNKS = (50, 50, 200)
DELTA = 0.05
LOSSES = (np.random.default_rng(0).random((6, 300)) < np.linspace(0.1, 0.6, 6)[:, None]) * 1.0
RISKS = LOSSES.mean(1)
PRIOR = np.array([1, 2, 3, 2, 2, 0]) / 10


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def train(losses):
    return np.asarray(finite.recursive_posteriors(losses, chunks=CHUNKS, delta=DELTA, prior=PRIOR))


def certify(losses, posteriors, chunks=CHUNKS):
    given = {"chunks": chunks, "gamma": 0.5, "delta": DELTA, "prior": PRIOR}
    return np.array(finite.recursive_bound(losses, posteriors, **given))


def test_gibbs_posterior_survives_a_huge_temperature():
    betas = np.array([0, 5, 1e9, -1])
    result = np.asarray(finite.gibbs_posterior(LOSSES, inverse_temperature=betas, prior=7 * PRIOR))
    tilted = PRIOR * np.exp(-5 * RISKS)
    np.testing.assert_allclose(result[:3], [PRIOR, tilted / tilted.sum(), np.eye(6)[0]], atol=1e-14)
    assert np.isnan(result[3]).all()


def test_kl_is_rounded_up_and_never_negative():
    nearby = PRIOR * (1 + 1e-13 * np.arange(6))
    posteriors = np.stack([np.eye(6)[0], nearby, np.eye(6)[5], np.zeros(6), PRIOR - 0.01])
    point, near, outside, *nonsense = np.asarray(finite.kl_divergence(posteriors, PRIOR))
    assert 0 < point - np.log(10) < 1e-11 and 0 <= near < 1e-11
    assert outside == np.inf and np.isnan(nonsense).all()


def test_localized_bound_uses_the_divergence_from_the_localized_prior():
    lam = 60.0
    xi = 0.3
    posterior = np.array([0.7, 0.2, 0.1, 0, 0, 0])
    prior = np.asarray(finite.localized_prior(LOSSES, lam=lam, xi=xi, prior=PRIOR))
    numerator = (1 - xi) * lam * posterior @ RISKS + special.rel_entr(posterior, prior).sum()
    numerator += (1 + xi) * np.log(2 / DELTA)
    expected = numerator / ((1 - xi) * lam - (1 + xi) * 300 * (np.expm1(0.2) - 0.2))
    bound = finite.localized_bound(LOSSES, posterior, lam=lam, xi=xi, delta=DELTA, prior=PRIOR)
    assert 0 < float(bound) - expected < 1e-10


def test_recursion_matches_sums_over_all_pairs_of_classifiers():
    chain = np.vstack([PRIOR, np.random.default_rng(1).dirichlet(np.ones(5), 3) @ np.eye(5, 6)])
    expected = []
    tightest = []
    for stage, start in enumerate([0, 50, 100]):
        posterior = chain[stage + 1]
        reference = chain[stage]
        excess = LOSSES[:, None, start:] - 0.5 * LOSSES[None, :, start:]
        tails = [posterior @ (excess >= b).mean(-1) @ reference for b in (0, 0.5, 1)]
        kl = special.rel_entr(posterior, reference).sum()
        share = DELTA / (9 if stage else 3)
        u = np.asarray(bounds.pac_bayes_kl_bound(tails, kl=kl, n=300 - start, delta=share))
        expected.append(min(1, (u.sum() - 1 + expected[-1]) / 2) if stage else u[1])
        tightest.append(min(u[1], u[0] + u[2] - 1 + tightest[-1]) if stage else u[1])
    np.testing.assert_allclose(certify(LOSSES, chain[1:]), [expected, tightest], atol=1e-10)


def test_a_posterior_does_not_see_later_chunks():
    trained = train(LOSSES)
    assert trained[-1, 0] > 0.99
    for stage, end in enumerate([50, 100]):
        changed = train(np.hstack([LOSSES[:, :end], LOSSES[::-1, end:]]))
        np.testing.assert_array_equal(changed[: stage + 1], trained[: stage + 1])
        assert (changed[stage + 1] != trained[stage + 1]).any()


@pytest.mark.parametrize("loss", [np.nan, -0.1, 1.1])
def test_a_loss_outside_the_unit_interval_gives_nan(loss):
    losses = LOSSES.copy()
    losses[5, 0] = loss
    assert np.isnan(train(losses)).all() and np.isnan(certify(losses, train(LOSSES))).all()


@pytest.mark.parametrize("chunks", [(50, 50, 100), (0, 100, 200), (100, 200), (-50, 150, 200)])
def test_chunks_must_match_the_examples_and_posteriors(chunks):
    with pytest.raises(ValueError, match="chunks"):
        certify(LOSSES, np.ones((3, 6)), chunks)
