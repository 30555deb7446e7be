"""Starts a regression's last layer in the target's units, so that it trains as on a standard one.

Only the starting weights and the size of the steps change. The network is still the plain model,
so what is measured, stored and served needs no scaling around it.
"""

import collections
import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from rpb_jax.base.trees import by_path
from rpb_jax.networks.network import Network, TargetUnits, synthetic


def in_units(network: Network, centre: np.ndarray, spread: np.ndarray, loss: float) -> Network:
    """The network with the outputs `centre + spread × outputs`, if a dense layer gives them.

    Args:
      network: As it was built.
      centre: Shape (outputs,).
      spread: Shape (outputs,), positive.
      loss: See `TargetUnits`.
    """
    for kernel, bias in _dense_layers(network, len(centre)):
        is_transposed = by_path(network.mean)[kernel].shape[-1] != len(centre)
        factors = {kernel: spread[:, None] if is_transposed else spread, bias: spread}
        units = TargetUnits({bias: centre}, factors, np.float32(loss))
        if network.is_built_in or _moves_outputs(network, units, centre, spread):
            return dataclasses.replace(network, mean=units.own(network.mean), units=units)
    return network


def _dense_layers(network: Network, width: int) -> Iterator[tuple[str, str]]:
    """The paths of each random matrix and bias that could give so many outputs, the last first."""
    leaves, layers = by_path(network.mean), collections.defaultdict(list)
    for path in leaves:
        layers[path.rpartition("/")[0]].append(path)
    for paths in reversed(layers.values()):
        biases = [path for path in paths if leaves[path].shape == (width,)]
        kernels = [path for path in paths if leaves[path].ndim == 2 and width in leaves[path].shape]
        yield from zip(reversed(kernels), reversed(biases), strict=False)


def _moves_outputs(
    network: Network, units: TargetUnits, centre: np.ndarray, spread: np.ndarray
) -> bool:
    params, x = synthetic(network)
    apply = jax.jit(network.apply)
    with jax.default_matmul_precision("highest"):
        before, after = (np.asarray(apply(each, x)) for each in (params, units.own(params)))
    return np.allclose(after, centre + spread * before, 1e-5, 1e-2 * spread * np.abs(before).max())
