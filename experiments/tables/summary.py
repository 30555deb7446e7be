"""The manual's tables from the benchmark's stored results."""

import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from experiments import common
from experiments.tables import sources

_RECURSIONS = {
    "tight": "`tight`",
    "three_stages": "three stages",
    "three_stages_carried": "three stages, γ = 1",
    "fast": "`fast`",
}


def _stored(name: str = "benchmark") -> dict[str, Any]:
    return json.loads((common.ROOT / f"experiments/results/tables/{name}.json").read_text())


def _means(wanted: str = "tight") -> dict[str, dict[str, Any]]:
    """For each table that one way was run on, its figures as means over the seeds."""
    stored, means = _stored(), {}
    for table in sources.TABLES:
        if runs := [run for name, run in stored.items() if name.split()[:2] == [table, wanted]]:
            numbers = [field for field, value in runs[0].items() if isinstance(value, int | float)]
            means[table] = {field: statistics.mean(run[field] for run in runs) for field in numbers}
            means[table]["seeds"] = len(runs)
    return means


def table_ratios() -> Iterator[Sequence[Any]]:
    halves = {"tuning half": ("tuning",), "untouched half": ("untouched",)}
    halves["all"] = ("tuning", "untouched")
    yield "", *halves
    ours = _means()
    for title, above, way, below in (
        ("bound: hold-out over CatBoost", "holdout", "catboost", "bound"),
        ("bound: `tight` over CatBoost", "bound", "catboost", "bound"),
        ("true error: hold-out over CatBoost", "holdout_test_error", "catboost", "test_error"),
        ("bound: hold-out over scikit-learn, plain tables", "holdout", "rival", "bound"),
        ("true error: `tight` over hold-out", "test_error", "tight", "holdout_test_error"),
    ):
        ratios = {name: ours[name][above] / other[below] for name, other in _means(way).items()}
        parts = (
            [ratios[t] for t in ratios if sources.TABLES[t].half in h] for h in halves.values()
        )
        yield title, *(f"{statistics.geometric_mean(values):.3f}" for values in parts)


def table_bounds() -> Iterator[Sequence[Any]]:
    ways = "scikit-learn", "CatBoost", "hold-out", "`tight`"
    yield "table", "half", "rows given", *ways, "first chunk", "core-seconds: CatBoost, `tight`"
    rivals, catboost = _means("rival"), _means("catboost")
    for name, ours in _means().items():
        held_out = {"bound": ours["holdout"], "test_error": ours["holdout_test_error"]}
        cells = (
            f"{way['bound']:.4f} ({way['test_error']:.4f})" if way else "–"
            for way in (rivals.get(name), catboost[name], held_out, ours)
        )
        about = name, sources.TABLES[name].half, f"{ours['rows']:,}"
        seconds = ", ".join(f"{way['cpu_seconds']:.0f}" for way in (catboost[name], ours))
        yield *about, *cells, f"{ours['first_chunk'] / ours['rows']:.0%}", seconds


def table_public() -> Iterator[Sequence[Any]]:
    yield "table", "public columns", "CatBoost", "hold-out", "declared", "`tight`", "declared"
    catboost = _means("catboost")
    default = _means()
    for name, declared in _means("public").items():
        columns = str(sources.TABLES[name].public).split(",")
        bounds = (way[field] for field in ("holdout", "bound") for way in (default[name], declared))
        yield name, ", ".join(f"`{column}`" for column in columns), catboost[name]["bound"], *bounds


def table_ablation() -> Iterator[Sequence[Any]]:
    stored = {tuple(name.split(": ")): run for name, run in _stored("ablation").items()}
    tables, variants = (list(dict.fromkeys(names)) for names in zip(*stored, strict=True))
    yield "bound", *tables, "over the preset"
    for variant in variants:
        bounds = [stored[table, variant]["bound"] for table in tables]
        ratios = (stored[t, variant]["bound"] / stored[t, variants[0]]["bound"] for t in tables)
        yield variant, *bounds, f"{statistics.geometric_mean(ratios):.3f}"


def table_recursions() -> Iterator[Sequence[Any]]:
    ways = [_means(way) for way in _RECURSIONS]
    yield "table", *_RECURSIONS.values()
    for name, table in ways[0].items():
        if all(name in way and way[name]["seeds"] == table["seeds"] for way in ways):
            yield name, *(way[name]["bound"] for way in ways)
