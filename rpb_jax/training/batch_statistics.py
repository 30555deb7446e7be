"""Batch normalization without a leak: its statistics come only from examples that may be used.

They are fitted once, on first examples that no bound is evaluated on, and then frozen. A stage
that fits one network trains with each batch's own statistics, as ordinary training does, and
ends by moving those of its examples into the layers' scales and biases.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.base.trees import PyTree
from rpb_jax.networks import Network, statistics
from rpb_jax.posteriors import Posterior
from rpb_jax.sampling import cpu_kernels
from rpb_jax.sampling import program as programs

# The frozen array that says where the statistics come from: a number of examples, and their mark.
FITTED_ON = "fitted_on"
_BATCH_SIZE = 128
_DRAWS = 4
_MOST_BATCHES = 16


def frozen_on(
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
    network = statistics.fitted(
        network, ((draw(prior, k), x) for k in jax.random.split(key, _DRAWS))
    )
    return with_source(network, np.array([len(x), mark], np.int32))


def with_source(network: Network, source: np.ndarray) -> Network:
    """The network with a record of what its statistics were fitted on."""
    return dataclasses.replace(network, frozen={**network.frozen, FITTED_ON: source})


def are_used_in_training(network: Network) -> bool:
    """Whether a single network trains with real batch statistics. Pretrained ones are kept."""
    is_ours = FITTED_ON in network.frozen or statistics.are_unfitted(network)
    return is_ours and statistics.can_be_absorbed(network)


def without_padding(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The batch with its examples repeated over the padding, which would distort its statistics."""
    return x[jnp.arange(len(x)) % jnp.count_nonzero(weight)]


def outputs(network: Network, params: PyTree, x: jax.Array, platform: str) -> jax.Array:
    """One network's outputs with the statistics of the whole batch, on however many devices."""
    apply = functools.partial(statistics.batch_outputs, network, params)
    return programs.call(cpu_kernels.rules_for(platform), apply, x)


def absorbed(network: Network, params: PyTree, examples: DeviceExamples, positions: Any) -> PyTree:
    """`params`, which were trained with real batch statistics, made to work with frozen ones."""
    size = min(_BATCH_SIZE, len(positions))
    starts = range(0, len(positions) - size + 1, size)[:_MOST_BATCHES]
    inputs = (examples.take(np.asarray(positions[start : start + size]))[0] for start in starts)
    return statistics.absorbed(network, params, inputs)
