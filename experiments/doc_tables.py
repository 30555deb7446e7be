"""Rewrites the tables of measured figures in the README and the manual from the stored results."""

import functools
import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from absl import app

from experiments import common, core_tables
from experiments.benchmark.speed import extrapolated_run
from experiments.bound_studies.outcome import FAULT
from experiments.gpu import summary as gpu_summary
from experiments.inspection.summary import refusals
from experiments.paper import published
from experiments.replacement import tables as replacement
from experiments.tables import sources, summary

Rows = Iterable[Sequence[Any]]
_MARKED = re.compile(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*")
_NAMES = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST"}


def _stored(name: str) -> dict[str, Any]:
    return json.loads((common.ROOT / f"experiments/results/{name}.json").read_text())


def _over_seeds(preset: str, dataset: str, field: str) -> list[float]:
    cells = _stored("presets/headline").items()
    return [cell[field] for name, cell in cells if name.startswith(f"{preset} {dataset} seed")]


def _time(seconds: float) -> str:
    for unit, size in (("h", 3600), ("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def headline() -> Rows:
    yield "", *_NAMES.values()
    yield (
        "the paper's best bound (T = 8)",
        *(f"{published.OVERALL[d]['neurips_T8'][2]}" for d in _NAMES),
    )
    for title, preset, field in (
        ("`--preset=fast`: the same accounting, `bound`", "fast", "bound"),
        ("`--preset=tight --classifier=single`", "tight", "tightest"),
        ("`--preset=tight --method=holdout`", "tight", "holdout"),
    ):
        yield title, *(statistics.mean(_over_seeds(preset, d, field)) for d in _NAMES)


_PAPER_ROWS = {
    "uninformed": "uninformed prior",
    "informed": "informed prior",
    "informed_excess": "informed prior, excess loss",
    **{f"T{stages}": f"recursive, T = {stages}" for stages in (2, 4, 6)},
    "neurips_T8": "recursive, T = 8, final version's recipe",
}


def paper_cells(rows: Iterable[str] = tuple(_PAPER_ROWS)) -> Rows:
    yield "mean bound (seeds) [the paper's]", *_NAMES.values()
    for row in rows:
        yield _PAPER_ROWS[row], *(_beside_the_paper(dataset, row) for dataset in _NAMES)


def reproduced() -> Rows:
    return paper_cells(("uninformed", "T2", "T4", "T6"))


def _beside_the_paper(dataset: str, row: str) -> str:
    paths = (common.ROOT / "experiments/results/paper" / dataset).glob(f"{row}_seed*.json")
    cells = [json.loads(path.read_text()) for path in paths]
    bounds, mark = [c["bound"] for c in cells], "†" * any(c["format_version"] == 1 for c in cells)
    ours = f"{statistics.mean(bounds):.3f}{mark} ({len(bounds)})" if bounds else "not run"
    return f"{ours} [{published.OVERALL[dataset][row][-1]:.3f}]"


def presets() -> Rows:
    fields = ("bound", "tightest", "test_error", "holdout", "holdout_test_error")
    titles = ("bound", "tightest", "test error", "hold-out", "its test error")
    yield "preset", "data", "seeds", *titles
    for preset, shown in (("fast", 3), ("tight", 5)):
        for dataset, title in _NAMES.items():
            means = [statistics.mean(_over_seeds(preset, dataset, f)) for f in fields[:shown]]
            seeds = len(_over_seeds(preset, dataset, "bound"))
            yield f"`{preset}`", title, seeds, *means, *[None] * (len(fields) - shown)


def _timed_work() -> Iterable[tuple[str, dict[str, Any]]]:
    results = _stored("benchmark")
    for part, title in (
        ("measuring_draw", "measuring, a draw"),
        ("training_step", "training, a step"),
    ):
        for network in ("dense", "convolutional"):
            yield f"{title}, {network}", results[network][part]


def _whole_run() -> tuple[float, dict[str, float]]:
    """The seconds of the paper's MNIST run, and the baselines' extrapolated ones."""
    results = _stored("benchmark")
    ours = results["whole_run"]
    return ours["seconds"], extrapolated_run(results["dense"], ours["certificate"])


def speed_headline() -> Rows:
    yield "work", "times faster"
    for name, work in _timed_work():
        yield f"{name}, against plain PyTorch", f"{work['speedup']['pytorch']:.3g}"
    ours, theirs = _whole_run()
    whole = theirs["pytorch"] / ours
    yield "the paper's MNIST run, T = 6, against PyTorch's extrapolated time", f"{whole:.3g}"


def speed() -> Rows:
    yield (
        "work",
        "rpb_jax",
        "its compiling",
        "PyTorch",
        "pacbb",
        "share of the matrix rate: rpb_jax, PyTorch",
    )
    for name, work in _timed_work():
        times, ratios, shares = work["seconds"], work["speedup"], work["share_of_matrix_rate"]
        others = [
            f"{_time(times[o])} ({ratios[o]:.3g}×)" if o in times else None
            for o in ("pytorch", "pacbb")
        ]
        rates = f"{shares['rpb_jax']:.0%}, {shares['pytorch']:.1%}"
        yield name, _time(times["rpb_jax"]), _time(work["compile_seconds"]), *others, rates
    ours, theirs = _whole_run()
    others = [
        f"{_time(theirs[o])} ({theirs[o] / ours:.3g}×), extrapolated" if o in theirs else None
        for o in ("pytorch", "pacbb")
    ]
    yield "whole MNIST run, T = 6", _time(ours), "included", *others, None


def inverses() -> Rows:
    yield "a million kl inverses", "rpb_jax", "its compiling", "a loop of SciPy's `brentq`"
    for dtype in ("float32", "float64"):
        work = _stored("benchmark")["inverses"][dtype]
        ours, theirs = (_time(1e6 * work["seconds"][who]) for who in ("rpb_jax", "scipy"))
        yield (
            dtype,
            ours,
            _time(work["compile_seconds"]),
            f"{theirs} ({work['speedup']['scipy']:.0f}×)",
        )


_TIMED = {
    "table": "`fast`, a table of 7,043 rows",
    "table_hold_out": "`tight` with the hold-out, that table",
    "predict_table": "`rpb predict`, that table",
    "second_train": "a second `train` in one process, on 100 more rows of that table",
    "predict_one_row": "`predict` for one row, by one fixed network in a warm process",
    "core_example": "the core's example, MNIST",
    "fast": "`fast`, MNIST",
    "tight": "`tight`, MNIST",
    "whole_run": "`paper`, MNIST, T = 6",
}


def cost() -> Rows:
    results = _stored("benchmark")
    growth = {name: result for name, result in results["growth"].items() if name != "machine"}
    commands = {
        "the default run": results["start_up"]["rpb train"],
        **{title: results[part] for part, title in _TIMED.items() if part in results},
        **{f"`mlp` on a mapped file, {name}": result for name, result in growth.items()},
    }
    yield "command", "time", "peak memory", "`bound`"
    for name in ("rpb --help", "import jax", "import rpb_jax.bounds"):
        yield f"`{name}`", _time(results["start_up"][name]), None, None
    for name, result in commands.items():
        memory = f"{result['peak_gb']} GB" if "peak_gb" in result else None
        yield name, _time(result["seconds"]), memory, result.get("certificate", {}).get("bound")


def streams() -> Rows:
    points = (5000, 15000, 30000, 60000)
    yield "preset", *(f"after {n:,}" for n in points), "CPU seconds for an update"
    for name, curve in _stored("streams/mnist").items():
        at = map(curve["n"].index, points)
        cells = (f"{curve['tightest'][i]:.4f} ({curve['test_error'][i]:.4f})" for i in at)
        yield f"`{name}`", *cells, f"{statistics.median(curve['cpu_seconds']):.1f}"


def _failures(outcomes: dict[str, Any], problem: str = "") -> Rows:
    """The header has the usual number of samples and the allowed rate, and a row its exceptions."""

    def terms(outcome: dict[str, Any]) -> str:
        samples = f"of {outcome['samples']}" if outcome["samples"] else "exactly"
        return f"{samples}, {outcome['allowed']:.3g} allowed"

    cases = {name: outcome for name, outcome in outcomes.items() if name.startswith(problem)}
    usual = statistics.mode(map(terms, cases.values()))
    yield "case", f"false ({usual})"
    for name, outcome in cases.items():
        exception = "" if terms(outcome) == usual else f" ({terms(outcome)})"
        yield name.removeprefix(problem), f"{outcome['rate']:.3g}{exception}"


def worst_cases() -> Rows:
    return _failures(_stored("bound_studies/validity"), "worst cases: ")


def claim_validity() -> Rows:
    return _failures(_stored("bound_studies/validity"), "claims: ")


def toolbox_validity() -> Rows:
    by_kind: dict[tuple[str, str], list[float]] = {}
    for title, outcome in _stored("bound_studies/validity").items():
        problem, _, name = title.partition(": ")
        if problem not in ("worst cases", "claims"):
            honest = "test-set bounds" if problem == "one classifier" else "PAC-Bayes bounds"
            kind = name if name.startswith(FAULT) else honest
            by_kind.setdefault((kind, f"{outcome['allowed']:.3g}"), []).append(outcome["rate"])
    yield "", "allowed", "cases", "highest rate"
    for (kind, allowed), rates in by_kind.items():
        yield kind, allowed, len(rates), f"{max(rates):.3g}"


def stream_validity() -> Rows:
    return _failures(_stored("streams/validity"))


def pipeline_validity() -> Rows:
    cases = _stored("pipeline_validity").values()
    return _failures({name: outcome for case in cases for name, outcome in case.items()})


def threshold_validity() -> Rows:
    yield "case", "false", "allowed"
    for case in _stored("threshold_validity").values():
        for name, outcome in case.items():
            title = name.rpartition(" (")[0] or name
            yield title, f"{outcome['rate']:.3g}", f"{outcome['allowed']:.3g}"


def serving() -> Rows:
    stored = _stored("serving")
    seeds = [name.split()[-1] for name in stored if name.startswith("abstaining")]
    yield "Banking77", *(f"seed {seed}" for seed in seeds)
    for title, study, field, form in (
        ("share answered at 2% error, certified", "abstaining", "certified_share", ".1%"),
        ("share answered on the test file", "abstaining", "test_share", ".1%"),
        ("error among those answers", "abstaining", "test_error", ".2%"),
        ("coverage of the sets for 98%, on the test file", "label_sets", "coverage", ".2%"),
        ("their mean size", "label_sets", "size", ".2f"),
        ("that of MAPIE's at the same coverage", "label_sets", "mapie_size", ".2f"),
    ):
        yield title, *(format(stored[f"{study} seed {seed}"][field], form) for seed in seeds)


def exports() -> Rows:
    tables = [run for name, run in _stored("serving").items() if name.startswith("export")]
    yield "tables", "rows", "labels that differ from those of `predict`"
    yield len(tables), *(f"{sum(run[f] for run in tables):,}" for f in ("rows", "differing"))


def million_rows() -> Rows:
    yield "a million rows", "time", "peak memory"
    for command in ("train", "predict", "check"):
        work = _stored("benchmark")["million_rows"][command]
        yield f"`rpb {command}`", _time(work["seconds"]), f"{work['peak_gb']} GB"


def many_predictions() -> Rows:
    cases = _stored("many_predictions")
    setting = cases.pop("setting")
    yield f"{setting['rows']:,} rows, {setting['megabytes']} MB", "CPU time", "peak memory"
    for name, case in cases.items():
        yield name, _time(case["cpu_seconds"]), f"{case['gigabytes']:.1f} GB"


def reading() -> Rows:
    yield "", "time", "memory", "time in 0.3.0", "memory in 0.3.0"
    for name, case in _stored("reading").items():
        if "earlier" in case:
            yield f"{name}, {case['megabytes']} MB", *_cost(case["now"]), *_cost(case["earlier"])


def growing() -> Rows:
    yield "", "time", "memory"
    for name, case in _stored("reading").items():
        if name == "usual" or name.startswith("10 times"):
            yield name, *_cost(case["now"])


def _cost(case: dict[str, float]) -> tuple[str, str]:
    return _time(case["seconds"]), f"{case['gigabytes']:.2f} GB"


def models() -> Rows:
    stored = _stored("models")
    yield "", "ViT, certified", "its test error", "ResNet, certified", "its test error"
    ways = {"fast": "`fast`", "tight": "`tight`", "holdout": "hold-out", "ordinary": "ordinary"}
    for way, title in ways.items():
        cells = [stored.get(f"{model} {way}", {}) for model in ("ViT", "ResNet")]
        yield title, *(cell.get(field) for cell in cells for field in ("tightest", "test_error"))


def pretrained() -> Rows:
    runs: dict[tuple[str, str], dict[str, list[Any]]] = {}
    for name, run in _stored("pretrained").items():
        data, features, way, _ = name.split("; ")
        runs.setdefault((data, features), {}).setdefault(way, []).append(run)

    def over_seeds(seeds: Sequence[Any], field: str) -> str | None:
        values = [run[field] for run in seeds if run[field] is not None]
        if not values:
            return None
        return f"{statistics.mean(values):.4f} [{min(values):.4f}, {max(values):.4f}]"

    yield "data", "features", "seeds", "`tight`", "hold-out", "`fast`", "test error"
    columns = (("tight", "tightest"), ("holdout", "tightest"), ("fast", "bound"))
    for problem, ways in runs.items():
        bounds = (over_seeds(ways.get(way, ()), field) for way, field in columns)
        yield *problem, len(ways["tight"]), *bounds, over_seeds(ways["tight"], "test_error")


def _regression(table: str, way: str, field: str) -> float:
    runs = _stored("regression").items()
    return statistics.fmean(run[field] for name, run in runs if name.startswith(f"{table} {way} "))


def regression_ratios() -> Rows:
    tables = sources.REGRESSIONS
    halves = {h: [t for t in tables if tables[t].half == h] for h in ("tuning", "untouched")}
    yield "", *(f"{half} tables" for half in halves), "all"
    for title, above, below in (
        ("hold-out: bound over its true error", ("holdout", "bound"), ("holdout", "test_error")),
        ("bound: hold-out over the trees", ("holdout", "bound"), ("trees", "bound")),
        ("true error: hold-out over the trees", ("holdout", "test_error"), ("trees", "test_error")),
    ):
        ratios = {t: _regression(t, *above) / _regression(t, *below) for t in tables}
        parts = ([ratios[t] for t in part] for part in (*halves.values(), tables))
        yield title, *(f"{statistics.geometric_mean(part):.3f}" for part in parts)


def regression_bounds() -> Rows:
    ways = {"trees": "trees", "holdout": "hold-out", "fast": "`fast`"}
    titles = (f"{title}: bound (true error)" for title in ways.values())
    yield "table", "half", "rows given", "best constant", *titles
    for table, source in sources.REGRESSIONS.items():
        mean = functools.partial(_regression, table)
        cells = (f"{mean(way, 'bound'):.4f} ({mean(way, 'test_error'):.4f})" for way in ways)
        rows = f"{mean('trees', 'rows'):,.0f}"
        yield table, source.half, rows, mean("holdout", "baseline"), *cells


def good_prior() -> Rows:
    sizes: dict[str, list[Any]] = {}
    for name, sample in _stored("presets/good_prior").items():
        sizes.setdefault(name.partition(",")[0], []).append(sample)
    yield "", "its own test bound", "`fast`", "`tight`", "hold-out", "which serves it untouched in"
    for size, samples in sizes.items():
        ways = ("own", "fast", "single", "holdout")
        means = (statistics.fmean(sample[way] for sample in samples) for way in ways)
        yield size, *means, f"{sum(s['serves_untouched'] for s in samples)} of {len(samples)}"


def sweeps() -> Rows:
    yield "rows", "one sweep", "twelve commands"
    for part, rows in (("small_sweep", "1,000"), ("sweep", "7,043")):
        work = _stored("benchmark")[part]
        ours, apart = work["seconds"], sum(work["seconds_of_commands"])
        yield rows, _time(ours), f"{_time(apart)} ({apart / ours:.1f}×)"


def unsampled() -> Rows:
    yield "B₈ on MNIST", "every layer sampled", "the last layer unsampled"
    for name, run in _stored("paper/unsampled").items():
        yield name, run["bound"][-1], run["unsampled_bound"][-1]


TABLES: dict[str, Callable[[], Rows]] = {
    table.__name__: table
    for table in (
        headline,
        models,
        reproduced,
        paper_cells,
        presets,
        core_tables.core_transformer,
        core_tables.core_measuring,
        core_tables.core_memory,
        summary.table_ratios,
        summary.table_bounds,
        summary.table_public,
        summary.table_recursions,
        summary.table_ablation,
        gpu_summary.gpu_runs,
        gpu_summary.gpu_core,
        gpu_summary.gpu_blocks,
        speed_headline,
        speed,
        inverses,
        cost,
        streams,
        worst_cases,
        claim_validity,
        toolbox_validity,
        stream_validity,
        pipeline_validity,
        threshold_validity,
        serving,
        exports,
        million_rows,
        pretrained,
        many_predictions,
        replacement.replacement_labels,
        replacement.replacement_validity,
        replacement.replacement_cost,
        refusals,
        reading,
        growing,
        regression_ratios,
        regression_bounds,
        good_prior,
        sweeps,
        unsampled,
    )
}


def filled(text: str) -> str:
    """The text, with the table after each mark written anew."""

    def cell(value: Any) -> str:
        return "–" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)

    def table(match: re.Match[str]) -> str:
        header, *rows = TABLES[match[2]]()
        lines = (
            f"| {' | '.join(map(cell, row))} |\n" for row in (header, ["---"] * len(header), *rows)
        )
        return match[1] + "".join(lines)

    return _MARKED.sub(table, text)


def main(_: list[str]) -> None:
    for page in (common.ROOT / "README.md", *(common.ROOT / "docs").rglob("*.md")):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    app.run(main)
