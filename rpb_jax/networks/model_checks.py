"""Tries a new network on synthetic inputs: refuses an impure model, and warns of likely mistakes.

The refusals protect the user from certifying another function than the one they would run. The
certificate does not rest on them: the network gives its model one example at a time, always with
the same state and keys.
"""

import dataclasses
import warnings

import jax
import numpy as np

from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError, RpbWarning
from rpb_jax.base.trees import PyTree
from rpb_jax.networks.adapters import DRAWS_RANDOM_NUMBERS, UPDATES_ITS_STATE, Effects
from rpb_jax.networks.network import Network, agrees_with_probe, make_probe_arguments
from rpb_jax.randomness.keys import make_seed_key
from rpb_jax.sampling import program as programs

# Mixing the examples of a batch changes outputs by far more than this part of the largest.
_BATCH_TOLERANCE = 0.05
# Red, green, blue and alpha.
_MOST_IMAGE_CHANNELS = 4
# A model is called with this many keys, to see whether its outputs depend on them.
_KEYS_TRIED = 4
# This many sets of random weights of this spread are tried, to see whether outputs leave [0, 1].
_LARGE_WEIGHTS_TRIED = 8
_SPREAD_OF_LARGE_WEIGHTS = 3


def check_new_network(network: Network, *, gives_logits: bool) -> None:
    """Refuses a model that is no fixed function of one example, and warns of likely mistakes.

    Args:
      network: As it was just built.
      gives_logits: Whether its outputs will be read as the logits of classes.
    """
    _warn_of_channels_first(network)
    if network.is_built_in:
        return
    _check_has_no_effects(network)
    _check_examples_stay_apart(network)
    if gives_logits and _seems_to_give_probabilities(network):
        _warn_about_model(
            "The model seems to end in a sigmoid or softmax, but its outputs are read as logits: "
            "it will learn badly, and with one output it always predicts the second class. "
            "Return the values that go into that last function."
        )


def _check_has_no_effects(network: Network) -> None:
    """Refuses a model that changes its own state, or whose outputs depend on its random keys."""
    find_effects = network.adapted.effects
    if find_effects is None:
        return

    @compiling.jit(compiling.Runs.ONCE)
    def call_model(network: Network, params: PyTree, x: jax.Array, key: jax.Array) -> Effects:
        return find_effects(network.all_params(params), network.frozen["state"], x, key)

    params, x = make_probe_arguments(network)
    first, *others = [
        call_model(network, params, x, make_seed_key(seed)) for seed in range(_KEYS_TRIED)
    ]
    changed = [path for path, has_changed in first.has_changed.items() if has_changed]
    if changed:
        raise RpbError(UPDATES_ITS_STATE.format(changed[0]))
    # Loose enough for a GPU, whose sums need not repeat exactly.
    repeats_itself = all(
        np.allclose(first.outputs, other.outputs, rtol=1e-4, atol=1e-6, equal_nan=True)
        for other in others
    )
    if not repeats_itself:
        raise RpbError(DRAWS_RANDOM_NUMBERS.format(""))


def _check_examples_stay_apart(network: Network) -> None:
    """Refuses a model whose outputs for a batch are not those for each of its examples alone."""
    outputs = network.probe()
    alone = outputs[0]
    together = outputs[1]
    is_finite = np.isfinite(alone)
    if not is_finite.any():
        _warn_about_model(
            "The model has no finite output on synthetic inputs: a change of it goes unseen."
        )
    elif not agrees_with_probe(network, np.where(is_finite, together, alone), _BATCH_TOLERANCE):
        raise RpbError(
            "the model's output for one example depends on the others in its batch (batch "
            "statistics): use Flax's BatchNorm or LayerNorm"
        )


def _seems_to_give_probabilities(network: Network) -> bool:
    """Whether the outputs stay in [0, 1], and pass ½, under weights that throw logits far out."""
    generator = np.random.default_rng(0)

    def draw_large_weights(leaf: np.ndarray) -> np.ndarray:
        return _SPREAD_OF_LARGE_WEIGHTS * generator.standard_normal(leaf.shape, np.float32)

    largest = 0.0
    for _ in range(_LARGE_WEIGHTS_TRIED):
        weights = jax.tree.map(draw_large_weights, network.mean)
        outputs = dataclasses.replace(network, mean=weights).probe()[0]
        if np.any((outputs < 0) | (outputs > 1)):
            return False
        largest = np.max(outputs, where=np.isfinite(outputs), initial=largest)
    return largest > 0.5


def _warn_of_channels_first(network: Network) -> None:
    """Warns if the inputs look like (channels, height, width) but the model takes channels last."""
    shape = network.example.shape
    looks_channels_first = len(shape) == 3 and shape[0] <= _MOST_IMAGE_CHANNELS < min(shape[1:])
    if looks_channels_first and (network.is_built_in or _convolves_with_channels_last(network)):
        _warn_about_model(
            f"Inputs of shape {shape} look like images with channels first, but the model takes "
            "channels last and will learn badly: pass x.transpose(0, 2, 3, 1)."
        )


def _convolves_with_channels_last(network: Network) -> bool:
    """Whether the first convolution takes the inputs as they are, with their channels last."""
    program = programs.trace(network.apply_parts, network.mean, network.frozen, network.example)
    for operation in program.operations:
        if operation.primitive.name == "conv_general_dilated":
            batch_shape = operation.invars[0].aval.shape
            channel_axis = operation.params["dimension_numbers"].lhs_spec[1]
            return batch_shape[1:] == network.example.shape and channel_axis == 3
    return False


def _warn_about_model(message: str) -> None:
    warnings.warn(message, RpbWarning, stacklevel=2)
