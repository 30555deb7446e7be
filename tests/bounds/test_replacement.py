"""`bounds.replacement_bound` against a plain search over every cut of the pool."""

import jax
import numpy as np
import pytest
from scipy import optimize, special

from rpb_jax import bounds

BETS = np.array([0.05, 0.1, 0.2, 0.4, 0.8])
SIZE = 60


def bound_by_search(values, delta):
    """The least root over all first parts of the pool, whose every value is given."""
    costs = np.cumsum(-np.log1p(-np.outer(values, BETS)), axis=0)
    sizes = np.arange(1, len(values) + 1)[:, None]

    def log_wealth(mean):
        logs = -sizes * np.log1p(-BETS * mean) - costs
        return special.logsumexp(logs, axis=1).max() + np.log(delta / len(BETS))

    return optimize.brentq(log_wealth, -1, 1, xtol=1e-14) if log_wealth(1) > 0 else 1.0


def bound_of(positions, excess, labelled, n, delta=0.035):
    with jax.enable_x64(True):
        return float(
            bounds.replacement_bound(
                positions, excess, labelled=labelled, n=n, delta=delta, bets=BETS
            )
        )


@pytest.mark.parametrize("seed", range(24))
def test_it_is_the_least_bound_over_all_cuts(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([SIZE, 200, 3000]))
    positions = np.sort(rng.choice(n, SIZE, replace=False))
    excess = rng.choice([-1, -0.25, 0, 1], SIZE, p=rng.dirichlet(np.ones(4)))
    labelled = (np.arange(SIZE) < rng.integers(2 * SIZE)) & (rng.random(SIZE) < 0.95)
    values = np.zeros(n)
    values[positions] = np.where(labelled, excess, 1)
    found = bound_of(positions, np.where(labelled, excess, np.nan), labelled, n)
    assert 0 <= found - bound_by_search(values, 0.035) < 1e-9


def test_padding_changes_nothing_and_values_are_rounded_up():
    positions = np.minimum(np.arange(SIZE) * 50, 1000)
    values = np.zeros(1000)
    values[::50] = -1228 / 4096
    found = bound_of(positions, np.full(SIZE, -0.3), np.ones(SIZE), 1000)
    assert found == pytest.approx(bound_by_search(values, 0.035), abs=1e-9)


def test_skipping_cuts_among_many_disagreements_costs_little():
    rng = np.random.default_rng(0)
    values = rng.choice([-1.0, 0, 1], 30_000, p=[0.15, 0.7, 0.15])
    positions = np.flatnonzero(values)
    labelled = np.arange(len(positions)) < 7001
    found = bound_of(positions, values[positions], labelled, len(values))
    values[positions[~labelled]] = 1
    assert 0 <= found - bound_by_search(values, 0.035) < 5e-4


@pytest.mark.parametrize(
    "change",
    [
        {"positions": np.arange(SIZE)[::-1]},
        {"positions": np.arange(SIZE) // 2},
        {"positions": np.arange(SIZE) - 1},
        {"positions": np.arange(SIZE) + 0.5},
        {"positions": np.where(np.arange(SIZE) == 3, 500, np.arange(SIZE))},
        {"excess": np.full(SIZE, np.nan)},
        {"excess": np.full(SIZE, -1.5)},
        {"labelled": np.full(SIZE, np.nan)},
        {"n": 0},
        {"n": np.nan},
        {"delta": 1.5},
    ],
)
def test_nonsense_gives_nan(change):
    sound = {"positions": np.arange(SIZE), "excess": np.zeros(SIZE), "labelled": np.ones(SIZE)}
    assert 0 < bound_of(**sound, n=100) < 0.1
    assert np.isnan(bound_of(**(sound | {"n": 100} | change)))
