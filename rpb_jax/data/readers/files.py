"""Opening files that may be compressed."""

import bz2
import gzip
import lzma
import pathlib
import re
import zipfile
import zlib
from typing import IO, cast

from rpb_jax.data.messages import listing
from rpb_jax.errors import RpbError

# zipfile reports a password as a RuntimeError.
READ_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

_HIDDEN = re.compile(r"(^|/)(\.|__macosx/)|(/|\.(md|pdf|names|html))$")
# What may be a note, and what is one even if no other file is left.
_NOTES = (r"(^|/)(readme|licen[cs]e)", r"(^|/)(readme|licen[cs]e)(\.txt)?$")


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
