"""What a run's steps report to, and where they keep their work."""

import dataclasses
from collections.abc import Callable, Mapping

from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.training.learner import CheckpointState, Curve, StageLog

# The name of the deterministic reference h* in a workspace and in a directory.
REFERENCE = "reference"


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where a run stands.

    Attributes:
      activity: What is being done, such as "training stage 2/6".
      done: The work done so far, in units that take about equally long.
      total: All the run's work, in the same units.
      stage: The stage that is being trained, if any.
      metrics: Its latest training metrics. The built-in learner gives `step`, and the means of
        `objective`, `risk`, `kl` and `error` over the last steps. They are no guarantee.
    """

    activity: str
    done: float
    total: float
    stage: int | None = None
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)


class Workspace:
    """Where `fit` and `measure` report progress and keep their work. This one is in memory.

    `store.run_stores.RunDirectory` keeps it on disk too. `fit` skips the stages that it finds here,
    which is how a run resumes.

    Attributes:
      posteriors: Those that are finished, by `name_stage` or as `REFERENCE`.
      total: All the run's work, in the units of `Progress`.
      listener: Is called with each report of progress, if there is one.
    """

    def __init__(self, listener: Callable[[Progress], None] | None = None) -> None:
        self.listener = listener
        self.total = 0.0
        self.posteriors: dict[str, Posterior] = {}
        self._done_after: dict[str, float] = {}  # The work that is done when each piece ends.

    def start_part(
        self, name: str, activity: str, work: float, stage: int | None = None
    ) -> "PartLog":
        """Returns the log of the next piece of work, or of an earlier one of the same name.

        Args:
          name: What its checkpoints are kept under.
          activity: Words for it, which a progress bar shows.
          work: Its size, in the units of `Progress`.
          stage: The stage that it trains, if any.
        """
        if name not in self._done_after:
            self._done_after[name] = max(self._done_after.values(), default=0) + work
        done_before = self._done_after[name] - work
        return PartLog(self, name, Progress(activity, done_before, self.total, stage), work)

    def keep(self, name: str, posterior: Posterior, curve: Curve = ()) -> None:
        """Takes a finished distribution and its training metrics."""
        self.posteriors[name] = posterior

    def delete_run(self) -> None:
        """Deletes a run that diverged: it would do so again, and stands in the way of another."""

    def restore(self, name: str, start: CheckpointState) -> CheckpointState:
        """The last checkpoint of this piece of work, or else its start."""
        return start

    def checkpoint(self, name: str, state: object) -> None:
        """Offers a state to go on from: a PyTree of arrays, or a `msgspec.Struct` of any size."""


@dataclasses.dataclass
class PartLog(StageLog):
    """A `Workspace` as one piece of work sees it. `curve` holds the metrics last reported."""

    _workspace: Workspace
    _name: str
    _start: Progress
    _work: float
    curve: Curve = ()

    def report(self, done: float, curve: Curve = ()) -> None:
        """Tells the listener that the fraction `done` of this piece is finished."""
        self.curve = curve or self.curve
        if self._workspace.listener is not None:
            metrics = self.curve[-1] if self.curve else {}
            now = self._start.done + done * self._work
            self._workspace.listener(dataclasses.replace(self._start, done=now, metrics=metrics))

    def restore(self, start: CheckpointState) -> CheckpointState:
        return self._workspace.restore(self._name, start)

    def checkpoint(self, state: object) -> None:
        self._workspace.checkpoint(self._name, state)


def name_stage(t: int) -> str:
    """The name of π_t in a workspace and in a directory."""
    return f"stage_{t}"
