"""The core with losses that are real numbers, in units of their own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpb_jax import RpbError, bounds, core
from rpb_jax.posteriors import Gaussian
from tests.core.models import KEY, TRAINING, apply, prior, problem

X, Y = problem()
GRID = bounds.value_grid()
TARGETS = (3 * X[:, :2] + np.random.default_rng(1).normal(size=(len(X), 2))).astype(np.float32)


def distance(outputs, target):
    return jnp.abs(outputs - target).sum()


def test_values_are_those_of_the_draws_that_the_counts_come_from():
    given = {"start": 100, "draws": 3, "loss": core.zero_one}
    counts = core.measure_stage(KEY, apply, prior(), prior(2.0), X, Y, **given)
    loss, excess = core.measure_values(KEY, apply, prior(), prior(2.0), X, Y, gamma=0.5, **given)
    neither, only, reference_only, both = counts.tolist()
    assert (loss[GRID == 0], loss[GRID == 1]) == (neither + reference_only, only + both)
    assert excess.sum() == 2100 and excess[GRID < 0].sum() == reference_only
    assert excess @ GRID == pytest.approx(only + (both - reference_only) / 2, abs=1)


def test_vectors_are_learnt_and_bounded_in_their_own_units_more_tightly_without_coins():
    settings = {"ends": (200, 800), "loss": distance, "clip_at": 12, **TRAINING}
    by_values, by_coins = (
        core.recursion(KEY, apply, prior(), X, TARGETS, inequality=name, draws=10, **settings)
        for name in ("betting", "split_kl")
    )
    last = jax.tree.map(lambda stacked: stacked[-1], by_values.posteriors)
    drawn = jax.vmap(last.sample)(jax.random.split(KEY, len(X)))
    seen = np.mean(jax.vmap(distance)(jax.vmap(apply)(drawn, X), TARGETS))
    assert seen < by_values.upper[-1] < 1.4 * seen < 3.2
    assert by_values.upper[-1] < 0.8 * by_coins.upper[-1]
    assert np.all(by_values.upper >= 12 * by_values.tightest)
    assert np.all(by_values.tightest <= by_values.bound)


@pytest.mark.parametrize("gamma", [0.0, 0.5, 1.0])
def test_the_betting_recursion_spends_each_stages_share_once(gamma):
    settings = {"ends": (200, 800), "inequality": "betting", "gamma": gamma, **TRAINING}
    result = jax.jit(lambda key: core.recursion(key, apply, prior(), X, Y, **settings))(KEY)

    def bound(t, which, share):
        n = (800, 600)[t]
        counts = result.counts[t, which]
        given = {"kl": result.kl[t], "n": n, "draws": 10, "bets": bounds.bets_for_values(n, 10)}
        return bounds.betting_bound(counts, GRID, delta=0.035 / 2 * share, **given)

    first = bound(0, 0, 1)
    second = bound(1, 1, 0.5 if gamma == 0.5 else 1) + gamma * first
    plain = 1 if gamma == 1 else bound(1, 0, 1 - gamma)
    np.testing.assert_allclose(result.bound, [first, second], 1e-4)
    np.testing.assert_allclose(result.tightest[1], min(second, plain), 1e-4)


def test_an_episode_keeps_one_draw_of_the_weights_for_all_its_steps():
    def play(weight, episode):
        signs = jax.lax.scan(lambda _, step: (None, (weight @ step) > 0), None, episode)[1]
        return signs.mean(keepdims=True)

    policy = Gaussian.around(jnp.zeros(2), 1.0)
    episodes = np.ones((500, 9, 2), np.float32)
    loss, _ = core.measure_values(
        *(KEY, jax.vmap(play, (None, 0)), policy, None, episodes, np.zeros(500)),
        start=0,
        loss=lambda cost, _: cost[0],
    )
    assert GRID[np.flatnonzero(loss)].tolist() == [0, 1] and 2300 < loss[-1] < 2700


@pytest.mark.parametrize("bad", [{"clip_at": 0}, {"clip_at": np.inf}, {"inequality": "kl"}])
def test_bad_settings_are_named(bad):
    with pytest.raises(RpbError, match=next(iter(bad))):
        core.recursion(KEY, apply, prior(), X, Y, ends=(800,), **TRAINING, **bad)
