"""Leading layers in which nothing is random are computed once for each example."""

import dataclasses
from concurrent import futures
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rpb_jax
from rpb_jax import Model, Recipe, Run, certificates, data
from rpb_jax.networks import build_network, exactly_sampled
from tests.helpers import blobs
from tests.training.learning import KEY, fitted, handed

pytestmark = pytest.mark.slow

X, Y = blobs(300)
RECIPE = Recipe(optimizer="sgd", batch_size=50, epochs=2, point_epochs=2)
passed = []


def count_calls(x):
    """The inputs, whose number is added to `passed` whenever a program computes them."""

    def count(x):
        passed.append(x.size // x.shape[-1])
        return x

    return jax.pure_callback(count, jax.typeof(x), x, vmap_method="broadcast_all")


class Backbone(nn.Module):
    """Three values cross the cut, one of them a mask, and a frozen layer comes after it."""

    mask_type: Any = bool

    @nn.compact
    def __call__(self, x):
        hidden = jnp.tanh(nn.Dense(6, name="first")(count_calls(x)))
        head = nn.Dense(6, name="head")(hidden)
        mixed = jax.lax.select_n((hidden > 0).astype(self.mask_type), 0 * head, head)
        return nn.Dense(3, name="last")(mixed) + x[:, :3]


def backbone(mask_type):
    return build_network(KEY, Model(Backbone(mask_type), frozen=("first", "last")), (4,), 3)


@pytest.fixture(scope="module")
def network():
    return backbone(bool)


def run_of(network, stages, epochs):
    """A run, and how many inputs its training and its measuring put through the first layer."""
    sample = data.prepare(data.from_arrays(X, Y), scaling="none")
    plan = certificates.recursive(300, stages=stages, split="uniform", n_reserved=sample.n_reserved)
    passed.clear()
    posteriors = rpb_jax.fit(KEY, plan, network, sample, RECIPE.with_settings({"epochs": epochs}))
    in_training = sum(passed)
    evidence = rpb_jax.measure(KEY, plan, network, sample, posteriors)
    work = np.array([in_training, sum(passed) - in_training])
    return Run.of(KEY, plan, network, sample, posteriors, evidence), work


def flat(tree):
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def test_features_are_computed_once_and_change_neither_training_nor_any_draw(network):
    plain = backbone(np.int32)  # Features are float32, which cannot hold every int32.
    assert exactly_sampled(network) == exactly_sampled(plain) == ["head/kernel"]
    (ours, once), (theirs, each_time) = (run_of(one, 3, 8) for one in (network, plain))
    assert (once == run_of(network, 2, 2)[1]).all() and (once < each_time).all()
    np.testing.assert_allclose(*(flat(run.posteriors.stages) for run in (ours, theirs)), atol=1e-5)
    np.testing.assert_allclose(
        *(run.predict(KEY, X, outputs=True) for run in (ours, theirs)), atol=1e-5
    )


def test_features_that_would_not_fit_are_not_computed():
    wide = nn.Sequential([count_calls, nn.Dense(2**14), jnp.tanh, nn.Dense(3)])
    network = build_network(KEY, Model(wide, frozen="layers_1"), (4,), 3)
    # Their features would take 1.3 GB.
    (examples,) = handed(*blobs(20_000))
    passed.clear()
    fitted(network, RECIPE, examples, range(50), deterministic=True)
    assert sum(passed) == 2 * 50


def assert_trains_on_its_own_features(network, examples):
    """The first step's risk is that of the network as it is now."""
    recipe = Recipe(batch_size=300, point_epochs=1, surrogate=first_square)
    _, (metrics,) = fitted(network, recipe, examples, deterministic=True)
    outputs = np.asarray(jax.jit(type(network).apply)(network, network.mean, X))
    assert metrics["risk"] == pytest.approx(np.mean((outputs[:, 0] - 1) ** 2), rel=1e-5)


def first_square(outputs, label):
    return (outputs[0] - 1) ** 2


def test_other_frozen_values_give_other_features(network):
    (examples,) = handed(X, Y)
    doubled = dataclasses.replace(network, frozen=jax.tree.map(lambda a: 2 * a, network.frozen))
    for one in (network, doubled, network):
        assert_trains_on_its_own_features(one, examples)


def test_a_constant_that_has_changed_gives_other_features():
    (examples,) = handed(X, Y)
    matrix = np.ones((4, 3), np.float32)
    model = Model(lambda params, x: (x @ matrix) * params, np.ones(3, "f"), never_saw_data=True)
    for sign in (1, -1):
        matrix = sign * matrix
        assert_trains_on_its_own_features(build_network(KEY, model, (4,), 3), examples)


def test_threads_that_predict_at_once_get_their_own_answers(network):
    run, _ = run_of(network, 2, 2)

    def predict(x):
        return run.predict(KEY, x, outputs=True)

    with futures.ThreadPoolExecutor(2) as threads:
        together = list(threads.map(predict, [X, -X]))
    np.testing.assert_array_equal(together, [predict(X), predict(-X)])
