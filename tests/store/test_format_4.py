"""All kinds of directories and pickles of format 4. They are never regenerated."""

import pickle
import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import RpbError, networks, streams
from tests.helpers import assert_states, contents, read_json, shown_and_measured_again
from tests.store import format_4_runs as released
from tests.store.format_4_runs import CASES, DATA, FOLDER
from tests.store.released_runs import outputs

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")


def assert_outputs(name, found):
    np.testing.assert_allclose(found, released.stored_outputs(name), rtol=1e-3, atol=1e-4)


def assert_is_stored(certificate, name):
    stored = read_json(FOLDER / name / "certificate.json")
    assert (certificate.n, certificate.tightest) == (stored["n"], stored["tightest"])
    assert certificate.format_version == 4


def copy_of(name, tmp_path):
    return shutil.copytree(FOLDER / name, tmp_path / name)


@pytest.mark.parametrize("name", CASES)
def test_a_run_verifies_counts_and_predicts_the_same(name):
    case = CASES[name]
    run = rpb_jax.load_run(FOLDER / name)
    assert_states(run.certificate, FOLDER / name)
    given = case.own("loss", "test_file")
    assert_is_stored(rpb_jax.verify(FOLDER / name, case.data, **given), name)
    again = run.measure(case.data, **given)
    assert [s.counts for s in again.stages] == [s.counts for s in run.evidence.stages]
    assert again.mean_network == run.evidence.mean_network
    assert_outputs(name, outputs(run, case.later))


@pytest.mark.parametrize(
    "name", ["subgroups", "copies_once", "handful_of_copies", "rownames", "own_learner"]
)
def test_the_command_of_a_run_shows_it_again_and_measures_it_if_that_was_cut_short(name, tmp_path):
    run, resumed = shown_and_measured_again(CASES[name], copy_of(name, tmp_path), FOLDER / name)
    assert resumed.evidence.confusions == run.evidence.confusions
    assert resumed.certificate.tightest == pytest.approx(run.certificate.tightest)
    assert rpb_jax.verify(tmp_path / name).tightest == resumed.certificate.tightest


@pytest.mark.parametrize("name", [*released.INTERRUPTED, "interrupted_learner"])
def test_an_interrupted_run_keeps_its_stage_its_encoder_and_its_rows(name, tmp_path):
    workdir = copy_of(name, tmp_path)
    case = released.INTERRUPTED.get(name, released.INTERRUPTED_LEARNER)
    run = rpb_jax.train(case.data, workdir=workdir, **case.settings)
    for file in ("posteriors/stage_1.npz", "run.json", "preprocessing.json"):
        assert contents(workdir)[file] == contents(FOLDER / name)[file]
    assert run.certificate.n == read_json(FOLDER / name / "run.json")["plan"]["n"]
    assert rpb_jax.verify(workdir, case.data).tightest == run.certificate.tightest


def test_a_run_that_was_made_step_by_step():
    model = networks.MLP(2, ())
    assert_is_stored(rpb_jax.verify(FOLDER / "steps", DATA / "loans.csv", model), "steps")
    run = rpb_jax.load_run(FOLDER / "steps", model)
    assert_outputs("steps", outputs(run, DATA / "loans.csv"))
    assert run.measure(DATA / "loans.csv", jax.random.key(3)).stages == run.evidence.stages


@pytest.mark.parametrize("name", released.PREDICTIONS)
def test_stored_predictions(name, tmp_path):
    workdir = copy_of(name, tmp_path)
    file, settings = released.PREDICTIONS[name]
    assert_states(rpb_jax.verify(workdir), workdir)
    assert_is_stored(rpb_jax.verify(workdir, DATA / file), name)
    assert_is_stored(rpb_jax.certify_predictions(DATA / file, workdir=workdir, **settings), name)
    assert contents(workdir) == contents(FOLDER / name)


def test_a_stream_goes_on(tmp_path):
    workdir = copy_of("stream", tmp_path)
    before = streams.verify(workdir)
    assert_states(before, workdir)
    assert_outputs("stream", outputs(streams.load(workdir), DATA / "batch_3.csv"))
    with pytest.raises(RpbError, match="those of batch 2"):
        streams.update_stored(workdir, DATA / "batch_2.csv")
    after = streams.update_stored(workdir, DATA / "batch_3.csv")
    assert after.history[:-1] == before.history
    assert streams.verify(workdir) == after


def test_a_sweep_is_shown_again_without_training(tmp_path):
    workdir = copy_of("sweep", tmp_path)
    found = rpb_jax.sweep(DATA / "loans.csv", workdir=workdir, **released.SWEEP)
    row, paid = found.best
    assert contents(row.folder) == contents(FOLDER / "sweep" / row.folder.relative_to(workdir))
    assert rpb_jax.verify(row.folder, DATA / "loans.csv").tightest == paid.tightest


def test_seeds(tmp_path):
    workdir = copy_of("seeds", tmp_path)
    runs = rpb_jax.train_seeds(DATA / "loans.csv", workdir=workdir, **released.SEEDS)
    assert (runs.best_seed, runs.confidence) == (0, 0.965)
    assert contents(workdir) == contents(FOLDER / "seeds")


@pytest.mark.parametrize("name", released.PICKLED)
def test_a_pickled_run(name, tmp_path):
    run = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    assert_is_stored(run.certificate, name)
    assert_outputs(name, outputs(run, CASES[name].later))
    assert run.save(tmp_path).tightest == rpb_jax.verify(tmp_path, CASES[name].data).tightest


@pytest.mark.parametrize(
    "file, name", [("certificate", "subgroups"), ("predictions_certificate", "predictions_handful")]
)
def test_a_pickled_certificate(file, name):
    certificate = pickle.loads((FOLDER / f"{file}.pickle").read_bytes())
    assert certificate == rpb_jax.verify(FOLDER / name)
    assert str(certificate) == str(rpb_jax.verify(FOLDER / name))


def test_a_pickled_estimator():
    estimator = pickle.loads((FOLDER / "estimator.pickle").read_bytes())
    rows = pd.read_csv(DATA / "handful.csv")[["income", "debt"]]
    assert_outputs("estimator", estimator.predict_proba(rows))
    assert estimator.certificate_.n == len(rows)
