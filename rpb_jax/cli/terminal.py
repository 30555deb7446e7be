"""What the commands print: lines, JSON, certificates, and the accounts of the data they read."""

import contextlib
import dataclasses
import logging
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

from rpb_jax.base.errors import make_printable

if TYPE_CHECKING:
    from rpb_jax.certificates.asking import Aim
    from rpb_jax.certificates.base_certificate import BaseCertificate


def print_lines(*lines: object, file: TextIO | None = None) -> None:
    """Prints each on its own line. No name from the user's data can steer the terminal."""
    print(*(make_printable(str(line)) for line in lines), sep="\n", file=file, flush=True)


def print_text(text: str) -> None:
    """Prints a text of several lines, as safely as `print_lines`."""
    print_lines(*text.split("\n"))


def print_json(text: str) -> None:
    """Prints JSON, with JSON's own escapes for the characters that could steer a terminal."""

    def escape(match: re.Match[str]) -> str:
        character = match[0]
        return character if make_printable(character) == character else f"\\u{ord(character):04x}"

    print_text(re.sub(r"[^\n -~]", escape, text).rstrip())


def print_certificate(
    certificate: "BaseCertificate", target: "Aim | None" = None, *, as_json: bool
) -> None:
    """Prints the table of bounds and the sentences that sum it up; or the JSON alone.

    `target` is the claim that the run's threshold was moved for, such as a recall of 80%. If it was
    met, that is said first.
    """
    from rpb_jax.certificates.base_certificate import (
        closing_words,
        state_met_target,
        state_table_units,
        tabulate_certificate,
    )
    from rpb_jax.reports.table_formats import align_columns

    if as_json:
        print_json(certificate.to_json())
        return
    met_target = state_met_target(certificate, target)
    lines = [*met_target, ""] if met_target else []
    lines += align_columns(tabulate_certificate(certificate), str.rjust)
    lines += state_table_units(certificate)
    mean_network = getattr(certificate, "mean_network", None)
    if mean_network is not None:
        lines += ["", mean_network.statement()]
    if not lines or lines[-1] != "":
        lines.append("")
    lines += [line for line in closing_words(certificate, target) if line not in met_target]
    print_lines(*lines)


@contextlib.contextmanager
def show_accounts_of_data() -> Iterator[None]:
    """While it lasts, prints what the library says it has read on standard error, each text once.

    An account is one such text, on a file's rows and columns. A person at a terminal sees it at
    once. A log gets it when training starts, or else just before the result, so that there a
    refusal stays one line.
    """
    from rpb_jax.data.readings import LOG

    accounts = _AccountsOfData()
    level = LOG.level
    LOG.setLevel(logging.DEBUG)
    LOG.addFilter(accounts.intercept)
    try:
        stdout = _StreamWithHook(sys.stdout, before_write=accounts.print_waiting)
        with contextlib.redirect_stdout(stdout):  # type: ignore[type-var]
            yield
    finally:
        LOG.removeFilter(accounts.intercept)
        LOG.setLevel(level)


def print_waiting_accounts() -> None:
    """Prints the texts on the data read that `show_accounts_of_data` has held back."""
    if isinstance(sys.stdout, _StreamWithHook):
        sys.stdout.before_write()


class _AccountsOfData:
    """The different texts that the library has logged, and how many of them were printed."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._printed = 0

    def intercept(self, record: logging.LogRecord) -> bool:
        """A logging filter that keeps the text, and lets no handler have it."""
        if record.getMessage() not in self._texts:
            self._texts.append(record.getMessage())
        if sys.stderr.isatty():
            self.print_waiting()
        return False

    def print_waiting(self) -> None:
        waiting = self._texts[self._printed :]
        self._printed = len(self._texts)
        for text in waiting:
            print_lines(*text.split("\n"), file=sys.stderr)


@dataclasses.dataclass
class _StreamWithHook:
    """Wraps a stream, and calls `before_write` each time that it is written to."""

    stream: TextIO
    before_write: Callable[[], None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self.before_write()
        return self.stream.write(text)
