"""σ₀, the standard deviation of each weight under π_0. No input has a say in it.

It depends on two guesses: what each parameter does, read from the model's traced program, and
whether its starting values were trained. A wrong guess costs tightness and never validity, and
neither replaces the declaration `never_saw_data`.
"""

import dataclasses
import math

import jax
import numpy as np

from rpb_jax.base.trees import PyTree
from rpb_jax.networks.network import Network
from rpb_jax.networks.parameter_roles import ParameterKind, ParameterRole, guess_parameter_roles
from rpb_jax.networks.untrained_weights import are_weights_untrained

# Trained weights get this part of σ₀, so that noise does not drown what they know.
_PRETRAINED_SCALE = 0.2
# An array with less spread than this, such as a bias drawn at 1e-6, counts as constant.
_NEGLIGIBLE_SPREAD = 1e-4
# What stands in for the spread of a constant array.
_SPREAD_OF_CONSTANTS = 0.1
# Positions and class tokens usually start near 0, and must grow to the size of what they join.
_LEAST_SIZE_OF_POSITIONS = 0.25
# A gain that starts below this is meant to switch a residual branch off.
_SWITCHED_OFF_GAIN = 0.01
# However deep a model is, its last layer gets at most this many times its own size.
_LARGEST_FACTOR_OF_LAST_LAYER = 2.5


def choose_prior_std(network: Network, scale: float) -> PyTree:
    """σ₀ for each random parameter, shaped like `network.mean`. It is the same within an array.

    Each array gets `scale` times the spread of its starting values, adapted to the model. In a
    built-in or pretrained model, all arrays get less as it gets deeper. In any other, each is
    adapted to its role.

    Args:
      network: Its starting values and its program decide.
      scale: σ₀ as a multiple of the spread of an array's starting values, in a model of two layers.
    """
    units = network.units
    if units is not None:
        standard = dataclasses.replace(
            network, mean=units.convert_to_standard(network.mean), units=None
        )
        return units.convert_std_to_target(choose_prior_std(standard, scale))

    leaves, structure = jax.tree.flatten(network.mean)
    is_pretrained = _is_pretrained(network)
    if network.is_built_in or is_pretrained:
        # Noise adds up over the layers.
        layers = sum(leaf.ndim > 1 for leaf in leaves)
        scale *= math.sqrt(2 / max(layers, 2))
        if is_pretrained:
            scale *= _PRETRAINED_SCALE
        sizes = [_measure_spread_or_default(leaf) for leaf in leaves]
    else:
        roles = guess_parameter_roles(network)
        depth = max(_count_weight_layers(roles) / 2, 1)
        pairs = zip(leaves, roles, strict=True)
        sizes = [_choose_size_for_role(leaf, role, depth) for leaf, role in pairs]
    stds = [
        np.full(leaf.shape, scale * size, np.float32)
        for leaf, size in zip(leaves, sizes, strict=True)
    ]
    return jax.tree.unflatten(structure, stds)


def count_untrained_layers(network: Network) -> int:
    """How many dense layers and convolutions are trained from a random start; 0 if pretrained."""
    if _is_pretrained(network):
        return 0
    return _count_weight_layers(guess_parameter_roles(network))


def _is_pretrained(network: Network) -> bool:
    """Whether the model brought its starting weights, and they look as if they were trained."""
    return network.brings_weights and not are_weights_untrained(network.mean)


def _count_weight_layers(roles: list[ParameterRole]) -> int:
    """The number of dense layers and convolutions among parameters with these roles."""
    return sum(role.kind in (ParameterKind.WEIGHTS, ParameterKind.LAST_WEIGHTS) for role in roles)


def _choose_size_for_role(leaf: np.ndarray, role: ParameterRole, depth: float) -> float:
    """How far an untrained array should be free to move: its σ₀ at a scale of 1.

    A deep model learns only while the signal outweighs the noise of its hidden layers, so those
    get little. Its last layer gets more: that noise is what smooths the loss in training.

    Args:
      leaf: The array's starting values.
      role: What it does in the model.
      depth: Half the model's number of layers, and at least 1.
    """
    hidden_factor = max(depth**-1.5, 0.3 / depth)
    spread = _measure_spread(leaf)
    # What keeps a layer's outputs near the size of its inputs, however small it starts.
    size_of_layer = max(spread, 0.5 / math.sqrt(role.fan_in))
    match role.kind:
        case ParameterKind.WEIGHTS:
            return hidden_factor * size_of_layer
        case ParameterKind.LAST_WEIGHTS:
            return min(depth, _LARGEST_FACTOR_OF_LAST_LAYER) * size_of_layer
        case ParameterKind.TABLE:
            return _measure_spread_or_default(leaf)
        case ParameterKind.POSITIONS:
            return max(hidden_factor * spread, _LEAST_SIZE_OF_POSITIONS)
        case ParameterKind.GAIN if np.abs(leaf).max() < _SWITCHED_OFF_GAIN:
            return hidden_factor
        case _:
            return hidden_factor * _measure_spread_or_default(leaf)


def _measure_spread(leaf: np.ndarray) -> float:
    """The standard deviation of an array's entries, to three digits; 0 if it is negligible."""
    # Rounded, so that the last digits of a sum cannot change it.
    spread = float(f"{np.std(leaf, dtype=np.float64):.3g}")
    return spread if spread >= _NEGLIGIBLE_SPREAD else 0.0


def _measure_spread_or_default(leaf: np.ndarray) -> float:
    """The array's spread, or a fixed stand-in if it starts constant."""
    return _measure_spread(leaf) or _SPREAD_OF_CONSTANTS
