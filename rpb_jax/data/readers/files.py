"""A file's bytes, unpacked and within the limits, and its text in whichever encoding it has."""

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
from rpb_jax.data.messages import Doubt, Notes, listing, refusing

# zipfile reports a password as a RuntimeError.
READ_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

# Browsers unzip a download and keep its name, so the first bytes decide.
_PACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, b"\xfd7zXZ": lzma}
_NO_DATA = re.compile(
    r"(?i)(^|/)(\.|__macosx/|(readme|licen[cs]e)[^/.]*(\.txt)?$)|(/|\.(md|pdf|names|html))$"
)
_BLOCK, _FEED = 2**20, ord("\n")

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
_CELLS_JUDGED = 200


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
    file: IO[bytes], path: pathlib.Path, encoding: str | None, notes: Notes, longest: int
) -> Iterator[bytes]:
    """A file's text in UTF-8, in blocks of whole lines that end in a line feed.

    The `notes` are complete once the last block is taken.
    """
    name, decoder, rest, n_lines = encoding, None, bytearray(), 0
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    fix = "copy it again, or name its encoding in --encoding"
    for block in itertools.chain(iter(functools.partial(file.read, _BLOCK), b""), [b""]):
        # ASCII is the same in all the encodings that are guessed.
        if not name and (not block.isascii() or b"\0" in block):
            name = _guessed_encoding(block := block + file.read(_BLOCK), path, notes)
        with refusing((UnicodeError, LookupError), f"{path} cannot be read", fix):
            if name and not decoder:
                "".encode(name)  # Refuses the codecs that are no encodings of text.
                decoder = codecs.getincrementaldecoder(name)("surrogateescape")
            part = decoder.decode(block, not block) if decoder else block.decode()
        # Files that were joined keep their byte-order marks, and DOS ends each with Ctrl-Z.
        part = line_ends.decode(part, not block).lstrip("\ufeff").replace("\n\ufeff", "\n")
        try:
            encoded = part.removesuffix("\x1a").replace("\0", "\udc00").encode()
        except UnicodeEncodeError as error:
            row = n_lines + part.count("\n", 0, error.start) + 1
            raise RpbError(f"{path}, row {row} is binary, or not in {name}: {fix}.") from None
        if len(rest) + len(encoded.partition(b"\n")[0]) >= longest:
            raise _too_long(path, n_lines, longest)
        if end := encoded.rfind(_FEED) + 1:
            lines, rest = b"".join([rest, encoded[:end]]), bytearray()
            n_lines += lines.count(_FEED)
            yield lines
        rest += encoded[end:]
    if rest:
        yield b"".join([rest, b"\n"])
    shown = (name or "utf-8").replace("_", "-").replace("utf-", "UTF-")
    is_guess = not (encoding or shown.startswith("UTF"))
    notes.form.insert(0, f"text in {shown}" + " (or say otherwise with --encoding)" * is_guess)


def _too_long(path: pathlib.Path, lines_above: int, longest: int) -> RpbError:
    return RpbError(
        f"{path}, row {lines_above + 1} is over the limit of {longest // 2**20} MiB a line: check "
        "the file."
    )


def _guessed_encoding(sample: bytes, path: pathlib.Path, notes: Notes) -> str:
    """That of the first cells in two blocks that are not ASCII. An unsure guess is a doubt."""
    if is_wide := b"\0" in sample[:_BLOCK]:
        sample = sample[:_BLOCK]
    else:
        cells = re.split(rb'[,;\t\r\n"]', sample)
        whole = cells[:-1] if len(sample) == 2 * _BLOCK else cells
        odd = list(dict.fromkeys(cell for cell in whole if not cell.isascii()))
        sample = b"\n".join([*odd[:_CELLS_JUDGED], b""])
    import chardet

    known = _WIDE_ENCODINGS if is_wide else _ENCODINGS
    guesses = chardet.detect_all(
        sample, True, include_encodings=known, compat_names=False, no_match_encoding=None
    )
    by_text: dict[str, tuple[float, str]] = {}
    for guess in guesses:
        name = guess["encoding"] or "utf-8"  # Decoding then names what is wrong.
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
