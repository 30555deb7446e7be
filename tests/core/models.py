"""A small problem and model for the core's tests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rpb_jax.posteriors import Gaussian

KEY = jax.random.key(0)
TRAINING = {"optimizer": optax.adam(0.1), "steps": 60, "batch_size": 64}


def apply(params, x):
    return x @ params["w"] + params["b"]


def prior(std=0.5):
    return Gaussian.around({"w": jnp.zeros((4, 2)), "b": jnp.zeros(2)}, std)


def problem(n=800, seed=0):
    generator = np.random.default_rng(seed)
    y = generator.integers(0, 2, n)
    x = generator.normal(size=(n, 4))
    x[:, 0] += 3 * (y - 0.5)
    return x.astype(np.float32), y.astype(np.int32)


def stage(stacked, index):
    return jax.tree.map(lambda leaf: leaf[index], stacked)


def assert_same(one, other, tolerance=0):
    for a, b in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)
