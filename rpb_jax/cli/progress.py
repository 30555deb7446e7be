"""A progress line with the time left."""

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rpb_jax.runs.journal import Progress

_SECONDS_BETWEEN_LOG_LINES = 30


class ProgressLine:
    """Rewrites one line on a terminal; elsewhere adds a line for each activity and now and then."""

    def __init__(self) -> None:
        self._started = self._last_call = self._last_line = time.monotonic()
        self._first: tuple[float, float] | None = None
        self._activity = ""
        self.seconds: dict[str, float] = {}

    def __call__(self, progress: "Progress") -> None:
        now = time.monotonic()
        phase = progress.activity.split()[0]
        self.seconds[phase] = self.seconds.get(phase, 0) + now - self._last_call
        self._last_call = now
        # The pace is taken from the first report on: before it lie loading and compiling.
        since, done_before = self._first = self._first or (now, progress.done)
        line = f"{progress.activity}: {progress.done / progress.total:.0%} of the run"
        if now - since > 1 and progress.done > done_before:
            left = (progress.total - progress.done) * (now - since) / (progress.done - done_before)
            line += f", about {duration(left)} left"
        if sys.stderr.isatty():
            print(f"{line}\x1b[K", end="\r", file=sys.stderr, flush=True)
        elif (
            progress.activity != self._activity
            or now - self._last_line > _SECONDS_BETWEEN_LOG_LINES
        ):
            print(line, file=sys.stderr, flush=True)
            self._activity, self._last_line = progress.activity, now

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if sys.stderr.isatty():
            print("\x1b[K", end="", file=sys.stderr, flush=True)

    def summary(self) -> str:
        """How long the run took, and its phases."""
        phases = ", ".join(f"{phase} {duration(spent)}" for phase, spent in self.seconds.items())
        return f"Took {duration(time.monotonic() - self._started)} ({phases})."


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
