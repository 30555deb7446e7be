"""Where the experiments find their data and keep their results."""

import dataclasses
import functools
import json
import os
import pathlib
import platform
from collections.abc import Callable
from typing import Any

import filelock
import jax
from absl import flags

import rpb_jax

ROOT = pathlib.Path(__file__).resolve().parent.parent
DATA_DIRS = {
    "mnist": flags.DEFINE_string("mnist_dir", None, "MNIST's IDX files (default: download)."),
    "fashion_mnist": flags.DEFINE_string("fashion_dir", None, "Fashion-MNIST's, likewise."),
}
RESULTS = flags.DEFINE_string("results", str(ROOT / "experiments/results"), "Folder for results.")
FIGURES = flags.DEFINE_string("figures", str(ROOT / "docs/figures"), "Folder for figures.")


@functools.cache
def load(name: str) -> rpb_jax.data.Dataset:
    """Loads "mnist" or "fashion_mnist", once, from the folder that its flag names."""
    return rpb_jax.data.load(name, data_dir=DATA_DIRS[name].value)


def take_training_rows(
    dataset: rpb_jax.data.Dataset, start: int, stop: int
) -> rpb_jax.data.Dataset:
    """The data set with only the training examples `start:stop`, and its whole test set."""
    return dataclasses.replace(dataset, x=dataset.x[start:stop], y=dataset.y[start:stop])


def describe_machine() -> dict[str, Any]:
    """The processor, the device and the versions that a time was measured on."""
    info = pathlib.Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": cores,
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        "jax": jax.__version__,
    }


class Results:
    """A JSON file of named entries. Entries that it holds are not computed again."""

    def __init__(self, name: str) -> None:
        self.path = pathlib.Path(RESULTS.value, f"{name}.json")

    def read(self) -> dict[str, Any]:
        """All entries so far, by name."""
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def read_or_compute(self, name: str, compute: Callable[[], Any]) -> Any:
        """The entry of this name. If the file lacks it, it is computed and stored."""
        stored = self.read()
        return stored[name] if name in stored else self.write(name, compute())

    def write(self, name: str, value: Any) -> Any:
        """Stores an entry on a line of its own, prints its beginning and returns it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Several processes may fill one file.
        with filelock.FileLock(self.path.with_suffix(".lock")):
            entries = (self.read() | {name: value}).items()
            lines = [f" {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries]
            write_whole(self.path, "{\n" + ",\n".join(lines) + "\n}\n")
        print(f"{name}: {json.dumps(value)[:300]}", flush=True)
        return value


def write_whole(path: pathlib.Path, text: str) -> None:
    """Writes a file so that a kill leaves the old one or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def summarize_certificate(certificate: rpb_jax.Certificate) -> dict[str, Any]:
    """The three numbers that studies compare: the bound, the tightest one and the test error."""
    return {name: getattr(certificate, name) for name in ("bound", "tightest", "test_error")}
