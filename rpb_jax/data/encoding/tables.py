"""How the rows of a table become a model's inputs: each column by the feature for its kind."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from rpb_jax.data.cells import Column
from rpb_jax.data.dataset import Inputs
from rpb_jax.data.encoding import dates
from rpb_jax.data.encoding.categories import CategoricalFeature, fit_categorical, why_useless
from rpb_jax.data.encoding.mapped import TextFeature
from rpb_jax.data.encoding.numbers import (
    NumericBlock,
    NumericFeature,
    bins_for_each,
    fit_numeric,
    numeric_from_json,
)
from rpb_jax.data.encoding.restoring import StoredColumns, restored
from rpb_jax.data.messages import listing
from rpb_jax.data.options import joined
from rpb_jax.data.table import Table
from rpb_jax.errors import RpbError

# The fitted encoding of one column. `read` checks a column and gives an entry for each row, which
# depends on that row's cell alone. An entry then becomes `width` inputs of the model.
Feature = NumericFeature | CategoricalFeature | dates.DateFeature | TextFeature

# Beside a text, this few different numbers are taken for codes, as in 2, 3, 4, "more".
_MOST_NUMERIC_CODES = 10


@dataclasses.dataclass(frozen=True, eq=False)
class _Entries:
    """What each feature has read of its column."""

    columns: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.columns[0])


def _fit_feature(table: Table, name: str, rows: np.ndarray, bins: int) -> Feature:
    """The feature for a column, whose kind is decided by these rows alone."""
    column = table.columns[name]
    if not column.declared_categorical:
        if _holds_numbers(column, rows):
            return fit_numeric(name, column.numbers[rows], bins, table.format)
        if table.format.knows_column_types and dates.holds_dates(column, rows):
            return dates.fit_dates(name, column, rows, table.format)
    return fit_categorical(name, column, rows, table.format)


def _holds_numbers(column: Column, rows: np.ndarray) -> bool:
    numbers = column.numbers[rows]
    present = numbers[~np.isnan(numbers)]
    n_texts = int(np.sum(column.codes[rows] >= 0))
    return n_texts == 0 or (len(present) > n_texts and len(set(present)) > _MOST_NUMERIC_CODES)


def _feature_from_json(record: dict[str, Any]) -> Feature:
    if record.get("kind") == "date":
        return restored(record, dates.DateFeature)
    if record.get("kind") == "text":
        return TextFeature.from_json(record)
    if "categories" in record:
        return restored(record, CategoricalFeature)
    return numeric_from_json(record)


@dataclasses.dataclass(frozen=True)
class TableEncoding:
    """One feature for each column, side by side.

    Attributes:
      features: In the order of the columns' keys.
      missing: The markers of gaps that were declared for the training table.
    """

    features: tuple[Feature, ...]
    missing: tuple[str, ...] | None

    @classmethod
    def fit(cls, table: Table, rows: np.ndarray, bins: int, texts: Mapping[str, Feature]) -> Self:
        """Fits each column on `rows`, except those of free text, whose features are given."""
        bins = bins_for_each(bins, len(table.keys))
        features = tuple(texts.get(k) or _fit_feature(table, k, rows, bins) for k in table.keys)
        encoding = cls(features, table.missing)
        if encoding.shape == (0,):
            column = table.columns[table.keys[0]]
            cells = [text for text in column.spellings(rows)[0] if text is not None]
            raise RpbError(
                f"{table.source} has no column of numbers, dates or repeated categories. Column "
                f"{column.name!r} {why_useless(cells)}."
            )
        return encoding

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(feature.width for feature in self.features),)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        # Texts that a tokenizer has turned into indices stay indices if they stand alone.
        dtypes = {f.scaling.dtype if isinstance(f, TextFeature) else None for f in self.features}
        return np.dtype(np.int32 if dtypes == {np.dtype(np.int32)} else np.float32)

    def checked(self, x: Inputs, where: str) -> _Entries:
        """The columns that the features read. Whatever else the table holds does not matter."""
        names = tuple(feature.name for feature in self.features)
        if not isinstance(x, Table):
            raise RpbError(
                f"{where} has no columns, but the model takes a table: give a file, frame or dict "
                f"with the columns {listing(names)}."
            )
        if self.missing is not None and x.missing != self.missing:
            x = x.read_with(missing=joined((*self.missing, *(x.missing or ()))))
        x = x.only(names)
        return _Entries([feature.read(x, x.columns[feature.name]) for feature in self.features])

    def kinds(self) -> dict[str, str]:
        """What each column became, by its key."""
        names = {CategoricalFeature: "categories", dates.DateFeature: "dates", TextFeature: "text"}
        used = (feature for feature in self.features if feature.width)
        return {feature.name: names.get(type(feature), "numbers") for feature in used}

    def encode(self, x: Any, rows: np.ndarray) -> np.ndarray:
        """The inputs for some rows of what `checked` returned."""
        encoded, numbers, start = np.empty((len(rows), *self.shape), np.float32), [], 0
        for feature, entries in zip(self.features, x.columns, strict=True):
            start, first = start + feature.width, start
            if isinstance(feature, NumericFeature):
                numbers.append(entries[rows])
            else:
                feature.write(entries[rows], encoded[:, first:start])
        if numbers:
            block, places = self._numeric
            encoded[:, places] = block.encode(np.array(numbers).T)
        return encoded.astype(self.dtype, copy=False)

    @functools.cached_property
    def _numeric(self) -> tuple[NumericBlock, np.ndarray]:
        """The features of numbers as one block, and which of the inputs it gives."""
        block = NumericBlock([f for f in self.features if isinstance(f, NumericFeature)])
        is_numeric = [isinstance(feature, NumericFeature) for feature in self.features]
        return block, np.flatnonzero(np.repeat(is_numeric, [f.width for f in self.features]))

    def to_json(self) -> dict[str, Any]:
        columns = [feature.to_json() for feature in self.features]
        missing = None if self.missing is None else list(self.missing)
        return {"kind": "table", "columns": columns, "missing": missing}

    @classmethod
    def from_json(cls, record: object) -> Self:
        stored = restored(record, StoredColumns)
        return cls(tuple(map(_feature_from_json, stored.columns)), stored.missing)
