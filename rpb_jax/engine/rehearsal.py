"""A dry run of measuring and certifying, which compiles their programs ahead of time."""

from rpb_jax.backend.devices import Devices
from rpb_jax.backend.feed import Feed
from rpb_jax.backend.keys import Purpose, seed_key
from rpb_jax.backend.scoring import Scorer
from rpb_jax.certificates import accounting
from rpb_jax.engine import counting
from rpb_jax.engine.resolving import Setup
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.posteriors import Gaussian
from rpb_jax.training.losses import ZERO_ONE


def rehearse(setup: Setup) -> None:
    """Scores the starting weights on one example and bounds made-up counts. It keeps no result."""
    plan, (sample, network, *_) = setup.plan, setup.prepared
    has_mean_network = sample.n_test > 0 and not plan.is_one_network
    # This runs beside training, and a user's own code may not bear a second thread.
    if network.is_stock and setup.loss is ZERO_ONE:
        devices, rows = Devices.all(), range(1)
        feed = Feed(sample.train.first(1), devices, resident=False)
        meter = counting.Meter(seed_key(0), Scorer(network, devices), feed, setup.loss)
        if not plan.is_one_network:
            for draws in counting.in_groups(plan.draws)[:2]:
                meter.scores(Purpose.MEASURE, 0, Gaussian.around(network.mean, 1), rows, draws)
        if plan.is_one_network or has_mean_network:
            meter.scores(Purpose.MEASURE, 0, FixedNetwork(network.mean), rows)
    accounting.rehearse(plan, with_mean_network=has_mean_network)
