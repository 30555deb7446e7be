"""What keeps a single network from overfitting. Distributions have the KL instead."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rpb_jax.base.trees import PyTree

# Rounds off the norm's corner at zero, where it has no gradient.
_SMALLEST_SQUARED_NORM = 1e-6


class Regularizers(NamedTuple):
    """The strengths that `Recipe` describes. They are arrays, so one compiled step serves all."""

    sparsity: float = 0.0
    ridge: float = 0.0
    dropout: float = 0.0
    label_smoothing: float = 0.0

    def penalty(self, params: PyTree, input_shape: tuple[int, ...]) -> jax.Array:
        """What is added to the mean loss. Biases go free."""
        total = jnp.zeros((), jnp.float32)
        for leaf in jax.tree.leaves(params):
            if leaf.ndim < 2:
                continue
            squares = jnp.sum(jnp.square(leaf.astype(jnp.float32)), axis=-1)
            total += self.ridge / 2 * jnp.sum(squares)
            if leaf.shape[:-1] == (math.prod(input_shape),):
                total += self.sparsity * jnp.sum(jnp.sqrt(squares + _SMALLEST_SQUARED_NORM))
        return total

    def thinned(self, key: jax.Array, params: PyTree, n_outputs: int) -> PyTree:
        """The weights with some of the last hidden layer's units cut off from the outputs.

        It drops rows of the last matrix, for a whole batch at once, so the model needs no dropout
        layer of its own. A linear model is left as it is.
        """
        leaves, structure = jax.tree.flatten(params)
        matrices = [i for i, leaf in enumerate(leaves) if leaf.ndim == 2]
        heads = [i for i in matrices if leaves[i].shape[1] == n_outputs]
        if len(matrices) < 2 or not heads:
            return params
        head = leaves[heads[-1]]
        kept = jax.random.uniform(key, (len(head), 1), jnp.float32) >= self.dropout
        leaves[heads[-1]] = head * (kept / (1 - self.dropout)).astype(head.dtype)
        return jax.tree.unflatten(structure, leaves)
