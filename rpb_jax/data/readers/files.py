"""A file's bytes, unpacked and within the limits, and its text."""

import bz2
import codecs
import collections
import contextlib
import gzip
import io
import lzma
import os
import pathlib
import re
import zipfile
import zlib
from collections.abc import Iterator
from types import ModuleType
from typing import IO, NamedTuple

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.messages import Notes, itemize, refuse_on
from rpb_jax.data.readers import encodings

# zipfile reports a password as a RuntimeError.
READ_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

# Browsers unzip a download and keep its name, so a pattern for the first bytes decides.
_COMPRESSORS: dict[bytes, ModuleType] = {
    b"\x1f\x8b": gzip,
    rb"BZh\d1AY&SY": bz2,
    b"\xfd7zXZ": lzma,
}
_SIGNATURE_BYTES = 10
# What an archive may hold beside its table.
_NO_DATA = re.compile(
    r"(?i)(^|/)(\.|__macosx/)"  # hidden files
    r"|(^|/)(readme|licen[cs]e)[^/.]*(\.txt)?$"
    r"|\.(md|pdf|names|html)$"  # other documentation
    r"|/$"  # folders
)
_READ_BLOCK_BYTES = 2**20
_LINE_FEED = ord("\n")
_ENCODING_FIX = "copy it again, or name its encoding in --encoding"


class FileLimits(NamedTuple):
    """What a file of some format may unpack to.

    Attributes:
      most_bytes: The limit on its size.
      most_line_bytes: The limit on the length of a line.
      separators: The commonest of these bytes, and each line's end, counts as a cell of a table.
        Without any, cells are not counted.
    """

    most_bytes: float
    most_line_bytes: int
    separators: bytes


@contextlib.contextmanager
def open_unpacked(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """Opens a file, a compressed file's content, or the one data file in a .zip archive."""
    with open(path, "rb") as file:
        compressor = _detect_compressor(file)
        if path.suffix.lower() == ".zip":
            archive = zipfile.ZipFile(_buffer_if_small(file, path))
            yield archive.open(_find_data_member(archive, path))
        elif compressor is not None:
            yield compressor.open(_buffer_if_small(file, path))
        else:
            yield file


def _detect_compressor(file: IO[bytes]) -> ModuleType | None:
    """Returns the module that unpacks a file, or None for a plain file, and rewinds the file."""
    start = file.read(_SIGNATURE_BYTES)
    file.seek(0)
    for signature, module in _COMPRESSORS.items():
        if re.match(signature, start):
            return module
    return None


def _buffer_if_small(file: IO[bytes], path: pathlib.Path) -> IO[bytes]:
    """Reads a compressed file into memory unless it is large, since it is unpacked twice."""
    n_known_cells = 0  # Nothing is read yet, so only its bytes can make it large.
    if limits.is_large(n_known_cells, path.stat().st_size):
        return file
    return io.BytesIO(file.read())


def _find_data_member(archive: zipfile.ZipFile, path: pathlib.Path) -> str:
    """Returns the name of the only file in an archive that may be data, or refuses the archive."""
    names = [name for name in archive.namelist() if not _NO_DATA.search(name)]
    if len(names) != 1:
        raise RpbError(
            f"{path} holds {itemize(names, most=4) or 'no data'}, and only an archive of one "
            "table is read: unpack it, and name a file or folder in --dataset."
        )
    return names[0]


def check_file_size(file: IO[bytes], path: pathlib.Path, allowed: FileLimits) -> None:
    """Refuses a file from `open_unpacked` that is over the limits.

    A small compressed file may unpack to more than memory holds. So it is unpacked once without
    being kept, and then rewound.
    """
    is_plain = isinstance(file, io.BufferedReader)
    size = os.fstat(file.fileno()).st_size if is_plain else _measure_content(file, path, allowed)
    limits.check_bytes(size, path, allowed.most_bytes)


def _measure_content(file: IO[bytes], path: pathlib.Path, allowed: FileLimits) -> int:
    """Counts a file's bytes until they exceed the limit. Refuses too many cells or a long line."""
    counted_bytes = {*allowed.separators, _LINE_FEED} if allowed.separators else set()
    counts: collections.Counter[int] = collections.Counter()
    size = 0
    line_length = 0  # It counts whole blocks only, which is exact enough.
    while size <= allowed.most_bytes:
        block = file.read(_READ_BLOCK_BYTES)
        if not block:
            break
        size += len(block)
        for byte in counted_bytes:
            counts[byte] += block.count(byte)
        n_lines = counts[_LINE_FEED]
        n_separators = max((counts[byte] for byte in allowed.separators), default=0)
        limits.check_table_size(rows=n_lines + n_separators, columns=1, where=path)

        has_line_end = b"\n" in block or b"\r" in block
        line_length = 0 if has_line_end else line_length + len(block)
        if line_length > allowed.most_line_bytes:
            raise _make_long_line_error(path, n_lines, allowed.most_line_bytes)
    file.seek(0)
    return size


def read_text_blocks(
    file: IO[bytes], path: pathlib.Path, option: str | None, notes: Notes, longest: int
) -> Iterator[bytes]:
    """Yields a file's text in UTF-8, in blocks of whole lines that each end in a line feed.

    Args:
      file: The open file.
      path: Its name, for messages.
      option: That of --encoding. What it leaves open is guessed.
      notes: Is told the encoding and any doubt about it, by the time the last block is taken.
      longest: The limit on the bytes of a line.
    """
    codec = encodings.get_certain_codec(option)
    decoder = None
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished_line = bytearray()
    n_lines = 0
    is_at_end = False
    while not is_at_end:
        block = file.read(_READ_BLOCK_BYTES)
        is_at_end = not block

        # ASCII is the same in all the encodings that are guessed, so the guess waits for more.
        if codec is None and (not block.isascii() or b"\0" in block):
            block += file.read(_READ_BLOCK_BYTES)
            codec = encodings.guess_codec(block, option, path, notes)
        with refuse_on((UnicodeError, LookupError), f"{path} cannot be read", _ENCODING_FIX):
            if codec is not None and decoder is None:
                decoder = _make_decoder(codec)
            decoded = decoder.decode(block, is_at_end) if decoder else block.decode()
        decoded = _strip_file_marks(line_ends.decode(decoded, is_at_end))
        encoded = _encode_or_refuse(decoded, codec, path, n_lines)

        rest_of_line, _, _ = encoded.partition(b"\n")
        if len(unfinished_line) + len(rest_of_line) >= longest:
            raise _make_long_line_error(path, n_lines, longest)
        end_of_lines = encoded.rfind(_LINE_FEED) + 1
        if end_of_lines > 0:
            lines = b"".join([unfinished_line, encoded[:end_of_lines]])
            unfinished_line = bytearray()
            n_lines += lines.count(_LINE_FEED)
            yield lines
        unfinished_line += encoded[end_of_lines:]
    if unfinished_line:
        yield b"".join([unfinished_line, b"\n"])
    notes.form.insert(0, encodings.describe_encoding(codec or "utf-8", option))


def _make_decoder(codec: str) -> codecs.IncrementalDecoder:
    """Makes a decoder that turns undecodable bytes into surrogates, so that their line is found."""
    "".encode(codec)  # Raises for the codecs that are no encodings of text.
    return codecs.getincrementaldecoder(codec)("surrogateescape")


def _encode_or_refuse(decoded: str, codec: str | None, path: pathlib.Path, n_lines: int) -> bytes:
    """Encodes text in UTF-8, or refuses the line of its first undecodable byte or byte of 0.

    `n_lines` is the number of the file's lines above this text.
    """
    try:
        # Undecodable bytes have become surrogates, which UTF-8 cannot encode. So does a 0 here.
        return decoded.replace("\0", "\udc00").encode()
    except UnicodeEncodeError as error:
        row = n_lines + decoded.count("\n", 0, error.start) + 1
        raise RpbError(
            f"{path}, row {row} is binary, or not in {codec}: {_ENCODING_FIX}."
        ) from None


def _strip_file_marks(decoded: str) -> str:
    """Removes byte-order marks and DOS's final Ctrl-Z, also between files that were joined."""
    decoded = decoded.lstrip("\x1a\ufeff").removesuffix("\x1a")
    return decoded.replace("\n\x1a", "\n").replace("\n\ufeff", "\n")


def _make_long_line_error(path: pathlib.Path, lines_above: int, longest: int) -> RpbError:
    return RpbError(
        f"{path}, row {lines_above + 1} is over the limit of {longest // 2**20} MiB a line: check "
        "the file."
    )
