"""A table of any format: all the columns of its source, and those that are a model's inputs."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.cells import CellReader, CellRules, Cells, Column
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import Notes, listing, quote, warn
from rpb_jax.data.options import ReadOptions, items_of
from rpb_jax.data.spelling import FLOAT32_MAX, NumeralReader, column_key, declared_markers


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

    @functools.cached_property
    def by_key(self) -> dict[str, list[Cells]]:
        """The columns by `column_key`. More than one under a key is refused when it is read."""
        found: dict[str, list[Cells]] = {}
        for cells in self.cells:
            found.setdefault(column_key(cells.name), []).append(cells)
        return found

    @property
    def names(self) -> list[str]:
        """The columns' names as their source has them."""
        return [cells.header or cells.name for cells in self.cells]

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
        self, keys: Iterable[str], options: ReadOptions, rules: CellRules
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
                columns[key] = reader.column(numerals, key in categorical, options, rules)
        numerals.check(self.source)
        return columns

    def read_numerals(self, texts: list[str], options: ReadOptions) -> list[float]:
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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """The input columns of a file or a frame. Their cells are read when they are first needed.

    Attributes:
      raw: Every column of the source.
      options: How cells are read.
      keys: The `column_key` of each input, sorted, so that a file's own order has no effect.
      rules: Those of the encoder that reads it.
      text_features: By key, the features that were computed for columns of free text.
    """

    raw: RawTable
    options: ReadOptions
    keys: tuple[str, ...]
    rules: CellRules = CellRules.CURRENT
    text_features: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def columns(self) -> dict[str, Column]:
        columns = self.raw.read_inputs(self.keys, self.options, self.rules)
        for key in columns.keys() & self.text_features.keys():
            columns[key] = dataclasses.replace(columns[key], features=self.text_features[key])
        return columns

    @property
    def source(self) -> str:
        return self.raw.source

    @property
    def missing(self) -> tuple[str, ...] | None:
        return declared_markers(self.options)

    def __repr__(self) -> str:
        return f"<Table {self.source!r}: {len(self)} rows, columns {list(self.keys)}>"

    def __len__(self) -> int:
        return len(self.raw.row_numbers)

    def only(self, keys: tuple[str, ...]) -> Self:
        """The table with these of its source's columns as the inputs."""
        if absent := [key for key in keys if key not in self.raw.by_key]:
            hint = "" if self.raw.is_typed else ", or check --header_row and --delimiter"
            raise RpbError(
                f"{self.source} lacks the columns {listing(absent)}; it has "
                f"{listing(self.raw.names)}: add them{hint}."
            )
        if keys == self.keys:
            return self
        table = dataclasses.replace(self, keys=keys)
        if (known := vars(self).get("columns", {})).keys() >= set(keys):  # Read once is enough.
            vars(table)["columns"] = {key: known[key] for key in keys}
        return table

    def read_with(self, rules: CellRules | None = None, **options: str | None) -> Self:
        """The table under other options. If nothing changes, its cells are not read again."""
        rules = rules or self.rules
        if rules == self.rules and options.items() <= vars(self.options).items():
            return self
        changed = dataclasses.replace(self.options, **options)
        return dataclasses.replace(self, options=changed, rules=rules)

    def place(self, row: int, column: Column) -> str:
        return f"{self.source}, row {self.raw.row_numbers[row]}, column {column.name!r}"

    def check_finite(self, column: Column) -> None:
        (rows,) = (np.abs(column.numbers) > FLOAT32_MAX).nonzero()
        if rows.size:
            raise RpbError(
                f"{self.place(rows[0], column)}: {column.numbers[rows[0]]} is infinite or too "
                "large for float32; correct it, leave the cell empty or list it in --missing."
            )

    def warn_of_unread(self, column: Column, unread: np.ndarray, expected: str, flags: str) -> None:
        """Warns of cells that do not fit their column's kind. `unread` marks their rows."""
        # Not refused: a rare word may first show up late, and no row may be dropped.
        if (rows := np.flatnonzero(unread)).size:
            values, which = column.values(rows[:1])
            warn(
                f"{self.place(rows[0], column)}: {quote(values[which[0]])} is not {expected} and "
                f"counts as a gap ({rows.size:,} of {len(self):,} cells); correct it, or pass "
                f"{flags}."
            )
