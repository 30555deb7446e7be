"""The programs of a whole run under each preset: its pilot, training, measuring and predicting."""

import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import rpb_jax
from experiments.gpu import costs, recording

PRESETS = ("fast", "tight", "paper", "neurips")
# Runs share many programs. These are by a hash of the lowered program.
_known_costs: dict[bytes, costs.Cost] = {}


def _make_table() -> rpb_jax.data.Dataset:
    """7,000 rows of twelve numbers and eight categories, with two classes."""
    random = np.random.default_rng(0)
    rows = 7000
    columns = {f"number {i}": random.normal(size=rows) for i in range(12)}
    columns |= {f"category {i}": random.choice(list("abcde"), rows) for i in range(8)}
    labels = columns["number 0"] + random.normal(size=rows) > 0
    return rpb_jax.data.from_arrays(columns, labels.astype(int))


def _make_images(name: str) -> rpb_jax.data.Dataset:
    """Noise in the shape of MNIST. The paper's presets choose their network by the name."""
    random = np.random.default_rng(0)
    x = random.integers(0, 256, (70_000, 28, 28, 1), np.uint8)
    y = random.integers(0, 10, len(x))
    dataset = rpb_jax.data.from_arrays(x[:60_000], y[:60_000], x_test=x[60_000:], y_test=y[60_000:])
    return dataclasses.replace(dataset, name=name)


DATA = {
    "table": _make_table,
    "MNIST": functools.partial(_make_images, "mnist"),
    "Fashion-MNIST": functools.partial(_make_images, "fashion_mnist"),
}
# The other presets run the same programs on both sets of images.
RUNS = [
    *((preset, data) for data in ("table", "MNIST") for preset in PRESETS),
    ("paper", "Fashion-MNIST"),
    ("neurips", "Fashion-MNIST"),
]


def compile_run(preset: str, data: str) -> dict[str, Any]:
    """Returns the cost of each program of one run, and of predicting with it."""
    dataset = DATA[data]()

    def work() -> None:
        # The number of steps is an argument of the training program, and does not shape it.
        run = rpb_jax.train(dataset, preset=preset, epochs=1)
        run.predict(jax.random.key(0), dataset.x)

    return _compile_work(work)


def compile_seeds() -> dict[str, Any]:
    """Trains eight seeds side by side on the CPU, and compiles their programs for the GPU.

    Returns the memory and the kernels that each program would need there.
    """
    work = functools.partial(
        rpb_jax.train_seeds, _make_table(), seeds=range(8), preset="fast", epochs=1
    )
    return _compile_work(work)


def _compile_work(work: Callable[[], object]) -> dict[str, Any]:
    """Does the work, and compiles for H100s each distinct program that it calls, in their order."""
    with recording.record_programs() as programs, warnings.catch_warnings():
        warnings.simplefilter("ignore", rpb_jax.RpbWarning)  # The results are made up.
        work()
    found = {}
    for program in programs:
        lowered = program.lower()
        digest = hashlib.sha256(lowered.as_text().encode()).digest()
        if digest not in _known_costs:
            _known_costs[digest] = costs.read_cost(lowered.compile())
        found[digest] = {"name": program.name, **_known_costs[digest]}
    return {"programs": list(found.values())}
