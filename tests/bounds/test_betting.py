"""The betting bound against its definition in many digits, and its transformations."""

import json
import pathlib

import jax
import mpmath
import numpy as np
import pytest

from rpb_jax import bounds

CASES = json.loads(pathlib.Path(__file__).with_name("betting_values.json").read_bytes())["cases"]
GIVEN = {"counts": [900.0, 100], "values": [0.0, 1], "kl": 1.0, "n": 100, "delta": 0.05}
GIVEN |= {"draws": 10, "bets": [0.3, 0.6], "weights": [0.5, 0.5]}


def bound(**changed):
    with jax.enable_x64(True):
        return float(bounds.betting_bound(**(GIVEN | changed)))


def wealth(mean, counts, values, kl, n, draws, bets, weights):
    total = 0
    for bet, weight in zip(map(mpmath.mpf, bets), weights, strict=True):
        stakes = [-mpmath.log(1 - bet * value) for value in values]
        costs = [-mpmath.log(1 - g / draws) for g in stakes] if draws else stakes
        paid = mpmath.fdot(counts, costs) + kl
        total += weight * mpmath.exp(-n * mpmath.log(1 - bet * mean) - paid)
    return total


@pytest.mark.parametrize("case", CASES)
def test_meets_the_reference_values_from_above(case):
    found = bound(**{name: value for name, value in case.items() if name != "bound"})
    assert case["bound"] <= found <= case["bound"] + 1e-11


@pytest.mark.parametrize(("dtype", "margin"), [(np.float32, 2e-4), (np.float64, 1e-10)])
def test_rounds_outwards_and_by_little(dtype, margin):
    rng = np.random.default_rng(0)
    n = rng.choice([5, 300, 50_000], 60)
    counts = np.stack([rng.multinomial(4 * size, rng.dirichlet([4, 0.3, 1])) for size in n])
    given = {"counts": counts, "values": [0, 1, -0.7], "kl": rng.exponential(2, 60), "n": n}
    given |= {"bets": rng.uniform(0.01, 0.9, (60, 2)), "weights": [0.75, 0.25]}
    given = {name: np.asarray(value, dtype) for name, value in given.items()}
    with jax.enable_x64(True):
        found = bounds.betting_bound(**given, draws=4, delta=dtype(1 / 32))
    assert found.dtype == dtype
    with mpmath.workdps(40):
        for row, mean in enumerate(found.tolist()):
            shared = ("values", "weights")
            case = {k: (v if k in shared else v[row]).tolist() for k, v in given.items()}
            assert mean == 1 or wealth(mean, **case, draws=4) >= 32
            assert wealth(mean - margin, **case, draws=4) < 32


def test_one_bet_on_a_plain_loss_is_catonis_bound():
    stake = 0.4
    found = bound(counts=[90, 10], draws=None, bets=[-np.expm1(-stake)], weights=[1])
    assert found == pytest.approx(
        np.expm1(-stake * 0.1 - (1 + np.log(20)) / 100) / np.expm1(-stake)
    )


def test_the_default_bets_lie_between_the_exact_tail_and_kl():
    found = bound(
        counts=[17904, 96], kl=0, n=18000, delta=0.035, draws=None, bets=None, weights=None
    )
    assert 0.00686 < found < 0.00716


def test_a_bet_that_one_error_would_ruin_is_dropped_though_none_was_seen():
    flawless = {"counts": [100, 0], "draws": 1}
    assert bound(**flawless, bets=[0.5, 0.7]) == bound(
        **flawless, weights=[0.5, 0], bets=[0.5, 0.1]
    )
    assert bound(**flawless, bets=[0.7, 0.9]) == 1


@pytest.mark.parametrize("changed", [{"delta": 0}, {"kl": np.inf}, {"counts": [0, 1000]}])
def test_no_evidence_gives_one(changed):
    assert bound(**changed) == 1


def test_a_very_negative_log_ratio_stops_at_the_least_value():
    assert 0 <= bound(counts=[100, 0], kl=-50, draws=None) < 1e-15


@pytest.mark.parametrize(
    "changed",
    [
        *({name: np.nan} for name in ("kl", "n", "delta", "draws")),
        *({name: [np.nan, 0.5]} for name in ("counts", "values", "bets", "weights")),
        {"kl": -1},
        {"n": 101},
        {"n": 1000},
        {"n": 400, "draws": 2.5},
        {"counts": [1001, -1]},
        {"values": [0, 1.5]},
        {"delta": 2},
        {"bets": [0.5, 1]},
        {"weights": [0.6, 0.5]},
        {"weights": [1.5, -0.5]},
    ],
)
def test_nonsense_gives_nan(changed):
    assert np.isnan(bound(**changed))


def test_gradients_are_those_of_differences_under_jit_and_vmap():
    def of(x):
        errors, kl, bet = x
        changed = {"counts": [1000 - errors, errors], "kl": kl, "bets": [bet, 0.6]}
        return bounds.betting_bound(**(GIVEN | changed))

    point = np.array([100, 1, 0.3])
    steps = 1e-4 * np.eye(3)
    with jax.enable_x64(True):
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(of)))(
            np.vstack([point + steps, point - steps, point, [0, np.inf, 0.3]])
        )
    values = np.asarray(values)
    slopes = np.asarray(slopes)
    np.testing.assert_allclose(slopes[6], (values[:3] - values[3:6]) / 2e-4, rtol=1e-4)
    assert (slopes[7] == 0).all()


def test_float32_needs_no_float64_on_an_accelerator():
    def of(kl):
        counts = bounds.excess_counts(
            *bounds.loss_coins(jax.random.key(0), kl * np.float32([0, 1]), 0)
        )
        given = {"kl": bounds.gaussian_kl(kl, 1.0, 0.0, 1.0), "n": 2, "delta": 0.1}
        tightest = bounds.tightest_bound(counts[None], delta_mc=0.1, **given)[0]
        return tightest + bounds.betting_bound(counts, [0, 1, -1, 0], draws=1, **given)

    with jax.enable_x64(True):
        text = jax.jit(jax.value_and_grad(of)).lower(np.float32(1)).as_text()
    assert "xf32>" in text and "xf64>" not in text
