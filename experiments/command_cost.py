"""What the studies of a command's cost share: writing a large file, and measuring a process.

Measuring needs Linux.
"""

import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

CLASSES = pa.array(["repaid", "late", "default"])
_CLASS_SHARES = (0.9, 0.07, 0.03)
_BLOCK_ROWS = 250_000
_CHECKOUT = pathlib.Path(__file__).resolve().parent.parent
# The child reports its own peak memory. What the system reports for it starts from its parent's.
_REPORT_PEAK = """
import atexit, runpy, sys
def report_peak():
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    print(status["VmHWM"].split()[0], file=sys.stderr)
atexit.register(report_peak)
"""
# With these a process would not start as it does for a user who has just installed the package.
_UNUSUAL_VARIABLES = ("PYTHONDONTWRITEBYTECODE", "JAX_COMPILATION_CACHE_DIR", "RPB_CACHE_DIR")


class Cost(NamedTuple):
    """What a process took, with its peak memory, and what it printed."""

    seconds: float
    cpu_seconds: float
    gigabytes: float
    printed: str

    def to_json(self) -> dict[str, float]:
        """The three figures."""
        return {name: getattr(self, name) for name in ("seconds", "cpu_seconds", "gigabytes")}


def draw_classes(rng: np.random.Generator, n: int) -> np.ndarray:
    """Draws n indices into `CLASSES`, most of which are the first."""
    return rng.choice(len(CLASSES), n, p=_CLASS_SHARES)


def change_classes(rng: np.random.Generator, classes: np.ndarray, rate: float) -> np.ndarray:
    """Returns the indices, with each moved on to the next class at this rate."""
    is_changed = rng.random(len(classes)) < rate
    return (classes + is_changed) % len(CLASSES)


def write_large_csv(
    path: pathlib.Path, rows: int, draw_block: Callable[[np.random.Generator, np.ndarray], pa.Table]
) -> None:
    """Writes a table that `draw_block` makes piece by piece, from the numbers of a piece's rows.

    The whole is never in memory.
    """
    rng = np.random.default_rng(0)
    with open(path, "wb") as file:
        for start in range(0, rows, _BLOCK_ROWS):
            row_numbers = np.arange(start, min(start + _BLOCK_ROWS, rows))
            options = pyarrow.csv.WriteOptions(include_header=start == 0)
            pyarrow.csv.write_csv(draw_block(rng, row_numbers), file, options)


def measure_command(
    arguments: Sequence[str],
    statuses: Container[int] = (0,),
    *,
    script: pathlib.Path | None = None,
    checkout: pathlib.Path = _CHECKOUT,
    cache: str | None = None,
) -> Cost:
    """Runs `rpb` in an empty folder, as a process of its own.

    Args:
      arguments: Its command and flags.
      statuses: The exit statuses that are expected. Any other ends the study.
      script: A Python file to run in place of `rpb`.
      checkout: The folder from which `rpb_jax` is imported.
      cache: A folder of compiled programs that several commands share. By default nothing is
        compiled yet.
    """
    start = "runpy.run_module('rpb_jax', run_name='__main__')"
    if script is not None:
        start = f"runpy.run_path({str(script)!r}, run_name='__main__')"
    usual = {name: value for name, value in os.environ.items() if name not in _UNUSUAL_VARIABLES}
    with tempfile.TemporaryDirectory() as folder:
        environment = usual | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": cache or folder}
        cpu_before = _count_cpu_seconds_of_children()
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", _REPORT_PEAK + start, *arguments],
            env=environment,
            cwd=folder,
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - started
    if done.returncode not in statuses:
        raise SystemExit(f"{' '.join(arguments)} ended with {done.returncode}:\n{done.stderr}")
    peak_kilobytes = int(done.stderr.splitlines()[-1])
    return Cost(
        seconds=round(seconds, 2),
        cpu_seconds=round(_count_cpu_seconds_of_children() - cpu_before, 2),
        gigabytes=round(peak_kilobytes / 1e6, 2),
        printed=done.stdout,
    )


def _count_cpu_seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system
