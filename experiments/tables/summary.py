"""The manual's tables from the benchmark's stored results."""

import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from experiments import common
from experiments.tables import sources

# The halves of the benchmark that each column of the ratios is over.
_HALVES = {
    "tuning half": ("tuning",),
    "untouched half": ("untouched",),
    "all": ("tuning", "untouched"),
}


class _Ratio(NamedTuple):
    """A row of ratios: a figure of the way "tight", over a figure of some way."""

    title: str
    numerator: str
    way: str
    denominator: str


_RATIOS = (
    _Ratio("bound: hold-out over CatBoost", "holdout", "catboost", "bound"),
    _Ratio("bound: `tight` over CatBoost", "bound", "catboost", "bound"),
    _Ratio("true error: hold-out over CatBoost", "holdout_test_error", "catboost", "test_error"),
    _Ratio("bound: hold-out over scikit-learn, plain tables", "holdout", "rival", "bound"),
    _Ratio("true error: `tight` over hold-out", "test_error", "tight", "holdout_test_error"),
)


def _read_results(name: str) -> dict[str, dict[str, Any]]:
    """The stored entries of "benchmark" or "ablation"."""
    return json.loads((common.ROOT / f"experiments/results/tables/{name}.json").read_text())


def _average_seeds(way: str) -> dict[str, dict[str, float]]:
    """For each table that this way was run on, its mean figures, and the number of "seeds"."""
    stored = _read_results("benchmark")
    means = {}
    for table in sources.TABLES:
        runs = [run for name, run in stored.items() if name.split()[:2] == [table, way]]
        if not runs:
            continue
        numbers = [field for field, value in runs[0].items() if isinstance(value, int | float)]
        means[table] = {field: statistics.mean(run[field] for run in runs) for field in numbers}
        means[table]["seeds"] = len(runs)
    return means


def _format_geometric_mean(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.3f}"


def _format_bound_and_error(figures: dict[str, float] | None) -> str:
    if figures is None:
        return "–"
    return f"{figures['bound']:.4f} ({figures['test_error']:.4f})"


def tabulate_ratios() -> Iterator[Sequence[object]]:
    """Bounds and errors over those of the rivals, as geometric means over each half's tables."""
    yield "", *_HALVES
    ours = _average_seeds("tight")
    for ratio in _RATIOS:
        by_table = {
            table: ours[table][ratio.numerator] / theirs[ratio.denominator]
            for table, theirs in _average_seeds(ratio.way).items()
        }
        cells = []
        for halves in _HALVES.values():
            tables = [table for table in by_table if sources.TABLES[table].half in halves]
            cells.append(_format_geometric_mean([by_table[table] for table in tables]))
        yield ratio.title, *cells


def tabulate_bounds_on_tables() -> Iterator[Sequence[object]]:
    """For each table, every way's bound with its true error."""
    ways = "scikit-learn", "CatBoost", "hold-out", "`tight`"
    yield "table", "half", "rows given", *ways, "first chunk"
    scikit_learn = _average_seeds("rival")
    catboost = _average_seeds("catboost")
    for table, ours in _average_seeds("tight").items():
        held_out = {"bound": ours["holdout"], "test_error": ours["holdout_test_error"]}
        yield (
            table,
            sources.TABLES[table].half,
            f"{ours['rows']:,}",
            _format_bound_and_error(scikit_learn.get(table)),
            _format_bound_and_error(catboost[table]),
            _format_bound_and_error(held_out),
            _format_bound_and_error(ours),
            f"{ours['first_chunk'] / ours['rows']:.0%}",
        )
