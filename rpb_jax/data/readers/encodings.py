"""Which encoding a text file is in: what the user says, what a run remembers, or chardet's guess.

The option --encoding is a codec's name, or `unicode,` before one. That stands for a file that is in
this code page unless it is in Unicode, and is the form in which a run remembers a code page.
"""

import pathlib
import re

from rpb_jax.data.messages import Doubt, Notes

_UNLESS_UNICODE = "unicode,"
_WESTERN = "cp1252"
_UNICODE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# A few words do not tell these from the commoner code page of their alphabet.
_EASILY_MISTAKEN = {
    **dict.fromkeys(("cp1250", "cp1254", "cp1257", "iso8859-2", "mac-roman", "cp850"), _WESTERN),
    "koi8-r": "cp1251",
}
_OTHER_ALPHABETS = ("cp1251", "cp1253", "cp1255", "cp1256")
_EAST_ASIAN = ("gb18030", "big5", "cp932", "cp949")
_CANDIDATES = (*_UNICODE, _WESTERN, *_EASILY_MISTAKEN, *_OTHER_ALPHABETS, *_EAST_ASIAN)
# Cutting at = and : too takes apart a cell's <meta charset=…>, which chardet would obey.
_BETWEEN_CELLS = re.compile(rb'[,;\t\r\n"=:]')
_CELLS_JUDGED = 200
_ASCII = bytes(range(128))


def certain(option: str | None) -> str | None:
    """The codec, if the option leaves nothing to guess."""
    return None if not option or option.startswith(_UNLESS_UNICODE) else option


def unless_unicode(option: str) -> str:
    """The option for other files from the same hands, which may well be in Unicode."""
    if certain(option) is None or _ASCII.decode(option, "replace") != _ASCII.decode():
        return option
    return _UNLESS_UNICODE + option


def guess(start: bytes, option: str | None, path: pathlib.Path, notes: Notes) -> str:
    """The codec of a text that starts so. The notes get a guessed code page, or a doubt."""
    import chardet

    cells = _cells_beyond_ascii(start)
    # In UTF-16 and UTF-32, which have bytes of 0, cells cannot be found before decoding. Otherwise
    # they stand between spaces, as the words do that chardet has learnt from.
    sample = start if b"\0" in start else b" ".join([b"", *cells, b""])
    found = chardet.detect(
        sample, include_encodings=_CANDIDATES, compat_names=False, no_match_encoding=None
    )
    codec = found["encoding"] or "utf-8"  # Decoding then names what is wrong.
    if codec.startswith("utf"):
        return codec.removesuffix("-sig")
    if option:
        return option.removeprefix(_UNLESS_UNICODE)
    if sample.decode(codec, "replace") == sample.decode(_WESTERN, "replace"):
        codec = _WESTERN
    if any(_is_in_utf_8(cell, codec) for cell in cells):
        cause = (
            f"{path} is partly in UTF-8 and partly in another encoding: save it in one, or name "
            "the one that it is in with --encoding"
        )
    elif codec in _EASILY_MISTAKEN:
        commoner = _EASILY_MISTAKEN[codec]
        cause = (
            f"{path} is not in UTF-8, and its text does not show which encoding it is in: name "
            f"that, as in --encoding={codec} or --encoding={commoner}, or save it as UTF-8"
        )
        # Only a stored run reads on in spite of a doubt.
        if "\ufffd" not in sample.decode(commoner, "replace"):
            codec = commoner
    else:
        notes.code_page = codec
        return codec
    notes.doubts.append(Doubt(cause))
    return codec


def describe(codec: str, option: str | None) -> str:
    """The phrase for the account of what was read."""
    name = codec.replace("_", "-").replace("utf-", "UTF-")
    if certain(option) or name.startswith("UTF"):
        return f"text in {name}"
    return f"text in {name} (or say otherwise with --encoding)"


def _is_in_utf_8(cell: bytes, code_page: str) -> bool:
    """Whether a cell is UTF-8 for a text that this code page or the Western one might have held."""
    text = cell.decode("utf-8", "replace")
    # Some East Asian words are valid UTF-8 by chance, and those code pages have all its letters.
    pages = [_WESTERN] if code_page in _EAST_ASIAN else [_WESTERN, code_page]
    return any(text.encode(p, "ignore").decode(p) == text for p in pages)


def _cells_beyond_ascii(start: bytes) -> list[bytes]:
    """The first different cells that show anything of the encoding."""
    *whole, last = _BETWEEN_CELLS.split(start)
    cells = list(dict.fromkeys(cell for cell in whole if not cell.isascii()))
    # The last may be cut off within a character.
    return cells[:_CELLS_JUDGED] or [last]
