"""A table with every kind of column, and hold-outs on it that the tests of serving share."""

import warnings

import numpy as np
import pandas as pd
import pytest

import rpb_jax


def _loans(seed=0, n=4000):
    rng = np.random.default_rng(seed)
    branch, day = rng.integers(150, size=n), rng.integers(900, size=n)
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


@pytest.fixture(scope="session")
def loans():
    return _loans


@pytest.fixture(scope="session")
def aimed(tmp_path_factory):
    """The directory of a hold-out with both aims, claims by class, and subgroups."""
    folder = tmp_path_factory.mktemp("aimed")
    _loans(n=6000).to_csv(folder / "loans.csv", index=False)
    settings = {"label_column": "repaid", "subgroup_columns": "region", "metrics": "precision:yes"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rpb_jax.RpbWarning)
        rpb_jax.train(
            folder / "loans.csv",
            workdir=folder / "run",
            preset="tight",
            method="holdout",
            answered_error=0.05,
            coverage=0.97,
            **settings,
        )
    return folder / "run"
