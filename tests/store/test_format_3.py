"""All kinds of directories and pickles of format 3. They are never regenerated."""

import dataclasses
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import RpbError, streams
from tests.helpers import contents, read_json, rpb, shown_and_measured_again
from tests.store import format_3_runs as released
from tests.store.format_3_runs import CASES, DATA, FOLDER
from tests.store.released_runs import outputs

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
# What is found today in the data of some runs.
DOUBTS = {
    "copies": "--copies",
    "label_statistics": "'payer'",
    "patients": "'patient_id'",
    "two_spellings": "'Yes', 'yes'",
    "two_sheets": "--sheet",
}


def assert_outputs(name, found):
    np.testing.assert_allclose(found, released.stored_outputs(name), rtol=1e-3, atol=1e-4)


def assert_is_stored(certificate, name):
    stored = read_json(FOLDER / name / "certificate.json")
    assert (certificate.tightest, len(certificate.claims)) == (
        stored["tightest"],
        len(stored["claims"]),
    )
    assert certificate.files == stored["files"] and certificate.format_version == 3


def copy_folder(name, tmp_path):
    return shutil.copytree(FOLDER / name, tmp_path / name)


@pytest.mark.parametrize("name", CASES)
def test_a_run_verifies_counts_and_predicts_the_same(name):
    case = CASES[name]
    run = rpb_jax.load_run(FOLDER / name)
    assert run.certificate.to_json() == (FOLDER / name / "certificate.json").read_text("utf-8")
    verified = rpb_jax.verify(FOLDER / name, case.data)
    assert_is_stored(verified, name)
    assert DOUBTS[name] in str(verified.alarms) if name in DOUBTS else not verified.alarms
    again = run.measure(case.data)
    assert [s.counts for s in again.stages] == [s.counts for s in run.evidence.stages]
    later = pd.read_excel(case.later) if name == "two_sheets" else case.later
    assert_outputs(name, outputs(run, later))


def test_what_verify_newly_finds_is_an_alarm_that_a_declaration_settles(capsys):
    command = "verify", f"--workdir={FOLDER / 'copies'}", f"--dataset={DATA / 'copies.csv'}"
    assert rpb(*command) == 3
    said = capsys.readouterr().out
    assert "checks out" in said and "ALARM" in said
    assert rpb(*command, "--copies=independent") == 0


@pytest.mark.parametrize(
    "name", ["aims", "target", "shortest_command", "label_statistics", "copies"]
)
def test_the_command_of_a_run_shows_it_again_and_measures_it_if_that_was_cut_short(name, tmp_path):
    workdir = copy_folder(name, tmp_path)
    case = CASES[name]
    run, resumed = shown_and_measured_again(case, workdir, FOLDER / name)
    assert resumed.evidence.confusions == run.evidence.confusions
    assert resumed.certificate.alarms == run.certificate.alarms == rpb_jax.verify(workdir).alarms
    assert bool(run.certificate.alarms) == (name in DOUBTS)


@pytest.mark.parametrize("name", released.INTERRUPTED)
def test_an_interrupted_run_keeps_its_stage_its_encoder_and_its_method(name, tmp_path):
    workdir = copy_folder(name, tmp_path)
    case = released.INTERRUPTED[name]
    run = rpb_jax.train(case.data, workdir=workdir, **case.settings)
    for file in ("posteriors/stage_1.npz", "run.json", "preprocessing.json"):
        assert contents(workdir)[file] == contents(FOLDER / name)[file]
    assert run.certificate.method == "recursive" and run.certificate.tightest < 0.2
    assert rpb_jax.verify(workdir, case.data) == run.certificate
    if name == "interrupted_copies":
        assert rpb("export", f"--workdir={workdir}", f"--output={tmp_path / 'm.onnx'}") == 3


@pytest.mark.parametrize("name", released.PREDICTIONS)
def test_stored_predictions(name, tmp_path):
    workdir = copy_folder(name, tmp_path)
    table = DATA / "scored.csv"
    stored = (workdir / "certificate.json").read_text("utf-8")
    assert rpb_jax.verify(workdir, table).to_json() == stored
    again = rpb_jax.certify_predictions(table, workdir=workdir, **released.PREDICTIONS[name])
    assert again.to_json() == stored and contents(workdir) == contents(FOLDER / name)


def test_a_stream_goes_on(tmp_path):
    workdir = copy_folder("stream", tmp_path)
    before = streams.verify(workdir)
    assert_outputs("stream", outputs(streams.load(workdir), DATA / "batch_3.csv"))
    with pytest.raises(RpbError, match="those of batch 2"):
        streams.update_stored(workdir, DATA / "batch_2.csv")
    after = streams.update_stored(workdir, DATA / "batch_3.csv")
    assert after.history[:-1] == before.history and streams.verify(workdir) == after


def test_an_interrupted_first_update_keeps_its_encoder(tmp_path):
    workdir = copy_folder("interrupted_stream", tmp_path)
    finished = streams.update_stored(workdir, DATA / "batch_1.csv", **released.STREAM)
    name = "preprocessing.json"
    assert contents(workdir)[name] == contents(FOLDER / "stream")[name]
    assert finished.tightest == pytest.approx(
        streams.verify(FOLDER / "stream").history[0].tightest, 0.1
    )


def test_a_sweep_opens_and_its_export_pays_for_picking(tmp_path):
    workdir = copy_folder("sweep", tmp_path)
    found = rpb_jax.sweep(DATA / "loans.csv", workdir=workdir, **released.SWEEP)
    assert contents(workdir)["results.csv"] == contents(FOLDER / "sweep")["results.csv"]
    row, paid = found.best
    assert rpb_jax.verify(row.folder, DATA / "loans.csv").tightest < paid.tightest
    exported = rpb_jax.export(row.folder, tmp_path / "best.onnx", DATA / "loans.csv")
    assert f'"tightest": {paid.tightest!r},\n "train_error"'.encode() in exported.path.read_bytes()


def test_seeds(tmp_path):
    workdir = copy_folder("seeds", tmp_path)
    runs = rpb_jax.train_seeds(DATA / "loans.csv", workdir=workdir, **released.SEEDS)
    assert (runs.best_seed, runs.confidence) == (1, 0.965)
    assert contents(workdir) == contents(FOLDER / "seeds")


def test_seeds_that_began_as_a_recursion_go_on_as_one(tmp_path):
    shutil.copytree(FOLDER / "shortest_command", tmp_path / "seed_0")
    found = rpb_jax.train_seeds(DATA / "loans.csv", "linear", seeds=(0, 1), workdir=tmp_path)
    assert [run.certificate.method for run in found.runs.values()] == ["recursive"] * 2


def test_a_run_that_may_hold_rare_values_is_not_exported(tmp_path):
    output = tmp_path / "m.onnx"
    with pytest.raises(RpbError, match="rare values of the column 'payer'"):
        rpb_jax.export(FOLDER / "label_statistics", output, DATA / "payers.csv")
    with pytest.raises(RpbError, match="rare values of the column 'branch'"):
        rpb_jax.export(FOLDER / "aims", output, pd.read_csv(DATA / "loans.csv")[:60])
    with pytest.raises(RpbError, match=r"rare values of the column 'town'.*--dataset"):
        rpb_jax.export(FOLDER / "categories", output)
    assert not output.exists()
    assert rpb_jax.export(FOLDER / "aims", output, DATA / "loans.csv").rows == 900
    exported = rpb_jax.export(FOLDER / "categories", output, DATA / "towns.csv")
    assert exported.inputs == ("rooms", "town")


@pytest.mark.parametrize("name", released.PICKLED)
def test_a_pickled_run(name, tmp_path):
    run = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    assert_is_stored(run.certificate, name)
    assert_outputs(name, outputs(run, CASES[name].later))
    saved = run.save(tmp_path)
    verified = rpb_jax.verify(tmp_path, CASES[name].data)
    assert saved == dataclasses.replace(verified, alarms=())
    assert bool(verified.alarms) == (name in DOUBTS)


def test_a_pickled_certificate_and_estimator():
    certificate = pickle.loads((FOLDER / "certificate.pickle").read_bytes())
    assert certificate == rpb_jax.verify(FOLDER / "aims") and "96.5%" in str(certificate)
    estimator = pickle.loads((FOLDER / "estimator.pickle").read_bytes())
    rows = pd.read_csv(DATA / "loans.csv")[["income", "age"]]
    assert_outputs("estimator", estimator.predict_proba(rows))
    assert estimator.predict_set(rows).shape == (900, 2)
