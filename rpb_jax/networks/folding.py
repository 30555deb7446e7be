"""Moves a network's offsets into its own weights, for use without this package."""

import dataclasses

import jax
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, flatten_by_path, format_leaf_path
from rpb_jax.networks.network import Network

# A candidate for the last bias is moved by about each of these, under weights that are disturbed by
# noise of this spread.
_BIAS_SHIFTS_TRIED = (-30, 30, -3, 3)
_SPREAD_OF_DISTURBANCE = 0.1


def fold_offsets_into_bias(network: Network, params: PyTree) -> PyTree:
    """The variables of the user's model, with the network's offsets added to its last bias.

    Args:
      network: One with offsets; see `Network.with_offsets`.
      params: The values of its random parameters.

    Raises:
      RpbError: If no parameter is simply added to the model's outputs.
    """
    offsets = np.asarray(network.frozen["offsets"])
    all_params = network.all_params(params)
    for path, leaf in reversed(flatten_by_path(all_params).items()):
        # A single logit stands for the second of two, and the first is 0.
        is_one_logit = np.size(leaf) == 1 and offsets.size == 2
        has_fitting_size = is_one_logit or np.size(leaf) == offsets.size
        if has_fitting_size and _is_last_bias(network, path):
            shift = offsets[1:] - offsets[0] if is_one_logit else offsets
            shifted = _add_to_leaf(all_params, path, shift)
            return network.adapted.variables(shifted, network.frozen["state"])
    raise RpbError(
        "the model does not end with a bias that could take the offsets: pass with_offsets=False, "
        'and add network.frozen["offsets"] to its logits'
    )


def _is_last_bias(network: Network, path: str) -> bool:
    """Whether adding to the parameter at this path adds just the same to the outputs.

    It is tried with large and small shifts of both signs, each under other weights.
    """
    leaves = flatten_by_path(network.all_params(network.mean))
    float_paths = [name for name, leaf in leaves.items() if leaf.dtype.kind == "f"]
    if path not in float_paths:
        return False
    all_random = network.with_random(float_paths)
    generator = np.random.default_rng(0)

    def disturb(leaf: np.ndarray) -> np.ndarray:
        return leaf + generator.normal(0, _SPREAD_OF_DISTURBANCE, leaf.shape).astype(leaf.dtype)

    def compute_outputs(weights: PyTree) -> np.ndarray:
        return dataclasses.replace(all_random, mean=weights).probe()[0]

    for size in _BIAS_SHIFTS_TRIED:
        weights = jax.tree.map(disturb, all_random.mean)
        shift = size * generator.uniform(0.5, 1, leaves[path].size).astype(np.float32)
        before = compute_outputs(weights)
        after = compute_outputs(_add_to_leaf(weights, path, shift))
        # The 0 before a single logit does not move.
        expected = np.pad(shift, (before.shape[-1] - shift.size, 0))
        tolerance = 1e-3 * (1 + np.abs(before).max())
        if not np.allclose(after - before, expected, rtol=0, atol=tolerance):
            return False
    return True


def _add_to_leaf(params: PyTree, path: str, shift: np.ndarray) -> PyTree:
    """The parameters with `shift`, in any shape of the right size, added to the leaf at `path`."""

    def add_if_named(leaf_path: jax.tree_util.KeyPath, leaf: np.ndarray) -> np.ndarray:
        return leaf + shift.reshape(leaf.shape) if format_leaf_path(leaf_path) == path else leaf

    return jax.tree.map_with_path(add_if_named, params)
