"""Stored predictions under another loss than 0-1."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import Loss, RpbError, RpbWarning, certify_predictions
from tests.helpers import rpb

RNG = np.random.default_rng(0)
Y = RNG.normal(100, 20, 2000).round(2)
GOOD, BAD = ((Y + spread * RNG.normal(size=2000)).round(2) for spread in (2, 5))
LOSS = "absolute_error:40"


def test_two_regressions_are_bounded_and_compared_in_the_targets_units():
    certificate = certify_predictions(Y, {"good": GOOD, "bad": BAD}, loss=LOSS)
    good, bad, gain, back = certificate.claims
    for claim, answers in ((good, GOOD), (bad, BAD)):
        assert claim.metric == "loss" and 0 <= claim.estimate - np.abs(answers - Y).mean() < 0.01
        assert claim.estimate < claim.upper < claim.estimate + 0.3
    assert gain.estimate - 0.4 < gain.lower < gain.estimate == bad.estimate - good.estimate
    assert back.lower < back.estimate == -gain.estimate
    assert 'of "good" is lower than that of "bad" by at least 2.' in str(gain)
    assert sum(claim.delta for claim in certificate.claims) <= 0.035
    assert 15 < 40 * certificate.baseline.error < 17


def test_large_targets_lose_no_digit():
    far = certify_predictions(Y + 1e12, GOOD + 1e12, loss=LOSS)
    assert far.tightest == pytest.approx(certify_predictions(Y, GOOD, loss=LOSS).tightest, 1e-3)


def test_a_file_with_decimal_commas_and_gaps_verifies_and_reports(tmp_path, capsys):
    table = pd.DataFrame({"label": Y, "prediction": GOOD, "shop": np.arange(2000) // 2})
    table.loc[:199, "prediction"] = np.nan
    path = tmp_path / "scored.csv"
    table.to_csv(path, sep=";", decimal=",", index=False)
    flags = f"--workdir={tmp_path / 'out'}", f"--dataset={path}"
    for _ in range(2):
        assert rpb("certify", *flags, f"--loss={LOSS}", "--group_column=shop") == 0
    assert "200 of 2,000 predictions" in capsys.readouterr().err
    claim = rpb_jax.verify(tmp_path / "out").claims[0]
    assert claim.n == 1000 and claim.estimate == pytest.approx(0.1 * 40 + 0.9 * 1.6, abs=0.15)
    assert rpb("verify", *flags) == rpb("report", flags[0]) == 0
    assert rpb("certify", *flags, "--loss=absolute_error:4", "--group_column=shop") == 1
    table.assign(label=Y + 0.01).to_csv(path, sep=";", decimal=",", index=False)
    assert rpb("verify", *flags) == 1


def test_costs_of_classes_go_with_claims_about_them():
    costs = Loss.from_costs([[0, 0.1], [1, 0]])
    labels = np.repeat(["a", "a", "b", "b", "b"], 100)
    answers = np.repeat([*"ababc"], 100)
    with pytest.warns(RpbWarning, match="no class"):
        cost, recall = certify_predictions(labels, answers, loss=costs, metrics="recall:b").claims
    assert cost.estimate == pytest.approx((0.1 + 1 + 1) / 5, abs=1e-3) and cost.upper < 0.5
    assert recall.estimate == pytest.approx(1 / 3) and recall.loss is None


def test_vectors_are_counted_again_under_the_same_loss_alone(tmp_path):
    def loss(factor):
        return Loss("far", lambda a, b: factor * jnp.abs(a - b).max(), regression=True, clip_at=30)

    pair = np.stack([Y, Y], 1), np.stack([GOOD, BAD], 1)
    certificate = certify_predictions(*pair, loss=loss(1), workdir=tmp_path)
    assert certificate.claims[0].estimate == pytest.approx(
        np.abs(pair[0] - pair[1]).max(1).mean(), 0.01
    )
    assert rpb_jax.verify(tmp_path, pair, loss=loss(1)) == certificate
    with pytest.raises(RpbError, match="a mean loss of"):
        rpb_jax.verify(tmp_path, pair, loss=loss(2))
    with pytest.raises(RpbError, match="pass it to count again"):
        rpb_jax.verify(tmp_path, pair)


@pytest.mark.parametrize(
    ("table", "more", "cause"),
    [
        ({"label": ["a", "b"], "prediction": [1, 2]}, {}, "holds texts"),
        ({"label": [1, 2], "prediction": ["a", "b"]}, {}, "No prediction"),
        ({"label": [1, None], "prediction": [1, 2]}, {}, "label"),
        ({"label": [1, 2], "prediction": [1, 2]}, {"metrics": "recall"}, "classes"),
        ({"label": [1, 2], "prediction": [1, 2]}, {"classes": [1, 2]}, "no classes"),
    ],
)
def test_what_is_no_regression_is_refused(table, more, cause):
    with pytest.raises(RpbError, match=cause):
        certify_predictions(table, loss=LOSS, **more)


def test_a_loss_of_ones_own_is_stated_as_clipped_though_no_example_reached_its_limit():
    targets = np.random.default_rng(0).normal(0, 0.1, 500)
    squared = rpb_jax.Loss("squared", lambda out, y: (out[0] - y) ** 2, regression=True)
    found = rpb_jax.certify_predictions(targets, np.zeros(500), loss=squared)
    assert "expected loss (squared, clipped to [0, 1]) of at most" in found.guarantee()
