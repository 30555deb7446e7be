"""Batch normalization without a leak: its statistics come only from examples that may be used.

They are fitted once, on first examples that no bound is evaluated on, and then frozen. A stage
that fits one network trains with each batch's own statistics, as ordinary training does, and
ends by moving those of its examples into the layers' scales and biases.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.base.trees import PyTree
from rpb_jax.networks import Network, statistics
from rpb_jax.posteriors import Posterior
from rpb_jax.sampling import cpu_kernels
from rpb_jax.sampling import program as programs

# The name of the frozen array that says what the statistics were fitted on: a number of examples,
# and the mark of their data set.
FITTED_ON = "fitted_on"
# The statistics of π_0 come from this many drawn networks.
_NETWORKS_DRAWN = 4
# Those of a trained network come from at most this many batches of this size.
_MOST_BATCHES = 16
_BATCH_SIZE = 128


def freeze_statistics(
    key: jax.Array, network: Network, prior: Posterior, x: np.ndarray, mark: int
) -> Network:
    """The network with the statistics that networks drawn from π_0 have on these inputs.

    Args:
      key: For the draws. Without their noise, a layer that starts at zero would have no variance.
      network: Its statistics are replaced.
      prior: π_0.
      x: The first examples' encoded inputs.
      mark: 31 bits that tell their data set and its order from others.
    """
    draw = jax.jit(type(prior).sample)
    batches = ((draw(prior, own_key), x) for own_key in jax.random.split(key, _NETWORKS_DRAWN))
    network = statistics.fit_batch_statistics(network, batches)
    return record_statistics_source(network, np.array([len(x), mark], np.int32))


def record_statistics_source(network: Network, source: np.ndarray) -> Network:
    """The network with a record of what its statistics were fitted on."""
    return dataclasses.replace(network, frozen={**network.frozen, FITTED_ON: source})


def are_used_in_training(network: Network) -> bool:
    """Whether a single network trains with real batch statistics. Pretrained ones are kept."""
    is_ours = FITTED_ON in network.frozen or statistics.are_unfitted(network)
    return is_ours and statistics.can_be_absorbed(network)


def fill_padding(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The batch with its examples repeated over the padding, which would distort its statistics.

    The padding is the rows at the end of `x`, which have the weight 0.
    """
    return x[jnp.arange(len(x)) % jnp.count_nonzero(weight)]


def apply_with_batch_statistics(
    network: Network, params: PyTree, x: jax.Array, platform: str
) -> jax.Array:
    """One network's outputs with the statistics of the whole batch, on however many devices."""
    apply = functools.partial(statistics.compute_batch_outputs, network, params)
    return programs.call_with_rules(cpu_kernels.make_cpu_rules(platform), apply, x)


def adapt_to_frozen_statistics(
    network: Network,
    params: PyTree,
    examples: DeviceExamples,
    positions: Sequence[int] | np.ndarray,
) -> PyTree:
    """Corrects batch normalization after a training that used each batch's own statistics.

    Prediction uses the frozen means and variances. So each layer's scale and bias are changed, to
    give with those what they gave with the statistics of the first examples at `positions`.
    """
    size = min(_BATCH_SIZE, len(positions))
    starts = range(0, len(positions) - size + 1, size)[:_MOST_BATCHES]

    def take_inputs(start: int) -> np.ndarray:
        x, _ = examples.take(np.asarray(positions[start : start + size]))
        return x

    return statistics.absorb_batch_statistics(network, params, map(take_inputs, starts))
