"""The lines of a text file, in whichever encoding it was saved."""

import codecs
import io
import pathlib
from collections.abc import Generator

from rpb_jax.data.messages import refusing
from rpb_jax.data.readers import files
from rpb_jax.errors import RpbError

MAX_LINE_LENGTH = 2**24

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_lines(
    path: pathlib.Path, encoding: str | None, longest: int = MAX_LINE_LENGTH
) -> Generator[str, None, None]:
    """Yields lines with their ends, as the csv module wants them."""
    fix = "copy it again, or name its encoding in --encoding"
    with (
        refusing((*files.READ_ERRORS, UnicodeError, LookupError), f"{path} cannot be read", fix),
        files.open_unzipped(path) as file,
    ):
        encoding = encoding or _wide_encoding(file.read(4))
        file.seek(0)
        errors = "strict" if encoding else "surrogateescape"
        with io.TextIOWrapper(file, encoding or "utf-8", errors, newline="") as text:
            for number, line in enumerate(iter(lambda: text.readline(longest), ""), 1):
                if "\0" in line or len(line) == longest:
                    raise RpbError(
                        f"{path}, row {number} is binary or over {longest:,} characters "
                        "long: save the file as CSV, or name its encoding in --encoding."
                    )
                if not line.isascii():
                    line = (line if encoding else _utf8_or_windows(line)).lstrip("\ufeff")
                # DOS programs end a file with Ctrl-Z.
                yield line.removesuffix("\x1a")


def _wide_encoding(start: bytes) -> str | None:
    for marks, encoding in _MARKS:
        if start.startswith(marks):
            return encoding
    zeros = tuple(byte == 0 for byte in start)
    patterns = {(False, True, False, True): "utf-16-le", (True, False, True, False): "utf-16-be"}
    return next((name for pattern, name in patterns.items() if pattern == zeros), None)


def _utf8_or_windows(line: str) -> str:
    # Line by line, so that a later row cannot change how an earlier one is read.
    raw = line.encode("utf-8", "surrogateescape")
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        return raw.decode("cp1252")
