"""How the rows of a table become a model's inputs: each column by the feature for its kind."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import clusters
from rpb_jax.data.cells import Column
from rpb_jax.data.dataset import Inputs
from rpb_jax.data.encoding import dates
from rpb_jax.data.encoding.anonymity import Reserved
from rpb_jax.data.encoding.categories import CategoricalFeature, fit_categorical
from rpb_jax.data.encoding.label_statistics import LabelStatistic, Lookup, Targets, fit_statistics
from rpb_jax.data.encoding.mapped import TextFeature
from rpb_jax.data.encoding.numbers import (
    NumericBlock,
    NumericFeature,
    bins_for_each,
    fit_numeric,
    is_wide,
    numeric_from_json,
)
from rpb_jax.data.encoding.restoring import StoredColumns, damaged, restored
from rpb_jax.data.messages import Doubt, listing, quote
from rpb_jax.data.options import joined
from rpb_jax.data.table import Table

# The fitted encoding of one column. `read` checks a column and gives an entry for each row, which
# depends on that row's cell alone. An entry then becomes `width` inputs of the model.
Feature = NumericFeature | CategoricalFeature | dates.DateFeature | TextFeature

# Beside a text, this few different numbers are taken for codes, as in 2, 3, 4, "more".
_MOST_NUMERIC_CODES = 10
# How often rows like those of training may be refused for their unreadable cells.
_FALSE_REFUSAL = 1e-4
# A column is lost if so many of at least so many rows have nothing that the encoder knows.
_LOST, _FEWEST_ROWS = 0.9, 20


@dataclasses.dataclass(frozen=True, eq=False)
class _Entries:
    """What each feature has read of its column, and each label statistic of those."""

    columns: list[np.ndarray]
    lookups: list[Lookup]
    table: Table

    def __len__(self) -> int:
        return len(self.columns[0])


class OutOfFold(NamedTuple):
    """For each label statistic, the inputs that the rows which it was fitted on are trained on."""

    rows: np.ndarray
    lookups: list[Lookup]

    def applied(self, x: _Entries) -> _Entries:
        """The entries of the table that those rows belong to, for training."""
        pairs = zip(x.lookups, self.lookups, strict=True)
        lookups = [served.with_others(self.rows, own) for served, own in pairs]
        return dataclasses.replace(x, lookups=lookups)


def _fit_feature(
    table: Table, name: str, reserved: Reserved, bins: int, keeps_more: bool
) -> Feature:
    """The feature for a column, whose kind is decided by these rows alone."""
    column, width = table.columns[name], len(table.keys)
    if not column.declared_categorical:
        if _holds_numbers(column, rows := reserved.rows):
            each, sparse = bins_for_each(bins, width), is_wide(bins, width)
            return fit_numeric(name, column.numbers[rows], reserved.units, each, sparse)
        if dates.holds_dates(column, rows):
            return dates.fit_dates(name, column, reserved)
    return fit_categorical(name, column, reserved, keeps_more=keeps_more)


def _unread(column: Column, read: np.ndarray, rows: np.ndarray) -> int:
    """How many of these cells hold something, though no number or date was read of them."""
    return int(np.sum(column.is_filled(rows) & np.isnan(read)))


def _codes(table: Table, features: Sequence[Feature], rows: np.ndarray) -> dict[str, np.ndarray]:
    """What the features of categories and of numbers read in these rows."""
    return {
        feature.name: feature.slots_of(table.columns[feature.name], rows)
        if isinstance(feature, CategoricalFeature)
        else table.columns[feature.name].numbers[rows]
        for feature in features
        if isinstance(feature, CategoricalFeature | NumericFeature)
    }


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
    """One feature for each column, and then any label statistics, side by side.

    Attributes:
      features: In the order of the columns' keys.
      missing: The markers of gaps that were declared for the training table.
      statistics: Those of columns with many values.
      unread: For each column of numbers or dates, the share of other cells to expect in it.
    """

    features: tuple[Feature, ...]
    missing: tuple[str, ...] | None
    statistics: tuple[LabelStatistic, ...] = ()
    unread: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def fit(
        cls,
        table: Table,
        reserved: Reserved,
        bins: int,
        texts: Mapping[str, TextFeature],
        targets: Targets | None = None,
    ) -> Self:
        """The encoding of a table.

        Args:
          table: The training data.
          reserved: The rows that it is fitted on.
          bins: The most bins for a column of numbers.
          texts: The features of the columns of free text.
          targets: The labels of those rows, if there are to be label statistics.
        """
        features = tuple(
            texts.get(key) or _fit_feature(table, key, reserved, bins, targets is not None)
            for key in table.keys
        )
        rows, unread = reserved.rows, {}
        fitted = fit_statistics(_codes(table, features, rows), targets) if targets else ()
        for each in features:
            if isinstance(each, NumericFeature | dates.DateFeature):
                column, is_date = table.columns[each.name], isinstance(each, dates.DateFeature)
                read = np.fmax(*column.dates(rows).T) if is_date else column.numbers[rows]
                unread[each.name] = round((_unread(column, read, rows) + 1) / (len(rows) + 1), 2)
        return cls(features, table.missing, tuple(fitted), unread)

    def out_of_fold(self, table: Table, rows: np.ndarray, targets: Targets) -> OutOfFold:
        """What training needs beside the label statistics, for the rows that fitted them."""
        entries = _codes(table, self.features, rows)
        return OutOfFold(rows, [each.out_of_fold(entries, targets) for each in self.statistics])

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.width for part in (*self.features, *self.statistics)),)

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
        entries = {each.name: each.read(x, x.columns[each.name]) for each in self.features}
        lookups = [Lookup(each.table, each.rows_of(entries)) for each in self.statistics]
        return _Entries(list(entries.values()), lookups, x)

    def lost_columns(self, x: _Entries) -> Iterator[Doubt]:
        """The columns that the model can read far less of than it could in training."""
        rows = np.arange(n := len(x))
        for feature, entries in zip(self.features, x.columns, strict=True):
            if isinstance(feature, TextFeature) or not feature.width:
                continue
            column = x.table.columns[feature.name]
            filled, name = column.is_filled(rows), quote(column.name)
            unread, cause = _unread(column, entries, rows), None
            # An encoder without this record may have met words wherever it met gaps.
            usual = self.unread.get(feature.name, 0.3 * feature.marks_gaps)
            if clusters.exceeds(unread / n, min(2 * usual + 0.05, 0.9), n, _FALSE_REFUSAL):
                kind = "number" if isinstance(feature, NumericFeature) else "date"
                cause = f"{unread:,} of {n:,} cells of column {name} are no {kind}"
            elif not feature.marks_gaps and n >= _FEWEST_ROWS and np.mean(~filled) >= _LOST:
                cause = f"{np.sum(~filled):,} of {n:,} cells of column {name} are empty"
            elif isinstance(feature, CategoricalFeature) and filled.sum() >= _FEWEST_ROWS:
                unknown = entries[filled] < 0
                if unknown.mean() >= _LOST and (feature.unknown_share or 0) < 0.5:
                    cause = (
                        f"{unknown.sum():,} of {n:,} cells of column {name} are unknown categories"
                    )
            if cause:
                yield Doubt(
                    f"{x.table.source}: {cause}, far more than in training, so the certificate "
                    "does not cover these rows: write the column as it was then",
                    "expected",
                    column.name,
                )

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
        for table, places in x.lookups:
            start, first = start + table.shape[1], start
            encoded[:, first:start] = table[places[rows]]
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
        statistics = [statistic.to_json() for statistic in self.statistics]
        record: dict[str, Any] = {"kind": "table", "columns": columns, "missing": missing}
        record |= {"unread": self.unread} if self.unread else {}
        return record | ({"statistics": statistics} if statistics else {})

    @classmethod
    def from_json(cls, record: object) -> Self:
        stored = restored(record, StoredColumns)
        features = tuple(map(_feature_from_json, stored.columns))
        statistics = tuple(map(LabelStatistic.from_json, stored.statistics))
        kinds = {feature.name: type(feature) for feature in features}
        for each in statistics:
            for name, codes in zip(each.columns, each.codes, strict=True):
                kind = CategoricalFeature if codes is None else NumericFeature
                if not issubclass(kinds.get(name, object), kind):
                    raise damaged(f"a statistic does not fit the column {name!r}")
        return cls(features, stored.missing, statistics, stored.unread)
