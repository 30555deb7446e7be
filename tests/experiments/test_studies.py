"""A quick, seeded part of each experiment that goes through the whole library."""

import numpy as np
import pytest
from absl import app, flags
from absl.testing import flagsaver

import rpb_jax
from experiments import common, pipeline_validity
from experiments.paper import grid, tables
from experiments.presets import carrying, headline
from experiments.streams import validity
from rpb_jax.networks import Gaussian
from tests.helpers import QUICK, blobs, blobs_with_test


@pytest.fixture
def results(tmp_path):
    flags.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver(results=str(tmp_path), workdirs=str(tmp_path / "runs")):
        yield tmp_path


def test_whole_runs_hold_and_planted_faults_are_caught():
    rates = pipeline_validity.failure_rates("noise", 12, ["recursive", "uninformed", "holdout"])
    caught = {name for name, rate in rates.items() if pipeline_validity.too_often(rate, 12)}
    assert caught == set(pipeline_validity.FAULTS)


def test_the_known_risk_is_the_risk():
    centre, rng = pipeline_validity.CENTRES["signal"], np.random.default_rng(0)
    layer = {"kernel": np.array([[0, 1.0], [0.2, 0.3]]), "bias": np.array([0, 0.2])}
    x, y = pipeline_validity.draw_sample(centre, 1, n=400_000)
    kernels = layer["kernel"] + 0.3 * rng.normal(size=(len(y), 2, 2))
    logits = (
        np.einsum("ni,nik->nk", x, kernels) + layer["bias"] + 0.3 * rng.normal(size=(len(y), 2))
    )
    risk = pipeline_validity.true_risk(Gaussian.around({"Dense_0": layer}, 0.3), centre)
    assert np.mean(logits.argmax(1) != y) == pytest.approx(risk, abs=0.003)


def test_streams_hold_and_a_broken_accounting_is_caught():
    correct, broken = (validity.failure_rate(rule, 40) for rule in validity.ACCOUNTINGS.values())
    assert correct < validity.DELTA + validity.DELTA_MC < broken


def test_the_holdout_beside_tight_is_that_of_the_holdout_method():
    dataset, settings = rpb_jax.data.from_arrays(*blobs()), {"preset": "tight", "model": "linear"}
    beside = headline.holdout_of_warm_start(rpb_jax.train(dataset, **settings), dataset, 0)
    assert beside == pytest.approx(
        rpb_jax.train(dataset, method="holdout", **settings).certificate.bound
    )


def test_the_two_ends_of_gamma_make_tightest(finished_run):
    certificate = rpb_jax.verify(finished_run)
    ends = carrying.last_stage_by_gamma(certificate)
    assert min(ends["own"], ends["carried"]) == pytest.approx(certificate.tightest)


def test_shards_cover_the_grid_once():
    shards = [grid.chosen("", f"{index}/3") for index in range(3)]
    assert sorted(cell for shard in shards for cell in shard) == sorted(grid.chosen("", "0/1"))
    assert sum(map(len, shards)) == 70
    with pytest.raises(app.UsageError):
        grid.chosen("", "3/3")


def test_the_grid_skips_finished_cells_and_the_tables_say_what_was_not_run(results, monkeypatch):
    loads = []
    monkeypatch.setattr(common, "load", lambda name: loads.append(name) or blobs_with_test())
    monkeypatch.setitem(grid.ROWS, "T2", QUICK | {"stages": 2})
    with flagsaver.flagsaver(cells="^mnist/T2_seed[01]"):
        grid.main([])
        grid.main([])
    assert len(loads) == 2
    tables.main([])
    text = (results / "paper/tables.md").read_text(encoding="utf-8")
    assert text.count("## Table") == 11
    assert "| mnist T2 | 2 |" in text and "| mnist T4 | not run | – [0.104]" in text
