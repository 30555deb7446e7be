"""Small networks, each with the weights that may be sampled exactly, and data for them."""

import jax
import numpy as np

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
