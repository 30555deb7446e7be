"""A user's function in front of the model: what is computed, cached, recorded and refused."""

import sqlite3
import tracemalloc

import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax import RpbError, RpbWarning, data

N = 200
X = np.random.default_rng(0).normal(size=(N, 5)).astype(np.float32) + 10
Y = np.arange(N) % 2
RECHECKED = rpb_jax.FeatureMap.n_rechecked


class Squares:
    """Counts the real rows that it is given. The made-up probes are all below 1."""

    def __init__(self, factor=1.0, only_above=-np.inf, fails_after=np.inf):
        self.factor = factor
        self.only_above = only_above
        self.fails_after = fails_after
        self.rows = 0

    def __call__(self, x):
        if self.rows >= self.fails_after:
            raise KeyboardInterrupt
        self.rows += int(np.sum(x[:, 0] > 1))
        return np.where(x > self.only_above, self.factor, 1) * x[:, ::-1] ** 2


def prepare_sample(function, x=X, **options):
    return data.prepare(data.from_arrays(x, Y[: len(x)]), feature_map=function, **options)


def features(function, x=X):
    """The features that training would get, in the rows' own order."""
    sample = prepare_sample(function, x, scaling="none")
    encoded = sample.train.take(np.arange(len(x)))[0]
    raw = prepare_sample(None, x, scaling="none").train.take(np.arange(len(x)))[0]
    return encoded[np.argsort(raw[:, 0])][np.argsort(np.argsort(x[:, 0]))]


def test_the_shuffle_and_the_fingerprint_come_from_the_raw_examples():
    assert prepare_sample(Squares()).fingerprint == prepare_sample(None).fingerprint
    np.testing.assert_allclose(features(Squares()), X[:, ::-1] ** 2, rtol=1e-6)


def test_the_scaling_is_fitted_on_the_reserved_features_alone():
    sample = prepare_sample(Squares(), n_reserved=50)
    encoded = sample.train.take(np.arange(N))[0]
    assert sample.n_reserved == 50
    np.testing.assert_allclose(encoded[:50].mean(axis=0), 0, atol=1e-5)
    assert np.abs(encoded[50:].mean(axis=0)).max() > 0.01


def test_each_example_is_computed_once_whatever_its_order_or_company():
    first = Squares()
    second = Squares()
    prepare_sample(first, np.concatenate([X[:150], X[:5]]))
    assert first.rows == 150 + 2  # Two are also computed alone.
    np.testing.assert_array_equal(features(second, X[::-1]), Squares()(X[::-1]).astype("f4"))
    assert second.rows == 50 + 2 + RECHECKED


def test_an_interrupted_computation_goes_on():
    with pytest.raises(KeyboardInterrupt):
        prepare_sample(Squares(fails_after=128))
    resumed = Squares()
    prepare_sample(resumed)
    assert resumed.rows == N - 128 + 2 + RECHECKED


@pytest.mark.parametrize("factor", [2, 1.00001])
def test_a_changed_function_of_the_same_name_gets_no_stale_features(factor):
    before = features(Squares())
    np.testing.assert_allclose(features(Squares(factor)), factor * before, rtol=1e-6)


def test_a_change_that_the_probes_miss_is_found_on_the_examples():
    before = features(Squares())
    with pytest.warns(RpbWarning, match="has changed"):
        after = features(Squares(2, only_above=1))
    np.testing.assert_allclose(after, 2 * before, rtol=1e-6)


def test_a_change_of_code_is_noticed_even_if_it_touches_one_example():
    x = X.copy()
    x[7, 1] = 99
    assert features(lambda x: np.minimum(x, 50), x)[7, 1] == 50
    assert features(lambda x: np.minimum(x, 60), x)[7, 1] == 60


def test_a_damaged_cache_is_not_believed(cache):
    expected = features(Squares())
    [path] = cache.iterdir()
    with sqlite3.connect(path) as database:
        database.execute("UPDATE features SET value = zeroblob(20) WHERE rowid = 5")
    database.close()
    np.testing.assert_array_equal(features(Squares()), expected)
    path.write_bytes(b"no database" * 100)
    with pytest.warns(RpbWarning, match="not cached"):
        np.testing.assert_array_equal(features(Squares()), expected)


def test_large_features_are_not_held_in_memory():
    def widen(x):
        return np.repeat(x, 2**12, axis=1)

    x = np.arange(5000, dtype=np.float32)[:, None]
    dataset = data.from_arrays(x, np.arange(5000) % 2)
    tracemalloc.start()
    try:
        sample = data.prepare(dataset, feature_map=widen, scaling="none")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**12 * x.nbytes / 2
    some = np.arange(0, 5000, 50)
    raw = data.prepare(dataset, scaling="none").train.take(some)[0]
    np.testing.assert_array_equal(sample.train.take(some)[0], widen(raw))


def test_a_users_products_keep_all_digits_on_any_device():
    precisions = set()

    def project(x):
        program = jax.make_jaxpr(lambda x: x @ x.T)(x)
        precisions.update(program.eqns[-1].params["precision"] or [None])
        return x

    with jax.default_matmul_precision("bfloat16"):
        prepare_sample(project).encoder.encode_inputs(X[:1])
    assert precisions == {jax.lax.Precision.HIGHEST}


def test_a_stored_encoder_takes_only_the_same_function(restored):
    encoder = prepare_sample(rpb_jax.FeatureMap(Squares(), version=3)).encoder
    stored = restored(encoder)
    assert stored == encoder and stored.feature_map["version"] == "3"
    with pytest.raises(RpbError, match="pass that as feature_map"):
        stored.encode_inputs(X)
    again = stored.with_feature_map(rpb_jax.FeatureMap(Squares(1 + 1e-6), version=3))
    np.testing.assert_allclose(again.encode_inputs(X.tolist()), encoder.encode_inputs(X), atol=1e-4)
    with pytest.raises(RpbError, match="other features for the probe"):
        stored.with_feature_map(rpb_jax.FeatureMap(Squares(1.1), version=3))
    with pytest.raises(RpbError, match="version is '4', not '3'"):
        stored.with_feature_map(rpb_jax.FeatureMap(Squares(), version=4))
    with pytest.raises(RpbError, match=r"takes float32 of shape \(n, 5\)"):
        again.encode_inputs(X[:, :4])


def test_a_function_that_changes_after_training_is_refused():
    function = Squares()
    encoder = prepare_sample(function).encoder
    function.factor = 2
    with pytest.raises(RpbError, match="not the feature map that the run was certified with"):
        encoder.encode_inputs(X[:1])


def test_own_probes_serve_a_function_that_cannot_take_made_up_ones():
    def lookup(x):
        return np.array([{10: [1.0, 2.0], 20: [3.0, 5.0]}[code] for code in x[:, 0]])

    x = np.stack([10 + 10 * Y, np.arange(N)], axis=1)
    with pytest.raises(RpbError, match=r"KeyError.*probe="):
        prepare_sample(lookup, x)
    assert prepare_sample(rpb_jax.FeatureMap(lookup, probe=x[:2]), x).train.input_shape == (2,)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - x.mean(axis=0), "alone than in a batch"),
        (lambda x: x / max(1, x.max()), "alone than in a batch"),
        (lambda x: x + np.random.default_rng().normal(size=x.shape), "alone than in a batch"),
        (lambda x: x[:1], "a row of numbers for each"),
        (lambda x: [str(row) for row in x], "a row of numbers for each"),
        (lambda x: x[:, : 2 + (x.max() > 1)], "same shape"),
        (lambda x: np.where(x > 12, np.inf, x), "infinite"),
        (lambda x: x.absent, "AttributeError"),
        ("facebook/dinov2-small", "as backbone"),
    ],
)
def test_what_is_no_fixed_function_is_refused(function, message):
    with pytest.raises(RpbError, match=message):
        prepare_sample(function)
