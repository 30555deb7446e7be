"""What the backend needs of the layers above it."""

from typing import Protocol

import jax

from rpb_jax.backend.trees import PyTree


class Network(Protocol):
    """A PyTree that is a pure function of one example; see `rpb_jax.networks.Network`."""

    @property
    def mean(self) -> PyTree: ...

    @property
    def frozen(self) -> PyTree: ...

    @property
    def example(self) -> jax.ShapeDtypeStruct: ...

    def apply_parts(self, params: PyTree, frozen: PyTree, example: jax.Array) -> jax.Array: ...
