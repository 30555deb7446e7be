"""What `--method=holdout` would certify, read off a `tight` run without training again."""

import functools
import math

import jax
import numpy as np
from scipy import stats

import rpb_jax
from rpb_jax.data import Examples

_BLOCK_ROWS = 500


def measure_holdout_of_warm_start(
    run: rpb_jax.Run, dataset: rpb_jax.data.Dataset
) -> dict[str, float]:
    """Returns the hold-out's bound and test error, given a `tight` run on the data set.

    The mean of that run's first stage is the very network that the hold-out would fit.
    """
    sample = rpb_jax.data.prepare(dataset, seed=run.config.seed, encoder=run.encoder)
    apply = jax.jit(functools.partial(run.network.apply, run.posteriors.stages[1].mean))

    def mark_errors(examples: Examples, start: int) -> np.ndarray:
        """For each example from `start` on, whether the network errs on it."""
        x, y = examples.take(np.arange(start, len(examples)))
        # Rows are repeated to fill the last block, so that one compiled program serves them all.
        n_blocks = math.ceil(len(x) / _BLOCK_ROWS)
        blocks = np.resize(x, (n_blocks, _BLOCK_ROWS, *x.shape[1:]))
        answers = np.concatenate([np.argmax(apply(block), -1) for block in blocks])
        return answers[: len(y)] != y

    held_out = mark_errors(sample.train, run.plan.stages[0].train.stop)
    errors = held_out.sum()
    delta = run.certificate.delta + run.certificate.delta_mc
    assert sample.test is not None
    return {
        # The exact binomial bound of Clopper and Pearson.
        "holdout": float(stats.beta.isf(delta, errors + 1, len(held_out) - errors)),
        "holdout_test_error": float(mark_errors(sample.test, start=0).mean()),
    }
