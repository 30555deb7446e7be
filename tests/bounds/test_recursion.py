"""The recursion from counts, its steps, and the Bernstein form of the excess bound."""

import json
import pathlib

import jax
import numpy as np
import pytest

from rpb_jax import bounds

RUNS = json.loads(pathlib.Path(__file__).with_name("authors_bounds.json").read_bytes())["runs"]


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def recursive_bound(run, **changed):
    return np.asarray(
        bounds.recursive_bound(**{k: v for k, v in (run | changed).items() if k != "expected"})
    )


@pytest.mark.parametrize("run", RUNS)
def test_matches_the_authors_code(run):
    np.testing.assert_allclose(recursive_bound(run), run["expected"], rtol=0, atol=1e-8)


@pytest.mark.parametrize(("name", "value"), [("gamma", 0.6), ("delta", 0.02), ("delta_mc", 0.005)])
def test_no_setting_is_ignored(name, value):
    assert recursive_bound(RUNS[0], **{name: value})[-1] > RUNS[0]["expected"][-1] + 1e-6


@pytest.mark.parametrize(
    "changed",
    [
        {"kl": [np.nan, 1]},
        {"kl": [-1, 1]},
        {"n": [0, 10]},
        {"gamma": 1.5},
        {"gamma": np.nan},
        {"delta": 1.5},
        {"delta_mc": -0.1},
        {"counts": [[0, 0, 0, 0], [5, 1, 1, 1]]},
        {"counts": [[9, -1, 0, 2], [5, 1, 1, 1]]},
        {"counts": [[0.7, 0.3, 0, 0], [5, 1, 1, 1]]},
        {"counts": [[np.inf, 3, 0, 0], [5, 1, 1, 1]]},
    ],
)
def test_nonsense_in_the_first_stage_spoils_all(changed):
    assert np.isnan(recursive_bound(RUNS[0], **changed)).all()


def test_no_share_gives_one():
    assert (recursive_bound(RUNS[0], delta=0) == 1).all()


@pytest.mark.parametrize("counts", [[5, 1, 1, 1], [[5, 1, 1]] * 2, [[5, 1, 1, 1]]])
def test_wrong_shapes_are_refused(counts):
    with pytest.raises(ValueError, match="needs"):
        recursive_bound(RUNS[0], counts=counts)


def test_tightest_is_the_minimum_over_gamma():
    rng = np.random.default_rng(0)
    tails = rng.random((200, 3))
    previous = rng.random(200)
    gamma = np.linspace(0, 1, 11)[:, None]
    excess = np.asarray(bounds.excess_bound(tails, gamma=gamma))
    exact = -gamma + gamma * tails[:, 0] + (1 - gamma) * tails[:, 1] + gamma * tails[:, 2]
    assert (excess > exact).all() and (excess < exact + 1e-11).all() and excess.min() < 0
    steps = np.asarray(bounds.recursion_step(excess, previous, gamma=gamma))
    assert (steps >= np.clip(exact + gamma * previous, 0, 1)).all()
    assert steps.min() == 0 and steps.max() == 1
    np.testing.assert_allclose(bounds.tightest_step(tails, previous), steps.min(0), atol=1e-11)


def test_steps_refuse_nonsense_even_in_a_term_that_is_not_used():
    tails = [[np.nan, 0.1, 0.1], [0.9, 0.1, -0.1], [1.1, 0.1, 0.1]]
    assert np.isnan(bounds.excess_bound(tails, gamma=0)).all()
    assert np.isnan(
        bounds.tightest_step([*tails, [1, 0, 1], [1, 0, 1]], [1, 1, 1, np.nan, -1])
    ).all()
    excess = [0.1, 0.1, -0.6, np.nan, 0.1]
    previous = [np.nan, -1, 1, 1, 1]
    gamma = [0, 0, 0.5, 0, 2]
    assert np.isnan(bounds.recursion_step(excess, previous, gamma=gamma)).all()


def test_bernstein_excess_is_unexpected_bernstein_at_the_raised_frequencies():
    counts = np.array([25200, 1500, 1515, 1785])
    gamma = np.array([0, 0.3, 0.5, 1])
    given = {"kl": 74.2, "n": 10_000, "delta": 0.005}
    result = bounds.bernstein_excess_bound(counts, gamma=gamma, delta_mc=0.002, **given)
    first, second, third = np.asarray(
        bounds.kl_bound(
            np.array([[28485], [3285], [1500]]) / 30_000,
            n=30_000,
            delta=0.002 / np.array([1, 3, 3, 2]),
        )
    )
    losses = np.stack([-gamma, 1 - gamma, np.ones(4)])
    masses = np.stack([1 - first, second - third, third])
    mean = (masses * losses).sum(0)
    moment = (masses * losses**2).sum(0)
    expected = bounds.unexpected_bernstein_bound(mean, moment, **given)
    np.testing.assert_allclose(result, expected, atol=1e-11)

    def at(**changed):
        settings = given | {"gamma": gamma, "delta_mc": 0.002} | changed
        return np.asarray(bounds.bernstein_excess_bound(counts, **settings))

    assert (at(delta=0) == 1).all() and (at(delta_mc=0) == 1).all()
    assert np.isnan([at(kl=-1), at(delta_mc=np.nan), at(n=0), at(gamma=gamma + 1.1)]).all()


def test_an_n_that_the_counts_cannot_come_from_gives_no_bound():
    first, second = recursive_bound(RUNS[0], n=[60_000, 30_001])
    assert first == pytest.approx(RUNS[0]["expected"][0]) and np.isnan(second)
    given = {"gamma": 0.5, "kl": 1.0, "delta": 0.1, "delta_mc": 0.1}
    assert np.isnan(bounds.bernstein_excess_bound([7, 1, 1, 1], n=11, **given))


@pytest.mark.parametrize("run", RUNS[:2])
@pytest.mark.slow
def test_the_tightest_recursion_takes_the_better_end_at_every_stage(run):
    stages = len(run["counts"])
    ends = (np.arange(2**stages)[:, None] >> np.arange(stages)) & 1
    given = {name: run[name] for name in ("counts", "kl", "n", "delta", "delta_mc")}
    best = recursive_bound(run, gamma=ends).min(0)
    np.testing.assert_allclose(bounds.tightest_bound(**given), best, atol=1e-11)
