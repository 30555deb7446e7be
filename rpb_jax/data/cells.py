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
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from rpb_jax.base.errors import make_encodable
from rpb_jax.data import dates, labels
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import quote, refuse_on
from rpb_jax.data.spelling import clean_text, format_exactly

if TYPE_CHECKING:
    import pyarrow as pa

ArrowColumn: TypeAlias = "pa.Array | pa.ChunkedArray"

# Among texts, a cell that its source stores as a number starts with this, which no text file has.
# Its point is Python's and not the user's, so --decimal must not apply to it.
STORED_NUMBER = "\0"

# Excel keeps ="007" as the text 007.
_TEXT_AS_FORMULA = re.compile(r'="(.*)"')
# Python is done with this many cells before one of Arrow's kernels has started.
_MOST_CELLS_FOR_PYTHON = 100


def format_cell(value: object) -> str:
    """Turns a Python value into a cell of a column of texts.

    A missing value becomes "", and a float gets the prefix `STORED_NUMBER`.
    """
    if value is None:
        return ""
    if not isinstance(value, float | np.floating):
        return make_encodable(str(value))
    if math.isnan(value):
        return ""
    # By way of its digits, 0.1 in float32 is 0.1.
    return STORED_NUMBER + format_exactly(float(str(value)))


def make_text_array(texts: Sequence[str]) -> "pa.LargeStringArray":
    """Makes an Arrow array of texts. Unlike `pyarrow.array`, it does not import pandas."""
    import pyarrow as pa

    pieces = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, pieces)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(pieces))]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers)


def as_arrow(values: np.ndarray) -> "pa.Array":
    """Converts a contiguous vector of positions or truth values, for Arrow's `take` or `filter`."""
    import pyarrow as pa

    content = np.packbits(values, bitorder="little") if values.dtype == bool else values
    arrow_type = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(arrow_type, len(values), [None, pa.py_buffer(content)])


def as_numpy(values: ArrowColumn) -> np.ndarray:
    """Converts an Arrow array of numbers, none of which may be missing."""
    chunks = getattr(values, "chunks", [values])
    return np.concatenate([np.from_dlpack(chunk) for chunk in chunks])


def replace_view_type(arrow_type: "pa.DataType") -> "pa.DataType":
    """Replaces Arrow's `string_view` and `binary_view` by plain types. Other types stay.

    Arrow can neither take rows of a view nor cast codes to one.
    """
    import pyarrow as pa

    if arrow_type == pa.string_view():
        return pa.large_string()
    if arrow_type == pa.binary_view():
        return pa.large_binary()
    return arrow_type


def cast_views(column: ArrowColumn) -> ArrowColumn:
    """Casts a column of `string_view` or `binary_view` to a plain type. Others stay as they are."""
    plain_type = replace_view_type(column.type)
    return column if plain_type == column.type else column.cast(plain_type)


def match_fully(texts: ArrowColumn, pattern: str) -> np.ndarray:
    """Marks the texts that an RE2 pattern matches from start to end. A null matches nothing."""
    import pyarrow.compute as pc

    matches = pc.match_substring_regex(texts, f"^(?:{pattern})$")
    without_nulls = pc.and_kleene(matches, matches.is_valid())
    return as_numpy(without_nulls.cast("int8")) > 0


def tidy_cell(text: str) -> str:
    """Strips a cell of stray spaces, and of the ="…" that makes Excel keep it as a text."""
    text = clean_text(text)
    formula = _TEXT_AS_FORMULA.fullmatch(text)
    return formula[1] if formula else text


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """A column that is not parsed yet.

    Attributes:
      name: As the source spells it.
      values: The cells.
      source: The file's name, for messages.
      row_numbers: The rows as the user counts them, for messages.
      is_typed: The source has types and missing values of its own, so its texts mean what they say.
    """

    name: str
    values: "pa.ChunkedArray"
    source: str
    row_numbers: np.ndarray
    is_typed: bool

    def slice_rows(self, rows: slice) -> "Cells":
        numbers = self.row_numbers[rows]
        return Cells(self.name, self.values[rows], self.source, numbers, self.is_typed)

    def describe_place(self, row: int | np.integer) -> str:
        """Names the file, row and column of the cell at a position, for a message."""
        return f"{self.source}, row {self.row_numbers[row]}, column {quote(self.name)}"

    @property
    def value_type(self) -> "pa.DataType":
        """The Arrow type of the cells, whether or not they are stored as codes."""
        return getattr(self.values.type, "value_type", self.values.type)

    @functools.cached_property
    def kind(self) -> str:
        """One of "integer", "floating", "decimal", "boolean" and "duration", or else "text"."""
        import pyarrow as pa

        tests = {
            "integer": pa.types.is_integer,
            "floating": pa.types.is_floating,
            "decimal": pa.types.is_decimal,
            "boolean": pa.types.is_boolean,
            "duration": pa.types.is_duration,
        }
        value_type = self.value_type
        for kind, is_of_kind in tests.items():
            if is_of_kind(value_type):
                return kind
        return "text"

    @property
    def holds_numbers(self) -> bool:
        """Whether the source stores numbers here, which have no spelling of their own."""
        return self.kind in ("integer", "floating", "decimal")

    @property
    def are_few(self) -> bool:
        """Whether Python reads these cells faster than Arrow would."""
        return len(self.values) <= _MOST_CELLS_FOR_PYTHON

    def find_distinct(self) -> Coded:
        """Finds the different cells, as an Arrow array of texts in the order of their appearance.

        A null is one of them. A column whose type has no text is refused.
        """
        import pyarrow as pa

        problem = f"{self.source}: column {quote(self.name)} has the type {self.values.type}"
        with refuse_on((pa.ArrowException,), problem, "convert it or pass --ignore_columns"):
            if not pa.types.is_dictionary(self.values.type):
                return _encode_by_appearance(self.values.cast(pa.large_string()))
            # The source's own codes may be in any order, and some may be unused.
            unified = self.values.unify_dictionaries()
            dictionary = unified.chunk(0).dictionary
            source_codes = pa.chunked_array([chunk.indices for chunk in unified.chunks])
            used_codes, codes = _encode_by_appearance(source_codes)
            return Coded(dictionary.take(used_codes).cast(pa.large_string()), codes)

    def convert_to_texts(self, distinct: "pa.Array") -> list[str]:
        """Converts some of its distinct cells to Python's texts, with "" for a missing one.

        Floats and decimals get the prefix `STORED_NUMBER`.
        """
        texts = [text or "" for text in distinct.to_pylist()]
        if self.kind == "floating":
            return [format_cell(float(text or "nan")) for text in texts]
        if self.kind == "decimal":
            return [STORED_NUMBER + text if text else "" for text in texts]
        return texts

    @functools.cached_property
    def marked_texts(self) -> Coded:
        """The different cells as texts, of which floats and decimals start with `STORED_NUMBER`."""
        if self.are_few and "string" in str(self.values.type):
            return labels.encode_distinct([text or "" for text in self.values.to_pylist()])
        distinct, codes = self.find_distinct()
        return Coded(self.convert_to_texts(distinct), codes)

    @property
    def written_texts(self) -> Coded:
        """The different cells exactly as the source holds them; "" for a missing one."""
        texts, codes = self.marked_texts
        return Coded(tuple(text.removeprefix(STORED_NUMBER) for text in texts), codes)

    @functools.cached_property
    def tidy_texts(self) -> Coded:
        """The cells without what a file adds: stray spaces, and its own way to write a time.

        So one text may stand under several codes.
        """
        texts, codes = self.written_texts
        if not self.is_typed:
            texts = map(tidy_cell, texts)
        return Coded(tuple(map(dates.normalize_timestamp, texts)), codes)


def _encode_by_appearance(values: "pa.ChunkedArray") -> Coded:
    """Returns the different values in the order of their appearance, and each row's among them."""
    encoded = values.dictionary_encode(null_encoding="encode")
    chunks = [chunk for chunk in encoded.chunks if len(chunk)]
    codes = np.concatenate([as_numpy(chunk.indices) for chunk in chunks])
    return Coded(chunks[-1].dictionary, codes)
