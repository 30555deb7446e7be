"""Times work inside a warm process, and prints it as JSON: python warm_process.py WORK [TABLE].

It is run by its path and imports nothing of `experiments`, so that it can time any checkout.
"""

import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

import rpb_jax

LABEL = "churn"
# The paper's recipe, spelled out so that every version of the package does the same work.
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


def seconds(work: Callable[[], Any]) -> float:
    """How long the work takes, until its results are ready."""
    started = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - started


def digits(n: int) -> rpb_jax.data.Dataset:
    """The first n digits that come with the package, without a test set."""
    whole = rpb_jax.data.load("mnist_sample")
    return dataclasses.replace(whole, x=whole.x[:n], y=whole.y[:n], x_test=None, y_test=None)


def _table(path: str) -> tuple[Any, Any]:
    import pandas as pd

    frame = pd.read_csv(path)
    return frame.drop(columns=LABEL), frame[LABEL].to_numpy()


def second_train(path: str) -> dict[str, float]:
    """`train` on a table after `train` on all but its last 100 rows."""
    x, y = _table(path)
    first = seconds(lambda: rpb_jax.train((x[:-100], y[:-100])))
    return {"seconds": seconds(lambda: rpb_jax.train((x, y))), "first_seconds": first}


def predict_one_row(path: str) -> dict[str, float]:
    """One fixed network's answer for one row of the table's numeric columns."""
    x, y = _table(path)
    x, key = x.select_dtypes("number").fillna(0).to_numpy(), jax.random.key(0)
    run = rpb_jax.train((x, y), method="holdout", epochs=1)
    return {
        "seconds": statistics.median(seconds(lambda: run.predict(key, x[:1])) for _ in range(99))
    }


def _step(name: str, n: int, epochs: int) -> dict[str, float]:
    key, sample = jax.random.key(0), rpb_jax.data.prepare(digits(n))
    network = rpb_jax.networks.build_network(key, NETWORKS[name], (28, 28, 1), 10)
    plan = rpb_jax.certificates.recursive(n, stages=1)
    recipe = dataclasses.replace(PAPER, epochs=epochs)
    _, *warm = (seconds(lambda: rpb_jax.fit(key, plan, network, sample, recipe)) for _ in range(3))
    return {"seconds": min(warm) / recipe.steps(n)}


WORKS: dict[str, Callable[..., dict[str, float]]] = {
    "second_train": second_train,
    "predict_one_row": predict_one_row,
    "dense_step": lambda: _step("dense", 500, 50),
    "convolutional_step": lambda: _step("convolutional", 250, 20),
}

if __name__ == "__main__":
    print(json.dumps(WORKS[sys.argv[1]](*sys.argv[2:])))
