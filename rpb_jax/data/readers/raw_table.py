"""The columns of a file or a frame, before any of their cells is interpreted."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pyarrow as pa

from rpb_jax.data import limits
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import Notes, listing, quote
from rpb_jax.data.options import ReadOptions, items_of
from rpb_jax.data.readers.cells import CellReader, Cells
from rpb_jax.data.readers.numerals import NumeralReader
from rpb_jax.data.table import Column, column_key, declared_markers
from rpb_jax.errors import RpbError

_BRACKETS = {"left": "[{}, {})", "right": "({}, {}]", "both": "[{}, {}]", "neither": "({}, {})"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RawTable:
    """What every reader of tables returns. A column is only read, or refused, when it is used.

    Attributes:
      source: The file's name, or the argument's.
      cells: The columns in the source's order.
      row_numbers: The rows as the user counts them, for messages.
      delimiter: That of a text file.
      is_typed: The source has types and a gap of its own, so its texts mean what they say.
      notes: What else its reader found.
    """

    source: str
    cells: list[Cells]
    row_numbers: np.ndarray
    delimiter: str | None = None
    is_typed: bool = False
    notes: Notes = dataclasses.field(default_factory=Notes)

    def __post_init__(self) -> None:
        if len(self.row_numbers) == 0:
            raise RpbError(f"{self.source} has no rows of data: give at least one example.")
        limits.check_table_size(len(self.row_numbers), len(self.cells), self.source)

    @classmethod
    def from_arrow(cls, source: str, table: Any, first_row: int, notes: Notes) -> Self:
        """An Arrow table, with what pandas noted about its index and its categories."""
        noted: dict[str, Any] = {}
        with contextlib.suppress(ValueError):
            noted = table.schema.pandas_metadata or {}
        categorical = [
            column.get("field_name")
            for column in noted.get("columns", ())
            if column.get("pandas_type") == "categorical"
        ]
        cells = [
            Cells(
                field.name,
                _with_plain_intervals(field, values),
                is_index=field.name in noted.get("index_columns", ()),
                is_categorical=field.name in categorical,
            )
            for field, values in zip(table.schema, table.columns, strict=True)
        ]
        return cls(source, cells, np.arange(len(table)) + first_row, is_typed=True, notes=notes)

    @functools.cached_property
    def by_key(self) -> dict[str, list[Cells]]:
        """The columns by `column_key`. More than one under a key is refused when it is read."""
        found: dict[str, list[Cells]] = {}
        for cells in self.cells:
            found.setdefault(column_key(cells.name), []).append(cells)
        return found

    @property
    def names(self) -> list[str]:
        return [cells.name for cells in self.cells]

    def is_readable(self, key: str) -> bool:
        """Whether a column holds plain values, and has its name to itself."""
        with contextlib.suppress(RpbError):
            return bool(self.reader(key).spelled())
        return False

    def key_of(self, name: str, flag: str) -> str:
        """The key of the column that an option names."""
        if column_key(name) not in self.by_key:
            raise absent_column(self.source, name, flag, self.names, self.is_typed)
        return column_key(name)

    def reader(self, key: str) -> CellReader:
        cells, *others = self.by_key[key]
        if others:
            raise RpbError(f"{self.source} has two columns named {quote(cells.name)}: rename one.")
        return CellReader(cells, self.source, self.row_numbers, self.is_typed)

    def read_inputs(
        self, keys: Iterable[str], options: ReadOptions, format_version: int
    ) -> dict[str, Column]:
        numerals = NumeralReader(options.decimal, self.delimiter)
        categorical = set(map(column_key, items_of(options.categorical_columns)))
        free_text = set(map(column_key, items_of(options.text_columns)))
        columns = {}
        for key in keys:
            reader = self.reader(key)
            if key in free_text:
                columns[key] = reader.free_text()
            else:
                columns[key] = reader.column(numerals, key in categorical, format_version)
        numerals.check(self.source)
        return columns

    def read_numerals(self, texts: list[str], options: ReadOptions) -> np.ndarray:
        """The number that each text is in this source, or NaN."""
        return NumeralReader(options.decimal, self.delimiter).read(texts, None, decorated=False)

    def read_labels(self, key: str, options: ReadOptions, *, gaps_allowed: bool = False) -> Coded:
        decimal_comma = options.decimal == "," or (not options.decimal and self.delimiter != ",")
        return self.reader(key).labels(
            declared_markers(options), decimal_comma=decimal_comma, gaps_allowed=gaps_allowed
        )


def absent_column(
    source: str, name: str, flag: str | None, names: list[str], is_typed: bool
) -> RpbError:
    """The refusal of an option that names no column."""
    fix = f"{f'set --{flag} to' if flag else 'name'} one of {listing(names, 12)}"
    if looks_like_data(names) and not is_typed:
        fix = (
            f"its first row ({listing(names, 4)}) looks like data. If there is no header, pass "
            f"--header_row=0 and name the columns by their numbers, from 1 to {len(names)}"
        )
    elif not is_typed:
        fix += ", or check --delimiter and --header_row (0 if there is no header)"
    return RpbError(f"{source} has no column {quote(name)}: {fix}.")


def looks_like_data(names: list[str]) -> bool:
    """Whether a header holds numbers, other than a count such as 0, 1, 2 or a run of years."""
    numerals = [name for name in names if re.fullmatch(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?", name)]
    counts = [int(name) for name in numerals if re.fullmatch("[0-9]{1,9}", name)]
    is_count = len(counts) == len(numerals) > 1 and set(np.diff(counts).tolist()) == {1}
    return bool(numerals) and not is_count


def _with_plain_intervals(field: pa.Field, values: Any) -> Any:
    """Intervals, such as `pandas.cut` makes, as the texts that pandas prints for them."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    storage = getattr(kind, "storage_type", kind)
    if not pa.types.is_struct(storage) or [part.name for part in storage] != ["left", "right"]:
        return values
    # Arrow only knows the extension type once pandas has registered it.
    note = re.search(r'"closed": "(\w+)"', str(field.metadata))
    layout = _BRACKETS[getattr(kind, "closed", note[1] if note else "right")]
    texts = [ends and layout.format(*ends.values()) for ends in values.to_pylist()]
    return pa.array(texts, pa.large_string())
