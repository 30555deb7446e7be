"""The exact paired test that the study of labels holds a comparison against."""

import numpy as np
import pytest
from scipy import stats

from experiments.replacement import paired


def test_it_passes_as_often_as_all_samples_say_and_nearly_uses_up_delta():
    n = 40
    margin = 0.1
    allowed = paired.find_test(n, margin, 0.05)
    samples = np.array([(b, c, n - b - c) for b in range(n + 1) for c in range(n + 1 - b)])
    passes = samples[:, 0] <= allowed[samples[:, 0] + samples[:, 1]]
    sizes = []
    for won in np.linspace(0.001, 0.44, 15):
        lost = won + margin
        sizes.append(stats.multinomial.pmf(samples, n, [lost, won, 1 - lost - won])[passes].sum())
        assert paired.compute_chance_to_pass(allowed, lost, won) == pytest.approx(
            sizes[-1], abs=1e-6
        )
    assert 0.04 < max(sizes) <= 0.05
