"""Time and peak memory of whole runs, each in a process of its own that finds nothing compiled."""

import contextlib
import itertools
import json
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import rpb_jax
from experiments import common
from experiments.benchmark import warm_process
from experiments.command_cost import measure_command

PAPER_FLAGS = ("--preset=paper", "--stages=6")


class TableFile(NamedTuple):
    """A CSV file, and its column of labels."""

    path: str
    label: str

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags that read it."""
        return f"--dataset={self.path}", f"--label_column={self.label}"


def measure_training(*flags: str, checkout: pathlib.Path = common.ROOT) -> dict[str, Any]:
    """The cost of `rpb train`, with its bounds and the sizes of its stages."""
    with tempfile.TemporaryDirectory() as workdir:
        cost = measure_command(["train", f"--workdir={workdir}", *flags], checkout=checkout)
        stored = json.loads(pathlib.Path(workdir, "certificate.json").read_text())
    certificate = {name: stored[name] for name in ("bound", "tightest", "n")}
    certificate["stages"] = [
        {"n_train": stage["n_train"], "n_eval": stage["n_eval"]} for stage in stored["stages"]
    ]
    return cost.to_json() | {"certificate": certificate}


def measure_on_mnist(*flags: str, checkout: pathlib.Path = common.ROOT) -> dict[str, Any]:
    """The cost of `rpb train` on all of MNIST."""
    return measure_training("--dataset=mnist", *_locate_mnist(), *flags, checkout=checkout)


def measure_on_table(*flags: str, checkout: pathlib.Path = common.ROOT) -> dict[str, Any]:
    """The cost of `rpb train` on a table of 7,043 customers."""
    with write_customers() as table:
        return measure_training(*table.flags, *flags, checkout=checkout)


def measure_core_example(*, checkout: pathlib.Path = common.ROOT) -> dict[str, Any]:
    """The cost of the checkout's example that uses nothing but the core."""
    script = checkout / "experiments/core_example.py"
    cost = measure_command(_locate_mnist(), script=script, checkout=checkout)
    bounds = json.loads(cost.printed)["bounds"]
    return cost.to_json() | {"certificate": {"bound": bounds[-1]}}


def _locate_mnist() -> list[str]:
    """The flag that names MNIST's folder, unless it is to be downloaded."""
    folder = common.DATA_DIRS["mnist"].value
    return [] if folder is None else [f"--data_dir={os.path.abspath(folder)}"]


def measure_sweep(rows: int | None = None) -> dict[str, Any]:
    """Twelve runs on the customers, or on their first rows: as one sweep, and as twelve commands.

    The twelve commands share what they compile.
    """
    rates = ("0.01", "0.02", "0.03", "0.05")
    seeds = ("0", "1", "2")
    with write_customers(rows) as table, tempfile.TemporaryDirectory() as folder:
        flags = (*table.flags, "--preset=fast")
        grid = (f"--vary=learning_rate={','.join(rates)}", f"--seeds={','.join(seeds)}")
        sweep = measure_command(["sweep", f"--workdir={folder}/sweep", *flags, *grid])
        seconds_of_commands = []
        for rate, seed in itertools.product(rates, seeds):
            own = (f"--workdir={folder}/{rate}_{seed}", f"--learning_rate={rate}", f"--seed={seed}")
            command = measure_command(["train", *flags, *own], cache=f"{folder}/cache")
            seconds_of_commands.append(command.seconds)
    return sweep.to_json() | {"seconds_of_commands": seconds_of_commands}


def measure_in_warm_process(work: str) -> dict[str, Any]:
    """The time of one of `warm_process.WORKS` on the customers."""
    with write_customers() as table:
        cost = measure_command([work, table.path], script=pathlib.Path(warm_process.__file__))
    return json.loads(cost.printed)


@contextlib.contextmanager
def write_customers(rows: int | None = None) -> Iterator[TableFile]:
    """Writes the table of 7,043 customers, or its first rows, to a temporary file."""
    from experiments.tables import sources

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/churn.csv"
        sources.TABLES["wa_churn"].read()[:rows].to_csv(path, index=False)
        yield TableFile(path, warm_process.LABEL)


def measure_growth() -> dict[str, Any]:
    """A small dense network on memory-mapped images, with more examples and more draws."""
    digits = rpb_jax.data.load("mnist_sample")
    rng = np.random.default_rng(0)
    results = {}
    for n, draws in ((60_000, 1), (60_000, 10), (600_000, 1)):
        with tempfile.TemporaryDirectory() as folder:
            rows = rng.integers(len(digits.y), size=n)
            # Copies of a few digits, told apart by faint noise: fit to time, not to certify.
            noise = rng.integers(2, size=(n, 28, 28, 1), dtype=np.uint8)
            np.save(f"{folder}/x.npy", digits.x[rows] | noise)
            np.save(f"{folder}/y.npy", digits.y[rows])
            files = (f"--dataset={folder}/x.npy", f"--labels_file={folder}/y.npy")
            result = measure_training(*files, "--model=mlp", f"--draws={draws}", "--epochs=1")
        del result["certificate"]
        results[f"n = {n}, draws = {draws}, epochs = 1"] = result
    return results
