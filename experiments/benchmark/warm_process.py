"""Times work inside a warm process, and prints it as JSON: python warm_process.py WORK TABLE."""

import dataclasses
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

import rpb_jax

LABEL = "churn"
# The paper's recipe, which the PyTorch baseline follows too.
PAPER = rpb_jax.Recipe(
    surrogate="paper",
    objective="mcallester",
    excess="always",
    optimizer="sgd",
    learning_rate=0.005,
    schedule="constant",
    parameterization="softplus",
    prior_std=0.03,
    epochs=50,
    batch_size=250,
    sample_activations=False,
)
NETWORKS = {
    "dense": rpb_jax.networks.MLP(10, (600, 600, 600)),
    "convolutional": rpb_jax.networks.CNN(10, (32, 64), kernel=3, pool_each=False),
}


def time_work(work: Callable[[], Any]) -> float:
    """How long the work takes, until its results are ready."""
    started = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - started


def load_first_digits(n: int) -> rpb_jax.data.Dataset:
    """The first n digits that come with the package, without a test set."""
    whole = rpb_jax.data.load("mnist_sample")
    return dataclasses.replace(whole, x=whole.x[:n], y=whole.y[:n], x_test=None, y_test=None)


def _read_table(path: str) -> tuple[Any, Any]:
    import pandas as pd

    frame = pd.read_csv(path)
    return frame.drop(columns=LABEL), frame[LABEL].to_numpy()


def time_later_trains(path: str) -> dict[str, float]:
    """`train` on a table that grows by 100 rows five times. The median leaves out the first run.

    A run compiles again only if its rows are encoded in a width that no earlier run had.
    """
    x, y = _read_table(path)
    times = []
    for n in range(len(y) - 500, len(y) + 1, 100):
        times.append(time_work(functools.partial(rpb_jax.train, (x[:n], y[:n]), preset="fast")))
    first, *later = times
    return {"seconds": statistics.median(later), "most_seconds": max(later), "first_seconds": first}


def time_one_prediction(path: str) -> dict[str, float]:
    """One fixed network's answer for one row of the table's numeric columns."""
    x, y = _read_table(path)
    x = x.select_dtypes("number").fillna(0).to_numpy()
    key = jax.random.key(0)
    run = rpb_jax.train((x, y), method="holdout", epochs=1)
    times = [time_work(lambda: run.predict(key, x[:1])) for _ in range(99)]
    return {"seconds": statistics.median(times)}


WORKS: dict[str, Callable[..., dict[str, float]]] = {
    "later_train": time_later_trains,
    "predict_one_row": time_one_prediction,
}

if __name__ == "__main__":
    print(json.dumps(WORKS[sys.argv[1]](*sys.argv[2:])))
