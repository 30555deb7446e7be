"""Drives the core's measuring over a data set of any size, a chunk of examples at a time."""

import collections
import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike

from rpb_jax import sampling
from rpb_jax.backend import fixed_layers
from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.devices import Devices
from rpb_jax.backend.processes import keep_programs_identical
from rpb_jax.base import compiling
from rpb_jax.base.trees import PyTree, cache_per_structure
from rpb_jax.core import measuring
from rpb_jax.core.losses import PerExample as Score
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness.keys import wrap_key_words
from rpb_jax.sampling import PerExampleModel

# The fewest examples in a `Scorer.block`.
_LEAST_BLOCK = 8192
# More examples than any chunk holds.
_VERY_MANY = 2**40
# More draws in one call would share no more work, and the last call would waste more.
_MOST_DRAWS = 4
# Chunks in flight: enough to keep the devices busy while the host reads results.
_QUEUE = 3

# The estimate traces the network, so it is remembered.
look_up_bytes_per_example = cache_per_structure(sampling.estimate_bytes_per_example)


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
        self._network = devices.replicate(network)
        self._devices = devices
        self._bytes = chunk_bytes

    @property
    def block(self) -> int:
        """How many examples to score in one call, so that every device has work."""
        chunk = self._choose_portion(self._network, _VERY_MANY, sample_activations=True).rows
        chunks = max(_QUEUE + 1, math.ceil(_LEAST_BLOCK / chunk))
        return chunk * chunks

    def score_once(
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

        A position is an example's index in `examples`.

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
        scores = self.score_draws(key, posterior, examples, positions, score, range(draw, draw + 1))
        return jax.tree.map(lambda array: array[0], scores)

    @keep_programs_identical()
    def score_draws(
        self,
        key: jax.Array,
        posterior: Posterior,
        examples: DeviceExamples,
        positions: range,
        score: Score,
        draws: range,
    ) -> PyTree:
        """Scores each position once for each of these draws, as (draws, positions, ...).

        They share one pass through all that comes before the first noise, the moments of the
        first product included.
        """
        network, examples = fixed_layers.skip_fixed_layers(self._network, examples)
        portion = self._choose_portion(network, len(positions), sampling.is_factorized(posterior))
        draws_at_once = 1 if len(draws) == 1 else min(portion.draws, _MOST_DRAWS)
        shared = self._devices.replicate((jax.random.key_data(key), network, posterior))

        def score_draws_from(first: int) -> PyTree:
            numbers = np.arange(first, first + draws_at_once, dtype=np.uint32)
            outputs = functools.partial(_fresh_outputs, *shared, numbers, devices=self._devices)
            return _score_in_chunks(outputs, score, examples, positions, portion.rows)

        def join_draws(*arrays: np.ndarray) -> np.ndarray:
            by_draw = np.concatenate(arrays, axis=1).swapaxes(0, 1)
            return by_draw[: len(draws)]  # The last call may have scored more than were asked for.

        parts = [score_draws_from(first) for first in draws[::draws_at_once]]
        return jax.tree.map(join_draws, *parts)

    @keep_programs_identical()
    def score_fixed_network(
        self, params: PyTree, examples: DeviceExamples, positions: range, score: Score
    ) -> PyTree:
        """Scores each position with the one network that has these parameters, in full float32."""
        network, examples = fixed_layers.skip_fixed_layers(self._network, examples)
        chunk = self._choose_portion(network, len(positions), sample_activations=True).rows
        shared = self._devices.replicate((network, params))

        def compute_outputs(x: ArrayLike, _: np.ndarray) -> jax.Array:
            return _fixed_outputs(*shared, x, devices=self._devices)

        scores = _score_in_chunks(compute_outputs, score, examples, positions, chunk)
        return jax.tree.map(lambda array: array[:, 0], scores)

    def _choose_portion(
        self, network: PerExampleModel, n: int, sample_activations: bool
    ) -> sampling.Portion:
        """How many of n examples all devices together take at a time, and the draws that fit."""
        n_devices = self._devices.mesh.size
        platform = self._devices.platform
        each = look_up_bytes_per_example(network, platform, sample_activations)
        portion = sampling.choose_portion(math.ceil(n / n_devices), each, platform, self._bytes)
        return portion._replace(rows=portion.rows * n_devices)


def keep_outputs(outputs: jax.Array, label: jax.Array) -> jax.Array:
    """The `Score` that gives the model's outputs as they are, and ignores the label."""
    return outputs


def _score_in_chunks(
    compute_outputs: Callable[[ArrayLike, np.ndarray], jax.Array],
    score: Score,
    examples: DeviceExamples,
    positions: range,
    chunk: int,
) -> PyTree:
    """Scores the positions `chunk` at a time, as NumPy arrays of shape (positions, draws, ...).

    `compute_outputs(x, positions)` gives a chunk's outputs, of shape (rows, draws, ...). A few
    chunks are started before the first is read, so that the devices do not wait for the host.
    """
    pending: collections.deque[PyTree] = collections.deque()
    done = []
    last = max(positions.stop - 1, 0)
    # With no position, one chunk is still scored, for the shapes.
    starts = range(positions.start, positions.stop, chunk) if positions else [last]
    for start in starts:
        # The last chunk repeats its last example, so that one compiled program serves all.
        rows = np.minimum(np.arange(start, start + chunk, dtype=np.int32), last)
        x, y = examples.fetch_for_jit(rows)
        outputs = compute_outputs(x, rows.astype(np.uint32))
        pending.append(_score_each(score, outputs, y))
        if len(pending) > _QUEUE:
            done.append(jax.tree.map(np.array, pending.popleft()))
    done.extend(jax.device_get(list(pending)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(positions)], *done)


# Compiled programs are named after these functions, and recordings of a run know them so.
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
    """A fresh classifier's outputs for each example and draw, as (examples, draws, outputs)."""

    def run_on_device(shared: tuple, part: tuple) -> jax.Array:
        key_words, network, posterior, draws = shared
        x, positions = part
        key = wrap_key_words(key_words)
        return measuring.draw_outputs_by_position(
            key, network, posterior, x, positions, draws, platform=devices.platform
        )

    return devices.map_examples(
        run_on_device, (key_words, network, posterior, draws), (x, positions)
    )


@compiling.jit(compiling.Runs.OFTEN, static_argnames="devices")
def _fixed_outputs(
    network: PerExampleModel, params: PyTree, x: jax.Array, *, devices: Devices
) -> jax.Array:
    """One network's outputs, as if for one draw: of shape (examples, 1, outputs)."""

    def run_on_device(shared: tuple, x: jax.Array) -> jax.Array:
        network, params = shared
        with jax.default_matmul_precision("highest"):
            return sampling.compute_point_outputs(network, params, x, platform=devices.platform)[
                :, None
            ]

    return devices.map_examples(run_on_device, (network, params), x)


_score_each = compiling.jit(compiling.Runs.OFTEN, static_argnums=0)(measuring.scores_of)
