"""Losses of one example: the 0-1 loss, and what is required of a user's."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.arrays import as_float, is_complex
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree

# A function of one example's outputs and its label.
PerExample = Callable[[jax.Array, PyTree], PyTree]


def zero_one(outputs: jax.Array, label: jax.Array) -> jax.Array:
    """The 0-1 loss of one example: whether its largest output is not the label's.

    NaN outputs count as an error. It has no gradient.
    """
    if outputs.ndim != 1:
        raise RpbError(
            f"the 0-1 loss needs one output for each class, not outputs of shape {outputs.shape} "
            "a row: give a loss of your own"
        )
    if len(outputs) < 2:
        raise RpbError("the 0-1 loss needs an output for each class, but the model has only one")
    if not has_class_labels(outputs, label):
        shape = jax.tree.map(jnp.shape, label)
        raise RpbError(f"the 0-1 loss needs one class a row, not labels of shape {shape}")
    label = widen_label(label)
    return (jnp.argmax(outputs).astype(label.dtype) != label) | jnp.isnan(outputs).any()


def has_class_labels(outputs: jax.Array, label: PyTree) -> bool:
    """Whether one example's outputs can be scores of classes, with a label for each position."""
    is_array = jax.tree_util.all_leaves([label])
    return is_array and outputs.shape[-1] > 1 and jnp.shape(label) == outputs.shape[:-1]


def widen_label(label: jax.Array) -> jax.Array:
    """The label in a type that holds the number of any class. In 8 bits those would wrap around."""
    label = jnp.asarray(label)
    if label.dtype.itemsize >= 4:
        return label
    return label.astype(np.float32 if jnp.issubdtype(label.dtype, jnp.floating) else np.int32)


def evaluate_loss(name: str, loss: PerExample, outputs: jax.Array, label: PyTree) -> jax.Array:
    """Calls a user's loss on one example, and checks that it gives one truth value or real number.

    The result has no axes. Errors call the function `name`.
    """
    if not callable(loss):
        raise RpbError(f"{name} must be a function of (outputs, label), not {loss!r:.80}")
    value = jnp.asarray(loss(outputs, label))
    if value.size != 1:
        raise RpbError(
            f"{name} must give one number for an example, but for outputs of shape {outputs.shape} "
            f"and a label of shape {jax.tree.map(jnp.shape, label)} it gave {value.shape}"
        )
    if is_complex(value):
        raise RpbError(f"{name} must be real, not complex")
    return (value if value.dtype == bool else as_float(value)).reshape(())
