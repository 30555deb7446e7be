"""CIFAR-10 and Banking77 behind frozen pretrained backbones, with hold-out beside each."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags

import rpb_jax
from experiments import common

CIFAR = flags.DEFINE_string(
    "cifar", "cifar10", "Its name, a folder of its pictures, or '' to skip."
)
CIFAR_TRAIN = flags.DEFINE_integer("cifar_train", 50_000, "Use this many random training pictures.")
CIFAR_TEST = flags.DEFINE_integer("cifar_test", 10_000, "Use this many random test pictures.")
BANKING = flags.DEFINE_string("banking_dir", None, "Banking77's train.csv and test.csv, if wanted.")
SEEDS = flags.DEFINE_integer("seeds", 3, "The number of runs for each figure.")

DINOV2 = "facebook/dinov2-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WAYS: dict[str, dict[str, Any]] = {
    "tight": {"preset": "tight", "classifier": "single"},
    "holdout": {"preset": "tight", "method": "holdout"},
    "fast": {"preset": "fast"},
}


def take_random_part(x: Any, y: np.ndarray, n: int) -> tuple[Any, np.ndarray]:
    """Takes the first n examples of a fixed random order, so a larger part holds a smaller one.

    `x` is an array, or the pictures of a folder.
    """
    rows = np.argsort(np.random.PCG64(2026).random_raw(len(y)), kind="stable")[:n]
    if isinstance(x, np.ndarray):
        return x[rows], y[rows]
    return [x.sources[row] for row in rows], y[rows]


@functools.cache
def load_cifar() -> rpb_jax.data.Dataset:
    """Loads as many of CIFAR-10's pictures as the flags ask for."""
    whole = rpb_jax.data.load(CIFAR.value)
    train = take_random_part(whole.x, whole.y, CIFAR_TRAIN.value)
    if not CIFAR_TEST.value:
        return rpb_jax.data.from_arrays(*train)
    test = take_random_part(whole.x_test, whole.y_test, CIFAR_TEST.value)
    return rpb_jax.data.from_arrays(*train, *test)


@functools.cache
def load_banking() -> rpb_jax.data.Dataset:
    """Loads Banking77 from the folder that the flag names."""
    return rpb_jax.data.load(
        f"{BANKING.value}/train.csv",
        test_file=f"{BANKING.value}/test.csv",
        label_column="category",
        text_columns="text",
    )


class Problem(NamedTuple):
    """A data set behind a backbone, and the `WAYS` to try. No backbone means hashed n-grams."""

    title: str
    load: Callable[[], rpb_jax.data.Dataset]
    backbone: str | None
    ways: tuple[str, ...]


def measure_run(problem: Problem, way: str, seed: int) -> dict[str, Any]:
    """Trains one run, and returns its figures, its sizes and the backbone's revision."""
    dataset = problem.load()
    settings = WAYS[way]
    if problem.backbone is not None:
        settings = settings | {"backbone": problem.backbone, "never_saw_data": True}
    run = rpb_jax.train(dataset, seed=seed, **settings)
    return common.summarize_certificate(run.certificate) | {
        "n": len(dataset.y),
        "n_test": 0 if dataset.y_test is None else len(dataset.y_test),
        "revision": run.encoder.feature_map.get("revision"),
    }


def main(_: list[str]) -> None:
    """Stores a run's figures for each data set that the flags name, each way and each seed."""
    results = common.Results("pretrained")
    problems = []
    if CIFAR.value:
        title = f"CIFAR-10, {CIFAR_TRAIN.value:,} pictures"
        problems.append(Problem(title, load_cifar, DINOV2, tuple(WAYS)))
    if BANKING.value:
        for backbone in (MINILM, None):
            problems.append(Problem("Banking77", load_banking, backbone, ("tight", "holdout")))
    for problem in problems:
        features = problem.backbone or "hashed n-grams"
        for seed, way in itertools.product(range(SEEDS.value), problem.ways):
            name = f"{problem.title}; {features}; {way}; seed {seed}"
            results.read_or_compute(name, functools.partial(measure_run, problem, way, seed))


if __name__ == "__main__":
    app.run(main)
