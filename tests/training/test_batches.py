import jax
import numpy as np
import pytest

from rpb_jax.training.loop import Batches
from rpb_jax.training.step import _shifted


@pytest.mark.parametrize("n", [1, 7, 8, 9, 30])
def test_each_pass_shows_every_example_exactly_once(n):
    batches = Batches(jax.random.key(0), range(100, 100 + n), batch_size=8, width=12)
    passes = []
    for epoch in range(2):
        steps = range(epoch * batches.per_epoch, (epoch + 1) * batches.per_epoch)
        positions, weights = batches.at(steps, length=10)
        passes.append(positions[weights > 0].tolist())
        assert sorted(passes[-1]) == list(range(100, 100 + n))
        assert positions.min() >= 100 and positions.max() < 100 + n
        assert weights.sum(1).max() == min(n, 8)
    assert n == 1 or passes[0] != passes[1]


def test_shifts_reach_every_offset_and_no_further():
    images = np.zeros((300, 7, 7, 1), np.float32)
    images[:, 3, 3] = 1
    _, rows, columns, _ = np.nonzero(np.asarray(_shifted(jax.random.key(0), images, 1)))
    assert len(rows) == 300
    assert set(zip(rows, columns, strict=True)) == {(r, c) for r in (2, 3, 4) for c in (2, 3, 4)}
