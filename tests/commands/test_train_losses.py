"""Runs and streams whose loss is a real number, and regression."""

import dataclasses
import pickle
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import Loss, RpbError, bounds, certificates, streams
from rpb_jax.certificates import Counts, Evidence, LossValues, StageEvidence, closing_words
from tests.helpers import QUICK, blobs, edit_json, read_json, rehash, rpb

HOLDOUT = {"model": "linear", "method": "holdout"}
ERROR = Loss.clipped_error(3000)
CONSTANT = Loss("always 0.3", lambda outputs, label: 0.3 + 0 * outputs[0])


def prices(n=600, seed=0):
    """A target far from 0. The least mean error is 240, and that of a constant 830."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 4)).astype(np.float32)
    return x, 50_000 + 1000 * (x[:, 0] + 0.3 * rng.normal(size=n))


X, Y = prices()
FRESH = prices(20_000, seed=1)


def true_error(run):
    return np.minimum(np.abs(run.predict(jax.random.key(0), FRESH[0]) - FRESH[1]), 3000).mean()


def test_a_loss_without_variance_is_certified_close_to_its_value():
    run = rpb_jax.train(blobs(3000), loss=CONSTANT, **HOLDOUT)
    assert run.evidence.stages[0].values == LossValues({1229: 900})
    assert 0.3 < run.certificate.tightest < 0.305


@pytest.mark.parametrize(
    "settings",
    [
        HOLDOUT,
        {"model": "linear", "stages": 2, "inequality": "betting"},
        {"model": "linear", "stages": 2, "inequality": "betting", "classifier": "single"},
    ],
)
def test_a_regression_is_certified_by_the_betting_bound_on_its_values(settings, tmp_path):
    run = rpb_jax.train((X, Y, *prices(300, 2)), loss=ERROR, workdir=tmp_path, **settings)
    certificate = run.certificate
    stage = run.certificate.stages[-1]
    share = run.plan.ledger.of_stage(len(certificate.stages))["betting_loss"]
    with jax.enable_x64(True):
        plain = bounds.betting_bound(
            list(stage.values.loss.values()),
            np.array(list(stage.values.loss)) / 4096,
            kl=(stage.kl or 0) if stage.log_ratio is None else stage.log_ratio,
            n=stage.n_eval,
            delta=share.total,
            draws=None if run.plan.is_one_network else stage.draws,
            bets=stage.loss_bets.sizes,
            weights=stage.loss_bets.weights,
        )
    assert certificate.tightest == pytest.approx(float(plain), rel=1e-9)
    claim = certificate.claims[0]
    assert claim.metric == "loss" and claim.upper == pytest.approx(3000 * certificate.tightest)
    assert true_error(run) < claim.upper < 1.6 * true_error(run) < 600
    assert rpb_jax.verify(tmp_path, (X, Y, *prices(300, 2))) == certificate
    assert pickle.loads(pickle.dumps(run)).certificate == certificate
    page = rpb_jax.report(tmp_path).read_text(encoding="utf-8")
    assert "Always answering 50" in page and "Always answering 50" in closing_words(certificate)[0]
    assert "no better" not in page


def test_the_kl_accounting_and_a_boolean_loss_keep_their_counts():
    assert rpb_jax.train(blobs(), loss=CONSTANT, **QUICK).certificate.stages[-1].values is None
    wrong = Loss("not among the best two", lambda outputs, label: outputs.argmin() == label)
    assert [s.claim for s in rpb_jax.train(blobs(), loss=wrong, **HOLDOUT).plan.ledger.shares] == [
        "holdout"
    ]


def test_claims_about_classes_count_wrong_answers_beside_a_cost():
    costs = Loss.from_costs(0.1 * (1 - np.eye(3)))
    settings = QUICK | {"inequality": "betting", "metrics": "recall:0"}
    cost, recall = rpb_jax.train(blobs(), loss=costs, **settings).certificate.claims
    assert cost.upper < 0.03 and recall.loss is None
    assert recall.estimate - 0.25 < recall.lower < recall.estimate - 0.02


def test_a_loss_in_its_own_units_is_clipped_and_says_so():
    def cost(outputs, label):
        return jnp.where(label == 0, jnp.nan, jnp.where(label == 1, 500.0, 10.0))

    x, y = blobs()
    run = rpb_jax.train((x, y), loss=Loss("cost", cost, clip_at=50), **HOLDOUT)
    assert set(run.evidence.stages[0].values.loss) == {820, 4096}
    assert 110 / 3 < run.certificate.claims[0].upper < 45
    stated = re.search(r"\(cost, clipped to \[0, 50\]\) of at most ([\d.]+) ", str(run.certificate))
    assert 0 <= float(stated[1]) - run.certificate.claims[0].upper < 0.01
    with pytest.raises(RpbError, match="from 0 up"):
        rpb_jax.train((x, y), loss=Loss("gain", lambda *_: -1.0, clip_at=50), **HOLDOUT)
    with pytest.raises(RpbError, match="give them as clip_at"):
        Loss("cost, clipped to [0, 0.5]", cost)
    assert dataclasses.replace(Loss("cost", cost, clip_at=50), clip_at=2.5).name.endswith(
        "cost, clipped to [0, 2.5]"
    )


@pytest.mark.parametrize("model", ["mlp", nn.Dense(1)])
def test_the_default_preset_learns_alike_in_any_units(model):
    def part_of_scale(factor, shift):
        loss = Loss.clipped_error(3000 * factor)
        run = rpb_jax.train((X, (Y + shift) * factor), model, loss=loss)
        return run.certificate.train_error

    # The least possible is 0.08, and a constant's is 0.28. Other numbers get another shuffle.
    large = part_of_scale(1, 0)
    tiny = part_of_scale(1e-6, -50_000)
    assert 0.07 < large < 0.15 and tiny == pytest.approx(large, abs=0.02)


def test_a_users_model_serves_in_the_targets_units_without_this_package():
    run = rpb_jax.train((X, Y), nn.Dense(1), loss=ERROR, method="holdout")
    served = nn.Dense(1).apply(run.parameters(), run.encoder.encode_inputs(X))[:, 0]
    np.testing.assert_allclose(served, run.predict(X), 1e-6)
    assert true_error(run) < 270


def test_the_targets_units_come_from_rows_that_no_bound_uses():
    # Pixels need no fitting, so the targets alone reserve rows.
    pixels = np.random.default_rng(0).integers(256, size=(600, 4, 4, 1), dtype=np.uint8)
    run = rpb_jax.train((pixels, Y), "linear", loss=ERROR, stages=2, epochs=1)
    sample = rpb_jax.data.prepare(rpb_jax.data.from_arrays(pixels, Y), regression=True)
    first = sample.train.labels[: run.plan.n_reserved]
    assert sample.n_reserved == 0 and len(first) == run.plan.stages[0].evaluate.start == 60
    assert run.posteriors.stages[0].mean["Dense_0"]["bias"] == np.median(first)


def test_a_loss_that_reads_outputs_in_other_units_gets_them_unscaled():
    relative = Loss(
        "relative", lambda out, y: jnp.abs(jnp.exp(out[0]) / y - 1), regression=True, clip_at=1
    )
    run = rpb_jax.train((X, Y), loss=relative, epochs=1, **HOLDOUT)
    assert run.posteriors.stages[0].mean["Dense_0"]["bias"] == 0


def test_a_bound_above_the_constants_loss_is_said_to_be_no_better():
    run = rpb_jax.train((X, FRESH[1][:600]), loss=ERROR, **HOLDOUT)
    constant = run.certificate.baseline.label
    assert f"no better than always answering {constant}." in closing_words(run.certificate)[0]


def test_the_baseline_is_the_best_constant_on_the_evaluated_rows():
    run = rpb_jax.train((X, Y), loss=ERROR, **HOLDOUT)
    sample = rpb_jax.data.prepare(rpb_jax.data.from_arrays(X, Y), regression=True)
    targets = sample.train.labels[run.plan.stages[0].evaluate.start :].astype(float)
    losses = np.minimum(np.abs(targets[:, None] - targets) / 3000, 1).mean(1)
    assert run.certificate.baseline.error == pytest.approx(losses.min(), 1e-5)


def test_labels_may_be_vectors(tmp_path):
    y = np.stack([Y, X[:, 1]], 1)
    loss = Loss(
        "distance", lambda out, y: jnp.abs((out - y) / jnp.array([1000, 1])).sum(), clip_at=5
    )
    run = rpb_jax.train((X, y), loss=loss, workdir=tmp_path / "run", **HOLDOUT)
    assert run.certificate.claims[0].upper < 0.5 and run.predict(X).shape == (600, 2)
    assert rpb_jax.verify(tmp_path / "run", (X, y), loss=loss) == run.certificate
    for part in np.split(np.arange(600), 2):
        stream = streams.update_stored(tmp_path / "s", (X[part], y[part]), "linear", loss=loss)
    assert stream.claims[0].upper < 2
    with pytest.raises(RpbError, match=r"shape \(3,\)"):
        streams.update_stored(tmp_path / "s", (X[:9] + 1, np.ones((9, 3))), loss=loss)
    with pytest.raises(RpbError, match="one number"):
        rpb_jax.train((X, y), loss=ERROR, **HOLDOUT)


def test_targets_that_float32_cannot_hold_to_the_scale_are_refused():
    with pytest.raises(RpbError, match="subtract a constant"):
        rpb_jax.train((X, Y / 1000 + 1.7e9), loss=Loss.clipped_error(3), **HOLDOUT)


def test_the_command_line_does_regression_and_remembers_the_loss(tmp_path, capsys):
    table = tmp_path / "prices.csv"
    run = f"--workdir={tmp_path / 'run'}"
    pd.DataFrame(X).add_prefix("c").assign(price=Y.round(2)).to_csv(table, index=False)
    flags = run, f"--dataset={table}", "--label_column=price", "--model=linear", "--method=holdout"
    for bad in ("absolute_error", "absolute_error:-1", "absolute_error:1,5"):
        assert rpb("train", *flags, f"--loss={bad}") == 1
    assert rpb("train", *flags, "--loss=absolute_error:3e3") == 0
    assert "(absolute error clipped at 3000) of at most" in capsys.readouterr().out
    assert rpb("verify", *flags[:2]) == rpb("verify", *flags[:2], "--loss=absolute_error:3000") == 0
    assert rpb("verify", *flags[:2], "--loss=absolute_error:30") == 1
    assert rpb("predict", *flags[:2], f"--output={tmp_path / 'out.csv'}") == 0
    assert np.abs(pd.read_csv(tmp_path / "out.csv").prediction - Y).mean() < 280


def test_forged_values_are_found_by_measuring_again(tmp_path):
    run = rpb_jax.train((X, Y), loss=ERROR, workdir=tmp_path, **HOLDOUT)
    forged = dataclasses.replace(run.evidence.stages[0], values=LossValues({10: 180}))
    lower = rpb_jax.certify(run.plan, dataclasses.replace(run.evidence, stages=(forged,)))
    lower = dataclasses.replace(lower, files=run.certificate.files)
    edit_json(tmp_path / "evidence.json", lambda e: e["stages"][0]["values"].update(loss={10: 180}))
    (tmp_path / "certificate.json").write_text(lower.to_json(), encoding="utf-8")
    rehash(tmp_path, "evidence.json")
    assert rpb_jax.verify(tmp_path).tightest < 0.05
    with pytest.raises(RpbError, match="the losses of stage 1"):
        rpb_jax.verify(tmp_path, (X, Y))


@pytest.mark.parametrize("values", [None, LossValues({0: 29}), LossValues({0: 30}, {0: 30})])
def test_values_that_are_not_those_of_the_plans_draws_are_refused(values):
    plan = certificates.holdout(100).keeping_values()
    with pytest.raises(RpbError, match="values"):
        rpb_jax.certify(plan, Evidence((StageEvidence(None, Counts(30), values=values),)))


def test_a_plan_keeps_bets_of_the_users_own():
    plan = certificates.uninformed(100, inequality="betting")
    own = certificates.Bets((0.1,), (1,))
    plan = dataclasses.replace(plan, stages=[dataclasses.replace(plan.stages[0], loss_bets=own)])
    assert plan.keeping_values().stages[0].loss_bets == own


def test_a_stream_keeps_values_and_one_constant_for_its_baseline(tmp_path):
    first = {"loss": ERROR, "inequality": "betting", "draws": 4, "horizon": 3}
    for settings, rows in zip(
        (first, {}, {"max_scored": 2}), np.split(np.arange(600), 3), strict=True
    ):
        certificate = streams.update_stored(tmp_path, (X[rows], Y[rows]), "linear", **settings)
    assert streams.verify(tmp_path) == certificate
    retired, second, _ = certificate.stages
    assert retired.values is None and sum(second.values.excess.values()) == 4 * 400
    assert second.held_out_values.total == 4 * 200
    assert true_error(streams.load(tmp_path)) < certificate.claims[0].upper < 520
    assert (
        certificate.baseline.label
        == read_json(tmp_path / "batches/batch_1.json")["baseline"]["label"]
    )
    constant = np.minimum(np.abs(Y - float(certificate.baseline.label)) / 3000, 1).mean()
    assert certificate.baseline.error == pytest.approx(constant, 1e-4)
