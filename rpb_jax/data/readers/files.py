"""Opening files, compressed or not, and reading their text in whichever encoding it was saved."""

import bz2
import gzip
import io
import lzma
import pathlib
import re
import zipfile
import zlib
from collections.abc import Generator
from contextlib import AbstractContextManager
from typing import IO, cast

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Doubt, Notes, listing, refusing

# zipfile reports a password as a RuntimeError.
READ_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

_HIDDEN = re.compile(r"(^|/)(\.|__macosx/)|(/|\.(md|pdf|names|html))$")
# What may be a note, and what is one even if no other file is left.
_NOTES = (r"(^|/)(readme|licen[cs]e)", r"(^|/)(readme|licen[cs]e)(\.txt)?$")

MAX_LINE_LENGTH = 2**24

_WESTERN = "cp1252"
_ENCODINGS = (
    *("utf-8", _WESTERN, "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("iso8859-2", "koi8-r", "gb18030", "big5", "cp932", "cp949"),
)
_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# In chardet's confidence, which is low for a few words. A guess needs this much, and twice that of
# any other reading. Where none is as likely, Windows-1252 may lag behind by a little.
_CONFIDENT, _LIKELY, _HEAD_START = 0.04, 0.025, 0.004
# As Windows-1252 shows a byte that it lacks, cells in UTF-8, and words without any Latin letter.
_NOT_WESTERN = re.compile(r"\ufffd|[ÂÃ][\x80-\xbf]|â€|\A[^A-Za-z]*[À-ÖØ-öø-ÿ][^A-Za-z]*\Z")
_BLOCK_BYTES, _BLOCKS_SEARCHED, _CELLS_JUDGED = 2**20, 1024, 200
_BLOCK_CHARACTERS = 2**13


def open_unzipped(path: pathlib.Path) -> IO[bytes]:
    """The content of a file, of a compressed file, or of the one data file in a .zip archive."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            return archive.open(only_member(archive))
    # Browsers unzip a download and keep its name, so the content decides.
    with open(path, "rb") as file:
        start = file.read(10)
    if start.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(path))
    if re.match(rb"BZh\d1AY&SY", start):
        return bz2.open(path)
    return lzma.open(path) if start.startswith(b"\xfd7zXZ") else open(path, "rb")


def only_member(archive: zipfile.ZipFile) -> str:
    """The name of the archive's one file, apart from notes and hidden files."""
    visible = [name for name in archive.namelist() if not _HIDDEN.search(name.lower())]
    rests = ([name for name in visible if not re.search(note, name.lower())] for note in _NOTES)
    names = next(filter(None, rests), [])
    if len(names) != 1:
        raise RpbError(
            f"{archive.filename} holds {listing(names, 4) or 'no data'}, and only an archive of "
            "one table is read: unpack it, and name a file or folder in --dataset."
        )
    return names[0]


def find_encoding(path: pathlib.Path, notes: Notes) -> str:
    """The encoding of the file's first cells that are not ASCII. An unsure guess is a doubt."""
    with _reading(path), open_unzipped(path) as file:
        blocks = (file.read(_BLOCK_BYTES) for _ in range(_BLOCKS_SEARCHED))
        sample = next((b for b in blocks if not b.isascii() or b"\0" in b), None)
        if sample is None:
            return "utf-8"
        if not (is_wide := b"\0" in sample):
            cells = re.split(rb'[,;\t\r\n"]', sample + file.read(_BLOCK_BYTES))
            whole = cells[:-1] if file.read(1) else cells
            odd = list(dict.fromkeys(cell for cell in whole if not cell.isascii()))
            sample = b"\n".join([*odd[:_CELLS_JUDGED], b""])
    import chardet

    known = _WIDE_ENCODINGS if is_wide else _ENCODINGS
    guesses = chardet.detect_all(sample, True, include_encodings=known, compat_names=False)
    by_text: dict[str, tuple[float, str]] = {}
    for guess in guesses:
        name = guess["encoding"] or "utf-8"  # Reading the lines then names what is wrong.
        by_text.setdefault(sample.decode(name, "replace"), (guess["confidence"], name))
    first = next(iter(by_text.values()))[1]
    if is_wide or first.startswith("utf"):
        return first.removesuffix("-sig")
    western = sample.decode(_WESTERN, "replace")
    own = by_text.pop(western, (0, _WESTERN))[0]
    (best, name), (second, _), *_ = *by_text.values(), (0, _WESTERN), (0, _WESTERN)
    if best >= max(_CONFIDENT, 2 * own, 2 * second):
        return name
    is_beaten = best > (own + _HEAD_START if best < _LIKELY else 0.7 * own)
    if is_beaten or _NOT_WESTERN.search(western):
        notes.doubts.append(
            Doubt(
                f"{path} is not in UTF-8, and its text does not show which encoding it is in: "
                f"name that, as in --encoding={name} or --encoding={_WESTERN}, or save it as UTF-8"
            )
        )
    return name if best > own + _HEAD_START else _WESTERN


def read_lines(
    path: pathlib.Path, encoding: str | None, longest: int = MAX_LINE_LENGTH
) -> Generator[str, None, None]:
    """Yields lines with their ends, as the csv module wants them."""
    with (
        _reading(path),
        open_unzipped(path) as file,
        io.TextIOWrapper(file, encoding or "utf_8", newline="") as text,
    ):
        count = 0
        while block := text.read(_BLOCK_CHARACTERS) + text.readline(longest):
            # Unlike `str.splitlines`, this splits at no form feed or other rare character.
            lines = [*io.StringIO(block, newline="")]
            if len(block) < longest and not any(mark in block for mark in "\0\ufeff\x1a"):
                yield from lines
            else:
                for number, line in enumerate(lines, count + 1):
                    if "\0" in line or len(line) >= longest:
                        raise RpbError(
                            f"{path}, row {number} is binary or over {longest:,} characters "
                            "long: save the file as CSV, or name its encoding in --encoding."
                        )
                    # DOS programs end a file with Ctrl-Z.
                    yield line.lstrip("\ufeff").removesuffix("\x1a")
            count += len(lines)


def check_unpacked_size(path: pathlib.Path, marks: str) -> None:
    """Refuses a compressed table that is over the limits, before memory is spent on its cells.

    Each of the characters in `marks` stands for a cell.
    """
    size = cells = 0
    with _reading(path), open_unzipped(path) as file:
        while not isinstance(file, io.BufferedReader) and (block := file.read(_BLOCK_BYTES)):
            size, cells = (
                size + len(block),
                cells + sum(block.count(mark.encode()) for mark in marks),
            )
            limits.check_array_bytes(size, path)
            limits.check_table_size(cells, 1, path)


def _reading(path: pathlib.Path) -> AbstractContextManager[None]:
    errors = (*READ_ERRORS, UnicodeError, LookupError)
    return refusing(
        errors, f"{path} cannot be read", "copy it again, or name its encoding in --encoding"
    )
