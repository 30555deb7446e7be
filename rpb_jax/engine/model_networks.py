"""Turns a `Model`, built in or the user's own, into the `Network` for an encoder's inputs."""

import dataclasses
import math

import jax

from rpb_jax.base.errors import RpbError
from rpb_jax.data import Encoder
from rpb_jax.networks.building import build_blank_network, build_network
from rpb_jax.networks.built_in_models import BUILT_IN_MODELS
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.randomness.keys import Purpose, derive_key, make_seed_key


def build_model_network(
    key: jax.Array | None, model: Model, encoder: Encoder, *, is_new: bool = True
) -> Network:
    """Builds the model's network for the inputs and classes of this encoder.

    A model is what the user names or hands in. Its network is that model as a pure function for
    inputs of one shape, together with its starting weights.

    Args:
      key: Draws the starting weights. Pass None if stored weights will replace them: a built-in
        model then draws none.
      model: The model. If it is built in, its `definition` must be its name.
      encoder: Gives the shape and type of an input, and the classes.
      is_new: False for a stored run, whose model is taken as it was when the run began.
    """
    n_classes = None if encoder.classes is None else len(encoder.classes)
    shape = encoder.input_shape
    dtype = encoder.input_dtype
    weights_key = derive_key(make_seed_key(0) if key is None else key, Purpose.INITIALISE)
    name = model.definition
    if not isinstance(name, str):
        return build_network(
            weights_key,
            model,
            shape,
            n_classes,
            dtype,
            packing=encoder.packing,
            for_training=is_new,
        )
    _check_built_in_model(name, encoder)
    n_targets = math.prod(encoder.label_shape)
    if model.frozen or model.params is not None:
        module = BUILT_IN_MODELS[name](n_classes or n_targets)
        model = dataclasses.replace(model, definition=module)
        return build_network(weights_key, model, shape, n_classes, dtype)
    network = build_blank_network(name, shape, n_classes, dtype, n_targets)
    if key is None:
        return network
    return dataclasses.replace(network, mean=network.restarted(weights_key))


def _check_built_in_model(name: str, encoder: Encoder) -> None:
    """Refuses inputs that no built-in model takes, and a name that none has."""
    if encoder.packing is not None:
        raise RpbError(
            f"x is several arrays, but the built-in model {name} takes one: join them, or pass "
            "a model of your own"
        )
    if name not in BUILT_IN_MODELS:
        raise RpbError(
            f"a model is one of {', '.join(BUILT_IN_MODELS)} or package.module:factory, "
            f"not {name!r}"
        )
