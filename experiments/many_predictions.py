"""Measures the CPU time and memory of `rpb certify` on a large CSV file."""

import functools
import os
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from absl import app, flags

from experiments import common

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


def cost(arguments: list[str], expected_status: int) -> dict[str, Any]:
    """Of a whole process that finds nothing compiled."""
    process = subprocess.Popen(
        [sys.executable, "-m", "rpb_jax", "certify", *arguments],
        env={**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != expected_status:
        raise SystemExit(f"rpb certify {' '.join(arguments)} ended with {process.returncode}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds = usage.ru_utime + usage.ru_stime
    return {"cpu_seconds": round(seconds, 1), "gigabytes": round(peak_bytes / 1e9, 2)}


def main(_: list[str]) -> None:
    results = common.Results("many_predictions")
    with tempfile.TemporaryDirectory() as folder:
        write_table(path := pathlib.Path(folder, "scored.csv"), ROWS.value)
        size = {"rows": ROWS.value, "megabytes": round(path.stat().st_size / 1e6)}
        results.entry("setting", lambda: size | common.machine())
        for number, (name, (own, status)) in enumerate(CASES.items()):
            arguments = [f"--workdir={folder}/{number}", f"--dataset={path}", *own]
            results.entry(name, functools.partial(cost, arguments, status))


if __name__ == "__main__":
    app.run(main)
