"""Drives the core's measuring over a data set of any size, a chunk of examples at a time."""

import collections
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike

from rpb_jax import sampling
from rpb_jax.backend import fixed_layers
from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.devices import Devices
from rpb_jax.backend.processes import identical_programs
from rpb_jax.base import compiling
from rpb_jax.base.trees import PyTree, per_structure
from rpb_jax.core import measuring
from rpb_jax.core.losses import PerExample as Score
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness.keys import key_of
from rpb_jax.sampling import PerExampleModel

_LEAST_BLOCK = 8192
# More draws in one call would share no more work, and the last call would waste more.
_MOST_DRAWS = 4
# Chunks in flight: enough to keep the devices busy while the host reads results.
_QUEUE = 3

bytes_per_example = per_structure(sampling.bytes_per_example)


class Scorer:
    """Scores examples with classifiers that depend on (key, draw, position) alone.

    So neither the chunk size nor the number of devices changes which classifiers are drawn.

    Args:
      network: The model.
      devices: They divide each chunk among them.
      chunk_bytes: The memory that one device may use for a chunk.
    """

    def __init__(
        self, network: PerExampleModel, devices: Devices, *, chunk_bytes: int | None = None
    ) -> None:
        self._network, self._devices = devices.replicate(network), devices
        self._bytes = chunk_bytes

    @property
    def block(self) -> int:
        """How many examples to hand to `scores` at once, so that every device has work."""
        chunk, _ = self._chunk(self._network, 2**40, True)
        return chunk * max(_QUEUE + 1, -(-_LEAST_BLOCK // chunk))

    def scores(
        self,
        key: jax.Array,
        posterior: Posterior,
        examples: DeviceExamples,
        positions: range,
        score: Score,
        *,
        draw: int = 0,
    ) -> PyTree:
        """Scores each position with a fresh classifier.

        Args:
          key: Decides the classifiers, with `draw` and the position.
          posterior: What they are drawn from.
          examples: The data.
          positions: The examples to score.
          score: `score(outputs, label)` for one example; an array or a PyTree of arrays.
          draw: Numbers independent draws for the same examples.

        Returns:
          What `score` returns, as NumPy arrays with a first axis over `positions`.
        """
        scores = self.scores_of_draws(
            key, posterior, examples, positions, score, range(draw, draw + 1)
        )
        return jax.tree.map(lambda array: array[0], scores)

    @identical_programs()
    def scores_of_draws(
        self,
        key: jax.Array,
        posterior: Posterior,
        examples: DeviceExamples,
        positions: range,
        score: Score,
        draws: range,
    ) -> PyTree:
        """`scores` for consecutive draws, as arrays of shape (draws, positions, ...).

        They share one pass through all that comes before the first noise, the moments of the
        first product included.
        """
        network, examples = fixed_layers.skip(self._network, examples)
        chunk, fitting = self._chunk(network, len(positions), sampling.is_factorized(posterior))
        size = 1 if len(draws) == 1 else min(fitting, _MOST_DRAWS)
        shared = self._devices.replicate((jax.random.key_data(key), network, posterior))

        def scores_from(first: int) -> PyTree:
            outputs = functools.partial(
                _fresh_outputs,
                *shared,
                np.arange(first, first + size, dtype=np.uint32),
                devices=self._devices,
            )
            return _in_chunks(outputs, score, examples, positions, chunk)

        parts = [scores_from(first) for first in draws[::size]]
        return jax.tree.map(
            lambda *arrays: np.concatenate(arrays, 1).swapaxes(0, 1)[: len(draws)], *parts
        )

    @identical_programs()
    def fixed_scores(
        self, params: PyTree, examples: DeviceExamples, positions: range, score: Score
    ) -> PyTree:
        """As `scores`, for the one network with these parameters, in full float32 precision."""
        network, examples = fixed_layers.skip(self._network, examples)
        chunk, _ = self._chunk(network, len(positions), True)
        shared = self._devices.replicate((network, params))

        def outputs(x: ArrayLike, _: np.ndarray) -> jax.Array:
            return _fixed_outputs(*shared, x, devices=self._devices)

        scores = _in_chunks(outputs, score, examples, positions, chunk)
        return jax.tree.map(lambda array: array[:, 0], scores)

    def _chunk(self, network: PerExampleModel, n: int, sample_activations: bool) -> tuple[int, int]:
        """The examples that all devices together take at a time, and the draws that fit."""
        count, platform = self._devices.mesh.size, self._devices.platform
        each = bytes_per_example(network, platform, sample_activations)
        rows, draws = sampling.at_once(-(-n // count), each, platform, self._bytes)
        return rows * count, draws


def as_they_are(outputs: jax.Array, label: jax.Array) -> jax.Array:
    """The `Score` that gives the outputs themselves."""
    return outputs


def _in_chunks(
    outputs: Callable[[ArrayLike, np.ndarray], jax.Array],
    score: Score,
    examples: DeviceExamples,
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
        x, y = examples.arguments(rows)
        pending.append(_score_each(score, outputs(x, rows.astype(np.uint32)), y))
        if len(pending) > _QUEUE:
            done.append(jax.tree.map(np.array, pending.popleft()))
    done.extend(jax.device_get(list(pending)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(positions)], *done)


@compiling.jit(compiling.Runs.OFTEN, static_argnames="devices")
def _fresh_outputs(
    key_words: jax.Array,
    network: PerExampleModel,
    posterior: Posterior,
    draws: jax.Array,
    x: jax.Array,
    positions: jax.Array,
    *,
    devices: Devices,
) -> jax.Array:
    """Shape (examples, draws, outputs)."""

    def on_device(shared: tuple, part: tuple) -> jax.Array:
        key_words, network, posterior, draws = shared
        key, (x, positions) = key_of(key_words), part
        return measuring.outputs_of_draws(
            key, network, posterior, x, positions, draws, platform=devices.platform
        )

    return devices.divided(on_device, (key_words, network, posterior, draws), (x, positions))


@compiling.jit(compiling.Runs.OFTEN, static_argnames="devices")
def _fixed_outputs(
    network: PerExampleModel, params: PyTree, x: jax.Array, *, devices: Devices
) -> jax.Array:
    """Shape (examples, 1, outputs), as for one draw."""

    def on_device(shared: tuple, x: jax.Array) -> jax.Array:
        network, params = shared
        with jax.default_matmul_precision("highest"):
            return sampling.point_outputs(network, params, x, platform=devices.platform)[:, None]

    return devices.divided(on_device, (network, params), x)


_score_each = compiling.jit(compiling.Runs.OFTEN, static_argnums=0)(measuring.scores_of)
