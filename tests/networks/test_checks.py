"""Warnings of likely mistakes, and the probe that recognises a model."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpb_jax import Model, RpbError, RpbWarning
from rpb_jax.networks import CNN, build_network

KEY = jax.random.key(0)


def ending_in(function, width):
    model = Model(lambda p, x: function(x @ p), np.full((4, width), 0.01), never_saw_data=True)
    return build_network(KEY, model, (4,), 2)


@pytest.mark.parametrize(
    ("function", "width"), [(lambda z: 1 / (1 + jnp.exp(-z)), 1), (jax.nn.softmax, 2)]
)
def test_probabilities_in_place_of_logits_are_pointed_out(function, width):
    with pytest.warns(RpbWarning, match="sigmoid or softmax"):
        ending_in(function, width)


@pytest.mark.parametrize(("function", "width"), [(jnp.tanh, 1), (jax.nn.log_softmax, 2)])
def test_logits_are_not(function, width):
    with warnings.catch_warnings(action="error", category=RpbWarning):
        ending_in(function, width)


@pytest.mark.slow
def test_channels_first_are_pointed_out_unless_the_model_takes_them():
    flax_conv = nn.Sequential([nn.Conv(2, (1, 1)), lambda x: x.mean((1, 2))])
    for model in (CNN(2), flax_conv):
        with pytest.warns(RpbWarning, match=r"channels first.*transpose\(0, 2, 3, 1\)"):
            build_network(KEY, model, (3, 8, 8), 2)

    def channels_first(kernel, x):
        return jax.lax.conv(x, kernel, (1, 1), "VALID").mean((2, 3))

    with warnings.catch_warnings(action="error", category=RpbWarning):
        model = Model(channels_first, np.ones((2, 3, 1, 1)), never_saw_data=True)
        build_network(KEY, model, (3, 8, 8), 2)


def test_a_bfloat16_model_is_known_despite_rounding_but_not_after_a_change():
    weights = list(np.random.default_rng(0).normal(0, 0.35, (6, 16, 16)))

    def network(dtype, slope=0.0):
        def apply_fn(weights, x):
            for kernel in weights:
                x = jax.nn.leaky_relu(x.astype(dtype), slope) @ kernel.astype(dtype)
            return x

        return build_network(KEY, Model(apply_fn, weights, never_saw_data=True), (16,), 16)

    # Other hardware may keep more digits between operations, at the most all of float32's.
    short = network(jnp.bfloat16)
    full = network(jnp.float32)
    assert short.matches_probe(full.probe()[0])
    assert not full.matches_probe(short.probe()[0])
    assert not short.matches_probe(network(jnp.bfloat16, slope=0.1).probe()[0])


def test_complex_weights_are_frozen_only_if_asked_or_stored_so():
    def apply(params, x):
        return jnp.abs(x @ params["phases"]) @ params["head"]

    params = {"phases": np.full((4, 3), 1j, np.complex64), "head": np.ones((3, 2), np.float32)}
    unasked = Model(apply, params, never_saw_data=True)
    with pytest.raises(RpbError, match=r"complex weights cannot be trained \(phases\)"):
        build_network(KEY, unasked, (4,), 2)
    asked = Model(apply, params, frozen="phases", never_saw_data=True)
    assert build_network(KEY, asked, (4,), 2).mean["phases"] is None
    assert build_network(KEY, unasked, (4,), 2, for_training=False).mean["phases"] is None
