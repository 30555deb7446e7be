"""Real-valued losses on the grid. The stated bounds were computed with mpmath."""

import jax
import numpy as np
import pytest

from rpb_jax import bounds

GRID = bounds.value_grid()


@pytest.mark.parametrize(
    ("values", "counts", "given", "expected"),
    [
        ([0.3], [600], {"n": 600, "kl": 0, "bets": [0.5, 0.9975]}, 0.3046119652113401),
        (
            [0.125, 0.25, 1],
            [700, 295, 5],
            {"n": 1000, "kl": -0.42, "bets": [0.25, 0.5, 0.99], "weights": [0.25, 0.5, 0.25]},
            0.17497470603360887,
        ),
        (
            [-0.5, 0, 0.125, 1],
            [300, 4000, 680, 20],
            {"n": 500, "kl": 2.5, "delta": 0.01, "draws": 10, "bets": [0.3, 0.9]},
            0.022488524520769403,
        ),
    ],
)
def test_counted_losses_give_the_exact_bound_or_at_most_a_step_more(
    values, counts, given, expected
):
    excess = np.repeat(values, counts)
    with jax.enable_x64(True):
        found = bounds.value_counts(np.maximum(excess, 0), np.maximum(-excess, 0), gamma=1)
        bound = bounds.betting_bound(found, GRID.astype(float), **{"delta": 0.035} | given)
    assert 0 <= float(bound) - expected <= 2**-12


def test_no_loss_and_no_excess_is_rounded_down():
    own, other = np.random.default_rng(0).random((2, 5000), np.float32)
    own[:2000] = np.round(own[:2000] * 8) / 8
    other[:1000] = 1e-9
    for gamma in (0, 0.3, 1):
        exact = np.sort(own.astype(float) - gamma * other.astype(float))
        rounded = np.repeat(GRID, bounds.value_counts(own, other, gamma=gamma))
        assert np.all(rounded >= exact) and np.all(rounded <= exact + 2**-12 + 1e-5)


def test_padding_is_left_out_and_any_other_stray_loss_spoils_the_bound():
    losses = np.array([0.5, 1, np.nan, 1.01, -1e-3])
    kept = bounds.value_counts(losses, mask=[1, 1, 0, 0, 0])
    assert np.repeat(GRID, kept).tolist() == [0.5, 1]
    for stray in losses[2:]:
        counts = bounds.value_counts([0.5, stray])
        assert np.isnan(bounds.betting_bound(counts, GRID, kl=0, n=2, delta=0.05))


def test_a_clipped_loss_is_never_below_its_part_of_the_limit():
    losses = np.random.default_rng(0).exponential(3, 10_000).astype(np.float32)
    parts = np.asarray(bounds.clipped_loss(losses, 7.3), float)
    exact = np.minimum(losses.astype(float) / 7.3, 1)
    assert np.all(parts >= exact) and parts.max() == 1 and np.allclose(parts, exact, 1e-6)


@pytest.mark.parametrize("n", [1, 30, 10**4, 10**9])
def test_the_bets_reach_near_1_whatever_n_is_and_stay_below_the_draws(n):
    bets = np.asarray(bounds.bets_for_values(n))
    assert np.all(np.diff(bets) > 0) and bets[0] <= 3 / n**0.5 and 0.997 < bets[-1] < 1
    assert -np.log1p(-np.max(bounds.bets_for_values(n, draws=2))) == pytest.approx(1.6, 1e-4)
