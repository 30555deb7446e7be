"""Compiles the programs of measuring and certifying on a second core, while training runs.

On a small table, compiling them takes about as long as all the training. Nothing that is computed
here is kept, so it cannot change a result.
"""

import contextlib
from collections.abc import Iterator
from concurrent import futures

import jax
import numpy as np

from rpb_jax.backend.devices import Devices
from rpb_jax.backend.feed import Feed
from rpb_jax.backend.scoring import Scorer
from rpb_jax.certificates import Counts, accounting
from rpb_jax.engine import counting
from rpb_jax.engine.spec import Spec
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.keys import Purpose, seed_key
from rpb_jax.posteriors import Gaussian
from rpb_jax.training.losses import ZERO_ONE


@contextlib.contextmanager
def beside_training(spec: Spec) -> Iterator[None]:
    """Compiles while the block runs, and waits for that at its end."""
    with futures.ThreadPoolExecutor(1) as thread:
        # The programs of several devices must all start in one order.
        if jax.device_count() == 1:
            # Whatever fails here will fail again in the real work, which reports it.
            thread.submit(_dry_run, spec)
        yield


def _dry_run(spec: Spec) -> None:
    """Scores the starting weights on one example, and bounds made-up counts."""
    plan, sample, network = spec.plan, spec.prepared.sample, spec.prepared.network
    has_mean_network = sample.n_test > 0 and not plan.is_one_network
    # A user's own code may not bear a second thread.
    if network.is_stock and spec.loss is ZERO_ONE:
        devices, rows = Devices.all(), range(1)
        feed = Feed(sample.train.first(1), devices, resident=False)
        meter = counting.Meter(seed_key(0), Scorer(network, devices), feed, spec.loss)
        if not plan.is_one_network:
            for draws in counting.in_groups(plan.draws)[:2]:
                meter.scores(Purpose.MEASURE, 0, Gaussian.around(network.mean, 1), rows, draws)
        if plan.is_one_network or has_mean_network:
            meter.scores(Purpose.MEASURE, 0, FixedNetwork(network.mean), rows)
    Counts.of(np.zeros(1, bool), np.zeros(1, bool))
    accounting.compile_bounds(plan, with_mean_network=has_mean_network)
