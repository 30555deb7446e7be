"""The stored certificates of the paper's grid."""

import functools
import itertools
import statistics

import msgspec
import pytest

import rpb_jax
from experiments import common
from experiments.paper import grid, published
from rpb_jax import presets
from rpb_jax.certificates import Evidence, StageEvidence

N = 60_000


def stored(dataset, row):
    paths = (common.ROOT / "experiments/results/paper" / dataset).glob(f"{row}_seed*.json")
    return [msgspec.json.decode(path.read_bytes(), type=rpb_jax.Certificate) for path in paths]


@functools.cache
def recompute(dataset, row):
    """Each stored cell's certificate from its counts and KLs, under the preset's full plan."""
    settings = dict(grid.ROWS[row])
    problem = presets.Problem(name=dataset, n=N, input_shape=(28, 28, 1))
    preset = getattr(presets, settings.pop("preset"))(problem, settings.pop("method", "recursive"))
    plan = preset.with_settings(**settings).plan(N)
    return [
        rpb_jax.certify(plan, Evidence(tuple(StageEvidence(s.kl, s.counts) for s in cell.stages)))
        for cell in stored(dataset, row)
    ]


def mean_bound(dataset, row):
    return statistics.mean(certificate.bound for certificate in recompute(dataset, row))


ROWS_RUN = [row for row in itertools.product(common.DATA_DIRS, grid.ROWS) if stored(*row)]


@pytest.mark.parametrize(("dataset", "row"), ROWS_RUN)
def test_a_cell_is_what_its_counts_give_under_the_full_plan(dataset, row):
    for cell, again in zip(stored(dataset, row), recompute(dataset, row), strict=True):
        assert again.bound == pytest.approx(cell.bound, rel=1e-9)
        assert again.tightest == pytest.approx(cell.tightest, rel=1e-9)
        assert cell.test_error < again.tightest


@pytest.mark.parametrize(("dataset", "row"), ROWS_RUN)
def test_a_bound_is_near_the_papers_or_below_it(dataset, row):
    assert mean_bound(dataset, row) <= published.OVERALL[dataset][row][-1] + 0.02


@pytest.mark.parametrize("dataset", common.DATA_DIRS)
def test_the_recursion_improves_with_more_stages(dataset):
    bounds = [mean_bound(dataset, row) for row in ("uninformed", "T2", "T4", "T6")]
    assert bounds == sorted(bounds, reverse=True)


@pytest.mark.slow
def test_the_papers_recipe_gains_from_stages_when_it_is_run_today():
    def bound(**settings):
        return rpb_jax.train("mnist_sample", "linear", preset="paper", **settings).certificate.bound

    assert bound(stages=4) + 0.05 < bound(method="uninformed") < 0.9
