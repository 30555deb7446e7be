"""Runs classifiers over a data set and scores their outputs, a chunk of examples at a time."""

import collections
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax import compiling
from rpb_jax.backend import fixed_layers, noise, sampling
from rpb_jax.backend import program as programs
from rpb_jax.backend.devices import Devices
from rpb_jax.backend.feed import Feed, bucket
from rpb_jax.backend.processes import identical_programs
from rpb_jax.backend.protocols import Distribution, Network
from rpb_jax.backend.trees import PyTree

# `score(outputs, label)` for one example: an array, or a PyTree of arrays.
Score = Callable[[jax.Array, jax.Array], PyTree]

# For each device: the bytes of a chunk, and its examples at least and at most. A CPU's chunk
# should fit its cache. On an accelerator, fewer examples than the least take no less time.
_LIMITS_ON_CPU = (64 * 2**20, 512, 512)
_LIMITS_ON_ACCELERATORS = (2**30, 1024, 8192)
_LEAST_BLOCK = 8192
_MOST_DRAWS = 32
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
        self._network, self._devices = devices.replicate(network), devices
        self._sample_activations = sample_activations
        limits = _LIMITS_ON_CPU if devices.platform == "cpu" else _LIMITS_ON_ACCELERATORS
        self._bytes, self._least, self._most = chunk_bytes or limits[0], *limits[1:]
        # The draws that a compiled program has room for. It only grows, so that one serves all.
        self._room = 1

    @property
    def block(self) -> int:
        """How many examples to hand to `scores` at once, so that every device has work."""
        chunk = self._chunk(self._network, 2**40, self._sample_activations)
        return chunk * max(_QUEUE + 1, -(-_LEAST_BLOCK // chunk))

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
        scores = self.scores_of_draws(key, posterior, feed, positions, score, range(draw, draw + 1))
        return jax.tree.map(lambda array: array[0], scores)

    @identical_programs()
    def scores_of_draws(
        self,
        key: jax.Array,
        posterior: Distribution,
        feed: Feed,
        positions: range,
        score: Score,
        draws: range,
    ) -> PyTree:
        """`scores` for consecutive draws, as arrays of shape (draws, positions, ...).

        They share one pass through all that comes before the first noise, the moments of the
        first product included.
        """
        network, feed = fixed_layers.skip(self._network, feed)
        fast = self._sample_activations and sampling.is_factorized(posterior)
        chunk = self._chunk(network, len(positions), fast)
        self._room = max(self._room, min(_MOST_DRAWS, bucket(len(draws))))
        shared = self._devices.replicate((jax.random.key_data(key), network, posterior))

        def scores_of(part: range) -> PyTree:
            outputs = functools.partial(
                _fresh_outputs,
                *shared,
                np.array([part.start, len(part)], np.uint32),
                room=self._room,
                devices=self._devices,
                sample_activations=fast,
            )
            scores = _in_chunks(outputs, score, feed, positions, chunk)
            return jax.tree.map(lambda array: array.swapaxes(0, 1)[: len(part)], scores)

        parts = [scores_of(draws[i : i + self._room]) for i in range(0, len(draws), self._room)]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    @identical_programs()
    def fixed_scores(self, params: PyTree, feed: Feed, positions: range, score: Score) -> PyTree:
        """As `scores`, for the one network with these parameters, in full float32 precision."""
        network, feed = fixed_layers.skip(self._network, feed)
        chunk = self._chunk(network, len(positions), True)
        shared = self._devices.replicate((network, params))

        def outputs(x: ArrayLike, _: np.ndarray) -> jax.Array:
            return _fixed_outputs(*shared, x, devices=self._devices)

        scores = _in_chunks(outputs, score, feed, positions, chunk)
        return jax.tree.map(lambda array: array[:, 0], scores)

    def _chunk(self, network: Network, examples: int, sample_activations: bool) -> int:
        """A power of two for each device, so that few programs are compiled."""
        count = self._devices.mesh.size
        share = max(self._least, 1 << (-(-examples // count) - 1).bit_length())
        each = sampling.bytes_per_example(network, self._devices.platform, sample_activations)
        fitting = max(1, min(self._most, self._bytes // each))
        return min(share, 1 << (fitting.bit_length() - 1)) * count


def _in_chunks(
    outputs: Callable[[ArrayLike, np.ndarray], jax.Array],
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
        x, y = feed.arguments(rows)
        pending.append(_score_each(score, outputs(x, rows.astype(np.uint32)), y))
        if len(pending) > _QUEUE:
            done.append(jax.tree.map(np.array, pending.popleft()))
    done.extend(jax.device_get(list(pending)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(positions)], *done)


@compiling.jit(compiling.Runs.OFTEN, static_argnames=("room", "devices", "sample_activations"))
def _fresh_outputs(
    key_words: jax.Array,
    network: Network,
    posterior: Distribution,
    draws: jax.Array,
    x: jax.Array,
    positions: jax.Array,
    *,
    room: int,
    devices: Devices,
    sample_activations: bool,
) -> jax.Array:
    """Shape (examples, room, outputs). `draws` is the first draw, and how many to fill in."""

    def on_device(shared: tuple, part: tuple) -> jax.Array:
        (key_words, network, posterior, (first, count)), (x, positions) = shared, part
        key = jax.random.wrap_key_data(key_words, impl="threefry2x32")

        def outputs(draw: jax.Array) -> jax.Array:
            return sampling.fresh_outputs(
                jax.vmap(noise.fold_in, (None, 0))(noise.fold_in(key, draw), positions),
                network,
                posterior,
                x,
                platform=devices.platform,
                sample_activations=sample_activations,
            )

        if room == 1:
            return outputs(first)[:, None]
        rest = sampling.fast_or_plain(lambda: programs.hoisted(outputs, first), lambda: outputs)
        one = jax.eval_shape(network.apply_parts, network.mean, network.frozen, network.example)
        return jax.lax.fori_loop(
            np.uint32(0),
            count,
            lambda index, done: jax.lax.dynamic_update_index_in_dim(
                done, rest(first + index), index, 1
            ),
            jnp.zeros((len(x), room, *one.shape), one.dtype),
        )

    return devices.divided(on_device, (key_words, network, posterior, draws), (x, positions))


@compiling.jit(compiling.Runs.OFTEN, static_argnames="devices")
def _fixed_outputs(
    network: Network, params: PyTree, x: jax.Array, *, devices: Devices
) -> jax.Array:
    """Shape (examples, 1, outputs), as for one draw."""

    def on_device(shared: tuple, x: jax.Array) -> jax.Array:
        network, params = shared
        with jax.default_matmul_precision("highest"):
            return sampling.point_outputs(network, params, x, platform=devices.platform)[:, None]

    return devices.divided(on_device, (network, params), x)


@compiling.jit(compiling.Runs.OFTEN, static_argnums=0)
def _score_each(score: Score, outputs: jax.Array, y: jax.Array) -> PyTree:
    return jax.vmap(jax.vmap(score, (0, None)))(outputs, y)
