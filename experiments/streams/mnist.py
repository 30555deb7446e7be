"""MNIST as a stream, beside retraining and hold-out on all the data so far; and a long stream."""

import functools
import pathlib
import tempfile
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from absl import app
from matplotlib.figure import Figure

import rpb_jax
from experiments import common

POINTS = (5000, 15000, 30000, 60000)


def streamed(batches: Iterable[Any], **settings: Any) -> dict[str, list]:
    """Each update's certificate, time and directory size."""
    columns: dict[str, list] = {
        name: [] for name in ("n", "tightest", "test_error", "seconds", "kilobytes")
    }
    with tempfile.TemporaryDirectory() as workdir:
        for batch in batches:
            started = time.monotonic()
            last = rpb_jax.streams.update_stored(workdir, batch, **settings).history[-1]
            seconds = round(time.monotonic() - started, 2)
            files = (path for path in pathlib.Path(workdir).rglob("*") if path.is_file())
            size = sum(path.stat().st_size for path in files) // 1000
            row = (last.n_seen, round(last.tightest, 6), last.test_error, seconds, size)
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
        rpb_jax.streams.verify(workdir)
    return columns


def in_batches(dataset: rpb_jax.data.Dataset, count: int) -> dict[str, list]:
    size = len(dataset.y) // count
    batches = (common.rows(dataset, i * size, (i + 1) * size) for i in range(count))
    return streamed(batches, horizon=count)


def long_stream(count: int = 1000) -> dict[str, list]:
    """Batches of 20 rows for a linear model, so that the stream's own cost is what shows."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=(count, 20))
    batches = ((3 * np.eye(4)[y] + rng.normal(size=(20, 4)), y) for y in labels)
    columns = streamed(batches, model="linear", scaling="none", classes=[0, 1, 2])
    tenths = {
        name: np.array_split(columns[name], 10) for name in ("seconds", "kilobytes", "tightest")
    }
    return {
        "median_seconds_by_tenth": [float(np.median(part)) for part in tenths["seconds"]],
        "kilobytes_after_each_tenth": [int(part[-1]) for part in tenths["kilobytes"]],
        "tightest_after_each_tenth": [float(part[-1]) for part in tenths["tightest"]],
    }


def from_scratch(dataset: rpb_jax.data.Dataset, method: str) -> dict[str, list]:
    runs = [rpb_jax.train(common.rows(dataset, 0, n), method=method).certificate for n in POINTS]
    return {
        "n": list(POINTS),
        "tightest": [c.tightest for c in runs],
        "test_error": [c.test_error for c in runs],
    }


def plot(curves: dict[str, dict[str, list]]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, field, title in zip(
        panels, ("tightest", "test_error"), ("Certificate", "Test error"), strict=True
    ):
        for (name, curve), style in zip(curves.items(), ("o-", "-", "s--", "^:"), strict=True):
            axes.plot(curve["n"], curve[field], style, label=name, markersize=5)
        axes.set(title=title, xlabel="examples seen", ylim=(0, 0.12))
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("error")
    panels[1].legend()
    return figure


def main(_: list[str]) -> None:
    results, dataset = common.Results("streams/mnist"), common.load("mnist")
    studies = {
        "stream, 12 batches": functools.partial(in_batches, dataset, 12),
        "stream, 60 batches": functools.partial(in_batches, dataset, 60),
        "retrained, recursive": functools.partial(from_scratch, dataset, "recursive"),
        "retrained, hold-out": functools.partial(from_scratch, dataset, "holdout"),
    }
    curves = {name: results.entry(name, study) for name, study in studies.items()}
    plot(curves).savefig(pathlib.Path(common.FIGURES.value, "streams_mnist.png"), dpi=110)
    results.entry("1,000 small batches", long_stream)
    results.entry("machine", common.machine)


if __name__ == "__main__":
    app.run(main)
