"""Rows that are too large to be hashed at once."""

import jax
import numpy as np
import pytest

from rpb_jax import core
from rpb_jax.posteriors import Gaussian

# 12 MB, in blocks that do not divide the rows.
X = np.arange(10_001 * 300, dtype=np.float32).reshape(10_001, 300)
Y = np.zeros(len(X), np.int32)


def first_shuffled(x):
    return core.shuffle(jax.random.key(0), x, Y).order[:4].tolist()


def test_the_order_is_that_of_hashing_all_rows_at_once():
    assert first_shuffled(X) == [4345, 4576, 4760, 1685]


@pytest.mark.parametrize("row", [0, 3500, 6900, 10_000])
def test_the_order_changes_with_a_row_in_any_block(row):
    changed = X.copy()
    changed[row, -1] += 1
    assert first_shuffled(changed) != first_shuffled(X)


def test_measuring_holds_no_copy_of_the_rows():
    posterior = Gaussian.around(np.zeros((300, 2), np.float32), 1.0)

    def measure(key, x, y):
        return core.measure_stage(key, lambda w, x: x @ w, posterior, None, x, y, start=0)

    x = jax.ShapeDtypeStruct((200_000, 300), np.float32)
    y = jax.ShapeDtypeStruct((200_000,), np.int32)
    memory = jax.jit(measure).lower(jax.random.key(0), x, y).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 4
