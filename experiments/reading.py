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
from typing import Any, NamedTuple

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

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e9

warnings.simplefilter("ignore")
before, started = peak(), time.perf_counter()
dataset = data.load(sys.argv[1])
if sys.argv[2] == "encode":
    sample = data.prepare(dataset, bins=16, label_statistics=True, n_reserved=len(dataset.y) // 2)
    for start in range(0, len(sample.train), 1000):
        sample.rows.take(numpy.arange(start, min(start + 1000, len(sample.train))))
print(json.dumps({"seconds": time.perf_counter() - started, "gigabytes": peak() - before}))
"""


class Shape(NamedTuple):
    """A table whose columns are in turn amounts, counts, categories and dates."""

    rows: int = 50_000
    columns: int = 12
    classes: int = 10
    categories: int = 100
    decimals: int = 2


READ = {
    "4 columns": Shape(1_000_000, columns=4),
    "12 columns": Shape(1_000_000),
    "12 columns, amounts with 6 decimals": Shape(1_000_000, decimals=6),
}
GROWN = {"usual": Shape()} | {
    f"10 times the {name}": Shape()._replace(**{name: 10 * getattr(Shape(), name)})
    for name in ("rows", "columns", "classes", "categories")
}


def write_table(path: pathlib.Path, shape: Shape) -> None:
    rng, n = np.random.default_rng(0), shape.rows // _SHRINK.value
    names = pa.array([f"place {i}" for i in range(shape.categories)])
    kinds = (
        lambda: rng.normal(500, 100, n).round(shape.decimals),
        lambda: rng.poisson(20, n),
        lambda: names.take(rng.integers(shape.categories, size=n)),
        lambda: rng.integers(18_000, 20_000, n).astype("datetime64[D]"),
    )
    columns = {f"x{i}": kinds[i % len(kinds)]() for i in range(shape.columns)}
    pyarrow.csv.write_csv(pa.table(columns | {"label": rng.integers(shape.classes, size=n)}), path)


def costs(shape: Shape, work: str, checkouts: dict[str, Any]) -> dict[str, Any]:
    """For each checkout, the medians of some rounds that are taken in turns."""
    with tempfile.TemporaryDirectory() as folder:
        write_table(path := pathlib.Path(folder, "table.csv"), shape)

        def once(checkout: Any) -> dict[str, float]:
            command = [sys.executable, "-c", _PROGRAM, str(path), work]
            environment = os.environ | {"PYTHONPATH": os.path.abspath(checkout)}
            return json.loads(subprocess.check_output(command, env=environment, cwd=folder))

        rounds = [{who: once(at) for who, at in checkouts.items()} for _ in range(_ROUNDS.value)]
        return {"megabytes": round(path.stat().st_size / 1e6)} | {
            who: {k: round(statistics.median(r[who][k] for r in rounds), 3) for k in found}
            for who, found in rounds[0].items()
        }


def main(_: list[str]) -> None:
    results, now = common.Results("reading"), {"now": common.ROOT}
    results.entry("machine", common.machine)
    both = now | ({"earlier": _EARLIER.value} if _EARLIER.value else {})
    for name, shape in READ.items():
        results.entry(name, functools.partial(costs, shape, "read", both))
    for name, shape in GROWN.items():
        results.entry(name, functools.partial(costs, shape, "encode", now))


if __name__ == "__main__":
    app.run(main)
