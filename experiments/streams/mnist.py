"""MNIST's training digits as a stream of twelve batches."""

import functools
import tempfile
import time
from typing import Any

from absl import app, flags

import rpb_jax
from experiments import common

BATCHES = 12
WAYS: dict[str, dict[str, Any]] = {"tight": {"classifier": "single"}, "fast": {}}

_PRESETS = flags.DEFINE_list("stream_presets", list(WAYS), "The presets to run.")


def streamed(dataset: rpb_jax.data.Dataset, preset: str) -> dict[str, list]:
    """After each update: the lowest bound, the test error of its stage, and the time taken."""
    size = len(dataset.y) // BATCHES
    settings = {"preset": preset, "horizon": BATCHES, **WAYS[preset]}
    columns: dict[str, list] = {name: [] for name in ("n", "tightest", "test_error", "cpu_seconds")}
    with tempfile.TemporaryDirectory() as workdir:
        for start in range(0, BATCHES * size, size):
            batch, started = common.rows(dataset, start, start + size), time.process_time()
            last = rpb_jax.streams.update_stored(workdir, batch, **settings).history[-1]
            seconds = round(time.process_time() - started, 1)
            row = (last.n_seen, round(last.tightest, 6), last.test_error, seconds)
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
        rpb_jax.streams.verify(workdir)
    return columns


def main(_: list[str]) -> None:
    results = common.Results("streams/mnist")
    for preset in _PRESETS.value:
        results.entry(preset, functools.partial(streamed, common.load("mnist"), preset))


if __name__ == "__main__":
    app.run(main)
