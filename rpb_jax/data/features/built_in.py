"""The feature maps that pictures and texts get when there is no backbone. They have no weights.

Stored runs rely on what these compute, so a change needs a new version.
"""

import collections
import functools
import itertools
import math
import re
import unicodedata
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.data.messages import quote

if TYPE_CHECKING:
    from PIL.Image import Image

# By kind, the largest `size`.
MAX_SIZES = {"resizing": 1024, "hashed_ngrams": 2**20}

_DEFAULT_IMAGE_SIZE = "32"
# The norm of a text's features. Standardised arrays of a few hundred numbers are as long.
_ROW_LENGTH = 16.0
# Combining marks are looked for in Unicode's first two planes.
_CODE_POINTS_SEARCHED = 0x20000
_ZERO_WIDTH_JOINERS = "\u200c\u200d"


class _BuiltInMap(FeatureMap):
    """A feature map that is fully known by its kind, its size and its version."""

    size: int

    def identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {"kind": self.kind, "size": self.size}
        if self.version:
            identity["version"] = self.version
        return identity


class Resizing(_BuiltInMap):
    """The largest central square of each picture, as bytes of shape (size, size, 3)."""

    kind = "resizing"
    takes_pictures = True

    def __init__(self, size: int) -> None:
        self.size = size
        super().__init__(self._resize, name=f"{size} by {size} pixels")

    @classmethod
    def from_flag(cls, image_size: str | None) -> Self:
        """Makes the map for the option --image_size, which may be None."""
        size = image_size or _DEFAULT_IMAGE_SIZE
        most = MAX_SIZES[cls.kind]
        if not size.isdecimal() or not 1 <= int(size) <= most:
            raise RpbError(
                f"--image_size must be a whole number from 1 to {most:,}, not {quote(size)}."
            )
        return cls(int(size))

    def _resize(self, pictures: "list[Image]") -> np.ndarray:
        """Crops each picture to its central square and resizes it, and stacks them all."""
        from PIL import ImageOps
        from PIL.Image import Resampling

        square = (self.size, self.size)
        resized = [ImageOps.fit(picture, square, Resampling.BICUBIC) for picture in pictures]
        return np.stack([np.asarray(picture) for picture in resized])


class HashedNgrams(_BuiltInMap):
    """Counts of a text's words, pairs of words and pieces of words, hashed into `size` buckets.

    There is no vocabulary, so nothing is fitted. Each n-gram has a sign of its own, which lets
    those that share a bucket cancel on average (Weinberger et al., 2009). Without a version,
    as in format 2, a word ends at each combining mark, such as a vowel of Hindi or Tamil.
    """

    kind = "hashed_ngrams"
    is_cached = False  # Its rows are large and quick to compute.

    def __init__(self, size: int = 4096, version: str = "2") -> None:
        self.size = size
        super().__init__(self._count, name="hashed n-grams", version=version)

    def _as_in_format_2(self) -> "HashedNgrams":
        return HashedNgrams(self.size, version="") if self.version else self

    def _count(self, texts: list[str]) -> np.ndarray:
        """Adds ±(1 + log count) to each n-gram's bucket, and scales all rows to one length."""
        rows = np.zeros((len(texts), self.size))
        for row, text in zip(rows, texts, strict=True):
            counts = collections.Counter(_extract_ngrams(text, keeps_marks=bool(self.version)))
            for ngram, count in counts.items():
                # The hash's last bit gives the sign, and its other bits the bucket.
                bucket, is_negative = divmod(zlib.crc32(ngram.encode("utf-8", "surrogatepass")), 2)
                weight = 1 + math.log(count)
                row[bucket % self.size] += -weight if is_negative else weight
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        return rows * _ROW_LENGTH / np.where(lengths > 0, lengths, 1)


def _extract_ngrams(text: str, *, keeps_marks: bool) -> Iterator[str]:
    """Yields a text's words in lower case, its pairs of neighbouring words, and pieces of words.

    With `keeps_marks`, a combining mark belongs to its word, and does not end it.
    """
    # The pattern with marks takes long to make, and ASCII has none.
    token = _compile_token_pattern(keeps_marks and not text.isascii())
    words = token.findall(text.casefold())
    yield from words
    yield from map(" ".join, itertools.pairwise(words))
    # Pieces survive typos and inflection, and serve scripts that put no spaces between words.
    for word in words:
        bracketed = f"<{word}>"
        piece_lengths = (3, 4) if word.isascii() else (1, 2, 3, 4)
        for length in piece_lengths:
            for start in range(len(bracketed) - length + 1):
                yield f"#{bracketed[start : start + length]}"


@functools.cache
def _compile_token_pattern(keeps_marks: bool) -> re.Pattern[str]:
    """Compiles the pattern of a word, or of one other character that is no space."""
    marks = ""
    if keeps_marks:
        marks = "".join(filter(_is_mark_within_word, map(chr, range(_CODE_POINTS_SEARCHED))))
    return re.compile(rf"\w[\w{marks}]*|[^\w\s]")


def _is_mark_within_word(character: str) -> bool:
    return unicodedata.category(character)[0] == "M" or character in _ZERO_WIDTH_JOINERS
