import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpb_jax import Model, Recipe
from rpb_jax.networks import MLP, build_network
from tests.helpers import by_path

KEY = jax.random.key(0)


def stds(network):
    prior = Recipe(prior_scale=2.0).first_prior(network)
    return {path: leaf.flat[0] for path, leaf in by_path(prior.std).items()}


def test_a_built_in_model_gets_twice_its_spread_less_a_part_for_its_depth():
    network = build_network(KEY, MLP(3, hidden=(5, 5)), (4,), 3)
    for path, std in stds(network).items():
        spread = np.std(by_path(network.mean)[path]) or 0.1
        assert std == pytest.approx(2 * np.sqrt(2 / 3) * spread, rel=0.005)


class StartsNearZero(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        tiny = nn.initializers.normal(1e-6)
        x = nn.Embed(5, 4, name="words")(tokens) + self.param("places", tiny, (3, 4))
        x = x + nn.MultiHeadDotProductAttention(2, kernel_init=tiny, name="attention")(x)
        branch = nn.Dense(4, kernel_init=tiny, bias_init=tiny, name="hidden")(x)
        x = x + branch * self.param("gate", nn.initializers.zeros, (4,))
        return nn.Dense(3, kernel_init=nn.initializers.zeros, name="head")(x.mean(1))


def test_parameters_are_told_by_their_use_and_none_is_left_without_room():
    network = build_network(KEY, StartsNearZero(), (3,), 3, np.int32)
    # Six layers: a hidden one gets 3^-1.5 of the room, and the last one 2.5 times as much.
    std = stds(network)
    hidden = 3**-1.5
    of_a_layer = 0.5 / np.sqrt(4)
    expected = {
        "words/embedding": np.std(network.mean["words"]["embedding"]),
        "places": 0.25,
        "gate": hidden,
        "attention/query/bias": hidden * 0.1,
        "attention/query/kernel": hidden * of_a_layer,
        "attention/out/kernel": hidden * of_a_layer,
        "head/kernel": 2.5 * of_a_layer,
    }
    assert {path: std[path] / 2 for path in expected} == pytest.approx(expected, rel=0.005)
    assert min(std.values()) > 0.03
    assert std["head/kernel"] > std["places"] > std["hidden/kernel"]


def test_the_joined_kernels_of_a_recurrent_cell_are_weights():
    def apply_fn(p, x):
        return x @ jnp.concatenate([p["in"]["kernel"], p["forget"]["kernel"]], 1)

    params = {name: {"kernel": np.ones((16, 2))} for name in ("in", "forget")}
    network = build_network(KEY, Model(apply_fn, params, never_saw_data=True), (16,), None)
    assert list(stds(network).values()) == pytest.approx([2 * 0.5 / np.sqrt(16)] * 2)


def layers(rng, draw, bias):
    shapes = {"first": (20, 30), "last": (30, 3)}
    return {
        name: {
            "w": draw(rng, shape) / np.sqrt(shape[0]),
            "b": bias(rng, shape[1:]) / shape[0] ** 0.5,
        }
        for name, shape in shapes.items()
    }


def normal(rng, shape):
    return rng.normal(size=shape)


def uniform(rng, shape):
    return rng.uniform(-1, 1, shape)


def zeros(rng, shape):
    return np.zeros(shape)


def two_layers(p, x):
    return jnp.tanh(x @ p["first"]["w"] + p["first"]["b"]) @ p["last"]["w"] + p["last"]["b"]


def network_of(apply_fn, params):
    inputs = len(jax.tree.leaves(params.get("first", params))[-1])
    return build_network(KEY, Model(apply_fn, params, never_saw_data=True), (inputs,), None)


def looks_fresh(network):
    """Whether its matrices get the room of fresh weights, and not a fifth of it."""
    std = stds(network)
    start = by_path(network.mean)
    return all(std[path] > np.std(start[path]) for path in start if path.endswith("w"))


def test_fresh_weights_are_told_from_trained_ones():
    rng = np.random.default_rng(0)
    network = network_of(two_layers, layers(np.random.default_rng(0), normal, zeros))

    def look_fresh(params):
        if "w" in params:
            return looks_fresh(network_of(lambda p, x: x @ p["w"], params))
        return looks_fresh(dataclasses.replace(network, mean=params))

    for _ in range(30):
        assert look_fresh(layers(rng, normal, zeros))  # Flax and Haiku
        assert look_fresh(layers(rng, uniform, uniform))  # Equinox
    assert not look_fresh(layers(rng, normal, normal))
    assert not look_fresh({"w": np.eye(4)})
    # What training does: it adds a few strong directions.
    trained = rng.normal(size=(20, 30)) + np.outer(rng.normal(size=20), rng.normal(size=30))
    assert not look_fresh({"w": trained / 10})


def test_only_trained_weights_get_a_fifth_of_the_room():
    for bias, factor in ((zeros, 2), (normal, 0.4)):
        params = layers(np.random.default_rng(0), normal, bias)
        network = network_of(two_layers, params)
        expected = factor * np.std(params["first"]["w"])
        assert stds(network)["first/w"] == pytest.approx(expected, rel=0.005)
