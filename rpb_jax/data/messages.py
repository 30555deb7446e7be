"""Pieces of one-line errors and warnings, and what a reader notes about its source."""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rpb_jax.base.errors import RpbError, RpbWarning

_LONGEST_QUOTE = 60
_LONGEST_REASON = 200


class Remedy(NamedTuple):
    """An option that removes the cause of a doubt.

    Attributes:
      advice: The sentence up to the flag, such as "To leave it out,".
      option: The field of `ReadOptions`.
      column: Its value, or the item to add if it is a list.
    """

    advice: str
    option: str
    column: str


class Doubt(NamedTuple):
    """A reason to refuse data, since it may void a certificate. The user may settle it.

    `doubts.py` says what becomes of it.

    Attributes:
      cause: What was found, and how to mend it. It may be stored, so it quotes no cell.
      declaration: What settles it: an item of --assume, "copies" or "classes". None if nothing.
      column: The column that this item names, if any.
      remedies: The options that remove its cause.
      other_declaration: Another item of --assume about that column that settles it too.
    """

    cause: str
    declaration: str | None = None
    column: str | None = None
    remedies: tuple[Remedy, ...] = ()
    other_declaration: str | None = None


@dataclasses.dataclass
class Notes:
    """What a reader found beside the examples.

    Attributes:
      form: How the source is written, in phrases such as "text in UTF-8".
      left_out: By reason, how many rows or files are no examples.
      warnings: What a user should know. They are stored, so they quote no cell.
      doubts: What is ambiguous about the source.
      blank_rows: How many rows of several empty cells were kept.
      code_page: The encoding of a text that is not in Unicode, if it was guessed without a doubt.
    """

    form: list[str] = dataclasses.field(default_factory=list)
    left_out: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    warnings: list[str] = dataclasses.field(default_factory=list)
    doubts: list[Doubt] = dataclasses.field(default_factory=list)
    blank_rows: int = 0
    code_page: str | None = None

    def warn(self, message: str) -> None:
        """Warns now, and keeps the warning."""
        self.warnings.append(message)
        warn(message)


def suggest_ignoring(column: str) -> Remedy:
    """Makes the remedy of hiding a table's column from the model."""
    return Remedy("To leave it out,", "ignore_columns", column)


def warn(message: str) -> None:
    """Issues an `RpbWarning`."""
    warnings.warn(message, RpbWarning, stacklevel=2)


def quote(value: object) -> str:
    """Shows a user's value in a message: short, and without line breaks or control characters."""
    text = repr(value)
    if len(text) <= _LONGEST_QUOTE:
        return text
    return text[: _LONGEST_QUOTE - len("...")] + "..."


def itemize(values: Iterable[object], most: int = 8) -> str:
    """Quotes the first values, with commas between them, and says how many more there are."""
    values = list(values)
    shown = ", ".join(map(quote, values[:most]))
    if len(values) <= most:
        return shown
    return f"{shown} and {len(values) - most:,} more"


def shorten_error(error: BaseException) -> str:
    """Shortens an exception to a reason within a message: its first line, or else its type."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    lines = text.strip().splitlines()
    reason = lines[0] if lines else type(error).__name__
    return reason[:_LONGEST_REASON].rstrip(".")


@contextlib.contextmanager
def refuse_on(kinds: tuple[type[Exception], ...], problem: str, fix: str) -> Iterator[None]:
    """Turns exceptions of these kinds into an `RpbError` that says "problem (its reason): fix.".

    An `RpbError` passes through as it is.
    """
    try:
        yield
    except RpbError:
        raise
    except kinds as error:
        raise RpbError(f"{problem} ({shorten_error(error)}): {fix}.") from error
