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
_DELTA, _FITTED_FRACTION = 0.035, 0.7

_TABLES = flags.DEFINE_list("regressions", list(sources.REGRESSIONS), "The tables.")
_WAYS = flags.DEFINE_list("methods", ["trees", *WAYS], f"trees, {', '.join(WAYS)}.")
# Tuning used seeds from 100 up.
_SEEDS = flags.DEFINE_list("repeats", ["0", "1", "2"], "The seeds.")


def trees(
    x: pd.DataFrame,
    y: np.ndarray,
    x_test: pd.DataFrame,
    y_test: np.ndarray,
    scale: float,
    seed: int,
) -> dict[str, float]:
    """The better of two losses for boosted trees on 70%, and empirical Bernstein on the rest.

    Source of the bound: Maurer and Pontil (2009), Theorem 4.
    """
    every = pd.concat([x, x_test])
    texts = every.columns.difference(every.select_dtypes("number").columns)
    every = every.astype(dict.fromkeys(texts, "category"))
    cut = round(_FITTED_FRACTION * len(y))
    n = len(y) - cut
    search = model_selection.GridSearchCV(
        ensemble.HistGradientBoostingRegressor(max_iter=300, random_state=seed),
        {"loss": ["absolute_error", "squared_error"]},
        scoring="neg_mean_absolute_error",
        cv=3,
    ).fit(every[:cut], y[:cut])
    errors = np.abs(search.predict(every[cut:]) - np.concatenate([y[cut:], y_test]))
    held_out, fresh = np.split(np.minimum(errors / scale, 1), [n])
    surprise = math.log(2 / _DELTA)
    width = math.sqrt(2 * held_out.var(ddof=1) * surprise / n) + 7 * surprise / (3 * (n - 1))
    return {"bound": held_out.mean() + width, "test_error": fresh.mean()}


def certified(table: str, seed: int, way: str) -> dict[str, Any]:
    """One way's bound and its mean loss on fresh rows, both as parts of the scale."""
    x, y, x_test, y_test = sources.divided(sources.REGRESSIONS[table], seed, float)
    # Twice the deviation of rows that no bound is computed from.
    scale, started = float(f"{2 * y_test.std():.2g}"), time.process_time()
    if way == "trees":
        result = trees(x, y, x_test, y_test, scale, seed)
    else:
        loss, settings = rpb_jax.Loss.clipped_error(scale), WAYS[way]
        settings = settings | sources.DECLARED
        made = rpb_jax.train((x, y, x_test, y_test), loss=loss, seed=seed, **settings).certificate
        assert made.baseline is not None and made.test_error is not None
        result = {"bound": made.tightest, "test_error": made.test_error}
        result["baseline"] = made.baseline.error
    seconds = round(time.process_time() - started, 1)
    return result | {"scale": scale, "rows": len(y), "cpu_seconds": seconds}


def main(_: list[str]) -> None:
    results = common.Results("regression")
    for seed in map(int, _SEEDS.value):
        for table in _TABLES.value:
            for way in _WAYS.value:
                compute = functools.partial(certified, table, seed, way)
                results.entry(f"{table} {way} seed {seed}", compute)


if __name__ == "__main__":
    app.run(main)
