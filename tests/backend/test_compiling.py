import threading

import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax import api, compiling
from tests.helpers import QUICK, blobs, blobs_with_test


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


def test_a_rehearsal_runs_beside_a_compilation_and_only_then():
    threads, double = [], compiling.jit(compiling.Runs.OFTEN)(lambda x: 2 * x)
    for _ in range(2):
        with compiling.rehearsing(lambda: threads.append(threading.current_thread()) or 1 / 0):
            assert double(np.float32(1)) == 2
    (thread,) = threads
    assert thread is not threading.current_thread() and not thread.is_alive()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"draws": 3}, {"classifier": "single"}])
def test_measuring_and_certifying_find_their_programs_rehearsed(
    settings, compilations, monkeypatch
):
    def measure(*arguments, **options):
        assert "jit(run_steps)" in compilations
        compilations.clear()
        return rpb_jax.measure(*arguments, **options)

    jax.clear_caches()
    monkeypatch.setattr(api, "measure", measure)
    rpb_jax.train(blobs_with_test(), **QUICK, **settings)
    assert set(compilations) <= {"jit(excess_counts)"}
