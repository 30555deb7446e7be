"""One column as its source holds it, in Arrow, and the different texts that its cells spell.

Arrow is imported where it is used, so that arrays do not wait for it. Its arrays are made from
buffers and read by DLPack, since its own conversions import pandas, which takes longer than
reading most files.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rpb_jax.base.errors import encodable
from rpb_jax.data import dates, labels
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import quote, refusing
from rpb_jax.data.spelling import clean_text, number_text

# Among texts, a cell that its source stores as a number starts with this, which no text file has.
# Its point is Python's and not the user's, so --decimal must not apply to it.
STORED_NUMBER = "\0"

_EXCEL_TEXT = re.compile(r'="(.*)"')


def cell_text(value: object) -> str:
    """A Python value as a cell among texts; a missing one is empty."""
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else STORED_NUMBER + number_text(float(str(value)))
    return "" if value is None else encodable(str(value))


def text_array(texts: Sequence[str]) -> Any:
    import pyarrow as pa

    pieces = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, pieces)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(pieces))]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers)


def as_arrow(values: np.ndarray) -> Any:
    """A vector of positions or of truth values, to take or filter Arrow's arrays with."""
    import pyarrow as pa

    content = np.packbits(values, bitorder="little") if values.dtype == bool else values
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(content)])


def without_views(column: Any) -> Any:
    """An Arrow column, with views of texts or bytes made plain: Arrow cannot take their rows."""
    import pyarrow as pa

    if column.type == pa.string_view():
        return column.cast(pa.large_string())
    if column.type == pa.binary_view():
        return column.cast(pa.large_binary())
    return column


def as_numpy(values: Any) -> np.ndarray:
    """An Arrow array of numbers, none of which is missing."""
    return np.concatenate([np.from_dlpack(part) for part in getattr(values, "chunks", [values])])


def matching(texts: Any, pattern: str) -> np.ndarray:
    """Which of an Arrow array's texts are of this form as a whole."""
    import pyarrow.compute as pc

    found = pc.match_substring_regex(texts, f"^(?:{pattern})$")
    return as_numpy(pc.and_kleene(found, found.is_valid()).cast("int8")) > 0


def tidied(text: str) -> str:
    """A cell without stray spaces, and without the ="…" that makes Excel keep it as a text."""
    return match[1] if (match := _EXCEL_TEXT.fullmatch(text := clean_text(text))) else text


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """A column that is not parsed.

    Attributes:
      name: As the source spells it.
      values: An Arrow array.
      source: The file's name, for messages.
      row_numbers: The rows as the user counts them, for messages.
      is_typed: The source has types and missing values of its own, so its texts mean what they say.
    """

    name: str
    values: Any
    source: str
    row_numbers: np.ndarray
    is_typed: bool

    def at(self, rows: slice) -> "Cells":
        numbers = self.row_numbers[rows]
        return Cells(self.name, self.values[rows], self.source, numbers, self.is_typed)

    def place(self, row: int | np.integer) -> str:
        return f"{self.source}, row {self.row_numbers[row]}, column {quote(self.name)}"

    @functools.cached_property
    def kind(self) -> str:
        """What the source stores, as codes or not. Whatever is of no other kind is "text"."""
        import pyarrow as pa

        stored = getattr(self.values.type, "value_type", self.values.type)
        kinds = ("integer", "floating", "decimal", "boolean", "duration")
        return next((kind for kind in kinds if getattr(pa.types, f"is_{kind}")(stored)), "text")

    @property
    def holds_numbers(self) -> bool:
        """Whether the source stores numbers here, which have no spelling of their own."""
        return self.kind in ("integer", "floating", "decimal")

    def distinct(self) -> Coded:
        """The different cells as Arrow's texts, in order of appearance."""
        import pyarrow as pa

        values, known = self.values, None
        problem = f"{self.source}: column {quote(self.name)} has the type {values.type}"
        with refusing((pa.ArrowException,), problem, "convert it or pass --ignore_columns"):
            if pa.types.is_dictionary(values.type):
                known = (values := values.unify_dictionaries()).chunk(0).dictionary
                values = pa.chunked_array([chunk.indices for chunk in values.chunks])
            else:
                values = values.cast(pa.large_string())
            chunks = [c for c in values.dictionary_encode(null_encoding="encode").chunks if len(c)]
            found = chunks[-1].dictionary if known is None else known.take(chunks[-1].dictionary)
            codes = np.concatenate([as_numpy(chunk.indices) for chunk in chunks])
            return Coded(found.cast(pa.large_string()), codes)

    def texts(self, distinct: Any) -> list[str]:
        """Some of the `distinct` cells in Python. Those that are stored as fractions are marked."""
        texts = [text or "" for text in distinct.to_pylist()]
        if self.kind == "floating":
            return [cell_text(float(text or "nan")) for text in texts]
        return (
            [text and STORED_NUMBER + text for text in texts] if self.kind == "decimal" else texts
        )

    @property
    def are_few(self) -> bool:
        """Whether Python is done with them before one of Arrow's kernels has started."""
        return len(self.values) <= 100

    @functools.cached_property
    def coded(self) -> Coded:
        """The `texts` of all `distinct` cells."""
        if self.are_few and "string" in str(self.values.type):
            return labels.coded([text or "" for text in self.values.to_pylist()])
        distinct, which = self.distinct()
        return Coded(self.texts(distinct), which)

    @property
    def written(self) -> Coded:
        """The cells exactly as the source holds them; "" for a missing one."""
        texts, which = self.coded
        return Coded(tuple(text.removeprefix(STORED_NUMBER) for text in texts), which)

    @functools.cached_property
    def spelled(self) -> Coded:
        """The same without what a file adds: stray spaces, and its own way to write a time."""
        texts, which = self.written
        tidy = texts if self.is_typed else map(tidied, texts)
        return Coded(tuple(map(dates.plain_time, tidy)), which)
