"""Models as people write them, through `train`, a directory and a stream."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rpb_jax
from rpb_jax import RpbError, certificates, streams
from tests.helpers import by_path

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
Y = RNG.integers(2, size=600)
# Far from mean 0 and variance 1, so that the statistics matter.
X = (50 + 20 * (RNG.normal(size=(600, 4)) + 3 * np.eye(4)[Y])).astype(np.float32)
QUICK = {"min_steps": 150, "scaling": "none"}


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(use_running_average=not train, name="first")(x)
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Dense(8)(x)))
        return nn.Dense(2)(x)


def test_statistics_come_from_reserved_examples_alone_and_are_stored(tmp_path):
    run = rpb_jax.train((X, Y), Normalized(), workdir=tmp_path, stages=2, **QUICK)
    sample = rpb_jax.data.prepare(rpb_jax.data.from_arrays(X, Y), scaling="none")
    first = sample.train.take(np.arange(60))[0]
    mean = by_path(run.network.frozen)["state/batch_stats/first/mean"]
    np.testing.assert_allclose(mean, first.mean(0), rtol=1e-5)
    assert run.plan.stages[0].evaluate.start == 60
    assert "statistics were fitted on the first 60" in " ".join(run.certificate.assumptions)
    assert run.certificate.tightest < 0.3

    (tmp_path / "certificate.json").unlink()
    resumed = rpb_jax.train((X, Y), Normalized(), workdir=tmp_path, stages=2, **QUICK)
    assert resumed.certificate.tightest == run.certificate.tightest
    assert rpb_jax.load_run(tmp_path, Normalized()).measure((X, Y)) == run.evidence

    with pytest.raises(RpbError, match="pass n_reserved=60"):
        rpb_jax.measure(
            KEY, certificates.recursive(600, stages=2), run.network, sample, run.posteriors
        )
    with pytest.raises(RpbError, match="in another order"):
        reshuffled = dataclasses.replace(sample, seed=1)
        rpb_jax.measure(KEY, run.plan, run.network, reshuffled, run.posteriors)


def test_a_hold_out_ends_with_the_statistics_of_its_trained_weights():
    run = rpb_jax.train((X, Y), Normalized(), method="holdout", point_learning_rate=0.05, **QUICK)
    variables = run.parameters()
    frozen = Normalized().apply(variables, X, train=False)
    assert np.mean(frozen.argmax(1) != Y) < 0.04


def test_a_stream_scores_no_example_that_the_statistics_saw():
    stream = streams.start(Normalized(), scaling="none")
    stream, _ = streams.update(KEY, stream, (X[:300], Y[:300]), epochs=1, min_steps=0)
    later, certificate = streams.update(KEY, stream, (X[300:], Y[300:]), epochs=1, min_steps=0)
    assert certificate.stages[0].n_eval == 600 - 30
    jax.tree.map(np.testing.assert_array_equal, later.network.frozen, stream.network.frozen)


class Reader(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(6, 4, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(4, 8, rngs=rngs), return_carry=True)
        self.head = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, tokens, lengths):
        return self.head(self.rnn(self.embed(tokens), seq_lengths=lengths)[0])


def test_a_recurrent_model_learns_from_tokens_and_lengths(tmp_path):
    tokens = RNG.integers(6, size=(600, 4))
    lengths = RNG.integers(1, 5, size=600)
    y = tokens[np.arange(600), lengths - 1] % 2  # Only the last real token tells.
    run = rpb_jax.train(((tokens, lengths), y), Reader, workdir=tmp_path, stages=3, min_steps=200)
    assert run.certificate.tightest < 0.3
    labels = rpb_jax.load_run(tmp_path, Reader).predict(KEY, (tokens, lengths))
    assert np.mean(labels != y) < 0.15


class Columns(nn.Module):
    @nn.compact
    def __call__(self, *, user, price):
        return nn.Embed(2, 2)(user) + nn.Dense(2)(price[:, None])


def test_a_dict_of_columns_is_a_table_unless_the_model_asks_for_them():
    columns = {"user": Y, "price": X[:, 3] / 50}
    run = rpb_jax.train((columns, Y), Columns(), method="holdout", point_learning_rate=0.05)
    assert run.encoder.columns is None
    assert (run.predict(columns) == Y).all()
    with pytest.raises(RpbError, match="the built-in model mlp takes one"):
        rpb_jax.train(((X, Y), Y), "mlp")


def test_a_bfloat16_model_with_frozen_weights_is_stored_and_opened(tmp_path):
    layers = [nn.Dense(n, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16) for n in (8, 2)]
    model = rpb_jax.Model(nn.Sequential([layers[0], nn.relu, layers[1]]), frozen="layers_0")
    run = rpb_jax.train((X, Y), model, workdir=tmp_path, method="holdout", epochs=1)
    np.testing.assert_array_equal(rpb_jax.load_run(tmp_path, model).predict(X), run.predict(X))
    with pytest.raises(RpbError, match="not the one"):
        rpb_jax.load_run(tmp_path, nn.Sequential([layers[0], nn.tanh, layers[1]]))
