"""Starts a regression's last layer in the target's units, so that it trains as on a standard one.

Only the starting weights and the size of the steps change. The network is still the plain model,
so what is measured, stored and served needs no scaling around it.
"""

import collections
import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from rpb_jax.base.trees import flatten_by_path
from rpb_jax.networks.network import Network, TargetUnits, make_probe_arguments


def scale_last_layer(
    network: Network, centre: np.ndarray, spread: np.ndarray, loss: float
) -> Network:
    """The network with its last layer scaled, so that its outputs are `centre + spread × outputs`.

    If no random dense layer gives the outputs, the network is returned as it is.

    Args:
      network: As it was built.
      centre: Shape (outputs,). The centre of the targets.
      spread: Shape (outputs,), positive. Their spread.
      loss: How much lower the loss of exact answers is than that of a constant one.
    """
    outputs = len(centre)
    for kernel, bias in _find_candidate_last_layers(network, outputs):
        has_outputs_last = flatten_by_path(network.mean)[kernel].shape[-1] == outputs
        kernel_factors = spread if has_outputs_last else spread[:, None]
        units = TargetUnits(
            shifts={bias: centre},
            factors={kernel: kernel_factors, bias: spread},
            loss=np.float32(loss),
        )
        if network.is_built_in or _do_units_scale_outputs(network, units, centre, spread):
            return dataclasses.replace(
                network, mean=units.convert_to_target(network.mean), units=units
            )
    return network


def _find_candidate_last_layers(network: Network, outputs: int) -> Iterator[tuple[str, str]]:
    """The paths of each random kernel and bias whose width is `outputs`, the last layer first."""
    leaves = flatten_by_path(network.mean)
    paths_by_layer = collections.defaultdict(list)
    for path in leaves:
        layer, _, _ = path.rpartition("/")
        paths_by_layer[layer].append(path)
    for paths in reversed(paths_by_layer.values()):
        shapes = {path: leaves[path].shape for path in paths}
        biases = [path for path, shape in shapes.items() if shape == (outputs,)]
        kernels = [path for path, shape in shapes.items() if len(shape) == 2 and outputs in shape]
        yield from zip(reversed(kernels), reversed(biases), strict=False)


def _do_units_scale_outputs(
    network: Network, units: TargetUnits, centre: np.ndarray, spread: np.ndarray
) -> bool:
    """Whether weights in these units turn the outputs into `centre + spread × outputs`.

    They do if the layer that they scale really is the last. It is tried on synthetic inputs.
    `units` holds the factors and shifts that convert one layer's weights to the target's scale.
    """
    params, x = make_probe_arguments(network)
    apply = jax.jit(network.apply)
    with jax.default_matmul_precision("highest"):
        before = np.asarray(apply(params, x))
        after = np.asarray(apply(units.convert_to_target(params), x))
    tolerance = 1e-2 * spread * np.abs(before).max()
    return np.allclose(after, centre + spread * before, rtol=1e-5, atol=tolerance)
