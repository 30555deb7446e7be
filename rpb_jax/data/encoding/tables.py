"""How the rows of a table become a model's inputs: by a list of features, one for each column."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import limits
from rpb_jax.data.encoding.categories import CategoricalFeature
from rpb_jax.data.encoding.dates import DateFeature
from rpb_jax.data.encoding.feature import Feature, Fitting
from rpb_jax.data.encoding.label_statistics import LabelStatistic, Lookup, Targets
from rpb_jax.data.encoding.numbers import NumericBlock, NumericFeature
from rpb_jax.data.encoding.public_columns import count_hidden_values, find_public_keys
from rpb_jax.data.encoding.restoring import StoredFeatures, make_damage_error, restore_encoder_part
from rpb_jax.data.encoding.selecting_statistics import fit_label_statistics
from rpb_jax.data.encoding.text import TextFeature
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.messages import Doubt, itemize
from rpb_jax.data.table import Column, Table

# A column gets the first kind that takes it. The last takes any.
FEATURE_KINDS: tuple[type[Feature], ...] = (
    TextFeature,
    NumericFeature,
    DateFeature,
    CategoricalFeature,
)
# Fewer rows could not show that a column is lost, and predicting for one row must be quick.
_FEWEST_ROWS_CHECKED = 4


@dataclasses.dataclass(frozen=True, eq=False)
class TableEntries:
    """A table whose cells have been read, so that any of its rows can be encoded quickly.

    Attributes:
      columns: For each feature, what its `read` gave.
      lookups: For each label statistic, where each row finds its inputs.
      table: The parsed cells.
    """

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
      statistics: The label statistics of columns with many values.
      unread: For each column of numbers or dates, the share of unreadable cells to expect in it.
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
        """Fits every column on the reserved rows; given their labels, also label statistics."""
        fitting = fitting._replace(public=find_public_keys(table))
        rows = fitting.reserved.rows
        features = []
        unread = {}
        for key, column in table.columns.items():
            feature = _fit_feature(key, column, fitting)
            features.append(feature)
            quantities = feature.read_quantities(column, rows)
            if quantities is not None:
                n_unread = int(np.sum(column.is_filled(rows) & np.isnan(quantities)))
                unread[key] = round((n_unread + 1) / (len(rows) + 1), 2)
        statistics: tuple[LabelStatistic, ...] = ()
        if targets is not None:
            codes = _read_codes_by_column(table, features, rows)
            statistics = fit_label_statistics(codes, targets, fitting.public)
        hidden = count_hidden_values(table, features, fitting)
        return cls(tuple(features), table.parsing.missing, statistics, unread, hidden)

    def hide_own_labels(self, x: TableEntries, rows: np.ndarray, targets: Targets) -> TableEntries:
        """Returns the entries to train on, in whose label statistics no row finds its own label.

        Args:
          x: The entries of the training table.
          rows: Its reserved rows, on which the statistics were fitted.
          targets: Their labels.
        """
        codes = _read_codes_by_column(x.table, self.features, rows)
        lookups = []
        for lookup, statistic in zip(x.lookups, self.statistics, strict=True):
            out_of_fold = statistic.compute_out_of_fold(codes, targets)
            lookups.append(lookup.override(rows, out_of_fold))
        return dataclasses.replace(x, lookups=lookups)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        of_features = sum(feature.width for feature in self.features)
        of_statistics = sum(statistic.width for statistic in self.statistics)
        return (of_features + of_statistics,)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        # Texts that a tokenizer has turned into indices stay indices if they stand alone.
        are_indices = all(feature.gives_indices for feature in self.features)
        return np.dtype(np.int32 if are_indices else np.float32)

    def validate(self, x: Inputs, where: str) -> TableEntries:
        """Reads the entries of a table that `Encoder.read` has parsed, and refuses other inputs."""
        if not isinstance(x, Table):
            raise RpbError(
                f"{where} has no columns, but the model takes a table: give a file, frame or dict "
                f"with the columns {itemize(feature.name for feature in self.features)}."
            )
        entries = {feature.name: feature.read(x.columns[feature.name]) for feature in self.features}
        lookups = [statistic.look_up(entries) for statistic in self.statistics]
        return TableEntries(list(entries.values()), lookups, x)

    def find_lost_columns(self, x: TableEntries) -> Iterator[Doubt]:
        """Yields a reason to refuse for each column far less readable than in training."""
        if len(x) < _FEWEST_ROWS_CHECKED:
            return
        for feature, entries in zip(self.features, x.columns, strict=True):
            if feature.width == 0:
                continue
            column = x.table.columns[feature.name]
            cause = feature.explain_if_lost(column, entries, self.unread.get(feature.name))
            if cause is not None:
                yield Doubt(
                    f"{x.table.raw.source}: {cause}, far more than in training, so the certificate "
                    "does not cover these rows: write the column as it was then",
                    declaration="expected",
                    column=column.name,
                )

    def encode(self, x: TableEntries, rows: np.ndarray) -> np.ndarray:
        """Computes the model's inputs for some rows of a table."""
        encoded = np.empty((len(rows), *self.shape), self.dtype)
        for block in limits.make_row_blocks(len(rows), *self.shape):
            encoded[block] = self._encode_by_column(x, rows[block])
        return encoded

    def _encode_by_column(self, x: TableEntries, rows: np.ndarray) -> np.ndarray:
        """The inputs in float32, laid out column after column, as the features write them."""
        encoded = np.empty((len(rows), *self.shape), np.float32, order="F")
        numbers = []
        start = 0
        for feature, entries in zip(self.features, x.columns, strict=True):
            stop = start + feature.width
            if isinstance(feature, NumericFeature):
                numbers.append(entries[rows])
            else:
                feature.write(entries[rows], encoded[:, start:stop])
            start = stop
        for lookup in x.lookups:
            stop = start + lookup.table.shape[1]
            encoded[:, start:stop] = lookup.table[lookup.rows[rows]]
            start = stop
        if numbers:
            encoded[:, self._numeric_outputs] = self._numeric_block.encode(np.array(numbers).T)
        return encoded

    @functools.cached_property
    def _numeric_block(self) -> NumericBlock:
        """All features of numbers as one block, which is faster than one at a time."""
        return NumericBlock(
            [feature for feature in self.features if isinstance(feature, NumericFeature)]
        )

    @functools.cached_property
    def _numeric_outputs(self) -> np.ndarray:
        """The positions among the model's inputs that the features of numbers fill."""
        is_numeric = [isinstance(feature, NumericFeature) for feature in self.features]
        widths = [feature.width for feature in self.features]
        return np.flatnonzero(np.repeat(is_numeric, widths))

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form. It leaves out `hidden`, and optional fields that are empty."""
        record: dict[str, Any] = {
            "kind": "table",
            "columns": [feature.to_json() for feature in self.features],
            "missing": None if self.missing is None else list(self.missing),
        }
        if self.unread:
            record["unread"] = self.unread
        if self.statistics:
            record["statistics"] = [statistic.to_json() for statistic in self.statistics]
        return record

    @classmethod
    def from_json(cls, record: object) -> Self:
        """Restores what `to_json` wrote, and refuses a statistic that does not fit its column."""
        stored = restore_encoder_part(record, StoredFeatures)
        features = tuple(map(_restore_feature, stored.columns))
        statistics = tuple(map(LabelStatistic.from_json, stored.statistics))
        kinds = {feature.name: feature.kind for feature in features}
        for statistic in statistics:
            for name, codes in zip(statistic.columns, statistic.codes, strict=True):
                needed_kind = "categories" if codes is None else "numbers"
                if kinds.get(name) != needed_kind:
                    raise make_damage_error(f"a statistic does not fit the column {name!r}")
        return cls(features, stored.missing, statistics, stored.unread)


def _fit_feature(key: str, column: Column, fitting: Fitting) -> Feature:
    """Fits the first kind of feature that takes the column."""
    for kind in FEATURE_KINDS:
        feature = kind.fit(key, column, fitting)
        if feature is not None:
            return feature
    raise AssertionError("The last kind of feature takes any column.")


def _restore_feature(record: dict[str, Any]) -> Feature:
    """Restores a feature of whichever kind wrote this record."""
    for kind in FEATURE_KINDS:
        feature = kind.from_json(record)
        if feature is not None:
            return feature
    raise make_damage_error(f"the column {record.get('name')!r} is of no known kind")


def _read_codes_by_column(
    table: Table, features: Sequence[Feature], rows: np.ndarray
) -> dict[str, np.ndarray]:
    """By key, the entries of these rows in the columns that may have label statistics."""
    codes_by_column = {}
    for feature in features:
        codes = feature.read_codes(table.columns[feature.name], rows)
        if codes is not None:
            codes_by_column[feature.name] = codes
    return codes_by_column
