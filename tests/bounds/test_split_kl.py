"""The binary decomposition, split-kl, and its estimate from sampled classifiers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpb_jax import bounds

pytestmark = pytest.mark.slow  # Nearly all of its time is compiling.

SUPPORT = [-0.3, 0.0, 0.7, 1.0]


def test_decomposition_rebuilds_any_value_within_the_support():
    values = np.append(SUPPORT, [-0.1, 0.69999, 0.9, -0.31, 1.01, np.nan])
    parts = np.asarray(bounds.binary_decomposition(values, SUPPORT))
    np.testing.assert_array_equal(parts[:4], np.tri(4, 3, -1))
    np.testing.assert_allclose(SUPPORT[0] + parts[:7] @ np.diff(SUPPORT), values[:7], atol=1e-6)
    assert np.isnan(parts[7:]).all()
    assert np.isnan(bounds.binary_decomposition(values, [-0.3, 0.7, 0.0, 1.0])).all()


def test_split_kl_is_a_sum_of_kl_bounds_and_equals_kl_on_two_values():
    values = np.random.default_rng(0).choice(SUPPORT, (5, 301))
    frequencies = (values[:, None] >= np.array(SUPPORT)[1:, None]).mean(-1)
    with jax.enable_x64(True):
        tails = np.asarray(bounds.kl_bound(frequencies, n=301, delta=0.05 / 3, side="both"))
        result = bounds.split_kl_bound(values, SUPPORT, delta=0.05, side="both")
        binary = bounds.split_kl_bound(values >= 0, [0, 1], delta=0.05 / 6)
    np.testing.assert_allclose(result, SUPPORT[0] + tails @ np.diff(SUPPORT), atol=1e-11)
    np.testing.assert_allclose(binary, tails[1, :, 0], atol=1e-11)


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="tail_means"):
        bounds.pac_bayes_split_kl_bound([0.5], SUPPORT, kl=1, n=10, delta=0.1)
    with pytest.raises(ValueError, match="support"):
        bounds.split_kl_bound([0.5], [0.5], delta=0.1)
    with pytest.raises(ValueError, match="empty"):
        bounds.split_kl_bound([], SUPPORT, delta=0.1)


def uniform_loss(key, example):
    return example["scale"] * jax.random.uniform(key)


def test_every_example_and_draw_has_its_own_key():
    seen = []

    def loss_fn(key, example):
        jax.debug.callback(lambda data: seen.append(tuple(data.tolist())), jax.random.key_data(key))
        return example

    bounds.sampled_tail_means(jax.random.key(0), loss_fn, np.ones(5), [0, 1], draws=3, batch_size=2)
    jax.effects_barrier()
    assert len(seen) == len(set(seen)) == 15


def test_sampled_bound_corrects_the_estimate_with_the_right_n_and_m():
    given = jax.random.key(0), uniform_loss, {"scale": np.ones(503, np.float32)}, [0, 0.25, 1]
    means = bounds.sampled_tail_means(*given, draws=8, batch_size=100)
    np.testing.assert_allclose(means, [0.875, 0.375], atol=0.02)
    tails = bounds.sampled_pac_bayes_kl_bound(
        means, kl=3, n=503, m=8 * 503, delta=0.01, delta_mc=0.02
    )
    bound = bounds.sampled_split_kl_bound(*given, kl=3, delta=0.02, delta_mc=0.04, draws=8)
    assert float(bound) == pytest.approx(np.dot([0.25, 0.75], tails), abs=2e-5)


def test_a_changed_posterior_is_not_scored_from_a_stale_trace():
    def loss_fn(key, example):
        return example * posterior

    for posterior in 0.0, 1.0:
        assert (
            bounds.sampled_tail_means(jax.random.key(0), loss_fn, np.ones(5), [0, 1]) == posterior
        )


@pytest.mark.parametrize(
    ("examples", "draws", "message"),
    [
        ({"scale": np.ones(3), "other": np.ones(4)}, 1, "first axis"),
        ({"scale": np.ones(0)}, 1, "first axis"),
        ({"scale": np.ones(3)}, 0, "draws"),
        ({"scale": np.ones((3, 2))}, 1, "one number"),
    ],
)
def test_sampling_refuses_bad_arguments(examples, draws, message):
    def estimate(key):
        return bounds.sampled_tail_means(key, uniform_loss, examples, jnp.arange(2), draws=draws)

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(estimate, jax.random.key(0))
