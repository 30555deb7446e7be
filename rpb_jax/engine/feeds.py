"""What fitting and measuring share: the check of their arguments, and one copy of the data."""

import weakref

from rpb_jax.arguments import check_instance
from rpb_jax.backend.devices import Devices
from rpb_jax.backend.feed import Feed
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Examples, Sample
from rpb_jax.engine import first_statistics
from rpb_jax.errors import RpbError
from rpb_jax.networks import Network
from rpb_jax.training import Loss

_feeds: weakref.WeakKeyDictionary[Examples, Feed] = weakref.WeakKeyDictionary()


def feed_of(examples: Examples) -> Feed:
    """The examples on the devices. They are copied there once, and freed with `examples`."""
    if examples not in _feeds:
        _feeds[examples] = Feed(weakref.proxy(examples), Devices.all())
    return _feeds[examples]


def check_sample(plan: Plan, network: Network, sample: Sample, loss: Loss) -> None:
    """Refuses arguments of the wrong kind, and a plan that was made for other data."""
    for value, kind in ((plan, Plan), (network, Network), (sample, Sample), (loss, Loss)):
        check_instance(kind.__name__.lower(), value, kind)
    if plan.n != len(sample.train):
        raise RpbError(f"the plan is for {plan.n} examples, but there are {len(sample.train)}")
    if plan.n_reserved < sample.n_reserved:
        raise RpbError(
            f"preprocessing was fitted on {sample.n_reserved} examples, but the plan keeps only "
            f"{plan.n_reserved} out of evaluation: pass n_reserved=sample.n_reserved"
        )
    first_statistics.check(plan, network, sample)
