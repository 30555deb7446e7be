"""Shows how far a run is."""

import io
import sys
import time
from typing import TYPE_CHECKING, Self

from tqdm import tqdm

from rpb_jax.cli.terminal import print_waiting_accounts

if TYPE_CHECKING:
    from rpb_jax.engine.workspace import Progress

_SECONDS_BETWEEN_LOG_LINES = 30
_PROGRESS_FORMAT = "{desc}: {percentage:.0f}% of the run, about {remaining} left"


class ProgressBar:
    """Progress on standard error: a bar on a terminal, and a line now and then in a log.

    Use it as a context, and pass it as the `progress` of `train`.

    Attributes:
      seconds: The time spent in each phase, such as "training". It stays empty if nothing was left
        to do.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._started = time.monotonic()
        self._last_call = self._started
        self._last_log_line = self._started
        self._bar: tqdm | None = None

    def __call__(self, progress: "Progress") -> None:
        """Takes one report: adds the time since the last to its phase, and shows it if due."""
        now = time.monotonic()
        phase = progress.activity.split()[0]
        self.seconds[phase] = self.seconds.get(phase, 0) + now - self._last_call
        self._last_call = now

        # Progress that goes back is that of the next of several runs.
        if self._bar is None or progress.done < self._bar.n:
            self._close_bar()
            print_waiting_accounts()
            self._bar = _open_bar(progress)
        is_new_activity = progress.activity != self._bar.desc
        self._bar.set_description_str(progress.activity, refresh=False)
        self._bar.n = min(progress.done, progress.total)
        if sys.stderr.isatty():
            self._bar.refresh()
        elif is_new_activity or now - self._last_log_line > _SECONDS_BETWEEN_LOG_LINES:
            print(str(self._bar).removesuffix(", about ? left"), file=sys.stderr, flush=True)
            self._last_log_line = now

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_bar()

    def summarize_time(self) -> str:
        """A sentence on how long the run took, and each of its phases."""
        total = tqdm.format_interval(time.monotonic() - self._started)
        phases = [f"{phase} {tqdm.format_interval(spent)}" for phase, spent in self.seconds.items()]
        return f"Took {total} ({', '.join(phases)})."

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _open_bar(first: "Progress") -> tqdm:
    """A bar for one run. In a log it draws nothing, and only formats the lines.

    Its pace is taken from this first report on, since loading and compiling lie before it.
    """
    is_terminal = sys.stderr.isatty()
    return tqdm(
        total=first.total,
        initial=first.done,
        file=sys.stderr if is_terminal else io.StringIO(),
        bar_format=_PROGRESS_FORMAT + " |{bar}|" if is_terminal else _PROGRESS_FORMAT,
        smoothing=0,
        leave=False,
    )
