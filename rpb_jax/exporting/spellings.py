"""Regular expressions for all the ways in which a category may be written.

An encoder compares texts without regard to case, stray spaces or the Unicode form of accents. ONNX
has no such operation, but it has RE2's regular expressions. So a text is case-folded and decomposed
into letters and accents, and each piece becomes a class of all the characters that fold to it.
"""

import collections
import functools
import re
import unicodedata
from collections.abc import Iterable

from rpb_jax.data.spelling import clean_text

_INVISIBLE_MARKS = "\ufeff\u200b"
# An accent that case folding turns into a letter.
_IOTA_SUBSCRIPT = "\u0345"
_LATIN_LIGATURES = [chr(code) for code in range(0xFB00, 0xFB07)]
_LAST_SPACE_CODE = 0x3000
# All characters that fold or compose lie below this code point.
_CODE_LIMIT = 0x30000
# The most letters and accents that a single character decomposes into.
_LONGEST_DECOMPOSITION = 4
# Ligatures overlap in a run of one letter, and the ways to cut it multiply with its length.
_LONGEST_STRETCH = 6


def make_spelling_pattern(text: str) -> str:
    """A pattern for the spellings that an encoder reads as this text, without outer spaces.

    It may miss those that `make_unsure_pattern` matches.
    """
    words = _fold_and_decompose(clean_text(text)).split(" ")
    return f"{_make_space_pattern()}+".join(_make_word_pattern(word) for word in words)


def make_same_case_pattern(text: str) -> str:
    """A pattern for a tidy text in its own case, with any spaces and accents in either form."""
    patterns = []
    for character in text:
        if character == " ":
            patterns.append(f"{_make_space_pattern()}+")
            continue
        pieces = unicodedata.normalize("NFD", character)
        decomposed = "".join(_make_character_class(piece) for piece in pieces)
        patterns.append(f"(?:{_make_character_class(character)}|{decomposed})")
    return "".join(patterns)


def join_alternatives(patterns: Iterable[str]) -> str:
    """A pattern for what any of these matches, with any spaces before and after it."""
    space = _make_space_pattern()
    return f"{space}*(?:{'|'.join(patterns)}){space}*"


@functools.cache
def make_unsure_pattern() -> str:
    """A pattern for texts that may spell a category in a way that its own pattern misses.

    They hold an invisible mark, a ligature, or accents that are not in Unicode's canonical order,
    which is by rising combining class.
    """
    by_last_class = collections.defaultdict(list)
    by_first_class = collections.defaultdict(list)
    for character in map(chr, range(_CODE_LIMIT)):
        pieces = unicodedata.normalize("NFD", character)
        by_last_class[unicodedata.combining(pieces[-1])].append(character)
        by_first_class[unicodedata.combining(pieces[0])].append(character)

    marks = _make_character_class([*_INVISIBLE_MARKS, _IOTA_SUBSCRIPT, *_LATIN_LIGATURES])
    alternatives = [marks]
    # The many letters with an accent stand here once each. A larger pattern would exhaust RE2.
    for last_class, characters in sorted(by_last_class.items()):
        lower_accents = []
        for first_class, accents in by_first_class.items():
            if 0 < first_class < last_class:
                lower_accents += accents
        if lower_accents:
            out_of_order = _make_character_class(characters) + _make_character_class(lower_accents)
            alternatives.append(out_of_order)
    return f"(?s:.*(?:{'|'.join(alternatives)}).*)"


@functools.cache
def _make_space_pattern() -> str:
    """A pattern for one character of white space."""
    characters = map(chr, range(_LAST_SPACE_CODE + 1))
    return _make_character_class(character for character in characters if character.isspace())


def _fold_and_decompose(text: str) -> str:
    """The text without case, and with each accent as a character of its own."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFC", text).casefold())


@functools.cache
def _group_by_folded_form() -> dict[str, list[str]]:
    """For each folded form, the other characters that fold to it: "ss" has "ß", for example."""
    characters_of = collections.defaultdict(list)
    for character in map(chr, range(_CODE_LIMIT)):
        folded_form = _fold_and_decompose(character)
        if folded_form != character:
            characters_of[folded_form].append(character)
    return dict(characters_of)


@functools.lru_cache(2**16)
def _make_word_pattern(word: str) -> str:
    """A pattern for all spellings of a folded and decomposed word.

    To keep it small, the word is cut into stretches wherever no single character can stand for
    pieces on both sides of the cut.
    """
    stretches = []
    start = 0
    # Where the pieces end that some character from an earlier position can stand for.
    reach = 0
    for position in range(len(word)):
        should_cut = position >= reach or position - start >= _LONGEST_STRETCH
        if position > 0 and should_cut:
            stretches.append(word[start:position])
            start = position
        reach = max(reach, position + max(_list_prefix_lengths(word[position:])))
    stretches.append(word[start:])
    return "".join(_make_stretch_pattern(stretch) for stretch in stretches)


def _list_prefix_lengths(text: str) -> list[int]:
    """The lengths of those prefixes of a folded text that one character can stand for."""
    longest = min(len(text), _LONGEST_DECOMPOSITION)
    folded_forms = _group_by_folded_form()
    return [1, *(length for length in range(2, longest + 1) if text[:length] in folded_forms)]


@functools.lru_cache(2**16)
def _make_stretch_pattern(text: str) -> str:
    """A pattern for all spellings of a short folded text: each first character, then the rest."""
    if not text:
        return ""
    alternatives = []
    for length in _list_prefix_lengths(text):
        prefix = text[:length]
        characters = list(_group_by_folded_form().get(prefix, ()))
        if length == 1:
            characters.append(prefix)
        rest = _make_stretch_pattern(text[length:])
        alternatives.append(_make_character_class(characters) + rest)
    if len(alternatives) == 1:
        return alternatives[0]
    return f"(?:{'|'.join(alternatives)})"


def _make_character_class(characters: Iterable[str]) -> str:
    """A pattern for one of these characters, with consecutive ones written as ranges."""
    codes = sorted({ord(character) for character in characters})
    if len(codes) == 1:
        return _escape_code_point(codes[0])
    ranges: list[range] = []
    for code in codes:
        if ranges and ranges[-1].stop == code:
            ranges[-1] = range(ranges[-1].start, code + 1)
        else:
            ranges.append(range(code, code + 1))
    written = []
    for consecutive in ranges:
        written.append(_escape_code_point(consecutive[0]))
        if len(consecutive) > 1:
            written.append(f"-{_escape_code_point(consecutive[-1])}")
    return f"[{''.join(written)}]"


def _escape_code_point(code: int) -> str:
    """A character as RE2 reads it literally."""
    is_letter_or_digit = re.fullmatch("[A-Za-z0-9]", chr(code))
    return chr(code) if is_letter_or_digit else f"\\x{{{code:x}}}"
