"""A model as the sampling code sees it: a pure function of one example."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, cast

import jax

from rpb_jax.base.arrays import as_float, is_complex
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, merge_trees
from rpb_jax.posteriors import Gaussian, Posterior


class PerExampleModel(Protocol):
    """What is needed of a model. `rpb_jax.networks.Network` is one, for example.

    Attributes:
      mean: Parameters of the shape that a posterior draws.
      frozen: The arrays that are not drawn.
      example: One input, or its shape and type. It may be a PyTree.
    """

    @property
    def mean(self) -> PyTree: ...

    @property
    def frozen(self) -> PyTree: ...

    @property
    def example(self) -> PyTree: ...

    def apply_parts(self, params: PyTree, frozen: PyTree, example: PyTree) -> jax.Array:
        """The outputs for one example, from random parameters like `mean` and the frozen arrays."""


# `apply(params, x)` for a batch of inputs, or a `PerExampleModel`.
Apply = Callable[[PyTree, PyTree], jax.Array] | PerExampleModel


@dataclasses.dataclass(frozen=True)
class BatchFunctionModel:
    """A function `apply(params, x)` of batches, as a `PerExampleModel`.

    It is called on batches of one, so that no example can affect another.
    """

    apply: Callable[[PyTree, PyTree], jax.Array]
    mean: PyTree
    example: PyTree
    frozen: tuple = ()

    def apply_parts(self, params: PyTree, frozen: PyTree, example: PyTree) -> jax.Array:
        """The outputs for one example, as floats. It refuses all but one row of real numbers."""
        outputs = self.apply(params, jax.tree.map(lambda leaf: leaf[None], example))
        shape = getattr(outputs, "shape", type(outputs).__name__)
        if not isinstance(shape, tuple) or shape[:1] != (1,):
            raise RpbError(
                f"apply(params, x) must give an array with one row of outputs for each row of x, "
                f"but for one row it gave {shape}"
            )
        if is_complex(outputs):
            raise RpbError("apply(params, x) must give real outputs, not complex ones")
        return as_float(outputs).reshape(shape[1:] or (1,))


@dataclasses.dataclass(frozen=True)
class WithFrozenLeaves:
    """A `PerExampleModel` of whose parameters only some are drawn.

    Attributes:
      whole: The model that takes all parameters.
      mean: Those that are drawn.
      frozen_leaves: The others, which join the model's frozen arrays.
    """

    whole: PerExampleModel
    mean: PyTree
    frozen_leaves: PyTree

    @property
    def frozen(self) -> PyTree:
        return self.frozen_leaves, self.whole.frozen

    @property
    def example(self) -> PyTree:
        """One input, or its shape and type: that of the model with all its parameters."""
        return self.whole.example

    def apply_parts(self, params: PyTree, frozen: PyTree, example: PyTree) -> jax.Array:
        frozen_leaves, others = frozen
        return self.whole.apply_parts(merge_trees(params, frozen_leaves), others, example)


def make_per_example_model(
    apply: Apply, posterior: Posterior, x: PyTree
) -> tuple[PerExampleModel, Posterior]:
    """The model for single rows like those of `x`, and the distribution of what is random in it.

    A Gaussian's frozen leaves move from the distribution into the model.
    """
    network: PerExampleModel
    if hasattr(apply, "apply_parts"):
        network = cast(PerExampleModel, apply)
    elif callable(apply):
        # A real row, since inside `shard_map` its type also says over which devices it varies.
        first_row = jax.tree.map(lambda leaf: leaf[0], x)
        network = BatchFunctionModel(apply, posterior.mean, first_row)
    else:
        raise RpbError(f"apply must be a function of (params, x), not a {type(apply).__name__}")
    if isinstance(posterior, Gaussian):
        random, frozen = posterior.split_frozen()
        if jax.tree.leaves(frozen):
            return WithFrozenLeaves(network, random.mean, frozen), random
    return network, posterior
