"""Pieces of one-line errors and warnings, and what a reader notes about its source."""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rpb_jax.base.errors import RpbError, RpbWarning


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
    """Something that may void a certificate. `doubts.py` says what becomes of it.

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


def ignoring(column: str) -> Remedy:
    """The remedy of hiding a table's column from the model."""
    return Remedy("To leave it out,", "ignore_columns", column)


def warn(message: str) -> None:
    warnings.warn(message, RpbWarning, stacklevel=2)


def quote(value: object) -> str:
    """A value from the user's file, short and without line breaks or control characters."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def listing(values: Iterable[object], most: int = 8) -> str:
    values = list(values)
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(quote, values[:most])) + rest


def first_line(error: BaseException) -> str:
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return (text.strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")


@contextlib.contextmanager
def refusing(kinds: tuple[type[Exception], ...], problem: str, fix: str) -> Iterator[None]:
    """Turns a library's exceptions into "problem (its reason): fix."."""
    try:
        yield
    except RpbError:
        raise
    except kinds as error:
        raise RpbError(f"{problem} ({first_line(error)}): {fix}.") from error
