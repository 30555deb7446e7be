"""Small networks, each with the weights that may be sampled exactly, and ways to see draws."""

from typing import Any, NamedTuple

import jax
import numpy as np

from rpb_jax import core
from rpb_jax.networks import CNN, MLP, build_network
from rpb_jax.posteriors import Gaussian
from tests.networks import models

KEY = jax.random.key(0)
VECTOR = np.array([1.0, -2.0, 0.5, 1.5], np.float32)
IMAGE = np.random.default_rng(0).normal(size=(8, 8, 1)).astype(np.float32)
CASES = {
    "dense": (MLP(3, (5,)), VECTOR, ["Dense_0/kernel", "Dense_1/kernel"]),
    "convolution": (CNN(3, (2,), 3, hidden=5), IMAGE, ["Dense_0/kernel", "Dense_1/kernel"]),
    "sequence": (models.Sequence(), np.array([1, 1, 4], np.int32), ["head/kernel"]),
    "called twice": (models.Twice(), VECTOR, ["head/kernel"]),
    "tied": (models.Tied(), VECTOR, ["head/kernel"]),
    "tied in nnx": (models.TiedNnx, VECTOR, ["head/kernel"]),
    "parent reads child": (models.ReadsChild(), VECTOR, []),
    "loop": (models.Scanned(), VECTOR, []),
    "nested jit": (models.HiddenInJit(), VECTOR, ["once"]),
    "tiled input": (models.Tiled(), VECTOR, []),
    "two weights": (models.WeightTimesWeight(), VECTOR, ["left"]),
    "bfloat16": (models.HalfPrecision(), VECTOR, []),
}


def network_of(name):
    model, x, _ = CASES[name]
    return build_network(KEY, model, x.shape, 3, x.dtype), x


def uneven(network, seed=0):
    rng = np.random.default_rng(seed)
    std = jax.tree.map(lambda mean: rng.uniform(0.1, 0.6, mean.shape).astype("f"), network.mean)
    return Gaussian(network.mean, std)


class Arrays:
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def take(self, positions):
        return self.x[positions], positions.astype(np.int32)


def first_output(outputs, label):
    return outputs[0]


class Point(NamedTuple):
    """A family whose every draw is its mean."""

    mean: Any

    def sample(self, key):
        return self.mean


def mean_surrogate(apply, posterior, x, y, surrogate, key=KEY):
    """What training sees: the mean of `surrogate(outputs, label)`, which can be differentiated."""
    batch = core.Batch(x, y, reference=np.zeros(len(x), np.float32))
    options = {"kl": 0.0, "surrogate": surrogate, "bound": "bbb", "loss": lambda *_: 0.0}
    return core.objective(key, apply, posterior, posterior, batch, core.Goal(1, 1), **options)[
        1
    ].risk


def measurer(apply):
    """A compiled function of (posterior, x): the outputs that measuring shows to the loss."""
    seen = {}

    def record(outputs, rows):
        seen.update(
            zip(np.ravel(rows).tolist(), np.array(outputs).reshape(rows.size, -1), strict=True)
        )
        return np.zeros(rows.shape, bool)

    def loss(outputs, row):
        result = jax.ShapeDtypeStruct((), bool)
        return jax.pure_callback(record, result, outputs, row, vmap_method="broadcast_all")

    @jax.jit
    def measure(posterior, x):
        rows = np.arange(len(x), dtype=np.int32)
        return core.measure_stage(KEY, apply, posterior, None, x, rows, start=0, loss=loss)

    def outputs(posterior, x):
        seen.clear()
        measure(posterior, x).block_until_ready()
        return np.stack([seen[row] for row in range(len(x))])

    return outputs
