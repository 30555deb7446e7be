"""Regular expressions for all the ways in which a category may be written.

An encoder compares texts without case, stray spaces or the form of their accents. ONNX has no such
operation, but it has RE2. So a text is taken apart into letters and accents, and each part stands
for all the characters that fold to it.
"""

import collections
import functools
import re
import unicodedata
from collections.abc import Iterable

from rpb_jax.data.spelling import clean_text

_INVISIBLE = "\ufeff\u200b"
# All characters that fold or compose lie below this.
_CHARACTERS = 0x30000
# Ligatures overlap in a row of one letter, and the ways to cut it multiply with its length.
_LONGEST_STRETCH = 6


def pattern_of(text: str) -> str:
    """Matches the texts that an encoder takes for this one, but for those that `unsure` matches."""
    parts = _taken_apart(clean_text(text)).split(" ")
    return f"{space()}+".join(map(_word, parts))


def in_its_case(text: str) -> str:
    """Matches a tidy text with any spaces between its words, and its accents in either form."""

    def either(character: str) -> str:
        apart = "".join(map(_class, unicodedata.normalize("NFD", character)))
        return f"{space()}+" if character == " " else f"(?:{_class(character)}|{apart})"

    return "".join(map(either, text))


def any_of(patterns: Iterable[str]) -> str:
    """Matches what one of these does, between any spaces."""
    return f"{space()}*(?:{'|'.join(patterns)}){space()}*"


@functools.cache
def space() -> str:
    """Matches one character of white space."""
    return _class(c for c in map(chr, range(0x3001)) if c.isspace())


@functools.cache
def unsure() -> str:
    """Matches texts that may be a spelling which no pattern has.

    They have an invisible mark, a ligature, or accents that are not in their standard order.
    """
    last = collections.defaultdict(list)
    first = collections.defaultdict(list)
    for character in map(chr, range(_CHARACTERS)):
        apart = unicodedata.normalize("NFD", character)
        last[unicodedata.combining(apart[-1])].append(character)
        first[unicodedata.combining(apart[0])].append(character)
    # The many letters with an accent stand here once each. A larger pattern would exhaust RE2.
    pairs = []
    for rank in sorted(last):
        followers = [c for lower in first if 0 < lower < rank for c in first[lower]]
        if followers:
            pairs.append(_class(last[rank]) + _class(followers))
    marks = _class([*_INVISIBLE, "\u0345", *map(chr, range(0xFB00, 0xFB07))])
    return f"(?s:.*(?:{'|'.join([marks, *pairs])}).*)"


def _taken_apart(text: str) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFC", text).casefold())


@functools.cache
def _folding_to() -> dict[str, list[str]]:
    """For a letter, or a letter with accents, the other characters that are taken apart into it."""
    found = collections.defaultdict(list)
    for character in map(chr, range(_CHARACTERS)):
        if (apart := _taken_apart(character)) != character:
            found[apart].append(character)
    return dict(found)


@functools.lru_cache(2**16)
def _word(word: str) -> str:
    """Cut wherever no single character can stand for what lies on both sides."""
    stretches, start, reach = [], 0, 0
    for place in range(len(word)):
        if place and (place >= reach or place - start >= _LONGEST_STRETCH):
            stretches.append(word[start:place])
            start = place
        reach = max(reach, place + max(_sizes(word[place:])))
    return "".join(map(_stretch, [*stretches, word[start:]]))


def _sizes(text: str) -> list[int]:
    """How many first parts one character can stand for."""
    return [1, *(n for n in range(2, min(len(text), 4) + 1) if text[:n] in _folding_to())]


@functools.lru_cache(2**16)
def _stretch(text: str) -> str:
    if not text:
        return ""
    ways = [
        _class([*_folding_to().get(text[:n], ()), *text[:1] * (n == 1)]) + _stretch(text[n:])
        for n in _sizes(text)
    ]
    return f"(?:{'|'.join(ways)})" if ways[1:] else ways[0]


def _class(characters: Iterable[str]) -> str:
    """Matches one of these characters."""

    def written(code: int) -> str:
        return chr(code) if re.fullmatch("[A-Za-z0-9]", chr(code)) else f"\\x{{{code:x}}}"

    runs: list[list[int]] = []
    for code in sorted(set(map(ord, characters))):
        if runs and runs[-1][1] == code - 1:
            runs[-1][1] = code
        else:
            runs.append([code, code])
    if len(runs) == 1 and runs[0][0] == runs[0][1]:
        return written(runs[0][0])
    return f"[{''.join(written(a) + ('-' + written(b)) * (b > a) for a, b in runs)}]"
