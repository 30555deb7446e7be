"""No sentence says more than was proven, in the terminal, the JSON or the report."""

import dataclasses
import html
import shutil

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import RpbError, RpbWarning
from tests.helpers import blobs, edit_json, read_json, rpb
from tests.store import released_runs as released

HOLDOUT = {"model": "linear", "method": "holdout"}
WEIGHING = "every group weighing the same"


def page(workdir):
    return html.unescape(rpb_jax.report(workdir).read_text("utf-8"))


def save_with(run, folder, **changes):
    """Stores the run with other evidence, and with the certificate that follows from that."""
    evidence = dataclasses.replace(run.evidence, **changes)
    certificate = rpb_jax.certify(run.plan, evidence)
    dataclasses.replace(run, evidence=evidence, certificate=certificate).save(folder)
    return folder


def test_the_best_of_several_seeds_states_their_joint_confidence_everywhere(tmp_path, capsys):
    runs = rpb_jax.train_seeds(blobs(), seeds=range(3), keep_best=True, workdir=tmp_path, **HOLDOUT)
    best = tmp_path / f"seed_{runs.best_seed}"
    run = runs.runs[runs.best_seed]
    assert runs.confidence == read_json(best / "certificate.json")["confidence"] == 0.965
    assert rpb_jax.certify(run.plan, run.evidence).confidence == 0.965
    assert rpb_jax.train(blobs(), config=run.config).certificate.confidence == 0.965
    assert rpb("verify", f"--workdir={best}") == 0
    for text in (capsys.readouterr().out, page(best)):
        assert "With 96.5% confidence" in text and "one of 3 runs" in text and "98.8" not in text
    edit_json(best / "certificate.json", lambda c: c.update(confidence=0.98833334, best_of=1))
    with pytest.raises(RpbError, match="confidence"):
        rpb_jax.verify(best)


def test_a_plan_that_ignores_its_part_of_delta_gets_the_confidence_that_is_left():
    def plan(n, n_reserved, **_):
        return rpb_jax.certificates.holdout(n, n_reserved=n_reserved)

    budget = {"delta": 0.025, "delta_mc": 0.01}
    runs = rpb_jax.train_seeds(blobs(), "linear", seeds=[0, 1], keep_best=True, plan=plan, **budget)
    assert runs.confidence == runs.runs[0].certificate.confidence == 0.93


def test_a_stored_seed_of_format_2_is_told_what_holds_of_the_best():
    with pytest.warns(RpbWarning, match=r"one of 3 seeds.* 96.5% confidence"):
        rpb_jax.verify(released.FOLDER / "keep_best/seed_1")


def test_a_cost_is_not_worded_as_an_error_rate(tmp_path):
    x, y = blobs()
    x_test, y_test = blobs(300, seed=1)
    settings = {"loss": released.COSTS, "stages": 1, "metrics": "recall:0", "workdir": tmp_path}
    run = rpb_jax.train((x, y, x_test, (y_test + 2) % 3), "linear", **settings)
    stream = rpb_jax.streams.update_stored(tmp_path / "stream", (x, y), **released.STREAM)
    old = [
        rpb_jax.verify(released.FOLDER / "costs"),
        rpb_jax.streams.verify(released.FOLDER / "stream"),
    ]
    for certificate in (run.certificate, stream, *old):
        claim = certificate.claims[0]
        assert (claim.metric, claim.upper) == ("loss", certificate.tightest)
        assert str(claim).startswith("Its expected loss (cost matrix")
        assert "error" not in str(certificate)
    assert run.certificate.alarms and old[1].alarms
    assert "error" not in run.certificate.mean_network.statement() + old[0].mean_network.statement()
    assert "It finds at least" in str(run.certificate.claims[1])
    assert "Wrong" not in page(tmp_path)


def test_a_clipped_error_is_stated_in_the_targets_units(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 1))
    y = x[:, 0] + 10 * rng.normal(size=6000)
    loss = rpb_jax.Loss.clipped_error(100)
    run = rpb_jax.train((x[:2000], y[:2000]), loss=loss, workdir=tmp_path, **HOLDOUT)
    claim = run.certificate.claims[0]
    error = np.abs(run.predict(x[2000:]) - y[2000:]).mean()
    assert error < claim.upper == pytest.approx(100 * run.certificate.tightest)
    figure = f"at most {np.ceil(claim.upper * 1e4) / 1e4:.4f}"
    assert all(figure in text for text in (str(claim), str(run.certificate), page(tmp_path)))
    stored = rpb_jax.verify(released.FOLDER / "regression")
    assert "at most 7.14" in str(stored) and "at most 7.14" in str(stored.claims[0])


@pytest.mark.parametrize("name", ["zero_one", "absolute error clipped at 0.5"])
def test_another_loss_may_not_take_a_built_in_losss_name(name):
    loss = rpb_jax.Loss(name, lambda out, y: jnp.fmin(jnp.abs(out[0] - y), 0.5), regression=True)
    with pytest.raises(RpbError, match="names a built-in loss"):
        rpb_jax.train(blobs(), loss=loss, **HOLDOUT)


def test_every_claim_about_groups_says_how_they_are_counted(tmp_path):
    table = released.DATA / "scored.csv"
    new = rpb_jax.certify_predictions(table, workdir=tmp_path, **released.PREDICTIONS)
    old = [rpb_jax.verify(released.FOLDER / name) for name in ("predictions", "groups")]
    assert all(WEIGHING in str(claim) for each in (new, *old) for claim in each.claims)
    assert WEIGHING in old[1].mean_network.statement()
    assert {claim["unit"] for claim in read_json(tmp_path / "certificate.json")["claims"]} == {
        "patient"
    }
    assert "All figures are about a random row of a new group (patient)" in page(tmp_path)


def test_test_rows_count_by_their_groups_or_not_at_all():
    x, y = blobs()
    x_test, y_test = blobs(10, seed=1)
    rows = np.repeat(np.arange(10), 30)
    data = (x, y, x_test[rows], (y_test[rows] + 1) % 3)
    groups = np.arange(600) // 2
    settings = {"model": "linear", "stages": 1, "groups": groups}
    with pytest.warns(RpbWarning, match="Pass groups_test"):
        unknown = rpb_jax.train(data, **settings).certificate
    assert unknown.test_error > 0.8 and unknown.mean_network is None and not unknown.alarms
    known = rpb_jax.train(data, groups_test=rows + 1000, **settings).certificate
    assert known.mean_network.n_test == 10


def test_an_own_plan_may_not_evaluate_on_what_the_pilot_read():
    def plan(n, n_reserved):
        return rpb_jax.certificates.holdout(n, split=(100, n - 100), n_reserved=100)

    with pytest.raises(RpbError, match="pilot has read the first 150 examples"):
        rpb_jax.train(blobs(), "linear", plan=plan, preset="tight", target="recall:1>=0.8")


def test_verify_compares_the_test_error_and_measures_another_test_set(tmp_path):
    x_test, y_test = blobs(300, seed=1)
    data = (*blobs(), x_test, (y_test + 1) % 3)
    run = rpb_jax.train(data, workdir=tmp_path / "run", **HOLDOUT)
    assert rpb_jax.verify(tmp_path / "run", data) == run.certificate
    stages = (dataclasses.replace(run.evidence.stages[0], test_error=0.01),)
    for name, change in {"stages": stages, "n_test": 3, "train_error": 0.5}.items():
        with pytest.raises(
            RpbError, match=r"test error of stage 1|300 independent|on all examples"
        ):
            rpb_jax.verify(save_with(run, tmp_path / name, **{name: change}), data)
    rpb_jax.train(blobs(), workdir=tmp_path / "without", **HOLDOUT)
    with pytest.warns(RpbWarning, match=r"not the run's own. On it, the error is 0.9"):
        assert rpb_jax.verify(tmp_path / "without", data).alarms


@pytest.mark.parametrize("moved", [2, 3])
def test_verifys_tolerance_holds_for_all_cells_together(moved, tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=1500)
    data = np.eye(10)[y] + rng.normal(size=(1500, 10)), y
    run = rpb_jax.train(data, metrics="recall:0", **HOLDOUT)
    (table,) = run.evidence.confusions
    counts = {(label, answer): count for label, answer, count in table.cells}
    for answer in [a for label, a in counts if label == 0 and a > 1][:moved]:
        counts[0, answer] -= 1
        counts[1, answer] = counts.get((1, answer), 0) + 1
    cells = tuple((*cell, count) for cell, count in sorted(counts.items()))
    save_with(run, tmp_path, confusions=(dataclasses.replace(table, cells=cells),))
    if moved == 2:
        assert rpb_jax.verify(tmp_path, data).claims[1] != run.certificate.claims[1]
    else:
        with pytest.raises(RpbError, match="3 outcomes differ in all"):
            rpb_jax.verify(tmp_path, data)


def test_a_released_run_says_that_its_file_may_now_read_differently(tmp_path):
    table = pd.read_csv(released.DATA / "visits.csv")[1:]
    table.to_csv(tmp_path / "visits.csv", index=False)
    shutil.copy(released.DATA / "scored.csv", tmp_path)
    with open(tmp_path / "scored.csv", "a") as file:
        file.write("#N/A\n")
    for name, file in (("groups", "visits.csv"), ("predictions", "scored.csv")):
        with pytest.raises(RpbError, match="If this is the same file, it now reads differently"):
            rpb_jax.verify(released.FOLDER / name, tmp_path / file)


def test_the_help_of_predict_tells_the_two_classifiers_apart(capsys):
    rpb("predict", "--help")
    assert {"fixed", "randomized,"} <= set(capsys.readouterr().out.splitlines()[0].split())
