"""Time and peak memory of whole commands, each in a process of its own."""

import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

import rpb_jax

PAPER_FLAGS = ("--preset=paper", "--stages=6")
# The child reports its own peak: a forked process would inherit this one's.
_REPORT = """
import atexit, sys
def peak():
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    print(status["VmHWM"].split()[0], status["RssFile"].split()[0], file=sys.stderr)
atexit.register(peak)
"""
_COMMAND = "import runpy; runpy.run_module('rpb_jax', run_name='__main__')"


def timed(code: str, *arguments: str) -> dict[str, Any]:
    """Runs Python with an empty compilation cache. Linux only."""
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", _REPORT + code, *arguments],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise RuntimeError(done.stderr)
    *lines, memory = done.stderr.splitlines()
    peak, mapped = (round(int(kilobytes) / 1e6, 2) for kilobytes in memory.split())
    result = {
        "seconds": round(time.perf_counter() - started, 2),
        "peak_gb": peak,
        "mapped_files_gb": mapped,
    }
    return result | {"phases": " ".join(line for line in lines if line.startswith("Took"))}


def train(*flags: str, keep_certificate: bool = False) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as workdir:
        result = timed(_COMMAND, "train", f"--workdir={workdir}", *flags)
        certificate = json.loads(pathlib.Path(workdir, "certificate.json").read_text())
    kept = {"certificate": certificate} if keep_certificate else {"bound": certificate["bound"]}
    return result | kept


def start_up() -> dict[str, Any]:
    return {
        "rpb --help": timed(_COMMAND, "--help")["seconds"],
        "import jax": timed("import jax")["seconds"],
        "import rpb_jax.bounds": timed("import rpb_jax.bounds")["seconds"],
        "rpb train": train(),
    }


def growth() -> dict[str, Any]:
    """A small dense network on memory-mapped images, with more examples, draws and epochs."""
    digits, rng, results = rpb_jax.data.load("mnist_sample"), np.random.default_rng(0), {}
    cases = ((60_000, 1, 1), (60_000, 10, 1), (60_000, 1, 5), (600_000, 1, 1))
    for n, draws, epochs in cases:
        with tempfile.TemporaryDirectory() as folder:
            rows = rng.integers(len(digits.y), size=n)
            # Copies of a few digits, told apart by faint noise: fit to time, not to certify.
            np.save(
                f"{folder}/x.npy",
                digits.x[rows] | rng.integers(2, size=(n, 28, 28, 1), dtype=np.uint8),
            )
            np.save(f"{folder}/y.npy", digits.y[rows])
            files = (f"--dataset={folder}/x.npy", f"--labels_file={folder}/y.npy")
            result = train(*files, "--model=mlp", f"--draws={draws}", f"--epochs={epochs}")
        del result["bound"]
        results[f"n = {n}, draws = {draws}, epochs = {epochs}"] = result
    return results
