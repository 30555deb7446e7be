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


def measure_stream(dataset: rpb_jax.data.Dataset, preset: str) -> dict[str, list]:
    """Lists for each update the lowest bound, the test error of its stage, and the time taken."""
    size = len(dataset.y) // BATCHES
    settings = {"preset": preset, "horizon": BATCHES, **WAYS[preset]}
    columns: dict[str, list] = {"n": [], "tightest": [], "test_error": [], "cpu_seconds": []}
    with tempfile.TemporaryDirectory() as workdir:
        for start in range(0, BATCHES * size, size):
            batch = common.take_training_rows(dataset, start, start + size)
            started = time.process_time()
            latest = rpb_jax.streams.update_stored(workdir, batch, **settings).history[-1]
            columns["cpu_seconds"].append(round(time.process_time() - started, 1))
            columns["n"].append(latest.n_seen)
            columns["tightest"].append(round(latest.tightest, 6))
            columns["test_error"].append(latest.test_error)
        rpb_jax.streams.verify(workdir)
    return columns


def main(_: list[str]) -> None:
    results = common.Results("streams/mnist")
    for preset in _PRESETS.value:
        results.read_or_compute(
            preset, functools.partial(measure_stream, common.load("mnist"), preset)
        )


if __name__ == "__main__":
    app.run(main)
