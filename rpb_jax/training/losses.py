"""The loss that is certified: 0-1, or any other with values in [0, 1]."""

import dataclasses
import hashlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.errors import RpbError

_COST_MATRIX = "cost matrix"

PerExample = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss of one example.

    Attributes:
      name: Names it in the certificate.
      function: `function(outputs, label)`, one number in [0, 1]. The label is a class index, or
        the target of a regression. A value outside the range stops the run.
      surrogate: A differentiable stand-in with the same arguments, for training. By default a
        classifier is trained as for the 0-1 loss, and a regression on `function` itself.
      regression: Whether labels are real numbers instead of classes.
    """

    name: str
    function: PerExample
    surrogate: PerExample | None = None
    regression: bool = False

    @classmethod
    def from_costs(cls, costs: ArrayLike) -> "Loss":
        """`costs[true][predicted]`, each in [0, 1], with classes sorted or as declared."""
        matrix = np.array(costs, np.float64)  # A copy: the name must stay true.
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise RpbError(f"a cost matrix is square, but this one has shape {matrix.shape}")
        if not np.all((matrix >= 0) & (matrix <= 1)):
            raise RpbError("every cost must lie in [0, 1]: divide the matrix by its largest entry")

        def row(outputs: jax.Array, label: jax.Array) -> jax.Array:
            if len(outputs) != len(matrix):
                raise RpbError(f"the cost matrix has {len(matrix)} classes, not {len(outputs)}")
            return jnp.asarray(matrix, jnp.float32)[label]

        def cost(outputs: jax.Array, label: jax.Array) -> jax.Array:
            return jnp.where(jnp.isnan(outputs).any(), 1, row(outputs, label)[jnp.argmax(outputs)])

        def expected_cost(outputs: jax.Array, label: jax.Array) -> jax.Array:
            return jnp.sum(row(outputs, label) * jax.nn.softmax(outputs))

        small = matrix.size <= 25
        described = matrix.tolist() if small else hashlib.sha256(matrix.tobytes()).hexdigest()[:16]
        return cls(f"{_COST_MATRIX} {described}", cost, expected_cost)

    @classmethod
    def clipped_error(cls, scale: float) -> "Loss":
        """min(|prediction − target| / scale, 1), for a model with one output."""
        if not 0 < scale < math.inf:
            raise RpbError(f"scale must be positive, not {scale}")

        def distance(outputs: jax.Array, target: jax.Array) -> jax.Array:
            if outputs.shape != (1,):
                raise RpbError(f"a clipped error needs one output, not {len(outputs)}")
            return jnp.abs(outputs[0] - target) / scale

        def clipped(outputs: jax.Array, target: jax.Array) -> jax.Array:
            return jnp.fmin(distance(outputs, target), 1)  # NaN costs 1.

        # Unclipped in training, or far-off predictions would have no gradient.
        return cls(f"absolute error clipped at {scale}", clipped, distance, regression=True)

    def __call__(self, outputs: jax.Array, label: jax.Array) -> jax.Array:
        """The loss of one example. A label that is no declared class costs 1."""
        value = jnp.asarray(self.function(outputs, label), jnp.float32)
        if value.size != 1:
            raise RpbError(f"the loss must give one number for an example, not shape {value.shape}")
        return value.reshape(()) if self.regression else jnp.where(label < 0, 1, value.reshape(()))


def _zero_one(outputs: jax.Array, label: jax.Array) -> jax.Array:
    return (jnp.argmax(outputs) != label) | jnp.isnan(outputs).any()


ZERO_ONE = Loss("zero_one", _zero_one)


def reads_best_class_only(name: str) -> bool:
    """Whether the loss of this name is known to depend on the largest output alone."""
    return name == ZERO_ONE.name or name.startswith(_COST_MATRIX)
