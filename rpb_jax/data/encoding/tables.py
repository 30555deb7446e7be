"""How the rows of a table become a model's inputs: by a list of features, one for each column."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data.encoding.categories import CategoricalFeature
from rpb_jax.data.encoding.dates import DateFeature
from rpb_jax.data.encoding.feature import Feature, Fitting
from rpb_jax.data.encoding.label_statistics import LabelStatistic, Lookup, Targets, fit_statistics
from rpb_jax.data.encoding.numbers import NumericBlock, NumericFeature
from rpb_jax.data.encoding.public_columns import count_hidden_values, public_keys
from rpb_jax.data.encoding.restoring import StoredColumns, damaged, restored
from rpb_jax.data.encoding.text import TextFeature
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.messages import Doubt, listing
from rpb_jax.data.table import Table

# A column gets the first kind that takes it. The last takes any.
KINDS: tuple[type[Feature], ...] = (TextFeature, NumericFeature, DateFeature, CategoricalFeature)


@dataclasses.dataclass(frozen=True, eq=False)
class Entries:
    """What each feature has read of its column, and each label statistic of those."""

    columns: list[np.ndarray]
    lookups: list[Lookup]
    table: Table

    def __len__(self) -> int:
        return len(self.table)


@dataclasses.dataclass(frozen=True)
class TableEncoding:
    """One feature for each column, and then any label statistics, side by side.

    Attributes:
      features: In the order of the columns' keys.
      missing: The markers of missing values that were declared for the training table.
      statistics: Those of columns with many values.
      unread: For each column of numbers or dates, the share of other cells to expect in it.
      hidden: For each column that might be declared public, how many of its values the rule on rare
        values hid. Only an encoding that was just fitted knows, as later it is too late to choose.
    """

    features: tuple[Feature, ...]
    missing: tuple[str, ...] | None
    statistics: tuple[LabelStatistic, ...] = ()
    unread: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)
    hidden: dict[str, int] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def fit(cls, table: Table, fitting: Fitting, targets: Targets | None) -> Self:
        """With `targets`, the labels of the reserved rows, it has label statistics."""
        fitting = fitting._replace(public=public_keys(table))
        rows = fitting.reserved.rows
        features = []
        unread = {}
        for key, column in table.columns.items():
            features.append(next(filter(None, (kind.fit(key, column, fitting) for kind in KINDS))))
            found = features[-1].quantities(column, rows)
            if found is not None:
                count = int(np.sum(column.is_filled(rows) & np.isnan(found)))
                unread[key] = round((count + 1) / (len(rows) + 1), 2)
        statistics: tuple[LabelStatistic, ...] = ()
        if targets is not None:
            codes = _codes(table, features, rows)
            statistics = tuple(fit_statistics(codes, targets, fitting.public))
        hidden = count_hidden_values(table, features, fitting)
        return cls(tuple(features), table.parsing.missing, statistics, unread, hidden)

    def out_of_fold(self, x: Entries, rows: np.ndarray, targets: Targets) -> Entries:
        """The entries to train on, in whose statistics no row finds its own label."""
        codes = _codes(x.table, self.features, rows)
        pairs = zip(x.lookups, self.statistics, strict=True)
        lookups = [found.with_others(rows, own.out_of_fold(codes, targets)) for found, own in pairs]
        return dataclasses.replace(x, lookups=lookups)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return (sum(f.width for f in self.features) + sum(s.width for s in self.statistics),)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        # Texts that a tokenizer has turned into indices stay indices if they stand alone.
        are_indices = all(feature.gives_indices for feature in self.features)
        return np.dtype(np.int32 if are_indices else np.float32)

    def checked(self, x: Inputs, where: str) -> Entries:
        """The entries of a table that `Encoder.read` has parsed."""
        if not isinstance(x, Table):
            raise RpbError(
                f"{where} has no columns, but the model takes a table: give a file, frame or dict "
                f"with the columns {listing(feature.name for feature in self.features)}."
            )
        entries = {each.name: each.read(x.columns[each.name]) for each in self.features}
        lookups = [Lookup(each.table, each.rows_of(entries)) for each in self.statistics]
        return Entries(list(entries.values()), lookups, x)

    def lost_columns(self, x: Entries) -> Iterator[Doubt]:
        """The columns that the model can read far less of than it could in training."""
        if len(x) < 4:  # They could not show it, and predicting for one row must be quick.
            return
        for feature, entries in zip(self.features, x.columns, strict=True):
            column, usual = x.table.columns[feature.name], self.unread.get(feature.name)
            if feature.width and (cause := feature.why_lost(column, entries, usual)):
                yield Doubt(
                    f"{x.table.raw.source}: {cause}, far more than in training, so the certificate "
                    "does not cover these rows: write the column as it was then",
                    "expected",
                    column.name,
                )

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
        """The features of numbers as one block, which is faster, and the inputs that it gives."""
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
        kinds = {feature.name: feature.kind for feature in features}
        for each in statistics:
            for name, codes in zip(each.columns, each.codes, strict=True):
                if kinds.get(name) != ("categories" if codes is None else "numbers"):
                    raise damaged(f"a statistic does not fit the column {name!r}")
        return cls(features, stored.missing, statistics, stored.unread)


def _feature_from_json(record: dict[str, Any]) -> Feature:
    for feature in filter(None, (kind.from_json(record) for kind in KINDS)):
        return feature
    raise damaged(f"the column {record.get('name')!r} is of no known kind")


def _codes(table: Table, features: Sequence[Feature], rows: np.ndarray) -> dict[str, np.ndarray]:
    found = {each.name: each.codes(table.columns[each.name], rows) for each in features}
    return {name: codes for name, codes in found.items() if codes is not None}
