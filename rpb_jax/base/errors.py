"""The exception and the warning that rpb_jax raises on purpose, and text that is safe to show."""

import contextlib
import re
from collections.abc import Iterator, Sequence

# Control characters, those that break or reorder a line, and halves of a UTF-16 pair.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
SURROGATE = re.compile("[\ud800-\udfff]")
# Python holds a byte of a file's name that is not UTF-8 as the character with this code + byte.
_UNDECODED_BYTE_OFFSET = 0xDC00


class RpbError(ValueError):
    """Input, settings or stored files that rpb_jax refuses. One line names the cause."""


class AlarmError(RpbError):
    """A refusal because the certificate holds an alarm, which says that it may be false."""


class DoubtsError(RpbError):
    """A refusal of data that lists every open doubt about them, each on a line of its own.

    A doubt is a sign in the data that an assumption of the certificate is false, such as that the
    rows are independent. It is open until an option of the user's settles it.
    """

    def __init__(self, doubts: Sequence[str]) -> None:
        super().__init__(tuple(doubts))

    @property
    def lines(self) -> list[str]:
        """The lines of the message: one doubt alone, or a heading and the numbered doubts."""
        doubts = [make_printable(doubt) for doubt in self.args[0]]
        if len(doubts) == 1:
            return doubts
        numbered = [f"{number}. {doubt}" for number, doubt in enumerate(doubts, 1)]
        return [f"There are {len(doubts)} doubts about these data:", *numbered]

    def __str__(self) -> str:
        return "\n".join(self.lines)


class RpbWarning(UserWarning):
    """Something that a user should know, although the result is right all the same."""


@contextlib.contextmanager
def wrap_user_errors(failure: str) -> Iterator[None]:
    """Turns whatever the user's own code raises into an `RpbError`.

    Args:
      failure: The start of the message, such as "the model fails". The first line of the original
        error follows it.
    """
    try:
        yield
    except RpbError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise RpbError(f"{failure}: {cause}") from error


def make_printable(text: str) -> str:
    """The text on one line, with escapes such as \\x1b for whatever could steer a terminal."""
    return _UNPRINTABLE.sub(_escape_character, text)


def make_encodable(text: str) -> str:
    """The text with escapes for its surrogates, U+D800 to U+DFFF, which UTF-8 cannot encode.

    Python's text holds them where JSON had one half of a UTF-16 pair, or where a file name had
    bytes that are not UTF-8.
    """
    return SURROGATE.sub(_escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    """The matched character as a Python escape. A byte that was not UTF-8 is shown as that byte."""
    character = match[0]
    byte = ord(character) - _UNDECODED_BYTE_OFFSET
    if 0x80 <= byte <= 0xFF:
        return f"\\x{byte:x}"
    # Without the quotes that `ascii` adds.
    return ascii(character)[1:-1]
