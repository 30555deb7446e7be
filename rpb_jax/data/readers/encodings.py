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
    "cp1250": _WESTERN,
    "cp1254": _WESTERN,
    "cp1257": _WESTERN,
    "iso8859-2": _WESTERN,
    "mac-roman": _WESTERN,
    "cp850": _WESTERN,
    "koi8-r": "cp1251",
}
_OTHER_ALPHABETS = ("cp1251", "cp1253", "cp1255", "cp1256")
_EAST_ASIAN = ("gb18030", "big5", "cp932", "cp949")
_CANDIDATE_CODECS = (*_UNICODE, _WESTERN, *_EASILY_MISTAKEN, *_OTHER_ALPHABETS, *_EAST_ASIAN)
# Cutting at = and : too takes apart a cell's <meta charset=…>, which chardet would obey.
_BETWEEN_CELLS = re.compile(rb'[,;\t\r\n"=:]')
_CELLS_JUDGED = 200
_ALL_OF_ASCII = bytes(range(128))


def get_certain_codec(option: str | None) -> str | None:
    """Returns the codec that --encoding names, or None if it leaves something to guess."""
    if not option or option.startswith(_UNLESS_UNICODE):
        return None
    return option


def prefer_unicode(option: str) -> str:
    """Puts `unicode,` before a codec, for other files of the same user, which may be in Unicode.

    An option that has it already stays, and so does a codec that does not extend ASCII.
    """
    if get_certain_codec(option) is None:
        return option
    extends_ascii = _ALL_OF_ASCII.decode(option, "replace") == _ALL_OF_ASCII.decode()
    return _UNLESS_UNICODE + option if extends_ascii else option


def guess_codec(start: bytes, option: str | None, path: pathlib.Path, notes: Notes) -> str:
    """Guesses the codec of a text from its first bytes that are not plain ASCII.

    Args:
      start: Those bytes.
      option: None, or `unicode,` and the code page to take if the text is not in Unicode.
      path: The file, for messages.
      notes: Gets the guessed code page, or a reason to refuse if the guess cannot be trusted.
    """
    import chardet

    cells = _find_non_ascii_cells(start)
    # In UTF-16 and UTF-32, which have bytes of 0, cells cannot be found before decoding. Otherwise
    # they stand between spaces, as the words do that chardet has learnt from.
    sample = start if b"\0" in start else b" ".join([b"", *cells, b""])
    detected = chardet.detect(
        sample, include_encodings=_CANDIDATE_CODECS, compat_names=False, no_match_encoding=None
    )
    codec = detected["encoding"] or "utf-8"  # Decoding then names what is wrong.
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
        notes.doubts.append(Doubt(cause))
        return codec
    if codec in _EASILY_MISTAKEN:
        commoner = _EASILY_MISTAKEN[codec]
        cause = (
            f"{path} is not in UTF-8, and its text does not show which encoding it is in: name "
            f"that, as in --encoding={codec} or --encoding={commoner}, or save it as UTF-8"
        )
        notes.doubts.append(Doubt(cause))
        # Only a stored run reads on in spite of a doubt.
        is_readable_as_commoner = "\ufffd" not in sample.decode(commoner, "replace")
        return commoner if is_readable_as_commoner else codec
    notes.code_page = codec
    return codec


def describe_encoding(codec: str, option: str | None) -> str:
    """Names a file's encoding for the account of what was read."""
    name = codec.replace("_", "-").replace("utf-", "UTF-")
    if get_certain_codec(option) or name.startswith("UTF"):
        return f"text in {name}"
    return f"text in {name} (or say otherwise with --encoding)"


def _is_in_utf_8(cell: bytes, code_page: str) -> bool:
    """Whether a cell is UTF-8 for a text that this code page or the Western one might have held."""
    text = cell.decode("utf-8", "replace")
    # Some East Asian words are valid UTF-8 by chance, and those code pages have all its letters.
    pages = [_WESTERN] if code_page in _EAST_ASIAN else [_WESTERN, code_page]
    return any(text.encode(page, "ignore").decode(page) == text for page in pages)


def _find_non_ascii_cells(start: bytes) -> list[bytes]:
    """Returns the first different cells that show anything of the encoding."""
    # The last cell may be cut off within a character, so it serves only if no other does.
    *complete, last = _BETWEEN_CELLS.split(start)
    cells = list(dict.fromkeys(cell for cell in complete if not cell.isascii()))
    return cells[:_CELLS_JUDGED] if cells else [last]
