"""What the directories in `format_4` were made from, by the release that wrote that format.

A stored run knows `OnTheCore` by its name, so it keeps that name.
"""

import dataclasses
import pathlib
from typing import Any

import numpy as np
import optax

import rpb_jax
from rpb_jax import core
from rpb_jax.posteriors import Gaussian
from tests.store.released_runs import Case

FOLDER = pathlib.Path(__file__).parent / "format_4"
DATA = FOLDER / "data"


@dataclasses.dataclass(frozen=True)
class OnTheCore:
    network: Any
    std: float = 0.2

    def initial(self, key):
        return Gaussian.around(self.network.mean, self.std)

    def fit(self, key, prior, examples, stage):
        x, y = examples.take(np.arange(len(examples)))
        settings = {"start": 0, "stop": len(y), "optimizer": optax.adam(0.05), "steps": 100}
        return core.train_stage(key, self.network.apply, prior, x, y, **settings)[0]


def squared_error(outputs, target):
    return ((outputs[0] - target) / 2000) ** 2


def _table(name, **settings):
    return Case(DATA / name, settings, DATA / name)


SQUARED = rpb_jax.Loss("squared", squared_error, regression=True)
HOLDOUT = {"model": "linear", "method": "holdout"}
RECURSIVE = {"model": "linear", "preset": "fast", "stages": 2, "epochs": 5}

CASES = {
    "shortest_command": _table("loans.csv", model="linear"),
    "subgroups": _table("loans.csv", **HOLDOUT, subgroup_columns="branch", metrics="recall:yes"),
    "copies_once": _table("copies.csv", **HOLDOUT, copies="once"),
    "copies_once_in_test_set": _table(
        "copies.csv", **RECURSIVE, copies="once", test_file=DATA / "test_copies.csv"
    ),
    "handful_of_copies": _table("handful.csv", **HOLDOUT),
    "code_page": _table("code_page.csv", **HOLDOUT),
    "western_code_page": _table("western_code_page.csv", **HOLDOUT),
    "delta": _table("delta", **HOLDOUT),
    "rownames": _table("rownames.csv", **HOLDOUT),
    "own_learner": _table("loans.csv", **RECURSIVE, learner=OnTheCore),
    "own_loss": _table("rents.csv", **HOLDOUT, label_column="rent", loss=SQUARED),
    "single": _table("loans.csv", model="linear", preset="tight", classifier="single"),
    "bernstein": _table("loans.csv", **RECURSIVE, inequality="bernstein"),
}
# Each was stopped in its last stage, and holds a checkpoint of that.
INTERRUPTED = {
    "interrupted": _table("loans.csv", **RECURSIVE),
    "interrupted_copies_once": _table("copies.csv", **RECURSIVE, copies="once"),
    "interrupted_handful": _table("handful.csv", **RECURSIVE),
}
# This was stopped when its first stage was stored.
INTERRUPTED_LEARNER = CASES["own_learner"]
PICKLED = ("copies_once", "own_learner")
PREDICTIONS = {
    "predictions_once": ("scored_copies.csv", {"prediction_columns": "new", "copies": "once"}),
    "scores_once": (
        "scored_copies.csv",
        {"score_columns": "yes=risk", "metrics": "recall:yes", "copies": "once"},
    ),
    "predictions_handful": ("scored_handful.csv", {"prediction_columns": "old,new"}),
}
# Its first batch has copies, and was read with `copies="once"`.
STREAM = {"model": "linear", "classifier": "single", "horizon": 4, "ignore_columns": "customer_id"}
SWEEP = HOLDOUT | {"vary": {"point_epochs": [5, 10]}, "seeds": (0, 1)}
SEEDS = HOLDOUT | {"seeds": (0, 1), "keep_best": True}


def stored_outputs(name):
    with np.load(FOLDER / "outputs.npz") as stored:
        return stored[name]
