"""The loss that is certified: 0-1, or any other with values in [0, 1]."""

import dataclasses
import hashlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.arguments import check_fields
from rpb_jax.certificates import wording
from rpb_jax.errors import RpbError
from rpb_jax.networks import Network
from rpb_jax.networks.pinning import pin

_COST_MATRIX = "cost matrix"
_PROBE_EXAMPLES = 512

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

    def __post_init__(self) -> None:
        check_fields(self)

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
            return row(outputs, label)[jnp.argmax(outputs)]

        def expected_cost(outputs: jax.Array, label: jax.Array) -> jax.Array:
            return jnp.sum(row(outputs, label) * jax.nn.softmax(outputs))

        small = matrix.size <= 25
        described = matrix.tolist() if small else hashlib.sha256(matrix.tobytes()).hexdigest()[:16]
        return cls(f"{_COST_MATRIX} {described}", cost, expected_cost)

    @classmethod
    def clipped_error(cls, scale: float) -> "Loss":
        """min(|prediction − target| / scale, 1), for a model with one output.

        Its claim is stated in the target's units, and `tightest` is that divided by `scale`.
        """
        if not 0 < scale < math.inf:
            raise RpbError(f"scale must be positive, not {scale}")
        scale = float(scale) if "/" in str(scale) else scale  # Sentences read it from the name.

        def distance(outputs: jax.Array, target: jax.Array) -> jax.Array:
            if outputs.shape != (1,):
                raise RpbError(f"a clipped error needs one output, not {len(outputs)}")
            return jnp.abs(outputs[0] - target) / scale

        def clipped(outputs: jax.Array, target: jax.Array) -> jax.Array:
            return jnp.fmin(distance(outputs, target), 1)  # NaN costs 1.

        # Unclipped in training, or far-off predictions would have no gradient.
        return cls(f"absolute error clipped at {scale}", clipped, distance, regression=True)

    def __call__(self, outputs: jax.Array, label: jax.Array) -> jax.Array:
        """The loss of one example. NaN outputs, and a label that is no declared class, cost 1."""
        value = jnp.asarray(self.function(outputs, label), jnp.float32)
        if value.size != 1:
            raise RpbError(f"the loss must give one number for an example, not shape {value.shape}")
        is_lost = jnp.isnan(outputs).any() | (False if self.regression else label < 0)
        return jnp.where(is_lost, 1, value.reshape(()))

    def pinned(self, network: Network) -> "Loss":
        """The loss keyed by what its functions compute now, so that JAX reuses no older trace."""
        if self == ZERO_ONE:
            return self
        outputs = jax.eval_shape(network.apply_parts, network.mean, network.frozen, network.example)
        label = np.float32(0) if self.regression else np.int32(0)
        try:
            surrogate = self.surrogate and pin(self.surrogate, outputs, label)
            function = pin(self.function, outputs, label)
        except RpbError:
            raise
        except Exception as error:
            # The functions are the user's code, and may fail in any way.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise RpbError(f"the loss ({self.name}) fails on one example: {cause}") from error
        self._check_name(outputs.size)
        return dataclasses.replace(self, function=function, surrogate=surrogate)

    def _check_name(self, width: int) -> None:
        """Sentences take a loss with a stock loss's name for that one, so it must be that one."""
        clipped = wording.CLIPPED_ERROR.fullmatch(self.name)
        is_stock = getattr(self.function, "__module__", None) == __name__
        if not is_stock and (clipped or self.name == ZERO_ONE.name):
            stock = Loss.clipped_error(float(clipped[1])) if clipped else ZERO_ONE
            if not np.allclose(self.probe(width), stock.probe(width), 0, 1e-4):
                raise RpbError(f"{self.name!r} names a stock loss, and yours differs: rename it")

    def probe(self, width: int) -> np.ndarray:
        """Its values on made-up outputs of this width and many sizes. They tell losses apart."""
        words = np.random.PCG64(0).random_raw((_PROBE_EXAMPLES, width + 1))
        sizes = 2.0 ** (np.arange(_PROBE_EXAMPLES)[:, None] % 16 - 5)
        values = (((words >> 40) * 2.0**-23 - 1) * sizes).astype(np.float32)
        labels = values[:, -1] if self.regression else (words[:, -1] % width).astype(np.int32)
        return np.asarray(jax.jit(lambda *pair: jax.vmap(self)(*pair))(values[:, :-1], labels))


def _zero_one(outputs: jax.Array, label: jax.Array) -> jax.Array:
    return jnp.argmax(outputs) != label


ZERO_ONE = Loss(wording.ZERO_ONE, _zero_one)


def reads_best_class_only(name: str) -> bool:
    """Whether the loss of this name is known to depend on the largest output alone."""
    return name == ZERO_ONE.name or name.startswith(_COST_MATRIX)
