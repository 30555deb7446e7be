"""The regularizers of single networks."""

import jax
import numpy as np
import optax
import pytest
from scipy import special

from rpb_jax import Model, Recipe
from rpb_jax.networks import build_network
from tests.training.learning import KEY, fitted, handed

PARAMS = {
    "first": {"bias": np.full(2, 9.0), "kernel": np.array([[3.0, 4], [0, 0], [0, 1]])},
    "last": {"bias": np.arange(4.0), "kernel": np.ones((2, 4), np.float32)},
}
# Only the second input varies, and it has no weight: the hidden units are always 12 and 13.
X = np.stack([np.ones(40), np.arange(40), np.zeros(40)], 1).astype(np.float32)


def apply(params, x):
    for layer in (params["first"], params["last"]):
        x = x @ layer["kernel"] + layer["bias"]
    return x


@pytest.fixture(scope="module")
def train():
    """The metrics of training on one example, and its label."""
    network = build_network(KEY, Model(apply, PARAMS, never_saw_data=True), (3,), 4)
    (examples,) = handed(X, np.arange(40) % 4)

    def train(**settings):
        recipe = Recipe(**{"batch_size": 1, "point_epochs": 1} | settings)
        _, curve = fitted(network, recipe, examples, range(1), deterministic=True)
        return curve[0], examples.take(np.arange(1))[1][0]

    return train


def test_sparsity_is_on_each_inputs_weights_and_ridge_on_all_but_the_biases(train):
    def penalty(**settings):
        metrics, _ = train(**settings)
        return metrics["objective"] - metrics["risk"]

    assert penalty(sparsity=2) == pytest.approx(2 * 6, abs=0.01)
    assert penalty(ridge=2) == pytest.approx(26 + 8)


def test_dropout_cuts_off_whole_hidden_units_and_keeps_the_mean(train):
    seen = []

    def surrogate(outputs, label):
        jax.debug.callback(lambda outputs: seen.append(np.array(outputs)), outputs)
        return outputs[0]

    train(dropout=0.25, surrogate=surrogate, optimizer=optax.set_to_zero(), point_epochs=2000)
    jax.effects_barrier()
    kept = 0.75 * (np.array(seen) - PARAMS["last"]["bias"])
    np.testing.assert_allclose(kept, np.round(kept[:, :1]) * np.ones(4), atol=1e-4)
    sums, counts = np.unique(np.round(kept[:, 0]), return_counts=True)
    assert sums.tolist() == [0, 12, 13, 25]
    assert counts / 2000 == pytest.approx(np.array([1, 3, 3, 9]) / 16, abs=0.03)


def test_label_smoothing_spreads_a_part_of_the_label(train):
    metrics, label = train(label_smoothing=0.4)
    smoothed = 0.6 * np.eye(4)[label] + 0.1
    assert metrics["risk"] == pytest.approx(-smoothed @ special.log_softmax(np.arange(4.0)))
