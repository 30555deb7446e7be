"""Which examples each step sees: a function of the key and the step's number alone."""

import functools

import jax
import numpy as np


class Batches:
    """Whole passes over `positions`, each in a new order, in rows of `width` slots.

    A pass shows every example once. Its last batch is filled with padding of weight 0.
    """

    def __init__(self, key: jax.Array, positions: range, batch_size: int, width: int) -> None:
        self._entropy = np.asarray(jax.random.key_data(key)).tolist()
        self._positions, self._batch_size, self._width = positions, batch_size, width
        self.per_epoch = -(-len(positions) // batch_size)
        self._order = functools.lru_cache(maxsize=1)(self._shuffled)

    def at(self, steps: range, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions and weights of `steps`, in arrays of shape (length, width)."""
        # Padding points at the stage's own data, so that no later example is even read.
        positions = np.full((length, self._width), self._positions.start, np.int32)
        weights = np.zeros((length, self._width), np.float32)
        for row, step in enumerate(steps):
            epoch, index = divmod(step, self.per_epoch)
            batch = self._order(epoch)[index * self._batch_size : (index + 1) * self._batch_size]
            positions[row, : len(batch)] = batch
            weights[row, : len(batch)] = 1
        return positions, weights

    def _shuffled(self, epoch: int) -> np.ndarray:
        generator = np.random.default_rng([*self._entropy, epoch])
        return self._positions.start + generator.permutation(len(self._positions))
