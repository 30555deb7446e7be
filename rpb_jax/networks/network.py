"""A model as a pure function of one example, with each array either random or frozen."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.errors import RpbError
from rpb_jax.networks import probing
from rpb_jax.networks.adapters import Adapted
from rpb_jax.networks.packing import Packing
from rpb_jax.networks.pinning import Pinned, pin
from rpb_jax.trees import PyTree, by_path, path_name

# A part of the largest output: above rounding on other hardware, below a change of code.
_PROBE_TOLERANCE = 1e-3


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["mean", "frozen"],
    meta_fields=["adapted", "example", "name", "brings_weights", "is_stock", "packing"],
)
@dataclasses.dataclass(frozen=True)
class Network:
    """A model as a pure function of one example. Every leaf is either random or frozen.

    Attributes:
      mean: The starting values of the random parameters, with None for frozen ones.
      frozen: All other arrays: under "params" the frozen parameters, under "state" batch
        statistics and the like, and under "offsets" those of `with_offsets`.
      adapted: The model's functions.
      example: The shape and type of one encoded input.
      name: The model's name, for the record.
      brings_weights: Whether the starting values came with the model.
      is_stock: Whether the model's code is this package's, which reads nothing that can change.
      packing: How an encoded input holds several, if the model takes several.
    """

    mean: PyTree
    frozen: PyTree
    adapted: Adapted
    example: jax.ShapeDtypeStruct
    name: str
    brings_weights: bool
    is_stock: bool = False
    packing: Packing | None = None

    def apply(self, params: PyTree, x: jax.Array) -> jax.Array:
        """The outputs (n, outputs) with these values of the random parameters, on encoded `x`."""
        return jax.vmap(lambda example: self.apply_parts(params, self.frozen, example))(x)

    def apply_parts(self, params: PyTree, frozen: PyTree, example: jax.Array) -> jax.Array:
        """The outputs on one example. The model never sees two, so none can affect another."""
        outputs = self.adapted.apply(
            _merged(params, frozen["params"]), frozen["state"], example[None]
        )
        if not isinstance(outputs, jax.Array) or outputs.shape[:1] not in ((), (1,)):
            raise RpbError(
                "the model must return one array with a row for each input, but for a batch of "
                f"one it returns {jax.tree.map(jnp.shape, outputs)}"
            )
        outputs = outputs.reshape(-1).astype(jnp.float32)
        return outputs + frozen["offsets"] if "offsets" in frozen else outputs

    def all_params(self, params: PyTree) -> PyTree:
        """These values of the random parameters, with the frozen ones filled in."""
        return _merged(params, self.frozen["params"])

    def variables(self, params: PyTree) -> PyTree:
        """These values of the random parameters with all frozen arrays, as your model takes them.

        That is the variables of a linen module's `apply`, the parameters of a function, or a pure
        dict for `nnx.update`. Offsets are no part of your model: add `frozen["offsets"]`, if there
        are any, to its logits.
        """
        return self.adapted.variables(self.all_params(params), self.frozen["state"])

    def restarted(self, key: jax.Array) -> PyTree:
        """Another start for the random parameters; the same one if the model brought it."""
        return partition(self.adapted.init(key)[0], set(by_path(self.mean)).__contains__)[0]

    def with_random(self, paths: Collection[str]) -> "Network":
        """The same model with these parameters random, and all others frozen."""
        params = jax.tree.map(np.asarray, self.all_params(self.mean))
        mean, frozen = partition(params, paths.__contains__)
        return dataclasses.replace(self, mean=mean, frozen={**self.frozen, "params": frozen})

    def with_offsets(self, offsets: ArrayLike) -> "Network":
        """The same model with fixed numbers, one for each output, added to its outputs.

        They are frozen arrays like any other, and replace earlier offsets.
        """
        offsets = np.asarray(offsets, np.float32)
        outputs = jax.eval_shape(Network.apply_parts, self, self.mean, self.frozen, self.example)
        if offsets.shape != outputs.shape or not np.isfinite(offsets).all():
            raise RpbError(f"offsets must be {outputs.size} finite numbers, not {offsets}")
        return dataclasses.replace(self, frozen={**self.frozen, "offsets": offsets})

    def pinned(self) -> "Network":
        """The network keyed by what the model computes now, so that JAX reuses no older trace."""
        if self.is_stock:
            return self
        params = jax.eval_shape(_merged, self.mean, self.frozen["params"])
        batch = jax.ShapeDtypeStruct((1, *self.example.shape), self.example.dtype)
        apply = pin(self.adapted.apply, params, self.frozen["state"], batch)
        return dataclasses.replace(self, adapted=self.adapted._replace(apply=apply))

    def check_unchanged(self) -> None:
        """Refuses a model that computes something else now than when it was pinned."""
        if isinstance(self.adapted.apply, Pinned) and self.adapted.apply.has_changed():
            raise RpbError(
                f"the model {self.name} has changed since it was certified: it reads a global "
                "variable or an array that now has another value. Restore the value, or train again"
            )

    def probe(self) -> np.ndarray:
        """Outputs on synthetic inputs, which change when the model's code does.

        The shape is (2, inputs, outputs): first each input alone, then all as one batch.
        """
        return probing.outputs(self)

    def matches_probe(self, stored: np.ndarray) -> bool:
        """Whether `stored`, an earlier `probe()[0]`, differs from today's by rounding alone."""
        return probing.agrees(self, stored, _PROBE_TOLERANCE)


def partition(params: PyTree, is_random: Callable[[str], bool]) -> tuple[PyTree, PyTree]:
    """The random parameters, in float32, and the frozen ones. Each has None for the others."""
    random = jax.tree.map_with_path(
        lambda path, leaf: np.asarray(leaf, np.float32) if is_random(path_name(path)) else None,
        params,
    )
    frozen = jax.tree.map_with_path(
        lambda path, leaf: None if is_random(path_name(path)) else leaf, params
    )
    return random, frozen


def _merged(random: PyTree, frozen: PyTree) -> PyTree:
    return jax.tree.map(
        lambda one, other: one if other is None else jnp.asarray(other),
        random,
        frozen,
        is_leaf=lambda node: node is None,
    )
