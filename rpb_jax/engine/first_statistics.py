"""Fits a model's batch statistics on the first examples, which no bound is then evaluated on."""

import dataclasses
import hashlib

import jax
import numpy as np

from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Sample
from rpb_jax.errors import RpbError
from rpb_jax.keys import Purpose, derive
from rpb_jax.networks import Network, statistics
from rpb_jax.training import Recipe, batch_statistics

_EXAMPLES = 128


def fit(
    key: jax.Array, network: Network, sample: Sample, recipe: Recipe, n_unused: int | None
) -> tuple[Network, Sample]:
    """The network with fitted statistics, if it needs any, and the sample with their rows reserved.

    Args:
      key: The run's key.
      network: As it was built.
      sample: The shuffled examples.
      recipe: Gives π_0, whose networks are run.
      n_unused: How many first examples no bound will use, or None if that is still open.
    """
    if sample.format_version == 1 or not statistics.are_unfitted(network):
        return network, sample
    n = min(_EXAMPLES, n_unused or max(1, len(sample.train) // 10))
    network = batch_statistics.frozen_on(
        derive(key, Purpose.INITIALISE, 2),
        network,
        recipe.first_prior(network),
        sample.train.take(np.arange(n))[0],
        _mark(sample),
    )
    return network, dataclasses.replace(sample, n_reserved=max(sample.n_reserved, n))


def check(plan: Plan, network: Network, sample: Sample) -> None:
    """Refuses a network whose statistics may have seen examples that the plan evaluates on."""
    if (source := network.frozen.get(batch_statistics.FITTED_ON)) is None:
        return
    if source[1] != _mark(sample):
        raise RpbError(
            "the network's batch statistics were fitted on other data or in another order, and "
            "may have seen these evaluation examples: build the network anew"
        )
    if plan.n_reserved < source[0]:
        raise RpbError(
            f"the network's batch statistics were fitted on {source[0]} examples, but the plan "
            f"keeps only {plan.n_reserved} out of evaluation: pass n_reserved={source[0]}"
        )


def assumption(network: Network) -> str:
    """A sentence for the certificate, with a space before it; empty without fitted statistics."""
    if (source := network.frozen.get(batch_statistics.FITTED_ON)) is None:
        return ""
    return (
        f" Its batch statistics were fitted on the first {source[0]:,} shuffled examples, on which "
        "no stage is evaluated, and then frozen."
    )


def _mark(sample: Sample) -> int:
    digest = hashlib.sha256(f"{sample.fingerprint} {sample.seed}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1
