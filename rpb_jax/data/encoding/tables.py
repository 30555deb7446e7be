"""How the rows of a table become a model's inputs."""

import collections
import dataclasses
import re
from typing import Any, Self

import numpy as np

from rpb_jax.data.dataset import Inputs
from rpb_jax.data.encoding.features import Feature, StoredColumns, side_by_side
from rpb_jax.data.encoding.numbers import fit_numeric, numeric_from_json
from rpb_jax.data.encoding.restoring import plain, restored
from rpb_jax.data.messages import listing, quote, warn
from rpb_jax.data.table import Column, Table
from rpb_jax.errors import RpbError

MAX_CATEGORIES = 100
# Beside a text, this few different numbers are taken for codes, as in 2, 3, 4, "more".
_MOST_NUMERIC_CODES = 10
_DATE = re.compile(r"\d{1,4}([-./ ])(\d\d?|[A-Za-z]{3,9})\1\d{1,4}\b|[A-Za-z]{3,9} \d\d?, \d{4}")


@dataclasses.dataclass(frozen=True)
class CategoricalFeature:
    """An indicator for each category, then one for gaps if there is one. Others give zeros."""

    name: str
    marks_gaps: bool
    categories: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.categories) + self.marks_gaps

    def write(self, column: Column, rows: np.ndarray, out: np.ndarray) -> None:
        exact = {category: index for index, category in enumerate(self.categories)}
        folded = {category.casefold(): index for category, index in exact.items()}
        gap = len(self.categories) if self.marks_gaps else -1
        values, which = column.values(rows)
        slots = [gap if v is None else exact.get(v, folded.get(v.casefold(), -1)) for v in values]
        out[:] = np.array(slots, int)[which, None] == np.arange(self.width)

    def to_json(self) -> dict[str, Any]:
        return plain(self)


def _fit_feature(name: str, column: Column, rows: np.ndarray, bins: int) -> Feature:
    numbers = column.numbers[rows]
    present = numbers[~np.isnan(numbers)]
    n_texts = int(np.sum(column.codes[rows] >= 0))
    mostly_measured = len(present) > n_texts and len(np.unique(present)) > _MOST_NUMERIC_CODES
    if not column.declared_categorical and (n_texts == 0 or mostly_measured):
        return fit_numeric(name, numbers, bins)

    values, which = column.values(rows)
    counts = collections.Counter(value for i in which if (value := values[i]) is not None)
    categories = sorted(counts, key=lambda value: (-counts[value], value))
    guessed = not column.declared_categorical
    if guessed and len(counts) > max(20, 0.9 * counts.total()):
        warn(
            f"Column {column.name!r} has another text in almost every row, such as "
            f"{quote(categories[0])}, and teaches little: convert it to numbers, check --decimal, "
            "or pass --ignore_columns."
        )
        categories = [value for value in categories if counts[value] > 1]
    elif guessed and all(_DATE.match(value) for value in categories):
        warn(
            f"Column {column.name!r} holds dates, which count as categories, each in its own "
            "spelling: convert it to numbers, or pass --ignore_columns or --categorical_columns."
        )
    kept = tuple(sorted(categories[:MAX_CATEGORIES]))
    return CategoricalFeature(name, counts.total() < len(rows), kept)


def _feature_from_json(record: dict[str, Any]) -> Feature:
    if "categories" in record:
        return restored(record, CategoricalFeature)
    return numeric_from_json(record)


@dataclasses.dataclass(frozen=True)
class TableEncoding:
    """One feature for each column, side by side."""

    features: tuple[Feature, ...]
    missing: tuple[str, ...] | None

    @classmethod
    def fit(cls, table: Table, rows: np.ndarray, bins: int) -> Self:
        encoding = cls(
            tuple(_fit_feature(*item, rows, bins) for item in table.columns.items()), table.missing
        )
        if encoding.shape == (0,):
            raise RpbError(
                f"{table.source} has no column of numbers or repeated categories: add one, or "
                "check --decimal and --delimiter."
            )
        return encoding

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(feature.width for feature in self.features),)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def checked(self, x: Inputs, where: str) -> Table:
        names = [feature.name for feature in self.features]
        if not isinstance(x, Table):
            raise RpbError(
                f"{where} is an array, but the model takes a table: give a file, frame or dict "
                f"with the columns {listing(names)}."
            )
        if self.missing is not None and x.missing != self.missing:
            x = dataclasses.replace(x, missing=(*self.missing, *(x.missing or ())))
        if absent := [name for name in names if name not in x.columns]:
            raise RpbError(
                f"{x.source} lacks the columns {listing(absent)}; it has "
                f"{listing(c.name for c in x.columns.values())}: add them, or check --header_row "
                "and --delimiter."
            )
        for feature in self.features:
            column = x.columns[feature.name]
            if isinstance(feature, CategoricalFeature):
                continue
            x.check_finite(column)
            rows = np.flatnonzero(column.codes >= 0)
            # Not refused: a rare category may first show up late, and no row may be dropped.
            if rows.size:
                warn(
                    f"{x.place(rows[0], column)}: {quote(column.texts[column.codes[rows[0]]])} is "
                    f"not a number and counts as a gap ({rows.size:,} of {len(x):,} cells); "
                    "correct it, or pass --missing, --decimal or --categorical_columns."
                )
        return x

    def encode(self, x: Inputs, rows: np.ndarray) -> np.ndarray:
        assert isinstance(x, Table)
        return side_by_side(self.features, (x.columns[f.name] for f in self.features), rows)

    def to_json(self) -> dict[str, Any]:
        columns = [feature.to_json() for feature in self.features]
        missing = None if self.missing is None else list(self.missing)
        return {"kind": "table", "columns": columns, "missing": missing}

    @classmethod
    def from_json(cls, record: object) -> Self:
        stored = restored(record, StoredColumns)
        return cls(tuple(map(_feature_from_json, stored.columns)), stored.missing)
