"""Turns SIGTERM, by which schedulers end a job, into a checkpoint and an orderly stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from rpb_jax.backend import processes

_received = threading.Event()


class Terminated(SystemExit):
    """The work was saved after SIGTERM. Uncaught, it exits with that signal's usual status."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextlib.contextmanager
def defer_termination() -> Iterator[None]:
    """Holds SIGTERM back for `is_requested`, and raises `Terminated` at the end at the latest.

    A second SIGTERM stops the process at once. A handler of the user's own is left in place.
    """
    is_main = threading.current_thread() is threading.main_thread()
    has_own_handler = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    if not is_main or has_own_handler:
        yield
        return

    def note_signal(*_: object) -> None:
        _received.set()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, note_signal)
    try:
        yield
        if _received.is_set():
            raise Terminated
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _received.clear()


def is_requested() -> bool:
    """Whether any process has received SIGTERM. All must ask at the same points of their work."""
    return processes.holds_in_any_process(_received.is_set())
