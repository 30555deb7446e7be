import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax import compiling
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
