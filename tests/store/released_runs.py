"""What the directories in `format_2` were made from, by the release that wrote that format.

The pickles there name this module and its classes and functions, so those keep their names.
"""

import pathlib
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import rpb_jax

FOLDER = pathlib.Path(__file__).parent / "format_2"
DATA = FOLDER / "data"


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(6)(x))
        return nn.Dense(3)(nn.tanh(x))


class TokensAndAge(nn.Module):
    @nn.compact
    def __call__(self, tokens, age):
        return nn.Dense(3)(jnp.c_[nn.Embed(6, 3)(tokens).mean(1), age])


def doubt(outputs, label):
    return 1 - jax.nn.softmax(outputs)[label]


def squares(x):
    return np.c_[x, x**2]


DOUBT = rpb_jax.Loss("doubt", doubt, doubt)
COSTS = rpb_jax.Loss.from_costs([[0, 0.2, 1], [0.5, 0, 0.5], [1, 0.2, 0]])
CLIPPED = rpb_jax.Loss.clipped_error(20)

with np.load(DATA / "arrays.npz") as stored:
    X, Y, TOKENS, AMOUNT = (stored[name] for name in ("x", "y", "tokens", "amount"))
SEEN = slice(400)
LATER = slice(400, None)
BLOBS = (X[SEEN], Y[SEEN])
SEVERAL = {"tokens": TOKENS, "age": X[:, 0]}
SHORT = {"model": "linear", "stages": 2, "epochs": 5}
HOLDOUT = {"model": "linear", "method": "holdout"}
TIGHT = {"model": "linear", "preset": "tight", "classifier": "single"}
LOANS = {"label_column": "Repaid", "ignore_columns": "Ref", "categorical_columns": "Branch"}


class Case(NamedTuple):
    """The arguments of `train`, and inputs to predict for."""

    data: Any
    settings: dict[str, Any]
    later: Any = X[LATER]

    def own(self, *names):
        """Those of the user's own things that a directory cannot hold."""
        given = {name: self.settings.get(name) for name in names}
        return {name: v for name, v in given.items() if not isinstance(v, str | None)}


CASES = {
    "messy_table": Case(
        DATA / "loans.csv",
        TIGHT | LOANS | {"metrics": "recall,precision:oui", "subgroup_columns": "Région"},
        DATA / "later_loans.csv",
    ),
    "typed_table": Case(DATA / "typed.parquet", HOLDOUT, DATA / "typed.parquet"),
    "workbook": Case(DATA / "waits.xlsx", HOLDOUT, DATA / "waits.xlsx"),
    "groups": Case(
        DATA / "visits.csv",
        SHORT
        | {"group_column": "patient", "metrics": "recall:1", "test_file": DATA / "new_visits.csv"},
        DATA / "new_visits.csv",
    ),
    "text": Case(
        DATA / "reviews.jsonl", HOLDOUT | {"text_columns": "review"}, DATA / "reviews.jsonl"
    ),
    "pictures": Case(DATA / "pictures", HOLDOUT | {"image_size": 4}, DATA / "pictures/test"),
    "several_inputs": Case(
        ({name: array[SEEN] for name, array in SEVERAL.items()}, Y[SEEN]),
        SHORT | {"model": TokensAndAge()},
        {name: array[LATER] for name, array in SEVERAL.items()},
    ),
    "own_model": Case(
        (*BLOBS, X[LATER], Y[LATER]),
        SHORT | {"model": Normalized(), "optimizer": optax.rmsprop(1.0), "loss": DOUBT},
    ),
    "costs": Case((*BLOBS, X[LATER], Y[LATER]), SHORT | {"loss": COSTS, "metrics": "recall:0"}),
    "regression": Case((X[SEEN], AMOUNT[SEEN]), HOLDOUT | {"loss": CLIPPED}),
    "target": Case(BLOBS, TIGHT | {"target": "recall:1>=0.85"}),
    "feature_map": Case(BLOBS, SHORT | {"feature_map": squares, "never_saw_data": True}),
    "low_rank": Case(BLOBS, SHORT | {"posterior": "low_rank", "classifier": "single"}),
}
KEEP_BEST = HOLDOUT | {"seeds": (0, 1, 2), "keep_best": True}
INTERRUPTED = CASES["own_model"]
PREDICTIONS = {
    "prediction_columns": "old,new",
    "group_column": "patient",
    "subgroup_columns": "site",
    "metrics": "recall:1",
}
STREAM = {"model": "linear", "loss": COSTS, "classifier": "single", "horizon": 4}
# The last batch has other labels, so the stored stream holds an alarm.
BATCHES = (X[:200], Y[:200]), (X[200:300], Y[200:300]), (X[300:400], (Y[300:400] + 1) % 3)


def inputs_for(run, later):
    if not isinstance(later, pathlib.Path):
        return later
    return rpb_jax.data.load_inputs(later, **rpb_jax.data.options_for(later, run.encoder))


def outputs(run, later):
    return run.predict(jax.random.key(0), inputs_for(run, later), outputs=True)
