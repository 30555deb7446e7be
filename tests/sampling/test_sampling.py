import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from rpb_jax.networks import CNN, build_network, exactly_sampled
from rpb_jax.posteriors import Gaussian
from tests.helpers import by_path
from tests.sampling.cases import CASES, KEY, VECTOR, mean_surrogate, measurer, network_of, uneven

DRAWS = 6144
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
QUICK = ("dense", "tied")


class Opaque(NamedTuple):
    """A Gaussian that does not say that it is one, so that every weight is drawn."""

    mean: Any
    std: Any

    def sample(self, key):
        return Gaussian(*self).sample(key)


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


def copies(x):
    return np.broadcast_to(x, (DRAWS, *x.shape))


@pytest.mark.parametrize("name", [*QUICK, *(slow(name) for name in CASES if name not in QUICK)])
@pytest.mark.slow
def test_activations_are_sampled_only_where_that_is_exact(name):
    network, x = network_of(name)
    assert exactly_sampled(network) == CASES[name][2]
    gaussian = uneven(network)
    sampled = measurer(network)(gaussian, copies(x))
    assert agreement(sampled, by_drawing_weights(network, gaussian, x)) > 1e-3


@pytest.mark.parametrize("name", ["dense", slow("convolution")])
def test_the_fast_and_the_plain_path_agree_and_the_comparison_can_fail(name):
    network, x = network_of(name)
    gaussian = uneven(network)
    sampled = measurer(network)
    plain = sampled(Opaque(*gaussian), copies(x))
    assert agreement(sampled(gaussian, copies(x)), plain) > 1e-3
    narrower = Gaussian(gaussian.mean, jax.tree.map(lambda std: 0.8 * std, gaussian.std))
    assert agreement(sampled(narrower, copies(x)), plain) < 1e-3


@pytest.mark.parametrize("name", ["dense", slow("convolution")])
def test_no_leaf_is_left_unsampled(name):
    network, x = network_of(name)
    # Positive weights and inputs, so that no unit is dead.
    mean = jax.tree.map(np.abs, network.mean)
    x = np.abs(x)
    sampled = measurer(network)
    still = sampled(Gaussian.around(mean, 0), copies(x))
    np.testing.assert_allclose(still[0], network.apply(mean, x[None])[0], atol=1e-5)
    for path in by_path(mean):
        one_leaf = Gaussian.around(mean, 0)
        by_path(one_leaf.std)[path][...] = 0.5
        assert np.std(sampled(one_leaf, copies(x)), axis=0).max() > 0.01, path


@pytest.mark.slow
def test_examples_with_their_own_weights_give_the_same_one_by_one(monkeypatch):
    # So large that a CPU takes them one by one.
    x = np.random.default_rng(0).normal(size=(4, 48, 48, 1)).astype("f")
    network = build_network(KEY, CNN(3, (8,), 3, hidden=5), x.shape[1:], 3)
    gaussian = Gaussian.around(network.mean, 0.03)
    outputs = {}
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda platform=platform: platform)
        outputs[platform] = measurer(network)(gaussian, x)
    np.testing.assert_allclose(outputs["cpu"], outputs["gpu"], atol=1e-4)


def test_an_input_of_zeros_has_finite_gradients():
    network, _ = network_of("dense")

    def risk(gaussian):
        # The margin reads the outputs' standard deviations too.
        return mean_surrogate(network, gaussian, jnp.zeros((2, 4)), jnp.arange(2), "margin")

    gradient = jax.jit(jax.grad(risk))(uneven(network))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def formula(params, x):
    """A network of one matrix, whose last step would swallow a NaN."""
    product = jnp.einsum("nhi,hio->nho", x, params).reshape(len(x), -1)
    return jnp.where(product == product, product, 0)


sampled_formula = measurer(formula)


def standardized_products(x, mean, std):
    """Sampled products in units of their true distribution, which is computed in float64."""
    x, mean, std = (np.asarray(a, np.float32) for a in (x, mean, std))
    outputs = np.asarray(sampled_formula(Gaussian(mean, std), copies(x)), np.float64)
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
        outputs = sampled_formula(Gaussian(mean, std), copies(x))
        np.testing.assert_allclose(outputs[0], formula(mean, x[None])[0], atol=1e-6)


class Signs(NamedTuple):
    """A family that is not Gaussian: all weights share one random sign."""

    mean: Any

    def sample(self, key):
        return jax.random.rademacher(key, (), np.float32) * self.mean


def test_any_family_is_drawn_for_each_example_and_once_for_a_batch():
    family = Signs(WEIGHTS.astype("f"))
    (plus,) = formula(family.mean, HEADS[None])
    signs = np.asarray(sampled_formula(family, copies(HEADS)) / plus)
    np.testing.assert_allclose(signs, np.sign(signs[:, :1]) * np.ones(6), rtol=1e-4)
    assert abs(signs.mean()) < 0.05

    def sign(outputs, label):
        return jnp.mean(outputs / plus)

    batch = jax.jit(lambda: mean_surrogate(formula, family, copies(HEADS)[:20], np.zeros(20), sign))
    assert abs(batch()) == pytest.approx(1)
