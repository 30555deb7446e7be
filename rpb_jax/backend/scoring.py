"""Runs a fresh classifier on each example of a data set, a chunk at a time."""

import collections
import functools
from collections.abc import Callable

import jax
import numpy as np

from rpb_jax.backend import sampling
from rpb_jax.backend.devices import Devices, Feed
from rpb_jax.backend.processes import identical_programs
from rpb_jax.backend.protocols import Network
from rpb_jax.posteriors.gaussian import Gaussian

# For each device: the bytes of a chunk, and its examples at most. A CPU's should fit its cache.
_LIMITS_ON_CPU = (128 * 2**20, 256)
_LIMITS_ON_ACCELERATORS = (2**30, 8192)
# Chunks in flight: enough to keep the devices busy while the host reads results.
_QUEUE = 3


class Scorer:
    """Scores examples with classifiers that depend on (key, draw, position) alone.

    So neither the chunk size nor the number of devices changes which classifiers are drawn.
    """

    def __init__(
        self,
        network: Network,
        devices: Devices,
        *,
        chunk_bytes: int | None = None,
        sample_activations: bool = True,
    ) -> None:
        self._network = devices.replicate(network)
        self._devices, self._sample_activations = devices, sample_activations
        each = sampling.bytes_per_example(network, sample_activations=sample_activations)
        budget, most = _LIMITS_ON_CPU if devices.platform == "cpu" else _LIMITS_ON_ACCELERATORS
        fitting = max(1, min(most, (chunk_bytes or budget) // each))
        self._chunk = 2 ** (fitting.bit_length() - 1) * devices.mesh.size

    @identical_programs()
    def scores(
        self,
        key: jax.Array,
        gaussian: Gaussian,
        feed: Feed,
        positions: range,
        score: Callable[[jax.Array, jax.Array], jax.Array],
        *,
        draw: int = 0,
    ) -> np.ndarray:
        """`score(outputs, label)` for each position."""
        gaussian = self._devices.replicate(gaussian)
        words = np.asarray(jax.random.key_data(jax.random.fold_in(key, draw)))
        pending: collections.deque[jax.Array] = collections.deque()
        done = []
        for start in range(positions.start, positions.stop, self._chunk):
            # The last chunk repeats its last example, so that one compiled program serves all.
            rows = np.minimum(np.arange(start, start + self._chunk), positions.stop - 1)
            x, y = feed.batch(rows.astype(np.int32))
            outputs = chunk_outputs(
                words,
                self._network,
                gaussian,
                x,
                rows.astype(np.uint32),
                devices=self._devices,
                sample_activations=self._sample_activations,
            )
            pending.append(_score_each(score, outputs, y))
            if len(pending) > _QUEUE:
                done.append(np.array(pending.popleft()))
        return np.concatenate([*done, *map(np.asarray, pending)])[: len(positions)]


@functools.partial(jax.jit, static_argnames=("devices", "sample_activations"))
def chunk_outputs(
    key_words: jax.Array,
    network: Network,
    gaussian: Gaussian,
    x: jax.Array,
    positions: jax.Array,
    *,
    devices: Devices,
    sample_activations: bool,
) -> jax.Array:
    """The outputs of one chunk, each from the classifier of its own position."""

    def on_device(
        key_words: jax.Array, network: Network, gaussian: Gaussian, chunk: tuple
    ) -> jax.Array:
        key = jax.random.wrap_key_data(key_words, impl="threefry2x32")

        def outputs(gaussian: Gaussian, part: tuple) -> jax.Array:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, part[1])
            return sampling.fresh_outputs(
                keys,
                network,
                gaussian,
                part[0],
                platform=devices.platform,
                sample_activations=sample_activations,
            )

        return devices.over_examples(outputs, gaussian, chunk)

    return devices.on_each(on_device, key_words, network, gaussian, (x, positions))


@functools.partial(jax.jit, static_argnums=0)
def _score_each(score: Callable, outputs: jax.Array, y: jax.Array) -> jax.Array:
    return jax.vmap(score)(outputs, y)
