"""Shows how far a run is."""

import io
import sys
import time
from typing import TYPE_CHECKING

from tqdm import tqdm

from rpb_jax.cli.terminal import show_waiting_accounts

if TYPE_CHECKING:
    from rpb_jax.engine.workspace import Progress

_SECONDS_BETWEEN_LOG_LINES = 30
_LINE = "{desc}: {percentage:.0f}% of the run, about {remaining} left"


class ProgressBar:
    """Progress on standard error: a bar on a terminal, and a line now and then in a log.

    It is a listener for `train`. `seconds` has the time spent in each phase.
    """

    def __init__(self) -> None:
        self._started = self._last_call = self._last_line = time.monotonic()
        self._bar: tqdm | None = None
        self.seconds: dict[str, float] = {}

    def __call__(self, progress: "Progress") -> None:
        now, phase = time.monotonic(), progress.activity.split()[0]
        self.seconds[phase] = self.seconds.get(phase, 0) + now - self._last_call
        self._last_call = now
        if self._bar is None or progress.done < self._bar.n:  # The next of several runs.
            self.__exit__()
            show_waiting_accounts()
            # The pace is taken from the first report on: before it lie loading and compiling.
            self._bar = tqdm(
                total=progress.total,
                initial=progress.done,
                file=sys.stderr if sys.stderr.isatty() else io.StringIO(),
                bar_format=_LINE + " |{bar}|" * sys.stderr.isatty(),
                smoothing=0,
                leave=False,
            )
        is_new = progress.activity != self._bar.desc
        self._bar.set_description_str(progress.activity, refresh=False)
        self._bar.n = min(progress.done, progress.total)
        if sys.stderr.isatty():
            self._bar.refresh()
        elif is_new or now - self._last_line > _SECONDS_BETWEEN_LOG_LINES:
            print(str(self._bar).removesuffix(", about ? left"), file=sys.stderr, flush=True)
            self._last_line = now

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def summary(self) -> str:
        """How long the run took, and its phases."""
        phases = (f"{phase} {tqdm.format_interval(spent)}" for phase, spent in self.seconds.items())
        return (
            f"Took {tqdm.format_interval(time.monotonic() - self._started)} ({', '.join(phases)})."
        )
