import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax.base import compiling
from tests.helpers import QUICK, blobs


def test_a_tuned_function_also_runs_inside_another():
    double = compiling.jit(compiling.Runs.ONCE)(lambda x: 2 * x)
    one = np.float32(1)
    assert double(one) == jax.jit(double)(one) == jax.jit(lambda: double(one))() == 2


@pytest.mark.slow
def test_a_second_train_on_more_rows_compiles_nothing(compilations):
    rpb_jax.train(blobs(600), **QUICK)
    compilations.clear()
    rpb_jax.train(blobs(640), **QUICK)
    assert compilations == []


@pytest.mark.slow
def test_the_numbers_of_a_recipe_change_the_result_and_not_the_program(compilations):
    def bound(**settings):
        return rpb_jax.train(blobs(), **QUICK | settings).certificate.bound

    usual = bound()
    compilations.clear()
    for name in ("learning_rate", "prior_std", "prior_scale", "kl_weight", "kl_discount"):
        assert bound(**{name: 0.1}) != usual
    assert compilations == []


@pytest.mark.slow
def test_the_pilots_folds_and_the_first_stage_share_one_loop(compilations):
    jax.clear_caches()
    rpb_jax.train(blobs(600), preset="tight", method="holdout", model="linear", bins=0)
    assert compilations.count("jit(run_steps)") == 1


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_loop_takes_as_many_turns_as_it_is_asked_for(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)

    def total(count):
        return compiling.repeat(lambda index, total: total + 2**index, np.int32(0), 5, count)

    assert [jax.jit(total)(count) for count in (0, 3, 5, None)] == [0, 7, 31, 31]
    assert ("while" in str(jax.make_jaxpr(total)(3))) == (platform == "cpu")
