"""Compiles the programs of measuring and certifying on a second core, while training runs.

On a small table that saves a tenth of the run. Nothing that is computed here is kept, so it cannot
change a result.
"""

import contextlib
from collections.abc import Iterator
from concurrent import futures

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.scoring import Scorer
from rpb_jax.certificates import accounting
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Sample
from rpb_jax.engine.counting import Comparison, Meter, in_groups
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import Gaussian
from rpb_jax.randomness.keys import seed_key
from rpb_jax.training.losses import ZERO_ONE, Loss


@contextlib.contextmanager
def beside_training(plan: Plan, network: Network, sample: Sample, loss: Loss) -> Iterator[None]:
    """Compiles while the block runs, and waits for that at its end."""
    with futures.ThreadPoolExecutor(1) as thread:
        # The programs of several devices must all start in one order.
        if jax.device_count() == 1:
            # Whatever fails here will fail again in the real work, which reports it.
            thread.submit(_dry_run, plan, network, sample, loss)
        yield


def _dry_run(plan: Plan, network: Network, sample: Sample, loss: Loss) -> None:
    """Scores the starting weights on one example, and bounds made-up counts."""
    has_mean_network = sample.n_test > 0 and not plan.is_one_network
    if network.is_built_in and loss is ZERO_ONE:  # A user's own code may not bear a second thread.
        rows = DeviceExamples(sample.train.first(1), resident=False)
        meter = Meter(seed_key(0), Scorer(network, rows.devices), rows, loss, keeps_values=False)
        one_row = [Comparison(0, range(1))]
        if not plan.is_one_network:
            for draws in in_groups(plan.draws)[:2]:
                meter.scores({0: Gaussian.around(network.mean, 1)}, one_row, draws)
        if plan.is_one_network or has_mean_network:
            meter.scores({0: FixedNetwork(network.mean)}, one_row)
    Counts.of(np.zeros(1, bool), np.zeros(1, bool))
    accounting.compile_bounds(plan, with_mean_network=has_mean_network)
