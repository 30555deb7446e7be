"""Compiles the programs of measuring and certifying on a second core, while training runs.

On a small table that saves a tenth of the run. Nothing that is computed here is kept, so it cannot
change a result.
"""

import contextlib
import queue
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
from rpb_jax.engine.counting import CountRequest, Meter, group_draws
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import Gaussian
from rpb_jax.randomness.keys import make_seed_key
from rpb_jax.training import loop
from rpb_jax.training.losses import ZERO_ONE, Loss

# What JAX reports when Python's work on the training step is done, and XLA is about to compile it.
_LOWERED = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_TRAINING_STEP = f"jit({loop.run_steps.__name__})"


@contextlib.contextmanager
def compile_during_training(
    plan: Plan, network: Network, sample: Sample, loss: Loss
) -> Iterator[None]:
    """Compiles in a thread while the block trains, and waits for that thread at the block's end.

    The thread starts once XLA has the training step. Any earlier, the two threads would trace in
    turns, and training would start later. If the block compiles no step, the thread does nothing.
    """
    has_step: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event == _LOWERED and details.get("fun_name") == _TRAINING_STEP:
            has_step.put(True)

    def wait_and_compile() -> None:
        # The programs of several devices must all start in one order, which two threads would mix.
        if has_step.get() and jax.device_count() == 1:
            _compile_measuring_and_bounds(plan, network, sample, loss)

    with futures.ThreadPoolExecutor(1) as thread:
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            # Whatever fails there will fail again in the real work, which reports it.
            thread.submit(wait_and_compile)
            yield
        finally:
            has_step.put(False)
            jax.monitoring.unregister_event_duration_listener(listen)


def _compile_measuring_and_bounds(plan: Plan, network: Network, sample: Sample, loss: Loss) -> None:
    """Runs the programs on made-up inputs, so that the real work finds them compiled."""
    tests_mean_network = sample.n_test > 0 and not plan.is_one_network
    # A user's own code may not be safe to call from a second thread.
    if network.is_built_in and loss is ZERO_ONE:
        _score_one_example(plan, network, sample, tests_mean_network)
    Counts.of(np.zeros(1, bool), np.zeros(1, bool))
    accounting.compile_bounds(plan, with_mean_network=tests_mean_network)


def _score_one_example(
    plan: Plan, network: Network, sample: Sample, tests_mean_network: bool
) -> None:
    """Scores the starting weights on the first example, in each way that measuring will."""
    examples = DeviceExamples(sample.train.first(1), resident=False)
    scorer = Scorer(network, examples.devices)
    meter = Meter(make_seed_key(0), scorer, examples, ZERO_ONE, keeps_values=False)
    requests = [CountRequest(0, range(1))]
    if not plan.is_one_network:
        for draws in group_draws(plan.draws)[:2]:
            meter.score_classifiers({0: Gaussian.around(network.mean, 1)}, requests, draws)
    if plan.is_one_network or tests_mean_network:
        meter.score_classifiers({0: FixedNetwork(network.mean)}, requests)
