"""A quick, seeded part of each experiment that goes through the whole library."""

import pytest
from absl import app, flags
from absl.testing import flagsaver

import rpb_jax
from experiments import common
from experiments.paper import grid, tables
from experiments.presets import warm_start
from tests.helpers import QUICK, blobs_with_test


@pytest.fixture
def results(tmp_path):
    flags.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver(results=str(tmp_path), workdirs=str(tmp_path / "runs")):
        yield tmp_path


@pytest.mark.slow
def test_the_holdout_beside_tight_is_that_of_the_holdout_method():
    dataset = rpb_jax.data.from_arrays(*blobs_with_test())
    single = rpb_jax.train(dataset, preset="tight", classifier="single")
    holdout = rpb_jax.train(dataset, preset="tight", method="holdout").certificate
    assert warm_start.measure_holdout_of_warm_start(single, dataset) == pytest.approx(
        {"holdout": holdout.bound, "holdout_test_error": holdout.test_error}
    )


def test_shards_cover_the_grid_once():
    shards = [grid.choose_cells("", f"{index}/3") for index in range(3)]
    whole = grid.choose_cells("", "0/1")
    assert sorted(cell for shard in shards for cell in shard) == sorted(whole)
    assert sum(map(len, shards)) == 70
    with pytest.raises(app.UsageError):
        grid.choose_cells("", "3/3")


def test_the_grid_skips_finished_cells_and_the_tables_say_what_was_not_run(results, monkeypatch):
    loads = []
    monkeypatch.setattr(common, "load", lambda name: loads.append(name) or blobs_with_test())
    monkeypatch.setitem(grid.ROWS, "T2", QUICK | {"stages": 2})
    with flagsaver.flagsaver(cells="^mnist/T2_seed[01]"):
        grid.main([])
        grid.main([])
    assert loads == ["mnist"]
    tables.main([])
    text = (results / "paper/tables.md").read_text(encoding="utf-8")
    assert text.count("## Table") == 11
    assert "| mnist T2 | 2 |" in text and "| mnist T4 | not run | – [0.104]" in text
