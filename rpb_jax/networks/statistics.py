"""The running statistics of Flax's batch normalization: computing them, and putting them to use."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.base.trees import PyTree, by_path, shaped_like
from rpb_jax.networks.network import Network

# Flax's default. With another, `absorbed` is off only for channels that hardly vary.
_EPSILON = 1e-5

# Random parameters and encoded inputs. All batches of one call have the same size.
Batches = Iterable[tuple[PyTree, np.ndarray]]


class _Layer(NamedTuple):
    """The paths of one normalization's arrays: two in the state, two among the parameters."""

    mean: str
    variance: str
    scale: str
    bias: str


def are_unfitted(network: Network) -> bool:
    """Whether the model has batch statistics, and all still have mean 0 and variance 1."""
    state, layers = by_path(network.frozen["state"]), _layers(network)
    return bool(layers) and all(
        np.all(state[layer.mean] == 0) and np.all(state[layer.variance] == 1) for layer in layers
    )


def can_be_absorbed(network: Network) -> bool:
    """Whether every normalization has a scale and a bias, and both are trained."""
    needed = {path for layer in _layers(network) for path in (layer.scale, layer.bias)}
    return needed <= by_path(network.mean).keys()


def batch_outputs(network: Network, params: PyTree, x: jax.Array) -> jax.Array:
    """The outputs (n, outputs) when `x` is normalized by its own statistics. For training only."""
    outputs = _apply_batch(network, params, x)[0].reshape(len(x), -1).astype(np.float32)
    return outputs + network.frozen.get("offsets", 0)


def fitted(network: Network, batches: Batches) -> Network:
    """The network with the means and variances that its layers see on these batches."""
    state = network.frozen["state"]
    state = shaped_like(state, by_path(state) | _pooled(network, batches))
    return dataclasses.replace(network, frozen={**network.frozen, "state": state})


def absorbed(network: Network, params: PyTree, inputs: Iterable[np.ndarray]) -> PyTree:
    """Parameters that do with the frozen statistics what `params` do with those of `inputs`.

    A normalization computes scale · (x − mean) / deviation + bias, so a change of its statistics
    can be moved into its scale and bias. The frozen arrays can then stay as they were stored.
    """
    old, new = by_path(network.frozen["state"]), _pooled(network, ((params, x) for x in inputs))
    moved = {path: np.asarray(leaf) for path, leaf in by_path(params).items()}
    for mean, variance, scale, bias in _layers(network):
        slope = moved[scale] / np.sqrt(new[variance].astype(np.float32) + _EPSILON)
        moved[scale] = slope * np.sqrt(old[variance].astype(np.float32) + _EPSILON)
        moved[bias] = moved[bias] + slope * (old[mean].astype(np.float32) - new[mean])
    return shaped_like(params, {path: leaf.astype(np.float32) for path, leaf in moved.items()})


def _layers(network: Network) -> list[_Layer]:
    state, layers = by_path(network.frozen["state"]), []
    for path in state:
        owner = path.removesuffix("mean")
        if path.rpartition("/")[2] == "mean" and owner + "var" in state:
            of_params = owner.removeprefix("batch_stats/")  # Linen's collection.
            layers.append(_Layer(path, owner + "var", of_params + "scale", of_params + "bias"))
    return layers


def _pooled(network: Network, batches: Batches) -> dict[str, np.ndarray]:
    """Each layer's mean and variance over all batches together, by path."""
    seen = [by_path(jax.device_get(_state_after(network, *batch))) for batch in batches]
    like, pooled = by_path(network.frozen["state"]), {}
    for mean, variance, _, _ in _layers(network):
        means, variances = (np.array([s[path] for s in seen], float) for path in (mean, variance))
        pooled[mean] = means.mean(0).astype(like[mean].dtype)
        pooled[variance] = (variances.mean(0) + means.var(0)).astype(like[variance].dtype)
    return pooled


def _apply_batch(network: Network, params: PyTree, x: jax.Array) -> tuple[jax.Array, PyTree]:
    assert network.adapted.apply_batch is not None, "only modules have state"
    return network.adapted.apply_batch(network.all_params(params), network.frozen["state"], x)


@jax.jit
def _state_after(network: Network, params: PyTree, x: jax.Array) -> PyTree:
    with jax.default_matmul_precision("highest"):
        return _apply_batch(network, params, x)[1]
