"""All kinds of directories and pickles of format 2. They are never regenerated."""

import dataclasses
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import rpb_jax
from tests.helpers import assert_states, contents, read_json, shown_and_measured_again
from tests.store import released_runs as released
from tests.store.released_runs import BLOBS, CASES, DATA, FOLDER, LATER, X, Y

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")


def assert_outputs(name, outputs):
    with np.load(FOLDER / "outputs.npz") as stored:
        np.testing.assert_allclose(outputs, stored[name], rtol=1e-3, atol=1e-4)


def assert_is_stored(certificate, name):
    assert_states(certificate, FOLDER / name)


@pytest.mark.parametrize("name", CASES)
def test_a_run_verifies_with_its_data_and_predicts_the_same(name, monkeypatch):
    monkeypatch.chdir(FOLDER)  # A run remembers the path of its test file.
    case = CASES[name]
    assert_is_stored(
        rpb_jax.verify(name, case.data, **case.own("model", "loss", "feature_map")), name
    )
    run = rpb_jax.load_run(name, **case.own("model", "feature_map"))
    assert_outputs(name, released.outputs(run, case.later))
    again = run.measure(case.data, **case.own("loss"))
    assert [s.counts for s in again.stages] == [s.counts for s in run.evidence.stages]
    assert again.confusions == run.evidence.confusions


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"own_model"}))
def test_the_command_of_a_run_shows_it_again_and_measures_it_if_that_was_cut_short(name, tmp_path):
    workdir = shutil.copytree(FOLDER / name, tmp_path / name)
    case = CASES[name]
    run, resumed = shown_and_measured_again(case, workdir, FOLDER / name)
    assert resumed.evidence.confusions == run.evidence.confusions
    assert rpb_jax.verify(workdir).tightest == pytest.approx(run.certificate.tightest)


@pytest.mark.slow
def test_an_interrupted_run_keeps_its_finished_stage(tmp_path):
    workdir = shutil.copytree(FOLDER / "interrupted", tmp_path / "run")
    case = released.INTERRUPTED
    run = rpb_jax.train(case.data, workdir=workdir, **case.settings)
    for name in ("posteriors/stage_1.npz", "run.json", "preprocessing.json"):
        assert contents(workdir)[name] == contents(FOLDER / "interrupted")[name]
    unbroken = read_json(FOLDER / "own_model/certificate.json")["tightest"]
    assert run.certificate.tightest == pytest.approx(unbroken, abs=0.02)
    rpb_jax.verify(workdir, case.data, **case.own("model", "loss"))


def test_the_best_of_several_seeds(tmp_path):
    workdir = shutil.copytree(FOLDER / "keep_best", tmp_path / "seeds")
    runs = rpb_jax.train_seeds(BLOBS, workdir=workdir, **released.KEEP_BEST)
    assert contents(workdir) == contents(FOLDER / "keep_best")
    assert runs.best_seed == 1 and str(runs).splitlines()[-1].startswith("With 96.5% confidence")
    assert_is_stored(rpb_jax.verify(workdir / "seed_1", BLOBS), "keep_best/seed_1")
    assert_outputs("keep_best", released.outputs(runs.runs[1], X[LATER]))
    (workdir / "seed_2/certificate.json").unlink()
    assert rpb_jax.train_seeds(BLOBS, workdir=workdir, **released.KEEP_BEST).confidence == 0.965
    rpb_jax.verify(workdir / "seed_2")


def test_a_run_on_a_polars_frame_still_takes_frames_and_arrays(tmp_path):
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame(X, schema=list("dcba"))
    data = frame[:400], Y[:400]
    assert_is_stored(rpb_jax.verify(FOLDER / "polars", data), "polars")
    workdir = shutil.copytree(FOLDER / "polars", tmp_path / "run")
    run = rpb_jax.train(data, workdir=workdir, **released.HOLDOUT)
    for later in (frame[400:], X[LATER]):
        assert_outputs("polars", released.outputs(run, later))


def test_posteriors_are_measured_again_part_by_part():
    run = rpb_jax.load_run(FOLDER / "keep_best/seed_0")
    sample = rpb_jax.data.prepare(rpb_jax.data.from_arrays(*BLOBS), encoder=run.encoder)
    key = np.zeros(2, np.uint32)
    again = rpb_jax.measure(key, run.plan, run.network, sample, run.posteriors)
    assert again.confusions == run.evidence.confusions


def test_stored_predictions(tmp_path):
    workdir = shutil.copytree(FOLDER / "predictions", tmp_path / "p")
    table = DATA / "scored.csv"
    assert_is_stored(rpb_jax.verify(workdir, table), "predictions")
    again = rpb_jax.certify_predictions(table, workdir=workdir, **released.PREDICTIONS)
    assert_is_stored(again, "predictions")
    assert contents(workdir) == contents(FOLDER / "predictions")


def test_a_stream_with_a_loss_and_an_alarm_goes_on(tmp_path):
    workdir = shutil.copytree(FOLDER / "stream", tmp_path / "stream")
    before = rpb_jax.streams.verify(workdir)
    assert_is_stored(before, "stream")
    assert_outputs("stream", released.outputs(rpb_jax.streams.load(workdir), X[LATER]))
    after = rpb_jax.streams.update_stored(workdir, (X[LATER], Y[LATER]), **released.STREAM)
    assert after.history[:-1] == before.history and after.alarms == before.alarms != ()
    assert rpb_jax.streams.verify(workdir) == after


@pytest.mark.parametrize("name", ["messy_table", "own_model", "feature_map"])
def test_a_pickled_run(name, tmp_path):
    run = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    case = CASES[name]
    assert_is_stored(run.certificate, name)
    assert_outputs(name, released.outputs(run, case.later))
    assert pickle.loads(pickle.dumps(run)).certificate == run.certificate
    saved = run.save(tmp_path)
    assert dataclasses.replace(saved, files=run.certificate.files) == run.certificate
    assert rpb_jax.verify(tmp_path, case.data, **case.own("model", "loss", "feature_map")) == saved


def test_a_pickled_estimator():
    estimator = pickle.loads((FOLDER / "estimator.pickle").read_bytes())
    seen, new = (pd.read_csv(DATA / name) for name in ("visits.csv", "new_visits.csv"))
    assert_outputs("estimator", estimator.predict_proba(new[["a", "site"]]))
    assert estimator.certificate_ == estimator.run_.certificate
    assert str(estimator.certificate_) == str(estimator.run_.certificate)
    again = estimator.run_.measure((seen[["a", "site"]], seen.label), groups=seen.patient)
    assert again.confusions == estimator.run_.evidence.confusions
