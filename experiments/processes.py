"""Measures the time and memory of one command of `rpb`, in a process of its own."""

import os
import subprocess
import sys
import time
from collections.abc import Container, Sequence


def measure_command(arguments: Sequence[str], statuses: Container[int]) -> dict[str, float]:
    """The cost of a process that finds nothing compiled. It must end with one of `statuses`."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "rpb_jax", *arguments],
        env={**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in statuses:
        raise SystemExit(f"rpb {' '.join(arguments)} ended with {process.returncode}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "gigabytes": round(peak_bytes / 1e9, 2),
    }
