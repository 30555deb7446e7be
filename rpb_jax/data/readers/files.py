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

from rpb_jax.data import limits
from rpb_jax.data.messages import Notes, listing, quote, refusing
from rpb_jax.errors import RpbError

# zipfile reports a password as a RuntimeError.
READ_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

_HIDDEN = re.compile(r"(^|/)(\.|__macosx/)|(/|\.(md|pdf|names|html))$")
# What may be a note, and what is one even if no other file is left.
_NOTES = (r"(^|/)(readme|licen[cs]e)", r"(^|/)(readme|licen[cs]e)(\.txt)?$")

MAX_LINE_LENGTH = 2**24

# Given all the encodings that it knows, the library takes French for something else.
_NARROW = ["utf_8", "cp1252", "cp1251", "gb18030", "cp932"]
_WIDE = ["utf_32", "utf_32_le", "utf_32_be", "utf_16", "utf_16_le", "utf_16_be"]
# A few words fit several code pages about equally well. This much doubt still goes to these.
_HEAD_START = {"utf_8": float("inf"), "cp1252": 0.1}
# How Windows-1252 shows letters of Central European and Turkish words, and UTF-8.
_NOT_WESTERN = re.compile(r"[^\W\d_][£¥³¹¼¾¯Ÿ]|[£¥³¹¼¾¯ŸìòùðýþÌÒÙÐÝÞ][^\W\d_]|[ÂÃ][^\0-\x7f]|â€|ï»")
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
    """The encoding of the file's first cells that are not ASCII. A guess gets a warning."""
    with _reading(path), open_unzipped(path) as file:
        blocks = (file.read(_BLOCK_BYTES) for _ in range(_BLOCKS_SEARCHED))
        sample = next((b for b in blocks if not b.isascii() or b"\0" in b), None)
        if sample is None:
            return "utf_8"
        if is_wide := b"\0" in sample:
            # A block must not end between the halves of an emoji.
            while len(sample) > _BLOCK_BYTES / 2 and re.search(rb"[\xd8-\xdb]", sample[-2:]):
                sample = sample[:-4]
        else:
            # Without its digits, a column of amounts in € is one cell, and outweighs no other.
            plain = re.sub(rb"(?<![\x80-\xff])\d+", b"0", sample + file.read(_BLOCK_BYTES))
            cells = re.split(rb'[,;\t\r\n"]', plain)
            whole = cells[:-1] if file.read(1) else cells
            odd = list(dict.fromkeys(cell for cell in whole if not cell.isascii()))
            sample = b"\n".join([b"name,label", *odd[:_CELLS_JUDGED], b""])
    import charset_normalizer

    known = _WIDE if is_wide else _NARROW
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=known, threshold=100, preemptive_behaviour=False
    )
    readings = [
        (match.chaos - _HEAD_START.get(name, 0), known.index(name), str(match))
        for match in matches
        for name in match.could_be_from_charset
        # Bytes in the wrong order or width have no line ends or commas, or zeros between them.
        if name in known and re.search("[\r\n,=]", str(match)) and "\0" not in str(match)
    ]
    _, index, text = min(readings, default=(0, None, ""))
    if index is None:
        return "utf_8"  # Reading the lines then names what is wrong.
    if not is_wide and index > 0:
        lines = text.splitlines()[1:]
        for cell in list(filter(_NOT_WESTERN.search, lines) if index == 1 else lines)[:1]:
            notes.warnings.append(
                f"{path} is not in UTF-8, and is taken to be in {known[index]}, in which a cell "
                f"reads {quote(cell)}. If that is wrong, name its encoding in --encoding."
            )
    return known[index]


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
