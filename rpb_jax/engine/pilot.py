"""The pilot: what the first examples decide. The plan then evaluates on none of them."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from rpb_jax.arguments import check_fields
from rpb_jax.data import Examples
from rpb_jax.networks import Network
from rpb_jax.training import Loss, Recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choices:
    """What a pilot decided. A run stores it, and a resumed run takes it as stored.

    Attributes:
      n_read: The first examples, which the pilot was shown. No stage is evaluated on them.
      settings: Changes to the run's config, such as `model`, `split` or `point_epochs`.
      error_guess: The error that the final classifier is expected to have.
      offsets: Numbers that are added to the logits, to move the decision threshold.
    """

    n_read: int = 0
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    error_guess: float | None = None
    offsets: tuple[float, ...] | None = None


class PilotTask(NamedTuple):
    """All that a pilot may know.

    Attributes:
      examples: The rows that it may read.
      n_read: The independent units among them: as many as there are rows, unless those are grouped.
      n: The units of the whole data set.
      classes: The classes; None for a regression.
      model: The stock model's name, or None if the model is the user's own.
      network: `network(name)` builds a stock model for these inputs; `network(None)` the run's.
      recipe: The run's recipe.
      loss: The loss that will be certified.
      method: The run's method.
    """

    examples: Examples
    n_read: int
    n: int
    classes: tuple[Any, ...] | None
    model: str | None
    network: Callable[[str | None], Network]
    recipe: Recipe
    loss: Loss
    method: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pilot:
    """Settings of the pilot.

    Attributes:
      fraction: The part of the shuffled examples that it reads.
      keeps: The settings that the user gave, which it leaves as they are.
    """

    fraction: float = 0.5
    keeps: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_fields(self)

    def keeping(self, names: Iterable[str]) -> "Pilot":
        """The pilot that leaves these settings alone too."""
        return dataclasses.replace(self, keeps=tuple(sorted({*self.keeps, *names})))

    def reads(self, n: int, n_unused: int) -> int:
        """How many of n examples it reads, where the plan's bounds leave `n_unused` unused."""
        return min(int(self.fraction * n), n_unused)

    def choose(self, key: jax.Array, task: PilotTask) -> Choices:
        """Makes the choices."""
        return Choices(n_read=task.n_read)
