"""Measures the CPU time and memory of `rpb certify` on a large CSV file."""

import functools
import pathlib
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
from absl import app, flags

from experiments import common
from experiments.processes import measure_command

ROWS = flags.DEFINE_integer("rows", 10_000_000, "The rows of the file.")
_BLOCK = 250_000
_CLASSES = pa.array(["repaid", "late", "default"])
_EVERYTHING = [
    "--prediction_columns=new,old",
    "--metrics=recall,precision,false_positive_rate,balanced_error",
    "--subgroup_columns=region",
]
# The flags, and the exit status that they should lead to.
CASES = {
    "one model": (["--prediction_columns=new"], 0),
    "two models, all metrics, 20 subgroups": (_EVERYTHING, 0),
    "the same in groups of four rows": ([*_EVERYTHING, "--group_column=branch"], 0),
    "refusing a subgroup for every four rows": ([_EVERYTHING[0], "--subgroup_columns=branch"], 1),
}


def write_table(path: pathlib.Path, rows: int) -> None:
    """In blocks, since a child's peak memory starts from that of this process."""
    rng = np.random.default_rng(0)
    with open(path, "wb") as file:
        for start in range(0, rows, _BLOCK):
            ids = np.arange(start, min(start + _BLOCK, rows))
            y = rng.choice(3, len(ids), p=[0.9, 0.07, 0.03])
            new, old = ((y + (rng.random(len(y)) < error)) % 3 for error in (0.05, 0.06))
            named = {"label": y, "new": new, "old": old}
            columns = {name: _CLASSES.take(column) for name, column in named.items()}
            columns |= {"id": ids, "branch": ids // 4, "region": rng.integers(20, size=len(y))}
            options = pyarrow.csv.WriteOptions(include_header=not start)
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def main(_: list[str]) -> None:
    results = common.Results("many_predictions")
    with tempfile.TemporaryDirectory() as folder:
        write_table(path := pathlib.Path(folder, "scored.csv"), ROWS.value)
        size = {"rows": ROWS.value, "megabytes": round(path.stat().st_size / 1e6)}
        results.entry("setting", lambda: size | common.machine())
        for number, (name, (own, status)) in enumerate(CASES.items()):
            arguments = ["certify", f"--workdir={folder}/{number}", f"--dataset={path}", *own]
            results.entry(name, functools.partial(measure_command, arguments, [status]))


if __name__ == "__main__":
    app.run(main)
