import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from rpb_jax.backend import sampling
from rpb_jax.backend.devices import Devices, Feed
from rpb_jax.backend.scoring import Scorer
from rpb_jax.backend.trees import by_path
from rpb_jax.networks import CNN, MLP, Gaussian, build_network, exactly_sampled
from tests.networks import models

KEY = jax.random.key(0)
DRAWS = 6000
VECTOR = np.array([1.0, -2.0, 0.5, 1.5], np.float32)
IMAGE = np.random.default_rng(0).normal(size=(8, 8, 1)).astype(np.float32)
CASES = {
    "dense": (MLP(3, (5,)), VECTOR, ["Dense_0/kernel", "Dense_1/kernel"]),
    "convolution": (CNN(3, (2,), 3, hidden=5), IMAGE, ["Dense_0/kernel", "Dense_1/kernel"]),
    "sequence": (models.Sequence(), np.array([1, 1, 4], np.int32), ["head/kernel"]),
    "called twice": (models.Twice(), VECTOR, ["head/kernel"]),
    "tied": (models.Tied(), VECTOR, ["head/kernel"]),
    "tied in nnx": (models.TiedNnx, VECTOR, ["head/kernel"]),
    "parent reads child": (models.ReadsChild(), VECTOR, []),
    "loop": (models.Scanned(), VECTOR, []),
    "nested jit": (models.HiddenInJit(), VECTOR, ["once"]),
    "tiled input": (models.Tiled(), VECTOR, []),
    "two weights": (models.WeightTimesWeight(), VECTOR, ["left"]),
    "bfloat16": (models.HalfPrecision(), VECTOR, []),
}
fresh_outputs = jax.jit(sampling.fresh_outputs, static_argnames=("platform", "sample_activations"))


def network_of(name):
    model, x, _ = CASES[name]
    return build_network(KEY, model, x.shape, 3, x.dtype), x


def uneven(network, seed=0):
    rng = np.random.default_rng(seed)
    std = jax.tree.map(lambda mean: rng.uniform(0.1, 0.6, mean.shape).astype("f"), network.mean)
    return Gaussian(network.mean, std)


def by_drawing_weights(network, gaussian, x):
    """The definition, with NumPy's noise and the model's own function."""
    rng = np.random.default_rng(1)
    weights = jax.tree.map(
        lambda mean, std: (mean + std * rng.normal(size=(DRAWS, *mean.shape))).astype("f"),
        *gaussian,
    )
    return np.asarray(jax.jit(jax.vmap(lambda w: network.apply(w, x[None])[0]))(weights))


def agreement(one, other):
    """The least p-value over the outputs and two mixtures, which see their dependence."""
    mixtures = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, -1, 0], [1, 1, 1]]).T
    return stats.ks_2samp(np.asarray(one) @ mixtures, np.asarray(other) @ mixtures).pvalue.min()


def sampled(network, gaussian, x, **options):
    copies = np.broadcast_to(x, (DRAWS, *x.shape))
    return fresh_outputs(
        jax.random.split(KEY, DRAWS), network, gaussian, copies, platform="cpu", **options
    )


@pytest.mark.parametrize("name", CASES)
def test_activations_are_sampled_only_where_that_is_exact(name):
    network, x = network_of(name)
    assert exactly_sampled(network) == CASES[name][2]
    gaussian = uneven(network)
    assert agreement(sampled(network, gaussian, x), by_drawing_weights(network, gaussian, x)) > 1e-3


@pytest.mark.parametrize("name", ["dense", "convolution"])
def test_the_fast_and_the_plain_path_agree_and_the_comparison_can_fail(name):
    network, x = network_of(name)
    gaussian = uneven(network)
    plain = sampled(network, gaussian, x, sample_activations=False)
    assert agreement(sampled(network, gaussian, x), plain) > 1e-3
    narrower = Gaussian(gaussian.mean, jax.tree.map(lambda std: 0.8 * std, gaussian.std))
    assert agreement(sampled(network, narrower, x), plain) < 1e-3


@pytest.mark.parametrize("name", ["dense", "convolution"])
def test_no_leaf_is_left_unsampled(name):
    network, x = network_of(name)
    # Positive weights and inputs, so that no unit is dead.
    network, x = dataclasses.replace(network, mean=jax.tree.map(np.abs, network.mean)), np.abs(x)
    still = Gaussian.around(network.mean, 0)
    np.testing.assert_allclose(
        sampled(network, still, x)[0], network.apply(network.mean, x[None])[0], atol=1e-5
    )
    for path in by_path(network.mean):
        one_leaf = Gaussian.around(network.mean, 0)
        by_path(one_leaf.std)[path][...] = 0.5
        assert np.std(sampled(network, one_leaf, x), axis=0).max() > 0.01, path


def test_examples_with_their_own_weights_give_the_same_one_by_one(monkeypatch):
    network, x = network_of("convolution")
    arguments = (jax.random.split(KEY, 4), network, uneven(network), np.stack([x, -x, 2 * x, x]))
    together = fresh_outputs(*arguments, platform="gpu")
    monkeypatch.setattr(sampling, "_ONE_BY_ONE_BYTES", 0)
    np.testing.assert_allclose(fresh_outputs(*arguments, platform="cpu"), together, atol=1e-4)


class Arrays:
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def take(self, positions):
        return self.x[positions], np.zeros(len(positions), np.int32)


def first_output(outputs, label):
    return outputs[0]


def test_draws_depend_on_position_and_not_on_chunks_or_feeding():
    network, x = network_of("dense")
    source, devices, gaussian = Arrays(np.tile(x, (300, 1))), Devices.all(), uneven(network)

    def scores(positions, resident=True, chunk_bytes=None, draw=0):
        scorer = Scorer(network, devices, chunk_bytes=chunk_bytes)
        feed = Feed(source, devices, resident=resident)
        return scorer.scores(KEY, gaussian, feed, positions, first_output, draw=draw)

    everything = scores(range(300))
    assert len(np.unique(everything)) == 300  # Equal inputs, but a classifier for each.
    assert not np.isin(scores(range(300), draw=1), everything).any()
    np.testing.assert_allclose(scores(range(7, 291), False, 3000), everything[7:291], atol=1e-5)


def test_an_input_of_zeros_has_finite_gradients():
    network, _ = network_of("dense")

    def total(gaussian):
        outputs = sampling.training_outputs(
            KEY,
            network,
            gaussian,
            jnp.zeros((2, 4)),
            jnp.arange(2),
            platform="cpu",
            sample_activations=True,
        )
        return outputs.values.sum() + outputs.std.sum()

    assert all(
        np.isfinite(leaf).all()
        for leaf in jax.tree.leaves(jax.jit(jax.grad(total))(uneven(network)))
    )
