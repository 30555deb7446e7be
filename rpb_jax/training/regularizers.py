"""What keeps a single network from overfitting. Distributions have the KL instead."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.trees import PyTree
from rpb_jax.randomness import noise

# Rounds off the norm's corner at zero, where it has no gradient.
_SMALLEST_SQUARED_NORM = 1e-6


class Regularizers(NamedTuple):
    """The strengths of a single network's regularizers, each 0 if it is off.

    They reach the step as arrays, so one compiled step serves all values.

    Attributes:
      sparsity: The factor on the sum of the lengths of each input's weights (the group lasso).
      ridge: The factor on half the sum of the squared weights.
      dropout: The part of the last hidden layer that each step leaves out.
      label_smoothing: The part of each label that is spread over all classes.
    """

    sparsity: float = 0.0
    ridge: float = 0.0
    dropout: float = 0.0
    label_smoothing: float = 0.0

    def compute_penalty(self, params: PyTree, input_shape: tuple[int, ...]) -> jax.Array:
        """The ridge and group lasso penalties, which are added to the mean loss.

        Biases go free. A matrix with a row for each input is taken to be the first layer.
        """
        n_inputs = math.prod(input_shape)
        total = jnp.zeros((), jnp.float32)
        for leaf in jax.tree.leaves(params):
            if leaf.ndim < 2:
                continue
            squared_norms = jnp.sum(jnp.square(leaf.astype(jnp.float32)), axis=-1)
            total += self.ridge / 2 * jnp.sum(squared_norms)
            is_first_layer = leaf.shape[:-1] == (n_inputs,)
            if is_first_layer:
                norms = jnp.sqrt(squared_norms + _SMALLEST_SQUARED_NORM)
                total += self.sparsity * jnp.sum(norms)
        return total

    def apply_dropout(self, key: jax.Array, params: PyTree, n_outputs: int) -> PyTree:
        """The weights with a random part of the last hidden layer cut off from the outputs.

        It drops rows of the last matrix with `n_outputs` columns, for a whole batch at once, so the
        model needs no dropout layer of its own. The other rows are scaled up to keep the mean. A
        linear model is left as it is.
        """
        leaves, structure = jax.tree.flatten(params)
        matrix_indices = [i for i, leaf in enumerate(leaves) if leaf.ndim == 2]
        head_indices = [i for i in matrix_indices if leaves[i].shape[1] == n_outputs]
        if len(matrix_indices) < 2 or not head_indices:
            return params
        head_index = head_indices[-1]
        head = leaves[head_index]
        # `jax.random` would be a third of all that is compiled for a small network's step.
        rows = np.arange(len(head), dtype=np.uint32)
        random_words = noise.draw_training_words(key, np.uint32(0), rows)
        is_kept = random_words[:, None].astype(jnp.float32) >= self.dropout * 2.0**32
        leaves[head_index] = head * (is_kept / (1 - self.dropout)).astype(head.dtype)
        return jax.tree.unflatten(structure, leaves)
