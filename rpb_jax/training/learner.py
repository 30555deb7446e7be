"""What the engine asks of whatever trains the posteriors."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar, runtime_checkable

import jax

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.certificates.plan import PriorGrid
from rpb_jax.posteriors import Posterior

CheckpointState = TypeVar("CheckpointState")
# A stage's training metrics: a dict of numbers for each point, with its "step".
Curve = Sequence[Mapping[str, float]]


class StageLog:
    """Where a learner reports, and keeps checkpoints. This one does nothing with either."""

    def report(self, done: float, curve: Curve = ()) -> None:
        """Tells how far the stage is.

        Args:
          done: The fraction of the stage that is done.
          curve: All of the stage's training metrics so far: dicts of numbers, each with a "step".
        """

    def restore(self, start: CheckpointState) -> CheckpointState:
        """The last checkpoint of an interrupted stage, shaped like `start`; or else `start`."""
        return start

    def checkpoint(self, state: object) -> None:
        """Offers a PyTree of arrays to go on from. It is saved if a checkpoint is due."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageTask:
    """What a learner is told about the stage that it trains.

    Attributes:
      number: The stage t, from 1; 0 for the deterministic reference h*.
      chunk: The positions of the stage's own examples. Those before it are of earlier chunks.
      n_eval: The number of examples that its bound will divide the KL by.
      has_bound: Whether the stage gets a bound. If not, its KL costs nothing.
      deterministic: Whether one network is wanted. Only the result's `mean` is then used.
      stages_left: The number of stages that follow.
      gamma: The weight of the reference's loss in the stage's excess loss.
      reference: What its loss will be compared with, if anything.
      delta: The δ of the whole certificate.
      prior_grid: If given, the prior's variance is chosen from this grid after training.
      log: Takes progress, metrics and checkpoints.
    """

    number: int
    chunk: range
    n_eval: int
    has_bound: bool = True
    deterministic: bool = False
    stages_left: int = 0
    gamma: float = 0.0
    reference: Posterior | None = None
    delta: float = 0.025
    prior_grid: PriorGrid | None = None
    log: StageLog = dataclasses.field(default_factory=StageLog)


@runtime_checkable
class Learner(Protocol):
    """Trains posteriors, in any way. It must use no examples but those that it is handed."""

    def initial(self, key: jax.Array) -> Posterior:
        """The first prior π_0, made without any example."""

    def fit(
        self, key: jax.Array, prior: Posterior, examples: DeviceExamples, stage: StageTask
    ) -> Posterior:
        """Trains one stage.

        Args:
          key: The stage's own key.
          prior: The posterior of the stage before. The bound pays for the KL from it.
          examples: The stage's chunk and the earlier ones, and no others. `len(examples)` counts
            them, and `examples.take(positions)` gives their encoded inputs and labels.
          stage: The stage's numbers.

        Returns:
          A distribution of the prior's family.
        """
