"""Tables of the bounds that runs and streams reach on real data."""

import json
import statistics
from collections.abc import Sequence
from typing import Any

from experiments.doc_tables.stored import RESULTS, Rows, read_results
from experiments.paper import published
from experiments.tables import sources

_DATASET_TITLES = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST"}
_PAPER_ROW_TITLES = {
    "uninformed": "uninformed prior",
    "informed": "informed prior",
    "informed_excess": "informed prior, excess loss",
    "T2": "recursive, T = 2",
    "T4": "recursive, T = 4",
    "T6": "recursive, T = 6",
    "neurips_T8": "recursive, T = 8, final version's recipe",
}


def tabulate_presets() -> Rows:
    """All mean figures of the presets on the two sets of images."""
    titles = ("bound", "tightest", "test error", "hold-out", "its test error")
    yield "preset", "data", "seeds", *titles
    for preset in ("fast", "tight"):
        for dataset, title in _DATASET_TITLES.items():
            runs = read_preset_runs(preset, dataset)
            own = [_average(runs, field) for field in ("bound", "tightest", "test_error")]
            if preset == "tight":
                holdout = [_average(runs, "holdout"), _average(runs, "holdout_test_error")]
            else:
                holdout = [None, None]
            yield f"`{preset}`", title, len(runs), *own, *holdout


def read_preset_runs(preset: str, dataset: str) -> list[dict[str, Any]]:
    """Returns the stored runs of a preset on a set of images, one for each seed."""
    runs = read_results("presets/headline")
    return [run for name, run in runs.items() if name.startswith(f"{preset} {dataset} seed")]


def _average(runs: Sequence[dict[str, Any]], field: str) -> float:
    return statistics.mean(run[field] for run in runs)


def tabulate_paper_cells() -> Rows:
    """Our bounds beside the paper's."""
    yield "mean bound (seeds) [the paper's]", *_DATASET_TITLES.values()
    for row, title in _PAPER_ROW_TITLES.items():
        cells = [_format_paper_cell(dataset, row) for dataset in _DATASET_TITLES]
        yield title, *cells


def read_paper_runs(dataset: str, row: str) -> list[dict[str, Any]]:
    """Returns the stored certificates of one cell of the paper's table, one for each seed."""
    paths = (RESULTS / "paper" / dataset).glob(f"{row}_seed*.json")
    return [json.loads(path.read_bytes()) for path in paths]


def _format_paper_cell(dataset: str, row: str) -> str:
    """Writes "mean bound (seeds) [the paper's]"."""
    theirs = published.OVERALL[dataset][row][-1]
    runs = read_paper_runs(dataset, row)
    if not runs:
        return f"not run [{theirs:.3f}]"
    return f"{_average(runs, 'bound'):.3f} ({len(runs)}) [{theirs:.3f}]"


def tabulate_unsampled() -> Rows:
    """The last bound of the paper's runs, as certified and with each slip of the authors' code."""
    yield "the last bound on MNIST", "certified", "the last layer unsampled", "1.5δ"
    for name, run in read_results("paper/unsampled").items():
        overspent = run["overspent_bound"][-1] if "overspent_bound" in run else None
        yield name, run["bound"][-1], run["unsampled_bound"][-1], overspent


def tabulate_streams() -> Rows:
    """A stream's bound on MNIST as examples arrive, with the test error in brackets."""
    sizes = (5000, 15000, 30000, 60000)
    yield "preset", *(f"after {n:,}" for n in sizes)
    for preset, curve in read_results("streams/mnist").items():
        updates = [curve["n"].index(n) for n in sizes]
        cells = [f"{curve['tightest'][i]:.4f} ({curve['test_error'][i]:.4f})" for i in updates]
        yield f"`{preset}`", *cells


def tabulate_pretrained() -> Rows:
    """The bounds behind each frozen backbone."""
    runs_by_problem: dict[tuple[str, str], dict[str, list[dict[str, Any]]]] = {}
    for name, run in read_results("pretrained").items():
        dataset, features, way, _ = name.split("; ")
        runs_by_way = runs_by_problem.setdefault((dataset, features), {})
        runs_by_way.setdefault(way, []).append(run)

    yield "data", "features", "seeds", "hold-out", "`tight`", "its test error"
    for (dataset, features), runs_by_way in runs_by_problem.items():
        tight = runs_by_way["tight"]
        bounds = [_average(runs, "tightest") for runs in (runs_by_way["holdout"], tight)]
        yield dataset, features, len(tight), *bounds, _average(tight, "test_error")


def tabulate_regression_ratios() -> Rows:
    """Geometric means of ratios, over each half of the regression tables and over all."""
    tables = sources.REGRESSIONS
    tuning = [table for table, source in tables.items() if source.half == "tuning"]
    untouched = [table for table, source in tables.items() if source.half == "untouched"]
    yield "", "tuning tables", "untouched tables", "all"
    for title, numerator, denominator in (
        ("hold-out: bound over its true error", ("holdout", "bound"), ("holdout", "test_error")),
        ("bound: hold-out over the trees", ("holdout", "bound"), ("trees", "bound")),
        ("true error: hold-out over the trees", ("holdout", "test_error"), ("trees", "test_error")),
    ):
        ratios = {
            table: _average_regression(table, *numerator) / _average_regression(table, *denominator)
            for table in tables
        }
        cells = []
        for part in (tuning, untouched, tables):
            mean = statistics.geometric_mean([ratios[table] for table in part])
            cells.append(f"{mean:.3f}")
        yield title, *cells


def _average_regression(table: str, way: str, field: str) -> float:
    """Returns the mean over the seeds of one figure of one way on a regression table."""
    runs = read_results("regression")
    seeds = [run for name, run in runs.items() if name.startswith(f"{table} {way} ")]
    return _average(seeds, field)
