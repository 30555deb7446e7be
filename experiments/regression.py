"""Certifies the absolute error on real tables, beside boosted trees with a Bernstein bound."""

import functools
import math
import time
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags
from sklearn import ensemble, model_selection

import rpb_jax
from experiments import common
from experiments.tables import sources

WAYS: dict[str, dict[str, Any]] = {
    "holdout": {"preset": "tight", "method": "holdout"},
    "fast": {"preset": "fast"},
}
_DELTA = 0.035
_FITTED_FRACTION = 0.7

_TABLES = flags.DEFINE_list("regressions", list(sources.REGRESSIONS), "The tables.")
_WAYS = flags.DEFINE_list("methods", ["trees", *WAYS], f"trees, {', '.join(WAYS)}.")
# Tuning used seeds from 100 up.
_SEEDS = flags.DEFINE_list("repeats", ["0", "1", "2"], "The seeds.")


def certify_trees(
    x: pd.DataFrame,
    y: np.ndarray,
    x_test: pd.DataFrame,
    y_test: np.ndarray,
    scale: float,
    seed: int,
) -> dict[str, float]:
    """Fits boosted trees on 70% of the rows, and bounds their loss on the rest.

    The trees get the better of two training losses. The bound is empirical Bernstein, Theorem 4 of
    Maurer and Pontil (2009), for the absolute error over `scale`, clipped at 1.
    """
    inputs = pd.concat([x, x_test])
    text_columns = inputs.columns.difference(inputs.select_dtypes("number").columns)
    inputs = inputs.astype(dict.fromkeys(text_columns, "category"))
    cut = round(_FITTED_FRACTION * len(y))
    n = len(y) - cut
    search = model_selection.GridSearchCV(
        ensemble.HistGradientBoostingRegressor(max_iter=300, random_state=seed),
        {"loss": ["absolute_error", "squared_error"]},
        scoring="neg_mean_absolute_error",
        cv=3,
    )
    search.fit(inputs[:cut], y[:cut])
    errors = np.abs(search.predict(inputs[cut:]) - np.concatenate([y[cut:], y_test]))
    losses = np.minimum(errors / scale, 1)
    held_out = losses[:n]
    log_term = math.log(2 / _DELTA)
    width = math.sqrt(2 * held_out.var(ddof=1) * log_term / n) + 7 * log_term / (3 * (n - 1))
    return {"bound": held_out.mean() + width, "test_error": losses[n:].mean()}


def measure_way(table: str, seed: int, way: str) -> dict[str, Any]:
    """Returns one way's bound and its mean loss on fresh rows, both as parts of the scale."""
    x, y, x_test, y_test = sources.split_table(sources.REGRESSIONS[table], seed, label_type=float)
    # Twice the deviation of rows that no bound is computed from, rounded to two digits.
    scale = float(f"{2 * y_test.std():.2g}")
    started = time.process_time()
    if way == "trees":
        result = certify_trees(x, y, x_test, y_test, scale, seed)
    else:
        loss = rpb_jax.Loss.clipped_error(scale)
        settings = WAYS[way] | sources.DECLARED
        run = rpb_jax.train((x, y, x_test, y_test), loss=loss, seed=seed, **settings)
        result = {
            "bound": run.certificate.tightest,
            "test_error": run.certificate.test_error,
            "baseline": run.certificate.baseline.error,
        }
    seconds = round(time.process_time() - started, 1)
    return result | {"scale": scale, "rows": len(y), "cpu_seconds": seconds}


def main(_: list[str]) -> None:
    """Stores a bound for each seed, table and way."""
    results = common.Results("regression")
    for seed in map(int, _SEEDS.value):
        for table in _TABLES.value:
            for way in _WAYS.value:
                compute = functools.partial(measure_way, table, seed, way)
                results.read_or_compute(f"{table} {way} seed {seed}", compute)


if __name__ == "__main__":
    app.run(main)
