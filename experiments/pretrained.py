"""CIFAR-10 and Banking77 behind frozen pretrained backbones, with hold-out beside each."""

import functools
import itertools
from typing import Any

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


def random_part(x: Any, y: np.ndarray, n: int) -> tuple[Any, np.ndarray]:
    """The first n examples of a fixed random order, so that a larger part holds a smaller one."""
    rows = np.argsort(np.random.PCG64(2026).random_raw(len(y)), kind="stable")[:n]
    return x[rows] if isinstance(x, np.ndarray) else [x.sources[row] for row in rows], y[rows]


@functools.cache
def cifar() -> rpb_jax.data.Dataset:
    whole = rpb_jax.data.load(CIFAR.value)
    test = random_part(whole.x_test, whole.y_test, CIFAR_TEST.value) if CIFAR_TEST.value else ()
    return rpb_jax.data.from_arrays(*random_part(whole.x, whole.y, CIFAR_TRAIN.value), *test)


@functools.cache
def banking() -> rpb_jax.data.Dataset:
    return rpb_jax.data.load(
        f"{BANKING.value}/train.csv",
        test_file=f"{BANKING.value}/test.csv",
        label_column="category",
        text_columns="text",
    )


def certified(load: Any, backbone: str | None, way: str, seed: int) -> dict[str, Any]:
    dataset = load()
    declared = {} if backbone is None else {"backbone": backbone, "never_saw_data": True}
    run = rpb_jax.train(dataset, seed=seed, **WAYS[way], **declared)
    return common.summary(run.certificate) | {
        "n": len(dataset.y),
        "n_test": 0 if dataset.y_test is None else len(dataset.y_test),
        "revision": run.encoder.feature_map.get("revision"),
    }


def main(_: list[str]) -> None:
    results = common.Results("pretrained")
    problems: list[tuple[Any, ...]] = []
    if CIFAR.value:
        problems.append((f"CIFAR-10, {CIFAR_TRAIN.value:,} pictures", cifar, DINOV2, WAYS))
    if BANKING.value:
        problems += [("Banking77", banking, b, ("tight", "holdout")) for b in (MINILM, None)]
    for name, load, backbone, ways in problems:
        for seed, way in itertools.product(range(SEEDS.value), ways):
            entry = f"{name}; {backbone or 'hashed n-grams'}; {way}; seed {seed}"
            results.entry(entry, functools.partial(certified, load, backbone, way, seed))


if __name__ == "__main__":
    app.run(main)
