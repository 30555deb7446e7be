"""The `fast` and `tight` presets on all of MNIST and Fashion-MNIST, with hold-out beside them."""

import functools
import json
import time
from typing import Any

from absl import app, flags

import rpb_jax
from experiments import common
from experiments.presets.warm_start import measure_holdout_of_warm_start

WAYS: dict[str, dict[str, Any]] = {"fast": {}, "tight": {"classifier": "single"}}

_PRESETS = flags.DEFINE_list("presets", list(WAYS), "The presets to run.")
_DATASETS = flags.DEFINE_list("datasets", list(common.DATA_DIRS), "The data sets.")
# The presets were tuned with seed 100, and without the test sets.
_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "The seeds.")


def measure_run(preset: str, dataset: rpb_jax.data.Dataset, seed: int) -> dict[str, Any]:
    """Trains one run, and returns its figures, its time and its whole certificate."""
    started = time.process_time()
    run = rpb_jax.train(dataset, preset=preset, seed=seed, **WAYS[preset])
    result = common.summarize_certificate(run.certificate) | {
        "cpu_seconds": round(time.process_time() - started)
    }
    if preset == "tight":
        result |= measure_holdout_of_warm_start(run, dataset)
    return result | {
        "machine": common.describe_machine(),
        "certificate": json.loads(run.certificate.to_json()),
    }


def main(_: list[str]) -> None:
    """Stores a run's figures for each seed, preset and data set."""
    results = common.Results("presets/headline")
    for seed in map(int, _SEEDS.value):
        for preset in _PRESETS.value:
            for name in _DATASETS.value:
                compute = functools.partial(measure_run, preset, common.load(name), seed)
                results.read_or_compute(f"{preset} {name} seed {seed}", compute)


if __name__ == "__main__":
    app.run(main)
