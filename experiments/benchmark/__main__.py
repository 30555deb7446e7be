"""Runs the benchmark, or parts of it, and replaces their stored results. Keep the machine idle."""

import functools
from collections.abc import Callable
from typing import Any

from absl import app, flags

from experiments import common
from experiments.benchmark import cost, speed

_partial = functools.partial
# Cheapest first. All but the parts from `speed` time the checkout that PYTHONPATH names.
_PARTS: dict[str, Callable[[], dict[str, Any]]] = {
    "core_example": cost.core_on_mnist,
    "table": cost.table,
    "table_hold_out": _partial(cost.table, "--preset=tight", "--method=holdout"),
    "predict_table": cost.predict_table,
    "predict_one_row": _partial(cost.warm_on_table, "predict_one_row"),
    "second_train": _partial(cost.warm_on_table, "second_train"),
    "small_sweep": _partial(cost.sweep, 1000),
    "sweep": cost.sweep,
    "dense_step": _partial(cost.warm, "dense_step"),
    "convolutional_step": _partial(cost.warm, "convolutional_step"),
    "start_up": cost.start_up,
    "inverses": speed.inverses,
    "fast": cost.on_mnist,
    "tight_short": _partial(cost.on_mnist, "--preset=tight", "--epochs=4"),
    "paper_short": _partial(cost.on_mnist, *cost.PAPER_FLAGS, "--epochs=5"),
    "growth": cost.growth,
    "million_rows": cost.million_rows,
    "dense": _partial(speed.compare, "dense"),
    "convolutional": _partial(speed.compare, "convolutional"),
    "tight": _partial(cost.on_mnist, "--preset=tight"),
    "whole_run": _partial(cost.on_mnist, *cost.PAPER_FLAGS),
}
_CHOSEN = flags.DEFINE_list("parts", list(_PARTS), "The parts to run.")


def main(_: list[str]) -> None:
    if unknown := set(_CHOSEN.value) - set(_PARTS):
        raise app.UsageError(f"There is no part {unknown.pop()}: choose from {', '.join(_PARTS)}.")
    results = common.Results("benchmark")
    for part in _CHOSEN.value:
        results.write(part, _PARTS[part]() | {"machine": common.machine()})


if __name__ == "__main__":
    app.run(main)
