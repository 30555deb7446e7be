"""Runs `tight` and its rivals on every table, for three seeds that no tuning used."""

import functools
import time
from typing import Any

from absl import app, flags

import rpb_jax
from experiments import common
from experiments.presets.warm_start import measure_holdout_of_warm_start
from experiments.tables import rival, sources

_TIGHT = {"preset": "tight", "classifier": "single"}
_THREE_STAGES = {**_TIGHT, "split": (0.5, 0.25, 0.25), "shares": (0, 1, 1)}
# The settings of `train` for each way of certifying. `rival.RIVALS` has the other ways.
WAYS: dict[str, dict[str, Any]] = {
    "holdout": {"preset": "tight", "method": "holdout"},
    "tight": _TIGHT,
    "public": _TIGHT,  # with the table's public columns
    "fast": {"preset": "fast"},
    "three_stages": _THREE_STAGES,
    "three_stages_carried": {**_THREE_STAGES, "gamma": (0, 0, 1)},
}
# What the presets spend by default: δ = 0.025 and δ′ = 0.01.
_DELTA = 0.035

_TABLES = flags.DEFINE_list("tables", list(sources.TABLES), "The tables.")
_WAYS = flags.DEFINE_list(
    "ways", ["catboost", "tight", "public"], f"{', '.join([*rival.RIVALS, *WAYS])}."
)
# Tuning used seeds from 100 up.
_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "The seeds.")


def certify_table(table: str, seed: int, way: str) -> dict[str, Any]:
    """One way's bound, and the error of what it certifies on rows that it was not given."""
    source = sources.TABLES[table]
    data = sources.split_table(table, seed)
    about_table = {"rows": len(data.y), "half": source.half}
    started = time.process_time()
    if way in rival.RIVALS:
        result = rival.certify_rival(data, seed, _DELTA, way, source.text)
        return result | {"cpu_seconds": _count_seconds_since(started)} | about_table

    public = source.public if way == "public" else None
    dataset = rpb_jax.data.from_arrays(
        *data, text_columns=source.text, public_columns=public, **source.declarations()
    )
    run = rpb_jax.train(dataset, seed=seed, **WAYS[way])
    result = {
        "bound": min(stage.tightest for stage in run.certificate.stages),
        "test_error": run.certificate.test_error,
        "first_chunk": run.plan.stages[0].train.stop,
        "kl": run.certificate.stages[-1].kl,
        "cpu_seconds": _count_seconds_since(started),
        **about_table,
    }
    if way in ("tight", "public"):
        result |= measure_holdout_of_warm_start(run, dataset)
    return result


def _count_seconds_since(started: float) -> float:
    """The processor time since this reading of `time.process_time`, to a tenth of a second."""
    return round(time.process_time() - started, 1)


def main(_: list[str]) -> None:
    """Stores a bound for each seed, table and way."""
    results = common.Results("tables/benchmark")
    for seed in map(int, _SEEDS.value):
        for table in _TABLES.value:
            for way in _WAYS.value:
                if way == "public" and sources.TABLES[table].public is None:
                    continue
                compute = functools.partial(certify_table, table, seed, way)
                results.read_or_compute(f"{table} {way} seed {seed}", compute)


if __name__ == "__main__":
    app.run(main)
