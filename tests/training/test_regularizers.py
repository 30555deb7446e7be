"""The regularizers of single networks."""

import jax
import numpy as np
import pytest

from rpb_jax.core import surrogates
from rpb_jax.training.regularizers import Regularizers

PARAMS = {
    "first": {"bias": np.full(2, 9.0), "kernel": np.array([[3.0, 4], [0, 0], [0, 1]])},
    "last": {"bias": np.full(4, 9.0), "kernel": np.ones((2, 4), np.float32)},
}


def test_sparsity_is_on_each_inputs_weights_and_ridge_on_all_but_the_biases():
    assert Regularizers(sparsity=2).penalty(PARAMS, (3,)) == pytest.approx(2 * 6, abs=0.01)
    assert Regularizers(ridge=2).penalty(PARAMS, (3,)) == pytest.approx(26 + 8)


def test_dropout_cuts_off_whole_hidden_units_and_keeps_the_mean():
    keys = jax.random.split(jax.random.key(0), 2000)
    thinned = jax.vmap(lambda key: Regularizers(dropout=0.25).thinned(key, PARAMS, 4))(keys)
    last = np.asarray(thinned["last"]["kernel"])
    assert (last == last[..., :1]).all()
    assert (np.mean(last == 0), last.mean()) == pytest.approx((0.25, 1), abs=0.03)
    assert (thinned["first"]["kernel"] == PARAMS["first"]["kernel"]).all()


def test_label_smoothing_spreads_a_part_of_the_label():
    p = np.array([0.5, 0.25, 0.25])
    smoothed = surrogates.cross_entropy(np.log(p), np.int32(0), 0.3)
    assert smoothed == pytest.approx(-np.dot([0.8, 0.1, 0.1], np.log(p)))
