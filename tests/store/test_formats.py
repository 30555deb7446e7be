"""Directories that earlier releases wrote. They are never regenerated."""

import shutil

import jax
import pytest

import rpb_jax
from rpb_jax import RpbError, data
from tests import helpers
from tests.helpers import blobs, read_json

STORED = helpers.ROOT / "tests/runs"


def test_format_1_opens_and_measures_the_very_same_counts():
    run = rpb_jax.load_run(STORED / "format_1")
    assert run.certificate.tightest == read_json(STORED / "format_1/certificate.json")["tightest"]
    again = run.measure(helpers.blobs_with_test())
    assert [s.counts for s in again.stages] == [s.counts for s in run.certificate.stages]
    assert run.config.plan(600, 60) == run.plan
    x, y = blobs(5000, seed=3)
    assert (run.predict(jax.random.key(0), x) != y).mean() < run.certificate.tightest


def test_format_1_posteriors_are_not_measured_in_todays_order():
    run = rpb_jax.load_run(STORED / "format_1")
    sample = data.prepare(data.from_arrays(*blobs()))
    with pytest.raises(RpbError, match="in another order"):
        rpb_jax.measure(jax.random.key(0), run.plan, run.network, sample, run.posteriors)


def test_a_finished_run_of_format_1_is_shown_again_by_its_command(tmp_path):
    workdir = shutil.copytree(STORED / "format_1", tmp_path / "run")
    settings = {"stages": 2, "epochs": 10, "learning_rate": 0.3}
    run = rpb_jax.train(helpers.blobs_with_test(), "linear", workdir=workdir, **settings)
    assert run.certificate == rpb_jax.verify(STORED / "format_1")
    assert helpers.contents(workdir) == helpers.contents(STORED / "format_1")


@pytest.mark.parametrize("keep", ["everything", "run.json"])
@pytest.mark.slow
def test_an_unfinished_run_of_format_1_keeps_its_stages_and_is_finished(keep, tmp_path):
    shutil.copy(STORED / "format_1_interrupted/run.json", tmp_path)
    if keep == "everything":
        shutil.copytree(STORED / "format_1_interrupted", tmp_path, dirs_exist_ok=True)
    begun = helpers.contents(tmp_path)
    finished = [name for name in begun if name.startswith("posteriors/stage_")]
    assert len(finished) == (2 if keep == "everything" else 0)
    run = rpb_jax.train(blobs(), "linear", workdir=tmp_path, preset="tight")
    for name in finished:
        assert (tmp_path / name).read_bytes() == begun[name]
    if finished:  # Otherwise nothing was trained, and the run begins anew.
        assert helpers.contents(tmp_path)["run.json"] == begun["run.json"]
        assert run.certificate.stages[-1].counts.total == 9000
    assert rpb_jax.verify(tmp_path, blobs()) == run.certificate


@pytest.mark.parametrize("name", ["single", "randomized"])
def test_format_2_opens_and_measures_the_same_counts(name):
    workdir = STORED / "format_2" / name
    certificate = rpb_jax.verify(workdir, helpers.blobs_with_test())
    helpers.assert_states(certificate, workdir)
    x, y = blobs(5000, seed=3)
    predictions = rpb_jax.load_run(workdir).predict(jax.random.key(0), x)
    assert (predictions != y).mean() < certificate.tightest


def test_a_stream_of_format_2_opens_and_goes_on(tmp_path):
    workdir = shutil.copytree(helpers.ROOT / "tests/streams/format_2", tmp_path / "stream")
    before = rpb_jax.streams.verify(workdir)
    after = rpb_jax.streams.update_stored(workdir, blobs(200, seed=2), score_only=True)
    assert after.history[:-1] == before.history
    assert after.tightest <= before.tightest
