"""A model as the sampling code sees it: a pure function of one example."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree


class PerExampleModel(Protocol):
    """What is needed of a model. `rpb_jax.networks.Network` is one, and so is `OfBatches`.

    Attributes:
      mean: Parameters of the shape that a posterior draws.
      frozen: The arrays that are not drawn.
      example: The shape and type of one input.
    """

    @property
    def mean(self) -> PyTree: ...

    @property
    def frozen(self) -> PyTree: ...

    @property
    def example(self) -> jax.ShapeDtypeStruct: ...

    def apply_parts(self, params: PyTree, frozen: PyTree, example: jax.Array) -> jax.Array: ...


# `apply(params, x)` for a batch of inputs, or a `PerExampleModel`.
Apply = Callable[[PyTree, jax.Array], jax.Array] | PerExampleModel


@dataclasses.dataclass(frozen=True)
class OfBatches:
    """Calls `apply(params, x)` on batches of one, so that no example can affect another."""

    apply: Callable[[PyTree, jax.Array], jax.Array]
    mean: PyTree
    example: jax.ShapeDtypeStruct
    frozen: tuple = ()

    def apply_parts(self, params: PyTree, frozen: PyTree, example: jax.Array) -> jax.Array:
        outputs = self.apply(params, example[None])
        shape = getattr(outputs, "shape", type(outputs).__name__)
        if not isinstance(shape, tuple) or len(shape) not in (1, 2) or shape[0] != 1:
            raise RpbError(
                f"apply(params, x) must give an array with one row of outputs for each row of x, "
                f"but for one row it gave {shape}"
            )
        return outputs.reshape(-1)


def as_network(apply: Apply, params: PyTree, x: jax.Array) -> PerExampleModel:
    """The model, for parameters like `params` and rows like those of `x`."""
    if hasattr(apply, "apply_parts"):
        return apply  # type: ignore[return-value]
    return OfBatches(apply, params, jax.ShapeDtypeStruct(x.shape[1:], x.dtype))
