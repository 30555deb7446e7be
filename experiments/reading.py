"""Measures the time and memory of reading tables, and how they grow with a table's size.

Each case is a process of its own, which imports the package from a checkout. So an earlier release
can be measured on the same files.
"""

import functools
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from absl import app, flags

from experiments import common

_EARLIER = flags.DEFINE_string("earlier", None, "A checkout of an earlier release to compare with.")
_SHRINK = flags.DEFINE_integer("shrink", 1, "Divides the rows, to show that the command works.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "How often each case is measured.")

# Imports are no part of the time. Linux says the peak memory of this program alone, where the
# figure of `getrusage` would start from that of its parent.
_PROGRAM = """
import json, re, sys, time, warnings
import numpy, pyarrow.compute, pyarrow.csv
from rpb_jax import data

def read_peak_gigabytes():
    status = open("/proc/self/status").read()
    return int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) * 1024 / 1e9

warnings.simplefilter("ignore")
before = read_peak_gigabytes()
started = time.perf_counter()
dataset = data.load(sys.argv[1])
if sys.argv[2] == "encode":
    sample = data.prepare(dataset, bins=16, label_statistics=True, n_reserved=len(dataset.y) // 2)
    for start in range(0, len(sample.train), 1000):
        sample.rows.take(numpy.arange(start, min(start + 1000, len(sample.train))))
seconds = time.perf_counter() - started
print(json.dumps({"seconds": seconds, "gigabytes": read_peak_gigabytes() - before}))
"""


class Shape(NamedTuple):
    """A table whose columns are in turn amounts, counts, categories and dates."""

    rows: int = 50_000
    columns: int = 12
    classes: int = 10
    categories: int = 100
    decimals: int = 2


READ = {
    "4 columns": Shape(rows=1_000_000, columns=4),
    "12 columns": Shape(rows=1_000_000),
    "12 columns, amounts with 6 decimals": Shape(rows=1_000_000, decimals=6),
}
USUAL = Shape()
GROWN = {
    "usual": USUAL,
    "10 times the rows": Shape(rows=10 * USUAL.rows),
    "10 times the columns": Shape(columns=10 * USUAL.columns),
    "10 times the classes": Shape(classes=10 * USUAL.classes),
    "10 times the categories": Shape(categories=10 * USUAL.categories),
}
# Only reading the file, or also fitting an encoder and encoding all rows.
Work = Literal["read", "encode"]


def write_table(path: pathlib.Path, shape: Shape) -> None:
    """Writes a CSV file of this shape, with random values."""
    rng = np.random.default_rng(0)
    n = shape.rows // _SHRINK.value
    places = pa.array([f"place {i}" for i in range(shape.categories)])
    column_makers = (
        lambda: rng.normal(500, 100, n).round(shape.decimals),
        lambda: rng.poisson(20, n),
        lambda: places.take(rng.integers(shape.categories, size=n)),
        lambda: rng.integers(18_000, 20_000, n).astype("datetime64[D]"),
    )
    columns = {}
    for index in range(shape.columns):
        make_column = column_makers[index % len(column_makers)]
        columns[f"x{index}"] = make_column()
    columns["label"] = rng.integers(shape.classes, size=n)
    pyarrow.csv.write_csv(pa.table(columns), path)


def _run_program(path: pathlib.Path, work: Work, checkout: pathlib.Path) -> dict[str, float]:
    """Returns the seconds and gigabytes of the work on a file, with the package of a checkout."""
    command = [sys.executable, "-c", _PROGRAM, str(path), work]
    environment = os.environ | {"PYTHONPATH": os.path.abspath(checkout)}
    return json.loads(subprocess.check_output(command, env=environment, cwd=path.parent))


def measure_costs(shape: Shape, work: Work, checkouts: dict[str, pathlib.Path]) -> dict[str, Any]:
    """Returns the file's size, and each checkout's median costs. The checkouts take turns."""
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in checkouts}
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "table.csv")
        write_table(path, shape)
        result: dict[str, Any] = {"megabytes": round(path.stat().st_size / 1e6)}
        for _ in range(_ROUNDS.value):
            for name, checkout in checkouts.items():
                rounds[name].append(_run_program(path, work, checkout))
    for name, costs in rounds.items():
        result[name] = {
            "seconds": round(statistics.median(cost["seconds"] for cost in costs), 3),
            "gigabytes": round(statistics.median(cost["gigabytes"] for cost in costs), 3),
        }
    return result


def main(_: list[str]) -> None:
    """Stores the costs of reading the tables of `READ`, and of encoding those of `GROWN`."""
    results = common.Results("reading")
    results.read_or_compute("machine", common.describe_machine)
    checkouts = {"now": common.ROOT}
    if _EARLIER.value:
        checkouts["earlier"] = pathlib.Path(_EARLIER.value)
    for name, shape in READ.items():
        results.read_or_compute(name, functools.partial(measure_costs, shape, "read", checkouts))
    for name, shape in GROWN.items():
        results.read_or_compute(
            name, functools.partial(measure_costs, shape, "encode", {"now": common.ROOT})
        )


if __name__ == "__main__":
    app.run(main)
