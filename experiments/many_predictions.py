"""Measures the CPU time and memory of `rpb certify` on a large CSV file."""

import functools
import pathlib
import tempfile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from absl import app, flags

from experiments import command_cost, common
from experiments.command_cost import CLASSES

_ROWS = flags.DEFINE_integer("rows", 10_000_000, "The rows of the file.")


class Case(NamedTuple):
    """Flags of `rpb certify`, and the exit status that they should lead to."""

    flags: list[str]
    status: int = 0


_TWO_MODELS = "--prediction_columns=new,old"
_EVERYTHING = [
    _TWO_MODELS,
    "--metrics=recall,precision,false_positive_rate,balanced_error",
    "--subgroup_columns=region",
]
CASES = {
    "one model": Case(["--prediction_columns=new"]),
    "two models, all metrics, 20 subgroups": Case(_EVERYTHING),
    "the same in groups of four rows": Case([*_EVERYTHING, "--group_column=branch"]),
    "refusing a subgroup for every four rows": Case(
        [_TWO_MODELS, "--subgroup_columns=branch"], status=1
    ),
}


def draw_scored_rows(rng: np.random.Generator, row_numbers: np.ndarray) -> pa.Table:
    """Draws labels and two models' answers, in 20 regions and in branches of four rows."""
    labels = command_cost.draw_classes(rng, len(row_numbers))
    new = command_cost.change_classes(rng, labels, rate=0.05)
    old = command_cost.change_classes(rng, labels, rate=0.06)
    columns = {
        "label": CLASSES.take(labels),
        "new": CLASSES.take(new),
        "old": CLASSES.take(old),
        "id": row_numbers,
        "branch": row_numbers // 4,
        "region": rng.integers(20, size=len(row_numbers)),
    }
    return pa.table(columns)


def _measure_case(arguments: list[str], status: int) -> dict[str, float]:
    return command_cost.measure_command(arguments, [status]).to_json()


def main(_: list[str]) -> None:
    """Writes the large file, and stores the cost of each of `CASES` on it."""
    results = common.Results("many_predictions")
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "scored.csv")
        command_cost.write_large_csv(path, _ROWS.value, draw_scored_rows)
        size = {"rows": _ROWS.value, "megabytes": round(path.stat().st_size / 1e6)}
        results.read_or_compute("setting", lambda: size | common.describe_machine())
        for number, (name, case) in enumerate(CASES.items()):
            arguments = [
                "certify",
                f"--workdir={folder}/{number}",
                f"--dataset={path}",
                *case.flags,
            ]
            results.read_or_compute(name, functools.partial(_measure_case, arguments, case.status))


if __name__ == "__main__":
    app.run(main)
