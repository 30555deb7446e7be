"""The exception and the warning that rpb_jax raises on purpose, and text that is safe to show."""

import contextlib
import re
from collections.abc import Iterator, Sequence

# Control characters, those that break or reorder a line, and halves of a UTF-16 pair.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
SURROGATE = re.compile("[\ud800-\udfff]")


class RpbError(ValueError):
    """Input, settings or stored files that rpb_jax refuses. One line names the cause."""


class AlarmError(RpbError):
    """A refusal because the certificate holds an alarm."""


class DoubtsError(RpbError):
    """A refusal of data that lists every open doubt about them, each on a line of its own."""

    def __init__(self, doubts: Sequence[str]) -> None:
        super().__init__(tuple(doubts))

    @property
    def lines(self) -> list[str]:
        doubts = [printable(doubt) for doubt in self.args[0]]
        if len(doubts) == 1:
            return doubts
        numbered = [f"{number}. {doubt}" for number, doubt in enumerate(doubts, 1)]
        return [f"There are {len(doubts)} doubts about these data:", *numbered]

    def __str__(self) -> str:
        return "\n".join(self.lines)


class RpbWarning(UserWarning):
    """Something that a user should know, although the result is right all the same."""


@contextlib.contextmanager
def users_code(failure: str) -> Iterator[None]:
    """Turns whatever the user's own code raises into a refusal that starts with these words."""
    try:
        yield
    except RpbError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise RpbError(f"{failure}: {cause}") from error


def printable(text: str) -> str:
    """One line in which whatever could steer a terminal is written as an escape, such as \\x1b."""
    return _UNPRINTABLE.sub(_escaped, text)


def encodable(text: str) -> str:
    """The text with escapes for what UTF-8 cannot hold: half an emoji, or a file name's bytes."""
    return SURROGATE.sub(_escaped, text)


def _escaped(match: re.Match[str]) -> str:
    code = ord(match[0])
    # Python holds a byte of a file's name that is not UTF-8 as the code 0xDC00 + byte.
    return f"\\x{code - 0xDC00:x}" if 0xDC80 <= code <= 0xDCFF else ascii(match[0])[1:-1]
