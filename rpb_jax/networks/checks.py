"""Refuses a model that is no fixed function of one example, and warns of likely mistakes."""

import dataclasses
import warnings

import jax
import numpy as np

from rpb_jax.errors import RpbError, RpbWarning
from rpb_jax.networks import adapters, probing
from rpb_jax.networks.network import Network
from rpb_jax.sampling import fast_or_plain
from rpb_jax.sampling import program as programs

# Mixing the examples of a batch changes outputs by far more than this part of the largest.
_BATCH_TOLERANCE = 0.05
_MOST_CHANNELS = 4


def check(network: Network, *, gives_logits: bool) -> None:
    """Tries the network on synthetic inputs.

    The refusals protect the user from certifying another function than the one they would run.
    The certificate does not rest on them: the network gives its model one example at a time,
    always with the same state and keys.
    """
    _warn_of_channels_first(network)
    if network.is_stock:
        return
    _refuse_effects(network)
    outputs = network.probe()
    alone, together = outputs[0], outputs[1]
    finite = np.isfinite(alone)
    if not finite.any():
        _warn("The model has no finite output on synthetic inputs: a change of it goes unseen.")
    elif not probing.agrees(network, np.where(finite, together, alone), _BATCH_TOLERANCE):
        raise RpbError(
            "the model's output for one example depends on the others in its batch (batch "
            "statistics): use Flax's BatchNorm or LayerNorm"
        )
    if gives_logits and _gives_probabilities(network):
        _warn(
            "The model seems to end in a sigmoid or softmax, but its outputs are read as logits: "
            "it will learn badly, and with one output it always predicts the second class. "
            "Return the values that go into that last function."
        )


def _refuse_effects(network: Network) -> None:
    if (effects := network.adapted.effects) is None:
        return

    @jax.jit
    def run(network: Network, key: jax.Array) -> tuple[jax.Array, dict]:
        params, x = probing.synthetic(network)
        return effects(network.all_params(params), network.frozen["state"], x, key)

    keys = [jax.random.key(seed, impl="threefry2x32") for seed in range(4)]
    (first, changed), *others = [run(network, key) for key in keys]
    if paths := [path for path, has_changed in changed.items() if has_changed]:
        raise RpbError(adapters.STATEFUL.format(paths[0]))
    # Loose enough for a GPU, whose sums need not repeat exactly.
    if not all(np.allclose(first, other, 1e-4, 1e-6, equal_nan=True) for other, _ in others):
        raise RpbError(adapters.RANDOM.format(""))


def _gives_probabilities(network: Network) -> bool:
    """Whether the outputs stay in [0, 1] under weights that would throw logits far outside."""
    generator, largest = np.random.default_rng(0), 0.0
    for _ in range(8):
        wild = jax.tree.map(
            lambda leaf: 3 * generator.standard_normal(leaf.shape, np.float32), network.mean
        )
        outputs = dataclasses.replace(network, mean=wild).probe()[0]
        if np.any((outputs < 0) | (outputs > 1)):
            return False
        largest = np.max(outputs, where=np.isfinite(outputs), initial=largest)
    return largest > 0.5


def _warn_of_channels_first(network: Network) -> None:
    shape = network.example.shape
    looks_so = len(shape) == 3 and shape[0] <= _MOST_CHANNELS < min(shape[1:])
    if looks_so and (
        network.is_stock or fast_or_plain(lambda: _convolves_with_channels_last(network), bool)
    ):
        _warn(
            f"Inputs of shape {shape} look like images with channels first, but the model takes "
            "channels last and will learn badly: pass x.transpose(0, 2, 3, 1)."
        )


def _convolves_with_channels_last(network: Network) -> bool:
    """Whether the first convolution takes the inputs' last axis for their channels."""
    program = programs.trace(network.apply_parts, network.mean, network.frozen, network.example)
    for operation in program.operations:
        if operation.primitive.name == "conv_general_dilated":
            images = operation.invars[0].aval.shape
            channel_axis = operation.params["dimension_numbers"].lhs_spec[1]
            return images[1:] == network.example.shape and channel_axis == 3
    return False


def _warn(message: str) -> None:
    warnings.warn(message, RpbWarning, stacklevel=2)
