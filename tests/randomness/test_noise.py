"""The streams of noise, which belong to the stored format: a run is measured again from them."""

import jax
import numpy as np
from scipy import stats

# Private: no public name shows the raw words, every cell of the quantile, or a purpose's key.
from rpb_jax.randomness import keys, noise


def test_noise_is_jaxs_own_generator():
    key = jax.random.key(7)
    np.testing.assert_array_equal(
        noise.draw_words(key, 0, np.arange(35, dtype="u4")), jax.random.bits(key, (35,))
    )


def test_our_fold_in_is_jaxs():
    numbers = np.array([0, 1, 2**32 - 1], np.uint32)
    ours, theirs = (
        jax.random.key_data(jax.jit(jax.vmap(fold_in, (None, 0)))(jax.random.key(7), numbers))
        for fold_in in (noise.fold_in, jax.random.fold_in)
    )
    np.testing.assert_array_equal(ours, theirs)
    on_host = [
        jax.random.key_data(keys.fold_in_eagerly(jax.random.key(7), n)) for n in numbers.tolist()
    ]
    np.testing.assert_array_equal(on_host, theirs)


def test_every_cell_has_its_normal_quantile():
    u = (np.arange(1, 2**23, 2) * 2.0**-23).astype(np.float32)
    exact = stats.norm.isf((1 - u.astype(float)) / 2)
    np.testing.assert_allclose(
        jax.jit(noise.compute_normal_quantile)(np.stack([u, -u])), [exact, -exact], rtol=1e-6
    )


def test_keys_differ_by_purpose_and_stage_and_come_from_any_key():
    derive = keys.derive_key
    purposes = keys.Purpose
    derived = [derive(jax.random.key(0), purpose, t) for purpose in purposes for t in range(3)]
    assert len({tuple(jax.random.key_data(key).tolist()) for key in derived}) == len(derived)
    assert derive(jax.random.PRNGKey(0), purposes.INITIALISE) == derived[0]
    assert derive(jax.random.key(0, impl="rbg"), purposes.TRAIN).dtype == derived[0].dtype
