"""Which examples each step of training sees."""

import functools
import math

import jax
import numpy as np

# Positions of examples in the shuffled sample.
Positions = range | np.ndarray


class BatchOrder:
    """The batches of whole passes over some examples, each pass in a new random order.

    A batch depends on the key and the step's number alone, so a resumed stage sees the same ones.

    Args:
      key: Decides the orders.
      positions: The examples to train on.
      batch_size: The examples of a step. The last batch of a pass may have fewer.
      width: The slots of a batch, at least `batch_size`. Those left over are padding of weight 0.
    """

    def __init__(self, key: jax.Array, positions: Positions, batch_size: int, width: int) -> None:
        self.steps_per_epoch = math.ceil(len(positions) / batch_size)
        self._entropy = np.asarray(jax.random.key_data(key)).tolist()
        self._positions = np.asarray(positions)
        self._batch_size = batch_size
        self._width = width
        # Steps are asked for in order, so only the latest pass is worth keeping.
        self._shuffle_once = functools.lru_cache(maxsize=1)(self._shuffle)

    def list_batches(self, steps: range, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions and the weights of the examples that these steps see.

        Both have shape (length, width), with a row for each step. Further rows are padding.
        """
        # Padding points at the stage's own data, so that no later example is even read.
        positions = np.full((length, self._width), self._positions[0], np.int32)
        weights = np.zeros((length, self._width), np.float32)
        for row, step in enumerate(steps):
            epoch, index = divmod(step, self.steps_per_epoch)
            start = index * self._batch_size
            batch = self._shuffle_once(epoch)[start : start + self._batch_size]
            positions[row, : len(batch)] = batch
            weights[row, : len(batch)] = 1
        return positions, weights

    def _shuffle(self, epoch: int) -> np.ndarray:
        """The positions in the order of this pass."""
        return np.random.default_rng([*self._entropy, epoch]).permutation(self._positions)
