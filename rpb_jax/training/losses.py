"""The loss that is certified: 0-1, or any other with values between 0 and a fixed limit."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax import bounds
from rpb_jax.base import compiling
from rpb_jax.base.arguments import check_fields
from rpb_jax.base.errors import RpbError, wrap_user_errors
from rpb_jax.certificates import wording
from rpb_jax.networks import Network
from rpb_jax.networks.pinning import pin

_COST_MATRIX_PREFIX = "cost matrix"
# A cost matrix with more entries is named by a hash.
_MOST_COSTS_IN_A_NAME = 25
_PROBE_EXAMPLES = 512
# Two losses are taken for the same if their probes differ by no more than this.
_LOSS_PROBE_TOLERANCE = 1e-4

LossFunction = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss of one example, to certify in place of the 0-1 loss.

    `Loss(name, function)` wraps a JAX function of your own. `Loss.from_costs` and
    `Loss.clipped_error` make the built-in ones. Choose the loss without looking at the examples.

    A run knows a loss by its name, so give each function its own. If the loss decides otherwise
    than by the largest output, the certificate is about that rule. `predict` then gives no labels:
    ask it for `outputs`, and apply the rule.

    Attributes:
      name: Names it in the certificate.
      function: `function(outputs, label)`, one number in [0, 1], or True for a mistake. The label
        is a class index, or a regression's number or array. Any other value stops the run,
        and the claim is about the loss clipped to [0, 1] even if none occurs.
      surrogate: A differentiable stand-in with the same arguments, for training. By default a
        classifier is trained as for the 0-1 loss, and a regression on `function` itself.
      regression: Whether labels are real numbers instead of classes.
      clip_at: For a loss in units of its own, such as a cost: a larger value, or NaN, counts as
        this one. Choose it without the examples. The name gains these limits, and the claim is
        about the clipped loss, in its units. `tightest` is that divided by `clip_at`.
      label_shape: The shape of one label. It is taken from the data, by `for_labels`.
    """

    name: str
    function: LossFunction
    surrogate: LossFunction | None = None
    regression: bool = False
    clip_at: float | None = None
    label_shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        """Checks `clip_at` and writes its limits into the name, which may not state others."""
        check_fields(self)
        # Sentences read the units from the name, so it has them exactly if they are true.
        named = wording.CLIPPED_LOSS.fullmatch(self.name)
        if self.clip_at is None:
            if named:
                raise RpbError(f"the name {self.name!r} states limits: give them as clip_at")
            return
        if not 1e-30 < self.clip_at < 1e30:
            raise RpbError(f"clip_at must be positive and fit a float32, not {self.clip_at}")
        name = wording.name_clipped_loss(named["name"] if named else self.name, self.clip_at)
        object.__setattr__(self, "name", name)

    @classmethod
    def named(cls, name: str) -> "Loss | None":
        """The built-in loss that a certificate calls so, if there is one."""
        clipped = wording.CLIPPED_ERROR.fullmatch(name)
        if clipped:
            scale = clipped["scale"]
            return cls.clipped_error(int(scale) if scale.isdigit() else float(scale))
        return ZERO_ONE if name == ZERO_ONE.name else None

    @classmethod
    def from_costs(cls, costs: ArrayLike) -> "Loss":
        """The loss that charges `costs[true][predicted]`, where the largest output is predicted.

        Args:
          costs: A square matrix with entries in [0, 1]. Its classes are sorted, or in the order
            in which they were declared. Training minimizes the expected cost under the softmax.
        """
        matrix = np.array(costs, np.float64)  # A copy: the name must stay true.
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise RpbError(f"a cost matrix is square, but this one has shape {matrix.shape}")
        if not np.all((matrix >= 0) & (matrix <= 1)):
            raise RpbError("every cost must lie in [0, 1]: divide the matrix by its largest entry")

        def get_costs_of_label(outputs: jax.Array, label: jax.Array) -> jax.Array:
            if len(outputs) != len(matrix):
                raise RpbError(f"the cost matrix has {len(matrix)} classes, not {len(outputs)}")
            return jnp.asarray(matrix, jnp.float32)[label]

        def cost(outputs: jax.Array, label: jax.Array) -> jax.Array:
            return get_costs_of_label(outputs, label)[jnp.argmax(outputs)]

        def expected_cost(outputs: jax.Array, label: jax.Array) -> jax.Array:
            return jnp.sum(get_costs_of_label(outputs, label) * jax.nn.softmax(outputs))

        if matrix.size <= _MOST_COSTS_IN_A_NAME:
            description = str(matrix.tolist())
        else:
            description = hashlib.sha256(matrix.tobytes()).hexdigest()[:16]
        return cls(f"{_COST_MATRIX_PREFIX} {description}", cost, expected_cost)

    @classmethod
    def clipped_error(cls, scale: float) -> "Loss":
        """min(|prediction − target| / scale, 1), for a model with one output.

        Its claim is stated in the target's units, and `tightest` is that divided by `scale`.
        """
        if not 0 < scale < math.inf:
            raise RpbError(f"scale must be positive, not {scale}")
        if "/" in str(scale):
            # Sentences read the scale from the loss's name, and cannot read a fraction.
            scale = float(scale)

        def distance(outputs: jax.Array, target: jax.Array) -> jax.Array:
            """|prediction − target| / scale, not clipped. It refuses vectors."""
            if jnp.size(target) != 1:
                raise RpbError("a clipped error is for one number: give vectors a Loss of your own")
            if outputs.shape != (1,):
                raise RpbError(f"a clipped error needs one output, not {len(outputs)}")
            return jnp.abs(outputs[0] - target) / scale

        def clip_distance(outputs: jax.Array, target: jax.Array) -> jax.Array:
            return jnp.fmin(distance(outputs, target), 1)  # NaN costs 1.

        # Unclipped in training, or far-off predictions would have no gradient.
        return cls(f"absolute error clipped at {scale}", clip_distance, distance, regression=True)

    def __call__(self, outputs: jax.Array, label: jax.Array) -> jax.Array:
        """One example's loss, in [0, 1]. NaN outputs, and a label that is no class, cost 1."""
        value = jnp.asarray(self.function(outputs, label), jnp.float32)
        if self.clip_at is not None:
            value = bounds.clipped_loss(value, self.clip_at)
        if value.size != 1:
            raise RpbError(f"the loss must give one number for an example, not shape {value.shape}")
        has_nan = jnp.isnan(outputs).any()
        is_no_class = False if self.regression else label < 0
        return jnp.where(has_nan | is_no_class, 1, value.reshape(()))

    def on_rows(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The loss of each row of NumPy arrays, computed on the host in the outputs' precision."""
        return self.compile_for_rows()(outputs, labels)

    def compile_for_rows(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """A function like `on_rows`, which compiles only once for many blocks of one shape."""
        # A new function each time, or JAX would answer from an earlier trace.
        compiled = compiling.jit(compiling.Runs.ONCE)(lambda *pair: jax.vmap(self)(*pair))

        def on_rows(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
            is_double = outputs.dtype == np.float64 or jax.enable_x64.value
            with jax.enable_x64(is_double), jax.default_device(compiling.get_host_device()):
                return np.asarray(compiled(outputs, labels))

        return on_rows

    def in_range(self, losses: np.ndarray) -> np.ndarray:
        """Returns these values of the loss, or refuses them if one is NaN or outside [0, 1]."""
        is_inside = (losses >= 0) & (losses <= 1)
        if is_inside.all():
            return losses
        value = losses[~is_inside][0] * (self.clip_at or 1)
        if self.clip_at is None:
            rule = "losses in [0, 1] can be certified: clip or rescale it, or give it a clip_at"
        else:
            rule = "losses from 0 up can be certified: add a constant"
        raise RpbError(f"the loss ({self.name}) gave {value}, but only {rule}")

    def for_labels(self, shape: tuple[int, ...]) -> "Loss":
        """The loss for labels of this shape. Arrays are no classes, so they make a regression."""
        if shape == self.label_shape or reads_best_class_only(self.name):
            return self
        is_regression = self.regression or shape != ()
        return dataclasses.replace(self, label_shape=shape, regression=is_regression)

    def stand_in(self) -> LossFunction | None:
        """The function that training minimizes, or None to train as for the 0-1 loss.

        It is divided by any `clip_at`, but not clipped, so that far-off outputs have a gradient.
        """
        if self.surrogate is not None:
            own = self.surrogate
        elif self.regression:
            own = self.function
        else:
            return None
        limit = self.clip_at
        if limit is None:
            return own
        return lambda outputs, label: own(outputs, label) / limit

    def is_real_valued(self, network: Network) -> bool:
        """Whether it can give other values than 0 and 1. Only a boolean is known not to."""
        if self == ZERO_ONE:
            return False
        value = jax.eval_shape(lambda *pair: self.function(*pair), *self.arguments(network))
        return self.clip_at is not None or value.dtype != bool

    def arguments(self, network: Network) -> tuple[jax.ShapeDtypeStruct, np.ndarray]:
        """The shapes and types of one example's outputs and label."""
        outputs = jax.eval_shape(network.apply_parts, network.mean, network.frozen, network.example)
        return outputs, np.zeros(self.label_shape, np.float32 if self.regression else np.int32)

    def pinned(self, network: Network) -> "Loss":
        """The same loss, with functions that are compared by what they compute now.

        Otherwise JAX would reuse an older trace after a variable that they read has changed.
        """
        if self == ZERO_ONE:
            return self
        outputs, label = self.arguments(network)
        with wrap_user_errors(f"the loss ({self.name}) fails on one example"):
            surrogate = None if self.surrogate is None else pin(self.surrogate, outputs, label)
            function = pin(self.function, outputs, label)
        self.check_name(outputs.size)
        return dataclasses.replace(self, function=function, surrogate=surrogate)

    def check_name(self, width: int) -> None:
        """Refuses a user's loss that has a built-in one's name, but other values.

        A certificate's sentences go by the name. `width` is the number of the model's outputs.
        """
        is_built_in = getattr(self.function, "__module__", None) == __name__
        namesake = None if is_built_in else Loss.named(self.name)
        if namesake is None:
            return
        if not np.allclose(
            self.probe(width), namesake.probe(width), rtol=0, atol=_LOSS_PROBE_TOLERANCE
        ):
            raise RpbError(f"{self.name!r} names a built-in loss, and yours differs: rename it")

    def probe(self, width: int) -> np.ndarray:
        """Its values on made-up outputs of this width and many sizes. They tell losses apart."""
        outputs, labels = _make_probe_examples(width, math.prod(self.label_shape), self.regression)
        return self.on_rows(outputs, labels.reshape(-1, *self.label_shape))


def compute_loss_probes(loss: Loss, network: Network) -> dict[str, np.ndarray]:
    """What is stored of a loss: its values on made-up outputs, and the shape of its labels.

    These values are the loss's probes. A function cannot be stored, so `check_probes` recognises it
    by them. The 0-1 loss needs none.
    """
    if loss.name == ZERO_ONE.name:
        return {}
    outputs, _ = loss.arguments(network)
    probes = {"losses": loss.probe(outputs.shape[-1])}
    if loss.label_shape:
        probes["label"] = np.zeros(loss.label_shape)
    return probes


def check_probes(loss: Loss, network: Network, stored: Mapping[str, np.ndarray]) -> None:
    """Refuses a loss that has the certified one's name, but computes something else.

    `stored` is from `compute_loss_probes`: the certified loss's values on made-up outputs.
    """
    if "losses" not in stored:
        return
    label_shape = np.shape(stored["label"]) if "label" in stored else ()
    now = compute_loss_probes(loss.for_labels(label_shape), network)["losses"]
    if not np.allclose(now, stored["losses"], rtol=0, atol=_LOSS_PROBE_TOLERANCE, equal_nan=True):
        raise RpbError(
            f"the loss {loss.name!r} is not the one that was certified: its function gives "
            "other values now"
        )


def has_own_decision(probed: np.ndarray, classes: int) -> bool:
    """Whether a loss judges another answer than the class with the largest output.

    An example is a loss that answers "yes" once that class has a probability of 0.1. `probed` holds
    the loss's values on made-up outputs, from `Loss.probe`. Such a loss has few different values,
    and several for one label and one largest output. One that changes smoothly, as the Brier score
    does, makes no decision.
    """
    outputs, labels = _make_probe_examples(classes, size=1, regression=False)
    cases = np.column_stack([labels, outputs.argmax(axis=1)])
    with_values = np.column_stack([cases, np.nan_to_num(probed).round(5)])
    varies = len(np.unique(with_values, axis=0)) > len(np.unique(cases, axis=0))
    has_few_values = len(np.unique(with_values[:, -1])) < _PROBE_EXAMPLES / 4
    return varies and has_few_values


def _make_probe_examples(width: int, size: int, regression: bool) -> tuple[np.ndarray, np.ndarray]:
    """Made-up outputs of this width, with classes, or for a regression labels of `size` numbers.

    Runs store their loss's values on them, so they must never change.
    """
    words = np.random.PCG64(0).random_raw((_PROBE_EXAMPLES, width + size))
    uniform = (words >> 40) * 2.0**-23 - 1  # In [-1, 1), from the top 24 bits.
    scales = 2.0 ** (np.arange(_PROBE_EXAMPLES)[:, None] % 16 - 5)  # From 1/32 to 1024.
    values = (uniform * scales).astype(np.float32)
    labels = values[:, width:] if regression else (words[:, -1] % width).astype(np.int32)
    return values[:, :width], labels


def _zero_one(outputs: jax.Array, label: jax.Array) -> jax.Array:
    return jnp.argmax(outputs) != label


ZERO_ONE = Loss(wording.ZERO_ONE_NAME, _zero_one)


def reads_best_class_only(name: str) -> bool:
    """Whether the loss of this name is known to depend on the largest output alone."""
    return name == ZERO_ONE.name or name.startswith(_COST_MATRIX_PREFIX)
