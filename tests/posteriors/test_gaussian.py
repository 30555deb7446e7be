import jax
import mpmath
import numpy as np
import pytest
from scipy import stats

from rpb_jax import RpbError
from rpb_jax.posteriors import Gaussian
from tests.sampling.cases import first_output, mean_surrogate


def test_kl_is_summed_within_and_over_layers():
    prior = Gaussian.around({"a": np.zeros((10, 6)), "b": np.zeros(40)}, 0.25)
    posterior = Gaussian(jax.tree.map(lambda mean: mean + 0.25, prior.mean), prior.std)
    assert Gaussian.kl(posterior, prior) == pytest.approx(50, rel=1e-10)


@pytest.mark.parametrize("scale", [1e-20, 0.03, 1e10])
def test_kl_is_never_below_the_true_value_even_between_near_equals(scale):
    prior_std = np.float32(scale)
    ratios = [1 + sign * 2.0**-k for k in range(1, 24) for sign in (1, -1)] + [1e-9, 1e6]
    for std in (np.float32(prior_std * ratio) for ratio in ratios):
        with mpmath.workdps(60):
            ratio = mpmath.mpf(float(std)) / mpmath.mpf(float(prior_std))
            exact = (ratio**2 - 1) / 2 - mpmath.log(ratio)
            found = Gaussian.kl(
                Gaussian(np.zeros(1), np.array([std])), Gaussian(np.zeros(1), np.array([prior_std]))
            )
            assert exact <= found <= exact * (1 + 1e-9)


def test_kl_of_equals_is_zero_and_of_nonsense_is_not_finite():
    prior = Gaussian.around(np.zeros(3), 0.1)
    assert Gaussian.kl(prior, prior) == 0
    for mean, std in ((np.nan, 0.1), (0, np.nan), (0, -0.1), (0, 0)):
        assert not np.isfinite(Gaussian.kl(Gaussian.around(np.full(3, mean), std), prior))
    negative = Gaussian.around(np.zeros(3), -0.1)
    assert np.isnan(Gaussian.kl(negative, negative))
    with pytest.raises(RpbError, match="same parameters"):
        Gaussian.kl(Gaussian.around(np.zeros(1), 0.1), prior)


def noise_of_a_draw(key, standard):
    return standard.sample(key)


def noise_of_training(key, standard):
    """The gradient of the weights' sum for their σ."""

    def apply(params, x):
        return x * sum(leaf.sum() for leaf in params)

    def total(gaussian):
        return mean_surrogate(apply, gaussian, np.ones((1, 1), "f"), np.zeros(1), first_output, key)

    return jax.grad(total)(standard).std


def standard_normal(*shapes):
    return Gaussian.around([np.zeros(shape, np.float32) for shape in shapes], 1)


@pytest.mark.parametrize("noise", [noise_of_a_draw, noise_of_training])
def test_streams_are_standard_normal_and_uncorrelated(noise):
    (first, next_leaf), (next_key, _) = (
        np.asarray(jax.jit(noise)(key, standard_normal(200_000, 200_000)))
        for key in jax.random.split(jax.random.key(0))
    )
    assert stats.kstest(first, "norm").pvalue > 0.01
    for other in [next_leaf, next_key, *(np.roll(first, lag) for lag in (1, 2, 256, 600))]:
        for power in (1, 2):
            assert abs(np.corrcoef(first**power, other**power)[0, 1]) < 0.01


def test_a_leafs_noise_does_not_depend_on_its_size_or_on_the_other_leaves():
    key = jax.random.key(0)
    for leaf, drawn in enumerate(standard_normal((2, 3), 5000, 7).sample(key)):
        large = standard_normal(*[1] * leaf, 9000).sample(key)[leaf]
        np.testing.assert_array_equal(drawn.ravel(), large[: drawn.size])
