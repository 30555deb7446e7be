"""The manual's tables from the benchmark's stored results."""

import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from experiments import common

_RECURSIONS = {
    "tight": "`tight`",
    "three_stages": "three stages",
    "three_stages_carried": "three stages, γ = 1",
    "fast": "`fast`",
}


def _stored() -> dict[str, Any]:
    return json.loads((common.ROOT / "experiments/results/tables/benchmark.json").read_text())


def _means(wanted: str = "tight") -> dict[str, dict[str, Any]]:
    """For each table, one way's figures as means over the seeds. The rival's start "rival_"."""
    stored, runs = _stored(), {}
    for name, ours in stored.items():
        table, way, _, seed = name.split()
        if way == wanted:
            rival = stored[f"{table} rival seed {seed}"]
            both = ours | {f"rival_{field}": rival[field] for field in ("bound", "test_error")}
            runs.setdefault(table, []).append(both)
    return {
        table: {
            field: statistics.mean(run[field] for run in seeds)
            for field in seeds[0].keys() - {"half"}
        }
        | {"half": seeds[0]["half"], "seeds": len(seeds)}
        for table, seeds in runs.items()
    }


def table_ratios() -> Iterator[Sequence[Any]]:
    halves = {"tuning half": ("tuning",), "untouched half": ("untouched",)}
    halves["all"] = ("tuning", "untouched")
    yield "", *halves
    for title, above, below in (
        ("bound: `tight` over the rival", "bound", "rival_bound"),
        ("bound: hold-out over the rival", "holdout", "rival_bound"),
        ("true error: `tight` over the rival", "test_error", "rival_test_error"),
        ("true error: `tight` over hold-out", "test_error", "holdout_test_error"),
    ):
        ratios = (
            [table[above] / table[below] for table in _means().values() if table["half"] in half]
            for half in halves.values()
        )
        yield title, *(f"{statistics.geometric_mean(values):.3f}" for values in ratios)


def table_bounds() -> Iterator[Sequence[Any]]:
    ways = (f"{way}: bound (true error)" for way in ("rival", "`tight`", "hold-out"))
    yield "table", "half", "rows given", *ways, "first chunk", "last KL"
    pairs = ("rival_bound", "rival_test_error"), ("bound", "test_error")
    for name, table in _means().items():
        cells = (
            f"{table[bound]:.4f} ({table[error]:.4f})"
            for bound, error in (*pairs, ("holdout", "holdout_test_error"))
        )
        about = name, table["half"], f"{table['rows']:,}"
        share = f"{table['first_chunk'] / table['rows']:.0%}"
        yield *about, *cells, share, f"{table['kl']:.2f}"


def table_recursions() -> Iterator[Sequence[Any]]:
    ways = [_means(way) for way in _RECURSIONS]
    yield "table", *_RECURSIONS.values()
    for name, table in ways[0].items():
        if all(name in way and way[name]["seeds"] == table["seeds"] for way in ways):
            yield name, *(way[name]["bound"] for way in ways)
