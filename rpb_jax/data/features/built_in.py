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
from typing import Any, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.data.messages import quote

MAX_SIZES = {"resizing": 1024, "hashed_ngrams": 2**20}

# The length of a row of features. Standardised arrays of a few hundred numbers are as long.
_ROW_LENGTH = 16.0


class _BuiltIn(FeatureMap):
    size: int

    def identity(self) -> dict[str, Any]:
        return {"kind": self.kind, "size": self.size} | (
            {"version": self.version} if self.version else {}
        )


class Resizing(_BuiltIn):
    """The largest central square of each picture, as bytes of shape (size, size, 3)."""

    kind = "resizing"
    takes_pictures = True

    def __init__(self, size: int) -> None:
        self.size = size
        super().__init__(self._resize, name=f"{size} by {size} pixels")

    @classmethod
    def from_flag(cls, image_size: str | None) -> Self:
        size, most = image_size or "32", MAX_SIZES[cls.kind]
        if not (size.isdecimal() and 1 <= int(size) <= most):
            raise RpbError(
                f"--image_size must be a whole number from 1 to {most:,}, not {quote(size)}."
            )
        return cls(int(size))

    def _resize(self, pictures: list[Any]) -> np.ndarray:
        from PIL import Image, ImageOps

        square, method = (self.size, self.size), Image.Resampling.BICUBIC
        return np.stack([np.asarray(ImageOps.fit(p, square, method)) for p in pictures])


class HashedNgrams(_BuiltIn):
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
        return HashedNgrams(self.size, "") if self.version else self

    def _count(self, texts: list[str]) -> np.ndarray:
        rows = np.zeros((len(texts), self.size))
        for row, text in zip(rows, texts, strict=True):
            for ngram, count in collections.Counter(_ngrams(text, bool(self.version))).items():
                bucket, negative = divmod(zlib.crc32(ngram.encode("utf-8", "surrogatepass")), 2)
                row[bucket % self.size] += (1 - 2 * negative) * (1 + math.log(count))
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        return rows * _ROW_LENGTH / np.where(lengths > 0, lengths, 1)


@functools.cache
def _token(keeps_marks: bool) -> re.Pattern[str]:
    """A word, or one other character that is no space."""
    characters = map(chr, range(0x20000 if keeps_marks else 0))
    marks = "".join(
        c for c in characters if unicodedata.category(c)[0] == "M" or c in "\u200c\u200d"
    )
    return re.compile(rf"\w[\w{marks}]*|[^\w\s]")


def _ngrams(text: str, keeps_marks: bool) -> Iterator[str]:
    words = _token(keeps_marks and not text.isascii()).findall(text.casefold())
    yield from words
    yield from map(" ".join, itertools.pairwise(words))
    # Pieces survive typos and inflection, and serve scripts that put no spaces between words.
    for word in words:
        marked = f"<{word}>"
        for length in (3, 4) if word.isascii() else (1, 2, 3, 4):
            yield from (f"#{marked[i : i + length]}" for i in range(len(marked) - length + 1))
