"""Time and peak memory of whole commands, each in a process of its own.

The processes start in an empty folder, so they time the installed package, or the checkout that
PYTHONPATH names.
"""

import contextlib
import itertools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import rpb_jax
from experiments import common
from experiments.benchmark import warm_process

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


def _script(name: str) -> str:
    """Code that runs a file of `experiments`."""
    path = str(pathlib.Path(common.__file__).parent / name)
    return f"import runpy; runpy.run_path({path!r}, run_name='__main__')"


def timed(code: str, *arguments: str, cache: str | None = None) -> dict[str, Any]:
    """Runs Python with this compilation cache or an empty one; keeps its last line. Linux only."""
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", _REPORT + code, *arguments],
            env=environment | {"JAX_COMPILATION_CACHE_DIR": cache or f"{folder}/cache"},
            cwd=folder,
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(done.stderr)
    *lines, memory = done.stderr.splitlines()
    peak, mapped = (round(int(kilobytes) / 1e6, 2) for kilobytes in memory.split())
    return {
        "seconds": round(seconds, 2),
        "peak_gb": peak,
        "mapped_files_gb": mapped,
        "phases": " ".join(line for line in lines if line.startswith("Took")),
        "printed": done.stdout.strip().rpartition("\n")[2],
    }


def train(*flags: str) -> dict[str, Any]:
    """The cost of `rpb train`, with its bounds and the sizes of its stages."""
    with tempfile.TemporaryDirectory() as workdir:
        result = timed(_COMMAND, "train", f"--workdir={workdir}", *flags)
        full = json.loads(pathlib.Path(workdir, "certificate.json").read_text())
    del result["printed"]
    stages = [{name: stage[name] for name in ("n_train", "n_eval")} for stage in full["stages"]]
    certificate = {name: full[name] for name in ("bound", "tightest", "n")}
    return result | {"certificate": certificate | {"stages": stages}}


def on_mnist(*flags: str) -> dict[str, Any]:
    """`rpb train` on all of MNIST."""
    return train("--dataset=mnist", *_where_mnist_is(), *flags)


def core_on_mnist() -> dict[str, Any]:
    """The example that uses nothing but the core."""
    result = timed(_script("core_example.py"), *_where_mnist_is())
    bounds = json.loads(result.pop("printed"))["bounds"]
    return result | {"certificate": {"bound": bounds[-1]}}


def _where_mnist_is() -> tuple[str, ...]:
    folder = common.DATA_DIRS["mnist"].value
    return () if folder is None else (f"--data_dir={os.path.abspath(folder)}",)


def table(*flags: str) -> dict[str, Any]:
    """`rpb train` on a table of 7,043 customers."""
    with _table_file() as (_, table_flags):
        return train(*table_flags, *flags)


def sweep(rows: int | None = None) -> dict[str, Any]:
    """Twelve runs on that table, or on its first rows: as one sweep, and as twelve commands.

    Each side starts with an empty compilation cache, which its commands share.
    """
    rates, seeds = ("0.01", "0.02", "0.03", "0.05"), ("0", "1", "2")
    with _table_file(rows) as (_, flags), tempfile.TemporaryDirectory() as folder:
        grid = f"--vary=learning_rate={','.join(rates)}", f"--seeds={','.join(seeds)}"
        swept = timed(_COMMAND, "sweep", f"--workdir={folder}/sweep", *flags, *grid)
        each = (
            (f"--workdir={folder}/{rate}_{seed}", f"--learning_rate={rate}", f"--seed={seed}")
            for rate, seed in itertools.product(rates, seeds)
        )
        commands = [timed(_COMMAND, "train", *flags, *own, cache=f"{folder}/cache") for own in each]
    del swept["printed"]
    return swept | {"seconds_of_commands": [command["seconds"] for command in commands]}


def predict_table() -> dict[str, Any]:
    """`rpb predict` for all of them."""
    with _table_file() as (path, flags), tempfile.TemporaryDirectory() as workdir:
        timed(_COMMAND, "train", f"--workdir={workdir}", *flags)
        files = f"--dataset={path}", "--output=predictions.csv"
        result = timed(_COMMAND, "predict", f"--workdir={workdir}", *files)
    del result["printed"]
    return result


def warm(work: str, *arguments: str) -> dict[str, Any]:
    """One of `warm_process.WORKS`."""
    return json.loads(timed(_script("benchmark/warm_process.py"), work, *arguments)["printed"])


def warm_on_table(work: str) -> dict[str, Any]:
    """One of those that take the table."""
    with _table_file() as (path, _):
        return warm(work, path)


@contextlib.contextmanager
def _table_file(rows: int | None = None) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The table's path, and the flags that train on it."""
    from experiments.tables import sources

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/churn.csv"
        sources.TABLES["wa_churn"].read()[:rows].to_csv(path, index=False)
        yield path, (f"--dataset={path}", f"--label_column={warm_process.LABEL}")


def million_rows() -> dict[str, Any]:
    """A hold-out on a table in which one column has another value in every row, and its use."""
    import pandas as pd

    rng, n = np.random.default_rng(0), 10**6
    numbers, shop = rng.normal(size=(6, n)).round(3), rng.integers(50_000, size=n)
    risk = numbers[0] * numbers[1] + rng.normal(size=50_000)[shop] + rng.logistic(size=n)
    columns = {f"number {i}": column for i, column in enumerate(numbers)}
    columns |= {"order": [f"o{i}" for i in rng.permutation(n)], "shop": [f"s{i}" for i in shop]}
    columns |= {"region": rng.choice(list("ABCDEFGH"), n), "label": risk > 0}
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(columns).to_csv(f"{folder}/rows.csv", index=False)
        own = {
            "train": ("--preset=tight", "--method=holdout", "--metrics=recall,precision"),
            "predict": (f"--output={folder}/predictions.csv",),
            "check": (),
        }
        where = f"--workdir={folder}/run", f"--dataset={folder}/rows.csv"
        runs = {command: timed(_COMMAND, command, *where, *own[command]) for command in own}
    return {name: {n: run[n] for n in ("seconds", "peak_gb")} for name, run in runs.items()}


def start_up() -> dict[str, Any]:
    return {
        "rpb --help": timed(_COMMAND, "--help")["seconds"],
        "import jax": timed("import jax")["seconds"],
        "import rpb_jax.bounds": timed("import rpb_jax.bounds")["seconds"],
        "rpb train": train(),
    }


def growth() -> dict[str, Any]:
    """A small dense network on memory-mapped images, with more examples and more draws."""
    digits, rng, results = rpb_jax.data.load("mnist_sample"), np.random.default_rng(0), {}
    for n, draws in ((60_000, 1), (60_000, 10), (600_000, 1)):
        with tempfile.TemporaryDirectory() as folder:
            rows = rng.integers(len(digits.y), size=n)
            # Copies of a few digits, told apart by faint noise: fit to time, not to certify.
            np.save(
                f"{folder}/x.npy",
                digits.x[rows] | rng.integers(2, size=(n, 28, 28, 1), dtype=np.uint8),
            )
            np.save(f"{folder}/y.npy", digits.y[rows])
            files = (f"--dataset={folder}/x.npy", f"--labels_file={folder}/y.npy")
            result = train(*files, "--model=mlp", f"--draws={draws}", "--epochs=1")
        del result["certificate"]
        results[f"n = {n}, draws = {draws}, epochs = 1"] = result
    return results
