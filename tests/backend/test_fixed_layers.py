import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpb_jax import Model, Recipe, sampling, train
from rpb_jax.backend import fixed_layers
from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.devices import Devices
from rpb_jax.backend.scoring import Scorer
from rpb_jax.core import Goal
from rpb_jax.networks import build_network
from rpb_jax.training.step import RecipeStep
from tests.sampling.cases import KEY, Arrays, first_output, network_of, uneven

X = np.random.default_rng(0).normal(size=(300, 4)).astype("f")


class Backbone(nn.Module):
    """Three values cross the cut, one of them a mask, and a frozen layer comes after it."""

    @nn.compact
    def __call__(self, x):
        hidden = jnp.tanh(nn.Dense(6, name="first")(x))
        mixed = jnp.where(hidden > 0, nn.Dense(6, name="head")(hidden), 0)
        return nn.Dense(3, name="last")(mixed) + x[:, :3]


@pytest.fixture(scope="module")
def network():
    return build_network(KEY, Model(Backbone(), frozen=("first", "last")), (4,), 3)


class Counted(Arrays):
    read = 0

    def take(self, positions):
        self.read += len(positions)
        return super().take(positions)


@pytest.mark.slow
def test_features_are_computed_once_and_change_no_draw(network):
    source, devices = Counted(X), Devices.all()
    feed = DeviceExamples(source, devices, resident=False)
    later, features = fixed_layers.skip(network, feed.first(200))
    assert (later.example.shape, len(features)) == ((6 + 6 + 3,), 200)
    assert sampling.exactly_sampled(later) == sampling.exactly_sampled(network) == ["head/kernel"]

    def scores():
        return Scorer(network, devices).scores(KEY, uneven(network), feed, range(300), first_output)

    skipped, read = scores(), source.read
    scores()
    assert source.read == read
    feed = DeviceExamples(source, devices, resident=False, part=1000 / devices.resident_bytes())
    assert fixed_layers.skip(network, feed) == (network, feed)
    np.testing.assert_allclose(skipped, scores(), atol=1e-5)


def test_other_frozen_values_give_other_features(network):
    feed = DeviceExamples(Arrays(X), Devices.all())
    doubled = dataclasses.replace(network, frozen=jax.tree.map(lambda a: 2 * a, network.frozen))
    for one in (network, doubled, network):
        scores = Scorer(one, feed.devices).fixed_scores(one.mean, feed, range(300), first_output)
        expected = jax.jit(type(one).apply)(one, one.mean, X)[:, 0]
        np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_a_network_that_starts_with_random_weights_is_left_alone():
    network, feed = network_of("dense")[0], DeviceExamples(Arrays(X), Devices.all())
    assert fixed_layers.skip(network, feed) == (network, feed)


@pytest.mark.slow
def test_training_from_features_is_the_same_training(network, monkeypatch):
    def trained():
        source, trainer = Counted(X), RecipeStep(network, Recipe(optimizer="sgd", batch_size=50))
        feed = DeviceExamples(source, Devices.all(), resident=False)
        (posterior,) = train([Job(KEY, trainer, uneven(network), feed, range(3), Goal(100, 8))])
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(posterior)]), source.read

    from_features, read = trained()
    monkeypatch.setattr(RecipeStep, "needs_inputs", True)
    from_inputs, read_each_step = trained()
    np.testing.assert_allclose(from_features, from_inputs, atol=1e-5)
    assert read < read_each_step


def test_a_constant_that_has_changed_gives_other_features():
    feed, matrix = DeviceExamples(Arrays(X), Devices.all()), np.ones((4, 3), np.float32)
    model = Model(lambda params, x: (x @ matrix) * params, np.ones(3, "f"), never_saw_data=True)
    for sign in (1, -1):
        matrix = sign * matrix
        network = build_network(KEY, model, (4,), 3)
        assert fixed_layers.skip(network, feed)[1] is not feed
        scorer = Scorer(network, feed.devices)
        scores = scorer.fixed_scores(network.mean, feed, range(300), first_output)
        np.testing.assert_allclose(scores, sign * X.sum(1), atol=1e-5)
