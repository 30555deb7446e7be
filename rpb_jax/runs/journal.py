"""What long work reports to: it hears of progress, and may remember work that was done."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from rpb_jax.posteriors.gaussian import Gaussian

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where a run stands.

    Attributes:
      activity: What is being done, such as "training stage 2/6".
      done: The work done so far, in units that take about equally long.
      total: All the run's work, in the same units.
    """

    activity: str
    done: float
    total: float


class Journal:
    """Passes progress on and remembers nothing. A run directory's journal remembers."""

    def __init__(
        self, listener: Callable[[Progress], None] | None = None, total: float = 0
    ) -> None:
        self._listener, self._total, self._before = listener, total, 0.0

    def report(self, activity: str, done: float) -> None:
        """`done` counts from the start of the present piece of work."""
        if self._listener is not None:
            self._listener(Progress(activity, self._before + done, self._total))

    def count(self, work: float) -> None:
        """Ends a piece of work."""
        self._before += work

    def finished(self, name: str, template: Gaussian) -> Gaussian | None:
        """The distribution that was kept under this name, if any."""
        return None

    def keep(self, name: str, gaussian: Gaussian, curves: list[dict[str, float]]) -> None:
        """Keeps a finished distribution and its training curves."""

    def restore(self, name: str, start: Tree) -> Tree:
        """The last checkpoint of this piece of work, or else its start."""
        return start

    def checkpoint(self, name: str, state: object) -> None:
        """Offers a state to go on from."""
