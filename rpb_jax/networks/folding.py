"""Moves a network's offsets into its own weights, for use without this package."""

import dataclasses

import jax
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, by_path, path_name
from rpb_jax.networks.network import Network


def with_offsets_in_bias(network: Network, params: PyTree) -> PyTree:
    """The model's variables, with the offsets added to the bias that its outputs end with."""
    offsets = np.asarray(network.frozen["offsets"])
    for path, leaf in reversed(by_path(network.all_params(params)).items()):
        # A single logit stands for the second of two, and the first is 0.
        is_one_logit = np.size(leaf) == 1 and offsets.size == 2
        if (is_one_logit or np.size(leaf) == offsets.size) and _is_last_bias(network, path):
            shift = offsets[1:] - offsets[0] if is_one_logit else offsets
            moved = _shifted(network.all_params(params), path, shift)
            return network.adapted.variables(moved, network.frozen["state"])
    raise RpbError(
        "the model does not end with a bias that could take the offsets: pass with_offsets=False, "
        'and add network.frozen["offsets"] to its logits'
    )


def _is_last_bias(network: Network, path: str) -> bool:
    """Whether moves of this array, large or small and under several weights, move the outputs."""
    generator = np.random.default_rng(0)
    floats = [
        p for p, a in by_path(network.all_params(network.mean)).items() if a.dtype.kind == "f"
    ]
    if path not in floats:
        return False
    start = network.with_random(floats)
    for size in (-30, 30, -3, 3):
        wild = jax.tree.map(
            lambda a: a + generator.normal(0, 0.1, a.shape).astype(a.dtype), start.mean
        )
        shift = size * generator.uniform(0.5, 1, by_path(wild)[path].size).astype(np.float32)
        before, after = (
            dataclasses.replace(start, mean=mean).probe()[0]
            for mean in (wild, _shifted(wild, path, shift))
        )
        moved = np.pad(shift, (before.shape[-1] - shift.size, 0))
        if not np.allclose(after - before, moved, 0, 1e-3 * (1 + np.abs(before).max())):
            return False
    return True


def _shifted(params: PyTree, path: str, shift: np.ndarray) -> PyTree:
    return jax.tree.map_with_path(
        lambda at, leaf: leaf + shift.reshape(leaf.shape) if path_name(at) == path else leaf, params
    )
