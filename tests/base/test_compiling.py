import threading

import flax.linen as nn
import jax
import numpy as np
import pytest

import rpb_jax
from tests.helpers import QUICK, blobs, blobs_with_test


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


@pytest.mark.slow
def test_an_accelerators_loop_drops_the_steps_that_it_was_not_asked_for(monkeypatch):
    def train_on(platform):
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        # A model of one's own is traced anew for each run.
        run = rpb_jax.train(blobs(), **QUICK | {"model": nn.Dense(3)})
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(run.posteriors.stages)])

    np.testing.assert_allclose(train_on("gpu"), train_on("cpu"), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"draws": 3}, {"classifier": "single"}])
def test_measuring_and_certifying_find_their_programs_compiled(settings):
    def listen(event, seconds, **details):
        if event.endswith("to_mlir_module_duration") and threading.get_ident() == this_thread:
            waited_for.append(details["fun_name"])

    waited_for = []
    this_thread = threading.get_ident()
    threads = threading.active_count()
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        rpb_jax.train(blobs_with_test(), **QUICK, **settings)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert "jit(run_steps)" in waited_for and threading.active_count() == threads
    assert not {"jit(_fresh_outputs)", "jit(_fixed_outputs)", "jit(scores_of)"} & set(waited_for)
