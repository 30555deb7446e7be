"""Runs classifiers over a data set and scores their outputs, a chunk of examples at a time."""

import collections
import functools
from collections.abc import Callable

import jax
import numpy as np

from rpb_jax.backend import sampling
from rpb_jax.backend.devices import Devices, Feed
from rpb_jax.backend.processes import identical_programs
from rpb_jax.backend.protocols import Distribution, Network
from rpb_jax.backend.trees import PyTree

# `score(outputs, label)` for one example: an array, or a PyTree of arrays.
Score = Callable[[jax.Array, jax.Array], PyTree]

# For each device: the bytes of a chunk, and its examples at least and at most. A CPU's chunk
# should fit its cache. On an accelerator, fewer examples than the least take no less time.
_LIMITS_ON_CPU = (128 * 2**20, 256, 256)
_LIMITS_ON_ACCELERATORS = (2**30, 1024, 8192)
_LEAST_BLOCK = 8192
# Chunks in flight: enough to keep the devices busy while the host reads results.
_QUEUE = 3


class Scorer:
    """Scores examples with classifiers that depend on (key, draw, position) alone.

    So neither the chunk size nor the number of devices changes which classifiers are drawn.

    Args:
      network: The model.
      devices: They divide each chunk among them.
      chunk_bytes: The memory that one device may use for a chunk.
      sample_activations: False draws every weight for every example.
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
        limits = _LIMITS_ON_CPU if devices.platform == "cpu" else _LIMITS_ON_ACCELERATORS
        self._bytes, self._least, self._most = chunk_bytes or limits[0], *limits[1:]
        self._example_bytes = functools.cache(
            lambda fast: sampling.bytes_per_example(network, sample_activations=fast)
        )

    @property
    def block(self) -> int:
        """How many examples to hand to `scores` at once, so that every device has work."""
        chunk = self._chunk(2**40, self._sample_activations)
        return chunk * max(_QUEUE + 1, -(-_LEAST_BLOCK // chunk))

    @identical_programs()
    def scores(
        self,
        key: jax.Array,
        posterior: Distribution,
        feed: Feed,
        positions: range,
        score: Score,
        *,
        draw: int = 0,
    ) -> PyTree:
        """Scores each position with a fresh classifier.

        Args:
          key: Decides the classifiers, with `draw` and the position.
          posterior: What they are drawn from.
          feed: The data.
          positions: The examples to score.
          score: `score(outputs, label)` for one example; an array or a PyTree of arrays.
          draw: Numbers independent draws for the same examples.

        Returns:
          What `score` returns, as NumPy arrays with a first axis over `positions`.
        """
        fast = self._sample_activations and sampling.is_factorized(posterior)
        outputs = functools.partial(
            _fresh_outputs,
            np.asarray(jax.random.key_data(key)),
            np.uint32(draw),
            self._network,
            self._devices.replicate(posterior),
            devices=self._devices,
            sample_activations=fast,
        )
        return _in_chunks(outputs, score, feed, positions, self._chunk(len(positions), fast))

    @identical_programs()
    def fixed_scores(self, params: PyTree, feed: Feed, positions: range, score: Score) -> PyTree:
        """As `scores`, for the one network with these parameters, in full float32 precision."""
        params = self._devices.replicate(params)

        def outputs(x: jax.Array, _: np.ndarray) -> jax.Array:
            return _fixed_outputs(self._network, params, x, devices=self._devices)

        return _in_chunks(outputs, score, feed, positions, self._chunk(len(positions), True))

    def _chunk(self, examples: int, sample_activations: bool) -> int:
        """A power of two for each device, so that few programs are compiled."""
        count = self._devices.mesh.size
        share = max(self._least, 1 << (-(-examples // count) - 1).bit_length())
        fitting = max(1, min(self._most, self._bytes // self._example_bytes(sample_activations)))
        return min(share, 1 << (fitting.bit_length() - 1)) * count


def _in_chunks(
    outputs: Callable[[jax.Array, np.ndarray], jax.Array],
    score: Score,
    feed: Feed,
    positions: range,
    chunk: int,
) -> PyTree:
    pending: collections.deque[PyTree] = collections.deque()
    done = []
    # With no position, one chunk is still scored, for the shapes.
    last = max(positions.stop - 1, 0)
    for start in range(positions.start, positions.stop, chunk) or [last]:
        # The last chunk repeats its last example, so that one compiled program serves all.
        rows = np.minimum(np.arange(start, start + chunk, dtype=np.int32), last)
        x, y = feed.batch(rows)
        pending.append(_score_each(score, outputs(x, rows.astype(np.uint32)), y))
        if len(pending) > _QUEUE:
            done.append(jax.tree.map(np.array, pending.popleft()))
    done.extend(jax.device_get(list(pending)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(positions)], *done)


@functools.partial(jax.jit, static_argnames=("devices", "sample_activations"))
def _fresh_outputs(
    key_words: jax.Array,
    draw: jax.Array,
    network: Network,
    posterior: Distribution,
    x: jax.Array,
    positions: jax.Array,
    *,
    devices: Devices,
    sample_activations: bool,
) -> jax.Array:
    """The outputs of one chunk, each from the classifier of its own position."""

    def outputs(shared: tuple, part: tuple) -> jax.Array:
        key_words, draw, network, posterior = shared
        key = jax.random.fold_in(jax.random.wrap_key_data(key_words, impl="threefry2x32"), draw)
        return sampling.fresh_outputs(
            jax.vmap(jax.random.fold_in, (None, 0))(key, part[1]),
            network,
            posterior,
            part[0],
            platform=devices.platform,
            sample_activations=sample_activations,
        )

    return devices.divided(outputs, (key_words, draw, network, posterior), (x, positions))


@functools.partial(jax.jit, static_argnames="devices")
def _fixed_outputs(
    network: Network, params: PyTree, x: jax.Array, *, devices: Devices
) -> jax.Array:
    def outputs(shared: tuple, x: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return sampling.point_outputs(*shared, x, platform=devices.platform)

    return devices.divided(outputs, (network, params), x)


@functools.partial(jax.jit, static_argnums=0)
def _score_each(score: Score, outputs: jax.Array, y: jax.Array) -> PyTree:
    return jax.vmap(score)(outputs, y)
