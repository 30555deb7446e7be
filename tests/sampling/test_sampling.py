import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from rpb_jax import RpbWarning, sampling
from rpb_jax.base import compiling
from rpb_jax.base.trees import by_path
from rpb_jax.networks import exactly_sampled
from rpb_jax.posteriors import Gaussian
from rpb_jax.randomness import keys, noise
from rpb_jax.sampling import activations, program
from tests.sampling.cases import CASES, KEY, VECTOR, network_of, uneven

DRAWS = 6000
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
QUICK = ("dense", "tied")
fresh_outputs = compiling.jit(
    compiling.Runs.OFTEN, static_argnames=("platform", "sample_activations")
)(sampling.fresh_outputs)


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


@pytest.mark.parametrize("name", [*QUICK, *(slow(name) for name in CASES if name not in QUICK)])
@pytest.mark.slow
def test_activations_are_sampled_only_where_that_is_exact(name):
    network, x = network_of(name)
    assert exactly_sampled(network) == CASES[name][2]
    gaussian = uneven(network)
    assert agreement(sampled(network, gaussian, x), by_drawing_weights(network, gaussian, x)) > 1e-3


@pytest.mark.parametrize("name", ["dense", slow("convolution")])
def test_the_fast_and_the_plain_path_agree_and_the_comparison_can_fail(name):
    network, x = network_of(name)
    gaussian = uneven(network)
    plain = sampled(network, gaussian, x, sample_activations=False)
    assert agreement(sampled(network, gaussian, x), plain) > 1e-3
    narrower = Gaussian(gaussian.mean, jax.tree.map(lambda std: 0.8 * std, gaussian.std))
    assert agreement(sampled(network, narrower, x), plain) < 1e-3


@pytest.mark.parametrize("name", ["dense", slow("convolution")])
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


@pytest.mark.slow
def test_examples_with_their_own_weights_give_the_same_one_by_one(monkeypatch):
    network, x = network_of("convolution")
    arguments = (jax.random.split(KEY, 4), network, uneven(network), np.stack([x, -x, 2 * x, x]))
    together = fresh_outputs(*arguments, platform="gpu")
    monkeypatch.setattr(activations, "_ONE_BY_ONE_BYTES", 0)
    np.testing.assert_allclose(fresh_outputs(*arguments, platform="cpu"), together, atol=1e-4)


def test_our_fold_in_is_jaxs():
    numbers = np.array([0, 1, 2**32 - 1], np.uint32)
    ours, theirs = (
        jax.random.key_data(jax.jit(jax.vmap(fold_in, (None, 0)))(jax.random.key(7), numbers))
        for fold_in in (noise.fold_in, jax.random.fold_in)
    )
    np.testing.assert_array_equal(ours, theirs)
    on_host = [jax.random.key_data(keys.fold_in(jax.random.key(7), n)) for n in numbers.tolist()]
    np.testing.assert_array_equal(on_host, theirs)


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


class Formula(NamedTuple):
    """A network of one matrix, whose last step would swallow a NaN."""

    mean: Any
    frozen: Any = None
    example = jax.ShapeDtypeStruct((2, 4), np.float32)

    def apply_parts(self, params, frozen, example):
        product = jnp.einsum("hi,hio->ho", example, params).reshape(-1)
        return jnp.where(product == product, product, 0)


def standardized_products(x, mean, std):
    """Sampled products in units of their true distribution, which is computed in float64."""
    x, mean, std = (np.asarray(a, np.float32) for a in (x, mean, std))
    outputs = np.asarray(sampled(Formula(mean), Gaussian(mean, std), x), np.float64)
    x, mean, std = (a.astype(np.float64) for a in (x[..., None], mean, std))
    return (outputs - (x * mean).sum(1).ravel()) / np.sqrt(((x * std) ** 2).sum(1)).ravel()


HEADS = np.stack([VECTOR, -VECTOR[::-1]])
WEIGHTS = np.random.default_rng(2).uniform(0.1, 0.6, (2, 4, 3))


@pytest.mark.parametrize(
    ("inputs", "weights"),
    [
        *((scale, 1) for scale in (1, 1e-21, 1e-30, 1e21, 1e36)),
        *((1, scale) for scale in (1e-21, 1e-30, 1e21)),
        (1e-25, 1e25),
        (1e25, 1e-25),
        ([[1e-30], [1e30]], 1),
        ([1e-30, 1e21, 0, 1], 1),
        ([1e-6, 1e6, 1, 1], [[1e6], [1e-6], [1], [1]]),
    ],
)
def test_products_have_their_law_at_any_scale(inputs, weights):
    z = standardized_products(HEADS * inputs, WEIGHTS * weights, WEIGHTS[::-1] * weights)
    assert stats.kstest(z, "norm").pvalue.min() > 1e-3


@pytest.mark.parametrize(
    ("inputs", "std"),
    [
        ([1e-15, 1e15, 0, 0], [[1e15], [1e-15], [1], [1]]),
        (1, [1, 1, 1e-25]),
        (1e30, 1e-36),
        (1, 1e-42),
    ],
)
def test_a_variance_that_float32_cannot_hold_gives_nan(inputs, std):
    assert np.isnan(standardized_products(HEADS * inputs, WEIGHTS, WEIGHTS * std)).all()


def test_no_input_and_no_noise_are_not_taken_for_underflow():
    mean = WEIGHTS.astype("f")
    for x, std in ((0 * HEADS, mean), (HEADS, 0 * mean)):
        outputs = sampled(Formula(mean), Gaussian(mean, std), x)
        np.testing.assert_allclose(outputs[0], Formula(mean).apply_parts(mean, None, x), atol=1e-6)


class Signs(NamedTuple):
    """A family that is not Gaussian: all weights share one random sign."""

    mean: Any

    def sample(self, key):
        return jax.random.rademacher(key, (), np.float32) * self.mean


def test_any_family_is_drawn_for_each_example_and_once_for_a_batch():
    network = Formula(WEIGHTS.astype("f"))
    plus = network.apply_parts(network.mean, None, HEADS)
    signs = np.asarray(sampled(network, Signs(network.mean), HEADS) / plus)
    np.testing.assert_allclose(signs, np.sign(signs[:, :1]) * np.ones(6), rtol=1e-4)
    assert abs(signs.mean()) < 0.05
    batch = jax.jit(
        lambda: sampling.training_outputs(
            KEY,
            network,
            Signs(network.mean),
            np.stack([HEADS] * 20),
            np.arange(20),
            platform="cpu",
            sample_activations=True,
        )
    )()
    assert abs(np.mean(batch.values / plus)) == pytest.approx(1)


def test_without_tracing_the_same_weights_are_drawn_after_one_warning(monkeypatch):
    network, x = network_of("dense")
    gaussian, x = uneven(network), np.stack([x, -x])

    def outputs():
        options = {"platform": "cpu", "sample_activations": False}
        return (
            sampling.fresh_outputs(jax.random.split(KEY), network, gaussian, x, **options),
            sampling.training_outputs(KEY, network, gaussian, x, np.arange(2), **options).values,
            sampling.point_outputs(network, network.mean, x, platform="cpu"),
        )

    traced = jax.jit(lambda: outputs())()
    monkeypatch.setattr(program, "trace", None)
    with pytest.warns(RpbWarning, match="every weight is drawn") as warned:
        np.testing.assert_allclose(jax.jit(lambda: outputs())(), traced, atol=1e-5)
        assert exactly_sampled(network) == []
        assert sampling.bytes_per_example(network, "cpu", True) > 0
    # Python shows a warning once for each text and place.
    assert len({(str(w.message), w.filename, w.lineno) for w in warned}) == 1
