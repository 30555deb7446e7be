"""What the backend needs of the layers above it."""

from typing import Protocol

import jax
import numpy as np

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


class Distribution(Protocol):
    """A PyTree that draws a network's random parameters; see `rpb_jax.posteriors`.

    One whose weights are independent and normal may also have `factorized()`, which returns their
    means and standard deviations and lets the backend sample activations in their place.
    """

    def sample(self, key: jax.Array) -> PyTree: ...


class Source(Protocol):
    """Encoded examples that can be read by position."""

    def __len__(self) -> int: ...

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...
