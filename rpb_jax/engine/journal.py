"""What long work reports to: it hears of progress, and may remember work that was done."""

import dataclasses
from collections.abc import Callable, Mapping

from rpb_jax.posteriors import Posterior
from rpb_jax.training.learner import Curve, StageLog, State


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where a run stands.

    Attributes:
      activity: What is being done, such as "training stage 2/6".
      done: The work done so far, in units that take about equally long.
      total: All the run's work, in the same units.
      stage: The stage that is being trained, if any.
      metrics: Its latest training metrics. The stock learner gives `step`, and the means of
        `objective`, `risk`, `kl` and `error` over the last steps. They are no guarantee.
    """

    activity: str
    done: float
    total: float
    stage: int | None = None
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)


class Journal:
    """Passes progress on and remembers nothing. A run directory's journal remembers."""

    def __init__(
        self, listener: Callable[[Progress], None] | None = None, total: float = 0
    ) -> None:
        self.listener, self.total, self._announced = listener, total, 0.0

    def begin(self, name: str, activity: str, work: float, stage: int | None = None) -> "WorkLog":
        """The log of the next piece of work, whose checkpoints are kept under `name`."""
        self._announced += work
        start = Progress(activity, self._announced - work, self.total, stage)
        return WorkLog(self, name, start, work)

    def finished(self, name: str, like: Posterior) -> Posterior | None:
        """The distribution that was kept under this name, if any."""
        return None

    def keep(self, name: str, posterior: Posterior, curve: Curve) -> None:
        """Keeps a finished distribution and its training metrics."""

    def discard(self) -> None:
        """Forgets a run that diverged: it would do so again, and stands in the way of another."""

    def restore(self, name: str, start: State) -> State:
        """The last checkpoint of this piece of work, or else its start."""
        return start

    def checkpoint(self, name: str, state: object) -> None:
        """Offers a state to go on from: a PyTree of arrays, or a `msgspec.Struct` of any size."""


@dataclasses.dataclass
class WorkLog(StageLog):
    """A journal as one piece of work sees it. `curve` holds the metrics that were last reported."""

    _journal: Journal
    _name: str
    _start: Progress
    _work: float
    curve: Curve = ()

    def report(self, done: float, curve: Curve = ()) -> None:
        self.curve = curve or self.curve
        if self._journal.listener is not None:
            metrics = self.curve[-1] if self.curve else {}
            now = self._start.done + done * self._work
            self._journal.listener(dataclasses.replace(self._start, done=now, metrics=metrics))

    def restore(self, start: State) -> State:
        return self._journal.restore(self._name, start)

    def checkpoint(self, state: object) -> None:
        self._journal.checkpoint(self._name, state)
