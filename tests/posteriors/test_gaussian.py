import jax
import mpmath
import numpy as np
import pytest
from scipy import stats

from rpb_jax import RpbError
from rpb_jax.posteriors import Gaussian
from rpb_jax.randomness import noise
from rpb_jax.randomness.keys import Purpose, derive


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


def test_noise_is_jaxs_own_generator():
    key = jax.random.key(7)
    np.testing.assert_array_equal(
        noise.bits(key, 0, np.arange(35, dtype="u4")), jax.random.bits(key, (35,))
    )


@pytest.mark.parametrize("bits", [noise.bits, noise.training_bits])
def test_streams_are_standard_normal_and_uncorrelated(bits):
    keys = jax.random.split(jax.random.key(0))
    first, *others = (
        noise.for_leaves(keys[k], {leaf: (200_000,)}, bits)[leaf]
        for k, leaf in ((0, 0), (0, 1), (1, 0))
    )
    assert stats.kstest(first, "norm").pvalue > 0.01
    for other in [*others, *(np.roll(first, lag) for lag in (1, 2, 256, 600))]:
        for power in (1, 2):
            assert abs(np.corrcoef(first**power, other**power)[0, 1]) < 0.01


def test_a_leafs_noise_does_not_depend_on_its_size_or_on_the_other_leaves():
    key = jax.random.key(0)
    together = noise.for_leaves(key, {0: (2, 3), 1: (5000,), 4: (7,)}, noise.bits)
    for leaf, drawn in together.items():
        alone = noise.for_leaves(key, {leaf: (9000,)}, noise.bits)[leaf]
        np.testing.assert_array_equal(drawn.ravel(), alone[: drawn.size])


def test_every_cell_has_its_normal_quantile():
    u = (np.arange(1, 2**23, 2) * 2.0**-23).astype(np.float32)
    exact = stats.norm.isf((1 - u.astype(float)) / 2)
    np.testing.assert_allclose(
        jax.jit(noise.quantile)(np.stack([u, -u])), [exact, -exact], rtol=1e-6
    )


def test_keys_differ_by_purpose_and_stage_and_come_from_any_key():
    keys = [derive(jax.random.key(0), purpose, t) for purpose in Purpose for t in range(3)]
    assert len({tuple(jax.random.key_data(key).tolist()) for key in keys}) == len(keys)
    assert derive(jax.random.PRNGKey(0), Purpose.INITIALISE) == keys[0]
    assert derive(jax.random.key(0, impl="rbg"), Purpose.TRAIN).dtype == keys[0].dtype
