"""The running statistics of batch normalization: whether they are still to be fitted, and how."""

import dataclasses
from collections.abc import Iterable

import jax
import numpy as np

from rpb_jax.backend.trees import PyTree, by_path, shaped_like
from rpb_jax.networks.network import Network


def are_unfitted(network: Network) -> bool:
    """Whether the model has batch statistics, and all still have mean 0 and variance 1."""
    state = by_path(network.frozen["state"])
    layers = _layers(state)
    return bool(layers) and all(
        np.all(state[mean] == 0) and np.all(state[variance] == 1) for mean, variance in layers
    )


def batch_outputs(network: Network, params: PyTree, x: jax.Array) -> jax.Array:
    """The outputs (n, outputs) when `x` is normalized by its own statistics. For training only."""
    return _apply_batch(network, params, x)[0].reshape(len(x), -1).astype(np.float32)


def with_fitted_statistics(
    network: Network, batches: Iterable[tuple[PyTree, np.ndarray]]
) -> Network:
    """The network with the means and variances that its layers see on these batches.

    Args:
      network: Its other arrays stay as they are.
      batches: Pairs of random parameters and encoded inputs, all of one size.
    """
    with jax.default_matmul_precision("highest"):
        seen = [by_path(jax.device_get(_state_after(network, *batch))) for batch in batches]
    state = by_path(network.frozen["state"])
    for mean, variance in _layers(state):
        means, variances = (np.array([s[path] for s in seen], float) for path in (mean, variance))
        state[mean] = means.mean(0).astype(state[mean].dtype)
        state[variance] = (variances.mean(0) + means.var(0)).astype(state[variance].dtype)
    frozen = {**network.frozen, "state": shaped_like(network.frozen["state"], state)}
    return dataclasses.replace(network, frozen=frozen)


def _layers(state: dict[str, np.ndarray]) -> list[tuple[str, str]]:
    """The paths of each layer's mean and variance, as Flax names them."""
    prefixes = [path.removesuffix("mean") for path in state if path.rpartition("/")[2] == "mean"]
    return [(prefix + "mean", prefix + "var") for prefix in prefixes if prefix + "var" in state]


def _apply_batch(network: Network, params: PyTree, x: jax.Array) -> tuple[jax.Array, PyTree]:
    assert network.adapted.apply_batch is not None, "only modules have state"
    return network.adapted.apply_batch(network.all_params(params), network.frozen["state"], x)


@jax.jit
def _state_after(network: Network, params: PyTree, x: jax.Array) -> PyTree:
    return _apply_batch(network, params, x)[1]
