"""Whole processes against a rival's, in turns, so that a slow minute of the machine hits both."""

import functools
import json
import math
import pathlib
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

from experiments.benchmark import cost
from experiments.command_cost import measure_command
from experiments.tables import sources

# Runs a process, and gives its `seconds` and its `certificate`.
Contender = Callable[..., dict[str, Any]]

# A race against CatBoost starts no further round after so many rounds or seconds.
_MOST_ROUNDS = 5
_ENOUGH_SECONDS = 60
# Two releases may differ by less than two runs of one do, so their race takes longer.
_ROUNDS_AGAINST_A_CHECKOUT = 15
_CATBOOST = pathlib.Path(__file__).with_name("catboost_process.py")


def race_catboost(table: str) -> dict[str, Any]:
    """The default of `rpb train` on one of the benchmark's tables, against CatBoost's."""
    source = sources.TABLES[table]
    x, y, _, _ = sources.split_table(table, seed=0)
    options = source.declarations() | {"text_columns": source.text}
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    with tempfile.TemporaryDirectory() as folder:
        file = cost.TableFile(f"{folder}/{table}.csv", source.label)
        x.assign(**{source.label: y}).to_csv(file.path, index=False)
        ours = functools.partial(cost.measure_training, *file.flags, *flags)
        theirs = functools.partial(_measure_catboost, file, source.text)
        race = _race(ours, theirs, _MOST_ROUNDS, _ENOUGH_SECONDS)
    return race | {"rows": len(y), "columns": x.shape[1]}


def race_checkout(contender: Contender, checkout: pathlib.Path) -> dict[str, Any]:
    """One of the measurements of `cost` with this version of the package, against another's."""
    theirs = functools.partial(contender, checkout=checkout)
    return _race(contender, theirs, _ROUNDS_AGAINST_A_CHECKOUT)


def _measure_catboost(file: cost.TableFile, text_column: str | None) -> dict[str, Any]:
    arguments = [file.path, file.label]
    if text_column is not None:
        arguments.append(text_column)
    process = measure_command(arguments, script=_CATBOOST)
    return process.to_json() | {"certificate": json.loads(process.printed)}


def _race(
    ours: Contender, theirs: Contender, most_rounds: int, enough_seconds: float = math.inf
) -> dict[str, Any]:
    """The seconds of each round, each side's bound, and the median of the rounds' speed-ups."""
    seconds: list[float] = []
    rival_seconds: list[float] = []
    while len(seconds) < most_rounds and sum(seconds + rival_seconds) < enough_seconds:
        our_run = ours()
        their_run = theirs()
        seconds.append(our_run["seconds"])
        rival_seconds.append(their_run["seconds"])
    speedups = [rival / own for own, rival in zip(seconds, rival_seconds, strict=True)]
    return {
        "speedup": round(statistics.median(speedups), 2),
        "seconds": seconds,
        "rival_seconds": rival_seconds,
        "bound": our_run["certificate"]["bound"],
        "rival_bound": their_run["certificate"]["bound"],
    }
