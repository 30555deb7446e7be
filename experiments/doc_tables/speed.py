"""Tables of the time and memory that the package takes."""

import statistics
from collections.abc import Iterator
from typing import Any

from experiments.benchmark.speed import extrapolate_run
from experiments.doc_tables.stored import Rows, format_time, read_results
from experiments.tables import sources

_BASELINES = ("pytorch", "pacbb")
_COMMAND_TITLES = {
    "default_run": "`rpb train` with no flags, on 10,000 digits",
    "tight": "`tight`, MNIST",
    "whole_run": "`paper`, MNIST, T = 6",
    "later_train": "a later `train` in one process, under `fast`, on about 7,000 rows",
    "predict_one_row": "`predict` for one row, by one fixed network in a warm process",
}
_RELEASE_TITLES = {
    "release table": "`fast`, a table of 7,043 rows",
    "release mnist": "`fast`, MNIST",
    "release core_example": "the core's example, MNIST",
}


def tabulate_catboost_times() -> Rows:
    """The time of the default on each table of the benchmark, beside CatBoost's."""
    yield "table", "rows", "columns", "rpb_jax", "CatBoost", "times faster"
    for table in sources.TABLES:
        race = read_results("benchmark")[f"catboost {table}"]
        yield table, f"{race['rows']:,}", f"{race['columns']:,}", *_format_race(race)


def tabulate_release_times() -> Rows:
    """The time and the bound of three runs, beside those of the last release."""
    yield "run", "now", "0.4.0", "times faster", "`bound` now", "`bound` of 0.4.0"
    for part, title in _RELEASE_TITLES.items():
        race = read_results("benchmark")[part]
        yield title, *_format_race(race), race["bound"], race["rival_bound"]


def _format_race(race: dict[str, Any]) -> tuple[str, str, str]:
    """Each side's median time, and the speed-up."""
    ours = format_time(statistics.median(race["seconds"]))
    theirs = format_time(statistics.median(race["rival_seconds"]))
    return ours, theirs, f"{race['speedup']:.2f}"


def tabulate_baselines() -> Rows:
    """The time of each kind of work, beside those of the baselines."""
    yield "work", "rpb_jax", "its compiling", "PyTorch", "pacbb"
    for title, work in _list_timed_work():
        ours = work["seconds"]["rpb_jax"]
        theirs = [_format_baseline(work["seconds"].get(name), ours) for name in _BASELINES]
        yield title, format_time(ours), format_time(work["compile_seconds"]), *theirs

    ours, extrapolated = _read_whole_run()
    theirs = [_format_baseline(extrapolated.get(name), ours) for name in _BASELINES]
    yield "whole MNIST run, T = 6; others extrapolated", format_time(ours), "included", *theirs


def _format_baseline(seconds: float | None, our_seconds: float) -> str | None:
    """A baseline's time, and how many times ours that is. None if it was not installed."""
    if seconds is None:
        return None
    return f"{format_time(seconds)} ({seconds / our_seconds:.3g}×)"


def _list_timed_work() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the title and the stored timings of measuring and training, for each network."""
    results = read_results("benchmark")
    titles = {"measuring_draw": "measuring, a draw", "training_step": "training, a step"}
    for part, title in titles.items():
        for network in ("dense", "convolutional"):
            yield f"{title}, {network}", results[network][part]


def _read_whole_run() -> tuple[float, dict[str, float]]:
    """Returns the seconds of the paper's MNIST run, and each baseline's extrapolated seconds."""
    results = read_results("benchmark")
    ours = results["whole_run"]
    return ours["seconds"], extrapolate_run(results["dense"], ours["certificate"])


def tabulate_commands() -> Rows:
    """The time, memory and bound of whole commands."""
    results = read_results("benchmark")
    yield "command", "time", "peak memory", "`bound`"
    commands = {title: results[part] for part, title in _COMMAND_TITLES.items()}
    for size, result in results["growth"].items():
        if size != "machine":
            commands[f"`mlp` on a mapped file, {size}"] = result
    for title, result in commands.items():
        memory = f"{result['gigabytes']} GB" if "gigabytes" in result else None
        bound = result.get("certificate", {}).get("bound")
        yield title, format_time(result["seconds"]), memory, bound


def tabulate_verbs() -> Rows:
    """The cost of each command, on a small table and on a large one."""
    results = read_results("benchmark")
    yield "command", "7,043 rows", "a million rows", "peak memory, a million rows"
    for title, small in results["verbs small"].items():
        if title == "machine":
            continue
        large = results["verbs large"][title]
        times = format_time(small["seconds"]), format_time(large["seconds"])
        yield title, *times, f"{large['gigabytes']} GB"


def tabulate_sweeps() -> Rows:
    """The time of one sweep, beside that of its runs as separate commands."""
    yield "rows", "one sweep", "twelve commands"
    for part, rows in (("small_sweep", "1,000"), ("sweep", "7,043")):
        work = read_results("benchmark")[part]
        together = work["seconds"]
        apart = sum(work["seconds_of_commands"])
        yield rows, format_time(together), f"{format_time(apart)} ({apart / together:.1f}×)"
