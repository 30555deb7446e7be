"""A table with every kind of column, and a hold-out on it that the tests of serving share."""

import warnings

import numpy as np
import pandas as pd

import rpb_jax


def make_loans(seed=0, n=4000):
    rng = np.random.default_rng(seed)
    branch = rng.integers(150, size=n)
    day = rng.integers(900, size=n)
    frame = pd.DataFrame(
        {
            "Income": np.where(rng.random(n) < 0.1, np.nan, rng.lognormal(10, 0.5, n)),
            "gain": np.where(rng.random(n) < 0.7, 0, rng.integers(1, 60, n) / 10),
            "Branch Name": [f"B{i}" if i else None for i in branch],
            "code": rng.integers(80, size=n) * 13,
            "region": rng.choice(["North", "South", "Übersee"], n),
            "opened": pd.Timestamp("2020-01-01") + pd.to_timedelta(day * 86_400 + branch, "s"),
        }
    )
    fixed = np.random.default_rng(99).normal(size=1200)
    risk = 2 * fixed[branch] + 1.5 * fixed[150 + frame.code] + frame.gain / 2 + day / 400 - 1.5
    risk += np.log(frame.Income.fillna(2e4) / 2e4) + rng.logistic(size=n) / 2
    return frame.assign(repaid=np.where(risk > 0, "yes", "no"))


def train_with_aims(folder):
    """Returns the directory of a hold-out with both aims, claims by class, and subgroups."""
    make_loans(n=6000).to_csv(folder / "loans.csv", index=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rpb_jax.RpbWarning)
        rpb_jax.train(
            folder / "loans.csv",
            workdir=folder / "run",
            preset="tight",
            method="holdout",
            answered_error=0.05,
            coverage=0.97,
            label_column="repaid",
            subgroup_columns="region",
            metrics="precision:yes",
        )
    return folder / "run"
