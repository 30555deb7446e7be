"""The running statistics of Flax's batch normalization: computing them, and putting them to use."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.base.trees import PyTree, flatten_by_path, unflatten_like
from rpb_jax.networks.network import Network

# What Flax adds to a variance by default. With another value, moving statistics into the weights is
# off only for channels that hardly vary.
_BATCH_NORM_EPSILON = 1e-5

# Pairs of random parameters and a batch of encoded inputs. All batches have the same size.
_ParamsAndInputs = Iterable[tuple[PyTree, np.ndarray]]


class _NormalizationPaths(NamedTuple):
    """The paths of one normalization's arrays: two in the state, two among the parameters."""

    mean: str
    variance: str
    scale: str
    bias: str


def are_unfitted(network: Network) -> bool:
    """Whether the model has batch statistics, and all still have mean 0 and variance 1."""
    state = flatten_by_path(network.frozen["state"])
    layers = _find_normalizations(network)
    if not layers:
        return False
    return all(
        np.all(state[layer.mean] == 0) and np.all(state[layer.variance] == 1) for layer in layers
    )


def can_be_absorbed(network: Network) -> bool:
    """Whether every normalization has a trained scale and bias, to take up its statistics."""
    trained = flatten_by_path(network.mean)
    return all(
        layer.scale in trained and layer.bias in trained for layer in _find_normalizations(network)
    )


def compute_batch_outputs(network: Network, params: PyTree, x: jax.Array) -> jax.Array:
    """The outputs (n, outputs) when `x` is normalized by its own statistics. For training only."""
    outputs, _ = _apply_with_batch_statistics(network, params, x)
    outputs = outputs.reshape(len(x), -1).astype(np.float32)
    return outputs + network.frozen.get("offsets", 0)


def fit_batch_statistics(network: Network, batches: _ParamsAndInputs) -> Network:
    """The network with the means and variances that its normalizations see on these batches.

    The batches may hold no example that will evaluate the network.
    """
    state = network.frozen["state"]
    state = unflatten_like(state, flatten_by_path(state) | _pool_batch_statistics(network, batches))
    return dataclasses.replace(network, frozen={**network.frozen, "state": state})


def absorb_batch_statistics(
    network: Network, params: PyTree, inputs: Iterable[np.ndarray]
) -> PyTree:
    """Parameters that do with the frozen statistics what `params` do with those of `inputs`.

    A normalization computes scale · (x − mean) / deviation + bias, so a change of its statistics
    can be moved into its scale and bias. The frozen arrays can then stay as they were stored.

    Args:
      network: One for which `can_be_absorbed` holds.
      params: Its random parameters, as they were trained with each batch's own statistics.
      inputs: Batches of encoded inputs, all of one size.
    """
    frozen = flatten_by_path(network.frozen["state"])
    seen = _pool_batch_statistics(network, ((params, x) for x in inputs))
    weights = {path: np.asarray(leaf) for path, leaf in flatten_by_path(params).items()}
    for layer in _find_normalizations(network):
        seen_deviation = np.sqrt(seen[layer.variance].astype(np.float32) + _BATCH_NORM_EPSILON)
        frozen_deviation = np.sqrt(frozen[layer.variance].astype(np.float32) + _BATCH_NORM_EPSILON)
        change_of_mean = frozen[layer.mean].astype(np.float32) - seen[layer.mean]
        slope = weights[layer.scale] / seen_deviation
        weights[layer.scale] = slope * frozen_deviation
        weights[layer.bias] = weights[layer.bias] + slope * change_of_mean
    return unflatten_like(params, {path: leaf.astype(np.float32) for path, leaf in weights.items()})


def _find_normalizations(network: Network) -> list[_NormalizationPaths]:
    """The layers whose state has a "mean" and a "var". Their scale and bias need not exist."""
    state = flatten_by_path(network.frozen["state"])
    layers = []
    for path in state:
        is_mean = path.rpartition("/")[2] == "mean"
        prefix = path.removesuffix("mean")
        if is_mean and prefix + "var" in state:
            # Linen keeps the statistics in a collection of their own.
            prefix_in_params = prefix.removeprefix("batch_stats/")
            layer = _NormalizationPaths(
                mean=path,
                variance=prefix + "var",
                scale=prefix_in_params + "scale",
                bias=prefix_in_params + "bias",
            )
            layers.append(layer)
    return layers


def _pool_batch_statistics(network: Network, batches: _ParamsAndInputs) -> dict[str, np.ndarray]:
    """Each normalization's mean and variance over all batches together, by path in the state."""
    states = []
    for params, x in batches:
        state = _compute_batch_state(network, params, x)
        states.append(flatten_by_path(jax.device_get(state)))
    frozen = flatten_by_path(network.frozen["state"])
    pooled = {}
    for layer in _find_normalizations(network):
        means = np.array([state[layer.mean] for state in states], float)
        variances = np.array([state[layer.variance] for state in states], float)
        # The variance within the batches, and that between them.
        variance = variances.mean(0) + means.var(0)
        pooled[layer.mean] = means.mean(0).astype(frozen[layer.mean].dtype)
        pooled[layer.variance] = variance.astype(frozen[layer.variance].dtype)
    return pooled


def _apply_with_batch_statistics(
    network: Network, params: PyTree, x: jax.Array
) -> tuple[jax.Array, PyTree]:
    """The outputs when `x` is normalized by its own statistics, and a state that holds those."""
    assert network.adapted.apply_batch is not None, "only modules have state"
    return network.adapted.apply_batch(network.all_params(params), network.frozen["state"], x)


@jax.jit
def _compute_batch_state(network: Network, params: PyTree, x: jax.Array) -> PyTree:
    """The model's state with the statistics of this batch, in full float32 precision."""
    with jax.default_matmul_precision("highest"):
        _, state = _apply_with_batch_statistics(network, params, x)
    return state
