"""Runs the benchmark, or parts of it, and replaces their stored results. Keep the machine idle."""

import pathlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from absl import app, flags

from experiments import common
from experiments.benchmark import cost, races, speed, verbs
from experiments.tables import sources

_PATTERN = flags.DEFINE_string("parts", "", "A regular expression for the parts to run.")
_RELEASE = flags.DEFINE_string(
    "release", None, "A checkout of the last release, for the parts that race against it."
)


def list_parts() -> dict[str, Callable[[], dict[str, Any]]]:
    """The function that measures each part, by its name."""
    parts: dict[str, Callable[[], dict[str, Any]]] = {
        "default_run": cost.measure_training,
        "predict_one_row": partial(cost.measure_in_warm_process, "predict_one_row"),
        "later_train": partial(cost.measure_in_warm_process, "later_train"),
        "small_sweep": partial(cost.measure_sweep, 1000),
        "sweep": cost.measure_sweep,
        "verbs small": verbs.measure_on_customers,
        "verbs large": verbs.measure_on_orders,
        "growth": cost.measure_growth,
        "dense": partial(speed.time_network, "dense"),
        "convolutional": partial(speed.time_network, "convolutional"),
        "tight": partial(cost.measure_on_mnist, "--preset=tight"),
        "whole_run": partial(cost.measure_on_mnist, *cost.PAPER_FLAGS),
    }
    for table in sources.TABLES:
        parts[f"catboost {table}"] = partial(races.race_catboost, table)
    if _RELEASE.value is not None:
        race = partial(races.race_checkout, checkout=pathlib.Path(_RELEASE.value).resolve())
        parts["release table"] = partial(race, partial(cost.measure_on_table, "--preset=fast"))
        parts["release mnist"] = partial(race, cost.measure_on_mnist)
        parts["release core_example"] = partial(race, cost.measure_core_example)
    return parts


def main(_: list[str]) -> None:
    parts = list_parts()
    chosen = [name for name in parts if re.search(_PATTERN.value, name)]
    if not chosen:
        raise app.UsageError(f"--parts matches none of these: {', '.join(parts)}.")
    results = common.Results("benchmark")
    for name in chosen:
        results.write(name, parts[name]() | {"machine": common.describe_machine()})


if __name__ == "__main__":
    app.run(main)
