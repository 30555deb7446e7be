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

    The paper's π_0 … π_T are all of one such class, since each posterior is the next stage's prior.
    To store runs with a class of your own, give it a name with `register`.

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
        """KL(self‖prior) in float64, never below the true value: the KL in Theorem 5."""

    def sample_with_log_ratio(self, key: jax.Array, prior: Self) -> tuple[PyTree, float]:
        """One draw h, and ln(d self / d prior) at h in float64, never below the true value.

        It is called outside `jit`, and must give the same result for the same key on any machine,
        whether or not `from_arrays` was told the model's shape.
        """

    def to_arrays(self) -> Mapping[str, np.ndarray]:
        """All that defines the distribution, as named arrays for an `.npz` file."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], like: PyTree | None = None) -> Self:
        """The distribution that `to_arrays` gave these arrays for.

        Args:
          arrays: By name, as they were stored.
          like: The model's parameters, whose structure the result takes. Without them, the
            parameters are a flat dict by path.
        """


class Parameterization(NamedTuple):
    """How gradient descent moves a posterior away from its prior.

    Attributes:
      start: `start(prior)` gives the variables that stand for the prior itself.
      posterior: `posterior(variables, prior)` gives the distribution that they stand for.
      kl: `kl(variables, posterior, prior)` is the differentiable KL in the training objective, the
        paper's equation (4). No certificate reads it.
    """

    start: Callable[..., Variables]
    posterior: Callable[..., Posterior]
    kl: Callable[..., jax.Array]


@runtime_checkable
class TrainablePosterior(Posterior, Protocol):
    """A `Posterior` that the built-in learner can train."""

    @classmethod
    def start(cls, key: jax.Array, mean: PyTree, std: PyTree) -> Self:
        """A first prior around `mean`, spread about as widely as `std` says for each weight.

        Args:
          key: For whatever is random in the making of the prior.
          mean: The model's starting parameters.
          std: σ₀ for each weight, shaped like `mean`.
        """

    def moved_to(self, mean: PyTree) -> Self:
        """The same distribution around another centre, for a warm start."""

    def parameterization(self, name: str) -> Parameterization:
        """The variables to train, for the `parameterization` that a recipe names."""
