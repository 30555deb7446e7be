"""What a family of distributions over a model's parameters must offer."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, Self, runtime_checkable

import jax
import numpy as np

from rpb_jax.base.trees import PyTree

# The free variables that an optimizer moves: any PyTree.
Variables = PyTree


@runtime_checkable
class Posterior(Protocol):
    """A distribution over the random parameters of a model. It must be a JAX PyTree of arrays.

    A certificate is only as true as `kl` and `sample_with_log_ratio`. A family may also offer
    `factorized()`, which returns the means and standard deviations of independent normal weights:
    dense layers are then sampled exactly without drawing their weights, which is far faster. For
    `core.recursion` under `jit` it needs `pure_kl(prior)`: a `kl` that JAX can trace.
    """

    @property
    def mean(self) -> PyTree:
        """The centre of the distribution, shaped like the model's parameters."""

    def sample(self, key: jax.Array) -> PyTree:
        """One draw of the parameters. It is called under `jit` and `vmap`."""

    def kl(self, prior: Self) -> float:
        """KL(self‖prior) in float64, never below the true value."""

    def sample_with_log_ratio(self, key: jax.Array, prior: Self) -> tuple[PyTree, float]:
        """One draw h, and ln(d self / d prior) at h in float64, never below the true value.

        It is called outside `jit`, and must give the same result for the same key on any machine,
        whether or not `from_arrays` was told the model's shape.
        """

    def to_arrays(self) -> Mapping[str, np.ndarray]:
        """All that defines the distribution, as named arrays for an `.npz` file."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], like: PyTree | None = None) -> Self:
        """Undoes `to_arrays`. `like` is the model's parameters; without it they stay by path."""


class Parameterization(NamedTuple):
    """How gradient descent moves a posterior away from its prior.

    Attributes:
      start: `start(prior)` gives the variables that stand for the prior itself.
      posterior: `posterior(variables, prior)` gives the distribution that they stand for.
      kl: `kl(variables, posterior, prior)`, differentiable. No certificate reads it.
    """

    start: Callable[..., Variables]
    posterior: Callable[..., Posterior]
    kl: Callable[..., jax.Array]


@runtime_checkable
class TrainablePosterior(Posterior, Protocol):
    """A `Posterior` that the built-in learner can train."""

    @classmethod
    def start(cls, key: jax.Array, mean: PyTree, std: PyTree) -> Self:
        """A first prior around `mean`, spread about as widely as `std` says for each weight."""

    def moved_to(self, mean: PyTree) -> Self:
        """The same distribution around another centre, for a warm start."""

    def parameterization(self, name: str) -> Parameterization:
        """The variables to train, for the `parameterization` that a recipe names."""
