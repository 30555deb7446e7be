"""A file's bytes, unpacked and within the limits, and its text."""

import bz2
import codecs
import collections
import contextlib
import functools
import gzip
import io
import itertools
import lzma
import os
import pathlib
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Notes, listing, refusing
from rpb_jax.data.readers import encodings

# zipfile reports a password as a RuntimeError.
READ_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

# Browsers unzip a download and keep its name, so the first bytes decide.
_PACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, b"\xfd7zXZ": lzma}
_NO_DATA = re.compile(
    r"(?i)(^|/)(\.|__macosx/|(readme|licen[cs]e)[^/.]*(\.txt)?$)|(/|\.(md|pdf|names|html))$"
)
_BLOCK, _FEED = 2**20, ord("\n")


@contextlib.contextmanager
def opened(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """A file, a compressed file's content, or the one data file in a .zip archive."""
    with open(path, "rb") as file:
        start = file.read(10)
        file.seek(0)
        packers = [module for magic, module in _PACKERS.items() if re.match(magic, start)]

        def packed() -> IO[bytes]:
            # It is unpacked twice, first to measure it, so it is kept unless it is large.
            return file if limits.is_large(0, path.stat().st_size) else io.BytesIO(file.read())

        if path.suffix.lower() == ".zip":
            archive = zipfile.ZipFile(packed())
            names = [name for name in archive.namelist() if not _NO_DATA.search(name)]
            if len(names) != 1:
                raise RpbError(
                    f"{path} holds {listing(names, 4) or 'no data'}, and only an archive of one "
                    "table is read: unpack it, and name a file or folder in --dataset."
                )
            yield archive.open(names[0])
        else:
            yield packers[0].open(packed()) if packers else file


def check_size(
    file: IO[bytes], path: pathlib.Path, most: float, marks: bytes, longest: int
) -> None:
    """Refuses an `opened` file that is over the limits. A compressed one may be a bomb.

    Args:
      file: The file, which is rewound.
      path: Its name, for messages.
      most: The limit on its size.
      marks: The commonest of these bytes, and each line's end, stands for a cell of a table.
      longest: The limit on the length of a line.
    """
    size, line, counts = 0, 0, collections.Counter[int]()
    if isinstance(file, io.BufferedReader):
        size = os.fstat(file.fileno()).st_size
    else:
        while size <= most and (block := file.read(_BLOCK)):
            size += len(block)
            line = 0 if b"\n" in block or b"\r" in block else line + len(block)
            counts.update({mark: block.count(mark) for mark in marks and marks + b"\n"})
            cells = counts[_FEED] + max((counts[mark] for mark in marks), default=0)
            limits.check_table_size(cells, 1, path)
            if line > longest:
                raise _too_long(path, counts[_FEED], longest)
        file.seek(0)
    limits.check_bytes(size, path, most)


def text(
    file: IO[bytes], path: pathlib.Path, option: str | None, notes: Notes, longest: int
) -> Iterator[bytes]:
    """A file's text in UTF-8, in blocks of whole lines that end in a line feed.

    `option` is that of --encoding. The `notes` are complete once the last block is taken.
    """
    encoding = encodings.certain(option)
    decoder = None
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    rest = bytearray()
    n_lines = 0
    fix = "copy it again, or name its encoding in --encoding"
    for block in itertools.chain(iter(functools.partial(file.read, _BLOCK), b""), [b""]):
        # ASCII is the same in all the encodings that are guessed.
        if encoding is None and (not block.isascii() or b"\0" in block):
            block += file.read(_BLOCK)
            encoding = encodings.guess(block, option, path, notes)
        with refusing((UnicodeError, LookupError), f"{path} cannot be read", fix):
            if encoding is not None and decoder is None:
                "".encode(encoding)  # Refuses the codecs that are no encodings of text.
                decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
            part = decoder.decode(block, not block) if decoder else block.decode()
        part = _without_file_marks(line_ends.decode(part, not block))
        try:
            encoded = part.replace("\0", "\udc00").encode()
        except UnicodeEncodeError as error:
            row = n_lines + part.count("\n", 0, error.start) + 1
            raise RpbError(f"{path}, row {row} is binary, or not in {encoding}: {fix}.") from None
        if len(rest) + len(encoded.partition(b"\n")[0]) >= longest:
            raise _too_long(path, n_lines, longest)
        end = encoded.rfind(_FEED) + 1
        if end:
            lines = b"".join([rest, encoded[:end]])
            rest = bytearray()
            n_lines += lines.count(_FEED)
            yield lines
        rest += encoded[end:]
    if rest:
        yield b"".join([rest, b"\n"])
    notes.form.insert(0, encodings.describe(encoding or "utf-8", option))


def _without_file_marks(part: str) -> str:
    """Files that were joined keep their byte-order marks, and DOS ends each with Ctrl-Z."""
    part = part.lstrip("\x1a\ufeff").removesuffix("\x1a")
    return part.replace("\n\x1a", "\n").replace("\n\ufeff", "\n")


def _too_long(path: pathlib.Path, lines_above: int, longest: int) -> RpbError:
    return RpbError(
        f"{path}, row {lines_above + 1} is over the limit of {longest // 2**20} MiB a line: check "
        "the file."
    )
