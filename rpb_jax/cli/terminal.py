"""The process around a command: what it prints, Ctrl-C, and streams that are closed or full."""

import contextlib
import dataclasses
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError, printable

ALARM = 3
INTERRUPTED = 130
_STATUS_OF_VERDICT = {"not_worse": 0, "worse": 3, "undecided": 4}
INTERRUPTED_MESSAGE = "interrupted: the same command goes on from here"


class OutputLostError(RpbError):
    """Standard output cannot be written."""


def status_of(certificates: Iterable[Any]) -> int:
    """The exit status of a command that has met these certificates."""
    return ALARM if any(certificate.alarms for certificate in certificates) else 0


def status_of_verdict(certificate: Any) -> int:
    """The exit status that gates a release: 0 only if the new model is not worse."""
    return status_of([certificate]) or _STATUS_OF_VERDICT[certificate.verdict]


def say(*lines: object, file: TextIO | None = None) -> None:
    """Prints lines, in which no name from the user's data can steer the terminal."""
    print(*(printable(str(line)) for line in lines), sep="\n", file=file, flush=True)


def say_result(text: str, *, as_json: bool) -> None:
    """Prints lines of text; or JSON, with escapes for the control characters that it may hold."""

    def escaped(match: re.Match[str]) -> str:
        return match[0] if printable(match[0]) == match[0] else f"\\u{ord(match[0]):04x}"

    say(*(re.sub(r"[^\n -~]", escaped, text).rstrip() if as_json else text).split("\n"))


def show(certificate: Any, *, as_json: bool) -> None:
    """Prints the table, any remark, and last the guarantee; or the certificate's JSON alone."""
    from rpb_jax.certificates.base_certificate import closing_words, stage_table, units_note

    if as_json:
        say_result(certificate.to_json(), as_json=True)
        return
    rows = stage_table(certificate)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
    lines += units_note(certificate)
    if mean_network := getattr(certificate, "mean_network", None):
        lines += ["", mean_network.statement()]
    say(*lines, "", *closing_words(certificate))


@contextlib.contextmanager
def showing_what_is_read() -> Iterator[None]:
    """Prints the library's accounts of data on standard error; once, if several seeds share one.

    A person sees them at once. A log gets them when training starts, or else just before the
    result, so that there a refusal stays one line.
    """
    from rpb_jax.data.inspection import LOG

    was_shown: dict[str, bool] = {}

    def show() -> None:
        for text in [text for text in was_shown if not was_shown[text]]:
            was_shown[text] = True
            say(*text.split("\n"), file=sys.stderr)

    def hear(record: logging.LogRecord) -> bool:
        was_shown.setdefault(record.getMessage(), False)
        if sys.stderr.isatty():
            show()
        return False

    level = LOG.level
    LOG.setLevel(logging.DEBUG)
    LOG.addFilter(hear)
    try:
        with contextlib.redirect_stdout(_Preceded(sys.stdout, show)):  # type: ignore[type-var]
            yield
    finally:
        LOG.removeFilter(hear)
        LOG.setLevel(level)


def show_waiting_accounts() -> None:
    """Prints the accounts that `showing_what_is_read` has held back."""
    if isinstance(sys.stdout, _Preceded):
        sys.stdout.first()


def stop_at_once_on_ctrl_c() -> None:
    """Has Ctrl-C end the process wherever it is. All files are safe against that.

    A `KeyboardInterrupt` would be swallowed when it is raised in an import, a finalizer or a
    callback of the garbage collector, which is where JAX spends its first seconds.
    """

    def stop(*_: Any) -> None:
        files.remove_unfinished()
        with contextlib.suppress(OSError):
            os.write(2, f"\nrpb: error: {INTERRUPTED_MESSAGE}\n".encode())
        os._exit(INTERRUPTED)

    # A background job ignores the signal, and should go on doing so.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, stop)


def guard_streams() -> None:
    """Makes lost messages harmless, and a lost result an error with a cause."""
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            # Otherwise the next file to be opened would get this number, and stray output with it.
            os.open(os.devnull, os.O_RDWR)
    sys.stdout = _Guarded(sys.stdout, is_result=True)  # type: ignore[assignment]
    sys.stderr = _Guarded(sys.stderr, is_result=False)  # type: ignore[assignment]


@dataclasses.dataclass
class _Preceded:
    """A stream that calls `first` before each write."""

    stream: TextIO
    first: Callable[[], None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self.first()
        return self.stream.write(text)


class _Guarded:
    """A standard stream. Once writing has failed, all that follows is dropped."""

    def __init__(self, stream: TextIO | None, *, is_result: bool) -> None:
        self._stream = stream or open(os.devnull, "w")  # noqa: SIM115 (open until the exit)
        self._is_result = is_result
        # A user's label or a Greek letter must not end a run on a terminal that lacks it.
        self._stream.reconfigure(errors="backslashreplace")  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Any, *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            # Python flushes once more at the exit, which must not fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if self._is_result:
                raise OutputLostError(
                    f"cannot print the result ({error.strerror}). Nothing is lost: the same "
                    "command shows it again"
                ) from error
