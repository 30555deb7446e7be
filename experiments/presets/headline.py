"""The `fast` and `tight` presets on all of MNIST and Fashion-MNIST, with hold-out beside them."""

import functools
import json
import time
from typing import Any

import jax
import numpy as np
from absl import app, flags

import rpb_jax
from experiments import common

_PRESETS = flags.DEFINE_list("presets", ["fast", "tight"], "The presets to run.")
_DATASETS = flags.DEFINE_list("datasets", list(common.DATA_DIRS), "The data sets.")
# The presets were tuned with seed 100, and without the test sets.
_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "The seeds.")


def holdout_of_warm_start(run: rpb_jax.Run, dataset: rpb_jax.data.Dataset, seed: int) -> float:
    """What `--method=holdout` certifies: `tight` starts from the very network that it fits."""
    examples = rpb_jax.data.prepare(dataset, seed=seed).train
    unseen = np.arange(run.plan.stages[0].train.stop, len(examples))
    apply = jax.jit(functools.partial(run.network.apply, run.posteriors.stages[1].mean))
    errors = 0
    for positions in np.array_split(unseen, -(-len(unseen) // 1000)):
        x, y = examples.take(positions)
        errors += int(np.sum(np.argmax(apply(x), -1) != y))
    delta = run.certificate.delta + run.certificate.delta_mc
    with jax.enable_x64(True):
        return float(rpb_jax.bounds.binomial_tail_bound(errors, n=len(unseen), delta=delta))


def cell(preset: str, dataset: rpb_jax.data.Dataset, seed: int) -> dict[str, Any]:
    started = time.monotonic()
    run = rpb_jax.train(dataset, preset=preset, seed=seed)
    result = common.summary(run.certificate) | {"seconds": round(time.monotonic() - started)}
    if preset == "tight":
        result["holdout"] = holdout_of_warm_start(run, dataset, seed)
    return result | {
        "machine": common.machine(),
        "certificate": json.loads(run.certificate.to_json()),
    }


def main(_: list[str]) -> None:
    results = common.Results("presets/headline")
    for preset in _PRESETS.value:
        for name in _DATASETS.value:
            for seed in map(int, _SEEDS.value):
                compute = functools.partial(cell, preset, common.load(name), seed)
                results.entry(f"{preset} {name} seed {seed}", compute)


if __name__ == "__main__":
    app.run(main)
