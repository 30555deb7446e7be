"""Models as people write them."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import rpb_jax
from rpb_jax import Model, RpbError, data
from rpb_jax.networks import build_network
from tests.helpers import blobs, by_path
from tests.networks import models

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
TOKENS = np.array([[1, 2, 4], [3, 0, 0]], np.int32)
LENGTHS = np.array([3, 1], np.int32)
INPUTS = {"tokens": TOKENS, "lengths": LENGTHS}


def packing_for(batches, names=None):
    x = tuple(batches) if names is None else dict(zip(names, batches, strict=True))
    return data.prepare(data.from_arrays(x, [0, 1]), scaling="none").encoder.packing


class Recurrent(nnx.Module):
    def __init__(self, rngs):
        self.rnn = nnx.RNN(nnx.SimpleCell(1, 3, rngs=rngs), rngs=rngs)

    def __call__(self, x):
        return self.rnn(x[..., None])[:, -1]


class TakesRngs(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(4, 3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5)

    def __call__(self, *, inputs, rngs):
        return self.dropout(self.layer(inputs), rngs=rngs)


class Compiled(nnx.Module):
    def __init__(self, rngs):
        self.inner = models.RegularisedNnx(3, rngs)

    def __call__(self, x):
        state = nnx.state(self.inner)
        nnx.update(self.inner, jax.jit(lambda state: state)(state))
        return nnx.jit(lambda inner, x: inner(x))(self.inner, x)


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (Recurrent, lambda module: module(X)),
        (TakesRngs, lambda module: module(inputs=X, rngs=nnx.Rngs(3))),
        (Compiled, lambda module: module.inner(X)),
    ],
)
@pytest.mark.slow
def test_nnx_modules_give_what_they_give_in_evaluation_mode(kind, call):
    network = build_network(KEY, kind, (4,), 3)
    module = kind(nnx.Rngs(KEY))
    module.eval()
    np.testing.assert_allclose(jax.jit(network.apply)(network.mean, X), call(module), atol=1e-5)


class NoisyNnx(TakesRngs):
    def __call__(self, x, rngs):
        return self.layer(x) + rngs.normal((3,))


class OwnNoise(nnx.Module):
    def __init__(self, rngs):
        self.noise = rngs.fork()
        self.layer = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.layer(x) + self.noise.normal((3,))


class NoisyLinen(nn.Module):
    @nn.compact
    def __call__(self, x, rng):
        return nn.Dense(3)(x) + jax.random.normal(rng, (3,))


@pytest.mark.parametrize("model", [NoisyNnx, OwnNoise, NoisyLinen()])
def test_a_model_that_depends_on_its_keys_is_refused(model):
    with pytest.raises(RpbError, match="random numbers of its own"):
        build_network(KEY, model, (4,), 3)


def test_packing_loses_nothing():
    batches = [np.array([[-(2**31), 2**31 - 1], [-1, 2**24 + 1]], np.int32), X[:2], X[0, :2] > 0]
    packing = packing_for(batches)
    rows = packing.pack(batches)
    assert (rows.shape, rows.dtype) == ((2, packing.size), np.float32)
    for batch, unpacked in zip(batches, jax.jit(packing.unpack)(rows), strict=True):
        np.testing.assert_array_equal(unpacked, batch, strict=True)


def pooled(table, tokens, lengths):
    return (table[tokens] * (jnp.arange(3) < lengths[:, None])[..., None]).sum(1) / lengths[:, None]


@pytest.mark.parametrize(
    ("apply_fn", "names"),
    [
        (pooled, None),
        (lambda table, both: pooled(table, *both), None),
        (lambda table, lengths, *, tokens: pooled(table, tokens, lengths), ("tokens", "lengths")),
        (lambda table, batch: pooled(table, **batch), ("tokens", "lengths")),
    ],
)
def test_several_inputs_reach_the_model_as_it_asks_for_them(apply_fn, names):
    packing = packing_for([TOKENS, LENGTHS], names)
    table = jnp.asarray(X[:, :3])
    model = Model(apply_fn, table, never_saw_data=True)
    network = build_network(KEY, model, (packing.size,), 3, packing=packing)
    outputs = jax.jit(network.apply)(
        network.mean, packing.pack([INPUTS[name] for name in packing.names or INPUTS])
    )
    np.testing.assert_allclose(outputs, [X[[1, 2, 4], :3].mean(0), X[3, :3]], atol=1e-6)


def test_a_missing_input_is_named():
    with pytest.raises(RpbError, match="takes the inputs tokens, lengths: give x as a tuple"):
        build_network(KEY, Model(pooled, X, never_saw_data=True), (3,), 4, np.int32)


def test_only_weights_that_are_drawn_from_the_key_need_no_declaration():
    def drawn(key):
        return lambda p, x: x @ p[0] + p[1], [jax.random.normal(key, (4, 3)), jnp.zeros(3)]

    def partly_loaded(key):
        return drawn(key)[0], [drawn(key)[1][0], X[0, :3]]

    network = build_network(KEY, drawn, (4,), 3)
    assert not network.brings_weights
    assert not np.array_equal(network.restarted(jax.random.key(1))[0], network.mean[0])
    with pytest.raises(RpbError, match="never_saw_data"):
        build_network(KEY, partly_loaded, (4,), 3)


class ExplicitAverage(models.RegularisedNnx):
    def __call__(self, x, train=True):
        return self.layers[1](self.norm(self.layers[0](x), use_running_average=not train))


@pytest.mark.parametrize(
    "model",
    [
        models.Regularised(),
        nn.Sequential([nn.Dense(8), nn.BatchNorm(True, axis_name="batch"), nn.Dense(3)]),
        models.RegularisedNnx,
        ExplicitAverage,
    ],
)
@pytest.mark.slow
def test_fitted_statistics_are_those_of_all_batches_together(model):
    x, y = blobs(320)
    metrics = []
    # One step, which adds 0.3 to every weight. Its examples are then absorbed in two batches.
    adding = optax.stateless(lambda gradient, _: jax.tree.map(lambda a: 0 * a + 0.3, gradient))
    run = rpb_jax.train(
        (x, y),
        model,
        preset="fast",
        method="holdout",
        split=(256, 64),
        scaling="none",
        recipe=rpb_jax.Recipe(optimizer=adding, prior_std=1e-7, batch_size=256, point_epochs=1),
        progress=lambda now: metrics.append(now.metrics),
    )
    network = run.network
    sample = data.prepare(data.from_arrays(x, y), scaling="none")
    x, y = sample.train.take(np.arange(256))

    def statistics(params, x):
        (path,) = (path for path, leaf in by_path(params).items() if leaf.shape == (4, 8))
        hidden = x @ by_path(params)[path] + by_path(params)[path.replace("kernel", "bias")]
        return [hidden.mean(0), hidden.var(0)]

    def on_the_batch(params):
        state = jax.tree.structure(network.frozen["state"]).unflatten(statistics(params, x))
        return dataclasses.replace(network, frozen=network.frozen | {"state": state}).apply(
            params, x
        )

    mean, variance = jax.tree.leaves(network.frozen["state"])
    expected = statistics(network.mean, x[: run.plan.n_reserved])
    np.testing.assert_allclose(mean, expected[0], atol=1e-4)
    np.testing.assert_allclose(variance, expected[1], rtol=1e-3)

    risk = optax.softmax_cross_entropy_with_integer_labels(on_the_batch(network.mean), y).mean()
    assert next(filter(None, metrics))["risk"] == pytest.approx(float(risk), abs=1e-4)
    moved = jax.tree.map(lambda leaf: leaf + 0.3, network.mean)
    np.testing.assert_allclose(run.predict(x, outputs=True), on_the_batch(moved), atol=1e-3)
