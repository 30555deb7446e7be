"""What each part of `tight` on tables is worth, and what other networks would give.

Every variant is a hold-out with the split and the penalties that the pilot chose for the preset.
"""

import dataclasses
import functools
import json
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from absl import app, flags

import rpb_jax
from experiments import common
from experiments.tables import sources

# Tables from the half that the presets were tuned on.
_TUNING = [
    "cells",
    "credit_data",
    "mlc_churn",
    "diamonds",
    "birds",
    "grants",
    "flights",
    "lectures",
]
_TABLES = flags.DEFINE_list("ablated_tables", _TUNING, "The tables.")
_SEED = 100


class Variant(nn.Module):
    """The built-in `mlp`, with some of RealMLP's changes (Holzmüller et al., 2024)."""

    classes: int
    hidden: tuple[int, ...] = (100,)
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    scales_inputs: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.scales_inputs:
            x = x * self.param("scales", nn.initializers.ones, x.shape[1:])
        for width in self.hidden:
            x = self.activation(nn.Dense(width)(x))
        return nn.Dense(self.classes)(x)


# Each variant's settings for `train`. Under "network" are the fields of a `Variant` to train.
VARIANTS: dict[str, dict[str, Any]] = {
    "the preset": {},
    "no label statistics": {"label_statistics": False},
    "no group lasso": {"sparsity": 0.0},
    "three hidden layers": {"network": {"hidden": (100, 100, 100)}},
    "SELU": {"network": {"activation": nn.selu}},
    "a learnt scale for each input": {"network": {"scales_inputs": True}},
    "label smoothing": {"label_smoothing": 0.1},
}


class _Baseline(NamedTuple):
    """A table, the settings that the pilot chose for it, and its number of classes."""

    dataset: rpb_jax.data.Dataset
    config: rpb_jax.RunConfig
    classes: int


@functools.cache
def _run_pilot(table: str) -> _Baseline:
    """Runs the preset once, and fixes what its pilot chose, so that every variant shares that."""
    declared = sources.TABLES[table].declarations()
    dataset = rpb_jax.data.from_arrays(*sources.split_table(table, _SEED), **declared)
    with tempfile.TemporaryDirectory() as folder:
        run = rpb_jax.train(
            dataset, "mlp", workdir=folder, preset="tight", method="holdout", seed=_SEED
        )
        record = json.loads(pathlib.Path(folder, "run.json").read_bytes())
    config = run.config.with_settings(**record["choices"]["settings"])
    return _Baseline(dataset, dataclasses.replace(config, pilot=None), len(run.certificate.classes))


def certify_variant(table: str, variant: str) -> dict[str, Any]:
    """Trains one variant on a table, and returns its bounds, test error and processor time."""
    baseline = _run_pilot(table)
    settings = dict(VARIANTS[variant])
    network = settings.pop("network", None)
    model = None if network is None else Variant(baseline.classes, **network)
    started = time.process_time()
    run = rpb_jax.train(baseline.dataset, model, config=baseline.config, **settings)
    seconds = round(time.process_time() - started, 1)
    return common.summarize_certificate(run.certificate) | {"cpu_seconds": seconds}


def main(_: list[str]) -> None:
    """Stores the result of each variant on each table."""
    results = common.Results("tables/ablation")
    for table in _TABLES.value:
        for variant in VARIANTS:
            results.read_or_compute(
                f"{table}: {variant}", functools.partial(certify_variant, table, variant)
            )


if __name__ == "__main__":
    app.run(main)
