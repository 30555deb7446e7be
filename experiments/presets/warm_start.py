"""What `--method=holdout` would certify, read off a `tight` run without training again."""

import functools

import jax
import numpy as np
from scipy import stats

import rpb_jax
from rpb_jax.data import Examples


def holdout_of_warm_start(run: rpb_jax.Run, dataset: rpb_jax.data.Dataset) -> dict[str, float]:
    """The hold-out's bound and test error. `tight` starts from the very network that it fits."""
    sample = rpb_jax.data.prepare(dataset, seed=run.config.seed, encoder=run.encoder)
    apply = jax.jit(functools.partial(run.network.apply, run.posteriors.stages[1].mean))

    def errors(examples: Examples, start: int) -> np.ndarray:
        x, y = examples.take(np.arange(start, len(examples)))
        # Whole blocks, so that one compiled program serves them all.
        blocks = np.resize(x, (-(-len(x) // 500), 500, *x.shape[1:]))
        return np.concatenate([np.argmax(apply(block), -1) for block in blocks])[: len(y)] != y

    errs = errors(sample.train, run.plan.stages[0].train.stop)
    delta = run.certificate.delta + run.certificate.delta_mc
    assert sample.test is not None
    return {
        "holdout": float(stats.beta.isf(delta, errs.sum() + 1, len(errs) - errs.sum())),
        "holdout_test_error": float(errors(sample.test, 0).mean()),
    }
