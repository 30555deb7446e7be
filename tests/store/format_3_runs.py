"""What the directories in `format_3` were made from, by the release that wrote that format."""

import pathlib

import numpy as np

from tests.store.released_runs import Case

FOLDER = pathlib.Path(__file__).parent / "format_3"
DATA = FOLDER / "data"

HOLDOUT = {"model": "linear", "method": "holdout"}
TIGHT = HOLDOUT | {"preset": "tight"}


def _table(name, **settings):
    return Case(DATA / name, settings, DATA / name)


CASES = {
    "aims": _table("loans.csv", **TIGHT, answered_error=0.1, coverage=0.9, metrics="recall:yes"),
    "target": _table("loans.csv", **TIGHT, target="recall:yes>=0.8"),
    "shortest_command": _table("loans.csv", model="linear"),
    "label_statistics": _table("payers.csv", **TIGHT),
    "regression": _table(
        "rents.csv", **TIGHT, label_column="rent", loss="absolute_error:600", coverage=0.9
    ),
    "categories": _table("towns.csv", **HOLDOUT),
    # Later releases refuse these data.
    "copies": _table("copies.csv", **HOLDOUT),
    "patients": _table("patients.csv", **HOLDOUT),
    "two_spellings": _table("two_spellings.csv", **HOLDOUT),
    "two_sheets": _table("two_sheets.xlsx", **HOLDOUT),
    "code_page": _table("code_page.csv", **HOLDOUT),
}
# Each was stopped when its first stage was stored.
INTERRUPTED = {
    "interrupted": _table("payers.csv", model="linear", preset="tight", classifier="single"),
    "interrupted_copies": _table("copies.csv", model="linear"),
}
PICKLED = ("aims", "label_statistics")
PREDICTIONS = {
    "compared": {"prediction_columns": "old,new", "confidence": 0.95},
    "scores": {"score_columns": "yes=risk", "target": "recall:yes>=0.8", "metrics": "recall:yes"},
}
STREAM = {"model": "linear", "classifier": "single", "horizon": 4}
SWEEP = HOLDOUT | {"vary": {"point_epochs": [5, 10]}, "seeds": (0, 1), "coverage": 0.9}
SEEDS = HOLDOUT | {"seeds": (0, 1), "keep_best": True}


def stored_outputs(name):
    with np.load(FOLDER / "outputs.npz") as stored:
        return stored[name]
