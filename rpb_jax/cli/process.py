"""The process around a command: Ctrl-C, and standard streams that are closed or full."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError
from rpb_jax.cli import exit_status

INTERRUPTED_MESSAGE = "interrupted: the same command goes on from here"
_STANDARD_DESCRIPTORS = (0, 1, 2)
_STANDARD_ERROR = 2


class OutputLostError(RpbError):
    """Standard output cannot be written."""


def stop_at_once_on_ctrl_c() -> None:
    """Has Ctrl-C end the process wherever it is. All files are safe against that.

    A `KeyboardInterrupt` would be swallowed when it is raised in an import, a finalizer or a
    callback of the garbage collector, which is where JAX spends its first seconds.
    """

    def stop(*_: object) -> None:
        files.remove_unfinished()
        with contextlib.suppress(OSError):
            os.write(_STANDARD_ERROR, f"\nrpb: error: {INTERRUPTED_MESSAGE}\n".encode())
        os._exit(exit_status.INTERRUPTED)

    # A background job ignores the signal, and should go on doing so.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, stop)


def guard_standard_streams() -> None:
    """Makes a failed write to standard error harmless, and one to standard output a refusal."""
    for descriptor in _STANDARD_DESCRIPTORS:
        try:
            os.fstat(descriptor)
        except OSError:
            # It is closed. The next file to be opened would get its number, and stray output too.
            os.open(os.devnull, os.O_RDWR)
    sys.stdout = _GuardedStream(sys.stdout, carries_result=True)  # type: ignore[assignment]
    sys.stderr = _GuardedStream(sys.stderr, carries_result=False)  # type: ignore[assignment]


class _GuardedStream:
    """Wraps a standard stream. Once writing has failed, all that follows is dropped.

    If the stream `carries_result`, that first failure raises `OutputLostError`.
    """

    def __init__(self, stream: TextIO | None, *, carries_result: bool) -> None:
        self._stream = stream or open(os.devnull, "w")  # noqa: SIM115 (open until the exit)
        self._carries_result = carries_result
        # A user's label or a Greek letter must not end a run on a terminal that lacks it.
        self._stream.reconfigure(errors="backslashreplace")  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._handle_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._handle_failure():
            self._stream.flush()

    @contextlib.contextmanager
    def _handle_failure(self) -> Iterator[None]:
        """Sends the stream to the null device if writing fails, and raises for a lost result."""
        try:
            yield
        except OSError as error:
            # Python flushes once more at the exit, which must not fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if self._carries_result:
                raise OutputLostError(
                    f"cannot print the result ({error.strerror}). Nothing is lost: the same "
                    "command shows it again"
                ) from error
